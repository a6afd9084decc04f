"""Keeps secrets out of a backend's errors, and those of a manifest's rows out of its index."""

from __future__ import annotations

import os
import re
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from taskdata import keys
from taskdata.addresses import HIDDEN, public, public_name
from taskdata.errors import DataError, ReplacedError, TaskdataError, summarise
from taskdata.storage.retries import NO_SUCH_FILE
from taskdata.system.memory import SharedFile, shared_file


def scrubbed(error: Exception, address: str, secrets: Iterable[str]) -> Exception:
    """A backend's error, made anew: it, or the one that it came from, may quote its request."""
    spellings = {
        spelling
        for secret in secrets
        if len(secret) > 3
        for spelling in (secret, secret.strip() or secret, unquote(secret))
    }
    if not spellings:
        return error
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    cause = re.sub(longest_first, HIDDEN, summarise(error))
    if isinstance(error, TaskdataError):
        return type(error)(cause)
    if not isinstance(error, OSError):
        return DataError(f"{address}: {cause}")
    kinds = (*NO_SUCH_FILE, PermissionError, TimeoutError, ConnectionError, OSError)
    return next(kind for kind in kinds if isinstance(error, kind))(error.errno or 0, cause)


def redacted_row(row: str) -> str:
    """A row's path, as an index and all messages have it."""
    return public_name(row) if _has_secret(row) else row


def _has_secret(row: str) -> bool:
    return "://" in row and HIDDEN not in row and public(row) != row


def is_redacted(address: str) -> bool:
    return HIDDEN in address and "://" in address


class SignedRows:
    """The logins and queries of a manifest's rows.

    An index holds each row without them. They are read from the manifest again when a run first
    needs one, and then stay in the memory that a node's processes share.
    """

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
        first, last = table[0].searchsorted([wanted := _checksum(address), wanted + 1])
        for _, start, end in table[:, first:last].T.tolist():
            if redacted_row(row := os.fsdecode(bytes(data[start:end]))) == address:
                return row
        raise ReplacedError(
            f"{self._manifest} no longer lists {address}. Run again to index it anew."
        )

    def _write(self, file: BinaryIO) -> None:
        """The rows, a table of their checksums, starts and ends in order of the first, a count."""
        columns, place = array("q"), 0
        for row in filter(_has_secret, self._read()):
            columns.extend([_checksum(redacted_row(row)), place, place + len(os.fsencode(row))])
            place += file.write(os.fsencode(row))
        table = np.array(columns, "<i8").reshape(-1, 3)
        file.write(bytes(-place % 8))
        file.write(table[table[:, 0].argsort(kind="stable")].T.tobytes())
        file.write(len(table).to_bytes(8, "little"))


def _checksum(address: str) -> int:
    return zlib.crc32(os.fsencode(address))
