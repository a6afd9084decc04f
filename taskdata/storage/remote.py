"""S3, and any other scheme that fsspec has."""

from __future__ import annotations

import asyncio
import datetime
import errno
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from taskdata.errors import ConfigError, TaskdataError, import_extra, summarise
from taskdata.registry import register_storage
from taskdata.storage.addresses import extension_of, scheme_of
from taskdata.storage.base import Entry, Span, Storage
from taskdata.storage.blocking_clients import BlockingClients
from taskdata.storage.retries import RetriesSpentError, may_pass, pause_after
from taskdata.storage.s3_keys import KeyFolders, first_key, read_object
from taskdata.system.threads import result_of
from taskdata.urls import public, without_secret

_BYTES_PER_TIMEOUT = 8_000_000
_TIMEOUTS_PER_LISTING = 20
# What the file systems call the things that change with a file's content, best first.
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "modify", "updated", "created")
_TEXT_OPTIONS = ("key", "secret", "token", "username", "password")
_connecting = threading.Lock()
_Result = TypeVar("_Result")
Request = Callable[[], Awaitable[Any]]


@dataclass
class RemoteSettings:
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    timeout: float = 30.0
    concurrency: int = 64
    retries: int = 8


@dataclass(frozen=True, eq=False)
class _Connection:
    """Backends with the same `terms` share one, or each sub-task would keep sockets of its own."""

    process: int
    terms: tuple[object, ...] = field(repr=False)
    #: The one asynchronous file system, or `BlockingClients`.
    files: Any
    places: asyncio.Semaphore


_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()


class RemoteStorage(Storage):
    """A batch's requests share fsspec's event loop, which costs far less than a thread each.

    A synchronous file system has none, and gets a client for each request that is open.
    """

    #: The options that the two halves of a URL's login stand for.
    _login_options = ("username", "password")

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg if isinstance(cfg, RemoteSettings) else RemoteSettings())
        self._connection: _Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def stat(self, address: str) -> Entry | None:
        files = self._connected(address).files
        try:
            if isinstance(files, BlockingClients):
                return self._blocking(address, self._stat_with)
            return _entry(self._one(address, partial(files._info, self._path(files, address)), 0))
        except FileNotFoundError:
            return None

    def list(self, address: str) -> Iterable[Entry]:
        files = self._connected(address).files
        if isinstance(files, BlockingClients):
            return self._blocking(address, self._list_with, _TIMEOUTS_PER_LISTING)
        path = self._path(files, address)
        # A listing takes as many requests as it has pages, each with the client's time-out.
        return _entries_in(path, self._one(address, partial(files._ls, path, detail=True), None))

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        if not isinstance(self._connected(address).files, BlockingClients):
            (result,) = self.read_many([Span(address, start, length)])
            if isinstance(result, Exception):
                raise result
            return result
        if length is None:  # The time that it may take goes by its size.
            length = self._blocking(address, self._stat_with).size - start
        if length <= 0:
            return b""
        read = partial(self._read_with, start=start, length=length)
        return self._blocking(address, read, 1 + length / _BYTES_PER_TIMEOUT)

    def read_many(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        files = self._connected(spans[0].address).files
        if isinstance(files, BlockingClients):
            return super().read_many(spans)
        sizes = (span.length or span.expected or 0 for span in spans)
        requests = [partial(self._get, files, span) for span in spans]
        return self._gather(spans[0].address, zip(requests, sizes, strict=True))

    def identity(self, address: str) -> str:
        options = self.cfg.options
        endpoint = options.get("endpoint_url") or options.get("host") or ""
        return f"{public(str(endpoint))} {address.rstrip('/')}"

    def _options(self) -> dict[str, Any]:
        options = self.cfg.options.items()
        return {k: str(v) if k in _TEXT_OPTIONS and type(v) is int else v for k, v in options}

    def _is_async(self, address: str) -> bool:
        import fsspec

        return fsspec.get_filesystem_class(scheme_of(address)).async_impl

    def _connect(self, address: str) -> Any:
        """A login goes into the options, so that no path that the client quotes can hold it."""
        import fsspec

        cls = fsspec.get_filesystem_class(scheme_of(address))
        options = {**cls._get_kwargs_from_urls(address), **self._options()}
        if login := without_secret(address)[1].login:
            halves = login.split(":", 1)
            names = self._login_options if halves[1:] else ("token",)
            options.update(zip(names, map(unquote, halves), strict=True))
        return cls(**{"use_listings_cache": False, **options, "skip_instance_cache": True})

    def _connected(self, address: str) -> _Connection:
        connection = self._connection
        if connection is not None and connection.process == os.getpid():
            return connection
        with _connecting:
            if self._connection is connection:
                self._connection = self._shared_connection(address)
        assert self._connection is not None
        return self._connection

    def _shared_connection(self, address: str) -> _Connection:
        plain, secret = without_secret(address)
        # Clients take keys and proxies from the environment.
        terms = os.getpid(), self._server(plain), secret.login, self.cfg, dict(os.environ)
        if found := next((own for own in _connections if own.terms == terms), None):
            return found
        try:
            is_async, count = self._is_async(address), self.cfg.concurrency
            files = self._connect(address) if is_async else BlockingClients(count)
        except Exception as error:
            raise _translated(error, address) from None
        _connections.add(new := _Connection(os.getpid(), terms, files, asyncio.Semaphore(count)))
        return new

    def _server(self, address: str) -> object:
        return type(self), address.split("/")[:3]

    def _path(self, files: Any, address: str) -> str:
        return files._strip_protocol(without_secret(address)[0])

    def _stat_with(self, files: Any, path: str) -> Entry:
        return _entry(files.info(path))

    def _list_with(self, files: Any, path: str) -> Iterable[Entry]:
        return _entries_in(path, files.ls(path, detail=True))

    def _read_with(self, files: Any, path: str, start: int, length: int) -> bytes:
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

        if type(files).cat_file is not AbstractFileSystem.cat_file:
            return files.cat_file(path, start=start, end=start + length)
        with files.open(path, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # It would read 5 MB ahead.
                file.cache = BaseCache(file.blocksize, file._fetch_range, file.size)
            if start:
                file.seek(start)
            return file.read(length)

    def _blocking(
        self, address: str, request: Callable[[Any, str], _Result], timeouts: float = 1
    ) -> _Result:
        server = address.split("/")[2]
        try:
            return self._connected(address).files.run(
                server,
                partial(self._connect, address),
                lambda files: request(files, self._path(files, address)),
                self.cfg.timeout * timeouts,
            )
        except Exception as error:
            raise _translated(error, address) from None

    async def _get(self, files: Any, span: Span) -> bytes:
        if span.length == 0:
            return b""
        end = None if span.length is None else span.start + span.length
        return await files._cat_file(self._path(files, span.address), start=span.start, end=end)

    async def _attempt(self, address: str, request: Request, size: int | None) -> Any:
        """Its result or its error. `size` is the bytes that it may take time for."""
        limit = None if size is None else self.cfg.timeout * (1 + size / _BYTES_PER_TIMEOUT)
        try:
            return await asyncio.wait_for(request(), limit)
        except asyncio.TimeoutError:
            return TimeoutError(f"no answer in {self.cfg.timeout:g} s")
        except Exception as error:
            return _translated(error, address)

    async def _retried(self, address: str, request: Request) -> Any:
        """For one of a listing's many requests, whose failure must not start the others again."""
        for tries in range(1, self.cfg.retries + 2):
            result = await self._attempt(address, request, None)
            if not isinstance(result, Exception):
                return result
            if not may_pass(result, is_remote=True):
                raise result
            if tries <= self.cfg.retries:
                await asyncio.sleep(pause_after(tries))
        raise RetriesSpentError(result)

    def _all_retried(self, address: str, requests: Sequence[Request]) -> Sequence[Any]:
        """The first request that fails for good ends the others."""
        connection = self._connected(address)
        waiting, results = enumerate(requests), [None] * len(requests)

        async def work() -> None:
            for number, request in waiting:
                async with connection.places:  # Held in a pause too, to spare a busy server.
                    results[number] = await self._retried(address, request)

        async def work_on_all() -> Sequence[Any]:
            workers = [asyncio.ensure_future(work()) for _ in requests[: self.cfg.concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
            return results

        return result_of(asyncio.run_coroutine_threadsafe(work_on_all(), connection.files.loop))

    def _one(self, address: str, request: Request, size: int | None) -> Any:
        (result,) = self._gather(address, [(request, size)])
        if isinstance(result, Exception):
            raise result
        return result

    def _gather(
        self, address: str, requests: Iterable[tuple[Request, int | None]]
    ) -> Sequence[Any]:
        connection = self._connected(address)

        async def attempt(request: Request, size: int | None) -> Any:
            async with connection.places:
                return await self._attempt(address, request, size)

        async def attempt_all() -> Sequence[Any]:
            return await asyncio.gather(*(attempt(*request) for request in requests))

        return result_of(asyncio.run_coroutine_threadsafe(attempt_all(), connection.files.loop))


@register_storage("s3")
class S3Storage(RemoteStorage):
    """Amazon's S3, or with `endpoint_url` any other, such as Ceph's gateway."""

    _checks_answers = True
    _login_options = ("key", "secret")

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self._folders = KeyFolders()

    def stat(self, address: str) -> Entry | None:
        files = self._connected(address).files

        async def entry_at(key: str) -> Entry:
            try:
                entry = _entry(await files._info(key))
            except PermissionError:
                # Keys that may list only below a prefix are refused for all that is no object.
                if await first_key(files, f"{key}/"):
                    return Entry(key.rpartition("/")[2], True)
                if "/" in key and await first_key(files, key) not in (None, key):
                    raise FileNotFoundError(key) from None
                raise
            # Some tools mark a folder with an object of its very name.
            may_mark = not entry.is_folder and not (entry.size and extension_of(entry.name))
            is_marker = may_mark and await first_key(files, f"{key}/")
            return Entry(entry.name, True) if is_marker else entry

        try:
            return self._one(address, partial(self._at_any_key, files, address, entry_at), 0)
        except FileNotFoundError:
            return None

    def list(self, address: str) -> Iterable[Entry]:
        files = self._connected(address).files
        folder, retried = self._path(files, address), partial(self._retried, address)
        listing = partial(self._folders.list, files, folder, retried)
        found = folder and self._one(address, listing, None)
        return [_entry(info) for info in found] if found else super().list(address)

    async def _get(self, files: Any, span: Span) -> bytes:
        if span.length == 0:
            return b""
        return await self._at_any_key(files, span.address, partial(read_object, files, span))

    async def _at_any_key(
        self, files: Any, address: str, request: Callable[[str], Awaitable[Any]]
    ) -> Any:
        path = self._path(files, address)
        usual = self._folders.usual_key(path)
        try:
            return await request(usual)
        except FileNotFoundError:
            for key in await self._folders.all_keys(files, path):
                if key != usual:
                    with suppress(FileNotFoundError):
                        return await request(key)
            raise

    def _server(self, address: str) -> object:
        return type(self)  # One client serves all buckets.

    def _is_async(self, address: str) -> bool:
        return True

    def _connect(self, address: str) -> Any:
        import_extra("s3fs", "s3", "s3://")
        files = super()._connect(address)
        files.retries = 1  # Retries within retries would multiply.
        return files

    def _options(self) -> dict[str, Any]:
        options, timeout = super()._options(), self.cfg.timeout
        client = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": self.cfg.concurrency,
            "retries": {"total_max_attempts": 1},
        }
        return {**options, "config_kwargs": {**client, **options.get("config_kwargs", {})}}


def _entry(info: dict[str, Any]) -> Entry:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    if isinstance(version, datetime.datetime):  # Some give a date here and seconds in a listing.
        version = version.timestamp()
    name = info["name"].rstrip("/").rpartition("/")[2]
    return Entry(name, info["type"] == "directory", info.get("size") or 0, str(version).strip('"'))


def _entries_in(folder: str, found: Iterable[dict[str, Any]]) -> list[Entry]:
    # Consoles mark a folder with an empty object of the folder's own name.
    return [_entry(info) for info in found if info["name"].strip("/") != folder.strip("/")]


def _translated(error: Exception, address: str) -> Exception:
    """A client's error as one of ours or an `OSError`, whose type says whether to try again."""
    scheme = scheme_of(address)
    if (status := getattr(getattr(error, "response", None), "status_code", None)) in (401, 403):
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
