"""Memory that processes share: maps of files, and files that live in memory alone."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

from taskdata import keys
from taskdata.errors import DataError
from taskdata.system.cgroups import cgroup_limits
from taskdata.system.locks import locked

# The number of maps is limited too, and one costs more than a copy of this much.
_MOST_COPIED_BYTES = 1 << 14
ROWS_AT_ONCE = 1 << 16
_COPIED_ROW_BYTES = 32
_REUSED_BYTES = 12 << 20
# Reading one byte of a map may bring in all the pages that share its page table.
_PAGE_TABLE_BYTES = mmap.PAGESIZE * (mmap.PAGESIZE // 8)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_FAILED = ctypes.c_void_p(-1).value
# From libc, since conda's Pythons have no `os.memfd_create`.
_HAS_MEMFD = hasattr(_libc, "memfd_create") and os.path.isdir("/proc/self/fd")
_MFD_CLOEXEC = 1
# Each takes a descriptor. Past this many, further data is added to one that is open already.
_MANY_MEMFDS = 32


class _Map:
    """The base of the arrays that view it, so it lasts as long as any of them."""

    def __init__(self, address: int, size: int) -> None:
        self.start, self.end = address, address + size
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        # Not at exit, when a daemon thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(
    path: str | os.PathLike[str] | int, start: int = 0, size: int | None = None
) -> np.ndarray:
    """A file's bytes, read-only. `start` is a multiple of `mmap.ALLOCATIONGRANULARITY`.

    It does not hold the file open. Before Python 3.13, `mmap.mmap` and `np.memmap` keep a
    descriptor for each map, and a process often has only 1,024.
    """
    with open(path, "rb", buffering=0, closefd=not isinstance(path, int)) as file:
        size = os.fstat(file.fileno()).st_size - start if size is None else size
        if size <= _MOST_COPIED_BYTES:
            return np.frombuffer(os.pread(file.fileno(), size, start), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        if address == _FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
    return np.asarray(_Map(address, size))


def is_mapped(data: np.ndarray) -> bool:
    """Whether what `map_file` gave changes when its file does."""
    return isinstance(data.base, _Map)


def let_go(data: np.ndarray) -> None:
    """A map, or rows of one, stop counting as this process's memory until they are read again."""
    whole: Any = data
    while isinstance(whole, np.ndarray):
        whole = whole.base
    if isinstance(whole, _Map) and data.size:
        first = data.__array_interface__["data"][0]
        last = first + max(len(data) * data.strides[0], data.nbytes)
        start = max(first - first % _PAGE_TABLE_BYTES, whole.start)
        end = min(last + -last % _PAGE_TABLE_BYTES, whole.end)
        _libc.madvise(start, end - start, mmap.MADV_DONTNEED)


def pieces(values: np.ndarray, rows: int = 0) -> Iterator[np.ndarray]:
    """Its rows, so many at a time, and at least one piece. Of a map, only that one is in memory."""
    for first in range(0, len(values) or 1, rows := rows or ROWS_AT_ONCE):
        try:
            yield (piece := values[first : first + rows])
        finally:
            let_go(piece)


def even_pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    """`pieces` of as many bytes whatever the rows are, for copying. Those of text are one byte."""
    row_bytes = max(values[:1].nbytes, *values.strides[:1], 1)
    return pieces(values, -(-ROWS_AT_ONCE * _COPIED_ROW_BYTES // row_bytes))


def in_pieces(values: np.ndarray) -> keys.Pieces:
    """For `keys.digest`."""
    return keys.Pieces(values.nbytes, even_pieces(values))


class _Memfd:
    """Others can open a memfd only while a process has it open. This one has it open once."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        #: Whether this process made it, and so is the only one that may add to it.
        self.is_creator = False
        self.filling = threading.Lock()


#: By process, since a fork's paths differ from its parent's, and by the memfd's name.
_memfds: weakref.WeakValueDictionary[tuple[int, str], _Memfd] = weakref.WeakValueDictionary()


class SharedFile:
    """A file in memory that goes when the last process that uses it does.

    On Linux it is a memfd, which others open through /proc: unlike /dev/shm, that is not limited to
    64 MB in a container, and a kill leaves nothing behind. Elsewhere it is a temporary file. It is
    pickled as a path of this process's own, so that a worker maps the same memory.
    """

    def __init__(self, path: str, start: int, size: int) -> None:
        self._memfd = _opened(path) if _HAS_MEMFD else None
        self.path = self._memfd.path if self._memfd else path
        self.start = start
        self.data = map_file(self.path, start, size).data

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self.path, self.start, len(self.data))


def shared_file(key: str, fill: Callable[[BinaryIO], None]) -> SharedFile:
    """The copy that a live process of this user has under `key`, or else a new one.

    `fill` writes from where the file stands.
    """
    _remove_dead_links(home := _links_folder())
    with locked(home / f"{key}.lock"):
        for link in home.glob(f"{key}-*"):
            with suppress(OSError, ValueError):
                if _is_alive(link):
                    *_, first, length, _ = link.name.split("-")
                    return _attach(str(link), int(first), int(length), home, key)
            link.unlink(missing_ok=True)
        with _file_to_fill(home) as file:
            start = file.tell()
            fill(file)
            size = file.seek(0, os.SEEK_END) - start
            file.flush()
            return _attach(file.name, start, size, home, key)


@lru_cache
def have_memory_reused() -> None:
    """glibc keeps free memory up to twice the largest block that it has ever mapped and freed.

    Without this one, it would give each batch's memory back, and the next would fault it in.
    """
    np.empty(_REUSED_BYTES, np.uint8)


def is_shared(key: str) -> bool:
    """Whether a live process has a finished copy under `key`."""
    return any(map(_is_alive, _links_folder().glob(f"{key}-*")))


def free_bytes() -> int:
    """What this process may still take: Slurm and containers allow less than the machine has."""
    v2 = partial(_left_in, "max", "current", "")
    v1 = partial(_left_in, "limit_in_bytes", "usage_in_bytes", "total_")
    return int(min([psutil.virtual_memory().available, *cgroup_limits("memory", v2, v1)]))


def _left_in(limit: str, used: str, prefix: str, group: Path) -> int:
    figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    cached = sum(int(figures.get(f"{prefix}{name}_file", 0)) for name in ("inactive", "active"))
    most, taken = (int((group / f"memory.{name}").read_text()) for name in (limit, used))
    return most - taken + cached


def _links_folder() -> Path:
    home = Path(tempfile.gettempdir()) / f"taskdata-preload-{os.getuid()}"
    home.mkdir(0o700, exist_ok=True)
    status = home.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DataError(f"{home} is open to other users. Remove it, or set TMPDIR.")
    return home


def _is_alive(link: Path) -> bool:
    with suppress(OSError, ValueError):
        _, process, name, *_ = link.name.split("-")
        return _name_at(link) == name if _HAS_MEMFD else psutil.pid_exists(int(process))
    return False


@lru_cache
def _remove_dead_links(home: Path) -> None:
    """Those of killed jobs, whose keys may never come again. Without a memfd, they hold data."""
    for link in home.glob("*-*"):
        if not _is_alive(link):
            link.unlink(missing_ok=True)


@contextmanager
def _file_to_fill(home: Path) -> Iterator[Any]:
    """A file that stands at its end, where it can be mapped from."""
    if not _HAS_MEMFD:
        with tempfile.NamedTemporaryFile(dir=home) as temporary:
            yield temporary
        return
    memfd = _memfd_to_fill()
    try:
        with open(memfd.path, "r+b") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
            try:
                yield file
            except BaseException:
                file.truncate(end)
                raise
    finally:
        memfd.filling.release()


def _memfd_to_fill() -> _Memfd:
    """A new one, so that its memory goes when its data does, unless there are many already."""
    memfds = [memfd for (process, _), memfd in list(_memfds.items()) if process == os.getpid()]
    for memfd in reversed(memfds) if len(memfds) >= _MANY_MEMFDS else ():
        if memfd.is_creator and memfd.filling.acquire(blocking=False):
            return memfd
    name = uuid.uuid4().hex
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    memfd = _memfds[os.getpid(), name] = _Memfd(descriptor)
    memfd.is_creator = memfd.filling.acquire()
    return memfd


def _opened(path: str) -> _Memfd:
    key = os.getpid(), _name_at(path)
    if (memfd := _memfds.get(key)) is None:
        memfd = _memfds[key] = _Memfd(os.open(path, os.O_RDONLY))
    return memfd


def _name_at(path: str | Path) -> str:
    """A memfd's. The process id or the descriptor may have gone to something else since."""
    target = os.readlink(path)
    target = os.readlink(target) if target.startswith("/proc/") else target
    return target.removeprefix("/memfd:").removesuffix(" (deleted)")


def _attach(path: str, start: int, size: int, home: Path, key: str) -> SharedFile:
    """Each holder has a link of its own, so that others still find the copy when its maker ends."""
    name = _name_at(path) if _HAS_MEMFD else ""
    link = home / f"{key}-{os.getpid()}-{name}-{start}-{size}-{uuid.uuid4().hex}"
    if not _HAS_MEMFD:
        os.link(path, link)
    shared = SharedFile(path if _HAS_MEMFD else str(link), start, size)
    if _HAS_MEMFD:
        link.symlink_to(shared.path)
    weakref.finalize(shared, link.unlink, missing_ok=True)
    return shared
