"""Randomness as a pure function of 64-bit keys.

Stored positions mean something only while these functions give the same numbers, so they use
SplitMix64 and NumPy's frozen `RandomState`, which no NumPy release may change.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np

_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_LOW_64 = 2**64 - 1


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
    return _mix(numbers.astype(np.uint64) * np.uint64(_GAMMA) + np.uint64(key))


def bits(keys: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """`count` random uint64 for each key. Asking for more never changes the earlier ones."""
    starts = _mix(keys ^ np.uint64(_number_for(purpose)))
    return _mix(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GAMMA))


def uniform(keys: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """`count` floats in [0, 1) for each key."""
    return (bits(keys, count, purpose) >> np.uint64(11)).view(np.int64) * 2.0**-53


def generator(key: int) -> np.random.RandomState:
    """A generator of its own, for shuffling a whole pass."""
    return np.random.RandomState([key & 0xFFFFFFFF, key >> 32])


def digest(*parts: str | bytes | np.ndarray) -> str:
    """A short, stable fingerprint of texts and arrays."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode("utf-8", "surrogateescape")
        view = memoryview(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
        hasher.update(view.nbytes.to_bytes(8, "little"))
        hasher.update(view)
    return hasher.hexdigest()[:16]


@lru_cache(maxsize=1024)
def _number_for(name: str) -> int:
    return int(digest(name), 16)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(_FIRST)
    values ^= values >> np.uint64(27)
    values *= np.uint64(_SECOND)
    values ^= values >> np.uint64(31)
    return values
