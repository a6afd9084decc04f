"""Where a file's sound is. Taggers put their tags around any container, not only MP3."""

from __future__ import annotations

import re
from collections.abc import Callable

#: From a place and a length to a file's bytes there.
Read = Callable[[int, int], bytes]

START = re.compile(rb"ID3|TAG|APETAGEX|LYRICSBEGIN")
_ID3V2 = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
# Three letters alone would turn up in samples, so its year must be one too.
_ID3V1 = re.compile(rb"TAG.{90}[\0 0-9]{4}.{31}", re.DOTALL)
_ID3V1_BYTES, _ID3V1_EXTENSION_BYTES, _ID3V2_FRAME_BYTES, _APE_FRAME_BYTES = 128, 227, 10, 32
_PADDING_BYTES = 4096
_MOST_TAGS = 16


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
