"""Megatron's `.bin` and `.idx`, and flat files of ids. A line of either is a document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata.corpus.formats.token_headers import (
    MEGATRON_HEADER,
    OPENING_BYTES,
    bare_type,
    flat_header,
    is_megatrons,
)
from taskdata.corpus.index import Index, cached_index
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.modalities.text.binarised import TokenFile, lie_end_to_end
from taskdata.system.memory import let_go
from taskdata.system.progress import progress_bar

# Its 6 and 7 are floats, and it has neither of fairseq's 9 and 10.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_VALUES_AT_ONCE = 1 << 22
_SAMPLED_PIECES, _PIECE_BYTES = 16, 1 << 12
_LENGTHS = "lengths"


class Reading(NamedTuple):
    """What the config and the dictionary say of a file."""

    #: As errors name it.
    address: str
    dtype: str | None = None
    #: None while that is being found.
    vocabulary_size: int | None = None
    #: The first of these that a flat file has ends its documents.
    end_ids: tuple[int, ...] = ()


class ForeignFile(TokenFile):
    """The dictionary's special tokens follow its ids, so it refuses any that would pass for one."""

    _advice = "Copy it again, or tokenize the text again."

    def __init__(self, path: str, index: Index | None, reading: Reading) -> None:
        self._reading = reading
        self._open(path, index)
        if reading.dtype and np.dtype(reading.dtype).itemsize != self.dtype.itemsize:
            raise ConfigError(
                f"token_dtype is {reading.dtype}, but {reading.address} says that it holds "
                f"{self.dtype.name}. Remove token_dtype."
            )
        # Seen without its sign, a negative id is too high as well.
        self._unsigned = np.dtype(f"<u{self.dtype.itemsize}")
        self._highest_allowed = min(
            (reading.vocabulary_size or 1 << 64) - 1, np.iinfo(self.dtype).max
        )
        self.id_count = self._highest_allowed + 1

    def read(self, start: int, end: int) -> np.ndarray:
        return self._within_vocabulary(self.as_stored(start, end))

    def rows(self, numbers: np.ndarray, length: int) -> np.ndarray:
        return self._within_vocabulary(super().rows(numbers, length))

    def highest_id(self) -> int:
        def build(draft: Path) -> dict[str, Any]:
            highest = (int(piece.max()) for _, piece in self._scan("finding the highest id"))
            return {"id": max(highest, default=0)}

        return cached_index("highest", [*self._identity, self.dtype], build).facts["id"]

    def _arguments(self) -> tuple[Any, ...]:
        return self._path, self.index, self._reading

    def _within_vocabulary(self, ids: np.ndarray) -> np.ndarray:
        unsigned = ids.view(self._unsigned)
        if ids.size and unsigned.item(place := unsigned.argmax()) > self._highest_allowed:
            raise SampleError(
                f"{self._reading.address} has the id {ids.item(place)}, but the vocabulary's are "
                f"0 to {self._highest_allowed}. Set tokenizer to the one that it was made with, "
                "or else vocab_size."
            )
        return ids

    def _scan(self, label: str) -> Iterator[tuple[int, np.ndarray]]:
        """All tokens in pieces, each with its start. Only one is in memory."""
        starts = range(0, len(self), _VALUES_AT_ONCE)
        for start in progress_bar(label, len(starts), "piece", starts):
            yield start, (piece := self.as_stored(start, start + _VALUES_AT_ONCE))
            let_go(piece)

    def _cached_lengths(self, find_ends: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
        """As 64 bits: a document may be all of a file. One with no tokens is no line."""

        def build(draft: Path) -> dict[str, Any]:
            last = 0
            with open(draft / _LENGTHS, "wb") as file:
                for ends in filter(len, find_ends()):
                    lengths, last = np.diff(ends, prepend=last), int(ends[-1])
                    file.write(lengths[lengths > 0].astype("<i8").data)
            return {}

        return cached_index("documents", self.identity(), build).file(_LENGTHS).view("<i8")


class FlatFile(ForeignFile):
    """Ids end to end, after NumPy's header, llm.c's or none."""

    def identity(self) -> tuple[object, ...]:
        return *self._identity, self.dtype.str, self._reading.end_ids

    @cached_property
    def line_lengths(self) -> np.ndarray:
        if not self._reading.end_ids:
            raise ConfigError(
                f"{self._reading.address} does not say where its documents end, and they are "
                "needed. Set eos_id to the id that parts them, or set tokenizer."
            )
        return self._cached_lengths(self._document_ends)

    def _map_tokens(self) -> np.ndarray:
        name, data = self._reading.address, self._map(self._path)
        header = flat_header(self._bytes(self._path, data, 0, OPENING_BYTES).tobytes(), name)
        if header:
            self._start, dtype = header.size, header.dtype
            if len(data) != (size := header.size + header.tokens * dtype.itemsize):
                raise DataError(
                    f"{name} has {len(data)} bytes, but its header describes {size}. {self._advice}"
                )
        else:
            dtype = self._bare_type(data)
            if len(data) % dtype.itemsize:
                raise DataError(
                    f"{name} has {len(data)} bytes, which are no whole number of {dtype.name} ids. "
                    "Copy it again, or set token_dtype."
                )
        self.stored_lengths = np.empty(0, "<i4")
        return data[self._start :].view(dtype)

    def _bare_type(self, data: np.ndarray) -> np.dtype:
        name, given, vocabulary_size, _ = self._reading
        if given:
            return np.dtype(given).newbyteorder("<")
        starts = range(0, len(data) or 1, max(len(data) // _SAMPLED_PIECES // 8 * 8, _PIECE_BYTES))
        sample = [self._bytes(self._path, data, start, start + _PIECE_BYTES) for start in starts]
        return bare_type(np.concatenate(sample), len(data), vocabulary_size, name)

    def _document_ends(self) -> Iterator[np.ndarray]:
        for end_id in self._reading.end_ids:
            is_found = False
            for start, piece in self._scan("finding documents"):
                ends = start + 1 + np.flatnonzero(piece == end_id)
                is_found |= bool(len(ends))
                yield ends[ends > 1]  # llm.c begins with the id, which ends nothing there.
            if is_found:
                break
        yield np.array([len(self)])


class MegatronFile(ForeignFile):
    """The `.idx` has a header, each sequence's length and offset, and the documents' bounds.

    A sequence is a document, or a sentence of one. A multimodal index ends with each one's mode.
    """

    @cached_property
    def line_lengths(self) -> np.ndarray:
        def build(draft: Path) -> dict[str, Any]:
            return {"are_documents": self._sequences_are_documents()}

        if cached_index("sequences", self.identity(), build).facts["are_documents"]:
            return self.stored_lengths
        return self._cached_lengths(self._document_ends)

    def end_id(self) -> int | None:
        """That of `--append-eod`: it ends each of the first documents, and is rare inside them."""
        ends = next(self._document_ends(), np.empty(0, np.int64))
        ends = np.unique(ends[(ends > 0) & (ends <= _VALUES_AT_ONCE)])
        if len(ends) < 2:
            return None
        tokens = self.as_stored(0, int(ends[-1]))
        is_last = tokens == tokens[-1]
        is_marker = is_last[ends - 1].all() and is_last.sum() < 1.1 * len(ends)
        return int(tokens[-1]) if is_marker else None

    def _map_tokens(self) -> np.ndarray:
        self._idx, data = self._map(f"{self.prefix}.idx"), self._map(self._path)
        header = self._values(0, "u1", 0, MEGATRON_HEADER.size).tobytes()
        if not is_megatrons(header, len(self._idx)):
            raise self._refusal("is not Megatron's, as the indexes beside it are")
        _, version, code, count, self._bounds = MEGATRON_HEADER.unpack(header)
        if version != 1 or code not in _MEGATRON_TYPES:
            raise self._refusal(f"has version {version} and type code {code}, which are no ids")
        dtype = np.dtype(_MEGATRON_TYPES[code])
        self._offsets_at = MEGATRON_HEADER.size + 4 * count
        self._bounds_at = self._offsets_at + 8 * count
        modes_at = self._bounds_at + 8 * self._bounds
        if len(self._idx) not in (modes_at, modes_at + count):
            raise self._refusal(f"has {len(self._idx)} bytes, but its header describes {modes_at}")
        if self._values(modes_at, "u1", 0, count).any():
            raise DataError(
                f"{self._idx_name} is multimodal: some of its sequences are not text. Give one "
                "that holds text alone."
            )
        lengths = self.stored_lengths = self._values(MEGATRON_HEADER.size, "<i4", 0, count)
        if not lie_end_to_end(self._offsets, lengths, dtype.itemsize):
            raise self._refusal("has offsets that disagree with its lengths")
        size = (
            int(self._offsets(count - 1, count)[0]) + int(lengths[-1]) * dtype.itemsize
            if count
            else 0
        )
        return self._as_tokens(data, size, dtype, self._reading.address)

    def _sequences_are_documents(self) -> bool:
        """Then their lengths serve as they are mapped."""
        start, lengths = 0, self.stored_lengths
        for ends in self._document_ends():
            own = np.diff(ends, prepend=self._offsets(start, start + 1) // self.dtype.itemsize)
            if not own.all() or not np.array_equal(
                own, lengths[start : (start := start + len(own))]
            ):
                return False
        return start == len(lengths)

    def _document_ends(self) -> Iterator[np.ndarray]:
        count, last_end = len(self.stored_lengths), 0
        for after in self._sequences_after_documents():
            ends = np.full(len(after), len(self))
            if len(inner := after[after < count]):
                offsets = self._offsets(first := int(inner[0]), int(inner[-1]) + 1)
                ends[: len(inner)] = offsets[inner - first] // self.dtype.itemsize
            if (np.diff(ends, prepend=last_end, append=len(self)) < 0).any():
                raise self._refusal("has offsets that are out of order")
            last_end = int(ends[-1])
            yield ends
            let_go(self._idx)

    def _sequences_after_documents(self) -> Iterator[np.ndarray]:
        count, last = len(self.stored_lengths), 0
        for start in range(1, self._bounds, _VALUES_AT_ONCE):
            end = min(start + _VALUES_AT_ONCE, self._bounds)
            after = self._values(self._bounds_at, "<i8", start, end)
            if after.min() < last or after.max() > count or (np.diff(after) < 0).any():
                raise self._refusal("has documents that are out of order")
            last = int(after[-1])
            yield after
        # GPT-NeoX's merging writes no bounds. Its sequences are documents.
        for start in range(last, count, _VALUES_AT_ONCE):
            yield np.arange(start, min(start + _VALUES_AT_ONCE, count)) + 1

    def _offsets(self, start: int, end: int) -> np.ndarray:
        return self._values(self._offsets_at, "<i8", start, min(end, len(self.stored_lengths)))

    def _values(self, place: int, dtype: str, start: int, end: int) -> np.ndarray:
        """Some of the array that begins at this byte of the `.idx`."""
        width = np.dtype(dtype).itemsize
        span = place + start * width, place + end * width
        return self._bytes(f"{self.prefix}.idx", self._idx, *span).view(dtype)

    @property
    def _idx_name(self) -> str:
        return self._reading.address.removesuffix(".bin") + ".idx"

    def _refusal(self, fault: str) -> DataError:
        return DataError(f"{self._idx_name} {fault}. {self._advice}")


class WithEnds(TokenFile):
    """Megatron's documents as if each ended with `</s>`, as they do only under `--append-eod`.

    It is read within one document at a time.
    """

    def __init__(self, file: MegatronFile, eos: int) -> None:
        self._file, self._eos, self.tokens, self.index = file, eos, file.tokens, None
        self.stored_lengths = file.line_lengths + 1
        self._ends = self.stored_lengths.cumsum(dtype=np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithEnds, (self._file, self._eos)

    def __len__(self) -> int:
        return len(self._file) + len(self._ends)

    def as_stored(self, start: int, end: int) -> np.ndarray:
        """Checked already, since the file's own check could not tell what is added."""
        added = int(self._ends.searchsorted(start, "right"))
        is_last = end == self._ends[added]
        own = self._file.read(start - added, end - added - is_last)
        return np.append(own.astype(np.int64), self._eos) if is_last else own

    def identity(self) -> tuple[object, ...]:
        return *self._file.identity(), self._eos

    def require_unchanged(self) -> None:
        self._file.require_unchanged()

    def fingerprint(self) -> str:
        return self._file.fingerprint()
