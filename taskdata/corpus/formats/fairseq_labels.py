"""The columns of a fairseq manifest: files such as `train.wrd` beside it, with a line a row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from taskdata.corpus.cells import IndexedCells, Names, index_cells, spellings
from taskdata.corpus.delimited import table_reader
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.formats.transcripts import lines_in
from taskdata.corpus.locations import file_at
from taskdata.corpus.table_columns import TableColumns
from taskdata.errors import DataError
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import without_suffix
from taskdata.system.text import BrokenLine

_USUAL = ("wrd", "ltr", "phn", "km")


@dataclass(frozen=True)
class FairseqLabels(TableColumns):
    store: Store
    manifest: Entry
    samples: FileColumn

    def values(self, name: str) -> IndexedCells:
        # train.txt may as well be the text for a language model.
        extensions = [own for own in spellings(name) if own != "txt" or own == name]
        entry = next(filter(None, map(self._beside, extensions)), self.manifest)
        file, count = CorpusFile.of(self.store, entry), len(self.samples)

        def read(names: Names) -> Iterator[tuple[int, Any]]:
            names.add(list(filter(self._beside, _USUAL)))
            is_own = entry is self.manifest
            cells = _under_header(file, name) if is_own else _by_line(file, count)
            row = -1
            for row, cell in enumerate(cells):
                yield row, cell
            if row + 1 != count and (row >= 0 or not is_own):
                raise DataError(
                    f'{file.address} has {row + 1:,} lines of "{name}", but {self.manifest.name} '
                    f"lists {count:,} files. Write a line for each."
                )

        identity = [self.samples.index.folder, name, entry.name, self.store.version(entry)]
        return index_cells(identity, count, read)

    def _beside(self, extension: str) -> Entry | None:
        address = f"{without_suffix(self.manifest.name).rpartition('.')[0]}.{extension}"
        packed = self.manifest.name.removeprefix(without_suffix(self.manifest.name))
        found = (file_at(self.store, own) for own in dict.fromkeys([address, address + packed]))
        return next(filter(None, found), None)


def _by_line(file: CorpusFile, count: int) -> Iterator[str | BrokenLine]:
    """A blank line is a row's, unless it is past the last."""
    lines = (line for n, line in enumerate(lines_in(file)) if n < count or line.text.strip())
    return (line.cell(line.text) for line in lines)


def _under_header(file: CorpusFile, name: str) -> Iterable[str | None]:
    """As fairseq's speech-to-text has them."""
    for own in spellings(name):
        if any(file.read_with(lambda *opened: [table_reader(*opened).find_header(own)])):  # noqa: B023
            return (record[own] or None for _, record in file.records(own))
    return ()
