"""Writes files that are whole or absent, and never over what taskdata did not write."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from taskdata.errors import ConfigError, DataError, summarise

logger = logging.getLogger(__name__)

#: How the name of a draft starts. Only a kill leaves one behind.
DRAFT = ".draft-"
_HEAD_BYTES = 1 << 16


def draft_name(prefix: str = DRAFT) -> str:
    """A name that has never been used, and that `leftover_drafts` finds."""
    return f"{prefix}{uuid.uuid4().hex}"


def sync(path: Path) -> None:
    """Waits until a file's bytes, or the names in a folder, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems refuse it for folders.
            raise
    finally:
        os.close(descriptor)


def publish_folder(draft: Path, target: Path) -> None:
    """Renames a folder of files that are on disk. After a crash, `target` is whole or absent."""
    sync(draft)
    draft.rename(target)
    sync(target.parent)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on disk."""
    draft = path.with_name(draft_name())
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def require_writable(path: Path) -> None:
    """For before long work. It makes nothing."""
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder. Choose another --out.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DataError(f"{nearest} is no folder that you can write to. Choose another --out.")


def write_output(path: Path, text: str) -> None:
    """Writes the `--out` of a command."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_text(text, encoding="utf-8")
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), text)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {summarise(error)}. Choose another --out.") from None


def opened(source: str | BinaryIO, buffering: int = -1) -> AbstractContextManager[BinaryIO]:
    """A decoder's source. A file that is given stays open."""
    return open(source, "rb", buffering) if isinstance(source, str) else nullcontext(source)


def sha256_of(path: Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


def head_of(path: Path) -> bytes:
    """A file's first bytes. Empty for anything else, such as a pipe, which would block."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def is_replaceable(path: Path, start: bytes) -> bool:
    """Whether nothing is there, or an empty file, or one that starts with the pattern `start`."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return not os.path.lexists(path)
    return not (head := head_of(path)) or bool(re.match(start, head))


def in_the_way(path: Path, key: str) -> ConfigError:
    return ConfigError(
        f"{path} is in the way: taskdata did not write it, or it has been changed since. Move it, "
        f"or choose another {key}."
    )


def move_aside(path: Path, suffix: str) -> Path:
    """Adds `suffix` to its name, and underscores until the name is free."""
    target = path.with_name(path.name + suffix)
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}_")
    return path.rename(target)


def keep_aside(path: Path) -> None:
    """For a file that is about to be replaced, and may hold a user's work."""
    target = move_aside(path, ".replaced")
    logger.warning("%s may not be as taskdata wrote it, so it is kept as %s", path, target.name)


def leftover_drafts(folder: Path, prefix: str) -> list[Path]:
    """The drafts that kills have left. Their names are `prefix` and a random number."""
    name = re.compile(f"{re.escape(prefix)}[0-9a-f]+")
    return [path for path in folder.glob(f"{prefix}*") if name.fullmatch(path.name)]
