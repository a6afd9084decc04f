"""Maps a file into memory without holding it open."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

# The number of maps is limited too, and one costs more than a copy of this much.
_MOST_COPIED_BYTES = 1 << 14

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_FAILED = ctypes.c_void_p(-1).value


class _Map:
    """The base of the arrays that view it, so it lasts as long as any of them."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        # Not at exit, when a daemon thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: str | os.PathLike[str], start: int = 0, size: int | None = None) -> np.ndarray:
    """A file's bytes, read-only. `start` is a multiple of `mmap.ALLOCATIONGRANULARITY`.

    It does not hold the file open. Before Python 3.13, `mmap.mmap` and `np.memmap` keep a
    descriptor for each map, and a process often has only 1,024.
    """
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size - start if size is None else size
        if size <= _MOST_COPIED_BYTES:
            return np.frombuffer(os.pread(file.fileno(), size, start), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        if address == _FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), os.fspath(path))
    return np.asarray(_Map(address, size))


def is_mapped(data: np.ndarray) -> bool:
    """Whether what `map_file` gave changes when its file does."""
    return isinstance(data.base, _Map)


def let_go(data: np.ndarray) -> None:
    """Its pages stop counting as this process's memory, until they are read again."""
    if is_mapped(data):
        _libc.madvise(data.ctypes.data, len(data), mmap.MADV_DONTNEED)
