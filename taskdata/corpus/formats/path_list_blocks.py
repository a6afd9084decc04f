"""The cells of a manifest with named columns, as one row has them and as a whole block does."""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from taskdata.addresses import is_absolute
from taskdata.corpus import segments
from taskdata.corpus.cells import CellBlock, column_among
from taskdata.corpus.columns import Strings, ValueColumn
from taskdata.corpus.formats.listed_rows import TIMES, ListedBlock
from taskdata.errors import NotPlain

if TYPE_CHECKING:
    from taskdata.corpus.plain_blocks import PlainBlock

_NO_VALUE = "NaN"  # As pandas and JSON write it. In lower case it is a language, and a bread.
_SPACE, _QUOTE, _SLASH, _BACKSLASH, _TILDE = b' "/\\~'


class Columns(NamedTuple):
    path: str
    label: str | None
    split: str | None
    times: dict[str, str]


def text_in(cell: object) -> str:
    is_null = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_null or not (text := str(cell)).strip() else text


def label_in(cell: object) -> str:
    return "" if (text := text_in(cell)) == _NO_VALUE else text


def normal_path(path: str) -> str:
    path = path.replace("\\", "/")
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path if is_absolute(path) else posixpath.normpath(path)


def listed_block(
    block: PlainBlock, columns_of: Callable[[Collection[str]], Columns], wanted: str
) -> ListedBlock:
    """Its lines count from 0. `columns_of` says what the keys of a row mean."""

    def meanings(names: tuple[str, ...]) -> dict[str, str | None]:
        _, label, split, times = columns_of(names)
        cells = column_among(names, wanted) if wanted else None
        return {"label": label, "split": split, "cells": cells, **times}

    columns, meant = columns_of(block.names), meanings(block.names)
    # A row without one of these keys may have another in its place, or another unit.
    for role, name in meant.items():
        if name and name in block.names and block.has_nulls(name):
            other = meanings(tuple(own for own in block.names if own != name)).get(role)
            has_units = (
                role in columns.times and len({*map(segments.unit_of, columns.times.values())}) > 1
            )
            if other not in (None, name) or has_units or name.lower() == "onset":
                raise NotPlain

    def values(name: str | None, tidy: Callable[[str], str]) -> ValueColumn:
        is_there = name is not None and name in block.names
        return block.values(str(name), tidy) if is_there else ValueColumn.constant("", len(block))

    numbers = partial(block.numbers, from_text=_plain_time)
    return ListedBlock(
        np.arange(len(block)),
        _paths(block, columns.path),
        values(columns.label, label_in),
        values(columns.split, text_in),
        {TIMES: segments.stated_columns(columns.times, numbers)} if columns.times else {},
        ValueColumn.constant("", len(block)),
        block.names,
        _cells(block, meant["cells"], wanted),
    )


def first_of_each_kind(block: ListedBlock) -> Iterator[tuple[int, str, bool]]:
    """The line of the first row of each split with a label, and that of the first without."""
    kinds = 2 * block.splits.codes + block.labels.is_one_of(bool)
    firsts = np.unique(kinds, return_index=True)[1] if np.ptp(kinds) else [0]
    for row in sorted(firsts):
        yield block.lines.item(row), block.splits.texts[kinds[row] // 2], bool(kinds[row] % 2)


def _plain_time(text: str) -> float:
    if segments.is_unreadable(text):
        raise NotPlain
    return segments.time_in(text)


def _paths(block: PlainBlock, name: str) -> Strings:
    if name not in block.names or not block.is_text(name):
        raise NotPlain
    paths, names = block.texts(name), {own.lower() for own in block.names}
    if not (lengths := paths.lengths()).all():
        raise NotPlain
    (firsts, lasts), text = paths.edges(), paths.packed()[0]
    if not block.is_json:  # Joined tables repeat their header.
        may_be_name = np.zeros(len(block), bool)
        for own in map(str.encode, filter(None, block.names)):
            if (has_letter := lasts | 32 == own[-1] | 32).any():  # In either case.
                may_be_name |= has_letter & (lengths == len(own))
        if (firsts == _QUOTE).any() or any(
            paths[n].lower() in names for n in may_be_name.nonzero()[0]
        ):
            raise NotPlain
    # A dot is one below a slash, so this finds "./" and "//".
    has_odd_steps = ((text[1:] == _SLASH) & (text[:-1] | 1 == _SLASH)).any()
    has_odd_ends = ((lasts | 1 == _SLASH) | (lasts <= _SPACE) | (lasts > _TILDE)).any()
    if not (has_odd_steps or has_odd_ends or (firsts == _TILDE).any() or _BACKSLASH in text):
        return paths
    if not all(map(str.strip, written := list(paths))):
        raise NotPlain
    return Strings.of(map(normal_path, written))


def _cells(block: PlainBlock, name: str | None, wanted: str) -> CellBlock | None:
    if not wanted:
        return None
    if name is None:
        return CellBlock(np.zeros(len(block), bool), Strings.of([""] * len(block)))
    if "." in wanted and name.lower() == wanted.partition(".")[0].lower():
        raise NotPlain
    texts = block.texts(name)
    return CellBlock(~block.is_null(name) if block.is_json else texts.lengths() > 0, texts)
