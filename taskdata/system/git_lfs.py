"""The small files that a clone without Git LFS has in place of the data."""

from __future__ import annotations

import re
from typing import BinaryIO

from taskdata.errors import DataError

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*"
    rb"oid sha256:[0-9a-f]{64}\r?\nsize \d+\s*"
)


class PointerError(DataError):
    """A file is a Git LFS pointer."""


def refuse_pointer(opening: bytes, name: str) -> None:
    """`opening` is all of the file, or at least `MAX_POINTER_BYTES` of it."""
    if _POINTER.fullmatch(opening[:MAX_POINTER_BYTES]):
        raise PointerError(
            f'{name} is a Git LFS pointer, not the file itself. Run "git lfs pull" in its clone.'
        )


def refuse_pointer_file(file: BinaryIO, size: int, name: str) -> None:
    """For a seekable file, of which nothing is read unless it is as small as a pointer."""
    if size <= MAX_POINTER_BYTES:
        refuse_pointer(file.read(size), name)
        file.seek(0)
