"""The backend for `lmdb://PACK/PATH`."""

from __future__ import annotations

import errno
import os
import stat

import taskdata
from taskdata_lmdb.layout import Record
from taskdata_lmdb.reading import Pack, open_pack


@taskdata.register_storage("lmdb")
class LmdbStorage(taskdata.Storage):
    """Reads a folder that `taskdata-lmdb` packed into one file."""

    is_remote = False

    def stat(self, address: str) -> taskdata.Entry | None:
        try:
            return _entry(*_find(address)[:2])
        except FileNotFoundError:
            return None

    def list(self, address: str) -> list[taskdata.Entry]:
        pack, record, inside = _find(address)
        if not record.is_folder:
            raise _os_error(errno.ENOTDIR, address)
        return [_entry(pack, found) for found in pack.list(inside)]

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        pack, record, _ = _find(address)
        if record.is_folder:
            raise _os_error(errno.EISDIR, address)
        end = record.size if length is None else min(start + length, record.size)
        return pack.read(record, start, end) if start < end else b""

    def identity(self, address: str) -> str:
        return f"lmdb://{os.path.realpath(_path_of(address))}"


def _path_of(address: str) -> str:
    return os.path.normpath(os.path.expanduser(address.partition("://")[2]))


def _find(address: str) -> tuple[Pack, Record, str]:
    """The pack is the part of the path that is a file, and the rest is a path inside it."""
    path = whole = _path_of(address)
    while True:
        try:
            status = os.stat(path)
            break
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            path = os.path.dirname(path)
    if not stat.S_ISREG(status.st_mode):
        raise taskdata.DataError(
            f'{path} is not a pack. Make one of a folder with "taskdata-lmdb FOLDER PACK".'
        )
    pack, inside = open_pack(path, status), whole[len(path) + 1 :]
    if (record := pack.find(inside)) is None:
        raise _os_error(errno.ENOENT, address)
    return pack, record, inside


def _entry(pack: Pack, record: Record) -> taskdata.Entry:
    version = pack.digest if record.is_folder else record.digest.hex()
    return taskdata.Entry(record.name, record.is_folder, record.size, version)


def _os_error(number: int, address: str) -> OSError:
    return OSError(number, os.strerror(number), address)
