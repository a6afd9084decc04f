"""The field `array`: features, embeddings and scores, in `.npy` files or spelt out in cells."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy

from taskdata.config.schema import setting
from taskdata.errors import DataError
from taskdata.loading.dataset import Dataset
from taskdata.loading.field import Field, FieldConfig
from taskdata.loading.paired.views import Column, FileView, ValueView
from taskdata.registry import register_field
from taskdata.system.files import opened


@dataclass
class ArrayConfig(FieldConfig):
    dtype: Literal["float32", "float16", "float64", "int64", "bool"] = setting(
        "float32", "What its numbers become."
    )


@register_field("array", dataclass=ArrayConfig)
class Array(Field):
    """Arrays, padded along their first axis."""

    extensions = (".npy",)

    @staticmethod
    def probe(source: str | BinaryIO) -> Sequence[int]:
        """The length of its first axis, and its number of axes."""
        with opened(source) as file:
            is_old = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, _, dtype = read(file)
            if dtype.kind not in "biuf":
                raise DataError(f"it holds {dtype}, and no plain numbers")
            end = file.tell() + dtype.itemsize * math.prod(shape)
            if end > file.seek(0, os.SEEK_END):
                raise DataError("it is cut off")
        return (*shape, 1)[0], len(shape)

    def size(self, cell: Any) -> int:
        return max(cell[0], 1)

    def load(self, cell: Any) -> np.ndarray:
        return self._converted(np.load(cell, allow_pickle=False))

    def open(self, column: Column) -> Dataset:
        kind = self.file_kind()
        if kind and column.columns.has_files(column.request, kind):
            view: Dataset = FileView(self, column)
            has_axes = view.headers[:, 1].any()  # type: ignore[attr-defined]
        else:
            view = ValueView(_SpeltArray(self.cfg), column)
            cells = map(column.columns.values(column.request).__getitem__, range(len(view)))
            has_axes = not _is_one_number(next(filter(None, cells), [""])[0])
        if not has_axes:
            view.sizes = None
        return view

    def _converted(self, values: np.ndarray) -> np.ndarray:
        if self.cfg.dtype in ("int64", "bool") and values.dtype.kind == "f" and (values % 1).any():
            raise DataError(f"it holds fractions, which {self.cfg.dtype} would lose")
        return values.astype(self.cfg.dtype)


class _SpeltArray(Array):
    extensions = ()  # type: ignore[assignment]

    def size(self, cell: Any) -> int:
        return len(np.atleast_1d(numbers_in(cell)))

    def load(self, cell: Any) -> np.ndarray:
        return self._converted(numbers_in(cell))


def numbers_in(text: str) -> np.ndarray:
    """One number, a list in JSON, or numbers with spaces between them."""
    try:
        if text.lstrip().startswith("[") and "," in text:
            numbers = np.array(json.loads(text))
        else:
            words = text.strip().removeprefix("[").removesuffix("]").split()
            are_whole = all(word.lstrip("-").isdigit() for word in words)
            numbers = np.array(words, np.int64 if are_whole else np.float64)
            numbers = numbers[0, ...] if len(words) == 1 and "[" not in text else numbers
    except (OverflowError, RecursionError, ValueError):
        numbers = np.array("")
    if numbers.dtype.kind not in "biuf":
        raise DataError(f"expected numbers, as 1 2 3 or [1, 2, 3], but found {text[:40]!r}")
    return numbers


def _is_one_number(text: str) -> bool:
    return "[" not in text and len(text.split()) == 1
