"""A backend as the rest of taskdata uses it: with its options and secrets, retries and caches."""

from __future__ import annotations

import copy
import errno
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, BinaryIO, TypeVar

from taskdata import keys
from taskdata.addresses import (
    HIDDEN,
    absolute,
    extension_of,
    is_absolute,
    public,
    scheme_of,
    with_login_quoted,
    without_secret,
)
from taskdata.config.groups import StorageConfig
from taskdata.config.parsing import as_dataclasses, component_config, parse_config
from taskdata.config.saved import secret_values
from taskdata.config.schema import build_component
from taskdata.errors import (
    ConfigError,
    OutageError,
    RefusedError,
    ReplacedError,
    blame,
    summarise,
)
from taskdata.registry import STORAGE
from taskdata.storage.base import CUT_SHORT, Entry, Pin, Span, Storage, UnsureAnswerError, unwrap
from taskdata.storage.caches import CacheBlock, Caches
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.retries import RetriesSpentError, may_pass, pause_after
from taskdata.storage.secrets import SignedRows, is_redacted, scrubbed
from taskdata.system.parallel import pause, thread_map

_LEAST_READ, _MOST_READ = 1 << 18, 1 << 23
_VERSIONS_KEPT = 65_536
# In every cache key. Entries from before were kept unchecked, and may be cut off.
_CHECKED = "checked"
_Result = TypeVar("_Result")


def open_storage(address: str, settings: Any = None) -> Store:
    """Opens the store that an address is in, for a task or dataset that reads files itself.

    Args:
        address: A local path, or a URL such as `s3://bucket/corpus`.
        settings: A run's `storage` group, such as `self.context.storage` in a task, or a dict of
            its keys. By default they all have their defaults.

    Returns:
        A `Storage` with those options, retries and caches. Its methods take whole addresses.

    Raises:
        ConfigError: No backend is installed for that kind of address, or a setting is wrong.

    Example:
        >>> store = taskdata.open_storage("photos")
        >>> sorted(entry.name for entry in store.list("photos"))
        ['cat', 'dog']
        >>> store.read("speech.wav", 0, 4)
        b'RIFF'
    """
    if isinstance(settings, dict):
        settings = parse_config(StorageConfig, settings, "storage")
    address = _normalised(os.fspath(address))
    settings = as_dataclasses(settings or StorageConfig(), "storage")
    scheme = scheme_of(address)
    inherited = settings.options.get("http", {}) if scheme == "https" else {}
    options = settings.options.get(scheme, inherited)
    if HIDDEN in address or HIDDEN in str(options):
        raise ConfigError(
            f"{public(address)}: a saved config holds no secrets. Give what is {HIDDEN} again."
        )
    for other in settings.options:
        with blame(f"storage.options.{other}"):
            _is_known_to_fsspec_alone(other)
    with blame(without_secret(address)[0]):
        return Store(_backend(scheme, options, settings), address, settings)


def _normalised(address: str) -> str:
    """Absolute, and quoted so that its secrets come off cleanly."""
    if (quoted := with_login_quoted(address)) is None:
        raise ConfigError(
            f'{public(address)}: its login could end at more than one "@". Write each other "@" as '
            '%40, and "/" in a password as %2F.'
        )
    if scheme_of(address) == "file" and not is_absolute(address) and public(address) != address:
        raise ConfigError(f'"{public(address)}" is no URL. Remove what is before its scheme.')
    return absolute(quoted)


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
    from taskdata.storage.file_systems import RemoteSettings, RemoteStorage

    is_fsspecs = _is_known_to_fsspec_alone(scheme)
    cls = _backend_for_fsspec(scheme) if is_fsspecs else STORAGE.buildable(scheme)
    if issubclass(cls, RemoteStorage):
        return cls(
            RemoteSettings(options, settings.timeout, settings.concurrency, settings.retries)
        )
    return cls(component_config(STORAGE, options, f"storage.options.{scheme}", scheme))


def _backend_for_fsspec(scheme: str) -> type[Storage]:
    import fsspec

    from taskdata.storage.blocking import BlockingStorage, FtpStorage
    from taskdata.storage.file_systems import AsyncStorage

    with suppress(Exception):  # If its package cannot be imported, the first request says why.
        if fsspec.get_filesystem_class(scheme).async_impl:
            return AsyncStorage
    return FtpStorage if scheme == "ftp" else BlockingStorage


class Store(Storage):
    """`root` is the address that it was opened with, made absolute and without its secrets."""

    cfg: StorageConfig

    def __init__(self, backend: Storage, address: str, settings: StorageConfig) -> None:
        super().__init__(settings)
        self.backend = backend
        self.is_remote, self.checks_answers = backend.is_remote, backend.checks_answers
        self.root, self._secret = without_secret(address)
        self.caches = Caches(settings)
        self._rows: SignedRows | None = None
        self._versions: dict[str, str] = {}
        self._closed_folders: set[str] = set()
        self._this_run = uuid.uuid4().hex

    def at(self, address: str) -> Store:
        """The store of another address, with these settings, and these secrets if they fit it."""
        store = open_storage(self._signed(_normalised(address)), self.cfg)
        return store.with_rows(self._rows) if self._rows else store

    def with_rows(self, rows: SignedRows) -> Store:
        """This store, able to read the rows of a manifest that are indexed without secrets."""
        store = copy.copy(self)
        store._rows = rows
        return store

    def stat(self, address: str) -> Entry | None:
        return self._with_retries(address, self.backend.stat)

    def look_up(self, address: str) -> Entry | None:
        """`stat` for a listed file. If it cannot be asked about, reading it will say why."""
        try:
            return self.stat(address)
        except OSError:
            return None

    def look_for(self, address: str) -> Entry | None:
        """`look_up` for a name that may well not be there.

        A bucket that we may not list refuses such a name, so as not to say what it holds.
        """
        try:
            return self.look_up(address)
        except RefusedError:
            if self._is_closed(address.rstrip("/").rpartition("/")[0]):
                return None
            raise

    def _is_closed(self, folder: str) -> bool:
        if folder not in self._closed_folders:
            try:
                self.look_up(folder)
            except RefusedError:
                self._closed_folders.add(folder)
        return folder in self._closed_folders

    def list(self, address: str) -> Iterable[Entry]:
        if not self.is_remote:
            return self._list_lazily(address)
        return self._with_retries(address, lambda full: [*self.backend.list(full)])

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        span = Span(address, start, length)
        if not self.caches.are_on:
            return self.fetch_one(span)
        if address not in self._versions:
            if len(self._versions) > _VERSIONS_KEPT:
                self._versions.clear()
            self._versions[address] = self.version(self.stat(address))
        block = CacheBlock(self.cache_key(span, self._versions.get(address, self._this_run)), span)
        return unwrap(self.caches.read([(block, 0, None)], self.fetch)[0])

    def open(self, address: str) -> BinaryIO:
        """For reading through a file once, so it passes the caches by."""
        entry = self.stat(address)
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", address)
        return self.open_entry(entry._replace(name=address))

    def open_sized(self, address: str, size: int, least: int = _LEAST_READ) -> BinaryIO:
        """`open`, for a file whose size is known. A remote one is read `least` bytes at first."""
        return self._open(Span(address, expected=size), size, least)

    def open_entry(self, entry: Entry, least: int = _LEAST_READ) -> BinaryIO:
        """`open_sized`, for an entry named by its address. All reads are of that version."""
        span = Span(entry.name, expected=entry.size, pin=Pin.of(entry))
        return self._open(span, entry.size, least)

    def _open(self, span: Span, size: int, least: int) -> BinaryIO:
        if not self.is_remote:
            return self.backend.open(span.address)
        whole = cache(partial(self.fetch_one, span))

        def read(start: int, length: int) -> bytes:
            if self.backend.has_ranges:
                return self.fetch_one(span._replace(start=start, length=length, expected=length))
            return whole()[start : start + length]

        return ranged_file(read, size, least, _MOST_READ)

    def local_path(self, address: str) -> str | None:
        return self.backend.local_path(address)

    def identity(self, address: str) -> str:
        plain, secret = without_secret(address) if self.is_remote else (address, self._secret)
        secret = secret if secret.query else self._secret
        return self.backend.identity(plain) + secret.distinction()

    def version(self, entry: Entry | None) -> str:
        """A file that cannot say whether it has changed counts as new in every run."""
        return f"{entry.size} {entry.version}" if entry and entry.version else self._this_run

    def cache_key(self, span: Span, version: object, *more: object) -> str:
        parts = self.identity(span.address), version, span.start, span.length, *more
        return keys.digest(_CHECKED, *map(str, parts), letters=40)

    def each(self, function: Callable[[Any], _Result], items: Iterable[Any]) -> Iterable[_Result]:
        """`map`, for a function that asks this store."""
        return thread_map(function, items, self.cfg.concurrency if self.is_remote else 1)

    def fetch_one(self, span: Span) -> bytes:
        return unwrap(self.fetch([span])[0])

    def fetch(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        """From the source, all at once. A missing or replaced file's error takes its place."""
        results, tries = self.fetch_once(spans), 0
        while failed := [
            (number, result)
            for number, result in enumerate(results)
            if isinstance(result, Exception) and self._may_pass(spans[number].address, result)
        ]:
            last, error = failed[-1]
            self._pause_or_give_up(spans[last].address, error, tries := tries + 1)
            again = self.fetch_once([spans[number] for number, _ in failed])
            for (number, _), result in zip(failed, again, strict=True):
                results[number] = result
        return results

    def fetch_once(self, spans: Sequence[Span]) -> MutableSequence[bytes | Exception]:
        """`fetch` with no further tries, so any failure takes its span's place."""
        signed = spans
        if self._secret.origin or self._rows:
            signed = [span._replace(address=self._signed(span.address)) for span in spans]
        answers = [*self.backend.read_many(signed)]
        checks = [*map(self._needs_check, spans, answers)]
        asked = [*{span.address: None for span in itertools.compress(spans, checks)}]
        entries = dict(zip(asked, self.each(self.look_up, asked), strict=True)) if asked else {}
        for number, (span, answer) in enumerate(zip(spans, answers, strict=True)):
            if checks[number]:  # Against what its file now says of itself.
                answers[number] = _checked(span, answer, entries[span.address])
            elif isinstance(answer, Exception):
                answers[number] = self._without_secrets(span.address, answer)
        return answers

    def _needs_check(self, span: Span, answer: bytes | Exception) -> bool:
        if isinstance(answer, Exception) or not self.is_remote:
            return isinstance(answer, UnsureAnswerError)
        if span.expected not in (None, len(answer)):
            return True
        is_kept_unchecked = span.expected is None and self.caches.are_on
        return not self.checks_answers and (span.pin is not None or is_kept_unchecked)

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
                if not self._may_pass(address, error):
                    raise
                self._pause_or_give_up(address, error, tries)

    def _with_retries(self, address: str, request: Callable[[str], _Result]) -> _Result:
        attempt, tries = partial(request, self._signed(address)), 0
        while True:
            try:
                return attempt()
            except RetriesSpentError as error:
                failure, tries = self._without_secrets(address, error.args[0]), self.cfg.retries
            except Exception as error:
                failure = self._without_secrets(address, error)
            if not self._may_pass(address, failure):
                raise failure
            self._pause_or_give_up(address, failure, tries := tries + 1)

    def _may_pass(self, address: str, error: Exception) -> bool:
        """Whether to try again. A refusal is no fault of the file either: keys expire."""
        if self.is_remote and isinstance(error, PermissionError):
            raise RefusedError(
                f"{address}: access is refused ({_cause(error)}). Check the address, and the "
                f"keys in storage.options.{scheme_of(address)} or the environment."
            ) from None
        return may_pass(error, self.is_remote)

    def _pause_or_give_up(self, address: str, error: Exception, tries: int) -> None:
        if tries > self.cfg.retries:
            raise OutageError(
                f"{address}: the store is down or out of reach ({_cause(error)}), after "
                f"{tries} tries. Run again when it is back, or raise storage.retries."
            ) from None
        pause(pause_after(tries))

    def _signed(self, address: str) -> str:
        """Only the backend ever sees the result."""
        if self._rows and is_redacted(address):
            address = _normalised(self._rows.restored(address))
        return self._secret.added_to(address)

    def _without_secrets(self, address: str, error: Exception) -> Exception:
        if not self.is_remote and self.root[0] == "/":
            return error
        _, login, query = without_secret(self._signed(address))[1]
        secrets = {*secret_values(self.cfg.options), login, login.partition(":")[2], query}
        return scrubbed(error, address, secrets)


def _checked(span: Span, answer: bytes | Exception, entry: Entry | None) -> bytes | Exception:
    """The answer's bytes if `entry` bears them out, and else what is wrong."""
    data = answer.data if isinstance(answer, UnsureAnswerError) else answer
    if entry is None:
        return FileNotFoundError(errno.ENOENT, "No such file")
    if entry.is_folder:
        is_file = span.pin or extension_of(span.address.rpartition("/")[2])
        return ConnectionError("it sent a page, not the file") if is_file or data is None else data
    if not span.fits(entry.size, entry.version):
        return ReplacedError(
            f"{span.address} has changed since it was indexed. Run again to index it anew."
        )
    if isinstance(data, bytes) and len(data) == span.length_in(entry.size):
        return data
    return answer if isinstance(answer, Exception) else ConnectionError(CUT_SHORT)


def _cause(error: Exception) -> str:
    return summarise(error).rstrip(".")
