from fractions import Fraction

import av
import numpy as np
import pytest

CODECS = {".avi": "mpeg4", ".webm": "libvpx"}


def numbered_frame(number, width=64, height=32):
    """Stripes of black and white that spell the number in binary, which survives any codec."""
    bits = number >> np.arange(width) * 16 // width & 1
    return np.broadcast_to((255 * bits).astype(np.uint8)[:, None], (height, width, 3)).copy()


def encode(path, frames, rate=25, codec=None, options=None, muxer=None, ticks=None, audio=0):
    """`frames` is pictures, or how many numbered ones. `ticks` gives each one's time in 1/rate."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = [*map(numbered_frame, range(frames))] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer or {}) as container:
        codec = codec or CODECS.get(path.suffix, "libx264")
        stream = container.add_stream(codec, rate, {"g": "12", "threads": "1", **(options or {})})
        stream.height, stream.width = pictures[0].shape[:2]
        sound = container.add_stream("aac", 8000, layout="mono") if audio else None
        for tick, picture in zip(ticks or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio), "f4"), "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*sound.encode(samples), *sound.encode()])
    return path


@pytest.fixture(scope="session")
def write_video():
    return encode


@pytest.fixture(scope="session")
def numbers_in():
    """The numbers of whole numbered frames, of (height, width, 3)."""

    def number(picture):
        columns = (np.arange(16) + 0.5) * picture.shape[1] / 16
        return int((picture[0, columns.astype(int), 0] > 127) @ (1 << np.arange(16)))

    return lambda pictures: list(map(number, pictures))
