"""Groups each sub-task's batches into updates, interleaves them, and deals them out to ranks.

A round is `ratio` passes of each sub-task. It is an epoch, unless epochs have a fixed length.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import ConfigError
from taskdata.planning.grouping import EchoGroup, Lane, Share
from taskdata.planning.passes import Cursor, Passes


@dataclass(frozen=True)
class Stream:
    """A sub-task, as planning sees it. `settings` are what its batches depend on."""

    passes: Passes
    ratio: float = 1
    echo: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)

    def end_of(self, round_number: int) -> Cursor:
        return self.passes.cursor_after(round_number * self._exact_ratio)

    @cached_property
    def _exact_ratio(self) -> Fraction:
        # As a fraction, ten rounds of 0.1 or three of 1/3 end exactly on a pass.
        return Fraction(self.ratio).limit_denominator(10**12)


class OpenUpdate(NamedTuple):
    """An update of `width` batches, of which the first `delivered` are out, over all ranks."""

    subtask: str
    width: int
    delivered: int


class Place(NamedTuple):
    """A sub-task's next batch, or the first of the group that it is echoing."""

    cursor: Cursor
    group: EchoGroup | None = None


class Position(NamedTuple):
    """All that says where a run is. Places move when an update is complete."""

    epoch: int
    updates: int  # Completed in this epoch.
    round: int
    places: Mapping[str, Place]
    open_update: OpenUpdate | None = None


class Update(NamedTuple):
    """`width` slots, of which the first `real` hold a group's deliveries from the `first` on.

    The group is `size` batches from `start`, one after another, as many times as they echo.
    """

    subtask: str
    start: Cursor
    size: int
    first: int
    real: int
    width: int
    before: Position
    after: Position


class Delivery(NamedTuple):
    """One batch for one rank, and the position once it is delivered."""

    subtask: str
    ids: np.ndarray
    sample_key: int
    echo: int
    cursor: Cursor
    group_start: Cursor
    filler: bool
    ends_update: bool
    after: Position


@dataclass(frozen=True)
class Schedule:
    streams: Mapping[str, Stream]
    world_size: int = 1
    update_freq: Sequence[int] = (1,)
    skip_remainder: bool = False
    updates_per_epoch: int | None = None

    def steps(self, epoch: int) -> int:
        """The number of batches that each rank has in an update of this epoch."""
        return self.update_freq[min(epoch, len(self.update_freq)) - 1]

    def width(self, epoch: int) -> int:
        return self.steps(epoch) * self.world_size

    def start_of(self, epoch: int) -> Position:
        if self.updates_per_epoch is None:
            return Position(epoch, 0, epoch, self._places_before(epoch))
        first = Position(1, 0, 1, self._places_before(1))
        return self.skip(first, (epoch - 1) * self.updates_per_epoch)

    def rest_of_round(self, position: Position) -> dict[str, Share]:
        return {name: lane.share() for name, lane in self._lanes(position).items()}

    def whole_round(self, position: Position) -> dict[str, Share]:
        return self.rest_of_round(position._replace(places=self._places_before(position.round)))

    def epoch_updates(self, position: Position) -> int:
        """The number of updates in the whole of this epoch."""
        return self.updates_per_epoch or position.updates + self._updates_left(position)

    def refuse_to_drop_a_subtask(self, position: Position) -> None:
        start = self._places_before(position.round)
        for name, share in self.rest_of_round(position).items():
            if share.dropped and not share.updates and position.places[name] == start[name]:
                raise ConfigError(
                    f'skip_remainder_batch would drop all of "{name}" in epoch {position.epoch}: '
                    f"it has {share.batches // self.streams[name].echo} batches and an update "
                    f"takes {self.width(position.epoch)}. Set "
                    "optimization.skip_remainder_batch=false, or give it a higher ratio or "
                    "smaller batches."
                )

    def regroup(self, position: Position) -> Position:
        """A position saved under any layout, as one that this layout can go on from."""
        opened = position.open_update
        if opened is None:
            return position
        name, lane = opened.subtask, self._lanes(position)[opened.subtask]
        same_width = opened.width == lane.width
        if same_width and lane.share().updates and opened.delivered % self.world_size == 0:
            return position
        rest = lane._replace(width=opened.width).after_part(opened.delivered)
        places = {**position.places, name: self._place(name, position, lane, rest)}
        moved = self._moved(position, 1, places)
        is_over = not any(share.batches for share in self.rest_of_round(moved).values())
        return self._moved(position, 1, None) if is_over else moved

    def skip(self, position: Position, updates: int) -> Position:
        """The position after this many more updates. Whole rounds are stepped over."""
        while updates:
            self.refuse_to_drop_a_subtask(position)
            room, left = updates, self._updates_left(position)
            if self.updates_per_epoch and position.epoch < len(self.update_freq):
                room = min(room, self.updates_per_epoch - position.updates)  # The width changes.
            updates -= min(room, left)
            if left <= room:
                position = self._moved(position, left, None)
                continue
            turns, lanes = dict.fromkeys(self.streams, 0), self._lanes(position)
            for _, name in zip(range(room), self._turns(position), strict=False):
                turns[name] += 1
            places = {
                name: self._place(name, position, lane, lane.after(turns[name]))
                for name, lane in lanes.items()
            }
            position = self._moved(position, room, places)
        return position

    def updates(self, position: Position) -> Iterator[Update]:
        """The rest of the epoch. The position after its last update is the next epoch's start."""
        epoch, width = position.epoch, self.width(position.epoch)
        while position.epoch == epoch:
            self.refuse_to_drop_a_subtask(position)
            lanes, left = self._lanes(position), self._updates_left(position)
            if not left:
                position = self._moved(position, 0, None)
                continue
            for name in self._turns(position):
                lane, left = lanes[name], left - 1
                lanes[name] = rest = lane.after(1)
                place = self._place(name, position, lane, rest)
                after = self._moved(position, 1, {**position.places, name: place} if left else None)
                yield Update(
                    name, position.places[name].cursor, *lane.next(), width, position, after
                )
                if (position := after).epoch != epoch:
                    return

    def deliveries(self, position: Position, rank: int) -> Iterator[Delivery]:
        """One rank's batches for the rest of the epoch: slot s goes to rank s % world size."""
        for name, start, size, first, real, width, before, after in self.updates(position):
            passes = self.streams[name].passes
            begun = before.open_update.delivered if before.open_update else 0
            for step_start in range(begun, width, self.world_size):
                slot, delivered = step_start + rank, step_start + self.world_size
                echo, number = divmod(first + slot % real, size)
                cursor, ends_update = passes.advance(start, number), delivered == width
                yield Delivery(
                    name,
                    passes.ids(cursor),
                    passes.sample_key(cursor.pass_number),
                    echo,
                    cursor,
                    start,
                    slot >= real,
                    ends_update,
                    after
                    if ends_update
                    else before._replace(open_update=OpenUpdate(name, width, delivered)),
                )

    def substitutes(self, delivery: Delivery) -> Iterator[Delivery]:
        """Fillers to try in place of a batch with nothing readable: the others of its pass."""
        passes, (pass_number, own) = self.streams[delivery.subtask].passes, delivery.cursor
        count = passes.count(pass_number)
        for step in range(1, count):
            cursor = Cursor(pass_number, (own + step) % count)
            yield delivery._replace(ids=passes.ids(cursor), cursor=cursor, filler=True)

    def _places_before(self, round_number: int) -> dict[str, Place]:
        return {name: Place(s.end_of(round_number - 1)) for name, s in self.streams.items()}

    def _lanes(self, position: Position) -> dict[str, Lane]:
        width, lanes = self.width(position.epoch), {}
        for name, stream in self.streams.items():
            cursor, group = position.places[name]
            batches = stream.passes.distance(cursor, stream.end_of(position.round))
            lanes[name] = Lane(batches, group, width, stream.echo, self.skip_remainder)
        return lanes

    def _updates_left(self, position: Position) -> int:
        return sum(share.updates for share in self.rest_of_round(position).values())

    def _turns(self, position: Position) -> Iterator[str]:
        """The sub-task of each update left in the round."""
        whole, rest = self.whole_round(position), self.rest_of_round(position)
        total = {name: max(whole[name].updates, min(rest[name].updates, 1)) for name in whole}
        # Counted back from the end, so that earlier widths need not be known.
        done = {name: total[name] - share.updates for name, share in rest.items()}
        name = position.open_update.subtask if position.open_update else None
        is_alone = len(total) == 1
        for _ in range(sum(share.updates for share in rest.values())):
            name = name or next_due(done, total)
            yield name
            if not is_alone:
                done[name] += 1
                name = None

    def _place(self, name: str, position: Position, before: Lane, after: Lane) -> Place:
        passes, cursor = self.streams[name].passes, position.places[name].cursor
        return Place(passes.advance(cursor, before.batches - after.batches), after.group)

    def _moved(self, position: Position, updates: int, places: dict[str, Place] | None) -> Position:
        """`updates` later, at `places`, or with none at the start of the next round."""
        epoch, done, round_number = position.epoch, position.updates + updates, position.round
        if self.updates_per_epoch:
            epoch, done = epoch + done // self.updates_per_epoch, done % self.updates_per_epoch
        elif places is None:
            epoch, done = epoch + 1, 0
        if places is None:
            return Position(epoch, done, round_number + 1, self._places_before(round_number + 1))
        return Position(epoch, done, round_number, places)


def next_due(done: Mapping[str, int], total: Mapping[str, int]) -> str:
    """Of the sub-tasks not ahead of their share, the one whose next update is due first."""
    turn, turns = sum(done.values()) + 1, sum(total.values())
    eligible = (name for name in total if total[name] and done[name] * turns < turn * total[name])
    return min(eligible, key=lambda name: ((done[name] + 1) / total[name], name))
