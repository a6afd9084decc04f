"""Counts the frames of an MP3 stream, whose header may be missing or wrong."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from taskdata.errors import DataError

_FRAME_START = re.compile(rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xeb]")  # Layers II and III.
_RATES = (44_100, 48_000, 32_000)
_KILOBITS = {
    "MPEG-1 II": (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    "MPEG-1 III": (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    "later": (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_FRAMES_IN_A_ROW = 3  # Fewer turn up by chance in tags and in other formats.


class Summary(NamedTuple):
    """What the encoder says in a Xing or Info frame, which is not among the `frames`."""

    frames: int
    bytes: int | None


class _Frame(NamedTuple):
    bytes: int
    samples: int
    rate: int


def find_start(data: bytes, place: int = 0) -> int | None:
    """Where frames follow each other, as far as `data` goes."""
    for found in _FRAME_START.finditer(data, place):
        end, count = found.start(), 0
        while count < _FRAMES_IN_A_ROW and (frame := _frame(data[end : end + 3])):
            end, count = end + frame.bytes, count + 1
        opens_data = found.start() == 0 and end + 3 > len(data)
        if count == _FRAMES_IN_A_ROW or opens_data:
            return found.start()
    return None


def read_summary(data: bytes) -> Summary | None:
    """From a stream's first frame."""
    found = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", data[:56], re.DOTALL)
    if not found or not found[1][0] & 1:
        return None
    frames, size = (int.from_bytes(field, "big") for field in found.groups()[1:])
    return Summary(frames, size if found[1][0] & 2 else None)


def count_samples(data: bytes) -> tuple[int, bool]:
    """For each channel, with the encoder's padding, and whether the summary agrees."""
    summary = read_summary(data)
    frames = samples = end = 0
    place: int | None = 0
    while place is not None:
        while frame := _frame(data[place : place + 3]):
            place += frame.bytes
            frames, samples, end = frames + 1, samples + frame.samples, place
        place = find_start(data, place + 1)
    if end > len(data) or data[end : end + 4] in (b"\xff", data[:2]):
        raise DataError("it is cut off inside an MP3 frame")
    if summary is None:
        return samples, False
    # Some encoders count the summary too, and a count alone can be wrong.
    is_short = end < summary.bytes if summary.bytes else frames < summary.frames
    if frames - 1 < summary.frames and is_short:
        raise DataError(f"it is cut off after {frames - 1} of {summary.frames} MP3 frames")
    return samples - samples // max(frames, 1), frames - 1 == summary.frames


@lru_cache(maxsize=4096)
def _frame(head: bytes) -> _Frame | None:
    if not _FRAME_START.fullmatch(head) or (rate_code := head[2] >> 2 & 3) == 3:
        return None
    halvings, is_third_layer = {3: 0, 2: 1, 0: 2}[head[1] >> 3 & 3], head[1] & 2
    table = "later" if halvings else "MPEG-1 III" if is_third_layer else "MPEG-1 II"
    samples, rate = 576 if halvings and is_third_layer else 1152, _RATES[rate_code] >> halvings
    size = samples * 125 * _KILOBITS[table][(head[2] >> 4) - 1] // rate + (head[2] >> 1 & 1)
    return _Frame(size, samples, rate)
