"""What an index says of a corpus's files, wherever they are stored."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from taskdata import keys
from taskdata.corpus.digests import digest_of
from taskdata.errors import ConfigError, OutageError, SampleError, TaskdataError, summarise
from taskdata.storage.addresses import extension_of
from taskdata.storage.retries import is_outage
from taskdata.system.git_lfs import MAX_POINTER_BYTES, PointerError, refuse_pointer

HEAD_BYTES = 16_384
_Item = TypeVar("_Item")


class FileKind(NamedTuple):
    """`probe` gives the numbers in a file's header that planning and loading need."""

    name: str
    extensions: Collection[str]
    probe: Callable[[str | BinaryIO], Sequence[int]]
    #: Whether `probe` refuses all other kinds of file, so that it can judge one with no extension.
    probe_tells_kind: bool = False

    def has_extension(self, name: str) -> bool:
        return extension_of(name) in self.extensions

    def identity(self) -> list[str]:
        return [self.probe.__module__, self.probe.__qualname__, *sorted(self.extensions)]


class Inspected(NamedTuple):
    size: int
    checksum: int
    #: None for a file that cannot be read.
    header: Sequence[int] | None


def head_checksum(data: bytes) -> int:
    return zlib.crc32(memoryview(data)[:HEAD_BYTES])


def inspect(
    kind: FileKind, address: str, size: int, opener: Callable[[], BinaryIO], path: str | None = None
) -> Inspected:
    """A broken file stays in the index, so that skipping it moves no other sample."""
    checksum = 0
    try:
        with opener() as file:
            checksum = head_checksum(head := file.read(HEAD_BYTES))
            refuse_pointer(head, address)
            file.seek(0)
            return Inspected(size, checksum, kind.probe(path or file))
    except PointerError:
        raise  # The rest of the clone is no better, so it is not one file to skip.
    except Exception as error:
        blamed = unreadable(address, error)
        if isinstance(blamed, SampleError):
            return Inspected(size, checksum, None)
        raise blamed from error


def unreadable(address: str, error: BaseException) -> TaskdataError:
    """The error to raise for one that came while a file was read."""
    if isinstance(error, (ConfigError, OutageError, SampleError)):
        return error
    cause = summarise(error).rstrip(".")
    if is_outage(error):
        return OutageError(f"{address}: {cause}. The file may be sound: run again.")
    try:  # Of the files that a fairseq manifest lists, few are inspected.
        if os.path.isfile(address):
            with open(address, "rb") as file:
                refuse_pointer(file.read(MAX_POINTER_BYTES), address)
    except PointerError as pointer:
        return pointer
    except OSError:
        pass
    return SampleError(f"{address}: {cause}. Mend the file or remove it.")


def inspection_columns(inspected: Iterable[Inspected]) -> dict[str, np.ndarray]:
    rows = list(inspected)
    width = next((len(row.header) for row in rows if row.header is not None), 0)
    headers = [(0,) * width if row.header is None else row.header for row in rows]
    return {
        "bytes": np.array([row.size for row in rows], np.int64),
        "checksums": np.array([row.checksum for row in rows], np.uint32),
        "headers": np.array(headers, np.int64).reshape(len(rows), width),
        "is_broken": np.array([row.header is None for row in rows], bool),
    }


def of_one_width(headers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Where no file could be read, nothing says how many numbers a header has."""
    width = max(own.shape[1] for own in headers)
    return [own if own.shape[1] else np.zeros((len(own), width), np.int64) for own in headers]


def described(
    names: Sequence[str], columns: dict[str, np.ndarray], labels: Sequence[str] = ()
) -> dict[str, Any]:
    """An index's contents."""
    return {
        **columns,
        **pack_names(names),
        **pack_labels(labels),
        # No names: the same files are the same data, in a folder or under an archive's keys.
        "fingerprint": keys.digest(columns["bytes"], columns["checksums"]),
        "digests": _whole_file_digests(columns),
    }


def _whole_file_digests(columns: dict[str, np.ndarray]) -> dict[str, str]:
    """A zip states each file's CRC-32, and reading Parquet gives it. A tar's are negative."""
    checksums = columns.get("crc", columns.get("content"))
    if checksums is None or not (is_known := checksums >= 0).any():
        return {}
    return digest_of("whole", is_known, checksums)


def pack_labels(labels: Iterable[str]) -> dict[str, Any]:
    codes: dict[str, int] = {}
    column = np.fromiter((codes.setdefault(text, len(codes)) for text in labels), np.int32)
    return {"label_texts": list(codes), "label_codes": column}


def pack_names(names: Iterable[str]) -> dict[str, np.ndarray]:
    encoded = [os.fsencode(name) for name in names]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    ends = np.cumsum(lengths)
    text = np.frombuffer(b"".join(encoded), np.uint8)
    return {"names": text, "name_starts": ends - lengths, "name_ends": ends}


def with_progress(items: Iterable[_Item], total: int, label: str, unit: str) -> Iterator[_Item]:
    """Shows a bar on a terminal, once the work has taken a while."""
    return iter(tqdm(items, label, total, unit=unit, delay=2, disable=None, leave=False))
