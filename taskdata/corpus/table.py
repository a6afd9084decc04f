"""The sample table: a row for each sample, with its file and its other columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from taskdata.addresses import below
from taskdata.corpus.classes import Classes
from taskdata.corpus.columns import Contents, ValueColumn
from taskdata.corpus.file_cells import FilesWriter, Reference, Stamp
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.probing import FileKind, Probe, once_each, probe_each, probe_span
from taskdata.corpus.refusals import RefusingColumn
from taskdata.corpus.table_columns import TableColumns, TakenColumns
from taskdata.storage.base import Entry, Span
from taskdata.storage.store import Store
from taskdata.system.progress import progress_bar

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
    samples: FileColumn
    values: Mapping[str, ValueColumn] = field(default_factory=dict)
    #: Reads a column that was not indexed, or raises `DataError`. None if there can be none.
    read_column: Callable[[str], Iterable[str]] | None = None
    #: For a held-out split without class folders: finds training's classes in lists beside it.
    find_labels: Callable[[Classes], ValueColumn | None] = lambda classes: None
    #: What has its other columns. Of several that have one, the first counts.
    columns: Sequence[TableColumns] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, identity: Sequence[object], rows: np.ndarray) -> SampleTable:
        """These rows, in this order. `identity` changes when they do."""
        samples = self.samples.take(identity, rows)
        values = {name: column.take(rows) for name, column in self.values.items()}
        columns = [TakenColumns(source, identity, rows) for source in self.columns]

        def find_labels(classes: Classes) -> ValueColumn | None:
            return (labels := self.find_labels(classes)) and labels.take(rows)

        return SampleTable(self.address, self.format, samples, values, None, find_labels, columns)


def probe_files(
    store: Store,
    root: str,
    files: Iterable[Reference],
    kind: FileKind,
    count: int,
    entries: Mapping[str, Entry] | None = None,
    may_repeat: bool = False,
) -> Contents:
    """Their column, for `pack_files`. With `may_repeat`, any may be segments of one recording.

    `count` is for the progress bar. `entries`, by path, spare asking the store for each file.
    """
    look_up = lru_cache(store.look_up)  # Rows that are parts of one file come together.

    def probe(file: Reference) -> tuple[Reference, Probe, Stamp]:
        address = below(root, file.path)
        stamp = Stamp.of(store, entries[file.path] if entries else look_up(address))
        span = Span(address, file.start, file.length)
        return file, probe_span(kind, store, span, stamp.size), stamp

    writer = FilesWriter()
    probed = probe_each(store, once_each(probe) if may_repeat else probe, files)
    for found in progress_bar(f"indexing {kind.name}", count, "file", probed):
        writer.append(*found)
    return writer.pack()


def index_files(
    store: Store,
    root: str,
    identity: Sequence[object],
    kind: FileKind,
    build: Callable[[], Contents],
) -> FileColumn:
    """The column of files that `build` packs. It runs again when one of those files changes."""

    def column_of(index: Index) -> FileColumn:
        return RefusingColumn(store, root, index, kind.name)

    identity = [store.identity(root), *identity, kind.identity()]
    column = column_of(
        cached_index(
            kind.name, identity, lambda _: build(), lambda own: column_of(own).is_current()
        )
    )
    column.was_compared = column.compares_all and "probed_rows" not in column.contents
    return column
