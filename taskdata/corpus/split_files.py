"""One column of files, through all of a split's tables."""

from __future__ import annotations

import bisect
import io
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from taskdata import keys
from taskdata.corpus import digests
from taskdata.corpus.arrays import concatenated, each_number
from taskdata.corpus.columns import Contents, prefixed
from taskdata.corpus.file_cells import pack_files, widened
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.index import cached_index
from taskdata.storage.base import unwrap
from taskdata.storage.ranged_file import ranged_file
from taskdata.system.memory import pieces


class SplitFiles:
    """One column of files in all of a split's tables. A sample's id counts through them in turn."""

    def __init__(self, columns: Sequence[FileColumn]) -> None:
        self.columns = columns
        #: Gives a file's bytes from memory, once they are preloaded.
        self.preloaded: Callable[[int], memoryview | Exception] | None = None
        self.has_segments = any(column.has_segments for column in columns)
        self.store = max((column.store for column in columns), key=lambda store: store.is_remote)
        self._firsts = list(itertools.accumulate(map(len, columns), initial=0))
        # What is known of them all: of one column, it is in its own index.
        self._whole = first = columns[0]
        if len(columns) > 1:
            identity = [first.column_name, *(column.index.folder for column in columns)]
            index = cached_index("joined", identity, self._join)
            self._whole = FileColumn(self.store, first.root, index, first.column_name)
        self.root, self.index = first.root, self._whole.index

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def headers(self) -> np.ndarray:
        return self._whole.contents["headers"]

    @property
    def seconds(self) -> np.ndarray | None:
        """Each row's start and duration, unless all rows last as long as their files."""
        return self._whole.contents.get("seconds")

    @property
    def is_broken(self) -> np.ndarray:
        return self._whole.contents["is_broken"]

    @property
    def sizes(self) -> np.ndarray | None:
        """In bytes, unless some files were not probed."""
        contents = self._whole.contents
        return None if "probed_rows" in contents else contents.get("bytes")

    @property
    def fingerprint(self) -> str:
        return self._whole.contents["fingerprint"]

    @property
    def digests(self) -> digests.Digests:
        return self._whole.contents["digests"]

    def missing_ids(self) -> list[int]:
        """Some of those that a list names, and that were not there."""
        starts = self.numbered_columns()
        return [
            first + row for first, column in starts for row in column.contents.get("missing", ())
        ]

    def locate(self, index: int) -> tuple[FileColumn, int]:
        """A sample's column, and its row there."""
        place = bisect.bisect(self._firsts, index) - 1
        return self.columns[place], index - self._firsts[place]

    def numbered_columns(self) -> list[tuple[int, FileColumn]]:
        """Each with the id of its first row."""
        return list(zip(self._firsts, self.columns, strict=False))

    def size(self, index: int) -> int | None:
        column, row = self.locate(index)
        return column.size(row)

    def side_keys(self) -> np.ndarray:
        return np.concatenate([column.side_keys() for column in self.columns])

    def distinct(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One of these ids for each of their files, and by id the place of its file among those."""
        places, found = np.zeros(len(self), np.uint32), dict[str, int]()
        for index in each_number(ids):
            column, row = self.locate(index)
            file = f"{column.address(row)} {column.span(row)[:3]}"  # A tar may repeat a name.
            places[index] = found.setdefault(file, len(found))
        return ids[np.unique(places[ids], return_index=True)[1]], places

    def require_intact_index(self, ids: Sequence[int]) -> None:
        own = (self.locate(index)[0].index for index in ids) if len(self.columns) > 1 else ()
        for index in {self.index, *own}:
            index.require_unchanged()

    def can_seek(self, index: int) -> bool:
        column, row = self.locate(index)
        return self.preloaded is not None or column.can_seek(row)

    def open(self, index: int) -> str | BinaryIO:
        """As one of `sources`, for a decoder that reads only a part of it."""
        if self.preloaded:
            data = unwrap(self.preloaded(index))
            return ranged_file(lambda at, length: bytes(data[at : at + length]), len(data), 0, 0)
        column, row = self.locate(index)
        return (not self.store.caches.are_on and column.local_path(row)) or column.open(row)

    def sources(self, ids: Sequence[int]) -> Sequence[str | BinaryIO | Exception]:
        """What to hand to a decoder: a path where there is one, or else the bytes as a file."""
        if self.preloaded is None and not self.store.caches.are_on:
            located = map(self.locate, ids)
            paths = [path for column, row in located if (path := column.local_path(row))]
            if len(paths) == len(ids):
                return paths
        contents = map(self.preloaded, ids) if self.preloaded else self.read(ids)
        return [data if isinstance(data, Exception) else io.BytesIO(data) for data in contents]

    def read(self, ids: Sequence[int]) -> list[bytes | Exception]:
        """Each file's bytes, or why it has none."""
        if len(self.columns) == 1:
            return self.columns[0].read(ids)
        contents: dict[int, bytes | Exception] = {}
        for column, group in itertools.groupby(sorted(ids), lambda index: self.locate(index)[0]):
            wanted = list(group)
            read = column.read([self.locate(index)[1] for index in wanted])
            contents.update(zip(wanted, read, strict=True))
        return [contents[index] for index in ids]

    def _join(self, draft: Path) -> Contents:
        parts = [column.contents for column in self.columns]
        # As for one table, so that the same files are the same data however they are parted.
        heads = () if any("probed_rows" in part for part in parts) else ("bytes", "checksums")
        joined = {k: concatenated(part[k] for part in parts) for k in ("is_broken", *heads)}
        width = max(part["headers"].shape[1] for part in parts)
        joined["headers"] = concatenated(h for p in parts for h in widened(p["headers"], width))
        if any("seconds" in part for part in parts):
            whole = (np.broadcast_to((0, math.inf), (len(column), 2)) for column in self.columns)
            times = (part.get("seconds", w) for part, w in zip(parts, whole, strict=True))
            joined["seconds"] = concatenated(piece for each in times for piece in pieces(each))
        name = self.columns[0].column_name
        facts: Contents = {"digests": digests.joined([part["digests"] for part in parts])}
        if not heads or self.has_segments:
            facts["fingerprint"] = keys.digest(*(part["fingerprint"] for part in parts))
        return pack_files(name, joined) | prefixed(name, facts)
