"""Raw text in zip, tar and Parquet files."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

from taskdata.corpus.file_index import FileKind, unreadable
from taskdata.corpus.formats.archives import ArchiveList
from taskdata.corpus.formats.parquet import class_names_in, open_table, pick_column, read_group
from taskdata.corpus.formats.records import LABEL_KEY
from taskdata.corpus.shards import renamed
from taskdata.modalities.text.contents import (
    DOUBTFUL_EXTENSIONS,
    EXTENSIONS,
    head_of_file,
    texts_among,
)
from taskdata.modalities.text.sources import RECORD_READERS, TextReader, format_of
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import SUFFIXES

_LABEL_TYPES = ("int", "uint", "float", "double", "bool", "dictionary")
_MEMBERS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 24


class ArchivedText:
    """The files `rows` of some archives."""

    def __init__(
        self, address: str, files: ArchiveList, rows: Sequence[int], reader: TextReader
    ) -> None:
        self.address, self._files, self._rows, self._reader = address, files, rows, reader
        self.size = int(files.index["bytes"][list(rows)].sum())
        self.identity: list[object] = [files.index.folder, rows, reader]
        self.has_columns = any(format_of(files.name(row)) in RECORD_READERS for row in rows)

    def lines(self) -> Iterator[str]:
        for rows in self._in_lots():
            for row, data in zip(rows, _contents(self._files, rows), strict=True):
                yield from self._reader.of_file(data, self._files.address(row))

    def read_with(self, reader: TextReader) -> ArchivedText:
        return ArchivedText(self.address, self._files, self._rows, reader)

    def class_names(self) -> Sequence[str]:
        return ()

    def _in_lots(self) -> Iterator[list[int]]:
        lot, size = [], 0
        for row in self._rows:
            lot.append(row)
            size += self._files.size(row) or 0
            if len(lot) == _MEMBERS_AT_ONCE or size > _BYTES_AT_ONCE:
                yield lot
                lot, size = [], 0
        yield from filter(None, [lot])


class ParquetText:
    """Rows in order of table and row."""

    has_columns = True

    def __init__(
        self, store: Store, address: str, tables: Sequence[Entry], reader: TextReader
    ) -> None:
        self.address, self._store, self._tables, self._reader = address, store, tables, reader
        self.size = sum(table.size for table in tables)
        self.identity: list[object] = [reader]
        self.identity += ((store.identity(own.name), store.version(own)) for own in tables)

    def lines(self) -> Iterator[str]:
        usual = self.class_names() if self._reader.key == LABEL_KEY else ()
        for table in self._tables:
            yield from self._reader.of_records(self._column_of(table, usual))

    def read_with(self, reader: TextReader) -> ParquetText:
        return ParquetText(self._store, self.address, self._tables, reader)

    def class_names(self) -> Sequence[str]:
        with open_table(self._store, self._tables[0]) as table:
            return class_names_in(table.schema_arrow, self._reader.column)

    def _column_of(self, shard: Entry, usual_names: Sequence[str]) -> Iterator[str | None]:
        with open_table(self._store, shard) as table:
            schema, (chosen, _, key) = table.schema_arrow, self._reader
            usual = "label" if key == LABEL_KEY else "text"
            fitting = [
                field.name
                for field in schema
                if str(field.type).endswith(("string", "string_view"))
                or (key == LABEL_KEY and str(field.type).startswith(_LABEL_TYPES))
            ]
            column = pick_column(shard.name, schema.names, fitting, chosen, usual, key)
            names = class_names_in(schema, column)
            for group in range(table.num_row_groups):
                for chunk in read_group(table, group, [column], shard.name):
                    cells = (own if own is None else str(own) for own in chunk[0].to_pylist())
                    yield from renamed(cells, names, usual_names) if names else cells


def members_of(store: Store, archives: Sequence[Entry]) -> ArchiveList:
    """All that may be text, with the files that have no extension."""
    extensions = {"", *SUFFIXES, *EXTENSIONS, *DOUBTFUL_EXTENSIONS}
    return ArchiveList.of(store, archives, FileKind("text", extensions, _no_header), ())


def text_members(files: ArchiveList, column: str, names: list[str]) -> list[str]:
    """Those of `names`, which has one for each of `files`, that are text."""
    rows = {name: row for row, name in enumerate(names)}

    def head_of(name: str) -> str:
        return head_of_file(next(_contents(files, [rows[name]])), name)

    texts = texts_among(names, column, head_of)
    return texts or [name for name in names if format_of(name) == ".json"]


def _contents(files: ArchiveList, rows: Sequence[int]) -> Iterator[io.BytesIO]:
    for row, data in zip(rows, files.read(rows), strict=True):
        if isinstance(data, Exception):
            raise unreadable(files.address(row), data)
        yield io.BytesIO(data)


def _no_header(source: object) -> tuple[()]:
    return ()
