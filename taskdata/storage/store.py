"""A backend as the rest of taskdata uses it: with its options and secrets, retries and caches."""

from __future__ import annotations

import errno
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, TypeVar

from taskdata import keys
from taskdata.config.groups import StorageConfig
from taskdata.config.schema import build_component
from taskdata.config.secrets import secret_values
from taskdata.config.typed import component_config, conformed, typed_node
from taskdata.errors import HIDDEN, ConfigError, OutageError, blame, summarise
from taskdata.registry import STORAGE
from taskdata.storage.addresses import absolute, scheme_of, without_secret
from taskdata.storage.base import Entry, Span, Storage
from taskdata.storage.caches import Caches, Piece
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.threads import in_threads, pause

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
_LEAST_READ, _MOST_READ = 1 << 18, 1 << 23
_VERSIONS_KEPT = 65_536
_NO_SUCH_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# What a mounted file system says when its server or disk is in trouble, or this process is.
_OUTAGES = frozenset(
    getattr(errno, name)
    for name in ("EAGAIN", "EHOSTDOWN", "EIO", "EMFILE", "ENFILE", "ENOMEM", "ENOTCONN", "ESTALE")
)
_Result = TypeVar("_Result")


def open_storage(address: str, settings: Any = None) -> Store:
    """The backend for an address. `settings` is a run's `storage`, or a dict of its keys."""
    if isinstance(settings, dict):
        settings = typed_node(StorageConfig, settings, "storage")
    address, settings = (
        absolute(os.fspath(address)),
        conformed(settings or StorageConfig(), "storage"),
    )
    scheme = scheme_of(address)
    options = settings.options.get(
        scheme, settings.options.get("http", {}) if scheme == "https" else {}
    )
    if HIDDEN in address or HIDDEN in str(options):
        raise ConfigError(
            f"{address}: a saved config holds no secrets. Give what is {HIDDEN} again."
        )
    for other in settings.options:
        with blame(f"storage.options.{other}"):
            _is_known_to_fsspec_alone(other)
    with blame(address):
        return Store(_backend(scheme, options, settings), address, settings)


def is_outage(error: BaseException) -> bool:
    """Whether an error is the fault of a store or of this machine, and not of one file."""
    if isinstance(error, (OutageError, ConnectionError, TimeoutError, MemoryError)):
        return True
    return isinstance(error, OSError) and error.errno in _OUTAGES


def _is_known_to_fsspec_alone(scheme: str) -> bool:
    if scheme in STORAGE.names():
        return False
    import fsspec

    if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
        STORAGE.get(scheme)
        return False
    return True


def _backend(scheme: str, options: dict[str, Any], settings: StorageConfig) -> Storage:
    if scheme == "file" and not options:
        return build_component(STORAGE, scheme)
    from taskdata.storage.remote import RemoteSettings, RemoteStorage

    cls = RemoteStorage if _is_known_to_fsspec_alone(scheme) else STORAGE.buildable(scheme)
    if issubclass(cls, RemoteStorage):
        return cls(RemoteSettings(options, settings.timeout, settings.concurrency))
    return cls(component_config(STORAGE, options, f"storage.options.{scheme}", scheme))


class Store(Storage):
    """`root` is the address that it was opened with, made absolute and without its secrets."""

    cfg: StorageConfig

    def __init__(self, backend: Storage, address: str, settings: StorageConfig) -> None:
        super().__init__(settings)
        self.backend = backend
        self.is_remote = backend.is_remote
        self.root, self._secret = without_secret(address)
        self.caches = Caches(settings)
        self._versions: dict[str, str] = {}
        self._this_run = uuid.uuid4().hex

    def at(self, address: str) -> Store:
        """The store of another address, with these settings, and these secrets if they fit it."""
        return open_storage(self._secret.added_to(absolute(address)), self.cfg)

    def stat(self, address: str) -> Entry | None:
        return self._patiently(address, self.backend.stat)

    def look_up(self, address: str) -> Entry | None:
        """`stat` for a listed file. If it cannot be asked about, reading it will say why."""
        try:
            return self.stat(address)
        except OSError:
            return None

    def list(self, address: str) -> Iterable[Entry]:
        if not self.is_remote:
            return self._list_lazily(address)
        return self._patiently(address, lambda full: [*self.backend.list(full)])

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        span = Span(address, start, length)
        if not self.caches.are_on:
            return self.fetch_one(span)
        if address not in self._versions:
            if len(self._versions) > _VERSIONS_KEPT:
                self._versions.clear()
            self._versions[address] = self.version(self.stat(address))
        piece = Piece(self.cache_key(span, self._versions.get(address, self._this_run)), span)
        (data,) = self.caches.read([(piece, 0, None)], self.fetch)
        if isinstance(data, Exception):
            raise data
        return data

    def open(self, address: str) -> BinaryIO:
        """For reading through a file once, so it passes the caches by."""
        entry = self.stat(address)
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", address)
        return self.open_sized(address, entry.size)

    def open_sized(self, address: str, size: int, least: int = _LEAST_READ) -> BinaryIO:
        """`open`, for a file whose size is known. A remote one is read `least` bytes at first."""
        if not self.is_remote:
            return self.backend.open(address)

        def read(start: int, length: int) -> bytes:
            if self.backend.has_ranges:
                return self.fetch_one(Span(address, start, length, length))
            if not whole:
                whole.append(self.fetch_one(Span(address, expected=size)))
            return whole[0][start : start + length]

        whole: list[bytes] = []
        return ranged_file(read, size, least, _MOST_READ)

    def local_path(self, address: str) -> str | None:
        return self.backend.local_path(address)

    def identity(self, address: str) -> str:
        plain, own = without_secret(address) if self.is_remote else (address, self._secret)
        return self.backend.identity(plain) + (own if own.query else self._secret).distinction()

    def version(self, entry: Entry | None) -> str:
        """A file that cannot say whether it has changed counts as new in every run."""
        return f"{entry.size} {entry.version}" if entry and entry.version else self._this_run

    def cache_key(self, span: Span, version: object, *more: object) -> str:
        parts = self.identity(span.address), version, span.start, span.length, *more
        return keys.digest(*map(str, parts), letters=40)

    def each(self, function: Callable[[Any], _Result], items: Iterable[Any]) -> Iterable[_Result]:
        """`map`, for a function that asks this store."""
        return in_threads(function, items, self.cfg.concurrency if self.is_remote else 1)

    def fetch_one(self, span: Span) -> bytes:
        (data,) = self.fetch([span])
        if isinstance(data, Exception):
            raise data
        return data

    def fetch(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        """From the source, all at once. A missing file's error takes its place in the result."""
        results: dict[int, bytes | Exception] = {}
        for tries in range(1, self.cfg.retries + 2):
            waiting = [number for number in range(len(spans)) if number not in results]
            full = [
                spans[n]._replace(address=self._secret.added_to(spans[n].address)) for n in waiting
            ]
            failure = None
            for number, result in zip(waiting, self.backend.read_many(full), strict=True):
                span = spans[number]
                if isinstance(result, bytes) and self._was_cut_short(span, len(result)):
                    result = ConnectionError("the answer was cut short")
                if isinstance(result, Exception) and self._is_passing(span.address, result):
                    failure = span.address, result
                else:
                    results[number] = result
            if failure is None:
                break
            self._pause_or_give_up(*failure, tries)
        return [results[number] for number in range(len(spans))]

    def _list_lazily(self, address: str) -> Iterator[Entry]:
        """A caller may want only the first few of a million. After a failure it goes on."""
        given: set[str] = set()
        for tries in itertools.count(1):
            try:
                for entry in self.backend.list(address):
                    if entry.name not in given:
                        given.add(entry.name)
                        yield entry
                return
            except OSError as error:
                if not self._is_passing(address, error):
                    raise
                self._pause_or_give_up(address, error, tries)

    def _was_cut_short(self, span: Span, got: int) -> bool:
        if not self.is_remote or span.expected is None or got >= span.expected:
            return False
        entry = self.stat(span.address)
        return entry is not None and span.start + got < entry.size

    def _patiently(self, address: str, request: Callable[[str], _Result]) -> _Result:
        attempt, tries = partial(request, self._secret.added_to(address)), 0
        while True:
            try:
                return attempt()
            except Exception as error:
                if not self._is_passing(address, error):
                    raise
                failure = error
            self._pause_or_give_up(address, failure, tries := tries + 1)

    def _is_passing(self, address: str, error: Exception) -> bool:
        """Whether to try again. A refusal is no fault of the file either: keys expire."""
        if self.is_remote and isinstance(error, PermissionError):
            raise OutageError(
                f"{address}: access is refused ({self._cause(error)}). Check the address, and the "
                f"keys in storage.options.{scheme_of(address)} or the environment."
            ) from None
        if not isinstance(error, OSError) or isinstance(error, _NO_SUCH_FILE):
            return False
        return self.is_remote or is_outage(error)

    def _pause_or_give_up(self, address: str, error: Exception, tries: int) -> None:
        if tries > self.cfg.retries:
            raise OutageError(
                f"{address}: the store is down or out of reach ({self._cause(error)}), after "
                f"{tries} tries. Run again when it is back, or raise storage.retries."
            ) from None
        # Ranks that failed together should not all come back together.
        jitter = 0.5 + os.urandom(1)[0] / 255
        pause(min(_FIRST_PAUSE * 2 ** min(tries - 1, 20), _LONGEST_PAUSE) * jitter)

    def _cause(self, error: Exception) -> str:
        cause = summarise(error).rstrip(".")
        for secret in filter(None, [*secret_values(self.cfg.options), *self._secret[1:]]):
            cause = cause.replace(secret, HIDDEN)
        return cause
