"""Gzipped files, known by their first bytes and not by their names."""

from __future__ import annotations

import gzip
import io
import zlib
from typing import Any, BinaryIO, cast

from taskdata.errors import DataError

MAX_EXPANSION = 200  # Prose expands about 3 times, logs about 20, and one repeated byte 1,000.
_ALWAYS_ALLOWED = 16 << 20


def unpacked(file: BinaryIO, name: str) -> BinaryIO:
    """The content of a seekable file, whether it is gzipped or not."""
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if not is_gzipped:
        return file
    # Reading this far ahead refuses a file before any time goes into its text.
    return cast(BinaryIO, io.BufferedReader(_Gunzipped(file, name), 2 * _ALWAYS_ALLOWED))


class _Gunzipped(io.RawIOBase):
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._packed, self._name = file, name
        self._content = gzip.GzipFile(fileobj=file, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(
                f"{self._name} is a damaged or cut-off gzip file ({error}). Copy it again."
            ) from None
        if self._content.tell() > max(_ALWAYS_ALLOWED, MAX_EXPANSION * self._packed.tell()):
            raise DataError(
                f"{self._name} unpacks to over {MAX_EXPANSION} times its size. "
                "If it really is text, unpack it with gunzip."
            )
        return count
