"""What the backends on fsspec's file systems share, and the backend for asynchronous ones."""

from __future__ import annotations

import asyncio
import datetime
import errno
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

from taskdata.addresses import public, scheme_of, without_secret
from taskdata.errors import ConfigError, TaskdataError, summarise
from taskdata.storage.base import Entry, Span, Storage, unwrap
from taskdata.storage.retries import RetriesSpentError, may_pass, pause_after
from taskdata.system.parallel import result_of

# A read has a time-out for each so many bytes. If its client notices stalls, this ends a trickle.
_BYTES_PER_TIMEOUT, _TRICKLE_BYTES = 8_000_000, 64_000
# What the file systems call the things that change with a file's content, best first.
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "modify", "updated", "created")
_TEXT_OPTIONS = ("key", "secret", "token", "username", "password")
_connecting = threading.Lock()
Request = Callable[[], Awaitable[Any]]


@dataclass
class RemoteSettings:
    options: dict[str, Any] = field(repr=False)
    timeout: float
    concurrency: int
    retries: int


@dataclass(frozen=True, eq=False)
class _Connection:
    """Backends with the same `terms` share one, or each sub-task would keep sockets of its own."""

    process: int
    terms: tuple[object, ...] = field(repr=False)
    client: Any
    slots: asyncio.Semaphore


_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()


class RemoteStorage(Storage):
    """Connects on first use, and hands its options to its library as they are."""

    cfg: RemoteSettings
    #: The options that the two halves of a URL's login stand for.
    _login_options = ("username", "password")
    #: Whether its client gives up on a server that has sent nothing for `timeout`.
    _notices_stalls = False
    _connection: _Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def stat(self, address: str) -> Entry | None:
        try:
            return self._ask(address, self._stat, self.cfg.timeout)
        except FileNotFoundError:
            return None

    def identity(self, address: str) -> str:
        options = self.cfg.options
        endpoint = options.get("endpoint_url") or options.get("host") or ""
        return f"{public(str(endpoint))} {address.rstrip('/')}"

    @abstractmethod
    def _ask(self, address: str, request: Callable[[Any, str], Any], seconds: float) -> Any:
        """Calls one of this backend's requests, such as `_stat`, with a client."""

    @abstractmethod
    def _stat(self, files: Any, address: str, /) -> Any: ...

    def _seconds_for(self, size: int) -> float:
        """How long a read of this many bytes may take."""
        least = _TRICKLE_BYTES if self._notices_stalls else _BYTES_PER_TIMEOUT
        return self.cfg.timeout * (1 + size / least)

    def _options(self) -> dict[str, Any]:
        options = self.cfg.options.items()
        return {k: str(v) if k in _TEXT_OPTIONS and type(v) is int else v for k, v in options}

    def _file_system(self, address: str) -> Any:
        """A login goes into the options, so that no path that the client quotes can hold it."""
        import fsspec

        cls = fsspec.get_filesystem_class(scheme_of(address))
        options = {**cls._get_kwargs_from_urls(address), **self._options()}
        if login := without_secret(address)[1].login:
            halves = login.split(":", 1)
            names = self._login_options if halves[1:] else ("token",)
            options.update(zip(names, map(unquote, halves), strict=True))
        return cls(**{"use_listings_cache": False, **options, "skip_instance_cache": True})

    def _new_client(self, address: str) -> Any:
        return self._file_system(address)

    def _connected(self, address: str) -> _Connection:
        if self._connection is None or self._connection.process != os.getpid():
            with _connecting:
                self._connection = self._shared_connection(address)
        return self._connection

    def _shared_connection(self, address: str) -> _Connection:
        plain, secret = without_secret(address)
        # Clients take keys and proxies from the environment.
        terms = os.getpid(), self._server(plain), secret.login, self.cfg, dict(os.environ)
        if found := next((other for other in _connections if other.terms == terms), None):
            return found
        try:
            client = self._new_client(address)
        except Exception as error:
            raise self._translated(error, address) from None
        new = _Connection(os.getpid(), terms, client, asyncio.Semaphore(self.cfg.concurrency))
        _connections.add(new)
        return new

    def _server(self, address: str) -> object:
        return type(self), address.split("/")[:3]

    def _path(self, files: Any, address: str) -> str:
        return files._strip_protocol(without_secret(address)[0])

    def _translated(self, error: Exception, address: str) -> Exception:
        """A client's error as ours or an `OSError`, whose type says whether to try again."""
        scheme = scheme_of(address)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            return PermissionError(errno.EACCES, f"HTTP {status}")
        if isinstance(error, (OSError, TaskdataError)):
            return error
        if isinstance(error, ImportError):
            return ConfigError(f"{scheme}:// needs more: {error}.")
        if "Credentials" in type(error).__name__:
            return PermissionError(str(error))
        if isinstance(error, (TypeError, ValueError)) or "Validation" in type(error).__name__:
            return ConfigError(
                f"{without_secret(address)[0]}: {summarise(error)}. "
                f"Check it, and storage.options.{scheme}."
            )
        return ConnectionError(summarise(error))


class AsyncStorage(RemoteStorage):
    """A batch's requests share fsspec's event loop, which costs far less than a thread each."""

    def list(self, address: str) -> Iterable[Entry]:
        # A listing takes as many requests as it has pages, each with the client's time-out.
        return self._ask(address, self._list)

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        return unwrap(self.read_many([Span(address, start, length)])[0])

    def read_many(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        client = self._connected(spans[0].address).client

        async def read(span: Span) -> bytes | Exception:
            if span.length == 0:
                return b""
            size = (span.length if self.has_ranges else span.end) or span.expected or 0
            seconds = None if self._notices_stalls and not size else self._seconds_for(size)
            return await self._attempt(spans[0].address, partial(self._read, client, span), seconds)

        return self._map(spans[0].address, read, spans, len(spans))

    async def _stat(self, files: Any, address: str) -> Entry | None:
        return entry_from(await files._info(self._path(files, address)))

    async def _list(self, files: Any, address: str) -> Iterable[Entry]:
        path = self._path(files, address)
        return entries_in(path, await files._ls(path, detail=True))

    async def _read(self, files: Any, span: Span) -> bytes:
        path = self._path(files, span.address)
        return await files._cat_file(path, start=span.start, end=span.end)

    async def _attempt(self, address: str, request: Request, seconds: float | None = None) -> Any:
        """Its result or its error."""
        try:
            return await asyncio.wait_for(request(), seconds)
        except asyncio.TimeoutError:
            return TimeoutError(f"no answer in {self.cfg.timeout:g} s")
        except Exception as error:
            return self._translated(error, address)

    async def _retried(self, address: str, request: Request) -> Any:
        """For one of a listing's many requests, whose failure must not start the others again."""
        for tries in range(1, self.cfg.retries + 2):
            result = await self._attempt(address, request)
            if not may_pass(result, is_remote=True):
                return unwrap(result)
            if tries <= self.cfg.retries:
                await asyncio.sleep(pause_after(tries))
        raise RetriesSpentError(result)

    def _ask(
        self, address: str, request: Callable[[Any, str], Any], seconds: float | None = None
    ) -> Any:
        bound = partial(request, self._connected(address).client, address)
        attempt = partial(self._attempt, address, seconds=seconds)
        return unwrap(self._map(address, attempt, [bound], 1)[0])

    def _map(
        self, address: str, ask: Callable[[Any], Awaitable[Any]], items: Sequence[Any], count: int
    ) -> Sequence[Any]:
        """`map` on the event loop, in `count` tasks. The first error ends the others."""
        connection = self._connected(address)
        waiting, results = enumerate(items), [None] * len(items)

        async def work() -> None:
            for number, item in waiting:
                async with connection.slots:  # Held in a pause too, to spare a busy server.
                    results[number] = await ask(item)

        async def work_on_all() -> Sequence[Any]:
            tasks = [asyncio.ensure_future(work()) for _ in items[:count]]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
            return results

        return result_of(asyncio.run_coroutine_threadsafe(work_on_all(), connection.client.loop))


def entry_from(info: dict[str, Any]) -> Entry:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    if isinstance(version, datetime.datetime):  # Some give a date here and seconds in a listing.
        version = version.timestamp()
    name = info["name"].rstrip("/").rpartition("/")[2]
    return Entry(name, info["type"] == "directory", info.get("size") or 0, str(version).strip('"'))


def entries_in(folder: str, found: Iterable[dict[str, Any]]) -> list[Entry]:
    # Consoles mark a folder with an empty object of the folder's own name.
    return [entry_from(info) for info in found if info["name"].strip("/") != folder.strip("/")]
