"""A corpus's files, as flat arrays: a Python list of paths would grow in every worker."""

from __future__ import annotations

import functools
import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from taskdata.corpus.digests import Digests
from taskdata.corpus.file_index import HEAD_BYTES, head_checksum
from taskdata.corpus.index import Index
from taskdata.errors import ReplacedError, SampleError
from taskdata.storage.addresses import below, is_absolute
from taskdata.storage.base import Entry, Pin, Span, version_number
from taskdata.storage.caches import CacheBlock
from taskdata.storage.local import times_of
from taskdata.storage.store import Store
from taskdata.system.threads import claim_core
from taskdata.urls import public

Source = str | BinaryIO
#: Of a corpus with too many files to compare all with the index at each start, this many are.
FILES_SAMPLED = 256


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
        look_up = functools.cache(self.store.look_up)  # Many may be in one shard.
        return [
            data
            if isinstance(data, Exception)
            or (self._is_as_indexed(number, data) and self._is_rest_same(number, data, look_up))
            else self.changed(number)
            for number, data in zip(numbers, contents, strict=True)
        ]

    def require_unchanged(self, number: int, path: str) -> None:
        """For a file that a decoder has just read from its `local_path`."""
        try:
            status = os.stat(path)
        except OSError:
            return  # It has gone since it was read, or the decoder has said why not.
        if self._is_untouched(number, status):
            return
        if self.store.is_remote:  # Its version would cost a request.
            if (known := self._indexed_head(number)) and status.st_size != known[0]:
                raise self.changed(number)
            return
        entry = self.store.look_up(self._file_of(number))
        if entry is not None and not self._has_indexed_version(number, entry):
            (data,) = self.read([number])  # Its bytes may yet show that it is the same.
            if isinstance(data, Exception):
                raise data

    def have_indexed_versions(self, numbers: Sequence[int]) -> bool:
        """Asks the store. Files that could not be read when they were indexed do not count."""
        numbers = [number for number in numbers if self._indexed_head(number)]
        addresses = list(map(self._file_of, numbers))
        distinct = dict.fromkeys(addresses)
        entries = dict(zip(distinct, self.store.each(self.store.look_up, distinct), strict=True))
        return all(
            (entry := entries[address]) and self._has_indexed_version(number, entry)
            for number, address in zip(numbers, addresses, strict=True)
        )

    def digests(self) -> Digests:
        return self.index.facts.get("digests", {})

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
        pieces = [CacheBlock(store.cache_key(span, version), span) for span, version in versions]
        parts = [(piece, 0, None) for piece in pieces]
        return store.caches.read(
            parts, store.fetch, lambda n, d: self._is_as_indexed(numbers[n], d)
        )

    def _is_as_indexed(self, number: int, data: bytes) -> bool:
        known = self._indexed_head(number)
        return not known or known == (len(data), head_checksum(data))

    def _is_rest_same(
        self, number: int, data: bytes, look_up: Callable[[str], Entry | None]
    ) -> bool:
        """Past the head, a local file's version has to tell. A remote read is pinned to its own."""
        if self.store.is_remote or self.index["is_broken"][number]:
            return True
        if len(data) <= HEAD_BYTES and self._indexed_head(number):
            return True
        entry = look_up(self._file_of(number))
        if entry is None or self._has_indexed_version(number, entry):
            return True
        # A chmod, or a backup's hard link, gives a file a new version and must not end a job.
        modified = self._indexed_times(number)[0]
        if modified and modified == times_of(self.store, entry)[0]:
            return True
        return self._is_whole_as_indexed(number, data)

    def _is_untouched(self, number: int, status: os.stat_result) -> bool:
        """A short cut to `_has_indexed_version`, since it is asked for every sample."""
        is_as_indexed = self._indexed_times(number) == [status.st_mtime_ns, status.st_ctime_ns]
        return is_as_indexed and status.st_size == self.index["bytes"].item(number)

    def _indexed_times(self, number: int) -> Sequence[int]:
        """Those of `_file_of`, as `times_of` gave them."""
        return self.index["times"][number].tolist()

    def _indexed_head(self, number: int) -> tuple[int, int] | None:
        """A file's size and the checksum of its first bytes, if the index has them."""
        if self.index["is_broken"][number]:
            return None
        return int(self.index["bytes"][number]), int(self.index["checksums"][number])

    def _file_of(self, number: int) -> str:
        """The address of the file that holds a sample."""
        return self.span(number).address

    def _has_indexed_version(self, number: int, entry: Entry) -> bool:
        """`entry` is that of `_file_of`, as it is now."""
        if not entry.version:
            return entry.size == self.size(number)
        return version_number(self.store.version(entry)) == self.index["versions"].item(number)

    def _is_whole_as_indexed(self, number: int, data: bytes) -> bool:
        """False unless the index has a checksum of all of the file."""
        return False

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


def sampled_rows(count: int) -> list[int]:
    """Evenly spread, with the first and the last."""
    return np.linspace(0, count - 1, min(count, FILES_SAMPLED)).astype(int).tolist()
