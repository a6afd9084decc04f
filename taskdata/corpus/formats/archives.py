"""Samples in zip files and WebDataset's tar shards, read where they lie."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from taskdata.corpus.file_index import HEAD_BYTES, FileKind, inspect, inspection_columns
from taskdata.corpus.folders import is_litter
from taskdata.corpus.formats.archive_members import (
    NO_CHECKSUM,
    Member,
    tar_members,
    unpack,
    zip_members,
)
from taskdata.corpus.member_labels import labels_beside
from taskdata.corpus.shards import Scan, ShardedList
from taskdata.errors import DataError
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry, Span
from taskdata.storage.caches import BlockRange, CacheBlock
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.store import Store

_PIECE_BYTES = 1 << 23
_RUNS_KEPT = 256
_MAX_LABEL_BYTES = 1024
_WHERE = ("offset", "stored", "method", "crc")


class ArchiveList(ShardedList):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runs: dict[tuple[int, int], np.ndarray] = {}

    @staticmethod
    def scan(store: Store, shard: Entry, kind: FileKind, columns: tuple[str | None, ...]) -> Scan:
        label_field = columns[1] if columns else None
        read_members = zip_members if extension_of(shard.name) == ".zip" else tar_members
        found, labels, others = [], [], []
        with store.open_entry(shard) as file:
            for member in read_members(file, shard.name, shard.size):
                name, opener = member.name, partial(_open_member, file, member)
                if any(map(is_litter, name.split("/"))):
                    continue
                if extension_of(name) in kind.extensions:
                    found.append(
                        (member, inspect(kind, f"{shard.name}/{name}", member.size, opener))
                    )
                elif extension_of(name) == ".cls" and member.size <= _MAX_LABEL_BYTES:
                    labels.append((member, opener().read().decode("utf-8-sig", "replace").strip()))
                else:
                    others.append(name)
        found.sort(key=lambda own: (own[0].name, own[0].position))
        members = [member for member, _ in found]
        arrays = inspection_columns(inspected for _, inspected in found)
        arrays.update({c: np.array([getattr(m, c) for m in members], np.int64) for c in _WHERE})
        arrays["place"] = arrays["offset"].argsort(kind="stable").argsort()
        own_labels = labels_beside(members, labels, label_field, shard.name)
        return Scan([member.name for member in members], arrays, own_labels, others)

    def address(self, number: int) -> str:
        wrapper = self.index.facts["folder"]
        return f"{self.shard_of(number).name}/{wrapper}{self.name(number)}"

    def span(self, number: int) -> Span:
        shard, stored = self.shard_of(number), int(self.index["stored"][number])
        return Span(
            shard.name, int(self.index["offset"][number]), stored, stored, self._pin(number)
        )

    def _read(self, numbers: Sequence[int]) -> Sequence[bytes | Exception]:
        store = self.store
        if not store.caches.are_on:
            stored = store.fetch([self.span(number) for number in numbers])
            return [self._unpacked(n, data) for n, data in zip(numbers, stored, strict=True)]
        unpacked: dict[int, bytes | Exception] = {}

        def is_sound(place: int, stored: bytes) -> bool:
            unpacked[place] = data = self._unpacked(numbers[place], stored)
            # One that was broken when it was indexed must not keep its neighbours out.
            if isinstance(data, Exception):
                return bool(self.index["is_broken"][numbers[place]])
            return self._is_as_indexed(numbers[place], data)

        stored = store.caches.read([self._part(n) for n in numbers], store.fetch, is_sound)
        return [
            self._unpacked(numbers[place], data) if isinstance(data, Exception) else unpacked[place]
            for place, data in enumerate(stored)
        ]

    def _unpacked(self, number: int, stored: bytes | Exception) -> bytes | Exception:
        if isinstance(stored, Exception):
            raise self.lost_shard(number, stored)
        how = (int(self.index[column][number]) for column in ("bytes", "method", "crc"))
        try:
            return unpack(stored, *how)
        except DataError as error:
            return error

    def _part(self, number: int) -> BlockRange:
        """With a disk to keep them on, a sample's neighbours come in the same request."""
        store, shard, span = self.store, self.shard_of(number), self.span(number)
        start, end = span.start, span.start + int(self.index["stored"][number])
        if store.caches.disk and not store.backend.has_ranges:
            start, end = 0, shard.size
        elif store.caches.disk and self.run_length > 1:
            start, end = self._pieces_of_run(number)[number % self.run_length].tolist()
        whole = Span(shard.name, start, end - start, end - start, span.pin)
        piece = CacheBlock(store.cache_key(whole, store.version(shard)), whole, whole != span)
        return piece, span.start - start, span.length

    def _pieces_of_run(self, number: int) -> np.ndarray:
        """For each sample of a run, the bytes that it shares with those stored next to it."""
        first = number - number % self.run_length
        if (pieces := self._runs.get((first, self.run_length))) is None:
            columns = ("shard", "place", "offset", "stored")
            rows = np.stack([self.index[name][first : first + self.run_length] for name in columns])
            order = np.lexsort(rows[1::-1])
            shards, places, offsets, stored = rows[:, order]
            steps = np.diff([shards, places - np.arange(len(order)), offsets // _PIECE_BYTES])
            is_first = np.concatenate([[True], steps.any(axis=0)])
            firsts = np.flatnonzero(is_first)
            bounds = np.column_stack(
                [offsets[firsts], np.maximum.reduceat(offsets + stored, firsts)]
            )
            pieces = bounds[is_first.cumsum() - 1][order.argsort()]
            if len(self._runs) > _RUNS_KEPT:
                self._runs.clear()
            self._runs[first, self.run_length] = pieces
        return pieces


def _open_member(archive: BinaryIO, member: Member) -> BinaryIO:
    def read(start: int, length: int) -> bytes:
        archive.seek(member.offset + start)
        return archive.read(length)

    if member.method:
        return io.BytesIO(unpack(read(0, member.stored), member.size, member.method, NO_CHECKSUM))
    return ranged_file(read, member.stored, HEAD_BYTES, _PIECE_BYTES)
