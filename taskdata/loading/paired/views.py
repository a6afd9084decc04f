"""A field on one column of a split, as a dataset."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np

from taskdata.corpus.arrays import NumbersWriter
from taskdata.corpus.columns import Contents
from taskdata.corpus.config import FileConfig
from taskdata.corpus.formats.base import ColumnRequest
from taskdata.corpus.index import cached_index
from taskdata.corpus.split_columns import SplitColumns
from taskdata.errors import SampleError
from taskdata.loading.dataset import Dataset, Draw, PreloadRequest, SuspectIds, pickled_state
from taskdata.loading.field import Field
from taskdata.loading.file_dataset import FileDataset
from taskdata.loading.tracing import each_sample


@dataclass(frozen=True)
class Column:
    """What a field is opened on."""

    columns: SplitColumns
    request: ColumnRequest
    #: The corpus's keys, without `valid_fraction`, which is applied to whole rows.
    corpus: FileConfig
    split: str
    #: The fields that have been opened before it.
    others: Mapping[str, Dataset]


@runtime_checkable
class OpensItself(Protocol):
    """A field with a dataset of its own, which is faster or knows more than the usual ones."""

    def open(self, column: Column) -> Dataset: ...


@runtime_checkable
class SharesLoading(Protocol):
    """A view that decodes its files once for all views with the same `sharing_key`."""

    def sharing_key(self) -> Hashable: ...
    def load_shared(self, views: Sequence[Any], draw: Draw) -> Any: ...


def open_field(field: Field, column: Column) -> Dataset:
    if isinstance(field, OpensItself):
        return field.open(column)
    return FileView(field, column) if field.extensions else ValueView(field, column)


class FileView(FileDataset):
    def __init__(self, field: Field, column: Column) -> None:
        self._field, self.mode, kind = field, field.mode, field.file_kind()
        assert kind
        super().__init__(column.corpus, column.split, column.columns.files(column.request, kind))
        if _has_sizes(field):
            is_broken, readable = self.files.is_broken, np.flatnonzero(~self.files.is_broken)
            self.sizes = np.ones(len(is_broken), np.int64)
            self.sizes[readable] = [field.size(self.headers[n].tolist()) for n in readable]

    def probe(self, source: str | BinaryIO) -> Sequence[int]:  # type: ignore[override]
        return self._field.probe(source)

    def decode(self, index: int, source: str | BinaryIO) -> Any:
        return self._field.load(source)

    def _preload_decoded(self, request: PreloadRequest) -> None:
        """Beside a row's decoded audio and images, its other files are held as they are."""
        self._preload_files(request)

    def transform(self, loaded: list[Any], draw: Draw) -> dict[str, Any]:
        return self.stack(loaded, draw)

    def rows_of(self, loaded: list[Any], draw: Draw) -> list[Any]:
        return loaded

    def stack(self, rows: Any, draw: Draw) -> dict[str, Any]:
        return {"net_input": dict(self._field.transform(rows, draw))}

    def input_field(self) -> Field:
        return self._field

    def sharing_key(self) -> Hashable:
        return (
            str(type(self._field)),
            self.files.index.folder,
            repr(vars(self._field.cfg) | {"column": ""}),
        )

    def load_shared(self, views: Sequence[Any], draw: Draw) -> Any:
        return self.load(draw.ids)


class ValueView(Dataset):
    """A cell with several values gives one for each pass, and its first in validation."""

    def __init__(self, field: Field, column: Column) -> None:
        self._field, self.mode = field, field.mode
        self._name, self._values = column.request.name, column.columns.values(column.request)
        #: From an id to its row's address. The dataset of all fields sets it.
        self.address: Callable[[int], str] = str  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._values)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "sizes")

    @cached_property
    def sizes(self) -> np.ndarray | None:  # type: ignore[override]
        """A row's longest value's. They are worked out only for the field that is counted."""

        def build(draft: Path) -> Contents:
            sizes = NumbersWriter("q")
            for size in self._row_sizes():
                sizes.append(max(size, 1))
            return {"sizes": sizes.pack()}

        if not _has_sizes(self._field):
            return None
        field = type(self._field).__qualname__, self._field.cfg
        return cached_index("sizes", [self.fingerprint(), *field], build)["sizes"]

    def fingerprint(self) -> str:
        return self._values.fingerprint

    def input_field(self) -> Field:
        return self._field

    def suspect_ids(self) -> SuspectIds:
        return SuspectIds(self._values.missing_ids())

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        """Its values are mapped already."""

    def load(self, ids: np.ndarray) -> list[tuple[str, ...]]:
        def cell(index: int) -> tuple[str, ...]:
            if values := self._values[index]:
                return values
            raise SampleError(
                f'{self.address(index)} has no "{self._name}". Add it, or remove the row.'
            )

        return list(map(cell, ids.tolist()))

    def transform(self, loaded: list[tuple[str, ...]], draw: Draw) -> dict[str, Any]:
        return self.stack(self.rows_of(loaded, draw), draw)

    def rows_of(self, loaded: list[tuple[str, ...]], draw: Draw) -> list[Any]:
        return self._each(self._field.load, self.chosen(loaded, draw), draw)

    def stack(self, rows: Any, draw: Draw) -> dict[str, Any]:
        return {"net_input": dict(self._field.transform(rows, draw))}

    @staticmethod
    def chosen(cells: list[tuple[str, ...]], draw: Draw) -> list[str]:
        if not draw.training or all(len(values) == 1 for values in cells):
            return [values[0] for values in cells]
        chances = draw.uniform(1, "value")[:, 0].tolist()
        return [own[int(chance * len(own))] for own, chance in zip(cells, chances, strict=True)]

    def _each(self, work: Callable[[Any], Any], values: Sequence[Any], draw: Draw) -> list[Any]:
        waiting = iter(values)
        return each_sample(
            draw.ids, lambda _: work(next(waiting)), lambda n: f'{self.address(n)}, "{self._name}"'
        )

    def _row_sizes(self) -> Iterator[int]:
        for values in map(self._values.__getitem__, range(len(self))):
            try:
                yield max(map(self._field.size, values), default=0)
            except Exception:  # It keeps a place in the plan, and loading it says what is wrong.
                yield 0


def _has_sizes(field: Field) -> bool:
    return type(field).size is not Field.size
