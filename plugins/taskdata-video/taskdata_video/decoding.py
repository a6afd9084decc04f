"""Reads a video's length, and decodes one clip of it from the key frame before that clip."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import av
import numpy as np

import taskdata
from taskdata_video.containers import whole_container

if TYPE_CHECKING:
    from av.container import InputContainer

MICROSECONDS = 1_000_000
# Matroska rounds times to a millisecond, which must not make a frame late.
_SLACK = 0.001
_NEVER = 2**50
# From version 19, PyAV takes tags in any encoding, and refuses this argument.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


def duration_of(source: str | BinaryIO) -> int:
    """In microseconds. Nothing is decoded."""
    with _opened(source) as (container, stream):
        ticks = stream.duration
        if not ticks:  # Matroska has only the length of its longest stream, if that.
            container.seek(_NEVER, stream=stream)
            timed = (packet for packet in container.demux(stream) if packet.pts is not None)
            end = max((packet.pts + (packet.duration or 1) for packet in timed), default=0)
            ticks = end - (stream.start_time or 0)
        if ticks <= 0:
            raise taskdata.DataError("it has no frames")
        return max(round(ticks * stream.time_base * MICROSECONDS), 1)


def read_frames(source: str | BinaryIO, times: Sequence[float], side: int) -> list[np.ndarray]:
    """The upright RGB picture on show at each of the rising `times`, with a shorter `side`."""
    with _opened(source) as (container, stream):
        # The loader's workers are the parallelism.
        stream.codec_context.thread_count = 1
        start, tick = stream.start_time or 0, float(stream.time_base)
        wanted = [start + int((time + _SLACK) / tick) for time in times]
        aspect = float(stream.sample_aspect_ratio or 1)
        pictures: list[np.ndarray] = []
        shown, frames = _seek(container, stream, wanted[0])
        upcoming = next(frames, None)
        for due in wanted:
            while upcoming is not None and upcoming.pts <= due:
                shown, upcoming = upcoming, next(frames, None)
            pictures.append(_picture(shown, aspect, side))
        return pictures


@contextmanager
def _opened(source: str | BinaryIO) -> Iterator[tuple[InputContainer, Any]]:
    with ExitStack() as stack:
        file = stack.enter_context(open(source, "rb")) if isinstance(source, str) else source
        name = whole_container(file)
        try:
            container = stack.enter_context(av.open(file, "r", name, **_ANY_TAGS))
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise taskdata.DataError("it has no video stream")
            yield container, streams[0]
        except av.FFmpegError as error:
            # Some of these are OSErrors too, which would pass for a fault of the storage.
            raise taskdata.DataError(f"it cannot be decoded ({error.strerror})") from error


def _seek(container: InputContainer, stream: Any, due: int) -> tuple[Any, Iterator[Any]]:
    """A frame at or before `due`, or else the video's first, and the frames after it."""
    early, start = 0, stream.start_time or 0
    while True:
        # A seek goes by decoding time, so with reordered frames it can land too late.
        is_at_start = due - early <= start
        container.seek(max(due - early, start), stream=stream)
        frames = _decode(container, stream, start if is_at_start else None)
        first = next(frames, None)
        if first is not None and (first.pts <= due or is_at_start):
            return first, frames
        if is_at_start:
            raise taskdata.DataError("none of its frames can be decoded")
        early = 2 * early or round(0.25 / stream.time_base) + 1


def _decode(container: InputContainer, stream: Any, start: int | None) -> Iterator[Any]:
    """The frames from here on. `start` is the first one's time, where that is known."""
    is_avi, following = container.format.name == "avi", start
    for frame in container.decode(stream):
        if is_avi:
            # It stores no times of showing, and FFmpeg's guesses are out of order. A frame comes
            # out a fixed number of packets late, or without a packet at the end.
            delay = stream.codec_context.reorder_depth
            frame.pts = following if frame.dts is None else frame.dts - delay
            if frame.pts is None:
                return
            following = frame.pts + 1
        if frame.is_corrupt or frame.pts is None:
            raise taskdata.DataError("it has a damaged frame")
        yield frame


def _picture(frame: Any, aspect: float, side: int) -> np.ndarray:
    width, height = frame.width * aspect, frame.height
    scale = side / min(width, height)
    pixels = frame.to_ndarray(
        width=round(width * scale),
        height=round(height * scale),
        format="rgb24",
        interpolation="BICUBIC",
        threads=1,
    )
    return np.rot90(pixels, round(frame.rotation / 90))
