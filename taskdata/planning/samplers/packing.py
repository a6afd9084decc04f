"""The sampler that fills rows with whole samples, planned from their sizes alone."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError
from taskdata.planning.samplers.base import Sampler, Samples, address_in, sorted_by_size
from taskdata.planning.samplers.batching import (
    Batcher,
    Batches,
    Limits,
    ShuffledBatches,
    cut_evenly,
    ranges,
)
from taskdata.registry import register_sampler

#: Each size's turn moves by up to this share in each pass, so that other sizes meet in a row.
_JITTER = 0.1
_CHUNK = 1 << 16
_ODD = np.uint32(0x9E3779B1)
#: Packing takes time for each size, however many samples have it, so a window has many rows.
_ROWS_IN_A_WINDOW, _MOST_BATCHES_IN_A_WINDOW = 2048, 256


def best_fit(
    sizes: np.ndarray, counts: np.ndarray, row_size: int, random: np.random.RandomState
) -> np.ndarray:
    """Each sample's row, in order of size. There are `counts` samples of the rising `sizes`.

    The largest go first, each into the fullest row with room for it. Rows that have had the same
    sizes are filled together, as a run, so the work does not grow with the counts.
    """
    runs: dict[int, list[tuple[int, int]]] = {}  # By their room: the first row, and how many.
    rooms: list[int] = []
    placed: list[tuple[int, int, int, int]] = []
    opened, smallest = 0, max(int(sizes[0]), 1)

    def leave(room: int, first: int, rows: int) -> None:
        if room >= smallest and rows:
            if room not in runs:
                bisect.insort(rooms, room)
            runs.setdefault(room, []).append((first, rows))

    turns = (sizes * (1 + _JITTER * random.rand(len(sizes)))).argsort(kind="stable")[::-1]
    for size, left in zip(sizes[turns].tolist(), counts[turns].tolist(), strict=True):
        space = size or 1
        while left:
            if (at := bisect.bisect_left(rooms, space)) == len(rooms):
                each = min(row_size // space, left)
                room, first, available = row_size, opened, left // each
                opened += available
            else:
                first, available = runs[room := rooms[at]].pop()
                each = min(room // space, left)
                if not runs[room]:
                    del runs[room], rooms[at]
            rows = min(available, left // each)
            leave(room, first + rows, available - rows)
            leave(room - each * space, first, rows)
            placed.append((size, first, rows, each))
            left -= rows * each
    table = np.array(placed, np.int64)
    table = table[table[:, 0].argsort(kind="stable")]
    _, firsts, lengths, _ = table.repeat(table[:, 3], axis=0).T
    return ranges(firsts, lengths, np.uint32)


def row_bounds(ends: list[int], row_size: int) -> list[int]:
    """Which of a batch's samples begin its rows, and then their count. `ends` begins with 0.

    A plan lists its samples row by row, so it need not say where its rows end.
    """
    bounds = [0]
    while (first := bounds[-1]) < len(ends) - 1:
        bounds.append(max(bisect.bisect(ends, ends[first] + row_size, first) - 1, first + 1))
    return bounds


@dataclass(frozen=True)
class Packer(Batcher):
    """Its `limits.batch_size` counts rows."""

    row_size: int = 1

    @property
    def rows(self) -> int:
        return self.limits.round_down(self.limits.batch_size or 1)

    @property
    def batches_in_a_window(self) -> int:
        wanted = max(_ROWS_IN_A_WINDOW // self.rows, super().batches_in_a_window)
        return min(wanted, _MOST_BATCHES_IN_A_WINDOW)

    def capacity(self, sizes: np.ndarray) -> float:
        return self.rows * self.row_size

    def window(
        self,
        sizes: np.ndarray,
        turns: np.ndarray,
        have_waited: np.ndarray,
        random: np.random.RandomState,
    ) -> Batches:
        """The emptiest rows wait for the next window, unless a sample of theirs already has."""
        by_size = np.lexsort((turns, sizes))
        row_of = best_fit(*np.unique(sizes, return_counts=True), self.row_size, random)
        fills = np.bincount(row_of, sizes[by_size])
        waiting = np.lexsort((fills, np.bincount(row_of, have_waited[by_size]) > 0))
        kept = random.permutation(waiting[(len(fills) - 1) % self.rows + 1 :])
        bounds = np.concatenate([[0], np.bincount(row_of).cumsum()])
        ids, bounds = Batches(by_size[row_of.argsort(kind="stable")], bounds).gather(kept)
        return Batches(ids, bounds[:: self.rows])

    def first_batch(self, sizes: np.ndarray) -> np.ndarray:
        rooms, rows = [self.row_size] * self.rows, [list[int]() for _ in range(self.rows)]
        most = self.row_size
        for place, size in enumerate(sizes.tolist()):
            if size <= most:
                row = next(row for row, room in enumerate(rooms) if room >= size)
                rooms[row] -= size
                rows[row].append(place)
                most = max(rooms)
        return np.array([place for row in rows for place in row])

    def padded_size(self, sizes: np.ndarray, bounds: np.ndarray) -> int:
        rows = np.full(len(bounds) - 1, self.rows)
        totals = np.add.reduceat(sizes, bounds[:-1])
        for batch in np.flatnonzero(totals <= (self.rows - 1) * self.row_size):
            ends = [0, *sizes[bounds[batch] : bounds[batch + 1]].cumsum().tolist()]
            rows[batch] = len(row_bounds(ends, self.row_size)) - 1
        return int(rows.sum()) * self.row_size


@dataclass(frozen=True)
class _PackedBatches(ShuffledBatches):
    """Any sample of the right size can take a place in a row."""

    #: For each place, row by row, a place among the `ids`, which are in order of size.
    slots: np.ndarray

    def _moved(self, places: np.ndarray) -> np.ndarray:
        return super()._moved(self.slots[places].astype(np.int64))


@dataclass
class PackSamplerConfig(ComponentConfig):
    row_size: int | None = setting(
        None, "The length of a row: tokens_per_sample, or max_tokens / batch_size.", at_least=1
    )


@register_sampler("pack", dataclass=PackSamplerConfig)
class PackSampler(Sampler):
    """Rows of several whole samples, with next to no padding. `batch_size` counts rows."""

    row_size: int

    def __init__(self, cfg: PackSamplerConfig, samples: Samples, limits: Limits) -> None:
        super().__init__(cfg, samples, limits)
        if (sizes := samples.own_sizes) is None:
            raise ConfigError('The sampler "pack" needs a dataset with sizes. Use "random".')
        share = limits.max_tokens and limits.max_tokens // (limits.batch_size or 1)
        if not (row_size := cfg.row_size or samples.row_size or share):
            raise ConfigError('The sampler "pack" needs the length of a row. Set sampler.row_size.')
        if row_size > (limits.max_tokens or row_size):
            raise ConfigError(
                f"max_tokens ({limits.max_tokens}) is less than one packed row ({row_size}). "
                "Raise it, or set batch_size to the number of rows."
            )
        self.row_size = row_size = int(row_size)
        rows = filter(None, [limits.batch_size, (limits.max_tokens or 0) // row_size])
        self.batcher = Packer(Limits(None, min(rows), limits.multiple), row_size=row_size)
        if (longest := int(sizes.max())) > row_size:
            address = address_in(samples.dataset, int(samples.ids[sizes.argmax()]))
            raise DataError(
                f"{address} has size {longest}, and a packed row holds {row_size}. "
                f"Set sampler.row_size={longest}, or cut the samples."
            )

    def order(self, random: np.random.RandomState) -> np.ndarray:
        return random.permutation(self.samples.ids)

    def batches(self, key: int) -> Batches:
        (ids, sizes, edges), random = self._by_size, keys.generator(key)
        row_of = best_fit(sizes, np.diff(edges), self.row_size, random)
        salts = random.randint(2**32, size=2, dtype=np.uint32)
        # As (row, slot) in one number, which sorts several times faster than argsort.
        packed = np.empty(len(ids), "<u8")
        for start in range(0, len(ids), _CHUNK):
            halves = packed[start : start + _CHUNK].view("<u4")
            halves[::2] = np.arange(start, start + len(halves) // 2, dtype=np.uint32)
            halves[1::2] = _scrambled(row_of[start : start + _CHUNK], salts)
        del row_of
        packed.sort()
        row_edges = _edges_of_runs(packed.view("<u4")[1::2])
        bounds = row_edges[cut_evenly(len(row_edges) - 1, self.batcher.limits)]
        return _PackedBatches(ids, bounds, edges, key, packed.view("<u4")[::2])

    def evaluation_batches(self) -> Batches:
        return self.batches(0)

    def fingerprint(self, training: bool) -> str:
        return f"pack,{self.row_size}"

    @cached_property
    def _by_size(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids in order of size, the sizes that there are, and where each begins and ends."""
        ids, sizes = sorted_by_size(self.samples)
        edges = _edges_of_runs(sizes)
        return ids, sizes[edges[:-1]].astype(np.int64), edges


def _scrambled(numbers: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """A one-to-one change of each, in place. A shuffle of as many would miss the CPU's cache."""
    for salt in salts:
        numbers += salt
        numbers ^= numbers >> np.uint32(16)
        numbers *= _ODD
        numbers ^= numbers >> np.uint32(15)
        numbers *= _ODD
    return numbers


def _edges_of_runs(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, and then where the last ends."""
    is_edge = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_edge[1:-1])
    return np.flatnonzero(is_edge)
