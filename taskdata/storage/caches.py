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

# Blocks can be large, and each is locked and in memory while it is fetched.
_SHARED_BLOCKS_AT_ONCE = 8


class CacheBlock(NamedTuple):
    """What is fetched and cached as one. Its key changes whenever its source does."""

    key: str
    span: Span
    #: It holds several samples, so that other threads and ranks may want it at the same time.
    is_shared: bool = False


#: `length` bytes of a block from `start`, or all that follow.
BlockRange = tuple[CacheBlock, int, int | None]
#: Whether the bytes of the range with this number are as they were indexed.
Check = Callable[[int, bytes], bool]
Fetch = Callable[[Sequence[Span]], Sequence[bytes | Exception]]


class Caches:
    def __init__(self, cfg: StorageConfig) -> None:
        self.disk = cfg.disk_cache and DiskCache(cfg.disk_cache.dir, cfg.disk_cache.max_bytes)
        self.memcached = cfg.memcached and Memcached(cfg.memcached.servers)
        self.are_on = bool(self.disk or self.memcached)

    def read(
        self,
        ranges: Sequence[BlockRange],
        fetch: Fetch,
        is_intact: Check = lambda number, data: True,
    ) -> list[bytes | Exception]:
        """What fails `is_intact` is neither kept, nor taken from a cache."""
        found: dict[int, bytes | Exception] = {}
        wanted: dict[CacheBlock, list[int]] = defaultdict(list)

        def is_on_disk(number: int) -> bool:
            block, start, length = ranges[number]
            data = self.disk.get(block.key, start, length) if self.disk else None
            if data is None or not is_intact(number, data):
                return False
            found[number] = data
            return True

        def distribute(block: CacheBlock, data: bytes | Exception) -> bool:
            is_whole = isinstance(data, bytes) and block.span.expected in (None, len(data))
            for number in wanted[block]:
                _, start, length = ranges[number]
                end = None if length is None else start + length
                found[number] = part = data if isinstance(data, Exception) else data[start:end]
                is_whole &= isinstance(part, bytes) and is_intact(number, part)
            return is_whole

        for number, (block, _, _) in enumerate(ranges):
            if block in wanted or not is_on_disk(number):
                wanted[block].append(number)
        shared = [block for block in wanted if block.is_shared]
        starts = range(0, len(shared), _SHARED_BLOCKS_AT_ONCE)
        rounds = [shared[start : start + _SHARED_BLOCKS_AT_ONCE] for start in starts]
        for blocks in filter(None, [[block for block in wanted if not block.is_shared], *rounds]):
            lock = self.disk and blocks[0].is_shared and self.disk.locked(b.key for b in blocks)
            with lock or nullcontext():
                if lock:  # Whoever had them before us may have fetched them.
                    blocks = [b for b in blocks if not all(map(is_on_disk, wanted[b]))]
                self._load(blocks, fetch, distribute)
        return [found[number] for number in range(len(ranges))]

    def _load(
        self,
        blocks: Sequence[CacheBlock],
        fetch: Fetch,
        distribute: Callable[[CacheBlock, bytes | Exception], bool],
    ) -> None:
        """`distribute` takes each block, and says whether it was fit to keep."""
        cached = self.memcached.get([block.key for block in blocks]) if self.memcached else {}
        usable = (b.key for b in blocks if b.key in cached and distribute(b, cached[b.key]))
        kept = {key: cached[key] for key in usable}
        missing = [block for block in blocks if block.key not in kept]
        answers = fetch([block.span for block in missing]) if missing else []
        fetched = {
            block.key: data
            for block, data in zip(missing, answers, strict=True)
            if distribute(block, data) and isinstance(data, bytes)
        }
        if self.memcached:
            self.memcached.put(fetched)
        if self.disk:
            for key, data in {**kept, **fetched}.items():
                self.disk.put(key, data)
