"""fairseq's binarised text: ids end to end in `.bin`, and the length of each line in `.idx`."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.errors import DataError, summarise
from taskdata.git_lfs import refuse_pointer_file

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQ")  # Magic, version, type code, number of lines.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHECKED_PIECES, _PIECE_LINES = 64, 16_384
_FINGERPRINT_PIECES, _PIECE_TOKENS = 64, 8192
_REDO = 'Binarise the text again with "taskdata prepare text", or point data at the raw text.'


class TokenFile:
    """A memory-mapped pair of `PREFIX.bin` and `PREFIX.idx`. Pickled as its path."""

    def __init__(self, prefix: str, known_fingerprint: str = "") -> None:
        self.prefix = prefix
        self._known_fingerprint = known_fingerprint
        try:
            dtype, self.line_lengths = _read_idx(f"{prefix}.idx")
            count = int(self.line_lengths.sum(dtype=np.int64))
            if (size := os.path.getsize(f"{prefix}.bin")) != count * dtype.itemsize:
                with open(f"{prefix}.bin", "rb") as file:
                    refuse_pointer_file(file, size, file.name)
                raise DataError(
                    f"{prefix}.bin has {size} bytes, but its .idx describes "
                    f"{count * dtype.itemsize}. {_REDO}"
                )
            self.tokens = _map(f"{prefix}.bin", dtype, 0, count)
        except OSError as error:
            raise DataError(f"{error.filename}: {summarise(error)}. {_REDO}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFile, (self.prefix, self._known_fingerprint)

    def identity(self) -> tuple[object, ...]:
        """Changes when the lines do."""
        status = os.stat(f"{self.prefix}.idx")
        return os.path.realpath(self.prefix), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def fingerprint(self) -> str:
        """Of evenly spaced pieces, so that it takes no longer for a large file."""
        if self._known_fingerprint:
            return self._known_fingerprint
        step = max(len(self.tokens) // _FINGERPRINT_PIECES, _PIECE_TOKENS)
        starts = range(0, len(self.tokens), step)
        pieces = (self.tokens[start : start + _PIECE_TOKENS].astype("<i8") for start in starts)
        return keys.digest(str(len(self.tokens)), *pieces)


def token_type(vocabulary_size: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary_size < 65_500 else "<u4")


def write_idx(path: Path, line_lengths: np.ndarray, dtype: np.dtype) -> None:
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    offsets = (np.cumsum(line_lengths, dtype=np.int64) - line_lengths) * dtype.itemsize
    with open(path, "wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(line_lengths)))
        file.write(line_lengths.astype("<i4").data)
        file.write(offsets.astype("<i8").data)


def _read_idx(path: str) -> tuple[np.dtype, np.ndarray]:
    with open(path, "rb") as file:
        refuse_pointer_file(file, os.path.getsize(path), path)
        header = file.read(_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise DataError(f"{path} was written with --dataset-impl lazy or cached, not mmap. {_REDO}")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise DataError(f"{path} is not an index in fairseq's mmap format. {_REDO}")
    _, version, code, lines = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise DataError(f"{path} has version {version} and type code {code}, not known. {_REDO}")
    if os.path.getsize(path) < _HEADER.size + 12 * lines:
        raise DataError(f"{path} is too short for the {lines} lines that it announces. {_REDO}")
    lengths = _map(path, np.dtype("<i4"), _HEADER.size, lines)
    if lines and lengths.min() < 0:
        raise DataError(f"{path} gives a line a negative length. {_REDO}")
    dtype = np.dtype(_TYPES[code])
    offsets = _map(path, np.dtype("<i8"), _HEADER.size + 4 * lines, lines)
    if not _lie_end_to_end(offsets, lengths, dtype.itemsize):
        raise DataError(
            f"{path} has offsets that disagree with its lengths: it is damaged, or is not "
            f"fairseq's (Megatron's starts the same). {_REDO}"
        )
    return dtype, lengths


def _lie_end_to_end(offsets: np.ndarray, lengths: np.ndarray, token_bytes: int) -> bool:
    """Only the lengths are used later, so in a large file spread pieces are enough to check."""
    step = max(len(offsets) // _CHECKED_PIECES, _PIECE_LINES)
    for start in range(0, len(offsets), step):
        gaps = np.diff(offsets[start : start + _PIECE_LINES + 1])
        if (gaps != lengths[start : start + len(gaps)].astype(np.int64) * token_bytes).any():
            return False
    return not offsets[:1].any()


def _map(path: str, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, count)) if count else np.empty(0, dtype)
