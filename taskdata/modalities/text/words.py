"""Splits many texts at once, with a string for each distinct word and not for each use of it.

The rest is NumPy's work on the bytes, which leaves the GIL to other threads.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from taskdata.planning.samplers.batching import ranges

#: Less text than this is done word by word before NumPy has begun.
FEWEST_CHARACTERS = 1 << 14
_LONGEST_COMPARED = 48
_ANY = "surrogatepass"
_SPACE = ord(" ")
_WIDE_SPACES = [chr(code).encode() for code in range(0x80, 0x3001) if chr(code).isspace()]
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class SplitTexts(NamedTuple):
    #: A few may be here more than once.
    words: list[str]
    #: The texts end to end, as places in `words`.
    places: np.ndarray
    #: How many words each text has.
    counts: np.ndarray


def split_texts(texts: list[str]) -> SplitTexts:
    """As `str.split` does."""
    if sum(map(len, texts)) < FEWEST_CHARACTERS:
        split = [text.split() for text in texts]
        words = list(itertools.chain.from_iterable(split))
        return SplitTexts(words, np.arange(len(words)), np.fromiter(map(len, split), np.int64))

    data, bounds = _joined(texts, b" ")
    is_space = _white_space(data)
    edges = np.flatnonzero(is_space[1:] != is_space[:-1]) + 1
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    kept, places = _distinct(data, starts, lengths)
    spelt = data[ranges(starts[kept], lengths[kept] + 1)]
    spelt[np.cumsum(lengths[kept] + 1) - 1] = _SPACE
    words = spelt.tobytes().decode("utf-8", _ANY).split()
    return SplitTexts(words, places, np.diff(starts.searchsorted(bounds)))


def split_before_spaces(texts: list[str]) -> SplitTexts:
    """Cuts before each U+0020 that follows anything but white space, and drops nothing."""
    data, bounds = _joined(texts, b"")
    is_edge = data == _SPACE
    is_edge[1:] &= ~_white_space(data)[:-1]
    is_edge[bounds] = True
    edges = np.flatnonzero(is_edge[: bounds[-1] + 1])
    kept, places = _distinct(data, edges[:-1], np.diff(edges))
    whole, spans = data.tobytes(), zip(edges[kept].tolist(), edges[kept + 1].tolist(), strict=True)
    words = [whole[start:end].decode("utf-8", _ANY) for start, end in spans]
    return SplitTexts(words, places, np.diff(edges.searchsorted(bounds)))


def _joined(texts: list[str], gap: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each text after a `gap`, with room at the end for `_eights`, and the bounds of those."""
    encoded = [b"", *[text.encode("utf-8", _ANY) for text in texts]]
    bounds = np.cumsum(np.fromiter(map(len, encoded), np.int64) + len(gap)) - len(gap)
    return np.frombuffer(gap.join([*encoded, b" " * 8]), np.uint8), bounds


def _eights(data: np.ndarray) -> np.ndarray:
    """The eight bytes from each one on, as a number."""
    return np.ndarray(len(data) - 7, "<u8", data, strides=(1,))


def _white_space(data: np.ndarray) -> np.ndarray:
    """True at each byte of a character that `str.isspace` accepts."""
    is_space = (data - np.uint8(0x09) < 5) | (data - np.uint8(0x1C) < 5)
    leads = np.flatnonzero((data == 0xC2) | (data - np.uint8(0xE1) < 3))
    from_leads = _eights(data)[leads]
    for size in (2, 3):
        spaces = [int.from_bytes(space, "little") for space in _WIDE_SPACES if len(space) == size]
        found = leads[np.isin(from_leads & _FIRST_BYTES[size], np.array(spaces, np.uint64))]
        is_space[found[:, None] + np.arange(size)] = True
    return is_space


def _distinct(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The words that stand for all with the same bytes, and each word's place among those."""
    eights = _eights(data)
    twins = _alike(lengths, eights[starts] & _FIRST_BYTES.take(lengths, mode="clip"))
    longer = np.flatnonzero(lengths > 8)
    for done in range(8, _LONGEST_COMPARED, 8):
        left = lengths[longer] - done
        pieces = eights[starts[longer] + done] & _FIRST_BYTES.take(left, mode="clip")
        twins[longer] = longer[_alike(twins[longer], pieces)]
        longer = longer[left > 8]
    twins[longer] = longer
    kept = np.flatnonzero(twins == np.arange(len(twins)))
    places = np.empty(len(twins), np.int64)
    places[kept] = np.arange(len(kept))
    return kept, places.take(twins)


def _alike(groups: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """For each, the place of one with the same group and piece, which stands for itself too.

    A hash only proposes it. One whose slot has gone to another stands for itself.
    """
    slots, bits = groups.view(np.uint64) * _SCATTER, len(groups).bit_length()
    slots += pieces
    slots *= _SCATTER
    slots >>= np.uint64(63 - bits)
    table = np.empty(2 << bits, np.int64)
    table[slots.view(np.int64)] = np.arange(len(groups))
    found = table.take(slots.view(np.int64))
    unlike = np.flatnonzero((pieces.take(found) != pieces) | (groups.take(found) != groups))
    found[unlike] = unlike
    return found
