"""Randomness as a pure function of 64-bit keys.

Stored positions mean something only while these functions give the same numbers, so they use
SplitMix64 and NumPy's frozen `RandomState`, which no NumPy release may change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_FEISTEL_STEPS, _MOST_RANKED = 8, 48
_LOW_64 = 2**64 - 1
# As arrays, since NumPy takes longer to convert a scalar than to mix a batch's keys.
_MIX_OPERANDS = [np.array(number, np.uint64) for number in (30, _FIRST, 27, _SECOND, 31)]
_STEP, _SPARE_BITS = np.array(_GAMMA, np.uint64), np.array(11, np.uint64)


def derive(*parts: int | str) -> int:
    """The key for a path of integers and names, such as (seed, "audio", 3)."""
    key = 0
    for part in parts:
        number = _number_for(part) if isinstance(part, str) else int(part)
        key = (key + (number + 1) * _GAMMA) & _LOW_64
        key = ((key ^ key >> 30) * _FIRST) & _LOW_64
        key = ((key ^ key >> 27) * _SECOND) & _LOW_64
        key ^= key >> 31
    return key


def derive_each(key: int, numbers: np.ndarray) -> np.ndarray:
    """A key below `key` for each of `numbers`."""
    return _mix(numbers.astype(np.uint64) * _STEP + np.array(key, np.uint64))


def bits(keys: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """`count` random uint64 for each key. Asking for more never changes the earlier ones."""
    starts = _mix(keys ^ _operand_for(purpose))
    return _mix(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _STEP)


def uniform(keys: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """`count` floats in [0, 1) for each key."""
    return (bits(keys, count, purpose) >> _SPARE_BITS).view(np.int64) * 2.0**-53


def permuted(places: np.ndarray, counts: np.ndarray | int, keys: np.ndarray | int) -> np.ndarray:
    """Where each place goes in its key's shuffle of 0 to `counts` - 1, which is never built."""
    parts = [
        part.astype(np.uint64) for part in np.broadcast_arrays(places, counts, np.uint64(keys))
    ]
    moved, is_small = np.empty(len(places), np.int64), parts[1] <= _MOST_RANKED
    for chosen, shuffle in ((is_small, _by_rank), (~is_small, _by_feistel)):
        if chosen.any():
            moved[chosen] = shuffle(*(part[chosen] for part in parts))
    return moved


def generator(key: int) -> np.random.RandomState:
    """A generator of its own, for shuffling a whole pass."""
    return np.random.RandomState([key & 0xFFFFFFFF, key >> 32])


class Pieces(NamedTuple):
    """An array that need never be whole in memory. Its digest is that of the whole."""

    nbytes: int
    arrays: Iterable[np.ndarray]


def number_of(text: str) -> int:
    """`int(digest(text), 16)`, quick enough to take for each of a million files."""
    data = text.encode("utf-8", "surrogateescape")
    return int.from_bytes(
        hashlib.sha256(len(data).to_bytes(8, "little") + data).digest()[:8], "big"
    )


def digest(*parts: str | bytes | np.ndarray | Pieces, letters: int = 16) -> str:
    """A short, stable fingerprint of texts and arrays."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode("utf-8", "surrogateescape")
        size = len(part) if isinstance(part, bytes) else part.nbytes
        hasher.update(size.to_bytes(8, "little"))
        for piece in part.arrays if isinstance(part, Pieces) else [part]:
            hasher.update(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).data)
    return hasher.hexdigest()[:letters]


_number_for = lru_cache(maxsize=1024)(number_of)


@lru_cache(maxsize=1024)
def _operand_for(name: str) -> np.ndarray:
    return np.array(_number_for(name), np.uint64)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, in place."""
    first_shift, first, second_shift, second, last_shift = _MIX_OPERANDS
    values ^= values >> first_shift
    values *= first
    values ^= values >> second_shift
    values *= second
    values ^= values >> last_shift
    return values


def _by_rank(places: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For a few places, which a Feistel network would shuffle unevenly."""
    scores = bits(keys, int(counts.max()), "rank")
    chosen = scores[np.arange(len(places)), places.view(np.int64)]
    return ((scores < chosen[:, None]) & (np.arange(scores.shape[1]) < counts[:, None])).sum(axis=1)


def _by_feistel(places: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """On the smallest near-square that holds the count. What lands outside goes through again."""
    widths = np.ceil(np.sqrt(counts)).astype(np.uint64)
    heights = (counts + widths - np.uint64(1)) // widths
    row, column = np.divmod(places, widths)
    for number in range(_FEISTEL_STEPS):
        changed, other, size = (row, column, heights) if number % 2 else (column, row, widths)
        other = other + np.uint64(number << 32)
        changed += (_mix(other * np.uint64(_GAMMA) + keys) >> np.uint64(32)) * size >> np.uint64(32)
        np.minimum(changed, changed - size, out=changed)  # Below size, that wraps around.
    places = row * widths + column
    if (outside := places >= counts).any():
        places[outside] = _by_feistel(places[outside], counts[outside], keys[outside])
    return places
