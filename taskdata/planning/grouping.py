"""How what one sub-task has left of a round falls into updates.

Its batches are taken `width` at a time, and each such group is delivered `echo` times, as that many
updates. So a batch keeps its slot, and its rank, through all of its echoes.
"""

from __future__ import annotations

from typing import NamedTuple


class EchoGroup(NamedTuple):
    """`size` batches, cut for updates of `width`, with `progress` of their deliveries made."""

    size: int
    width: int
    progress: int


class Share(NamedTuple):
    """What a sub-task has in a round, or in the rest of one. Each echo counts as a batch."""

    batches: int
    updates: int
    fillers: int
    dropped: int


class Lane(NamedTuple):
    """`batches` are left, counting those of the `group` that has begun, if one has."""

    batches: int
    group: EchoGroup | None
    width: int
    echo: int
    skip_remainder: bool

    def share(self) -> Share:
        updates, batches, deliveries = 0, self.batches, self.batches * self.echo
        if self.group:
            size, _, updates = self._open_group(self.group)
            batches, deliveries = batches - size, deliveries - self.group.progress
        groups, remainder = divmod(batches, self.width)
        dropped = remainder * self.echo if self.skip_remainder else 0
        updates += (groups + bool(remainder and not dropped)) * self.echo
        return Share(deliveries, updates, updates * self.width - deliveries + dropped, dropped)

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
        size = group.size
        step = size if group.width == self.width else self.width
        return size, step, -(-(size * self.echo - group.progress) // step)
