"""S3, and any other scheme that fsspec has."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from taskdata.errors import ConfigError, TaskdataError, import_extra, summarise
from taskdata.registry import register_storage
from taskdata.storage.addresses import extension_of, scheme_of, without_secret
from taskdata.storage.base import Entry, Span, Storage
from taskdata.storage.s3_keys import KeyFolders, has_keys
from taskdata.storage.threads import result_of

_BYTES_PER_TIMEOUT = 8_000_000
# What the file systems call the things that change with a file's content, best first.
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "modify", "updated", "created")
_TEXT_OPTIONS = ("key", "secret", "token", "username", "password")
_connecting = threading.Lock()


@dataclass
class RemoteSettings:
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    timeout: float = 30.0
    concurrency: int = 64


class _Connection(NamedTuple):
    process: int
    files: Any
    places: asyncio.Semaphore


class RemoteStorage(Storage):
    """A batch's requests share fsspec's event loop, which costs far less than a thread each."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg if isinstance(cfg, RemoteSettings) else RemoteSettings())
        self._connection: _Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def stat(self, address: str) -> Entry | None:
        try:
            return _entry(self._call(address, "info"))
        except FileNotFoundError:
            return None

    def list(self, address: str) -> Iterable[Entry]:
        own = self._connected(address).files._strip_protocol(address).strip("/")
        # Consoles mark a folder with an empty object of the folder's own name.
        found = self._call(address, "ls", detail=True)
        return [_entry(info) for info in found if info["name"].strip("/") != own]

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        files = self._connected(address).files
        if not files.async_impl:
            end = None if length is None else start + length
            return self._call(address, "cat_file", start=start, end=end)
        (result,) = self.read_many([Span(address, start, length)])
        if isinstance(result, Exception):
            raise result
        return result

    def read_many(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        files = self._connected(spans[0].address).files
        if not files.async_impl:
            return super().read_many(spans)
        sizes = (span.length or span.expected or 0 for span in spans)
        requests = [partial(self._get, files, span) for span in spans]
        return self._gather(spans[0].address, zip(requests, sizes, strict=True))

    def identity(self, address: str) -> str:
        options = self.cfg.options
        endpoint = options.get("endpoint_url") or options.get("host") or ""
        return f"{without_secret(str(endpoint))[0]} {address.rstrip('/')}"

    async def _get(self, files: Any, span: Span) -> bytes:
        if span.length == 0:
            return b""
        end = None if span.length is None else span.start + span.length
        # Even the whole file is asked for as a range: s3fs would first ask for its size.
        try:
            return await files._cat_file(
                files._strip_protocol(span.address), start=span.start, end=end
            )
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                return b""
            if "NoSuchBucket" in str(error.__cause__):  # No one file is at fault.
                raise ConnectionError(str(error)) from None
            raise

    def _options(self) -> dict[str, Any]:
        options = self.cfg.options.items()
        return {k: str(v) if k in _TEXT_OPTIONS and type(v) is int else v for k, v in options}

    def _connect(self, address: str) -> Any:
        from fsspec.core import url_to_fs

        options = {"use_listings_cache": False, **self._options(), "skip_instance_cache": True}
        return url_to_fs(address, **options)[0]

    def _connected(self, address: str) -> _Connection:
        connection = self._connection
        if connection is not None and connection.process == os.getpid():
            return connection
        with _connecting:
            if self._connection is connection:
                try:
                    files = self._connect(address)
                except ImportError as error:
                    raise ConfigError(f"{scheme_of(address)}:// needs more: {error}.") from None
                except Exception as error:
                    raise _translated(error, address) from None
                places = asyncio.Semaphore(self.cfg.concurrency)
                self._connection = _Connection(os.getpid(), files, places)
        assert self._connection is not None
        return self._connection

    def _call(self, address: str, method: str, **arguments: Any) -> Any:
        files = self._connected(address).files
        path = files._strip_protocol(address)
        if files.async_impl:
            request = partial(getattr(files, f"_{method}"), path, **arguments)
            # A listing takes as many requests as it has pages, each with the client's time-out.
            return self._one(address, request, None if method == "ls" else 0)
        try:
            return getattr(files, method)(path, **arguments)
        except Exception as error:
            raise _translated(error, address) from None

    def _one(self, address: str, request: Callable[[], Awaitable[Any]], size: int | None) -> Any:
        (result,) = self._gather(address, [(request, size)])
        if isinstance(result, Exception):
            raise result
        return result

    def _gather(
        self, address: str, requests: Iterable[tuple[Callable[[], Awaitable[Any]], int | None]]
    ) -> Sequence[Any]:
        """Each request's result or error. Each comes with the bytes that it may take time for."""
        _, files, places = self._connected(address)

        async def attempt(request: Callable[[], Awaitable[Any]], size: int | None) -> Any:
            limit = None if size is None else self.cfg.timeout * (1 + size / _BYTES_PER_TIMEOUT)
            try:
                async with places:
                    return await asyncio.wait_for(request(), limit)
            except asyncio.TimeoutError:
                return TimeoutError(f"no answer in {self.cfg.timeout:g} s")
            except Exception as error:
                return _translated(error, address)

        async def attempt_all() -> Sequence[Any]:
            return await asyncio.gather(*(attempt(*request) for request in requests))

        return result_of(asyncio.run_coroutine_threadsafe(attempt_all(), files.loop))


@register_storage("s3")
class S3Storage(RemoteStorage):
    """Amazon's S3, or with `endpoint_url` any other, such as Ceph's gateway."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self._folders = KeyFolders()

    def stat(self, address: str) -> Entry | None:
        files = self._connected(address).files

        async def entry_at(key: str) -> Entry:
            entry = _entry(await files._info(key))
            # Some tools mark a folder with an object of its very name.
            may_mark = not entry.is_folder and not (entry.size and extension_of(entry.name))
            return (
                Entry(entry.name, True) if may_mark and await has_keys(files, f"{key}/") else entry
            )

        try:
            return self._one(address, partial(self._at_any_key, files, address, entry_at), 0)
        except FileNotFoundError:
            return None

    def list(self, address: str) -> Iterable[Entry]:
        files = self._connected(address).files
        folder = files._strip_protocol(address)
        found = folder and self._one(address, partial(self._folders.list, files, folder), None)
        return [_entry(info) for info in found] if found else super().list(address)

    async def _get(self, files: Any, span: Span) -> bytes:
        get = super()._get
        return await self._at_any_key(
            files, span.address, lambda key: get(files, span._replace(address=key))
        )

    async def _at_any_key(
        self, files: Any, address: str, request: Callable[[str], Awaitable[Any]]
    ) -> Any:
        path = files._strip_protocol(address)
        usual = self._folders.usual_key(path)
        try:
            return await request(usual)
        except FileNotFoundError:
            for key in await self._folders.all_keys(files, path):
                if key != usual:
                    with suppress(FileNotFoundError):
                        return await request(key)
            raise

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
    name = info["name"].rstrip("/").rpartition("/")[2]
    return Entry(name, info["type"] == "directory", info.get("size") or 0, str(version).strip('"'))


def _translated(error: Exception, address: str) -> Exception:
    """A client's error as one of ours or an `OSError`, whose type says whether to try again."""
    if isinstance(error, (OSError, TaskdataError)):
        return error
    if "Credentials" in type(error).__name__:
        return PermissionError(str(error))
    if isinstance(error, (TypeError, ValueError)) or "Validation" in type(error).__name__:
        return ConfigError(
            f"{address}: {summarise(error)}. Check it, and storage.options.{scheme_of(address)}."
        )
    return ConnectionError(summarise(error))
