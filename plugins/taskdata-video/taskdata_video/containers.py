"""Tells a file's container, and whether all of it is there.

FFmpeg plays what there is of a truncated file and says nothing, so this compares the sizes that
the container's outermost parts declare with the size of the file.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO

import taskdata

EXTENSIONS = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"})

_HEAD_BYTES = 16
_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def whole_container(file: BinaryIO) -> str:
    """FFmpeg's name for the container. Left to guess, it might take the file for a playlist."""
    size = file.seek(0, io.SEEK_END)
    name, part_size = _kind(_head(file, 0))
    end = 0
    while end < size and (length := part_size(_head(file, end))):
        end += length
    if end > size:
        raise taskdata.DataError(f"it is truncated, at {size:,} of at least {end:,} bytes")
    file.seek(0)
    return name


def _head(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.read(_HEAD_BYTES)


def _kind(head: bytes) -> tuple[str, Callable[[bytes], int]]:
    """With a function from the start of a part to its size, or to 0 where there is no telling."""
    if head[4:8] in _BOXES:
        return "mp4", _box_size
    if head.startswith(_EBML):
        return "matroska", _element_size
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        return "avi", _riff_size
    raise taskdata.DataError("it is not an MP4, QuickTime, Matroska, WebM or AVI file")


def _box_size(head: bytes) -> int:
    if len(head) < 8:
        return 8
    if not head[4:8].isalnum():  # Some cameras put a trailer of their own after the last box.
        return 0
    size = int.from_bytes(head[:4], "big")
    return int.from_bytes(head[8:16], "big") if size == 1 else size


def _element_size(head: bytes) -> int:
    if head[:4] not in (_EBML, _SEGMENT) or len(head) < 5:
        return 0
    width = 9 - head[4].bit_length()
    unknown = (1 << 7 * width) - 1  # What a live recording declares.
    size = int.from_bytes(head[4 : 4 + width], "big") & unknown
    return 0 if size == unknown else 4 + width + size


def _riff_size(head: bytes) -> int:
    size = int.from_bytes(head[4:8], "little")
    return 8 + size if head.startswith(b"RIFF") and size != 2**32 - 1 else 0
