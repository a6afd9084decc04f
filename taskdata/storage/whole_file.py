"""Writes a command's result, so that it is there in full or not at all, and checks a file."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from taskdata.errors import DataError, summarise


def require_writable(path: Path) -> None:
    """For before long work. It makes nothing."""
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder. Choose another --out.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DataError(f"{nearest} is no folder that you can write to. Choose another --out.")


def write_whole(path: Path, text: str) -> None:
    path = path.resolve()
    draft = path.with_name(f".draft-{os.getpid()}")
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_text(text, encoding="utf-8")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {summarise(error)}. Choose another --out.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def sha256_of(path: Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
