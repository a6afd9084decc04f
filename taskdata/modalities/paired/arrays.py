"""The field `array`: features, embeddings and scores, in `.npy` files or spelt out in cells."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy

from taskdata.config.schema import setting
from taskdata.corpus.columns import Contents
from taskdata.corpus.index import cached_index
from taskdata.corpus.split_columns import SplitValues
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
            has_axes = _spells_axes(column.columns.values(column.request))
            view = ValueView(_SpeltArray(self.cfg, has_axes), column)
        if not has_axes:
            view.sizes = None
        return view

    def _converted(self, values: np.ndarray) -> np.ndarray:
        if self.cfg.dtype in ("int64", "bool") and values.dtype.kind == "f" and (values % 1).any():
            raise DataError(f"it holds fractions, which {self.cfg.dtype} would lose")
        return values.astype(self.cfg.dtype)


class _SpeltArray(Array):
    extensions = ()  # type: ignore[assignment]

    def __init__(self, cfg: ArrayConfig, has_axes: bool) -> None:
        super().__init__(cfg)
        self._has_axes = has_axes

    def size(self, cell: Any) -> int:
        return len(numbers_in(cell))

    def load(self, cell: Any) -> np.ndarray:
        numbers = self._converted(numbers_in(cell))
        return numbers if self._has_axes else numbers.squeeze()


def numbers_in(text: str) -> np.ndarray:
    """A list in JSON, or one or more numbers with spaces between them."""
    try:
        if text.lstrip().startswith("[") and "," in text:
            numbers = np.array(json.loads(text))
        else:
            words = text.strip().removeprefix("[").removesuffix("]").split()
            are_whole = all(word.lstrip("-").isdigit() for word in words)
            numbers = np.array(words, np.int64 if are_whole else np.float64)
    except (OverflowError, RecursionError, ValueError):
        numbers = np.array("")
    if numbers.dtype.kind not in "biuf":
        raise DataError(f"expected numbers, as 1 2 3 or [1, 2, 3], but found {text[:40]!r}")
    return numbers


def _spells_axes(values: SplitValues) -> bool:
    """Whether any cell is a list. A lone number in such a column is a list of one."""

    def is_list(text: str) -> bool:
        if "[" in text or len(text.split()) > 1:
            with suppress(DataError):  # A broken cell is reported when it is loaded.
                numbers_in(text)
                return True
        return False

    def build(draft: Path) -> Contents:
        return {"found": any(is_list(text) for row in range(len(values)) for text in values[row])}

    return cached_index("axes", [values.fingerprint], build).facts["found"]
