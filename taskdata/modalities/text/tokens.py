"""A split's tokens, mapped or binarised first, and those that `valid_fraction` holds out.

A record's words decide its side, before any block is cut.
"""

from __future__ import annotations

import array
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.corpus.config import BreakMode
from taskdata.corpus.index import cached_index
from taskdata.corpus.splits.subsets import held_out
from taskdata.corpus.text_corpus import Binarised, TextTable
from taskdata.errors import DataError
from taskdata.modalities.text.binarised import TokenFile, open_token_file, write_idx
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.foreign_ids import open_foreign
from taskdata.modalities.text.raw import binarise
from taskdata.system.text import BrokenLine

_BLANK = -1
_TOKENS_AT_ONCE = 1 << 24


class Tokens(NamedTuple):
    address: str
    file: TokenFile
    #: None for text that came binarised.
    source: TextTable | None
    skipped: Sequence[BrokenLine] = ()

    def file_of_line(self, line: int) -> tuple[str, int]:
        """The address of the file that it is from, and the number of that file's first."""
        return self._file_at("first_lines", line)

    def file_of_token(self, token: int) -> tuple[str, int]:
        return self._file_at("first_tokens", token)

    def _file_at(self, firsts: str, number: int) -> tuple[str, int]:
        if (index := self.file.index) is None or firsts not in index:
            return self.address, 0
        place = int(index[firsts].searchsorted(number, "right")) - 1
        return self.address + os.fsdecode(index["names"][place]), int(index[firsts][place])

    def lines(self, dictionary: Dictionary) -> Iterator[str]:
        if self.source:
            yield from self.source.lines()
            return
        start, symbols, eos = 0, dictionary.symbols, dictionary.eos()
        for length in map(int, self.file.line_lengths):
            ids = self.file.read(start, start + length).tolist()
            # An id past the dictionary is reported when its sample is loaded.
            yield " ".join(symbols[index % len(symbols)] for index in ids if index != eos)
            start += length


def open_tokens(parts: Sequence[TextTable | Binarised], dictionary: Dictionary) -> list[Tokens]:
    found = []
    for part in parts:
        if not isinstance(part, Binarised):
            file, skipped = binarise(part, dictionary)
            found.append(Tokens(part.address, file, part, skipped))
            continue
        if part.foreign:
            found += [Tokens(name, file, None) for name, file in open_foreign(part, dictionary)]
            continue
        files = [Tokens(f"{s}.bin", open_token_file(part.store, s), None) for s in part.stems]
        if part.raw and (fault := _difference(part, part.raw, files, dictionary)):
            raise DataError(
                f"{part.raw.address} and {part.address} differ: {fault}. Binarise the text again "
                'with "taskdata prepare text", or point data at the one that is meant.'
            )
        found += files
    return found


def _difference(
    part: Binarised, raw: TextTable, files: Sequence[Tokens], dictionary: Dictionary
) -> str:
    """Empty if the raw text may be what was binarised, be it with another tokenizer."""

    def count(draft: Path) -> dict[str, Any]:
        return {"lines": sum(1 for _ in raw.lines())}

    lines = cached_index("lines", raw.identity, count).facts["lines"]
    binarised_lines = sum(len(each.file.line_lengths) for each in files)
    if lines != binarised_lines:
        return f"they have {lines:,} and {binarised_lines:,} lines"
    paths = [part.store.local_path(address) for address in (raw.address, part.address)]
    text_time, index_time = (os.stat(path).st_mtime if path else 0 for path in paths)
    if text_time <= index_time:
        return ""

    def compare(draft: Path) -> dict[str, Any]:
        (tokens, _), start = binarise(raw, dictionary), 0
        for file in (each.file for each in files):
            for at in range(0, len(file), _TOKENS_AT_ONCE):
                piece = file.read(at, at + _TOKENS_AT_ONCE)
                if not np.array_equal(piece, tokens.read(start, start := start + len(piece))):
                    return {"is_same": False}
        return {"is_same": start == len(tokens)}

    identity = [
        *raw.identity,
        *(each.file.identity() for each in files),
        dictionary.encoding_identity,
    ]
    is_same = cached_index("compared", identity, compare).facts["is_same"]
    return "" if is_same else "the text is newer, and gives other tokens"


def held_out_lines(
    parts: Sequence[Tokens], dictionary: Dictionary, fraction: float, mode: BreakMode
) -> np.ndarray:
    """For each line of each part in turn. A blank one stays with the line above it."""
    side_keys = np.concatenate([_side_keys(part, dictionary, mode) for part in parts])
    has_words = side_keys != _BLANK
    is_held = held_out(side_keys[has_words], fraction, parts[0].address)
    return is_held[np.maximum(has_words.cumsum() - 1, 0)]


def one_side(
    parts: Sequence[Tokens],
    dictionary: Dictionary,
    fraction: float,
    mode: BreakMode,
    is_valid: bool,
) -> list[Tokens]:
    """Each part with only the lines of one side, so that no block has some of both."""
    lengths = [part.file.line_lengths for part in parts]
    if mode == "none" and len(parts) == 1 and len(lengths[0]) == 1 and lengths[0][0] > 2:
        # A corpus of one line, as text8 is, has no records. Its end is held out.
        tail = min(max(round(fraction * int(lengths[0][0])), 1), int(lengths[0][0]) - 1)
        lengths, is_held = [np.array([lengths[0][0] - tail, tail])], np.array([False, True])
    else:
        is_held = held_out_lines(parts, dictionary, fraction, mode)
    kept = np.split(is_held == is_valid, np.cumsum(list(map(len, lengths)))[:-1])
    side = "valid" if is_valid else "train"
    return [
        Tokens(f"{part.address}[{side} side]", _only(part.file, line_lengths, is_kept), part.source)
        for part, line_lengths, is_kept in zip(parts, lengths, kept, strict=True)
    ]


def _side_keys(part: Tokens, dictionary: Dictionary, mode: BreakMode) -> np.ndarray:
    def build(draft: Path) -> dict[str, Any]:
        return {"keys": _keys_of(part.lines(dictionary), mode == "complete_doc")}

    identity = (
        part.source.identity if part.source else [part.file.identity(), dictionary.fingerprint]
    )
    return cached_index("sides", [*identity, mode == "complete_doc"], build)["keys"]


def _keys_of(lines: Iterable[str], as_documents: bool) -> np.ndarray:
    """A document's lines all have its key, which is the one that it would have as one line."""
    found, key, waiting = array.array("q"), 0, 0
    for line in lines:
        if words := line.split():
            key = zlib.crc32(" ".join(["", *words]).encode(errors="surrogatepass"), key)
            waiting += 1
        if not (words and as_documents):
            found.extend([key] * waiting + [_BLANK] * (not words))
            key = waiting = 0
    found.extend([key] * waiting)
    return np.array(found, np.int64)


def _only(file: TokenFile, lengths: np.ndarray, is_kept: np.ndarray) -> TokenFile:
    def build(draft: Path) -> dict[str, Any]:
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
        with open(draft / "text.bin", "wb") as out:
            for start, end in offsets[edges].reshape(-1, 2):
                for at in range(start, end, _TOKENS_AT_ONCE):  # One line may be all of the file.
                    out.write(file.read(at, min(at + _TOKENS_AT_ONCE, int(end))).data)
        write_idx(draft / "text.idx", lengths[is_kept], file.dtype)
        return {}

    side = keys.digest(is_kept, lengths.astype("<i8"))
    index = cached_index("side", [*file.identity(), side], build)
    return TokenFile(str(index.folder / "text"), index, keys.digest(file.fingerprint(), side))
