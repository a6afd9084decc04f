"""`valid_fraction` for text: a record's words decide its side, before any block is cut."""

from __future__ import annotations

import array
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus.index import cached_index
from taskdata.corpus.splits.hold_out import held_out
from taskdata.modalities.text.binarised import TokenFile, write_idx
from taskdata.modalities.text.blocks import BreakMode
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.tokens import Tokens

_BLANK = -1
_LINES_AT_ONCE = 1 << 16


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
    kept = np.split(is_held == is_valid, np.cumsum([len(own) for own in lengths])[:-1])
    side = "valid" if is_valid else "train"
    return [
        Tokens(f"{part.address}[{side} side]", _only(part.file, own, is_kept), part.source)
        for part, own, is_kept in zip(parts, lengths, kept, strict=True)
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
        start = 0
        with open(draft / "text.bin", "wb") as out:
            for at in range(0, len(lengths), _LINES_AT_ONCE):
                lot = slice(at, at + _LINES_AT_ONCE)
                wanted = np.repeat(is_kept[lot], lengths[lot])
                out.write(file.read(start, start := start + len(wanted))[wanted].data)
        write_idx(draft / "text.idx", lengths[is_kept], file.dtype)
        return {}

    side = keys.digest(is_kept, lengths.astype("<i8"))
    index = cached_index("side", [*file.identity(), side], build)
    return TokenFile(str(index.folder / "text"), index, keys.digest(file.fingerprint(), side))
