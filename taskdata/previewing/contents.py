"""What the first epoch holds of each sub-task, worked out from sizes alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from taskdata.planning.passes import Cursor, Passes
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
    #: The sum of the samples' sizes, and that sum if each were as long as its batch's longest, or
    #: as short as its shortest.
    size: int = 0
    padded_size: int = 0
    cropped_size: int = 0

    @property
    def batches(self) -> int:
        return sum(stretch.batches * stretch.times for stretch in self.stretches)

    def add(self, stretch: Stretch, passes: Passes) -> None:
        start, batches, times = self.stretches[-1] if self.stretches else (stretch.start, 0, 0)
        if times == stretch.times and passes.advance(start, batches) == stretch.start:
            self.stretches[-1] = Stretch(start, batches + stretch.batches, times)
        else:
            self.stretches.append(stretch)

    def measure(self, passes: Passes, on_progress: Callable[[int], object]) -> None:
        """Counts the samples of the stretches. `on_progress` is told of batches."""
        all_sizes = passes.sampler.samples.sizes
        for start, count, times in self.stretches:
            for piece in passes.pieces(start, count):
                self.samples += len(piece.ids) * times
                if all_sizes is not None:
                    sizes, rows = all_sizes[piece.ids].astype(np.int64), np.diff(piece.bounds)
                    firsts = piece.bounds[:-1]
                    self.size += int(sizes.sum()) * times
                    self.padded_size += int(np.maximum.reduceat(sizes, firsts) @ rows) * times
                    self.cropped_size += int(np.minimum.reduceat(sizes, firsts) @ rows) * times
                on_progress(len(piece) * times)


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
