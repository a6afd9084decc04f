"""Tells labels that are numbers, and stay as they are, from those that are names."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from taskdata.errors import DataError

logger = logging.getLogger(__name__)

_MOST_UNNAMED_CLASSES = 1_000_000
_NUMBER = re.compile(r"-?\d{1,18}(?:\.\d{0,30})?(?:[eE][-+]?\d\d?)?")
_NO_VALUE = re.compile(r"nan|n/?a|<na>|null|none|-?inf|#.+|[-?]", re.IGNORECASE)


def label_numbers(
    own: Sequence[str], train_labels: Sequence[str], first_with: Callable[[str], str]
) -> dict[str, int]:
    """Each label's number, if all are whole numbers. One stray label would renumber the others."""
    texts = dict.fromkeys([*own, *train_labels])
    numbers = {text: number for text in texts if (number := _whole_number(text)) is not None}
    strays = [text for text in texts if text not in numbers]
    if len(numbers) > len(strays) > 0 and strays[0] in own:
        address = first_with(strays[0])
        if all(map(_NO_VALUE.fullmatch, strays)):
            raise DataError(f'{address} has the label "{strays[0]}", not a number. Give it one.')
        logger.warning(
            "%s has the label %r, so the numbers count as names too, and are numbered anew",
            *(address, strays[0][:80]),
        )
    return {} if strays else numbers


def number_classes(
    own: list[str],
    train_labels: list[str],
    given: Mapping[str, int],
    names: list[str] | None = None,
) -> tuple[list[str], np.ndarray]:
    """The classes' names, and the number of each label in `own`.

    Given numbers stay. Names are numbered as in the train split, even if this one lacks some.
    """
    if given:
        count = max(given.values()) + 1
        classes = names or list(map(str, range(count if count <= _MOST_UNNAMED_CLASSES else 0)))
    else:
        classes = train_labels + sorted(set(own) - set(train_labels))
        given = {name: number for number, name in enumerate(classes)}
    return classes, np.array([given[label] for label in own], np.int64)


def _whole_number(text: str) -> int | None:
    """Spreadsheets, pandas and NumPy write 3 as 3.0 or 3.000e+00."""
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and abs(number) < 2**63 else None
