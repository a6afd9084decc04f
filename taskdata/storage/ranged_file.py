"""A seekable file over anything that can read a range."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO, cast


class _RangedFile(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int, least: int, most: int) -> None:
        self._read_range, self._size = read, size
        self._ahead, self._most = least, most
        self._position = self._buffer_start = 0
        self._buffer = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        if start >= end:
            return b""
        offset = start - self._buffer_start
        if offset < 0 or end > self._buffer_start + len(self._buffer):
            kept = self._buffer[offset:] if offset >= 0 else b""
            first = start + len(kept)
            last = min(max(end, first + self._ahead), self._size)
            self._buffer = kept + self._read_range(first, last - first)
            self._buffer_start = start
            self._ahead = min(self._ahead * 4, self._most)
        data = self._buffer[start - self._buffer_start : end - self._buffer_start]
        self._position += len(data)
        return data

    def readinto(self, buffer: bytearray) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def ranged_file(read: Callable[[int, int], bytes], size: int, least: int, most: int) -> BinaryIO:
    """`read(start, length)` is asked for `least` bytes at first, and later for up to `most`."""
    return cast(BinaryIO, _RangedFile(read, size, least, most))
