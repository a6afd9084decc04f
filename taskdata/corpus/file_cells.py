"""Cells that refer to files, and the arrays that a column of them is packed into."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from taskdata import keys
from taskdata.addresses import public
from taskdata.corpus.arrays import NumbersWriter, by_pieces, concatenated
from taskdata.corpus.columns import Contents, Strings, StringsWriter, prefixed
from taskdata.corpus.digests import digest_of
from taskdata.corpus.index import ReadByRow
from taskdata.corpus.probing import Probe
from taskdata.errors import DataError
from taskdata.storage.base import Entry, Pin
from taskdata.storage.local import times_of
from taskdata.storage.store import Store
from taskdata.system.memory import in_pieces, let_go, pieces

_READ_AT_START = ("headers", "is_broken", "container", "probed_rows", "seconds")
#: A row's channels are the bits of one signed number.
MAX_CHANNELS = 63
_WRITTEN_AT_ONCE = 128
_flat = itertools.chain.from_iterable


class Reference(NamedTuple):
    """A cell from `Format.rows` that stands for a part of a file.

    Example:
        >>> packed = taskdata.Reference("clips.bin", start=4096, length=32044)
        >>> segment = taskdata.Reference("talk.flac", start_time=3.5, duration=2.0, channels=(1,))
    """

    #: The file's address, or its path from the folder of the file that lists it.
    path: str
    #: The offset of the sample's first byte in that file.
    start: int = 0
    #: How many bytes the sample has. None takes the rest of the file.
    length: int | None = None
    #: Where the segment starts in the recording that those bytes hold, in seconds.
    start_time: float = 0.0
    #: How long the segment lasts, in seconds. None takes the rest of the recording.
    duration: float | None = None
    #: The channels to mix, counted from 0. None takes them all.
    channels: tuple[int, ...] | None = None


class Stamp(NamedTuple):
    """What a store says of a file. The first two are its `Pin`, and the times are a local one's."""

    size: int = 0
    version: int = 0
    modified: int = 0
    changed: int = 0

    @staticmethod
    def of(store: Store, entry: Entry | None) -> Stamp:
        return Stamp._make(Pin.of(entry) + times_of(store, entry)) if entry else Stamp()


class FilesWriter:
    """Of whole files and ranges of bytes. `FilePlaces.with_times` makes segments of them."""

    def __init__(self) -> None:
        self._paths, self._headers = StringsWriter(), NumbersWriter("q")
        self._numbers: dict[str, NumbersWriter] = defaultdict(partial(NumbersWriter, "q"))
        self._common, self._stamps = NumbersWriter("q", 5), NumbersWriter("Q", len(Stamp._fields))
        self._waiting: list[tuple[Reference, Probe, Sequence[int]]] = []

    def append(self, cell: Reference, probe: Probe, stamp: Sequence[int] = (), **more: int) -> None:
        """A file in a container has no `stamp`, but may need `more` numbers to be found there."""
        self._waiting.append((cell, probe, stamp))
        for name, number in more.items():
            self._numbers[name].append(number)
        if len(self._waiting) == _WRITTEN_AT_ONCE:
            self._write()

    def _write(self) -> None:
        cells, probes, stamps = zip(*self._waiting, strict=True)
        self._waiting.clear()
        paths, starts, lengths, *_ = zip(*cells, strict=True)
        sizes, checksums, headers = zip(*probes, strict=True)
        spans = zip(sizes, starts, lengths, strict=True)
        stored = [(size if start else -1) if n is None else n for size, start, n in spans]
        is_broken = [header is None for header in headers]
        self._paths.extend(Strings.of(paths))
        self._common.extend(_flat(zip(sizes, checksums, is_broken, starts, stored, strict=True)))
        self._headers.extend(map(int, _flat(own for own in headers if own is not None)))
        self._stamps.extend(_flat(stamps))

    def pack(self) -> Contents:
        if self._waiting:
            self._write()
        sizes, checksums, broken, starts, lengths = self._common.pack().T
        is_broken = by_pieces(lambda piece: piece.astype(bool), broken)
        contents = {
            **self._paths.pack(),
            **{name: numbers.pack() for name, numbers in self._numbers.items()},
            "bytes": sizes,
            "checksums": by_pieces(lambda piece: piece.astype(np.uint32), checksums),
            "headers": concatenated(_with_zeros_if_broken(self._headers.pack(), is_broken)),
            "is_broken": is_broken,
        }
        if any((piece >= 0).any() for piece in pieces(lengths)):
            contents.update(start=starts, length=lengths)
        if len(stamps := self._stamps.pack()):
            contents.update(stamps=stamps, has_versions=all(map(np.all, pieces(stamps[:, 1]))))
        return contents


def channel_mask(cell: Reference) -> int:
    channels = set(cell.channels or ())
    if not all(0 <= channel < MAX_CHANNELS for channel in channels):
        raise DataError(
            f"{public(cell.path)}: a row asks for the channels {sorted(channels)}. "
            f"Count them from 0 to {MAX_CHANNELS - 1}."
        )
    return sum(1 << int(channel) for channel in channels)


def _with_zeros_if_broken(numbers: np.ndarray, is_broken: np.ndarray) -> Iterator[np.ndarray]:
    """Each file's header, in pieces, from the numbers of those that could be read."""
    readable = len(is_broken) - sum(map(np.count_nonzero, pieces(is_broken)))
    waiting = numbers.reshape(readable, len(numbers) // max(readable, 1))
    for piece in pieces(is_broken):
        headers = np.zeros((len(piece), waiting.shape[1]), np.int64)
        used, waiting = np.split(waiting, [np.count_nonzero(~piece)])
        headers[~piece] = used
        let_go(used)
        yield headers


def pack_files(column: str, contents: Contents) -> Contents:
    """A file column's part of an index, with what a resume compares of it."""
    if "probed_rows" not in contents:
        # No names: the same files are the same data, in a folder or under an archive's keys.
        names = ("bytes", "checksums", "seconds", "channels")
        parts = (contents[name] for name in names if name in contents)
        # A zip states each file's CRC-32, and reading Parquet gives it. A tar's are negative.
        is_known = by_pieces(lambda crc: crc >= 0, whole := contents.get("crc", np.empty(0)))
        digests = digest_of("whole", is_known, whole) if any(map(np.any, pieces(is_known))) else {}
        fingerprint = keys.digest(*map(in_pieces, parts))
        contents = {**contents, "fingerprint": fingerprint, "digests": digests}
    by_row = {
        name: ReadByRow(value)
        for name, value in contents.items()
        if isinstance(value, np.ndarray) and name not in _READ_AT_START
    }
    return prefixed(column, contents | by_row)


def widened(headers: np.ndarray, width: int) -> Iterable[np.ndarray]:
    """In pieces. Where no file could be read, nothing says how many numbers a header has."""
    if not (lacking := width - headers.shape[1]):
        return pieces(headers)
    return (np.pad(piece, [(0, 0), (0, lacking)]) for piece in pieces(headers))
