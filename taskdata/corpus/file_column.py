"""Reads a column's files, and makes sure that they are still those that were indexed."""

from __future__ import annotations

import io
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import BinaryIO

import numpy as np

from taskdata.corpus.arrays import taken
from taskdata.corpus.file_cells import Stamp
from taskdata.corpus.file_places import FilePlaces
from taskdata.corpus.probing import HEAD_BYTES, head_checksum, unreadable
from taskdata.errors import OutageError, ReplacedError, SampleError, summarise
from taskdata.keys import number_of
from taskdata.storage.base import Entry, Pin, Span, unwrap
from taskdata.storage.block_reader import BlockReader
from taskdata.storage.caches import CacheBlock, Fetch
from taskdata.storage.joined_reads import JoinedReads
from taskdata.storage.local import times_of
from taskdata.storage.ranged_file import ranged_file
from taskdata.system.parallel import claim_core

# Up to this many files, each start compares every file with the index. Above, only a sample.
MAX_FILES_COMPARED, MAX_REMOTE_FILES_COMPARED, FILES_SAMPLED = 50_000, 2000, 256
_BROKEN_FILES_COMPARED = 1000
_PINS_KEPT = 65_536
_MOST_READ_WHOLE = 1 << 19  # One request for all of it costs less than seeking.


def sampled_rows(count: int, most: int | None = None) -> list[int]:
    """Evenly spread, with the first and the last."""
    most = FILES_SAMPLED if most is None else most
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()


class FileColumn(FilePlaces):
    #: Samples are read in runs of this many, which may be fetched together.
    run_length = 1
    #: Who reads them, and how many ranks share them out.
    rank, world_size = 0, 1
    #: The address of a list that states the headers, if they were not read from the files.
    headers_stated_by: str | None = None
    #: That of a list whose durations give only estimates of them. `slack` is then in `contents`.
    durations_stated_by: str | None = None
    #: Whether this run has compared every file with the index.
    was_compared = False

    # Reading.

    def read(self, rows: Sequence[int]) -> list[bytes | Exception]:
        """Each file's bytes, or why it has none. All requests go out at once."""
        contents = self._fetch(rows)
        claim_core()
        look_up = cache(self.store.look_up)  # Many may be in one shard.
        return [
            data
            if isinstance(data, Exception)
            or (self._has_indexed_head(row, data) and self._has_indexed_rest(row, data, look_up))
            else self.changed(row)
            for row, data in zip(rows, contents, strict=True)
        ]

    @property
    def reads_ahead(self) -> bool:
        """Whether `expect` saves requests. With a cache on, neighbours may be there already."""
        is_uncached = self.store.is_remote and not self.store.caches.are_on
        return is_uncached and self.run_length > 1 and not self.has_segments

    def expect(self, rows: Sequence[int]) -> object:
        """These will soon be read, so they may come with a neighbour while the result is kept."""
        # A large one is worth a request of its own, and `open` may want only a part of it.
        spans = (span for span in map(self.span, rows) if (span.length or 0) <= _MOST_READ_WHOLE)
        return self._joined_reads.expect(spans)

    @cached_property
    def _joined_reads(self) -> JoinedReads:
        return JoinedReads(self.store.fetch, self.store.fetch_once)

    @property
    def _from_store(self) -> Fetch:
        return self._joined_reads.fetch if self.store.is_remote else self.store.fetch

    def explain(self, row: int, error: Exception) -> Exception:
        """The error to raise for one that came while this file was read or decoded."""
        return unreadable(self.address(row) + self.segment_name(row), error)

    def can_seek(self, row: int) -> bool:
        """Whether a part of this file can be read without the rest."""
        return not self.containers and self.store.backend.has_ranges

    def open(self, row: int) -> BinaryIO:
        """The file as it was indexed. Where it can, it fetches only what is read of it."""
        span = self.span(row)
        is_small = (self.size(row) or math.inf) <= _MOST_READ_WHOLE
        if is_small or not self.can_seek(row) or (pin := self._current_pin(row)) is None:
            return io.BytesIO(unwrap(self.read([row])[0]))  # This says what is wrong, if anything.
        size = span.length_in(pin.size)
        span = span._replace(length=size, pin=pin)
        reader = BlockReader(self.store, span, partial(self._fetch_parts, row))
        if self._head(row) not in (None, (size, head_checksum(reader.read(0, HEAD_BYTES)))):
            raise self.changed(row)
        return ranged_file(reader.read, size, 0, 0)

    @cached_property
    def _pins(self) -> dict[str, Pin | None]:
        return {}

    def _current_pin(self, row: int) -> Pin | None:
        """None unless the file is known to be the indexed one. A remote one is asked about once."""
        store, address, stamp = self.store, self.span(row).address, self._stamp(row)
        if store.is_remote and stamp and (self.containers or self.was_compared):
            return Pin(*stamp[:2])
        if store.is_remote and (pin := self._pins.get(address)):
            return pin
        if (entry := store.look_up(address)) is None or not self._has_indexed_version(row, entry):
            return None
        if len(self._pins) > _PINS_KEPT:
            self._pins.clear()
        self._pins[address] = pin = Pin.of(entry)
        return pin

    def _fetch_parts(self, row: int, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        """Raises, so that nothing of another version is decoded or cached."""
        store, address = self.store, spans[0].address
        found = store.fetch(spans)
        error = next((data for data in found if isinstance(data, Exception)), None)
        if isinstance(error, ReplacedError):
            if self.span(row).length is None:
                raise self.changed(row)
            self.index.discard()  # An archive takes all its samples with it.
        if error is not None:
            raise self._lost_container(row, error) if self.containers else error
        entry = None if store.is_remote else store.look_up(address)
        if entry and not self._has_indexed_version(row, entry) and not self._is_touched(row, entry):
            raise self.changed(row)
        return found

    def _fetch(self, rows: Sequence[int]) -> Sequence[bytes | Exception]:
        store, spans = self.store, list(map(self._pinned_span, rows))
        if store.caches.are_on:
            keys_ = map(store.cache_key, spans, self._current_versions(rows))
            blocks = [(block, 0, None) for block in map(CacheBlock, keys_, spans)]
            found: Sequence[bytes | Exception] = store.caches.read(
                blocks,
                self._from_store,
                lambda place, data: self._has_indexed_head(rows[place], data),
            )
        else:
            found = self._from_store(spans)
        for span, data in zip(spans, found, strict=True):
            if isinstance(data, ReplacedError) and span.length is not None:
                self.index.discard()
                raise data  # An archive takes all its samples with it, so none may be skipped.
        pairs = zip(rows, found, strict=True)
        return [
            self.changed(row) if isinstance(data, ReplacedError) else data for row, data in pairs
        ]

    def _pinned_span(self, row: int) -> Span:
        span = self.span(row)
        return span._replace(pin=self._pin(row, span)) if self.store.is_remote else span

    def _pin(self, row: int, span: Span) -> Pin | None:
        """A whole file's version is not worth a request of its own, so the answer must tell."""
        is_wanted = span.length is not None or (self.store.checks_answers and self._head(row))
        return Pin(*stamp[:2]) if is_wanted and (stamp := self._stamp(row)) else None

    def _lost_container(self, row: int, error: BaseException) -> OutageError:
        if isinstance(error, OutageError):
            return error
        return OutageError(
            f"{self._container(row).name}: {summarise(error)}. It was there when the run began. "
            "Put it back, and run again."
        )

    @cached_property
    def _versions(self) -> np.ndarray:
        return np.zeros(len(self), np.uint64)

    def _current_versions(self, rows: Sequence[int]) -> list[int]:
        """Where this run has not compared the files with the index, each is asked for once."""
        if self.was_compared and self.contents["has_versions"]:
            return self.contents["stamps"][list(rows), 1].tolist()
        store, unknown = self.store, [row for row in rows if not self._versions[row]]
        entries = store.each(store.look_up, [self.span(row).address for row in unknown])
        self._versions[unknown] = [number_of(store.version(entry)) for entry in entries]
        return self._versions[list(rows)].tolist()

    # Whether a file is still the one that was indexed.

    @property
    def compares_all(self) -> bool:
        most = MAX_REMOTE_FILES_COMPARED if self.store.is_remote else MAX_FILES_COMPARED
        return len(self.contents.get("stamps", ())) <= most

    def is_current(self) -> bool:
        """Of many files, it asks only for a sample and the broken ones: users mend those."""
        stamps, rows = (
            self.contents.get("stamps", np.empty((0, 2))),
            self.contents.get("probed_rows"),
        )
        places = np.arange(len(stamps) * self.compares_all)
        if not self.compares_all:
            is_broken = self.contents["is_broken"][slice(None) if rows is None else rows]
            broken = np.flatnonzero(is_broken)[:_BROKEN_FILES_COMPARED]
            places = np.union1d(broken, sampled_rows(len(stamps)))
        files = self.file_addresses((places if rows is None else rows[places]).tolist())
        distinct = dict.fromkeys(files)
        entries = dict(zip(distinct, self.store.each(self.store.look_up, distinct), strict=True))
        pins = (Pin.of(entries[file] or Entry(file, False)) for file in files)
        return list(map(list, pins)) == taken(stamps, places)[:, :2].tolist()

    def unnoticed_changes(self) -> Iterator[int]:
        """A number for each file that a start does not compare, and that may not be as indexed."""
        if self.containers or (self.compares_all and "probed_rows" not in self.contents):
            return
        store, addresses = self.store, (self.span(row).address for row in range(len(self)))
        look_up = lru_cache(_PINS_KEPT)(store.look_up)  # Many may be segments of one.
        for row, entry in enumerate(store.each(look_up, addresses)):
            if entry is None:
                is_same = self.contents["is_broken"].item(row)
            else:
                can_tell = not store.is_remote or self._stamp(row) is not None
                is_same = can_tell and self._has_indexed_version(row, entry)
            if not is_same:
                yield number_of(f"{row} {entry and Pin.of(entry)}")

    def file_addresses(self, rows: Sequence[int]) -> list[str]:
        """For rows from all over a large index, each of which brings many pages into memory."""
        found = []
        for row in rows:
            found.append(self.span(row).address)
            if len(self) > MAX_FILES_COMPARED:
                self.index.let_go()
        return found

    def require_unchanged(self, row: int, path: str) -> None:
        """For a file that a decoder has just read from its `local_path`."""
        try:
            status = os.stat(path)
        except OSError:
            return  # It has gone since it was read, or the decoder has said why not.
        if stamp := self._stamp(row):
            now = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if now == (stamp.size, stamp.modified, stamp.changed):
                return
        elif status.st_ctime_ns <= self.contents["indexed_at"]:
            return
        if self.store.is_remote:  # Its version would cost a request.
            if (head := self._head(row)) and status.st_size != head[0]:
                raise self.changed(row)
        elif not self._has_indexed_version(row, self.store.look_up(self.span(row).address)):
            (data,) = self.read([row])  # Its bytes may yet show that it is the same.
            if isinstance(data, Exception):
                raise data

    def changed(self, row: int) -> SampleError:
        """The error for a file that is no longer as the index has it."""
        self.index.discard()
        return SampleError(
            f"{self.address(row)}{self.segment_name(row)} has changed since it was indexed. "
            "Run again to index it anew."
        )

    def _place(self, row: int) -> int | None:
        """Among the rows that were probed."""
        rows = self.contents.get("probed_rows")
        if rows is None or len(rows) == len(self):
            return row
        place = int(rows.searchsorted(row))
        return place if place < len(rows) and rows.item(place) == row else None

    def _stamp(self, row: int) -> Stamp | None:
        """That of the file that holds this one's bytes."""
        if self.containers:
            return Stamp.of(self.store, self._container(row))
        place = self._place(row)
        return None if place is None else Stamp._make(self.contents["stamps"][place].tolist())

    def _head(self, row: int) -> tuple[int, int] | None:
        """A readable file's size, and the checksum of its first bytes."""
        contents = self.contents
        if contents["is_broken"].item(row) or (place := self._place(row)) is None:
            return None
        return contents["bytes"].item(place), contents["checksums"].item(place)

    def _has_indexed_head(self, row: int, data: bytes) -> bool:
        return self._head(row) in (None, (len(data), head_checksum(data)))

    def _has_indexed_version(self, row: int, entry: Entry | None) -> bool:
        """A file that has gone since it was read has not changed."""
        if entry is None:
            return True
        if self.containers:
            return entry[2:] == self._container(row)[2:]
        if stamp := self._stamp(row):
            return stamp[:2] == Pin.of(entry)
        return times_of(self.store, entry)[1] <= self.contents["indexed_at"]

    def _has_indexed_rest(
        self, row: int, data: bytes, look_up: Callable[[str], Entry | None]
    ) -> bool:
        """Past the head, a local file's version has to tell. A remote read is pinned to its own."""
        contents = self.contents
        if self.store.is_remote or contents["is_broken"].item(row):
            return True
        if len(data) <= HEAD_BYTES and self._head(row):
            return True
        if self._has_indexed_version(row, entry := look_up(self.span(row).address)):
            return True
        if self._is_touched(row, entry):
            return True
        return "crc" in contents and zlib.crc32(data) == contents["crc"].item(row)

    def _is_touched(self, row: int, entry: Entry | None) -> bool:
        """A chmod, or a backup's hard link, gives a file a new version and must not end a job."""
        modified = (self._stamp(row) or Stamp()).modified
        return bool(modified) and modified == Stamp.of(self.store, entry).modified
