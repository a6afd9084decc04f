"""What the first epoch holds of each sub-task, worked out from sizes alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from taskdata.loading.dataset import Dataset
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.planning.passes import Cursor, Passes
from taskdata.planning.samplers.batching import Batches
from taskdata.planning.schedule import Schedule


class Stretch(NamedTuple):
    """Consecutive batches of a sub-task, each delivered this many `times`."""

    start: Cursor
    batches: int
    times: int


@dataclass
class Contents:
    """Each echo counts, and no filler does."""

    updates: int = 0
    stretches: list[Stretch] = field(default_factory=list)
    samples: int = 0
    #: The sum of the samples' sizes: as delivered, with their padding, and before any crop.
    size: int = 0
    padded_size: int = 0
    whole_size: int = 0

    @property
    def batches(self) -> int:
        return sum(stretch.batches * stretch.times for stretch in self.stretches)

    def add(self, stretch: Stretch, passes: Passes) -> None:
        start, batches, times = self.stretches[-1] if self.stretches else (stretch.start, 0, 0)
        if times == stretch.times and passes.advance(start, batches) == stretch.start:
            self.stretches[-1] = Stretch(start, batches + stretch.batches, times)
        else:
            self.stretches.append(stretch)

    def measure(
        self, passes: Passes, dataset: Dataset, on_progress: Callable[[int], object]
    ) -> None:
        """Counts the samples of the stretches. `on_progress` is told of batches."""
        for start, count, times in self.stretches:
            for piece in passes.pieces(start, count):
                self.samples += len(piece.ids) * times
                if dataset.sizes is not None:
                    whole, sizes = _sizes_in(piece, dataset)
                    firsts, rows = piece.bounds[:-1], np.diff(piece.bounds)
                    self.size += int(sizes.sum()) * times
                    self.padded_size += int(np.maximum.reduceat(sizes, firsts) @ rows) * times
                    self.whole_size += int(whole.sum()) * times
                on_progress(len(piece) * times)


def share_of_sound(passes: Passes, dataset: AudioDataset) -> float:
    """How much of the split the first pass delivers. A repeated file counts once."""
    kept = np.zeros(len(dataset.headers), np.uint32)
    for piece in passes.pieces(Cursor(0, 0), passes.count(0)):
        np.maximum.at(kept, piece.ids, _sizes_in(piece, dataset)[1].astype(np.uint32))
    return int(kept.sum(dtype=np.int64)) / dataset.total_length


def _sizes_in(batches: Batches, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Of each sample: before any crop, and as training delivers it."""
    assert dataset.sizes is not None
    sizes = dataset.sizes[batches.ids].astype(np.int64)
    if not isinstance(dataset, AudioDataset):
        return sizes, sizes
    whole = np.maximum(dataset.whole_lengths(batches.ids), sizes)  # A broken file's is a guess.
    return whole, dataset.batch_lengths(whole, batches.bounds, training=True)


def first_epoch(schedule: Schedule) -> dict[str, Contents]:
    """With the updates and stretches, but not yet measured."""
    found = {name: Contents() for name in schedule.streams}
    position, left = schedule.start_of(1), schedule.updates_in(1)
    while left:
        # A round at a time, since each may drop its last batches.
        rest = schedule.rest_of_round(position).values()
        most = min(left, max(sum(share.updates for share in rest), 1)) if rest else left
        turns, after = schedule.leg(position, most)
        for name, lane in schedule.lanes(position).items():
            whole = lane.batches - lane.after(turns[name]).batches
            stretch = Stretch(position.places[name].cursor, whole, lane.echo)
            found[name].add(stretch, schedule.streams[name].passes)
            found[name].updates += turns[name]
        position, left = after, left - sum(turns.values())
    for name, (cursor, group) in position.places.items():
        if group:
            found[name].stretches.append(Stretch(cursor, group.size, group.progress // group.size))
    return found
