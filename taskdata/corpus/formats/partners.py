"""Columns that are files beside each sample, as in WebDataset: `a.txt` and `a.json` for `a.jpg`.

A column's name is their extension, and `json.KEY` reaches inside one.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from taskdata.addresses import without_extension
from taskdata.corpus.cells import IndexedCells, Names, cell_in, spellings
from taskdata.corpus.columns import Contents
from taskdata.corpus.file_cells import FilesWriter, Reference, pack_files
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_column import ArchiveColumn
from taskdata.corpus.formats.archive_members import Member, key_of
from taskdata.corpus.formats.base import TEXT, CorpusFile
from taskdata.corpus.formats.surroundings import Shard, Surroundings
from taskdata.corpus.probing import FileKind, Probe, probe_file
from taskdata.corpus.refusals import refused
from taskdata.corpus.table import index_files, probe_files
from taskdata.corpus.table_columns import TableColumns
from taskdata.errors import DataError

logger = logging.getLogger(__name__)

_JSON = "json"
_NAMING_ROWS = 4
# TIMIT's sentences start with their first and last frame, as its phones do.
_TIMITS = re.compile(r"\d+ \d{4,} (.*)")


@dataclass(frozen=True)
class PartnerColumns(TableColumns):
    around: Surroundings

    def values(self, name: str) -> IndexedCells:
        return self.around.cells(["partners", name], partial(self._cells, name))

    def files(self, name: str, kind: FileKind) -> FileColumn | None:
        extensions = [extension[1:] for extension in sorted(kind.extensions)]
        if kind.has_extension(f"key.{name}"):
            extensions = [name]
        else:  # As the column "mask" is in a.mask.png.
            named = [f"{name}.{extension}" for extension in extensions]
            extensions = named + extensions * (name == kind.name)
        identity = ["partner files", name, *kind.identity()]
        index = self._packed_files if self.around.samples.containers else self._loose_files
        return index(identity, extensions, kind)

    def _cells(self, name: str, names: Names) -> Iterator[tuple[int, Any]]:
        around = self.around

        def loose_cell(row: int) -> Any:
            def find(extensions: Sequence[str]) -> CorpusFile | None:
                path = _partner(around.path_of(row), extensions, around.loose)
                return around.open(path) if path else None

            return _cell(name, find, names)

        def packed_cell(shard: Shard, row: int) -> Any:
            def find(extensions: Sequence[str]) -> CorpusFile | None:
                member = self._member(shard, row, extensions)
                return shard.open(member) if member else None

            return _cell(name, find, names)

        for shard in around.shards():
            names.add(self._extensions(shard.rows, shard.members))
            yield from ((row, packed_cell(shard, row)) for row in shard.rows)
        if not around.samples.containers:
            names.add(self._extensions(rows := range(len(around.samples)), around.loose))
            yield from enumerate(around.location.store.each(loose_cell, rows))

    def _extensions(self, rows: Sequence[int], paths: Iterable[str]) -> list[str]:
        starts = tuple(f"{key_of(self.around.path_of(row))}." for row in rows[:_NAMING_ROWS])
        return [path[len(key_of(path)) + 1 :] for path in paths if path.startswith(starts)]

    def _member(self, shard: Shard, row: int, extensions: Sequence[str]) -> Member | None:
        """Where a tar has a key several times, each sample has the partner that is stored by it."""
        own = self.around.path_of(row)
        if not (path := _partner(own, extensions, shard.members)):
            return None
        start, partners = self.around.samples.contents["start"].item(row), shard.members[path]
        starts = sorted(member.offset for member in shard.members[own])
        if len(partners) == len(starts):
            return sorted(partners, key=lambda member: member.offset)[starts.index(start)]
        nearest = min(partners, key=lambda member: abs(member.offset - start))
        is_own = start == min(starts, key=lambda other: abs(other - nearest.offset))
        return nearest if is_own else None

    def _loose_files(
        self, identity: Sequence[object], extensions: Sequence[str], kind: FileKind
    ) -> FileColumn | None:
        around, samples = self.around, self.around.samples
        store, root = around.location.store, around.location.root

        def find(names: Names) -> Iterator[tuple[int, Any]]:
            paths = map(around.path_of, range(len(samples)))
            return enumerate(_partner(path, extensions, around.loose) for path in paths)

        def cell(row: int) -> Reference:
            cause = f"there is no {kind.name} file of its name beside it. Add one."
            return Reference(paths[row][0]) if paths[row] else refused(samples.address(row), cause)

        def build() -> Contents:
            cells = map(cell, range(len(samples)))
            return pack_files(kind.name, probe_files(store, root, cells, kind, len(samples)))

        if (paths := around.cells(identity, find)).is_blank:
            return None
        return index_files(store, root, [paths.index.folder], kind, build)

    def _packed_files(
        self, identity: Sequence[object], extensions: Sequence[str], kind: FileKind
    ) -> FileColumn | None:
        """One that is missing is an empty file."""
        samples = self.around.samples

        def build() -> Contents:
            files = FilesWriter()
            for shard in self.around.shards():
                for row in shard.rows:
                    if member := self._member(shard, row, extensions):
                        file = shard.open(member)
                        probe = probe_file(kind, file.address, file.size, file.open)
                    else:
                        path = f"{key_of(self.around.path_of(row))}.{extensions[-1]}"
                        member, probe = Member(path, 0, 0, 0), Probe(0, 0, None)
                    cell = Reference(member.name, member.offset, member.stored)
                    stored = {"method": member.method, "crc": member.crc, "container": shard.number}
                    files.append(cell, probe, (), **stored)
            packed = files.pack()
            places = np.lexsort((packed["start"], packed["container"])).argsort()
            return {
                **pack_files(kind.name, {**packed, "place": places, "folder": ""}),
                "rows": samples.contents["container"].argsort(kind="stable").argsort(),
                "has_files": bool(packed["bytes"].any()),
            }

        if not (index := self.around.index(identity, build)).facts["has_files"]:
            return None
        files = ArchiveColumn(samples.store, samples.root, index, kind.name, samples.containers)
        return files.take([], index["rows"])


def _partner(path: str, extensions: Sequence[str], paths: Container[str]) -> str | None:
    keys = dict.fromkeys([without_extension(path), key_of(path), path])
    names = (f"{key}.{form}" for key in keys for e in extensions for form in (e, e.upper()))
    return next((name for name in names if name in paths), None)


def _cell(name: str, find: Callable[[Sequence[str]], CorpusFile | None], names: Names) -> Any:
    """A key of the JSON needs no `json.` before it."""
    outer, mark, key = name.partition(f"{_JSON}.")
    extension, key = (outer + _JSON, key) if mark else (_JSON, name)
    own = spellings(name)
    whole = find(own) or find([f"{plain}.gz" for plain in own])
    if not (file := whole or find([extension, f"{extension}.gz"])):
        return None
    try:
        text = "\n".join(file.lines()).strip()
        record = None if whole else json.loads(text)
    except (DataError, ValueError, RecursionError) as error:
        if isinstance(error, DataError) and type(error) is not DataError:
            raise
        logger.warning('%s gives its sample no "%s": %s', file.address, name, error)
        return None
    if isinstance(record, dict):
        names.add([f"{extension}.{inner}" for inner in record])
    if whole and name == TEXT and (timed := _TIMITS.fullmatch(text)) and find(["phn"]):
        return timed[1]
    return text if whole else cell_in(record, key)
