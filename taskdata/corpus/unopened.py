"""The index of a long list that states its recordings' lengths, and so spares opening them.

A spread sample of the files is opened all the same: for their rate, to see whether the list can be
believed, and to notice other files under the same names. Each is checked when it is loaded.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from taskdata import keys
from taskdata.corpus import segments
from taskdata.corpus.arrays import NumbersWriter, by_pieces, concatenated, taken
from taskdata.corpus.columns import Contents, Strings
from taskdata.corpus.digests import digest_of, quick_digest
from taskdata.corpus.file_column import FILES_SAMPLED, sampled_rows
from taskdata.corpus.segments import (
    EXACT,
    FRAMES,
    HUNDREDTH,
    MILLISECONDS,
    ROUNDING,
    UNKNOWN,
    lasts_as_stated,
)
from taskdata.system import memory
from taskdata.system.memory import in_pieces, let_go, pieces
from taskdata.system.parallel import Pool

logger = logging.getLogger(__name__)

#: Of a list with up to so many rows, all files are opened.
MOST_OPENED = 4096
# A digest is not compared once one of its files is mended or lost, so there are several.
_DIGESTS = 4
LETTERS_COMPARED = 24
# What rounding to so many digits, or cutting them off, can take from a duration.
_SLACKS = (0.0, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0)
_LONGEST = 1e9


class _Reading(NamedTuple):
    """What a sample of its files shows of a list's times."""

    #: The unit of those that state none.
    unit: int
    are_segments: bool
    #: A whole file may be so many seconds longer than is stated.
    slack: float


def from_durations(
    address: str,
    paths: Strings,
    times: np.ndarray,
    channels: np.ndarray | None,
    are_segments: bool,
    probe: Callable[[np.ndarray], Contents],
) -> Contents | None:
    """A column of recordings from its rows' `StatedTimes`, or None if all must be opened.

    `probe` gives the column of some rows. `are_segments` is for a list that says so itself.
    """
    began = time.time_ns()
    if len(paths) <= MOST_OPENED:
        return None
    unstated, from_start, from_later = (NumbersWriter("q") for _ in range(3))
    for first, (starts, lengths, units) in _numbered(times):
        if (units == FRAMES).any() or (starts < 0).any():
            return None
        is_stated, is_later = _is_stated(lengths), starts > 0
        are_segments |= bool((units == EXACT).any() or (is_later & ~is_stated).any())
        unstated.extend(first + np.flatnonzero(~is_stated))
        from_start.extend(first + np.flatnonzero(is_stated & ~is_later))
        from_later.extend(first + np.flatnonzero(is_stated & is_later))
    if 2 * len(unstated) > len(paths):
        return None
    # Either kind of row may be rare, and each is evidence of its own.
    rare, common = sorted((from_start.pack(), from_later.pack()), key=len)
    share = min(len(rare), FILES_SAMPLED // 2)
    kinds = (rare, share), (common, FILES_SAMPLED - share)
    spread = (taken(rows, np.array(sampled_rows(len(rows), most), int)) for rows, most in kinds)
    sampled = probe(sample := np.sort(np.concatenate(list(spread))))
    if not (is_read := ~sampled["is_broken"]).any():
        return None
    frames, rates = sampled["headers"][is_read].T
    reading = _reading(taken(times, sample[is_read]), frames, rates, are_segments)
    if reading is None:
        logger.info("%s: some durations differ from their files', so all files are opened", address)
        return None
    distinct, counts = np.unique(rates, return_counts=True)
    others = unstated.pack()
    with Pool(1) as pool:
        tails = pool.submit(quick_digest, (name_tails(*piece).T for piece in paths.in_pieces()))
        contents = _stated(times, reading, int(distinct[counts.argmax()]))
        said = [contents["seconds" if reading.are_segments else "headers"]]
        if channels is not None:
            said.append(contents.setdefault("channels", channels))
        parts = [quick_digest(pieces(values)) for values in said]
    contents["fingerprint"] = keys.digest(tails.result(), repr(reading), *parts)
    heads = np.column_stack([sampled["bytes"], sampled["checksums"]]).tolist()
    known = zip(sample.tolist(), heads, is_read, strict=True)
    contents["digests"] = head_digests(sample.tolist(), {row: h for row, h, ok in known if ok})
    opened = [(sample, sampled)]
    if len(others):
        opened.append((others, own := probe(others)))
        contents["headers"] = _with_rows(contents["headers"], others, own["headers"])
        own_heads = (in_pieces(own[name]) for name in ("bytes", "checksums"))
        contents["fingerprint"] = keys.digest(contents["fingerprint"], *own_heads)
    return contents | _of_opened(opened, len(paths), began)


def name_tails(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A column for each path: its file's name, which stays when it moves, backwards and cut."""
    padded = np.concatenate([np.zeros(LETTERS_COMPARED, np.uint8), text])
    windows = np.lib.stride_tricks.sliding_window_view(padded, LETTERS_COMPARED)
    tails = np.ascontiguousarray(windows[ends][:, ::-1].T)
    is_inside, lengths = np.ones(len(ends), bool), (ends - starts).clip(0, 255).astype(np.uint8)
    for back, letters in enumerate(tails):
        is_inside &= (letters != ord("/")) & (lengths > back)
        letters *= is_inside
    return tails


def head_digests(sample: Collection[int], heads: Mapping[int, Sequence[int]]) -> dict[str, str]:
    """From the size and checksum of each sampled row that could be read."""
    digests: dict[str, str] = {}
    for group in range(_DIGESTS):
        if rows := [row for row in list(sample)[group::_DIGESTS] if row in heads]:
            own = np.array([heads[row] for row in rows], "<i8")
            digests |= digest_of(f"heads{group}", np.array(rows, "<i8"), own)
    return digests


def marks(count: int, rows: Collection[int] | np.ndarray) -> np.ndarray:
    """Whether each of `count` rows is one of `rows`."""
    marked = np.sort(np.fromiter(rows, np.int64))
    return _with_rows(np.broadcast_to(False, count), marked, np.ones(len(marked), bool))


def _is_stated(lengths: np.ndarray) -> np.ndarray:
    return (lengths > 0) & (lengths < _LONGEST)


def _numbered(times: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for number, piece in enumerate(pieces(times)):
        yield number * memory.ROWS_AT_ONCE, np.ascontiguousarray(piece.T)


def _seconds(times: np.ndarray, unit: int) -> tuple[np.ndarray, np.ndarray]:
    starts, lengths, units = times.T
    is_in_ms = (units == MILLISECONDS) | ((units == UNKNOWN) & (unit == MILLISECONDS))
    per_second = np.where(is_in_ms, 1000, 1) if is_in_ms.any() else 1
    return np.fmax(starts, 0) / per_second, np.fmin(lengths, math.inf) / per_second


def _reading(
    times: np.ndarray, frames: np.ndarray, rates: np.ndarray, are_segments: bool
) -> _Reading | None:
    """Only one that fits every file. `segments.seconds_of` settles all other cases."""
    whole = frames / rates

    def slack_for(lengths: np.ndarray, rows: np.ndarray | slice) -> float:
        excess = ((frames - np.rint(lengths * rates) - 0.5) / rates)[rows].max(initial=0)
        return next((slack for slack in _SLACKS if slack >= excess), math.inf)

    for unit in () if are_segments else (segments.SECONDS, MILLISECONDS):
        starts, lengths = _seconds(times, unit)
        slack = slack_for(lengths, slice(None))
        is_coarse = np.isnan(times[:, 0]).all() and not (lengths % 1).any()
        if not (fits := lasts_as_stated(whole, lengths)).all() and is_coarse:
            fits = lasts_as_stated(whole, lengths, slack := max(slack, 0.5))
        # A clip may give its times in the recording that it was cut from.
        is_cut = (starts > 0) & (starts + lengths < whole + HUNDREDTH)
        if fits.all() and not is_cut.any() and slack < math.inf:
            return _Reading(unit, False, slack)
    starts, lengths = _seconds(times, segments.SECONDS)
    if not (are_segments or starts.any()) or (starts + lengths > whole + ROUNDING).any():
        return None
    is_all = (starts == 0) & (whole - lengths < np.where(times[:, 2] == EXACT, HUNDREDTH, ROUNDING))
    return _Reading(segments.SECONDS, True, slack_for(lengths, is_all))


def _stated(times: np.ndarray, reading: _Reading, rate: int) -> Contents:
    """A segment's file is taken to end with it."""

    def headers_of(piece: np.ndarray) -> np.ndarray:
        starts, lengths = _seconds(piece, reading.unit)
        frames = np.rint(lengths.clip(0, _LONGEST) * rate)
        if reading.are_segments:
            frames += np.rint(starts.clip(0, _LONGEST) * rate)
        return np.column_stack([frames.astype(np.int64), np.full(len(piece), rate)])

    contents = {"headers": by_pieces(headers_of, times), "slack": reading.slack}
    if reading.are_segments:
        contents["seconds"] = by_pieces(lambda t: np.column_stack(_seconds(t, reading.unit)), times)
    return contents


def _with_rows(values: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """With `others` in place of these rows, which are in order. No numbers stand for zeros."""

    def changed() -> Iterator[np.ndarray]:
        first = 0
        for piece in map(np.array, pieces(values)):
            low, high = rows.searchsorted([first, first + len(piece)])
            piece[rows[low:high] - first] = others[low:high] if others.size else 0
            first += len(piece)
            let_go(rows)
            let_go(others)
            yield piece

    return concatenated(changed())


def _of_opened(opened: list[tuple[np.ndarray, Contents]], count: int, began: int) -> Contents:
    order = (rows := np.concatenate([rows for rows, _ in opened])).argsort()
    rows, known = (
        rows[order],
        {
            name: taken(concatenated(own[name] for _, own in opened), order)
            for name in ("bytes", "checksums", "stamps", "is_broken")
        },
    )
    return known | {
        "probed_rows": rows,
        "is_broken": marks(count, rows[known["is_broken"]]),
        # A file server's clock may be ahead of ours.
        "indexed_at": int(known["stamps"][:, -1].max(initial=began)),
    }
