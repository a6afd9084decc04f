"""Knows which sample is being read, so that an error or a crash can name it."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from taskdata.errors import ConfigError, OutageError, SampleError, summarise
from taskdata.storage.retries import is_outage

NO_SAMPLE = -1
#: Errors that already say what is at fault.
OUR_OWN = (ConfigError, OutageError, SampleError)
_ADDRESSES_SHOWN = 8
_Loaded = TypeVar("_Loaded")

# In a worker process, this is memory that its parent can still read after a crash.
_current = memoryview(bytearray(8)).cast("q")


def publish_current_sample(shared: mmap.mmap) -> None:
    global _current
    _current = memoryview(shared).cast("q")


def each_sample(
    ids: np.ndarray,
    load: Callable[[int], _Loaded],
    address: Callable[[int], str],
    explain: Callable[[int, Exception], Exception] = lambda index, error: error,
) -> list[_Loaded]:
    """`load` of each id. This is the one place where an error gets its sample's address.

    `explain` may know more of what went wrong with a sample.
    """
    loaded = []
    for index in ids.tolist():
        _current[0] = index
        try:
            loaded.append(load(index))
        except OUR_OWN:
            raise
        except Exception as error:
            ours = explain(index, error)
            raise (
                ours if isinstance(ours, OUR_OWN) else blamed_on(address(index), ours)
            ) from error
    _current[0] = NO_SAMPLE
    return loaded


def blamed_on(subject: str, error: Exception) -> Exception:
    return (OutageError if is_outage(error) else SampleError)(f"{subject}: {summarise(error)}")


def name_batch(ids: Iterable[int], address: Callable[[int], str]) -> str:
    """A batch by its samples' addresses, for an error that no one sample raised."""
    ids = list(ids)
    shown = ", ".join(address(int(index)) for index in ids[:_ADDRESSES_SHOWN])
    more = len(ids) - _ADDRESSES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
