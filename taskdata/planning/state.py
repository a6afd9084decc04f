"""A position as small, versioned JSON, with what is needed to refuse it for other data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from taskdata.errors import StateError
from taskdata.planning.grouping import EchoGroup
from taskdata.planning.passes import Cursor
from taskdata.planning.schedule import OpenUpdate, Place, Position, Schedule

FORMAT_VERSION = 1


def save_position(
    position: Position, schedule: Schedule, fingerprints: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "epoch": position.epoch,
        "updates_in_epoch": position.updates,
        "round": position.round,
        "open_update": position.open_update._asdict() if position.open_update else None,
        "subtasks": {
            name: {
                "pass": cursor.pass_number,
                "batch": cursor.batch,
                **({"echo_group": group._asdict()} if group else {}),
                "fingerprint": fingerprints[name],
                "settings": dict(schedule.streams[name].settings),
            }
            for name, (cursor, group) in position.places.items()
        },
    }


def restore_position(
    state: Mapping[str, Any], schedule: Schedule, fingerprints: Mapping[str, str]
) -> Position:
    try:
        if state["version"] != FORMAT_VERSION:
            raise StateError(
                f"The iterator state has version {state['version']!r}, and this taskdata reads "
                f"version {FORMAT_VERSION}. Upgrade taskdata."
            )
        _refuse_other_data(state["subtasks"], schedule, fingerprints)
        position = _read_position(state)
        _require_inside_epoch(position, schedule)
    except StateError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise StateError(
            f"The iterator state is damaged: {cause}. Pass what state_dict() returned."
        ) from None
    return schedule.regroup(position)


def _refuse_other_data(
    saved: Mapping[str, Any], schedule: Schedule, fingerprints: Mapping[str, str]
) -> None:
    changes = [f'"{name}" is gone or off' for name in saved if name not in schedule.streams]
    for name, stream in schedule.streams.items():
        if name not in saved:
            changes.append(f'"{name}" is new')
            continue
        if saved[name]["fingerprint"] != fingerprints[name]:
            changes.append(f'the data of "{name}" has changed')
        for key in {**stream.settings, **saved[name]["settings"]}:
            if (was := saved[name]["settings"].get(key)) != (now := stream.settings.get(key)):
                changes.append(f'"{name}" had {key}={was} and now has {now}')
    if changes:
        raise StateError(
            f"The saved position does not fit: {'; '.join(changes)}. "
            "Undo that to go on, or start the data afresh."
        )


def _read_position(state: Mapping[str, Any]) -> Position:
    places = {}
    for name, saved in state["subtasks"].items():
        group = saved.get("echo_group")
        places[name] = Place(
            Cursor(_count(saved, "pass"), _count(saved, "batch")),
            group and EchoGroup(_count(group, "width", 1), _count(group, "progress", 1)),
        )
    opened = state["open_update"]
    if opened is not None:
        opened = OpenUpdate(opened["subtask"], _count(opened, "width"), _count(opened, "delivered"))
    epoch, updates = _count(state, "epoch", 1), _count(state, "updates_in_epoch")
    return Position(epoch, updates, _count(state, "round", 1), places, opened)


def _count(fields: Mapping[str, Any], name: str, least: int = 0) -> int:
    if type(fields[name]) is not int or fields[name] < least:
        raise ValueError(f"{name} is {fields[name]!r}")
    return fields[name]


def _require_inside_epoch(position: Position, schedule: Schedule) -> None:
    length = schedule.updates_per_epoch
    if position.updates >= length if length else position.round != position.epoch:
        raise ValueError(f"its place is not in epoch {position.epoch}")
    left = {}
    for name, stream in schedule.streams.items():
        (cursor, group), end = position.places[name], stream.end_of(position.round)
        inside = stream.end_of(position.round - 1) <= cursor <= end
        if not inside or stream.passes.advance(cursor, 0) != cursor:
            raise ValueError(f'the place of "{name}" is not in epoch {position.epoch}')
        left[name] = stream.passes.distance(cursor, end)
        if group and (
            stream.echo == 1 or group.progress >= min(group.width, left[name]) * stream.echo
        ):
            raise ValueError(f'the echo of "{name}" is impossible')
    opened = position.open_update
    if opened and not (0 < opened.delivered < opened.width and left[opened.subtask]):
        raise ValueError("its open update is impossible")
