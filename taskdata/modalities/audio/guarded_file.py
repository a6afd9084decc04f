"""A file for decoders written in C, whose callbacks cannot raise."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast


@contextmanager
def guarded(
    file: BinaryIO, part: range | None, patch: tuple[int, bytes] | None
) -> Iterator[BinaryIO]:
    """Only this `part` of it. A failed read is its end, and the error is raised on leaving."""
    guard = _Guard(file, range(file.seek(0, os.SEEK_END)) if part is None else part, patch)
    try:
        yield cast(BinaryIO, guard)
    finally:
        if guard.failure is not None:
            raise guard.failure from guard.failure.__cause__


class _Guard(io.RawIOBase):
    def __init__(self, file: BinaryIO, part: range, patch: tuple[int, bytes] | None) -> None:
        self._file, self._patch = file, patch or (0, b"")
        self._start, self._size, self._place = part.start, len(part), 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = min(max(offset + (0, self._place, self._size)[whence], 0), 1 << 62)
        return self._place

    def readall(self) -> bytes:
        return self.read(max(self._size - self._place, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        if self.failure is not None or self._place >= self._size:
            return 0
        try:
            self._file.seek(self._start + self._place)
            data = self._file.read(min(len(buffer), self._size - self._place))
        except BaseException as error:
            self.failure = error
            return 0
        buffer[: len(data)] = data
        start, new = self._patch
        first, end = max(start, self._place), min(start + len(new), self._place + len(data))
        if first < end:
            buffer[first - self._place : end - self._place] = new[first - start : end - start]
        self._place += len(data)
        return len(data)
