"""Reads through the node's disk cache, then memcached, and only then from the source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from taskdata.config.groups import StorageConfig
from taskdata.storage.base import Span
from taskdata.storage.disk_cache import DiskCache
from taskdata.storage.memcached import Memcached

# Pieces can be large, and each is locked and in memory while it is fetched.
_SHARED_PIECES_AT_ONCE = 8


class CacheBlock(NamedTuple):
    """What is fetched and cached as one. Its key changes whenever its source does."""

    key: str
    span: Span
    #: It holds several samples, so that other threads and ranks may want it at the same time.
    is_shared: bool = False


#: `length` bytes of a piece from `start`, or all that follow.
BlockRange = tuple[CacheBlock, int, int | None]
#: Whether the bytes of the part with this number are as they were indexed.
Check = Callable[[int, bytes], bool]
Fetch = Callable[[Sequence[Span]], Sequence[bytes | Exception]]


class Caches:
    def __init__(self, cfg: StorageConfig) -> None:
        self.disk = cfg.disk_cache and DiskCache(cfg.disk_cache.dir, cfg.disk_cache.max_bytes)
        self.memcached = cfg.memcached and Memcached(cfg.memcached.servers)
        self.are_on = bool(self.disk or self.memcached)

    def read(
        self, parts: Sequence[BlockRange], fetch: Fetch, is_sound: Check = lambda number, data: True
    ) -> list[bytes | Exception]:
        """What fails `is_sound` is neither kept, nor taken from a cache."""
        found: dict[int, bytes | Exception] = {}
        wanted: dict[CacheBlock, list[int]] = defaultdict(list)

        def is_on_disk(number: int) -> bool:
            piece, start, length = parts[number]
            data = self.disk.get(piece.key, start, length) if self.disk else None
            if data is None or not is_sound(number, data):
                return False
            found[number] = data
            return True

        def share_out(piece: CacheBlock, data: bytes | Exception) -> bool:
            is_whole = isinstance(data, bytes) and piece.span.expected in (None, len(data))
            for number in wanted[piece]:
                _, start, length = parts[number]
                end = None if length is None else start + length
                found[number] = own = data if isinstance(data, Exception) else data[start:end]
                is_whole &= isinstance(own, bytes) and is_sound(number, own)
            return is_whole

        for number, (piece, _, _) in enumerate(parts):
            if piece in wanted or not is_on_disk(number):
                wanted[piece].append(number)
        shared = [piece for piece in wanted if piece.is_shared]
        starts = range(0, len(shared), _SHARED_PIECES_AT_ONCE)
        rounds = [shared[start : start + _SHARED_PIECES_AT_ONCE] for start in starts]
        for pieces in filter(None, [[piece for piece in wanted if not piece.is_shared], *rounds]):
            claims = self.disk and pieces[0].is_shared and self.disk.claimed(p.key for p in pieces)
            with claims or nullcontext():
                if claims:  # Whoever had them before us may have fetched them.
                    pieces = [p for p in pieces if not all(map(is_on_disk, wanted[p]))]
                self._bring(pieces, fetch, share_out)
        return [found[number] for number in range(len(parts))]

    def _bring(
        self,
        pieces: Sequence[CacheBlock],
        fetch: Fetch,
        share_out: Callable[[CacheBlock, bytes | Exception], bool],
    ) -> None:
        """`share_out` takes each piece, and says whether it was fit to keep."""
        held = self.memcached.get([piece.key for piece in pieces]) if self.memcached else {}
        kept = {p.key: held[p.key] for p in pieces if p.key in held and share_out(p, held[p.key])}
        missing = [piece for piece in pieces if piece.key not in kept]
        answers = fetch([piece.span for piece in missing]) if missing else []
        fetched = {
            piece.key: data
            for piece, data in zip(missing, answers, strict=True)
            if share_out(piece, data) and isinstance(data, bytes)
        }
        if self.memcached:
            self.memcached.put(fetched)
        if self.disk:
            for key, data in {**kept, **fetched}.items():
                self.disk.put(key, data)
