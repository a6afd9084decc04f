"""From the times that a list states, in any unit, to the seconds of its rows' segments."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from taskdata.corpus.file_column import FileColumn
from taskdata.errors import DataError

#: Units, by how many make a second. A frame depends on its file, and `EXACT` is in seconds too.
UNKNOWN, SECONDS, MILLISECONDS, FRAMES, EXACT = 0, 1, 1000, -1, -2
_UNITS = {"": UNKNOWN, "ms": MILLISECONDS, "fr": FRAMES, "sa": FRAMES, "se": SECONDS, "s": SECONDS}
#: Manifests round their times, so a segment may pass its recording's end by this many seconds.
ROUNDING = 0.1
#: A segment that lacks less of its recording is all of it.
HUNDREDTH = 0.011
_SHORTEST_LIKELY = 0.1
_TIME_COLUMN = re.compile(
    r"(?:seg|segment|audio|clip|utt|utterance|time|t|(sample|frame))?"
    r"(?:(?P<start>offset|start|begin|onset)|(?P<end>end|stop)|(?P<duration>duration|dur))"
    r"(?:time)?(s|secs?|seconds?|ms|samples?|frames?)?"
)
_ROLES = ("start", "end", "duration")
_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:\.\d*)?)")


class StatedTimes(NamedTuple):
    """In the manifest's own unit. NaN where it does not say."""

    start: float
    length: float
    unit: int = UNKNOWN


def has_time(extensions: Collection[str]) -> bool:
    return ".wav" in extensions or ".mp4" in extensions


@lru_cache(64)
def time_columns(names: tuple[str, ...]) -> dict[str, str]:
    """The names of the columns "start", "end" and "duration", where there are such."""
    found = {name: _match(name) for name in names}
    columns = {role: name for name, m in found.items() if m for role in _ROLES if m[role]}
    by_name = {name.lower(): name for name in found}
    if "onset" in by_name and "offset" in by_name:  # As sound events have them.
        columns.update(start=by_name["onset"], end=by_name["offset"])
    return columns


def stated_times(record: Mapping[str, Any]) -> StatedTimes | None:
    if not (columns := time_columns(tuple(record))):
        return None
    start, end, duration = (
        time_in(record.get(columns[role])) if role in columns else math.nan for role in _ROLES
    )
    units = {role: unit_of(name) for role, name in columns.items()}
    unit = units.get("start") or units.get("end") or units.get("duration") or UNKNOWN
    if end > 0:
        if is_unreadable(record.get(columns.get("start", ""))):
            return StatedTimes(-1.0, end, EXACT)  # Outside its recording, and so a broken sample.
        start = start if start > 0 else 0.0
        if not (units.get("start") or units["end"]):
            # As in SpeechBrain's tables, whose start and stop are frames, and duration is seconds.
            ratio = round((end - start) / duration, -2) if 0 < duration < end < math.inf else 0
            unit = MILLISECONDS if ratio == 1000 else FRAMES if ratio > 4000 else UNKNOWN
        return StatedTimes(start, end - start, unit)
    return StatedTimes(start, duration if duration > 0 else math.nan, unit)


def stated_columns(columns: Mapping[str, str], cells: Callable[[str], np.ndarray]) -> np.ndarray:
    """`stated_times` of many rows with these `time_columns`. `cells` gives one's numbers."""
    given = {role: cells(name) for role, name in columns.items()}
    absent = np.full(len(next(iter(given.values()))), math.nan)
    start, end, duration = (given.get(role, absent) for role in _ROLES)
    units = {role: unit_of(name) for role, name in columns.items()}
    unit = units.get("start") or units.get("end") or units.get("duration") or UNKNOWN
    times = np.empty((len(absent), 3))
    times[:, 0], times[:, 1], times[:, 2] = start, np.where(duration > 0, duration, math.nan), unit
    if (has_end := end > 0).any():
        start, end, duration = np.fmax(start[has_end], 0), end[has_end], duration[has_end]
        with np.errstate(all="ignore"):
            times[has_end, 0], times[has_end, 1] = start, end - start
            is_told = (duration > 0) & (duration < end) & (end < math.inf)
            ratio = np.where(is_told, ((end - start) / duration).round(-2), 0)
        if not (units.get("start") or units["end"]):
            times[has_end, 2] = np.select([ratio == 1000, ratio > 4000], [MILLISECONDS, FRAMES])
    return times


def seconds_of(
    stated: np.ndarray, files: FileColumn, is_sound: bool, address: str, are_segments: bool
) -> np.ndarray | None:
    """Each row's start and duration from its `StatedTimes`, or None if all are whole files.

    Unless the list says that they `are_segments`, any unit will do that makes them all whole.
    """
    times, is_exact = stated[:, :2], stated[:, 2] == EXACT
    keys = np.fromiter(map(hash, map(files.address, range(len(files)))), np.int64, len(files))
    _, firsts, namesakes = np.unique(keys, return_index=True, return_inverse=True)
    others = times[firsts[namesakes]]
    differs = ((times != others) & ~(np.isnan(times) & np.isnan(others))).any(axis=1)
    is_cut = is_exact | np.isin(namesakes, namesakes[differs])
    headers = files.contents["headers"]
    frames, rates = headers.T if is_sound and headers.shape[1] == 2 else np.zeros((2, len(files)))
    whole = frames / np.where(rates > 0, rates, np.nan)  # Broken files are reported elsewhere.
    readings = [times / np.reshape(n, (-1, 1)) for n in (1, 1000, np.maximum(rates, 1))]
    are_segments = are_segments or bool(is_cut.any())
    if not are_segments and not all(_are_parts(own, times, whole).any() for own in readings):
        return None
    units = stated[:, 2:]
    is_stated = [np.isin(units, (SECONDS, EXACT)), units == MILLISECONDS, units == FRAMES]
    is_open = (units[:, 0] == UNKNOWN) & (whole > 0) & ~np.isnan(times).all(axis=1)
    likeliest = _likeliest([own[is_open] for own in readings], whole[is_open], address)
    seconds = np.select(is_stated, readings, readings[likeliest])
    starts = np.nan_to_num(seconds[:, 0], posinf=math.inf)
    lengths = np.nan_to_num(seconds[:, 1], nan=math.inf)
    is_all = (starts == 0) & ((lengths == math.inf) | (abs(lengths - whole) < HUNDREDTH))
    is_cut |= (starts > 0) & (starts + lengths < whole + HUNDREDTH)
    is_part = np.where(is_cut, ~is_all, _are_parts(seconds, times, whole))
    return np.where(is_part[:, None], np.column_stack([starts, lengths]), (0, math.inf))


def lasts_as_stated(seconds: Any, stated: Any, slack: float = 0.0) -> Any:
    """Whether whole files do. Decoders disagree on the length of a lossy one."""
    return abs(seconds - stated) <= (1.0 if slack > ROUNDING else ROUNDING) + 0.01 * seconds


def _are_parts(seconds: np.ndarray, stated: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A clip may give its times in the recording that it was cut from."""
    (starts, spans), lengths = seconds.T, stated[~np.isnan(stated[:, 1]), 1]
    rounding = 1.0 if np.isnan(starts).all() and (lengths == lengths.round()).all() else 0.1
    slack = rounding + 0.01 * whole
    is_other_unit = (spans > 1.25 * whole + slack) & ~np.isnan(starts)
    return (spans < whole - slack) | is_other_unit | ((starts > 0) & np.isnan(spans))


def _likeliest(readings: list[np.ndarray], whole: np.ndarray, address: str) -> int:
    """Of seconds, milliseconds and frames, the first in which most rows fit their files."""

    def fit(seconds: np.ndarray) -> bool:
        is_inside = np.nansum(seconds, axis=1) <= 1.01 * whole + 0.1
        is_clip = lasts_as_stated(whole, seconds[:, 1])
        return bool(2 * np.count_nonzero(is_inside | is_clip) > len(whole))

    has_fractions = (np.nan_to_num(readings[0]) % 1).any()
    best = 0 if has_fractions else next((n for n, own in enumerate(readings) if fit(own)), 0)
    # What fits as milliseconds also fits as frames, but then uses only each recording's start.
    is_early = best == 1 and (np.nansum(readings[1], axis=1) < whole / 2).all()
    if is_early and (readings[2][:, 1] >= _SHORTEST_LIKELY).all():
        raise DataError(
            f"{address}: its times may be milliseconds or frames. Name the columns start_ms and "
            "end_ms, or start_frame and end_frame."
        )
    return best


def _match(name: str) -> re.Match[str] | None:
    return _TIME_COLUMN.fullmatch(re.sub(r"[\W_]", "", name.lower()))


@lru_cache(64)
def unit_of(name: str) -> int:
    words = match.groups("") if (match := _match(name)) else [""]
    return _UNITS[(words[-1] or words[0])[:2]]


def is_unreadable(cell: Any) -> bool:
    """Whether it holds something other than a time, such as a spreadsheet's error."""
    return str(cell or "").strip().lower() not in ("", "nan") and math.isnan(time_in(cell))


def time_in(cell: Any) -> float:
    if clock := _CLOCK.fullmatch(str(cell)):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return math.nan
