"""Reads a file's first bytes: for its header, its checksum, and whether it is a sample at all."""

from __future__ import annotations

import itertools
import re
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from taskdata.addresses import extension_of
from taskdata.errors import ConfigError, OutageError, SampleError, TaskdataError, summarise
from taskdata.storage.base import Span
from taskdata.storage.local import LocalStorage
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.retries import is_outage
from taskdata.storage.store import Store
from taskdata.system.files import head_of
from taskdata.system.git_lfs import PointerError, refuse_pointer
from taskdata.system.parallel import Mapper, thread_map, thread_map_if_slow

HEAD_BYTES = 16_384
_LOCAL_THREADS = 8
_NO_EXTENSION = re.compile(r"[^.]*|.*\.(?:\d+|[a-z]{2,4}[-_:?&=].*|[a-z]+[-_]\d.*)", re.IGNORECASE)
_FILES_TRIED = 64
_PROBES_KEPT = 1 << 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
#: From a file, its first bytes, which were just read from it, and its size to a header or None.
Shortcut = Callable[[BinaryIO, bytes, int], Sequence[int] | None]
_shortcuts: dict[object, Shortcut] = {}


class FileKind(NamedTuple):
    """`probe` gives the numbers in a file's header that planning and loading need."""

    name: str
    extensions: Collection[str]
    probe: Callable[[str | BinaryIO], Sequence[int]]
    #: Whether `probe` refuses all other kinds of file, so that it can judge one with no extension.
    probe_tells_kind: bool = False
    #: Whether a header of frames and a rate may follow from a long list's rounded durations.
    takes_durations: bool = False

    def has_extension(self, name: str) -> bool:
        return extension_of(name) in self.extensions

    def identity(self) -> list[str]:
        return [self.probe.__module__, self.probe.__qualname__, *sorted(self.extensions)]


class Probe(NamedTuple):
    size: int
    #: Of the first `HEAD_BYTES`.
    checksum: int
    #: None for a file that cannot be read.
    header: Sequence[int] | None


def with_shortcut(shortcut: Shortcut) -> Callable[[_Item], _Item]:
    """For a probe. Indexing asks `shortcut` first, which gives the same header, or else None."""

    def note(probe: _Item) -> _Item:
        _shortcuts[probe] = shortcut
        return probe

    return note


def head_checksum(data: bytes) -> int:
    return zlib.crc32(memoryview(data)[:HEAD_BYTES])


def probe_file(
    kind: FileKind, address: str, size: int, opener: Callable[[], BinaryIO], path: str | None = None
) -> Probe:
    """A broken file stays in the index, so that skipping it moves no other sample."""
    checksum = 0
    try:
        with opener() as file:
            head = file.read(HEAD_BYTES)
            while HEAD_BYTES > len(head) < size and (more := file.read(HEAD_BYTES - len(head))):
                head += more
            checksum = zlib.crc32(head)
            if (shortcut := _shortcuts.get(kind.probe)) and (header := shortcut(file, head, size)):
                return Probe(size, checksum, header)
            refuse_pointer(head, address)
            file.seek(0)
            return Probe(size, checksum, kind.probe(path or file))
    except PointerError:
        raise  # The rest of the clone is no better, so it is not one file to skip.
    except Exception as error:
        blamed = unreadable(address, error)
        if isinstance(blamed, SampleError):
            return Probe(size, checksum, None)
        raise blamed from error


def probe_span(kind: FileKind, store: Store, span: Span, file_size: int) -> Probe:
    address, size = span.address, span.length_in(file_size)
    if span.length is None and not span.start:
        if (path := store.backend.local_path(address)) and type(store.backend) is LocalStorage:
            # With no buffer, which is as large as the file system's blocks: megabytes on Lustre.
            return probe_file(kind, address, size, lambda: open(path, "rb", 0), path)
        opener = partial(store.open_sized, address, size, HEAD_BYTES)
        return probe_file(kind, address, size, opener, path)

    def read(offset: int, length: int) -> bytes:
        return store.fetch_one(Span(address, span.start + offset, length, length))

    return probe_file(kind, address, size, partial(ranged_file, read, size, HEAD_BYTES, size))


def probe_each(
    store: Store, probe: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """`map`, in as many threads as suit the store."""
    if store.is_remote:
        return thread_map(probe, items, store.cfg.concurrency)
    return thread_map_if_slow(probe, items, _LOCAL_THREADS)


def once_each(probe: Callable[[Any], _Result]) -> Callable[[Any], _Result]:
    """As `lru_cache`, but threads that ask for the same at the same time wait for the first."""
    finding = threading.Lock()

    @lru_cache(_PROBES_KEPT)
    def slot_of(key: Any) -> tuple[threading.Lock, list[_Result]]:
        return threading.Lock(), []

    def cached(key: Any) -> _Result:
        with finding:
            lock, results = slot_of(key)
        with lock:
            if not results:
                results.append(probe(key))
        return results[0]

    return cached


def unreadable(address: str, error: BaseException) -> TaskdataError:
    """The error to raise for one that came while a file was read."""
    if isinstance(error, (ConfigError, OutageError, SampleError)):
        return error
    cause = summarise(error).rstrip(".")
    if is_outage(error):
        return OutageError(f"{address}: {cause}. The file may be sound: run again.")
    try:  # Of the files that a fairseq manifest lists, few are probed.
        refuse_pointer(head_of(Path(address)), address)
    except PointerError as pointer:
        return pointer
    except OSError:
        pass
    return SampleError(f"{address}: {cause}. Mend the file or remove it.")


def has_no_extension(name: str) -> bool:
    """True for 0001, scan.2020, a.jpg_large and news.en-00001-of-00100."""
    return bool(_NO_EXTENSION.fullmatch(name))


def filter_alike(paths: Sequence[str], test: Callable[[str], bool], each: Mapper) -> Sequence[str]:
    """`filter`, where many files are taken to be alike if a spread of them is."""
    spread = paths[:: len(paths) // _FILES_TRIED or 1]
    verdicts = list(each(test, spread))
    if len(spread) < len(paths):
        verdicts = [verdicts[0]] * len(paths) if len({*verdicts}) == 1 else [*each(test, paths)]
    return list(itertools.compress(paths, verdicts))
