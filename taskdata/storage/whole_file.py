"""Writes a file so that it is there in full or not at all, and checks one."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from taskdata.errors import DataError, summarise

#: How the name of a draft starts. Only a kill leaves one behind.
DRAFT = ".draft-"


@contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on disk."""
    draft = path.with_name(f"{DRAFT}{uuid.uuid4().hex}")
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_durably(path: Path, text: str) -> None:
    with drafted(path) as file:
        file.write(text.encode())


def require_writable(path: Path) -> None:
    """For before long work. It makes nothing."""
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder. Choose another --out.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DataError(f"{nearest} is no folder that you can write to. Choose another --out.")


def write_whole(path: Path, text: str) -> None:
    """Writes the `--out` of a command."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_text(text, encoding="utf-8")
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_durably(path.resolve(), text)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {summarise(error)}. Choose another --out.") from None


def sha256_of(path: Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
