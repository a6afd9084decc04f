"""fairseq's binarised text: ids end to end in `.bin`, and the length of each line in `.idx`."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus.digests import Digests, digest_of
from taskdata.corpus.formats.token_headers import FAIRSEQ_HEADER, INDEX_MAGIC
from taskdata.corpus.index import Index, cached_index, stamp_of
from taskdata.errors import DataError, summarise
from taskdata.storage.retries import is_outage
from taskdata.storage.store import Store
from taskdata.system.git_lfs import MAX_POINTER_BYTES, refuse_pointer
from taskdata.system.memory import map_file
from taskdata.system.progress import progress_bar

_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHECKED_PIECES, _PIECE_LINES = 64, 16_384
_FINGERPRINT_PIECES, _PIECE_TOKENS = 64, 8192
_CHUNK_BYTES = 1 << 23
_LONGEST_LINE = (1 << 31) - 1
#: Reading this much takes a fraction of a second, once for each version of the files.
MAX_BYTES_DIGESTED = 1 << 28
_REDO = 'Binarise the text again with "taskdata prepare text", or point data at the raw text.'


class TokenFile:
    """A memory-mapped pair of `PREFIX.bin` and `PREFIX.idx`. Pickled as its path."""

    _advice = _REDO
    #: The bytes before the tokens.
    _start = 0
    #: `read` refuses an id from here on.
    id_count = 1 << 64
    #: The lengths that the `.idx` gives, which take no search.
    stored_lengths: np.ndarray
    #: Unchecked. Take their values from `read` or `rows`.
    tokens: np.ndarray
    dtype: np.dtype
    _table: np.ndarray
    _stamp: list[int]

    def __init__(
        self, prefix: str, index: Index | None = None, known_fingerprint: str = ""
    ) -> None:
        self._open(f"{prefix}.bin", index)
        self._known_fingerprint = known_fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_stamp": self._stamp, "_known_fingerprint": self._known_fingerprint}
        return type(self), self._arguments(), state

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def line_lengths(self) -> np.ndarray:
        return self.stored_lengths

    def as_stored(self, start: int, end: int) -> np.ndarray:
        """`read`, whether or not the ids are in a vocabulary."""
        if self.index:
            first, width = self._start, self.dtype.itemsize
            self.index.require_intact(self._bin, [(first + start * width, first + end * width)])
        return self.tokens[start:end]

    def read(self, start: int, end: int) -> np.ndarray:
        return self.as_stored(start, end)

    def rows(self, numbers: np.ndarray, length: int) -> np.ndarray:
        """Rows of the tokens, cut at every `length`. A short last one is an `IndexError`."""
        if (table := self._table).shape[1] != length:
            table = self._table = self.tokens[: len(self) // length * length].reshape(-1, length)
        if self.index:
            first, width = self._start, length * self.dtype.itemsize
            spans = ((first + row * width, first + (row + 1) * width) for row in numbers.tolist())
            self.index.require_intact(self._bin, spans)
        return table.take(numbers, 0)

    def identity(self) -> tuple[object, ...]:
        """Changes when the lines or their tokens do."""
        return self._identity

    def require_unchanged(self) -> None:
        """Call it before a batch: a map shows whatever has been written to its file since."""
        if self.index:
            self.index.require_unchanged()
        elif (now := _stamp(self._path)) != self._stamp and now:
            # A chmod moves only the last of the stamp, and must not end a job.
            is_written = now[:-1] != self._stamp[:-1]
            if is_written or type(self)(*self._arguments()).fingerprint() != self.fingerprint():
                raise DataError(
                    f"{self._path} has changed since the run began. Run again to read it as "
                    "it is now."
                )
            self._stamp = now

    def fingerprint(self) -> str:
        """Of evenly spaced pieces, so that it takes no longer for a large file."""
        if self._known_fingerprint:
            return self._known_fingerprint
        step = max(len(self) // _FINGERPRINT_PIECES, _PIECE_TOKENS)
        starts = range(0, len(self), step)
        pieces = (self.as_stored(start, start + _PIECE_TOKENS).astype("<i8") for start in starts)
        self._known_fingerprint = keys.digest(str(len(self)), *pieces)
        return self._known_fingerprint

    def _arguments(self) -> tuple[Any, ...]:
        return self.prefix, self.index

    def _open(self, path: str, index: Index | None) -> None:
        self.prefix = path.removesuffix(".bin")
        #: The index that has the files, if they are in the cache. It checks what is read.
        self.index = index
        self._path, self._bin, self._known_fingerprint = path, os.path.basename(path), ""
        # Taken first, so that a write during the mapping shows.
        self._stamp = _stamp(path)
        self._identity = os.path.realpath(self.prefix), self._stamp, _stamp(f"{self.prefix}.idx")
        self.tokens = self._map_tokens()
        self.dtype, self._table = self.tokens.dtype, self.tokens.reshape(-1, 1)

    def _map_tokens(self) -> np.ndarray:
        path = f"{self.prefix}.idx"
        idx, data = self._map(path), self._map(self._path)
        dtype, self.stored_lengths = _read_idx(path, len(idx), partial(self._bytes, path, idx))
        size = int(self.stored_lengths.sum(dtype=np.int64)) * dtype.itemsize
        return self._as_tokens(data, size, dtype, self._path)

    def _as_tokens(self, data: np.ndarray, size: int, dtype: np.dtype, name: str) -> np.ndarray:
        """The bytes of the `.bin`, of which its `.idx` describes `size`."""
        if len(data) != size or size % dtype.itemsize:
            refuse_pointer(data[:MAX_POINTER_BYTES].tobytes(), name)
            raise DataError(
                f"{name} has {len(data)} bytes, but its .idx describes {size}. {self._advice}"
            )
        return data.view(dtype)

    def _map(self, path: str) -> np.ndarray:
        if self.index:
            return self.index.file(os.path.basename(path))
        try:
            return map_file(path)
        except OSError as error:
            advice = "The file may be sound: run again." if is_outage(error) else self._advice
            raise DataError(f"{path}: {summarise(error)}. {advice}") from error

    def _bytes(self, path: str, data: np.ndarray, start: int, end: int) -> np.ndarray:
        """Some of `data`, which is the map of `path`."""
        if self.index:
            self.index.require_intact(os.path.basename(path), [(start, end)])
        return data[start:end]


def open_token_file(store: Store, stem: str) -> TokenFile:
    if path := store.local_path(stem):
        return TokenFile(path)
    index = fetched(store, stem, {suffix: stem + suffix for suffix in (".bin", ".idx")})
    return TokenFile(str(index.folder / "copy"), index)


def fetched(store: Store, name: str, addresses: Mapping[str, str]) -> Index:
    """Tokens have to be mapped, so remote ones go into the cache, each as `copySUFFIX`."""
    entries = {suffix: store.stat(address) for suffix, address in addresses.items()}

    def build(draft: Path) -> dict[str, Any]:
        for suffix, entry in entries.items():
            if entry is None:
                raise DataError(
                    f"{addresses[suffix]} does not exist. Put it beside the other files."
                )
            with (
                store.open_entry(entry._replace(name=addresses[suffix])) as source,
                open(draft / f"copy{suffix}", "wb") as file,
                progress_bar(f"fetching {suffix}", entry.size, "B") as bar,
            ):
                while chunk := source.read(_CHUNK_BYTES):
                    bar.update(file.write(chunk))
        return {}

    identity = [store.identity(name), *map(store.version, entries.values())]
    return cached_index("copy", identity, build)


def token_digests(files: Sequence[TokenFile]) -> Digests:
    """Of all line lengths, and of all tokens unless there are too many."""
    if not files:
        return {}
    is_small = sum(file.tokens.nbytes for file in files) <= MAX_BYTES_DIGESTED

    def build(draft: Path) -> dict[str, Any]:
        found = digest_of("lines", "", _checksums(file.stored_lengths for file in files))
        if is_small:
            types = " ".join(file.dtype.str for file in files)
            found |= digest_of(
                "tokens", types, _checksums(file.as_stored(0, len(file)) for file in files)
            )
        return found

    return cached_index("digests", [*(file.identity() for file in files), is_small], build).facts


def _checksums(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(values.data) for values in arrays], "<u4")


def _stamp(path: str) -> list[int]:
    try:
        return stamp_of(path)
    except OSError:
        return []  # A map outlives the name of its file, and mapping says why there is none.


def token_type(vocabulary_size: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary_size < 65_500 else "<u4")


def write_idx(path: Path, line_lengths: np.ndarray, dtype: np.dtype) -> None:
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    if line_lengths.max(initial=0) > _LONGEST_LINE:  # It is written as several.
        ends = np.cumsum(line_lengths, dtype=np.int64)
        cuts = [
            np.arange(ends[line] - line_lengths[line], ends[line], _LONGEST_LINE)[1:]
            for line in np.flatnonzero(line_lengths > _LONGEST_LINE)
        ]
        line_lengths = np.diff(np.sort(np.concatenate([ends, *cuts])), prepend=0)
    offsets = (np.cumsum(line_lengths, dtype=np.int64) - line_lengths) * dtype.itemsize
    with open(path, "wb") as file:
        file.write(FAIRSEQ_HEADER.pack(INDEX_MAGIC, 1, code, len(line_lengths)))
        file.write(line_lengths.astype("<i4").data)
        file.write(offsets.astype("<i8").data)


def _read_idx(
    path: str, size: int, read: Callable[[int, int], np.ndarray]
) -> tuple[np.dtype, np.ndarray]:
    refuse_pointer(read(0, MAX_POINTER_BYTES).tobytes(), path)
    header = read(0, FAIRSEQ_HEADER.size).tobytes()
    if header.startswith(b"TNTIDX"):
        raise DataError(f"{path} was written with --dataset-impl lazy or cached, not mmap. {_REDO}")
    if len(header) < FAIRSEQ_HEADER.size or not header.startswith(INDEX_MAGIC):
        raise DataError(f"{path} is not an index in fairseq's mmap format. {_REDO}")
    _, version, code, lines = FAIRSEQ_HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise DataError(f"{path} has version {version} and type code {code}, not known. {_REDO}")
    if size < FAIRSEQ_HEADER.size + 12 * lines:
        raise DataError(f"{path} is too short for the {lines} lines that it announces. {_REDO}")
    lengths = read(FAIRSEQ_HEADER.size, first := FAIRSEQ_HEADER.size + 4 * lines).view("<i4")
    if lines and lengths.min() < 0:
        raise DataError(f"{path} gives a line a negative length. {_REDO}")
    dtype = np.dtype(_TYPES[code])

    def offsets(start: int, end: int) -> np.ndarray:
        return read(first + 8 * start, first + 8 * min(end, lines)).view("<i8")

    if not lie_end_to_end(offsets, lengths, dtype.itemsize):
        raise DataError(f"{path} has offsets that disagree with its lengths. {_REDO}")
    return dtype, lengths


def lie_end_to_end(
    offsets: Callable[[int, int], np.ndarray], lengths: np.ndarray, token_bytes: int
) -> bool:
    """Only the lengths are used later, so in a large file spread pieces are enough to check."""
    step = max(len(lengths) // _CHECKED_PIECES, _PIECE_LINES)
    for start in range(0, len(lengths), step):
        gaps = np.diff(offsets(start, start + _PIECE_LINES + 1))
        if (gaps != lengths[start : start + len(gaps)].astype(np.int64) * token_bytes).any():
            return False
    return not offsets(0, 1).any()
