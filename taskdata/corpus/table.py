"""The sample table: a row for each sample, and named columns of values or of files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from taskdata.addresses import below
from taskdata.corpus.classes import Classes
from taskdata.corpus.columns import Contents, ValueColumn, ValuesWriter, prefixed
from taskdata.corpus.file_cells import FilesWriter, Reference, Stamp, pack_files
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.probing import (
    FileKind,
    Probe,
    once_each,
    probe_each,
    probe_span,
    with_progress,
)
from taskdata.corpus.table_columns import TableColumns, TakenColumns
from taskdata.storage.base import Entry, Span
from taskdata.storage.store import Store

#: The columns that say a sample's class: as the data gives it, and as `SplitPart.class_path`.
LABEL, FOLDER = "label", "folder"
#: Cells by their columns' names. In a column of files, a text is a `Reference` to a whole file.
Row = Mapping[str, Any]


@dataclass(frozen=True)
class SampleTable:
    """What one format has made of some files. A split has a table for each format and location."""

    #: Of the first file that gives its rows.
    address: str
    #: The format's name, for the line that says what was read.
    format: str
    files: Mapping[str, FileColumn]
    values: Mapping[str, ValueColumn] = field(default_factory=dict)
    #: Reads a column that was not indexed, or raises `DataError`. None if there can be none.
    read_column: Callable[[str], Iterable[str]] | None = None
    #: For a held-out split without class folders: finds training's classes in lists beside it.
    find_labels: Callable[[Classes], ValueColumn | None] = lambda classes: None
    #: What has its other columns. Of several that have one, the first counts.
    columns: Sequence[TableColumns] = ()

    @property
    def samples(self) -> FileColumn:
        """The first column of files."""
        return next(iter(self.files.values()))

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, identity: Sequence[object], rows: np.ndarray) -> SampleTable:
        """These rows, in this order. `identity` changes when they do."""
        files = {name: column.take(identity, rows) for name, column in self.files.items()}
        values = {name: column.take(rows) for name, column in self.values.items()}
        columns = [TakenColumns(source, identity, rows) for source in self.columns]

        def find_labels(classes: Classes) -> ValueColumn | None:
            return (labels := self.find_labels(classes)) and labels.take(rows)

        return SampleTable(self.address, self.format, files, values, None, find_labels, columns)


def pack_rows(
    store: Store,
    root: str,
    rows: Iterable[Row],
    kinds: Mapping[str, FileKind],
    values: Iterable[str],
    count: int | None = None,
    entries: Mapping[str, Entry] | None = None,
) -> Contents:
    """The index of a table, which probes the files in the columns that `kinds` names."""
    columns = probe_rows(store, root, rows, kinds, values, count, entries).items()
    packed = ((pack_files if name in kinds else prefixed)(name, own) for name, own in columns)
    return {name: value for column in packed for name, value in column.items()}


def probe_rows(
    store: Store,
    root: str,
    rows: Iterable[Row],
    kinds: Mapping[str, FileKind],
    values: Iterable[str],
    count: int | None,
    entries: Mapping[str, Entry] | None,
    may_repeat: bool = False,
) -> dict[str, Contents]:
    """Each column by itself. With `may_repeat`, any rows may be segments of one recording.

    `count` is for the progress bar. `entries`, by path, spare asking the store for each file.
    """
    files = {name: FilesWriter() for name in kinds}
    texts = {name: ValuesWriter() for name in values}
    look_up = lru_cache(store.look_up)  # Rows that are parts of one file come together.

    def probe_file(name: str, path: str, start: int, length: int | None) -> tuple[Probe, Stamp]:
        address = below(root, path)
        entry = entries[path] if entries else look_up(address)
        stamp, span = Stamp.of(store, entry), Span(address, start, length)
        return probe_span(kinds[name], store, span, stamp.size), stamp

    probe_recording = once_each(probe_file)

    def probe_row(row: Row) -> tuple[Row, list[tuple[FilesWriter, Reference, tuple[Probe, Stamp]]]]:
        cells = []
        for name, writer in files.items():
            cell = row[name] if isinstance(row[name], Reference) else Reference(row[name])
            path, start, length, start_time, duration, channels = cell
            is_shared = may_repeat or start_time or duration is not None or channels
            probe = probe_recording if is_shared else probe_file
            cells.append((writer, cell, probe(name, path, start, length)))
        return row, cells

    label = f"indexing {next(iter(kinds.values())).name}"
    for row, cells in with_progress(probe_each(store, probe_row, rows), count, label):
        for writer, cell, (probe, stamp) in cells:
            writer.append(cell, probe, stamp)
        for name, text_writer in texts.items():
            text_writer.append("" if (value := row.get(name)) is None else str(value))
    return {name: writer.pack() for own in (files, texts) for name, writer in own.items()}


def index_rows(
    store: Store,
    root: str,
    identity: Sequence[object],
    kinds: Mapping[str, FileKind],
    build: Callable[[], Contents],
) -> dict[str, FileColumn]:
    """The columns of files that `build` packs. It runs again when one of those files changes."""

    def columns_of(index: Index) -> dict[str, FileColumn]:
        return {name: FileColumn(store, root, index, name) for name in kinds}

    def is_current(index: Index) -> bool:
        return all(column.is_current() for column in columns_of(index).values())

    identity = [store.identity(root), *identity, *(kind.identity() for kind in kinds.values())]
    columns = columns_of(cached_index(next(iter(kinds)), identity, lambda _: build(), is_current))
    for column in columns.values():
        column.was_compared = column.compares_all and "probed_rows" not in column.contents
    return columns
