"""Reads through the node's disk cache, then memcached, and only then from the source."""

from __future__ import annotations

import logging
import os
import struct
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from taskdata.config.groups import StorageConfig
from taskdata.errors import import_extra, summarise
from taskdata.storage.base import Span
from taskdata.storage.disk_cache import DiskCache

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1

_CHUNK = 500_000  # Under memcached's largest slab, so that it stores each in one piece.
_MAX_CHUNKS = 2048
_HEAD = struct.Struct("<II")  # The number of chunks, and a checksum of the key and all of them.
_TIMEOUT_SECONDS = 2.0
_DOWN_SECONDS = 30.0
_warned: set[tuple[str, ...]] = set()
# By process and server, or each sub-task would keep sockets of its own.
_shared_clients: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()
# Blocks can be large, and each is locked and in memory while it is fetched.
_SHARED_BLOCKS_AT_ONCE = 8


class Memcached:
    """All chunks of a value are on the one server that its key picks."""

    def __init__(self, servers: Sequence[str]) -> None:
        self._library()
        self.servers = tuple(sorted(servers))
        self._clients: dict[tuple[int, str], Any] = {}
        self._down_until: dict[str, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memcached, (self.servers,)

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for server, group in self._by_server(keys).items():
            with self._client_of(server) as client:
                firsts = client.get_many([_name(key, 0) for key in group])
                for key in group:
                    first = firsts.get(_name(key, 0))
                    if first is not None and (value := self._join(client, key, first)) is not None:
                        found[key] = value
        return found

    def put(self, values: Mapping[str, bytes]) -> None:
        fitting = [key for key, value in values.items() if len(value) <= _CHUNK * _MAX_CHUNKS]
        for server, group in self._by_server(fitting).items():
            chunks = {name: chunk for key in group for name, chunk in _split(key, values[key])}
            # A server that is full can still answer with what it has, so it gets no rest.
            with self._client_of(server, self._library().MemcacheServerError) as client:
                if client.set_many(chunks, noreply=False):
                    self._warn(f"{server} did not store a value")

    def _join(self, client: Any, key: str, first: bytes) -> bytes | None:
        count, checksum = _HEAD.unpack(first[: _HEAD.size].ljust(_HEAD.size, b"\xff"))
        if count <= _MAX_CHUNKS:
            names = [_name(key, number) for number in range(1, count)]
            rest = client.get_many(names) if names else {}
            if len(rest) < len(names):
                return None  # Evicted.
            value = b"".join([first[_HEAD.size :], *(rest[name] for name in names)])
            if checksum == _checksum(key, value):
                return value
        self._warn("a value is damaged")
        return None

    def _by_server(self, keys: Iterable[str]) -> dict[str, list[str]]:
        groups, now = defaultdict(list), time.monotonic()
        for key in keys:
            server = self.servers[int(key[:8], 16) % len(self.servers)]
            if self._down_until.get(server, 0) <= now:
                groups[server].append(key)
        return groups

    @contextmanager
    def _client_of(self, server: str, mild: Any = ()) -> Iterator[Any]:
        library, key = self._library(), (os.getpid(), server)
        if key not in self._clients:
            new = library.PooledClient(
                server, connect_timeout=_TIMEOUT_SECONDS, timeout=_TIMEOUT_SECONDS, no_delay=True
            )
            weakref.finalize(new, new.client_pool.clear)
            self._clients[key] = _shared_clients.setdefault(key, new)
        try:
            yield self._clients[key]
        except Exception as error:
            if type(error) is not mild:
                self._down_until[server] = time.monotonic() + _DOWN_SECONDS
            self._warn(f"{server}: {summarise(error)}")

    def _warn(self, cause: str) -> None:
        if self.servers not in _warned:
            _warned.add(self.servers)
            logger.warning("memcached: %s. This costs only speed", cause)

    @staticmethod
    def _library() -> Any:
        return import_extra("pymemcache", "memcached", "storage.memcached")


def _name(key: str, chunk: int) -> str:
    return f"taskdata{FORMAT_VERSION}:{key}:{chunk}"


def _checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


def _split(key: str, value: bytes) -> Iterator[tuple[str, bytes]]:
    starts = range(0, len(value) or 1, _CHUNK)
    for number, start in enumerate(starts):
        head = b"" if number else _HEAD.pack(len(starts), _checksum(key, value))
        yield _name(key, number), head + value[start : start + _CHUNK]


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
