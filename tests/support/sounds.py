"""One sound in many formats, as bytes."""

import io
from functools import cache

import av
import numpy as np
import soundfile

RATE, FRAMES = 16_000, 24_000
_TIME = np.arange(FRAMES) / RATE
_NOISE = np.random.RandomState(0).uniform(-0.02, 0.02, FRAMES)
SOUND = np.rint((0.4 * np.sin(2 * np.pi * (200 + 150 * _TIME) * _TIME) + _NOISE) * 2**15) / 2**15

BY_LIBSNDFILE = [
    *("WAV PCM_16", "WAV PCM_U8", "WAV PCM_24", "WAV FLOAT", "WAV ULAW", "WAVEX PCM_32"),
    *("RF64 PCM_16", "W64 PCM_16", "AIFF PCM_16", "AU PCM_16", "CAF PCM_16", "CAF ALAC_16"),
    *("NIST PCM_16", "NIST ULAW", "FLAC PCM_16", "FLAC PCM_24", "MP3 MPEG_LAYER_III"),
    *("OGG VORBIS", "OGG OPUS"),
]
BY_FFMPEG = ["ipod aac", "ipod alac", "adts aac", "asf wmav2", "matroska flac", "ogg flac"]


@cache
def encoded(kind, streamed=False, **options):
    """`kind` is a container and a codec. A `streamed` writer cannot go back to its header."""
    container_name, codec = kind.split()
    file = _Pipe() if streamed else io.BytesIO()
    if kind.isupper():
        soundfile.write(file, np.stack([SOUND, SOUND], 1), RATE, codec, format=container_name)
        return file.getvalue()
    with av.open(file, "w", format=container_name, container_options=options) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        stream.bit_rate = 48_000
        frame = av.AudioFrame.from_ndarray(SOUND[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def replaced(data, place, new):
    return data[:place] + new + data[place + len(new) :]


def with_flac_length(data, frames):
    fields = int.from_bytes(data[21:26], "big") >> 36 << 36 | frames
    return replaced(data, 21, fields.to_bytes(5, "big"))


class _Pipe(io.BytesIO):
    def seekable(self):
        return False
