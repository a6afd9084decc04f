"""The logins and queries of a manifest's rows.

An index holds each row without them. They are read from the manifest again when a run first needs
one, and then stay in the memory that a node's processes share.
"""

from __future__ import annotations

import os
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from taskdata import keys
from taskdata.errors import ReplacedError
from taskdata.system.shared_memory import SharedFile, shared_file
from taskdata.urls import HIDDEN, public, public_name


def parted(row: str) -> str:
    """A row's path, as an index and all messages have it."""
    return public_name(row) if has_secret(row) else row


def has_secret(row: str) -> bool:
    return "://" in row and HIDDEN not in row and public(row) != row


def is_parted(address: str) -> bool:
    return HIDDEN in address and "://" in address


class SignedRows:
    def __init__(
        self, manifest: str, identity: Sequence[object], read: Callable[[], Iterable[str]]
    ) -> None:
        """`read` gives the rows' paths as they are written. It must be picklable."""
        self._manifest, self._read = manifest, read
        self._key = keys.digest("signed rows", *map(str, identity), letters=32)
        self._file: SharedFile | None = None
        self._reading = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _reading=threading.Lock())

    def restored(self, address: str) -> str:
        with self._reading:
            self._file = self._file or shared_file(self._key, self._write)
        data = self._file.data
        count = int.from_bytes(data[-8:], "little")
        table = np.frombuffer(data[-8 - 24 * count : -8], "<i8").reshape(3, count)
        first, last = table[0].searchsorted([own := _checksum(address), own + 1])
        for _, start, end in table[:, first:last].T.tolist():
            if parted(row := os.fsdecode(bytes(data[start:end]))) == address:
                return row
        raise ReplacedError(
            f"{self._manifest} no longer lists {address}. Run again to index it anew."
        )

    def _write(self, file: BinaryIO) -> None:
        """The rows, a table of their checksums, starts and ends in order of the first, a count."""
        columns, place = array("q"), 0
        for row in filter(has_secret, self._read()):
            columns.extend([_checksum(parted(row)), place, place + len(os.fsencode(row))])
            place += file.write(os.fsencode(row))
        table = np.array(columns, "<i8").reshape(-1, 3)
        file.write(bytes(-place % 8))
        file.write(table[table[:, 0].argsort(kind="stable")].T.tobytes())
        file.write(len(table).to_bytes(8, "little"))


def _checksum(address: str) -> int:
    return zlib.crc32(os.fsencode(address))
