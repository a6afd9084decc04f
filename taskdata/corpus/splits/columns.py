"""A table that says in a column which split each row is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.splits.names import HELD_OUT, TRAIN, split_of
from taskdata.corpus.splits.subsets import EVERYTHING, Setting, Subsets, names_in, select
from taskdata.corpus.summary import Summary
from taskdata.errors import ConfigError, DataError, OutageError

SPLIT_COLUMNS = ("split", "subset", "partition", "set")


@dataclass(frozen=True)
class SplitRows:
    """The rows of a table that have one of `values` in its column of splits."""

    column: Index
    values: list[str]
    summary: Summary

    @property
    def identity(self) -> list[object]:
        return [self.column.folder, *self.values]

    def mask(self) -> np.ndarray:
        column = ValueColumn.stored(self.column, "split")
        return np.isin(list(column.texts), self.values)[column.codes]


def split_rows(
    identity: Sequence[object],
    cells_of: Callable[[str], Iterable[str]],
    subsets: Subsets,
    setting: Setting,
) -> SplitRows | None:
    """Of a table that its name leaves in training. None if it holds out no row.

    `cells_of` raises `DataError` for a column that the table lacks.
    """

    def build(draft: Path) -> Contents:
        name = next((name for name in SPLIT_COLUMNS if _has_column(cells_of, name)), None)
        return prefixed("split", pack_values(map(str.strip, cells_of(name)) if name else ()))

    if EVERYTHING in names_in(subsets.train or TRAIN):
        return None
    column = cached_index("splits", identity, build)
    values = list(ValueColumn.stored(column, "split").texts)
    if not any(split_of(f"{value}/") in HELD_OUT for value in values):
        return None
    # The train subset's name has picked the table, and does not pick rows too.
    inner = subsets._replace(train=subsets.train and TRAIN)
    inner = inner._replace(wanted=TRAIN) if subsets.is_train else inner
    setting = setting._replace(is_asked_for=setting.is_asked_for or subsets.train is not None)
    return SplitRows(column, *values_of(values, inner, setting))


def values_of(
    values: Iterable[str], subsets: Subsets, setting: Setting
) -> tuple[list[str], Summary]:
    """Those that the wanted subset means. They stand beside each other as folders would."""
    paths = {f"{value.replace('/', ' ') or 'none'}/rows": value for value in values}
    selection = select(list(paths), subsets, setting, lambda path: True)
    summary = Summary.of(selection, setting.address.rpartition("/")[2])
    return [paths[path] for path in selection.files()], summary


def _has_column(cells_of: Callable[[str], Iterable[str]], name: str) -> bool:
    try:
        return next(iter(cells_of(name)), None) is not None
    except (ConfigError, OutageError):
        raise
    except DataError:  # If the table itself is at fault, reading its samples says so.
        return False
