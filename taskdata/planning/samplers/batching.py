"""Cuts a row of samples into batches. A batch costs its row count times its longest row."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace

import numpy as np

from taskdata import keys

#: How many times the mean size a sorted batch of a blend may hold.
_MOST_UNEVEN = 2
_FEW_BATCHES = 16


@dataclass(frozen=True)
class Limits:
    """What one batch may hold. A limit that is None does not apply.

    A sampler gets those of its sub-task as `self.limits`. A dataset or collator may set the ones
    that hold when the config has none, as in `default_limits = Limits(batch_size=4)`.
    """

    #: The most that the number of samples times the largest of their sizes may be.
    max_tokens: int | None = None
    #: The most samples in a batch.
    batch_size: int | None = None
    #: A batch with more samples than this has a multiple of this many.
    multiple: int = 1

    def round_down(self, rows: int) -> int:
        """The most rows that a batch may have, where `rows` would fit."""
        return rows - rows % self.multiple if rows > self.multiple else rows


@dataclass(frozen=True)
class Batches:
    """Batch k holds `ids[bounds[k]:bounds[k + 1]]`."""

    ids: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def gather(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and bounds of these batches, end to end."""
        starts, ends = (self.bounds[numbers + step].astype(np.int64) for step in (0, 1))
        bounds = np.concatenate([[0], np.cumsum(ends - starts)])
        return self.ids[self._moved(ranges(starts, ends - starts))], bounds

    def _moved(self, places: np.ndarray) -> np.ndarray:
        return places


@dataclass(frozen=True)
class ShuffledBatches(Batches):
    """The ids between each two `edges` are shuffled, but only as their batches are asked for."""

    edges: np.ndarray
    key: int

    def _moved(self, places: np.ndarray) -> np.ndarray:
        buckets = self.edges.searchsorted(places, "right") - 1
        starts = self.edges[buckets]
        counts = self.edges[buckets + 1] - starts
        return starts + keys.permuted(places - starts, counts, keys.derive_each(self.key, buckets))


@dataclass(frozen=True)
class Batcher:
    """Makes batches of a few samples at a time, as a blend does, by their places among `sizes`.

    Those come with the most urgent first. What it leaves out waits for the next time.
    """

    limits: Limits
    sorts: bool = False

    @property
    def batches_in_a_window(self) -> int:
        """Enough that sorting them leaves little padding."""
        return 64

    def capacity(self, sizes: np.ndarray) -> float:
        """The size that a batch holds on average, of samples like these."""
        most = self.limits.batch_size
        if self.limits.max_tokens is None and most:
            return self.limits.round_down(most) * float(sizes.mean())
        if sizes.min() == sizes.max():
            return float(
                min(most or math.inf, (self.limits.max_tokens or 0) // sizes[0]) * sizes[0]
            )
        bounds = self._cut_sorted(np.sort(sizes)) if self.sorts else cut(sizes, self.limits)
        if len(bounds) < _FEW_BATCHES:
            return float(min(self.limits.max_tokens or 0, (most or math.inf) * sizes.mean()))
        return float(sizes.sum()) / (len(bounds) - 1)

    def window(
        self,
        sizes: np.ndarray,
        turns: np.ndarray,
        have_waited: np.ndarray,
        random: np.random.RandomState,
    ) -> Batches:
        """In the order of `turns`, unless it sorts. The last few wait, rather than end it short."""
        limits, count = self.limits, len(sizes)
        if limits.max_tokens is None:
            count -= count % limits.round_down(limits.batch_size or 1)
        elif sizes.min() == sizes.max():
            count -= count % len(self.first_batch(sizes))
        if not count:
            return Batches(np.empty(0, np.int64), np.zeros(1, np.int64))
        if not self.sorts:
            order = turns[:count].argsort(kind="stable")
            return Batches(order, cut(sizes[order], limits))
        order = np.lexsort((turns[:count], sizes[:count]))
        batches = Batches(order, self._cut_sorted(sizes[order]))
        return Batches(*batches.gather(random.permutation(len(batches))))

    def first_batch(self, sizes: np.ndarray) -> np.ndarray:
        """The most urgent that fit. More sizes after these must not displace any that do."""
        most = min(self.limits.batch_size or len(sizes), len(sizes))
        costs = np.maximum.accumulate(sizes[:most]) * np.arange(1, most + 1)
        rows = max(int(costs.searchsorted(self.limits.max_tokens or math.inf, "right")), 1)
        return np.arange(rows if rows == len(sizes) else self.limits.round_down(rows))

    def padded_size(self, sizes: np.ndarray, bounds: np.ndarray) -> int:
        """Of the batches between these bounds."""
        return int(np.maximum.reduceat(sizes, bounds[:-1]) @ np.diff(bounds))

    def _cut_sorted(self, sizes: np.ndarray) -> np.ndarray:
        """Beside batches that `batch_size` keeps small, one of a full `max_tokens` would swing the
        shares. So those are made smaller too."""
        limits = self.limits
        while True:
            bounds = cut_sorted(sizes, limits)
            if not (limits.max_tokens and limits.batch_size):
                return bounds
            even = max(int(_MOST_UNEVEN * sizes.sum() / (len(bounds) - 1)), int(sizes[-1]))
            if (
                np.add.reduceat(sizes, bounds[:-1].astype(np.int64)).max() <= even
                or even >= limits.max_tokens
            ):
                return bounds
            limits = replace(limits, max_tokens=even)


def ranges(starts: np.ndarray, lengths: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """The numbers from each start on, as many as its length, end to end."""
    numbers = (starts - (lengths.cumsum() - lengths)).astype(dtype).repeat(lengths)
    numbers += np.arange(len(numbers), dtype=dtype)
    return numbers


def cut_evenly(count: int, limits: Limits) -> np.ndarray:
    """The bounds of batches under `batch_size` alone."""
    rows = limits.round_down(min(limits.batch_size or count, count))
    whole = count - count % rows
    tail = [whole + limits.round_down(count - whole), count]
    return np.concatenate([np.arange(0, whole, rows), sorted({whole, *tail})])


def cut(sizes: np.ndarray, limits: Limits) -> np.ndarray:
    """The bounds of batches that keep the samples' order, each as long as the limits allow."""
    if limits.max_tokens is None:
        return cut_evenly(len(sizes), limits)
    bounds, window = [0], 16
    while (start := bounds[-1]) < len(sizes):
        most = min(limits.batch_size or len(sizes), len(sizes) - start)
        longest = np.maximum.accumulate(sizes[start : start + min(window, most)])
        costs = longest * np.arange(1, len(longest) + 1, dtype=np.int64)
        rows = int(costs.searchsorted(limits.max_tokens, "right"))
        if rows < window or rows == most:
            bounds.append(start + limits.round_down(max(rows, 1)))
        window = 2 * max(rows, 8)
    return np.array(bounds)


def cut_sorted(sizes: np.ndarray, limits: Limits) -> np.ndarray:
    """`cut` for rising sizes, which can jump over each run of batches with equal row counts."""
    if limits.max_tokens is None:
        return cut_evenly(len(sizes), limits)
    runs, start = [], 0
    while start < len(sizes):
        rows = limits.round_down(_most_rows(sizes[start:], limits.max_tokens, limits.batch_size))
        fitting = count_up_to(sizes, limits.max_tokens // rows) - start
        end = start + max(fitting // rows, 1) * rows
        runs.append(np.arange(start, end, rows, dtype=np.uint32))
        start = end
    return np.concatenate([*runs, np.array([len(sizes)], np.uint32)])


def count_up_to(sizes: np.ndarray, limit: int) -> int:
    """How many of the rising `sizes` are at most `limit`."""
    # NumPy's searchsorted would copy a strided array for each search.
    return bisect.bisect(sizes, limit, key=int)


def _most_rows(sizes: np.ndarray, max_tokens: int, batch_size: int | None) -> int:
    choices = range(1, min(batch_size or len(sizes), len(sizes)) + 1)
    return max(bisect.bisect(choices, max_tokens, key=lambda rows: rows * int(sizes[rows - 1])), 1)
