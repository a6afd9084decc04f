"""The headers of ordinary WAV and FLAC files, read without starting a decoder.

The decoders stay the judges. Whatever they might read otherwise, or refuse, is left to them.
"""

from __future__ import annotations

import re
import struct
from typing import BinaryIO

from taskdata.modalities.audio import flac
from taskdata.modalities.audio.waveforms import is_within_limits

# As Python, SoX, libsndfile and FFmpeg write it. libsndfile refuses other formats' bytes inside.
_PLAIN_WAV = re.compile(
    rb"RIFF(....)WAVEfmt (?:\x10\0\0\0(.{16})|\x12\0\0\0(.{16})\0\0)(?:fact\x04\0\0\0....)?"
    rb"(?:LIST\x1a\0\0\0INFOISFT\x0e\0\0\0Lavf.{10})?data(....)(?!wvpk|OggS)",
    re.DOTALL,
)
_FORMAT = struct.Struct("<HHIIHH")
#: Whole numbers or floats, and their bits.
_ENCODINGS = frozenset({(1, 8), (1, 16), (1, 24), (1, 32), (3, 32)})
_MOST_CHANNELS, _HIGHEST_RATE = 8, 768_000


def plain_header(file: BinaryIO, head: bytes, size: int) -> tuple[int, int] | None:
    """What `decoding.probe` gives, or None."""
    if head.startswith(b"fLaC"):
        return flac.probe(file)
    if not (found := _PLAIN_WAV.match(head)):
        return None
    encoding, channels, rate, byte_rate, frame_bytes, bits = _FORMAT.unpack(found[2] or found[3])
    total, stated = int.from_bytes(found[1], "little"), int.from_bytes(found[4], "little")
    is_plain = (
        total + 8 == size == found.end() + stated
        and (encoding, bits) in _ENCODINGS
        and 0 < channels <= _MOST_CHANNELS
        and 0 < rate <= _HIGHEST_RATE
        and (frame_bytes, byte_rate) == (channels * bits // 8, frame_bytes * rate)
        and stated >= 4
        and not stated % frame_bytes
        and is_within_limits(stated // frame_bytes, channels, rate)
    )
    return (stated // frame_bytes, rate) if is_plain else None
