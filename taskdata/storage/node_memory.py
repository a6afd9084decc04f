"""A file in memory that a node's processes share, and that goes when the last of them does.

On Linux it is a memfd, which others open through /proc: unlike /dev/shm, that is not limited to
64 MB in a container, and a kill leaves nothing behind. Elsewhere it is a temporary file.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock

from taskdata.errors import DataError

_HAS_MEMFD = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
# For cgroups 2 and 1: the folder, the limit, the use, and the part of that which is only a cache.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


class SharedFile:
    """Pickled as a path of this process's own, so that a worker maps the same memory."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}" if _HAS_MEMFD else path

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self.path,)


def shared_file(key: str, fill: Callable[[BinaryIO], None]) -> SharedFile:
    """The copy that a live process of this user has under `key`, or else a new one."""
    home = _meeting_place()
    with FileLock(home / f"{key}.lock"):
        for link in home.glob(f"{key}-*"):
            with suppress(OSError):
                if _is_held(link, key):
                    return _hold(str(link), home, key)
            link.unlink(missing_ok=True)
        with _new_file(key, home) as file:
            fill(file)
            file.flush()
            return _hold(f"/proc/self/fd/{file.fileno()}" if _HAS_MEMFD else file.name, home, key)


def free_bytes() -> int:
    """What this process may still take: Slurm and containers allow less than the machine has."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller in _CGROUPS:
                top, *names = _CGROUPS[controller]
                for folder in (Path(own), *Path(own).parents):
                    with suppress(OSError, ValueError):
                        free.append(_left_in(Path(f"{top}/{folder}"), *names))  # type: ignore[arg-type]
    return min(free)


def _left_in(group: Path, limit: str, used: str, caches: tuple[str, ...]) -> int:
    figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    cached = sum(int(figures.get(name, 0)) for name in caches)
    return int((group / limit).read_text()) - int((group / used).read_text()) + cached


def _meeting_place() -> Path:
    home = Path(tempfile.gettempdir()) / f"taskdata-preload-{os.getuid()}"
    home.mkdir(0o700, exist_ok=True)
    status = home.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DataError(f"{home} is open to other users. Remove it, or set TMPDIR.")
    return home


def _new_file(key: str, home: Path) -> Any:
    if _HAS_MEMFD:
        return open(os.memfd_create(key), "wb")
    return tempfile.NamedTemporaryFile(dir=home)


def _hold(path: str, home: Path, key: str) -> SharedFile:
    """Each holder has a link of its own, so that others still find the copy when its maker ends."""
    link = home / f"{key}-{os.getpid()}-{uuid.uuid4().hex}"
    if not _HAS_MEMFD:
        os.link(path, link)
    shared = SharedFile(path if _HAS_MEMFD else str(link))
    if _HAS_MEMFD:
        link.symlink_to(shared.path)
    weakref.finalize(shared, link.unlink, missing_ok=True)
    return shared


def _is_held(link: Path, key: str) -> bool:
    if _HAS_MEMFD:  # The process id or the descriptor may have gone to something else since.
        return os.readlink(os.readlink(link)).startswith(f"/memfd:{key}")
    return psutil.pid_exists(int(link.name.split("-")[1]))
