"""Reads a pack. LMDB lets a process open a file only once, so all readers share that opening."""

from __future__ import annotations

import json
import os
import threading

import lmdb

import taskdata
from taskdata_lmdb import layout
from taskdata_lmdb.layout import CHUNK_BYTES, Record

_ADVICE = 'Pack the folder anew with "taskdata-lmdb FOLDER PACK".'

# By device and inode, as LMDB tells files apart. Nothing writes to a pack, so it takes no locks,
# and a forked child can go on using what its parent opened.
_opened: dict[tuple[int, int], Pack] = {}
_opening = threading.Lock()
os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
)


class Pack:
    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path = path
        self.stamp = status.st_size, status.st_mtime_ns
        try:
            self._env = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            if not os.access(path, os.R_OK):
                raise taskdata.DataError(f"{path} is not readable. Check its mode.") from error
            raise taskdata.DataError(f"{path} cannot be opened ({error}). {_ADVICE}") from error
        try:
            self.digest = self._check(status.st_size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._env.close()

    def find(self, path: str) -> Record | None:
        if not path:
            return Record(os.path.basename(self.path), is_folder=True)
        with self._env.begin() as txn:
            value = txn.get(layout.record_key(path))
        return None if value is None else Record.decode(value)

    def list(self, folder: str) -> list[Record]:
        prefix, records = layout.listing_prefix(folder), []
        with self._env.begin() as txn, txn.cursor() as cursor:
            for key, value in cursor if cursor.set_range(prefix) else ():
                if not key.startswith(prefix):
                    break
                records.append(Record.decode(value))
        return records

    def read(self, file: Record, start: int, end: int) -> bytes:
        with self._env.begin(buffers=True) as txn:
            pieces = []
            for chunk in range(start // CHUNK_BYTES, -(-end // CHUNK_BYTES)):
                if (piece := txn.get(layout.chunk_key(file.number, chunk))) is None:
                    raise taskdata.DataError(f"{self.path} lacks part of {file.name}. {_ADVICE}")
                offset = chunk * CHUNK_BYTES
                pieces.append(piece[max(start - offset, 0) : end - offset])
            return b"".join(pieces)

    def _check(self, size: int) -> str:
        # First, since touching a mapped page past the end of the file would kill the process.
        if size < (whole := size_in_use(self._env)):
            raise taskdata.DataError(
                f"{self.path} is truncated: it has {size:,} of {whole:,} bytes. Copy it again."
            )
        try:
            with self._env.begin() as txn:
                about = json.loads(txn.get(layout.ABOUT_KEY) or b"")
            version = about["version"]
        except (lmdb.Error, ValueError, LookupError, TypeError):
            raise taskdata.DataError(
                f"{self.path} is an LMDB file, but not a whole pack. {_ADVICE}"
            ) from None
        if version != layout.VERSION:
            raise taskdata.DataError(
                f"{self.path} is a pack of version {version}, and this taskdata-lmdb reads "
                f"version {layout.VERSION}. Upgrade taskdata-lmdb."
            )
        return str(about["digest"])


def open_pack(path: str, status: os.stat_result) -> Pack:
    file = status.st_dev, status.st_ino
    with _opening:
        if file in _opened and _opened[file].stamp != (status.st_size, status.st_mtime_ns):
            _opened.pop(file).close()  # Something was copied over it.
        if file not in _opened:
            _opened[file] = Pack(path, status)
        return _opened[file]


def size_in_use(env: lmdb.Environment) -> int:
    return (env.info()["last_pgno"] + 1) * env.stat()["psize"]
