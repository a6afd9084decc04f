"""A seekable file over anything that can read a range."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO, cast


class _Ranges(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int, least: int, most: int) -> None:
        self._read_range, self._size = read, size
        self._ahead, self._most = least, most
        self._place = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        place = offset + (0, self._place, self._size)[whence]
        if place < 0:
            raise OSError(22, "Invalid argument")
        self._place = place
        return place

    def tell(self) -> int:
        return self._place

    def read(self, size: int | None = -1) -> bytes:
        start = self._place
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        if start >= end:
            return b""
        if start < self._held_from or end > self._held_from + len(self._held):
            kept = self._held[start - self._held_from :] if start >= self._held_from else b""
            first = start + len(kept)
            last = min(max(end, first + self._ahead), self._size)
            self._held, self._held_from = kept + self._read_range(first, last - first), start
            self._ahead = min(self._ahead * 4, self._most)
        data = self._held[start - self._held_from : end - self._held_from]
        self._place += len(data)
        return data

    def readinto(self, buffer: bytearray) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def ranged_file(read: Callable[[int, int], bytes], size: int, least: int, most: int) -> BinaryIO:
    """`read(start, length)` is asked for `least` bytes at first, and later for up to `most`."""
    return cast(BinaryIO, _Ranges(read, size, least, most))
