"""A corpus's files, as flat arrays: a Python list of paths would grow in every worker."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from taskdata.errors import ReplacedError, SampleError
from taskdata.storage.addresses import below, is_absolute
from taskdata.storage.base import Pin, Span, version_number
from taskdata.storage.caches import Piece
from taskdata.storage.file_index import head_checksum
from taskdata.storage.index_cache import Index
from taskdata.storage.store import Store
from taskdata.storage.threads import claim_core
from taskdata.urls import public

Source = str | BinaryIO


class FileList:
    """Files below `root`, numbered as in the index, which has more columns about them."""

    #: Samples are read in runs of this many, which may be fetched together.
    run_length = 1
    #: The folder of a split, such as "train/", which is no part of its samples' names.
    split_folder = ""

    def __init__(self, store: Store, root: str, index: Index, versions_hold: bool = False) -> None:
        self.store = store
        self.root = root
        self.index = index
        #: Gives a file's bytes from memory, once they are preloaded.
        self.preloaded: Callable[[int], bytes | Exception] | None = None
        self._versions_hold = versions_hold
        self._versions: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_versions": None}

    def __len__(self) -> int:
        return len(self.index["name_ends"])

    def name(self, number: int) -> str:
        index = self.index
        start, end = index["name_starts"][number], index["name_ends"][number]
        return os.fsdecode(index["names"][start:end].tobytes())

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def sample_name(self, number: int) -> str:
        """What tells a file from the others, wherever the data is."""
        if not is_absolute(name := self.name(number)):
            return name.removeprefix(self.split_folder)
        return self.address(number).removeprefix(f"{self.root.rstrip('/')}/")

    def side_keys(self) -> np.ndarray:
        """A number for each file that stays its own when others come and go."""
        names = (self.name(n).removeprefix(self.split_folder) for n in range(len(self)))
        return np.fromiter((zlib.crc32(os.fsencode(name)) for name in names), np.uint64)

    def holder_of(self, number: int) -> FileList:
        """The list that has this file, where several are joined."""
        return self

    def require_index_unchanged(self, numbers: Sequence[int]) -> None:
        for holder in {self, *map(self.holder_of, numbers)}:
            holder.index.require_unchanged()

    def address(self, number: int) -> str:
        return public(self.span(number).address)

    def span(self, number: int) -> Span:
        return Span(below(self.root, self.name(number)), 0, None, self.size(number))

    def broken_addresses(self) -> Iterator[str]:
        return (self.span(int(n)).address for n in np.flatnonzero(self.index["is_broken"]))

    def size(self, number: int) -> int | None:
        return int(self.index["bytes"][number]) if "bytes" in self.index else None

    def sources(self, numbers: Sequence[int]) -> Sequence[Source | Exception]:
        """What to hand to a decoder: a path where there is one, or else the bytes as a file."""
        if self.preloaded is None and not self.store.caches.are_on:
            paths = [path for number in numbers if (path := self.local_path(number))]
            if len(paths) == len(numbers):
                return paths
        contents = map(self.preloaded, numbers) if self.preloaded else self.read(numbers)
        return [data if isinstance(data, Exception) else io.BytesIO(data) for data in contents]

    def local_path(self, number: int) -> str | None:
        return self.store.local_path(below(self.root, self.name(number)))

    def read(self, numbers: Sequence[int]) -> list[bytes | Exception]:
        """Each file's bytes, or why it has none. All requests go out at once."""
        contents = self._read(numbers)
        claim_core()
        return [
            data if isinstance(data, Exception) or self._is_as_indexed(n, data) else self.changed(n)
            for n, data in zip(numbers, contents, strict=True)
        ]

    def changed(self, number: int) -> SampleError:
        """The error for a file that is no longer as the index has it."""
        self.index.discard()
        return SampleError(
            f"{self.address(number)} has changed since it was indexed. Run again to index it anew."
        )

    def _read(self, numbers: Sequence[int]) -> Sequence[bytes | Exception]:
        store, spans = self.store, [self.span(number) for number in numbers]
        if store.is_remote:
            spans = [own._replace(pin=self._pin(n)) for n, own in zip(numbers, spans, strict=True)]
        found = self._through_caches(numbers, spans) if store.caches.are_on else store.fetch(spans)
        for span, data in zip(spans, found, strict=True):
            if isinstance(data, ReplacedError) and span.length is not None:
                raise data  # An archive takes all its samples with it, so none may be skipped.
        pairs = zip(numbers, found, strict=True)
        return [self.changed(n) if isinstance(own, ReplacedError) else own for n, own in pairs]

    def _pin(self, number: int) -> Pin | None:
        """For a remote file. It is not worth a request of its own, so the answer must tell."""
        index, tells = self.index, self.store.backend._checks_answers
        if not tells or not index.facts.get("has_versions") or index["is_broken"][number]:
            return None
        return Pin(index["bytes"].item(number), index["versions"].item(number))

    def _through_caches(
        self, numbers: Sequence[int], spans: Sequence[Span]
    ) -> Sequence[bytes | Exception]:
        store = self.store
        versions = zip(spans, self._current_versions(numbers), strict=True)
        pieces = [Piece(store.cache_key(span, version), span) for span, version in versions]
        parts = [(piece, 0, None) for piece in pieces]
        return store.caches.read(
            parts, store.fetch, lambda n, d: self._is_as_indexed(numbers[n], d)
        )

    def _is_as_indexed(self, number: int, data: bytes) -> bool:
        if "checksums" not in self.index or self.index["is_broken"][number]:
            return True
        checksum = self.index["checksums"][number]
        return len(data) == self.size(number) and head_checksum(data) == checksum

    def _current_versions(self, numbers: Sequence[int]) -> list[int]:
        """Where this run has not compared the files with the index, each is asked for once."""
        if self._versions_hold:
            return self.index["versions"][list(numbers)].tolist()
        if self._versions is None:
            self._versions = np.zeros(len(self), np.uint64)
        store, unknown = self.store, [n for n in numbers if not self._versions[n]]
        entries = store.each(store.look_up, [self.span(number).address for number in unknown])
        for number, entry in zip(unknown, entries, strict=True):
            self._versions[number] = version_number(store.version(entry))
        return self._versions[list(numbers)].tolist()


def names_in(index: Index) -> Iterator[str]:
    text, spans = (
        index["names"].tobytes(),
        (index[k].tolist() for k in ("name_starts", "name_ends")),
    )
    return (os.fsdecode(text[start:end]) for start, end in zip(*spans, strict=True))
