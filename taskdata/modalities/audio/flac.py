"""FLAC through miniaudio's dr_flac, which gives libsndfile's samples in about half the time."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

import numpy as np

from taskdata.errors import DataError

try:
    from miniaudio import ffi, lib
except ImportError:
    lib = None

_HEADER_BYTES = 26


class Header(NamedTuple):
    rate: int
    channels: int
    frames: int


def read_header(source: str | BinaryIO) -> Header | None:
    """None for anything that is left to libsndfile."""
    return _parse_header(_read_if_flac(source, _HEADER_BYTES))


def decode(source: str | BinaryIO) -> tuple[np.ndarray, int, int] | None:
    """Float32 of (frames, channels), the sample rate, and the number of frames."""
    data = _read_if_flac(source, -1)
    header = _parse_header(data)
    if header is None:
        return None
    waveform = np.empty((header.frames, header.channels), np.float32)
    decoder = lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)
    if not decoder:
        raise DataError("cannot decode it as audio (its FLAC header is damaged)")
    try:
        buffer = ffi.from_buffer("float[]", waveform)
        decoded = lib.ma_dr_flac_read_pcm_frames_f32(decoder, header.frames, buffer)
    finally:
        lib.ma_dr_flac_close(decoder)
    # dr_flac skips a frame that fails its checksum, and says nothing.
    if decoded != header.frames:
        raise DataError(f"it is damaged or cut off: {decoded} of {header.frames} frames decode")
    return waveform, header.rate, header.frames


def _read_if_flac(source: str | BinaryIO, length: int) -> bytes:
    if isinstance(source, str):
        with open(source, "rb", buffering=0) as file:
            return _read_if_flac(file, length)
    is_flac = lib is not None and source.read(4) == b"fLaC"
    source.seek(0)
    data = source.read(length) if is_flac else b""
    source.seek(0)
    return data


def _parse_header(data: bytes) -> Header | None:
    """From the STREAMINFO block, which comes first."""
    if len(data) < _HEADER_BYTES or data[4] & 0x7F:
        return None
    fields = int.from_bytes(data[18:_HEADER_BYTES], "big")
    header = Header(rate=fields >> 44, channels=(fields >> 41 & 7) + 1, frames=fields & (2**36 - 1))
    return header if header.rate and header.frames else None
