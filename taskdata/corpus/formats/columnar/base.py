"""The base of Parquet and Arrow, whose rows each have a text, a file's bytes or a file's path."""

from __future__ import annotations

import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from taskdata.addresses import extension_of
from taskdata.corpus.cells import column_among
from taskdata.corpus.columns import Contents, ValueColumn, ValuesWriter
from taskdata.corpus.file_cells import FilesWriter, Reference
from taskdata.corpus.formats.base import (
    TEXT,
    ColumnRequest,
    CorpusFile,
    Listing,
    Query,
    ShardFile,
    ShardGroup,
    Split,
)
from taskdata.corpus.formats.columnar.columns import ColumnarColumns
from taskdata.corpus.formats.columnar.path_tables import PathTables
from taskdata.corpus.formats.columnar.reader import ColumnarFile
from taskdata.corpus.formats.columnar.saved_datasets import DESCRIPTIONS
from taskdata.corpus.formats.shard_classes import class_paths
from taskdata.corpus.formats.shards import ShardFormat
from taskdata.corpus.probing import Probe, probe_file
from taskdata.corpus.segments import time_columns
from taskdata.corpus.table import FOLDER, Row, SampleTable
from taskdata.errors import DataError
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

_ALL_EXTENSIONS = (".parquet", ".arrow", ".arrows", ".feather")
# A table with these is img2dataset's, where a row with no file is a download that failed.
_DOWNLOADS = {"url", "status", "error_message"}


class ColumnarFormat(ShardFormat):
    turn = 3
    version = 2
    reader: ClassVar[type[ColumnarFile]]

    def has_extension(self, path: str) -> bool:
        return extension_of(path) in self.reader.extensions

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """Beside other samples, a table may only describe them, as img2dataset's do."""
        if not (paths := self._data_files(listing)):
            return []
        listing.stand_for(p for p in listing.unclaimed() if p.rpartition("/")[2] in DESCRIPTIONS)
        tables = (path for path in listing.unclaimed() if extension_of(path) in _ALL_EXTENSIONS)
        if not query.kind or (not listing.claims and all(map(self.has_extension, tables))):
            return paths
        series: dict[str, list[str]] = {}
        for path in sorted(paths):
            series.setdefault(re.sub(r"\d+", "0", path), []).append(path)
        holding, listing_paths = [], []
        for alike in series.values():
            with self.reader.open(listing.file(alike[0])) as table:
                if table.path_column(query):
                    listing_paths += alike
                elif table.byte_columns():
                    holding += alike
        lists = PathTables(self, self.reader, query)
        linking = partial(self._with_only_paths, listing, holding, query)
        return holding + lists.claim_among(listing, listing_paths, linking)

    def values(self, file: CorpusFile, column: ColumnRequest) -> Iterator[str | None]:
        with self.reader.open(file) as table:
            name = table.value_column(column)
            cells = table.texts(name) if column.role == TEXT else table.cells(name)
            yield from (cell if cell is None else str(cell) for cell in cells)

    def records(self, file: CorpusFile, anchor: ColumnRequest, wanted: str) -> Iterator[Row]:
        with self.reader.open(file) as table:
            name = column_among(tuple(table.names), wanted)
            if not name and wanted == TEXT == anchor.role:
                name = table.value_column(ColumnRequest(TEXT))
                yield from ({TEXT: cell} for cell in table.cells(name))
                return
            # Any column tells how many rows there are.
            light = next((n for n in table.names if n not in table.byte_columns()), table.names[0])
            names = {name or light, *time_columns(tuple(table.names)).values()}
            blank = dict.fromkeys(table.names)
            yield from (blank | record for record in table.records(sorted(names)))

    def class_names(self, file: CorpusFile, column: ColumnRequest) -> list[str]:
        with self.reader.open(file) as table:
            return self._class_names(table, column.name or column.role)

    def scan(self, store: Store, shard: Entry, query: Query) -> tuple[Contents, Contents]:
        files, labels, address = FilesWriter(), ValuesWriter(), shard.name
        group = offset = path_rows = 0
        with self.reader.open(CorpusFile.of(store, shard)) as table:
            column, label = table.file_column(query), table.label_column(query.label)
            for row, cell in enumerate(table.files(column, [label] if label else [])):
                data, name, probe = cell.data, cell.path.rpartition("/")[2], Probe(0, 0, None)
                if not cell.is_only_path:
                    opener = partial(io.BytesIO, data)
                    probe = probe_file(query.file_kind, f"{address}[{row}]", len(data), opener)
                place = () if cell.start is None else (cell.start, len(data))
                file = Reference(name or f"{address.rpartition('/')[2]}[{row}]", *place)
                group, offset = cell.group, offset if cell.group == group else 0
                where = {"row": row, "group": group, "offset": offset, "has_path": bool(name)}
                files.append(file, probe, (), crc=zlib.crc32(data), **where)
                labels.append("" if not label or cell.others[0] is None else str(cell.others[0]))
                offset, path_rows = offset + len(data), path_rows + cell.is_only_path
            class_names = self._class_names(table, label)
            facts = {"column": column, "path_rows": path_rows}
            facts["has_failed"] = {*table.names} >= _DOWNLOADS
        return files.pack() | facts, labels.pack() | {"class_names": class_names}

    def join_facts(self, shards: Sequence[Contents]) -> Contents:
        return {
            "columns": [shard["column"] for shard in shards],
            "path_rows": [shard["path_rows"] for shard in shards],
            "has_failed": [shard["has_failed"] for shard in shards],
            "has_bytes": [shard["has_bytes"] for shard in shards],
        }

    def table(self, store: Store, shards: Sequence[Entry], query: Query) -> SampleTable:
        """For a manifest, which picks among the files that they hold."""
        table = self.all_rows(store, shards, query)
        facts = table.samples.contents
        for shard, rows, held in zip(shards, facts["path_rows"], facts["has_bytes"], strict=True):
            if rows and not held:
                raise DataError(f"{shard.name} holds only paths. Remove manifest.")
        return table

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        """The rows that hold their files, and then those that have only paths."""
        store, entries = group.location.store, group.entries()
        table, lists = self.all_rows(store, entries, query), PathTables(self, self.reader, query)
        facts, linked = table.samples.contents, dict[int, SampleTable]()
        shards = [shard._replace(class_path=self._class_path(shard)) for shard in group.shards]
        for number in np.flatnonzero(facts["path_rows"]).tolist():
            shard = shards[number]
            try:
                linked[number] = lists.table(group.location, shard)
            except DataError as error:
                if type(error) is not DataError:
                    raise
                if not facts["has_bytes"][number]:  # Else those rows stay, as broken samples.
                    raise DataError(f"{shard.path} holds only paths. {error}") from None
        files = [CorpusFile.of(store, entry) for entry in entries]
        folders = ValueColumn(class_paths(shards, query.subsets), facts["container"])
        values = {**table.values, FOLDER: folders}
        table = replace(table, values=values, read_column=self.column_reader(files))
        split = Split[SampleTable]()
        for part in filter(len, [_with_bytes(table, list(linked)), *linked.values()]):
            split.add(part, str(self))
        return split

    def _data_files(self, listing: Listing) -> list[str]:
        return list(filter(self.has_extension, listing.unclaimed()))

    def all_rows(self, store: Store, shards: Sequence[Entry], query: Query) -> SampleTable:
        """A row that has only a path is an empty file here."""
        table = super().table(store, shards, query)
        return replace(table, columns=[ColumnarColumns(self, table.samples)])

    def _class_names(self, table: ColumnarFile, column: str | None) -> list[str]:
        return table.class_names(column)

    def _class_path(self, shard: ShardFile) -> str:
        return shard.class_path

    def _with_only_paths(self, listing: Listing, paths: Sequence[str], query: Query) -> list[str]:
        """Those in which some rows have no more than a path. Only a scan tells, and it is kept."""

        def has_some(path: str) -> bool:
            try:
                table = self.all_rows(listing.location.store, [listing.entry(path)], query)
            except DataError as error:
                if type(error) is not DataError:
                    raise
                return False  # If its split is wanted, reading it will say what is wrong.
            return any(table.samples.contents["path_rows"])

        return list(filter(has_some, paths))


def _with_bytes(table: SampleTable, linked: list[int]) -> SampleTable:
    """Without failed downloads, and the rows of the `linked` shards that have only a path."""
    cells, read = table.samples.contents, table.read_column
    if not linked and not any(cells["has_failed"]):
        return table
    has_only_path = (cells["has_path"] != 0) & np.isin(cells["container"], linked)
    has_failed = np.array(cells["has_failed"])[cells["container"]]
    is_kept = (cells["bytes"] != 0) | ~(has_only_path | has_failed)
    assert read
    kept = table.take(["held", *linked], np.flatnonzero(is_kept))
    return replace(kept, read_column=lambda name: itertools.compress(read(name), is_kept))
