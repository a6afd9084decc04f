"""Tells labels that are numbers, and stay as they are, from those that are names."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from decimal import Decimal

from taskdata.errors import DataError
from taskdata.storage.file_list import FileList

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?\d{1,18}(?:\.\d{0,30})?(?:[eE][-+]?\d\d?)?")
_NO_VALUE = re.compile(r"nan|n/?a|<na>|null|none|-?inf|#.+|[-?]", re.IGNORECASE)


def label_numbers(files: FileList, train_labels: Sequence[str]) -> dict[str, int]:
    """Each label's number, if all are whole numbers. One stray label would renumber the others."""
    own = files.index.facts["label_texts"]
    texts = dict.fromkeys([*own, *train_labels])
    numbers = {text: number for text in texts if (number := _whole_number(text)) is not None}
    strays = [text for text in texts if text not in numbers]
    if len(numbers) > len(strays) > 0 and strays[0] in own:
        address = files.address(int((files.index["label_codes"] == own.index(strays[0])).argmax()))
        if all(map(_NO_VALUE.fullmatch, strays)):
            raise DataError(f'{address} has the label "{strays[0]}", not a number. Give it one.')
        logger.warning(
            "%s has the label %r, so the numbers count as names too, and are numbered anew",
            *(address, strays[0][:80]),
        )
    return {} if strays else numbers


def _whole_number(text: str) -> int | None:
    """Spreadsheets, pandas and NumPy write 3 as 3.0 or 3.000e+00."""
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and abs(number) < 2**63 else None
