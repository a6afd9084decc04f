"""What libsndfile cannot read, through PyAV's FFmpeg."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from taskdata.errors import DataError, import_extra
from taskdata.modalities.audio.waveforms import (
    Part,
    cut_off,
    mixed_down,
    require_sound,
    require_within_limits,
)

# Not every format that FFmpeg has: a playlist named .wav would have it open other files and URLs.
_FORMATS = "aac,aiff,asf,au,caf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav"
_STATE_THEIR_LENGTH = ("flac", "mov", "nistsphere")
_CODEC_DELAY = 8192  # Lossy codecs add or drop up to a few thousand frames at the ends.


class UnknownFormat(DataError):
    """FFmpeg cannot even open the file."""


def probe(file: BinaryIO, kind: str) -> tuple[int, int]:
    with _opened(file, kind) as stream:
        if stated := _stated_frames(stream):
            return stated, _rate(stream)
        return sum(frame.samples for frame in _frames(stream)), _rate(stream)


def decode(file: BinaryIO, kind: str) -> tuple[np.ndarray, int, int]:
    """Float32 of (frames, 1), the sample rate, and the number of frames that `probe` gives."""
    with _opened(file, kind) as stream:
        stated, rate = _stated_frames(stream), _rate(stream)
        slack = _slack(stream)
        waveform = _mixed(map(_channels, _frames(stream)))
    if stated and not -slack <= len(waveform) - stated <= _CODEC_DELAY:
        raise cut_off(len(waveform), stated)
    return waveform[: stated or None, None], rate, stated or len(waveform)


def decode_part(file: BinaryIO, kind: str, part: Part) -> tuple[np.ndarray, int]:
    """Mixed down. It decodes from the start: AAC's noise depends on all that came before."""
    first, stop = part.frames.start, part.frames.stop

    def blocks(stream: Any) -> Iterator[np.ndarray]:
        count = 0
        for frame in _frames(stream):
            if count + frame.samples > first:
                yield _channels(frame)[:, max(first - count, 0) : stop - count]
            if (count := count + frame.samples) >= stop:
                return
        if count <= first or count < part.total - _slack(stream):
            raise cut_off(count, part.total)

    with _opened(file, kind) as stream:
        return _mixed(blocks(stream), part.channels), _rate(stream)


def _mixed(blocks: Iterable[np.ndarray], chosen: tuple[int, ...] | None = None) -> np.ndarray:
    pieces = []
    for _, run in itertools.groupby(blocks, len):  # A stream may gain channels.
        require_sound(channels := np.concatenate(list(run), axis=1))
        pieces.append(mixed_down(channels.T, chosen))
    return np.concatenate(pieces)


def _slack(stream: Any) -> int:
    return 0 if stream.codec_context.codec.lossless else _CODEC_DELAY


def _rate(stream: Any) -> int:
    return stream.codec_context.sample_rate


def _stated_frames(stream: Any) -> int:
    name = stream.container.format.name.partition(",")[0]
    is_fragmented = name == "mov" and not stream.frames
    if name not in _STATE_THEIR_LENGTH or is_fragmented or not stream.duration:
        return 0
    return max(round(stream.duration * stream.time_base * _rate(stream)), 0)


def _frames(stream: Any) -> Iterator[Any]:
    count, rate = 0, _rate(stream)
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise DataError(f"it is damaged or cut off after {count} frames")
        for frame in packet.decode():
            if frame.sample_rate != rate:
                raise DataError(f"its sample rate changes from {rate} to {frame.sample_rate} Hz")
            count += frame.samples
            require_within_limits(count, frame.layout.nb_channels, rate)
            yield frame
    if not count:
        raise DataError("cannot decode it as audio (it holds no sound)")


def _channels(frame: Any) -> np.ndarray:
    samples = frame.to_ndarray()
    stored = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
    with np.errstate(over="ignore"):
        channels = stored.astype(np.float32)
    if samples.dtype.kind == "f":
        return channels
    full_scale = np.float32(2.0 ** (8 * samples.itemsize - 1))
    return channels / full_scale - np.float32(samples.dtype.kind == "u")


@contextmanager
def _opened(file: BinaryIO, kind: str) -> Iterator[Any]:
    av = import_extra("av", "av", f"Reading {kind}")
    file.seek(0)
    options: dict[str, Any] = {"container_options": {"format_whitelist": _FORMATS}}
    if int(av.__version__.partition(".")[0]) < 19:  # Later ones take tags in any encoding.
        options["metadata_errors"] = "replace"
    container = None
    try:
        with av.open(file, "r", **options) as container:
            stream = next(iter(container.streams.audio), None)
            if stream is None or stream.codec_context is None or not _rate(stream):
                raise DataError("cannot decode it as audio (it holds no sound)")
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1  # The loader has threads of its own.
            frames = (container.duration or 0) * _rate(stream) // av.time_base
            require_within_limits(frames, stream.codec_context.channels, _rate(stream))
            yield stream
    except av.FFmpegError as error:
        kind_of_error = UnknownFormat if container is None else DataError
        raise kind_of_error(f"cannot decode it as audio ({error.strerror})") from None
