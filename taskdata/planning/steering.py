"""Goes on from a saved position under a mix that may have changed since."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from taskdata.planning.passes import Cursor
from taskdata.planning.schedule import Origin, Place, Position, Schedule, Stream, Tally
from taskdata.planning.shares import ShareSchedule


class Amount(NamedTuple):
    """How much of a sub-task a mix has: a "ratio" or a "share"."""

    kind: str
    value: float

    def __str__(self) -> str:
        if self.kind == "share":
            return f"{self.value * 100:.3g}% of the updates"
        return f"ratio {self.value:g}"


def mix_of(schedule: Schedule, updates: int) -> dict[str, Amount]:
    """The mix once this many updates are made."""
    if isinstance(schedule, ShareSchedule):
        return {name: Amount("share", s) for name, s in schedule.phase(updates).shares.items()}
    return {name: Amount("ratio", float(s.ratio)) for name, s in schedule.streams.items()}


def mixes_from(schedule: Schedule, updates: int) -> list[dict[str, Any]]:
    """As JSON, the mix once this many updates are made, and each later one."""
    phases = schedule.phases if isinstance(schedule, ShareSchedule) else ()
    return [
        {
            "update": after + 1,
            "shares" if phases else "ratios": {
                name: amount.value for name, amount in mix_of(schedule, after).items()
            },
        }
        for after in (updates, *(phase.after for phase in phases if phase.after > updates))
    ]


def describe_mix(mix: Mapping[str, Any]) -> str:
    """Of one of `mixes_from`."""
    if "shares" in mix:
        parts = [f"{name} {share * 100:.3g}%" for name, share in mix["shares"].items()]
    else:
        parts = [f"{name} at ratio {ratio:g}" for name, ratio in mix["ratios"].items()]
    return f"From update {mix['update']:,}: {', '.join(parts)}"


def describe_changes(was: Mapping[str, Amount], now: Mapping[str, Amount]) -> list[str]:
    changes = [f'"{name}" is dropped' for name in was if name not in now]
    for name, amount in now.items():
        if name not in was:
            changes.append(f'"{name}" is added with {amount}')
        elif was[name].kind != amount.kind or not math.isclose(was[name].value, amount.value):
            changes.append(f'"{name}" had {was[name]} and now has {amount}')
    return changes


def steer(
    schedule: Schedule,
    position: Position,
    was: Mapping[str, Amount],
    origins: Mapping[str, Origin],
) -> tuple[Schedule, Position]:
    """The new mix starts here. Each sub-task keeps its place, and a new one has its first."""
    places = {name: position.places.get(name, Place(Cursor(0, 0))) for name in schedule.streams}
    if isinstance(schedule, ShareSchedule):
        tally = Tally(position.tally.updates, schedule.no_turns())
        return schedule, position._replace(places=places, tally=tally)
    number = position.round if schedule.updates_per_epoch else position.epoch
    new = {}
    for name, stream in schedule.streams.items():
        before = None
        if name in was and was[name].kind == "ratio":
            before = replace(stream, ratio=was[name].value, origin=origins.get(name))
        new[name] = _origin(stream, before, places[name], number)
    return with_origins(schedule, new), position._replace(round=number, places=places)


def with_origins(schedule: Schedule, origins: Mapping[str, Origin]) -> Schedule:
    streams = {name: replace(s, origin=origins.get(name)) for name, s in schedule.streams.items()}
    return replace(schedule, streams=streams)


def _origin(stream: Stream, before: Stream | None, place: Place, number: int) -> Origin:
    """The round has `ratio` passes, and those that it has made so far count."""
    cursor, passes = place.cursor, stream.passes

    def passes_at(at: Cursor) -> Fraction:
        return at.pass_number + Fraction(at.batch, passes.count(at.pass_number))

    began = passes_at(cursor) if before is None else before.passes_by(number - 1)
    if before is not None and before.ratio == stream.ratio:
        return Origin(number, cursor, began, before.passes_by(number))
    end = began + stream.exact_ratio
    least = passes_at(passes.advance(cursor, place.group.size if place.group else 0))
    if stream.exact_ratio.denominator == 1:  # So that later rounds are whole passes again.
        end, least = Fraction(math.floor(end)), Fraction(math.ceil(least))
    return Origin(number, cursor, began, max(end, least))


def describe_epoch(schedule: Schedule, position: Position, counts: Mapping[str, int]) -> list[str]:
    """A line for each sub-task about what comes next, and one for each later change of shares."""
    parts, made = {}, position.tally.updates
    if isinstance(schedule, ShareSchedule):
        for name, amount in mix_of(schedule, made).items():
            count = schedule.streams[name].passes.count(0)
            parts[name] = f"a pass has {count:,} batches, and it gets {amount}"
    else:
        whole = "a round of its passes" if schedule.updates_per_epoch else f"epoch {position.epoch}"
        if any(s.origin and s.origin.round == position.round for s in schedule.streams.values()):
            whole = f"since the mix changed, {whole}"
        for name, share in schedule.whole_round(position).items():
            parts[name] = (
                f"{whole} has {share.batches:,} batches and {share.fillers:,} fillers in "
                f"{share.updates:,} updates"
            )
    later = list(map(describe_mix, mixes_from(schedule, made)[1:]))
    return [f"{n}: {counts[n]:,} samples; {part}" for n, part in parts.items()] + later
