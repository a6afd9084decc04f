"""A bounded cache in a folder that a node's processes share. Any of them may be killed at any time.

An entry is a file: its length, a checksum for each page, and the data. The checksums take in the
key and the length, so a torn, damaged or misplaced entry is a miss, and nothing needs a flush.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import struct
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from taskdata.errors import summarise
from taskdata.system.parallel import pause

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_PAGE = 1 << 15
_DISK_BLOCK = 4096
_LENGTH = struct.Struct("<Q")
_KEPT_AFTER_EVICTION = 0.9
_LOCK_POLL_SECONDS = 0.003
_RANK_SECONDS = 300
_FOLDER_MODE, _FILE_MODE = 0o700, 0o600
_warned: set[str] = set()


class DiskCache:
    def __init__(self, folder: str, max_bytes: int) -> None:
        # A folder of its own, so that eviction can never touch a file of the user's.
        self.folder = os.path.join(
            os.path.abspath(os.path.expanduser(folder)), f"taskdata-v{FORMAT_VERSION}"
        )
        self.max_bytes = max_bytes
        self._usual_folder, self._has_folder = self.folder, False

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, (os.path.dirname(self.folder), self.max_bytes)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            if not self._has_folder:
                self._make_folder()
            path = self._path(key)
            with open(path, "rb", buffering=0) as file:
                data = _read_checked(file.fileno(), key, start, length)
                if data is not None:
                    with suppress(OSError):
                        os.utime(file.fileno())
                    return data
            self._warn("an entry is damaged")
            os.unlink(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self._warn(summarise(error))
        return None

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def put(self, key: str, data: bytes) -> None:
        seed, view = _seed(key, len(data)), memoryview(data)
        starts = range(0, len(data) + 1, _PAGE)
        sums = [zlib.crc32(view[start : start + _PAGE], seed + start // _PAGE) for start in starts]
        head = _LENGTH.pack(len(data)) + struct.pack(f"<{len(sums)}I", *sums)
        size, draft = len(head) + len(data), ""
        if _on_disk(size) > self.max_bytes:
            self._warn(f"max_size is too small for a piece of {size:,} bytes")
            return
        try:
            self._make_folder()  # Again, since it may have been deleted.
            path = self._path(key)
            draft = f"{path}.{uuid.uuid4().hex[:8]}"
            os.makedirs(os.path.dirname(path), _FOLDER_MODE, exist_ok=True)
            with ExitStack() as stack:
                with self._reserve(size):
                    file = stack.enter_context(open(draft, "wb", opener=_open_privately))
                    file.truncate(size)  # From here on, a count of the folder takes it in.
                file.write(head)
                file.write(data)
            os.replace(draft, path)
        except FileNotFoundError:
            pass  # Evicted while it was written.
        except OSError as error:
            self._warn(summarise(error))
            with suppress(OSError):
                os.unlink(draft)

    @contextmanager
    def locked(self, keys: Iterable[str]) -> Iterator[None]:
        """Others who lock one of these keys wait, so that a node fetches each block once."""
        with ExitStack() as stack:
            try:
                self._make_folder()
                os.makedirs(f"{self.folder}/locks", _FOLDER_MODE, exist_ok=True)
                for stripe in sorted({key[:2] for key in keys}):  # In one order: no deadlock.
                    path = f"{self.folder}/locks/{stripe}"
                    lock = stack.enter_context(open(path, "ab", opener=_open_privately))
                    while not _try_lock(lock.fileno()):
                        pause(_LOCK_POLL_SECONDS)
            except OSError as error:
                self._warn(summarise(error))
            yield

    def serves_all_ranks(self, rank: int, world_size: int) -> bool:
        """Whether every rank of a job has lately asked this here, as they do on one node.

        No launcher's variables could tell: ranks may have a folder each, and nodes may share one.
        """
        if world_size == 1:
            return True
        try:
            self._make_folder()
            os.makedirs(f"{self.folder}/ranks", _FOLDER_MODE, exist_ok=True)
            marks = f"{self.folder}/ranks/{world_size}-"
            with open(f"{marks}{rank}", "ab", opener=_open_privately) as own:
                os.utime(own.fileno())
            since = time.time() - _RANK_SECONDS
            return all(os.stat(f"{marks}{other}").st_mtime > since for other in range(world_size))
        except OSError:
            return False

    def _make_folder(self) -> None:
        """It holds copies of private data, and is believed. So each user has their own."""
        for folder in (self._usual_folder, f"{self._usual_folder}-{os.geteuid()}"):
            if not os.path.lexists(folder):
                os.makedirs(folder, _FOLDER_MODE, exist_ok=True)
            if os.lstat(folder).st_uid == os.geteuid():
                if os.stat(folder).st_mode & 0o077:
                    os.chmod(folder, _FOLDER_MODE)
                self.folder, self._has_folder = folder, True
                return
        raise PermissionError(errno.EACCES, "it belongs to another user")

    @contextmanager
    def _reserve(self, size: int) -> Iterator[None]:
        """The ledger is raised before a write, so a kill can only leave it too high."""
        ledger = _open_privately(f"{self.folder}/ledger", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            text = os.pread(ledger, 64, 0)
            number, _, checksum = text.partition(b" ")
            is_sound = number.isdigit() and checksum == b"%010d" % zlib.crc32(number)
            used = int(number) if is_sound else self.max_bytes
            if used + _on_disk(size) > self.max_bytes:
                used = self._evict(int(self.max_bytes * _KEPT_AFTER_EVICTION) - _on_disk(size))
            number = b"%020d" % (used + _on_disk(size))
            written = os.pwrite(ledger, b"%s %010d" % (number, zlib.crc32(number)), 0)
            if len(text) > written:
                os.ftruncate(ledger, written)
            yield
        finally:
            os.close(ledger)

    def _evict(self, target: int) -> int:
        """Removes the entries that were used longest ago. Returns the bytes left."""
        entries = {}
        for folder in os.scandir(self.folder):
            is_ours = len(folder.name) == 2 and folder.is_dir(follow_symlinks=False)
            for file in os.scandir(folder) if is_ours else ():
                # A draft may be renamed into place at any moment, and must count under either name.
                for path in dict.fromkeys([file.path, os.path.splitext(file.path)[0]]):
                    with suppress(FileNotFoundError):
                        status = os.stat(path)
                        entries[status.st_ino] = status.st_mtime_ns, _on_disk(status.st_size), path
        used = sum(size for _, size, _ in entries.values())
        for _, size, path in sorted(entries.values()):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
                used -= size
        return used

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key[2:]}"

    def _warn(self, cause: str) -> None:
        if self.folder not in _warned:
            _warned.add(self.folder)
            logger.warning("The disk cache %s: %s. This costs only speed", self.folder, cause)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, _FILE_MODE)


def _read_checked(file: int, key: str, start: int, length: int | None) -> bytes | None:
    head = os.pread(file, _LENGTH.size, 0)
    (size,) = _LENGTH.unpack(head.ljust(_LENGTH.size, b"\xff"))
    data_start = _LENGTH.size + 4 * (size // _PAGE + 1)
    if data_start + size != os.fstat(file).st_size:
        return None
    start, end = min(start, size), size if length is None else min(start + length, size)
    first, pages = start // _PAGE, max(end - 1, start) // _PAGE - start // _PAGE + 1
    sums = os.pread(file, 4 * pages, _LENGTH.size + 4 * first)
    data = memoryview(os.pread(file, pages * _PAGE, data_start + first * _PAGE))
    seed = _seed(key, size) + first
    found = (zlib.crc32(data[n * _PAGE : (n + 1) * _PAGE], seed + n) for n in range(pages))
    if sums != struct.pack(f"<{pages}I", *found):
        return None
    return bytes(data[start - first * _PAGE : end - first * _PAGE])


def _seed(key: str, size: int) -> int:
    return zlib.crc32(f"{key} {size}".encode()) >> 1


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
