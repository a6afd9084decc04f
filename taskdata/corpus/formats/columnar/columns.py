"""The other columns of Parquet and Arrow shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from taskdata.addresses import parent
from taskdata.corpus.cells import IndexedCells, column_among
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import ColumnRequest, CorpusFile
from taskdata.corpus.formats.record_columns import RecordColumns, query_for
from taskdata.corpus.probing import FileKind
from taskdata.corpus.table import LABEL
from taskdata.corpus.table_columns import TableColumns

if TYPE_CHECKING:
    from taskdata.corpus.formats.columnar.base import ColumnarFormat


@dataclass(frozen=True)
class ColumnarColumns(TableColumns):
    format: ColumnarFormat
    #: With all rows of its shards.
    samples: FileColumn

    def values(self, name: str) -> IndexedCells:
        return self._records.values(name)

    def files(self, name: str, kind: FileKind) -> FileColumn | None:
        with self.format.reader.open(self._records.file) as table:
            column = column_among(tuple(table.byte_columns()), name)
        if column:
            store, shards = self.samples.store, self.samples.containers
            files = self.format.all_rows(store, shards, query_for(kind, column)).samples
            # Not if it has only paths, or bytes of another kind.
            if not files.contents["is_broken"].all():
                return files
        return self._records.files(name, kind)

    def class_names(self, name: str) -> Sequence[str]:
        return self.format.class_names(self._records.file, ColumnRequest(LABEL, name))

    @cached_property
    def _records(self) -> RecordColumns:
        store = self.samples.store
        files = [CorpusFile.of(store, shard) for shard in self.samples.containers]
        records = partial(self.format.records_in, files, ColumnRequest(self.samples.column_name))
        identity, folder = [self.samples.index.folder], parent(files[0].address)
        return RecordColumns(files[0], identity, len(self.samples), records, store, folder)
