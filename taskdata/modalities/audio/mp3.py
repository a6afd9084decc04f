"""An MP3's frames, whose header may be missing or wrong, and tags, which any container may have."""

from __future__ import annotations

import re
from collections.abc import Callable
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

TAG_START = re.compile(rb"ID3|TAG|APETAGEX|LYRICSBEGIN")
_ID3V2 = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
# Three letters alone would turn up in samples, so its year must be one too.
_ID3V1 = re.compile(rb"TAG.{90}[\0 0-9]{4}.{31}", re.DOTALL)
_ID3V1_BYTES, _ID3V1_EXTENSION_BYTES, _ID3V2_FRAME_BYTES, _APE_FRAME_BYTES = 128, 227, 10, 32
_PADDING_BYTES = 4096
_MOST_TAGS = 16

#: From a place and a length to a file's bytes there.
Read = Callable[[int, int], bytes]


class XingHeader(NamedTuple):
    """What the encoder says in a Xing or Info frame, which is not among the `frames`."""

    frames: int
    bytes: int | None


class _Frame(NamedTuple):
    bytes: int
    samples: int
    rate: int


def find_frames(data: bytes, place: int = 0) -> int | None:
    """Where frames follow each other, as far as `data` goes."""
    for found in _FRAME_START.finditer(data, place):
        end, count = found.start(), 0
        while count < _FRAMES_IN_A_ROW and (frame := _frame(data[end : end + 3])):
            end, count = end + frame.bytes, count + 1
        opens_data = found.start() == 0 and end + 3 > len(data)
        if count == _FRAMES_IN_A_ROW or opens_data:
            return found.start()
    return None


def read_xing_header(data: bytes) -> XingHeader | None:
    """From a stream's first frame."""
    found = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", data[:56], re.DOTALL)
    if not found or not found[1][0] & 1:
        return None
    frames, size = (int.from_bytes(field, "big") for field in found.groups()[1:])
    return XingHeader(frames, size if found[1][0] & 2 else None)


def count_samples(data: bytes) -> tuple[int, bool]:
    """For each channel, with the encoder's padding, and whether the Xing header agrees."""
    xing = read_xing_header(data)
    frames = samples = end = 0
    place: int | None = 0
    while place is not None:
        while frame := _frame(data[place : place + 3]):
            place += frame.bytes
            frames, samples, end = frames + 1, samples + frame.samples, place
        place = find_frames(data, place + 1)
    if end > len(data) or data[end : end + 4] in (b"\xff", data[:2]):
        raise DataError("it is cut off inside an MP3 frame")
    if xing is None:
        return samples, False
    # Some encoders count the Xing header too, and a count alone can be wrong.
    is_short = end < xing.bytes if xing.bytes else frames < xing.frames
    if frames - 1 < xing.frames and is_short:
        raise DataError(f"it is cut off after {frames - 1} of {xing.frames} MP3 frames")
    return samples - samples // max(frames, 1), frames - 1 == xing.frames


@lru_cache(maxsize=4096)
def _frame(head: bytes) -> _Frame | None:
    if not _FRAME_START.fullmatch(head) or (rate_code := head[2] >> 2 & 3) == 3:
        return None
    halvings, is_third_layer = {3: 0, 2: 1, 0: 2}[head[1] >> 3 & 3], head[1] & 2
    table = "later" if halvings else "MPEG-1 III" if is_third_layer else "MPEG-1 II"
    samples, rate = 576 if halvings and is_third_layer else 1152, _RATES[rate_code] >> halvings
    size = samples * 125 * _KILOBITS[table][(head[2] >> 4) - 1] // rate + (head[2] >> 1 & 1)
    return _Frame(size, samples, rate)


def start_of_sound(read: Read) -> int:
    start = 0
    for _ in range(_MOST_TAGS):
        head = read(start, _APE_FRAME_BYTES)
        if head.startswith(b"ID3"):
            start += _id3v2_size(head)
        elif head.startswith(b"APETAGEX"):
            start += _APE_FRAME_BYTES + int.from_bytes(head[12:16], "little")
        else:
            break
        following = read(start, _PADDING_BYTES)
        zeros = len(following) - len(following.lstrip(b"\0"))
        mp4 = following.find(b"ftyp", 4, zeros + 8)  # It begins with zeros of its own.
        start += zeros if mp4 < 0 else mp4 - 4
    return start


def end_of_sound(read: Read, size: int, reach: int) -> int:
    """An ID3v2 tag without a footer is found only if it starts within `reach` of the end."""
    for _ in range(_MOST_TAGS):
        tail = read(max(size - reach, 0), min(size, reach))
        if not 0 < (last := _size_of_last(tail)) < size:
            break
        size -= last
    return size


def size_of_plain_id3v2(head: bytes) -> int:
    """Of a tag with no flags set, or 0."""
    return _id3v2_size(head) if _ID3V2.match(head) and not head[5] else 0


def _size_of_last(tail: bytes) -> int:
    if (footer := tail[-_APE_FRAME_BYTES:]).startswith(b"APETAGEX"):
        has_header = footer[23:24] >= b"\x80"
        return int.from_bytes(footer[12:16], "little") + _APE_FRAME_BYTES * has_header
    if _ID3V2.match(footer := tail[-_ID3V2_FRAME_BYTES:].replace(b"3DI", b"ID3", 1)):
        return _id3v2_size(footer)
    if lyrics := re.fullmatch(rb"([0-9]{6})LYRICS200", tail[-15:]):
        return int(lyrics[1]) + len(lyrics[0])
    if _ID3V1.fullmatch(tail[-_ID3V1_BYTES:]):
        extended = _ID3V1_BYTES + _ID3V1_EXTENSION_BYTES
        return extended if tail[-extended:].startswith(b"TAG+") else _ID3V1_BYTES
    sizes = (len(tail) - found.start() for found in _ID3V2.finditer(tail))
    return next((size for size in sizes if size == _id3v2_size(tail[-size:])), 0)


def _id3v2_size(head: bytes) -> int:
    has_footer = head[3:4] == b"\4" and int.from_bytes(head[5:6], "big") & 0x10
    content = sum((byte & 0x7F) << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
    return content + _ID3V2_FRAME_BYTES * (2 if has_footer else 1)
