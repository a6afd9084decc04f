"""The files around a table's samples: in their folder, or in their archives."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.corpus import file_column
from taskdata.corpus.cells import CellReader, IndexedCells, pack_cells
from taskdata.corpus.columns import Contents
from taskdata.corpus.file_column import FileColumn, sampled_rows
from taskdata.corpus.formats.archive_members import Member, open_member, read_members
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.formats.folders import has_same_folders
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.listing import FolderTree
from taskdata.corpus.locations import Location
from taskdata.storage.base import Entry
from taskdata.system.progress import progress_bar


class Shard(NamedTuple):
    """An open archive."""

    number: int
    address: str
    file: BinaryIO
    #: By their paths. A tar may have one several times.
    members: Mapping[str, Sequence[Member]]
    #: The table's rows that are in it.
    rows: list[int]

    def open(self, member: Member) -> CorpusFile:
        def beside(name: str) -> CorpusFile | None:
            found = self.members.get(posixpath.join(posixpath.dirname(member.name), name))
            return self.open(found[-1]) if found else None

        opener = partial(open_member, self.file, member)
        return CorpusFile(f"{self.address}/{member.name}", member.size, opener, None, beside)


@dataclass(frozen=True)
class Surroundings:
    samples: FileColumn
    location: Location
    tree: Callable[[], FolderTree]

    @cached_property
    def loose(self) -> dict[str, Entry]:
        """By their paths."""
        return {entry.name: entry for entry in self.tree().files}

    def open(self, path: str) -> CorpusFile:
        entry = self.loose[path]._replace(name=self.location.address(path))
        return CorpusFile.of(self.location.store, entry)

    def path_of(self, row: int) -> str:
        """A sample's, in its archive or from the location's root."""
        if self.samples.containers:
            return self.samples.contents["folder"] + self.samples.paths[row]
        return self.samples.span(row).address.removeprefix(f"{self.location.root.rstrip('/')}/")

    def shards(self) -> Iterator[Shard]:
        """Each is open until the next is asked for."""
        if not (entries := self.samples.containers):
            return
        numbers = self.samples.contents["container"]
        order = numbers.argsort(kind="stable")
        groups = np.split(order, numbers[order].searchsorted(np.arange(1, len(entries))))
        for number in progress_bar("indexing fields", len(entries), "shard", range(len(entries))):
            if not len(groups[number]):
                continue
            entry, members = entries[number], dict[str, list[Member]]()
            with self.samples.store.open_entry(entry) as file:
                for member in read_members(file, entry.name, entry.size):
                    members.setdefault(member.name, []).append(member)
                yield Shard(number, entry.name, file, members, groups[number].tolist())

    def cells(self, identity: Sequence[object], read: CellReader) -> IndexedCells:
        return IndexedCells(self.index(identity, partial(pack_cells, len(self.samples), read)))

    def index(self, identity: Sequence[object], build: Callable[[], Contents]) -> Index:
        """It is built again when a file changes. A large folder is not listed to find that out."""

        def is_current(index: Index) -> bool:
            is_same = has_same_folders(self.location, index.facts["watched"])
            return is_same or index.facts["signature"] == self._signature

        def with_versions(draft: Path) -> Contents:
            return {**build(), "signature": self._signature, "watched": self._watched()}

        identity = [self.samples.index.folder, *identity]
        return cached_index("around", identity, with_versions, is_current)

    @cached_property
    def _signature(self) -> str:
        return keys.digest(ascii(list(self.loose.values())))

    def _watched(self) -> list[tuple[str, str]]:
        """The folders, and a spread of the files of each extension."""
        files, folders = self.tree()
        if len(files) <= file_column.MAX_FILES_COMPARED or not folders:
            return []
        alike: dict[str, list[Entry]] = {}
        for entry in files:
            alike.setdefault(entry.name.partition(".")[2].rpartition(".")[2], []).append(entry)
        spread = (own[place] for own in alike.values() for place in sampled_rows(len(own)))
        return [(entry.name, entry.version) for entry in (*folders, *spread)]
