"""memcached as a cache. Values are plain bytes, in checksummed chunks below its 1 MB limit."""

from __future__ import annotations

import logging
import os
import struct
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from taskdata.errors import import_extra, summarise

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
