"""A checksum for each page of a file, so that checking a part costs only that part."""

from __future__ import annotations

import array
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

PAGE_BYTES = 1 << 14
_PAGES_AT_ONCE = 16


def page_sums(path: Path) -> np.ndarray:
    """Read and not mapped, so that none of the file stays in this process's memory."""
    sums, buffer = array.array("Q"), memoryview(bytearray(_PAGES_AT_ONCE * PAGE_BYTES))
    with open(path, "rb") as file:
        while size := file.readinto(buffer):
            starts = range(0, size, PAGE_BYTES)
            sums.extend(checksum(buffer[at : min(at + PAGE_BYTES, size)]) for at in starts)
    return np.array(sums, "<u8")


def stamp_of(path: str | Path) -> list[int]:
    """Any write changes this, even one that puts the modification time back."""
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Pages:
    """Checks each page of `data` the first time that it is asked about."""

    def __init__(self, data: np.ndarray, sums: np.ndarray) -> None:
        self._data, self._sums = data.data, sums
        self._is_checked = bytearray(len(sums))

    def are_intact(self, spans: Iterable[tuple[int, int]]) -> bool:
        """Each span is a start and an end, in bytes."""
        is_checked = self._is_checked
        for start, end in spans:
            page, last = start // PAGE_BYTES, -(-end // PAGE_BYTES)
            while (page := is_checked.find(0, page, last)) >= 0:
                data = self._data[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
                if checksum(data) != self._sums.item(page):
                    return False
                is_checked[page] = 1
        return True
