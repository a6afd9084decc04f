"""The keys and values of a pack.

A path may be longer than LMDB's 511 bytes for a key, so keys hold hashes of paths. A folder's
entries share the first hash, which makes a listing one run of keys.
"""

from __future__ import annotations

import hashlib
import os
import struct
from typing import NamedTuple

VERSION = 1
#: Files are stored in pieces, so that packing never holds a large one in memory.
CHUNK_BYTES = 1 << 20
#: Holds JSON: the `version`, and a `digest` of all paths and contents. It sorts after other keys.
ABOUT_KEY = b"taskdata-lmdb"

_RECORD = struct.Struct(">?QQ16s")


class Record(NamedTuple):
    """A file or folder. `number` finds a file's chunks, and `digest` is of its content."""

    name: str
    is_folder: bool
    size: int = 0
    number: int = 0
    digest: bytes = b""

    def encode(self) -> bytes:
        return _RECORD.pack(*self[1:]) + os.fsencode(self.name)

    @classmethod
    def decode(cls, value: bytes) -> Record:
        return cls(os.fsdecode(value[_RECORD.size :]), *_RECORD.unpack_from(value))


def chunk_key(number: int, chunk: int) -> bytes:
    return struct.pack(">cQI", b"c", number, chunk)


def listing_prefix(folder: str) -> bytes:
    return b"r" + _hash(folder)


def record_key(path: str) -> bytes:
    folder, _, name = path.rpartition("/")
    return listing_prefix(folder) + _hash(name)


def _hash(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:16]
