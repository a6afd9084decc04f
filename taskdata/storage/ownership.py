"""Tells what taskdata wrote from a user's files, which it never replaces or deletes."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path

from taskdata.errors import ConfigError

logger = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 16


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


def keep_aside(path: Path) -> None:
    """For a file that is about to be replaced, and may hold a user's work."""
    target = path.with_name(f"{path.name}.replaced")
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}_")
    path.rename(target)
    logger.warning("%s may not be as taskdata wrote it, so it is kept as %s", path, target.name)


def left_overs(folder: Path, prefix: str) -> list[Path]:
    """The drafts that kills have left. Their names are `prefix` and a random number."""
    name = re.compile(f"{re.escape(prefix)}[0-9a-f]+")
    return [path for path in folder.glob(f"{prefix}*") if name.fullmatch(path.name)]
