"""Where indexes are kept. They hold copies of private data, so they are their owner's alone."""

from __future__ import annotations

import os
import re
import shutil
import socket
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from taskdata import keys
from taskdata.system.files import draft_name

_OURS = re.compile(r".+-v\d+-[0-9a-f]{16}|demo-corpus-v\d+(\.\w+)*")
_DRAFT = re.compile(r"draft-(?P<host>[0-9a-f]{16})-(?P<process>\d+)-[0-9a-f]{32}")
_ABANDONED_SECONDS = 7 * 24 * 3600


def cache_folder() -> Path:
    if chosen := os.environ.get("TASKDATA_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "taskdata"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "taskdata"


def make_private(folder: Path) -> None:
    """Makes the cache's `folder`, and closes what an earlier release left open to all."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _close_old_entries(folder)


@cache
def _close_old_entries(folder: Path) -> None:
    with suppress(OSError):
        if not (mode := folder.stat().st_mode) & 0o077:
            return
        entries = list(folder.iterdir())
        ours = [entry for entry in entries if _OURS.fullmatch(entry.name)]
        for entry in ours:
            _close(entry)
        # A folder that also has other things, or other writers, is not ours to close.
        if len(ours) == len(entries) and not mode & stat.S_IWOTH:
            owners = {entry.lstat().st_uid for entry in entries}
            if owners <= {folder.stat().st_uid}:
                _close(folder)


@contextmanager
def private_folder(target: Path) -> Iterator[Path]:
    """A draft that becomes `target` once it is whole.

    No other builder writes in it, even one whose lock this host cannot see.
    """
    home = target.parent
    for old in home.glob("draft-*"):
        with suppress(OSError):
            if _is_abandoned(old):
                # Renamed first, so that a builder who lives after all cannot publish a part.
                shutil.rmtree(old.rename(home / _draft_name()))
    draft = home / _draft_name()
    draft.mkdir(0o700)
    try:
        yield draft
        close_files(draft)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def close_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        _close(path)


def _close(path: Path) -> None:
    with suppress(OSError):  # Another user's, or on a file system that has no modes.
        if (mode := path.lstat().st_mode) & 0o077 and not stat.S_ISLNK(mode):
            path.chmod(mode & 0o700)


def _draft_name() -> str:
    return draft_name(f"draft-{_host()}-{os.getpid()}-")


def _host() -> str:
    """Containers may share a host's name, but not its process ids."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return keys.digest(socket.gethostname(), namespace)


def _is_abandoned(draft: Path) -> bool:
    if not (name := _DRAFT.fullmatch(draft.name)):
        return False
    if name["host"] == _host() and not psutil.pid_exists(int(name["process"])):
        return True
    last_write = max(path.stat().st_mtime for path in [draft, *draft.iterdir()])
    return time.time() - last_write > _ABANDONED_SECONDS
