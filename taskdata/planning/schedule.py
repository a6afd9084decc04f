"""Groups each sub-task's batches into updates, interleaves them, and deals them out to ranks.

A round is `ratio` passes of each sub-task. It is an epoch, unless epochs have a fixed length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import ConfigError
from taskdata.planning.grouping import EchoGroup, Lane, Share
from taskdata.planning.interleaving import done_later, next_due
from taskdata.planning.passes import Cursor, Passes

MAX_RATIO = 1_000_000


class Origin(NamedTuple):
    """Where a sub-task was when the mix last changed, and that round's bounds in passes."""

    round: int
    cursor: Cursor
    began: Fraction
    end: Fraction


@dataclass(frozen=True)
class Stream:
    """A sub-task, as planning sees it. `settings` are what its batches depend on."""

    passes: Passes
    ratio: float = 1
    echo: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    def passes_by(self, round_number: int) -> Fraction:
        """How many are made when this round ends."""
        if self.origin is None:
            return round_number * self.exact_ratio
        later = round_number - self.origin.round
        return self.origin.began if later < 0 else self.origin.end + later * self.exact_ratio

    def start_of(self, round_number: int) -> Cursor:
        """Where the mix changed in this round, sub-tasks are interleaved afresh from there."""
        if self.origin and self.origin.round == round_number:
            return self.origin.cursor
        return self.end_of(round_number - 1)

    def end_of(self, round_number: int) -> Cursor:
        return self.passes.cursor_after(self.passes_by(round_number))

    @cached_property
    def exact_ratio(self) -> Fraction:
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


class Tally(NamedTuple):
    """Kept only under shares: the run's updates, and each sub-task's since the shares changed."""

    updates: int
    turns: Mapping[str, int]


class Position(NamedTuple):
    """All that says where a run is. Places move when an update is complete."""

    epoch: int
    updates: int  # Completed in this epoch.
    round: int
    places: Mapping[str, Place]
    open_update: OpenUpdate | None = None
    tally: Tally = Tally(0, {})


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


class Leg(NamedTuple):
    """Updates that were stepped over at once: how many each sub-task had, and where they end."""

    turns: Mapping[str, int]
    after: Position


@dataclass(frozen=True)
class Schedule:
    streams: Mapping[str, Stream]
    world_size: int = 1
    update_freq: Sequence[int] = (1,)
    skip_remainder: bool = False
    updates_per_epoch: int | None = None
    #: What the state keeps of sub-tasks that have left the mix, in case they come back.
    dropped: Mapping[str, Any] = field(default_factory=dict)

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

    def lanes(self, position: Position) -> dict[str, Lane]:
        width, lanes = self.width(position.epoch), {}
        for name, stream in self.streams.items():
            cursor, group = position.places[name]
            batches = stream.passes.distance(cursor, stream.end_of(position.round))
            lanes[name] = Lane(batches, group, width, stream.echo, self.skip_remainder)
        return lanes

    def rest_of_round(self, position: Position) -> dict[str, Share]:
        return {name: lane.share() for name, lane in self.lanes(position).items()}

    def whole_round(self, position: Position) -> dict[str, Share]:
        return self.rest_of_round(position._replace(places=self._places_before(position.round)))

    def updates_through(self, last_epoch: int, position: Position) -> int:
        if position.epoch > last_epoch:
            return 0
        later = map(self.updates_in, range(position.epoch + 1, last_epoch + 1))
        return self.epoch_updates(position) - position.updates + sum(later)

    def updates_in(self, epoch: int) -> int:
        """The number of updates in an epoch that has not begun."""
        return self.updates_per_epoch or self._updates_left(self.start_of(epoch))

    def epoch_updates(self, position: Position) -> int:
        """The number of updates in the whole of this epoch."""
        return self.updates_per_epoch or position.updates + self._updates_left(position)

    def refuse_to_drop_a_subtask(self, position: Position) -> None:
        for name, share in self.rest_of_round(position).items():
            if share.dropped and not share.updates and self._is_unbegun(name, position):
                raise ConfigError(
                    f'skip_remainder_batch would drop all of "{name}" in epoch {position.epoch}: '
                    f"it has {share.batches // self.streams[name].echo} batches and an update "
                    f"takes {self.width(position.epoch)}. Set "
                    "optimization.skip_remainder_batch=false, or give it a higher ratio or "
                    "smaller batches."
                )

    def can_finish(self, position: Position) -> bool:
        """Whether this layout can deliver the rest of an update that any layout has opened."""
        assert position.open_update
        name, width, delivered = position.open_update
        lane = self.lanes(position)[name]
        return width == lane.width and lane.share().updates > 0 and delivered % self.world_size == 0

    def cut_short(self, position: Position) -> Place:
        """The place of the open update's sub-task, should the update end here."""
        assert position.open_update
        name, _, delivered = position.open_update
        lane = self.lanes(position)[name]
        return self._place(name, position, lane, lane.after_part(delivered))

    def settled(self, position: Position) -> Position:
        """Moved on to the next round or epoch, if a resume has left nothing of its own."""
        is_over = not any(share.batches for share in self.rest_of_round(position).values())
        return self._moved(position, 0, None if is_over else dict(position.places))

    def skip(self, position: Position, updates: int) -> Position:
        """The position after this many more updates."""
        while updates:
            turns, position = self.leg(position, updates)
            updates -= sum(turns.values())
        return position

    def leg(self, position: Position, most: int) -> Leg:
        """Up to `most` updates from the end of one: whole rounds, or what is left of this one."""
        self.refuse_to_drop_a_subtask(position)
        if self.updates_per_epoch and position.epoch < len(self.update_freq):
            most = min(most, self.updates_per_epoch - position.updates)  # The width changes.
        rest = {name: share.updates for name, share in self.rest_of_round(position).items()}
        if (left := sum(rest.values())) <= most:
            return self._rounds(position, most) or Leg(rest, self._moved(position, left, None))
        done, total = self._progress(position)
        turns = {name: count - done[name] for name, count in done_later(done, total, most).items()}
        return Leg(turns, self._moved(position, most, self._places_after(position, turns)))

    def updates(self, position: Position) -> Iterator[Update]:
        """The rest of the epoch. The position after its last update is the next epoch's start."""
        epoch, width = position.epoch, self.width(position.epoch)
        while position.epoch == epoch:
            self.refuse_to_drop_a_subtask(position)
            lanes, left = self.lanes(position), self._updates_left(position)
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

    def endless(self, position: Position) -> Iterator[Update]:
        """The updates of one epoch after another."""
        while True:
            epoch = position.epoch
            for update in self.updates(position):
                yield update
                position = update.after
            if position.epoch == epoch:  # Fractional ratios can leave an epoch with no batch.
                position = self.start_of(epoch + 1)

    def deliveries(self, updates: Iterable[Update], rank: int) -> Iterator[Delivery]:
        """One rank's batches of these updates: slot s goes to rank s % world size."""
        for name, start, size, first, real, width, before, after in updates:
            passes = self.streams[name].passes
            begun = before.open_update.delivered if before.open_update else 0
            for step_start in range(begun, width, self.world_size):
                slot, delivered = step_start + rank, step_start + self.world_size
                echo, number = divmod(first + slot % real, size)
                cursor = passes.advance(start, number) if number else start
                ends_update = delivered == width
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

    def _is_unbegun(self, name: str, position: Position) -> bool:
        stream = self.streams[name]
        has_changed = stream.origin and stream.origin.round == position.round
        start = Cursor(0, 0) if has_changed else stream.start_of(position.round)
        return position.places[name] == Place(start)

    def _places_before(self, round_number: int) -> dict[str, Place]:
        return {name: Place(s.start_of(round_number)) for name, s in self.streams.items()}

    def _updates_left(self, position: Position) -> int:
        return sum(share.updates for share in self.rest_of_round(position).values())

    def _progress(self, position: Position) -> tuple[dict[str, int], dict[str, int]]:
        """Each sub-task's updates in the round so far, and in all of it."""
        whole, rest = self.whole_round(position), self.rest_of_round(position)
        total = {name: max(whole[name].updates, min(rest[name].updates, 1)) for name in whole}
        # Counted back from the end, so that earlier widths need not be known.
        return {name: total[name] - share.updates for name, share in rest.items()}, total

    def _turns(self, position: Position) -> Iterator[str]:
        """The sub-task of each update left in the round."""
        done, total = self._progress(position)
        name = position.open_update.subtask if position.open_update else None
        is_alone = len(total) == 1
        for _ in range(sum(total.values()) - sum(done.values())):
            name = name or next_due(done, total)
            yield name
            if not is_alone:
                done[name] += 1
                name = None

    def _rounds(self, position: Position, most: int) -> Leg | None:
        """Several at once. Where passes are alike, a sub-task's rounds have one of two lengths."""
        number, lengths = position.round, {}
        if position.epoch < len(self.update_freq):
            return None
        for name, lane in self.lanes(position).items():
            stream, count = self.streams[name], self.streams[name].passes.fixed_count
            is_regular = not stream.origin or stream.origin.round < number
            if not (
                count and is_regular and position.places[name] == Place(stream.start_of(number))
            ):
                return None
            batches = stream.exact_ratio * count
            lengths[name] = [lane._replace(batches=n) for n in (floor(batches), ceil(batches))]
            if any(own.batches and not own.share().updates for own in lengths[name]):
                return None  # One of the rounds may have to be refused.
        rounds = most // sum(long.share().updates for _, long in lengths.values())
        if rounds < 2:
            return None
        places, turns = self._places_before(number + rounds), {}
        for name, (short, long) in lengths.items():
            start, end = position.places[name].cursor, places[name].cursor
            longer = self.streams[name].passes.distance(start, end) - rounds * short.batches
            turns[name] = (rounds - longer) * short.share().updates + longer * long.share().updates
        before_last = position._replace(round=number + rounds - 1)
        if not self.updates_per_epoch:
            before_last = before_last._replace(epoch=before_last.round)
        return Leg(turns, self._moved(before_last, sum(turns.values()), None))

    def _places_after(self, position: Position, turns: Mapping[str, int]) -> dict[str, Place]:
        return {
            name: self._place(name, position, lane, lane.after(turns[name]))
            for name, lane in self.lanes(position).items()
        }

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
