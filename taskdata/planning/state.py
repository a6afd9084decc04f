"""A position as small, versioned JSON, with what is needed to refuse it for other data."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from taskdata.errors import StateError, require_version
from taskdata.planning.grouping import EchoGroup
from taskdata.planning.passes import Cursor
from taskdata.planning.schedule import (
    MAX_RATIO,
    OpenUpdate,
    Origin,
    Place,
    Position,
    Schedule,
    Tally,
)
from taskdata.planning.shares import ShareSchedule
from taskdata.planning.steering import Amount, describe_changes, mix_of, steer, with_origins

FORMAT_VERSION = 2
#: All that a state has. torch.distributed.checkpoint loads only the keys that a new iterator has,
#: and refuses a checkpoint that lacks one. So they never vary, and version 1 has them too.
FIXED_KEYS = frozenset({"version", "epoch", "updates_in_epoch", "round"})
#: From a sub-task and its part of a state.
IsSameData = Callable[[str, Mapping[str, Any]], bool]


class Restored(NamedTuple):
    """A `position` means something only in this `schedule`. `changes` are those of the mix."""

    schedule: Schedule
    position: Position
    changes: list[str]
    #: By sub-task. Unlike its `settings`, these do not bear on the order, and may change.
    lasting: dict[str, dict[str, Any]]


def save_position(
    position: Position,
    schedule: Schedule,
    fingerprints: Mapping[str, str],
    lasting: Mapping[str, Mapping[str, Any]],
    digests: Mapping[str, str],
) -> dict[str, Any]:
    has_shares, subtasks = isinstance(schedule, ShareSchedule), {}
    for name, amount in mix_of(schedule, position.tally.updates).items():
        stream = schedule.streams[name]
        subtasks[name] = {
            **_saved_place(position.places[name]),
            amount.kind: amount.value,
            **({"turns": position.tally.turns[name]} if has_shares else {}),
            **({"origin": _saved_origin(stream.origin)} if stream.origin else {}),
            "fingerprint": fingerprints[name],
            **({"digests": digests[name]} if digests.get(name) else {}),
            "settings": dict(stream.settings),
            **({"lasting": dict(lasting[name])} if lasting.get(name) else {}),
        }
    opened = position.open_update
    within_round = {
        "round": position.round,
        **({"updates": position.tally.updates} if has_shares else {}),
        "open_update": opened
        and {**opened._asdict(), "cut_short": _saved_place(schedule.cut_short(position))},
        "subtasks": subtasks,
        **({"dropped": dict(schedule.dropped)} if schedule.dropped else {}),
    }
    return {
        "version": FORMAT_VERSION,
        "epoch": position.epoch,
        "updates_in_epoch": position.updates,
        "round": json.dumps(within_round),
    }


def unpacked(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """In the form of version 1, which has the entries of the text `round` as keys of its own."""
    require_version("The iterator state", state["version"], FORMAT_VERSION)
    return state if state["version"] == 1 else {**state, **json.loads(state["round"]), "version": 1}


def restore_position(
    state: Mapping[str, Any],
    schedule: Schedule,
    is_same_data: IsSameData,
    updates: int | None = None,
) -> Restored:
    """`updates` is how many the run has made, if the caller knows."""
    try:
        return _restore(unpacked(state), schedule, is_same_data, updates)
    except StateError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise StateError(
            f"The iterator state is damaged: {cause}. Pass what state_dict() returned."
        ) from None


def saved_mix(state: Mapping[str, Any]) -> dict[str, Amount]:
    kind = "share" if "updates" in state else "ratio"
    mix = {name: Amount(kind, saved[kind]) for name, saved in state["subtasks"].items()}
    for amount in mix.values():
        if type(amount.value) not in (int, float) or not 0 <= amount.value <= MAX_RATIO:
            raise ValueError(f"{kind} is {amount.value!r}")
    return mix


def _restore(
    state: Mapping[str, Any],
    schedule: Schedule,
    is_same_data: IsSameData,
    updates: int | None,
) -> Restored:
    saved = {**state.get("dropped", {}), **state["subtasks"]}
    _refuse_other_data(saved, schedule, is_same_data)
    position, was = _read_position(state, saved, schedule, updates), saved_mix(state)
    origins = {name: _read_origin(own["origin"]) for name, own in saved.items() if "origin" in own}
    if changes := describe_changes(was, mix_of(schedule, position.tally.updates)):
        position = _cut_short(position, state)
        places = position.places
        schedule, position = steer(schedule, position, was, origins)
    else:
        schedule, places = with_origins(schedule, origins), position.places
        position = position._replace(places={name: places[name] for name in schedule.streams})
    _require_possible(position, schedule)
    if position.open_update and not schedule.can_finish(position):
        position = _cut_short(position, state)
        _require_possible(position, schedule)
        position = schedule.settled(position)
    elif changes or (isinstance(schedule, ShareSchedule) and not position.open_update):
        position = schedule.settled(position)
    kept = "fingerprint", "digests", "settings", "lasting"
    dropped = {
        name: {**_saved_place(places[name]), **{key: own[key] for key in kept if key in own}}
        for name, own in saved.items()
        if name not in schedule.streams
    }
    lasting = {name: dict(own.get("lasting", {})) for name, own in saved.items()}
    return Restored(replace(schedule, dropped=dropped), position, changes, lasting)


def _cut_short(position: Position, state: Mapping[str, Any]) -> Position:
    """With its open update, if it has one, counted as made."""
    if position.open_update is None:
        return position
    name, (made, turns) = position.open_update.subtask, position.tally
    return position._replace(
        updates=position.updates + 1,
        places={**position.places, name: _read_place(state["open_update"]["cut_short"])},
        open_update=None,
        tally=Tally(made + 1, {**turns, name: turns[name] + 1}),
    )


def _refuse_other_data(
    saved: Mapping[str, Any], schedule: Schedule, is_same_data: IsSameData
) -> None:
    streams, changes = schedule.streams, []
    is_evaluation = any(stream.settings.get("evaluation") for stream in streams.values())
    # With no sub-task in common, it is the position of another run.
    if is_evaluation or not saved.keys() & streams.keys():
        changes += [f'"{name}" is gone or off' for name in saved if name not in streams]
        changes += [f'"{name}" is new' for name in streams if name not in saved]
    for name in (name for name in streams if name in saved):
        if not is_same_data(name, saved[name]):
            changes.append(f'the data of "{name}" has changed')
        for key in {**streams[name].settings, **saved[name]["settings"]}:
            was, now = saved[name]["settings"].get(key), streams[name].settings.get(key)
            if was != now:
                changes.append(f'"{name}" had {key}={was} and now has {now}')
    if changes:
        raise StateError(
            f"The saved position does not fit: {'; '.join(changes)}. "
            "Undo that to go on, or start the data afresh."
        )


def _saved_place(place: Place) -> dict[str, Any]:
    group = {"echo_group": place.group._asdict()} if place.group else {}
    return {"pass": place.cursor.pass_number, "batch": place.cursor.batch, **group}


def _saved_origin(origin: Origin) -> dict[str, Any]:
    return {
        "round": origin.round,
        **_saved_place(Place(origin.cursor)),
        "began": list(origin.began.as_integer_ratio()),
        "end": list(origin.end.as_integer_ratio()),
    }


def _read_position(
    state: Mapping[str, Any], saved: Mapping[str, Any], schedule: Schedule, made: int | None
) -> Position:
    opened = state["open_update"]
    if opened is not None:
        opened = OpenUpdate(opened["subtask"], _count(opened, "width"), _count(opened, "delivered"))
        if not 0 < opened.delivered < opened.width or opened.subtask not in state["subtasks"]:
            raise ValueError("its open update is impossible")
    epoch, updates = _count(state, "epoch", 1), _count(state, "updates_in_epoch")
    number, length = _count(state, "round", 1), schedule.updates_per_epoch
    has_shares = "updates" in state
    if updates >= length if length else not has_shares and number != epoch:
        raise ValueError(f"its place is not in epoch {epoch}")
    if made is None and has_shares:
        made = _count(state, "updates")
    elif made is None and isinstance(schedule, ShareSchedule):
        made = (epoch - 1) * schedule.updates_in(epoch) + updates  # Ratios keep no count.
    turns = {n: _count(own, "turns") if has_shares else 0 for n, own in state["subtasks"].items()}
    places = {name: _read_place(own) for name, own in saved.items()}
    return Position(epoch, updates, number, places, opened, Tally(made or 0, turns))


def _read_place(saved: Mapping[str, Any]) -> Place:
    group = saved.get("echo_group")
    return Place(
        Cursor(_count(saved, "pass"), _count(saved, "batch")),
        group and EchoGroup(*(_count(group, name, 1) for name in EchoGroup._fields)),
    )


def _read_origin(saved: Mapping[str, Any]) -> Origin:
    began, end = (
        Fraction(_count(pair, 0), _count(pair, 1, 1))
        for pair in (dict(enumerate(saved[key])) for key in ("began", "end"))
    )
    cursor = _read_place(saved).cursor
    if not (began <= end <= began + 2 * MAX_RATIO and began < cursor.pass_number + 1):
        raise ValueError("the start of its mix is impossible")
    return Origin(_count(saved, "round", 1), cursor, began, end)


def _count(fields: Mapping[Any, Any], name: str | int, least: int = 0) -> int:
    if type(fields[name]) is not int or fields[name] < least:
        raise ValueError(f"{name} is {fields[name]!r}")
    return fields[name]


def _require_possible(position: Position, schedule: Schedule) -> None:
    for name, stream in schedule.streams.items():
        cursor, group = position.places[name]
        if cursor.batch and cursor.batch >= stream.passes.count(cursor.pass_number):
            raise ValueError(f'"{name}" has no batch {cursor.batch}')
        if group and (
            stream.echo == 1
            or group.size > group.width
            or group.progress >= group.size * stream.echo
        ):
            raise ValueError(f'the echo of "{name}" is impossible')
        if isinstance(schedule, ShareSchedule):
            continue
        number, opened = position.round, position.open_update
        is_inside = (not stream.origin or stream.origin.round <= number) and (
            stream.start_of(number) <= cursor <= stream.end_of(number)
        )
        needed = group.size if group else int(bool(opened and opened.subtask == name))
        if not is_inside or stream.passes.distance(cursor, stream.end_of(number)) < needed:
            raise ValueError(f'the place of "{name}" is not in epoch {position.epoch}')
