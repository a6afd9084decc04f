"""Reads the samples of zip and tar files, with their neighbours where a cache keeps those."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_members import Member, unpack
from taskdata.errors import DataError
from taskdata.storage.base import Span
from taskdata.storage.caches import BlockRange, CacheBlock

_BLOCK_BYTES = 1 << 23
_RUNS_KEPT = 256


def lists_in(files: FileColumn) -> list[tuple[int, Member]]:
    """The members that are no sample's caption or annotation, with their archives' numbers."""
    return [(number, Member(*own)) for number, *own in files.contents["lists"]]


class ArchiveColumn(FileColumn):
    def address(self, row: int) -> str:
        return f"{self._container(row).name}/{self.contents['folder']}{self.paths[row]}"

    def can_seek(self, row: int) -> bool:
        is_stored = self.contents["method"].item(row) == zipfile.ZIP_STORED
        return is_stored and self.store.backend.has_ranges

    def _fetch(self, rows: Sequence[int]) -> Sequence[bytes | Exception]:
        store = self.store
        if not store.caches.are_on:
            spans = list(map(self._pinned_span, rows))
            return list(map(self._unpacked, rows, self._from_store(spans)))
        unpacked: dict[int, bytes | Exception] = {}

        def is_sound(place: int, stored: bytes) -> bool:
            unpacked[place] = data = self._unpacked(rows[place], stored)
            # One that was broken when it was indexed must not keep its neighbours out.
            if isinstance(data, Exception):
                return bool(self.contents["is_broken"][rows[place]])
            return self._has_indexed_head(rows[place], data)

        disk = self.run_length > 1 and store.caches.disk
        serves_all = disk.serves_all_ranks(self.rank, self.world_size) if disk else False
        ranges = [self._block_range(row, serves_all) for row in rows]
        stored = store.caches.read(ranges, self._from_store, is_sound)
        return [
            self._unpacked(rows[place], data) if isinstance(data, Exception) else unpacked[place]
            for place, data in enumerate(stored)
        ]

    def _unpacked(self, row: int, stored: bytes | Exception) -> bytes | Exception:
        if isinstance(stored, Exception):
            raise self._lost_container(row, stored)
        try:
            return unpack(stored, *(self.contents[k].item(row) for k in ("bytes", "method", "crc")))
        except DataError as error:
            return error

    def _block_range(self, row: int, serves_all_ranks: bool) -> BlockRange:
        """A sample's neighbours come with it, if whoever reads them will look on this disk."""
        store, shard, span = self.store, self._container(row), self._pinned_span(row)
        disk, version = store.caches.disk, store.version(shard)

        def within(start: int, end: int) -> BlockRange:
            whole = Span(shard.name, start, end - start, end - start, span.pin)
            block = CacheBlock(store.cache_key(whole, version), whole, whole != span)
            return block, span.start - start, span.length

        if disk and not store.backend.has_ranges:
            return within(0, shard.size)
        if disk and self.run_length > 1:
            shared = within(*self._blocks_of_run(row)[row % self.run_length].tolist())
            if serves_all_ranks or disk.has(shared[0].key):
                return shared
        return within(span.start, span.start + self.contents["length"].item(row))

    @cached_property
    def _runs(self) -> dict[tuple[int, int], np.ndarray]:
        return {}

    def _blocks_of_run(self, row: int) -> np.ndarray:
        """For each sample of a run, the bytes that it shares with those stored next to it."""
        first = row - row % self.run_length
        if (blocks := self._runs.get((first, self.run_length))) is None:
            columns = ("container", "place", "start", "length")
            rows = np.stack(
                [self.contents[name][first : first + self.run_length] for name in columns]
            )
            order = np.lexsort(rows[1::-1])
            shards, places, offsets, stored = rows[:, order]
            steps = np.diff([shards, places - np.arange(len(order)), offsets // _BLOCK_BYTES])
            is_first = np.concatenate([[True], steps.any(axis=0)])
            firsts = np.flatnonzero(is_first)
            bounds = np.column_stack(
                [offsets[firsts], np.maximum.reduceat(offsets + stored, firsts)]
            )
            blocks = bounds[is_first.cumsum() - 1][order.argsort()]
            if len(self._runs) > _RUNS_KEPT:
                self._runs.clear()
            self._runs[first, self.run_length] = blocks
        return blocks
