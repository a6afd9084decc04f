"""How a sub-task's batches fall into updates, and how a run's place among them is told.

Batches are taken `width` at a time, and each such group is delivered `echo` times, as that many
updates. So a batch keeps its slot, and its rank, through all of its echoes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from taskdata.planning.passes import Cursor


class EchoGroup(NamedTuple):
    """`size` batches, cut for updates of `width`, with `progress` of their deliveries made."""

    size: int
    width: int
    progress: int


class Totals(NamedTuple):
    """What a sub-task has in a round, or in the rest of one. Each echo counts as a batch."""

    batches: int
    updates: int
    fillers: int
    dropped: int


class Lane(NamedTuple):
    """What a sub-task has left: `batches`, counting those of a `group` that has begun."""

    batches: int
    group: EchoGroup | None
    width: int
    echo: int
    skip_remainder: bool

    def totals(self) -> Totals:
        updates, batches, deliveries = 0, self.batches, self.batches * self.echo
        if self.group:
            size, _, updates = self._open_group(self.group)
            batches, deliveries = batches - size, deliveries - self.group.progress
        groups, remainder = divmod(batches, self.width)
        dropped = remainder * self.echo if self.skip_remainder else 0
        updates += (groups + bool(remainder and not dropped)) * self.echo
        return Totals(deliveries, updates, updates * self.width - deliveries + dropped, dropped)

    def next(self) -> tuple[int, int, int]:
        """The next update's group size, its first delivery in that group, and how many it has."""
        if self.group is None:
            size = min(self.width, self.batches)
            return size, 0, size
        size, step, _ = self._open_group(self.group)
        return size, self.group.progress, min(step, size * self.echo - self.group.progress)

    def after(self, updates: int) -> Lane:
        batches, group, width, echo, skip_remainder = self
        if group:
            size, step, left = self._open_group(group)
            if updates < left:
                return self._replace(group=group._replace(progress=group.progress + updates * step))
            batches, updates = batches - size, updates - left
        batches, echoes = max(batches - updates // echo * width, 0), updates % echo
        size = min(width, batches)
        group = EchoGroup(size, width, echoes * size) if echoes else None
        return Lane(batches, group, width, echo, skip_remainder)

    def after_part(self, delivered: int) -> Lane:
        """After an update that was cut short at this many batches."""
        size, first, real = self.next()
        if delivered >= real:
            return self.after(1)
        if self.echo == 1:  # Nothing ties the rest of the group together.
            return self._replace(batches=self.batches - delivered)
        width = self.group.width if self.group else self.width
        return self._replace(group=EchoGroup(size, width, first + delivered))

    def _open_group(self, group: EchoGroup) -> tuple[int, int, int]:
        """Its size, the deliveries in each update, and the updates left.

        At another width, what is left of it is regrouped.
        """
        step = group.size if group.width == self.width else self.width
        return group.size, step, -(-(group.size * self.echo - group.progress) // step)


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
    #: What is fetched early for this batch stays in memory only as long as this does.
    held: object = None
