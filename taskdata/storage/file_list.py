"""A corpus's files, as flat arrays: a Python list of paths would grow in every worker."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from taskdata.storage.base import Storage, child, is_absolute
from taskdata.storage.index_cache import Index


def pack_names(names: Iterable[str]) -> dict[str, np.ndarray]:
    """The arrays in which an index holds the names of a `FileList`."""
    encoded = [os.fsencode(name) for name in names]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    ends = np.cumsum(lengths)
    text = np.frombuffer(b"".join(encoded), np.uint8)
    return {"names": text, "name_starts": ends - lengths, "name_ends": ends}


class FileList:
    """Files below `root`, numbered as in the index, which has more columns about them."""

    def __init__(self, storage: Storage, root: str, index: Index) -> None:
        self.storage = storage
        self.root = root
        self.index = index

    def __len__(self) -> int:
        return len(self.index["name_ends"])

    def name(self, number: int) -> str:
        index = self.index
        start, end = index["name_starts"][number], index["name_ends"][number]
        return os.fsdecode(index["names"][start:end].tobytes())

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def address(self, number: int) -> str:
        return address_below(self.root, self.name(number))

    def source(self, number: int) -> str | BinaryIO:
        return source_at(self.storage, self.address(number))


def address_below(root: str, name: str) -> str:
    return name if is_absolute(name) else child(root, name)


def source_at(storage: Storage, address: str) -> str | BinaryIO:
    """What to hand to a decoder: a path where there is one, or else the bytes as a file."""
    return storage.local_path(address) or storage.open(address)
