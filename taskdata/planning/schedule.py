"""Groups each sub-task's batches into updates, interleaves them, and deals them out to ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import ConfigError
from taskdata.planning.passes import Cursor, Passes


@dataclass(frozen=True)
class Stream:
    """A sub-task, as planning sees it. `settings` are what its batches depend on."""

    passes: Passes
    ratio: float = 1
    settings: Mapping[str, Any] = field(default_factory=dict)

    def end_of(self, epoch: int) -> Cursor:
        # As a fraction, ten epochs of 0.1 or three of 1/3 end exactly on a pass.
        ratio = Fraction(self.ratio).limit_denominator(10**12)
        return self.passes.cursor_after(epoch * ratio)


class OpenUpdate(NamedTuple):
    """An update of `width` batches, of which the first `delivered` are out, over all ranks."""

    subtask: str
    width: int
    delivered: int


class Position(NamedTuple):
    """All that says where a run is. Cursors move when an update is complete."""

    epoch: int
    updates: int  # Completed in this epoch.
    cursors: Mapping[str, Cursor]
    open_update: OpenUpdate | None = None


class Update(NamedTuple):
    """`width` slots, of which the first `real` hold the sub-task's batches from `start` on."""

    subtask: str
    start: Cursor
    real: int
    width: int
    before: Position
    after: Position


class Delivery(NamedTuple):
    """One batch for one rank, and the position once it is delivered."""

    subtask: str
    ids: np.ndarray
    sample_key: int
    filler: bool
    ends_update: bool
    after: Position


class Share(NamedTuple):
    """What a sub-task has in an epoch, or in the rest of one."""

    batches: int
    updates: int
    fillers: int
    dropped: int


class Schedule:
    def __init__(
        self,
        streams: Mapping[str, Stream],
        world_size: int = 1,
        update_freq: Sequence[int] = (1,),
        skip_remainder: bool = False,
    ) -> None:
        self.streams = streams
        self.world_size = world_size
        self.update_freq = tuple(update_freq)
        self.skip_remainder = skip_remainder

    def steps(self, epoch: int) -> int:
        """The number of batches that each rank has in an update of this epoch."""
        return self.update_freq[min(epoch, len(self.update_freq)) - 1]

    def width(self, epoch: int) -> int:
        return self.steps(epoch) * self.world_size

    def start_of(self, epoch: int) -> Position:
        cursors = {name: stream.end_of(epoch - 1) for name, stream in self.streams.items()}
        return Position(epoch, 0, cursors)

    def rest_of_epoch(self, position: Position) -> dict[str, Share]:
        width, shares = self.width(position.epoch), {}
        for name, stream in self.streams.items():
            batches = stream.passes.distance(position.cursors[name], stream.end_of(position.epoch))
            if self.skip_remainder:
                shares[name] = Share(batches, batches // width, 0, batches % width)
            else:
                shares[name] = Share(batches, -(-batches // width), -batches % width, 0)
        return shares

    def epoch_length(self, position: Position) -> int:
        """The number of batches that each rank gets in the whole of this epoch."""
        to_come = sum(share.updates for share in self.rest_of_epoch(position).values())
        return (position.updates + to_come) * self.steps(position.epoch)

    def refuse_to_drop_a_subtask(self, position: Position) -> None:
        start = self.start_of(position.epoch)
        for name, share in self.rest_of_epoch(position).items():
            if (
                share.dropped
                and not share.updates
                and position.cursors[name] == start.cursors[name]
            ):
                raise ConfigError(
                    f'skip_remainder_batch would drop all of "{name}" in epoch {position.epoch}: '
                    f"it has {share.batches} batches and an update takes "
                    f"{self.width(position.epoch)}. Set optimization.skip_remainder_batch=false, "
                    "or give it a higher ratio or smaller batches."
                )

    def regroup(self, position: Position) -> Position:
        """A position saved under any layout, as one that this layout can go on from."""
        opened = position.open_update
        if opened is None:
            return position
        rest = self.rest_of_epoch(position)[opened.subtask]
        same_width = opened.width == self.width(position.epoch)
        if same_width and rest.updates and opened.delivered % self.world_size == 0:
            return position
        passes, cursor = self.streams[opened.subtask].passes, position.cursors[opened.subtask]
        moved = passes.advance(cursor, min(opened.delivered, rest.batches))
        cursors = {**position.cursors, opened.subtask: moved}
        position = Position(position.epoch, position.updates + 1, cursors)
        if any(share.batches for share in self.rest_of_epoch(position).values()):
            return position
        return self.start_of(position.epoch + 1)

    def updates(self, position: Position) -> Iterator[Update]:
        """The rest of the epoch. The position after its last update is the next epoch's start."""
        self.refuse_to_drop_a_subtask(position)
        epoch, width = position.epoch, self.width(position.epoch)
        whole, rest = self.rest_of_epoch(self.start_of(epoch)), self.rest_of_epoch(position)
        batches_left = {name: share.batches for name, share in rest.items()}
        total = {name: share.updates for name, share in whole.items()}
        # Counted back from the end, so that earlier widths need not be known.
        done = {name: total[name] - share.updates for name, share in rest.items()}
        while done != total:
            opened = position.open_update
            name = opened.subtask if opened else next_due(done, total)
            start, real = position.cursors[name], min(width, batches_left[name])
            batches_left[name] -= real
            done[name] += 1
            if done == total:
                after = self.start_of(epoch + 1)
            else:
                moved = self.streams[name].passes.advance(start, real)
                after = Position(epoch, position.updates + 1, {**position.cursors, name: moved})
            yield Update(name, start, real, width, position, after)
            position = after

    def deliveries(self, position: Position, rank: int) -> Iterator[Delivery]:
        """One rank's batches for the rest of the epoch: slot s goes to rank s % world size."""
        for name, start, real, width, before, after in self.updates(position):
            passes = self.streams[name].passes
            first = before.open_update.delivered if before.open_update else 0
            for step_start in range(first, width, self.world_size):
                slot, delivered = step_start + rank, step_start + self.world_size
                cursor = passes.advance(start, slot % real)
                opened = OpenUpdate(name, width, delivered)
                yield Delivery(
                    name,
                    passes.ids(cursor),
                    passes.sample_key(cursor.pass_number),
                    filler=slot >= real,
                    ends_update=delivered == width,
                    after=after if delivered == width else before._replace(open_update=opened),
                )


def next_due(done: Mapping[str, int], total: Mapping[str, int]) -> str:
    """Of the sub-tasks not ahead of their share, the one whose next update is due first."""
    turn, turns = sum(done.values()) + 1, sum(total.values())
    eligible = (name for name in total if done[name] * turns < turn * total[name])
    return min(eligible, key=lambda name: ((done[name] + 1) / total[name], name))
