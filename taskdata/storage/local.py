"""Files on this machine."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from taskdata.registry import register_storage
from taskdata.storage.base import Entry, Storage
from taskdata.storage.retries import is_outage
from taskdata.storage.store import Store


@register_storage("file")
class LocalStorage(Storage):
    is_remote = False

    def stat(self, address: str) -> Entry | None:
        path = self.local_path(address)
        try:
            return _entry(os.path.basename(path), os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list(self, address: str) -> Iterator[Entry]:
        with os.scandir(self.local_path(address)) as found:
            for item in found:
                try:
                    entry = _entry(item.name, item.stat())
                except OSError as error:
                    if is_outage(error):
                        raise
                    # It is listed, so that it is reported if it names a sample or may hold some.
                    is_dead = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
                    is_bare_link = item.is_symlink() and "." not in item.name
                    is_folder = is_bare_link or item.is_dir(follow_symlinks=False)
                    entry = Entry(item.name, is_folder and not is_dead)
                yield entry

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        with self.open(address) as file:
            if start:
                file.seek(start)
            return file.read(-1 if length is None else length)

    def open(self, address: str) -> BinaryIO:
        return open(self.local_path(address), "rb")

    def local_path(self, address: str) -> str:
        return address.removeprefix("file://")

    def identity(self, address: str) -> str:
        return os.path.realpath(self.local_path(address))


def times_of(store: Store, entry: Entry) -> tuple[int, int]:
    """When a file was last written, and when it or its attributes changed. Zeros if not known."""
    if type(store.backend) is not LocalStorage or not entry.version:
        return 0, 0
    modified, _, changed = entry.version.rpartition("-")
    return int(modified.rstrip("-")) % 2**64, int(changed) % 2**64


def _entry(name: str, status: os.stat_result) -> Entry:
    # The change time catches a file replaced by a copy that kept its modification time.
    version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
    return Entry(name, stat.S_ISDIR(status.st_mode), status.st_size, version)
