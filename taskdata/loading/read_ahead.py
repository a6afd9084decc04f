"""Tells shards which samples come next, so that neighbours come together."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping

import numpy as np

from taskdata.loading.dataset import Dataset
from taskdata.planning.samplers.blend import ID_MASK
from taskdata.planning.schedule import Schedule
from taskdata.planning.updates import Delivery

# The next batches of a rare sub-task may be very far ahead. The samples are those of all ranks.
_MOST_BATCHES, _MOST_SAMPLES = 8192, 1 << 18


class _Columns:
    """Those of a dataset that gain by knowing what comes."""

    def __init__(self, dataset: Dataset) -> None:
        self.found = [(first, own) for first, own in dataset.file_columns() if own.reads_ahead]
        self._firsts = np.array([first for first, _ in self.found])
        self._counts = np.array([len(column) for _, column in self.found])

    def expect(self, ids: np.ndarray) -> list[object]:
        rows = (ids.astype(np.int64) & ID_MASK) - self._firsts[:, None]
        is_own = (rows >= 0) & (rows < self._counts[:, None])
        return [
            self.found[number][1].expect(rows[number, is_own[number]].tolist())
            for number in np.flatnonzero(is_own.any(axis=1))
        ]


def announced(
    deliveries: Iterator[Delivery], datasets: Mapping[str, Dataset], schedule: Schedule
) -> Iterator[Delivery]:
    """The same deliveries, each of which is expected as early as its sampler mixes."""
    ranks = schedule.world_size
    columns = {name: own for name, dataset in datasets.items() if (own := _Columns(dataset)).found}
    if not columns:
        return deliveries
    reaches = {name: schedule.streams[name].passes.sampler.reach / ranks for name in columns}

    def each() -> Iterator[Delivery]:
        waiting: deque[Delivery] = deque()
        samples: Counter[str] = Counter()
        for delivery in deliveries:
            if delivery.subtask in columns and not delivery.echo:
                delivery = delivery._replace(held=columns[delivery.subtask].expect(delivery.ids))
            waiting.append(delivery)
            samples[delivery.subtask] += _samples_read(delivery)
            while waiting and (
                all(samples[name] > reach for name, reach in reaches.items())
                or len(waiting) > _MOST_BATCHES
                or samples.total() * ranks > _MOST_SAMPLES
            ):
                samples[waiting[0].subtask] -= _samples_read(waiting[0])
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()

    return each()


def _samples_read(delivery: Delivery) -> int:
    return 0 if delivery.echo else len(delivery.ids)
