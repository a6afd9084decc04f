"""FLAC through miniaudio's dr_flac, which gives libsndfile's samples in about half the time.

A header's length is checked against the last frame, since encoders that stream cannot mend it.
"""

from __future__ import annotations

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from taskdata.errors import DataError
from taskdata.modalities.audio.waveforms import (
    Part,
    cut_off,
    is_within_limits,
    require_within_limits,
)

try:
    from miniaudio import ffi, lib
except ImportError:
    lib = None

_HEADER = struct.Struct(">4sB5xH3x3sQ16s")
_HEADER_BYTES = _HEADER.size
_LITTER_BYTES = 128  # This much may follow the last frame.
_USUAL_FRAME_BYTES, _MOST_FRAME_BYTES = 1 << 14, 1 << 22
_FRAME_START = re.compile(rb"\xff[\xf8\xf9]")
_FRAMES_AT_ONCE = 1 << 16
_LAST_METADATA = 0x80
# A search interpolates at first, and then bisects every other time, since silence misleads it.
_INTERPOLATIONS, _MOST_STEPS = 6, 100
_BLOCKS_WALKED = 8


class StreamInfo(NamedTuple):
    rate: int
    channels: int
    bits: int
    frames: int  # 0 if unknown.
    block_size: int
    most_frame_bytes: int  # 0 if unknown.
    md5: bytes  # Zeros if unknown.


class _Block(NamedTuple):
    """The frames from `first` to `end`, in the bytes from `place` to `stop`."""

    first: int
    end: int
    place: int
    stop: int


def probe(file: BinaryIO) -> tuple[int, int] | None:
    """The number of frames and the sample rate, or None for what is left to libsndfile."""
    if (header := _read_header(file)) is None:
        return None
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - (header.most_frame_bytes or _USUAL_FRAME_BYTES) - _LITTER_BYTES, 0))
    if header.frames and any(end == header.frames for _, end, _ in _blocks(file.read(), header)):
        require_within_limits(header.frames, header.channels, header.rate)
        return header.frames, header.rate
    file.seek(0)
    return _count_frames(file.read(), header), header.rate


def decode(file: BinaryIO) -> tuple[np.ndarray, int, int] | None:
    """Int16 or float32 of (frames, channels), the sample rate, and the header's frames."""
    if (header := _read_header(file)) is None:
        return None
    file.seek(0)
    return _decode_whole(file.read(), header)


def decode_bytes(data: bytes) -> tuple[np.ndarray, int, int] | None:
    return None if (header := _header_of(data)) is None else _decode_whole(data, header)


def _decode_whole(data: bytes, header: StreamInfo) -> tuple[np.ndarray, int, int]:
    # No block of 65,535 frames takes under 9 bytes, so a wild length is given no memory.
    is_likely = 0 < header.frames < len(data) * 8192
    if is_likely and is_within_limits(header.frames, header.channels, header.rate):
        waveform = _read(data, header.frames + 1, header)
        if len(waveform) == header.frames:
            return waveform, header.rate, header.frames
    return _read(data, _count_frames(data, header), header), header.rate, header.frames


def decode_part(file: BinaryIO, part: Part) -> tuple[np.ndarray, int] | None:
    """As from `decode`, the samples and the rate. dr_flac gets only the blocks that hold them."""
    if (header := _read_header(file)) is None:
        return None
    wanted, size = part.frames, file.seek(0, os.SEEK_END)
    search = _Search(file, header, part.total, size)
    first = search.first_block()
    first = first and search.block_with(wanted.start, first)
    if first and (last := search.block_with(wanted.stop - 1, first)):
        file.seek(0)
        head = bytearray(file.read(_HEADER_BYTES))
        head[4] |= _LAST_METADATA
        file.seek(first.place)
        data, count = bytes(head) + file.read(last.stop - first.place), last.end - first.first
        waveform = _read(data, count + 1, header)
        if len(waveform) == count:  # dr_flac skips a bad block.
            return waveform[wanted.start - first.first :][: len(wanted)], header.rate
    # Its blocks are damaged, which this reports, or are numbered in a way of their own.
    file.seek(0)
    whole, rate, _ = _decode_whole(file.read(), header)
    return whole[wanted.start : wanted.stop].copy(), rate


def count_channels(file: BinaryIO) -> int | None:
    return header.channels if (header := _read_header(file)) else None


class _Search(NamedTuple):
    """Finds a block by the numbers in blocks' headers. dr_flac seeks only in a path or memory."""

    file: BinaryIO
    header: StreamInfo
    frames: int
    size: int

    def first_block(self) -> _Block | None:
        place, head = 4, b"\0"
        while head and not head[0] & _LAST_METADATA:
            self.file.seek(place)
            head = self.file.read(4)
            place += 4 + int.from_bytes(head[1:], "big")
        block = next(self._blocks_from(place), None)
        return block if block and block.first == 0 else None

    def block_with(self, frame: int, low: _Block) -> _Block | None:
        """`low` is that block, or one before it."""
        high_place, high_frame = self.size, self.frames
        for step in range(_MOST_STEPS):
            if frame < low.end or high_place <= low.stop:
                break
            share = max(frame - self.header.block_size - low.end, 0) / (high_frame - low.end)
            share = share if step < _INTERPOLATIONS or step % 2 else 0.5
            guess = low.stop + int(share * (high_place - low.stop))
            for block in self._blocks_from(guess):
                if block.first > frame:
                    high_frame = block.first
                    break
                low = block
                if not 0 <= frame - low.end < _BLOCKS_WALKED * self.header.block_size:
                    break
            if low.place < guess:
                high_place = guess
        return low if low.first <= frame < low.end else None

    def _blocks_from(self, place: int) -> Iterator[_Block]:
        """A few. One counts only if the next goes on from it, which no look-alike's does."""
        header = self.header
        unpacked = header.block_size * header.channels * (header.bits + 1) // 8 + _LITTER_BYTES
        self.file.seek(place)
        data = self.file.read(2 * (header.most_frame_bytes or unpacked) + _LITTER_BYTES)
        waiting: dict[int, tuple[int, int, int]] = {}
        for first, end, offset in _blocks(data, header):
            if before := waiting.get(first):
                yield _Block(*before, place + offset)
            waiting[end] = first, end, place + offset
            if end == self.frames:
                yield _Block(*waiting[end], self.size)


def _read_header(file: BinaryIO) -> StreamInfo | None:
    file.seek(0)
    return _header_of(file.read(_HEADER_BYTES))


def _header_of(data: bytes) -> StreamInfo | None:
    """From the STREAMINFO block, which comes first."""
    if lib is None or len(data) < _HEADER_BYTES:
        return None
    magic, kind, block_size, most_frame_bytes, fields, md5 = _HEADER.unpack_from(data)
    if magic != b"fLaC" or kind & 0x7F or not (rate := fields >> 44):
        return None
    channels, bits, frames = (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1, fields & (2**36 - 1)
    most = int.from_bytes(most_frame_bytes, "big")
    return StreamInfo(rate, channels, bits, frames, block_size, most, md5)


def _read(data: bytes, frames: int, header: StreamInfo) -> np.ndarray:
    if header.bits <= 16:
        dtype, kind, read = "int16", "short[]", lib.ma_dr_flac_read_pcm_frames_s16
    else:
        dtype, kind, read = "float32", "float[]", lib.ma_dr_flac_read_pcm_frames_f32
    waveform, decoder = np.empty((frames, header.channels), dtype), _open(data)
    try:
        return waveform[: read(decoder, frames, ffi.from_buffer(kind, waveform))]
    finally:
        lib.ma_dr_flac_close(decoder)


def _count_frames(data: bytes, header: StreamInfo) -> int:
    """Decodes all of it, and needs proof that nothing is lost: dr_flac skips a bad frame."""
    block = np.empty((_FRAMES_AT_ONCE, header.channels), "<i4")
    blocks = [block[:2] for block in _blocks(data[-_MOST_FRAME_BYTES:], header)]
    if any(end == blocks[-1][0] for _, end in blocks[-3:]):  # Two in a row are no accident.
        require_within_limits(blocks[-1][1], header.channels, header.rate)
    count, md5 = 0, hashlib.md5(usedforsecurity=False)
    decoder = _open(data)
    try:
        buffer = ffi.from_buffer("int[]", block)
        while read := lib.ma_dr_flac_read_pcm_frames_s32(decoder, len(block), buffer):
            count += read
            require_within_limits(count, header.channels, header.rate)
            if any(header.md5):
                samples = (block[:read] >> (32 - header.bits)).reshape(-1, 1).view(np.uint8)
                md5.update(samples[:, : (header.bits + 7) // 8].tobytes())
    finally:
        lib.ma_dr_flac_close(decoder)
    if any(header.md5):
        is_whole = md5.digest() == header.md5
    else:
        starts, ends = {start for start, _ in blocks}, {end for _, end in blocks}
        is_whole = count >= header.frames and count in ends - starts
    if not is_whole and not 0 < count == header.frames:
        raise cut_off(count, header.frames)
    return count


def _blocks(data: bytes, header: StreamInfo) -> Iterator[tuple[int, int, int]]:
    """The first frame, end and place of each block whose header is in `data`, and look-alikes."""
    for found in _FRAME_START.finditer(data):
        head = data[found.start() : found.start() + 16].ljust(16, b"\0")
        size_code, rate_code = divmod(head[2], 16)
        leading_ones = 8 - (head[4] ^ 0xFF).bit_length()  # The number is coded as UTF-8 would be.
        if not size_code or leading_ones in (1, 8) or head[3] & 1:
            continue
        number, place = head[4] & (0x7F >> leading_ones), 4 + max(leading_ones, 1)
        for byte in head[5:place]:
            number = number << 6 | byte & 0x3F
        if size_code in (6, 7):
            size = int.from_bytes(head[place : place + size_code - 5], "big") + 1
            place += size_code - 5
        else:
            size = 192 if size_code == 1 else (144 if size_code < 6 else 1) << size_code
        place += {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
        if _crc8(head[:place]) == head[place]:
            start = number if head[1] & 1 else number * header.block_size
            yield start, start + size, found.start()


def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc = _crc8_of_byte(crc ^ byte)
    return crc


@cache
def _crc8_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc << 1) ^ (0x107 if crc & 0x80 else 0)
    return crc


def _open(data: bytes) -> Any:
    if not (decoder := lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)):
        raise DataError("cannot decode it as audio (its FLAC header is damaged)")
    return decoder
