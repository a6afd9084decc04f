"""Audio files to mono float32 waveforms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

import numpy as np
import soundfile
import soxr

from taskdata.errors import DataError
from taskdata.modalities.audio import flac

EXTENSIONS = frozenset(
    {".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav"}
    # libsndfile cannot read these, but passing over them would lose them without a word.
    | {".aac", ".m4a", ".wma"}
)
_UNKNOWN_FRAMES = 2**63 - 1
# libsndfile reads a cut-off file without an error, but notes in its log what it corrected.
_CUT_OFF = re.compile(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_SIZE = 0x7FFF0000  # Writers that cannot seek back state a size of at least this.
_Frames = TypeVar("_Frames", int, np.ndarray)


def probe(source: str | BinaryIO) -> tuple[int, int]:
    """A file's number of frames and its sample rate."""
    if header := flac.read_header(source):
        return header.frames, header.rate
    with _opened(source) as sound:
        # An MP3 header's length is only an estimate.
        frames = len(sound.read(dtype="int16")) if sound.format == "MP3" else sound.frames
        return frames, sound.samplerate


def decode(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    """A file's mean over channels, its sample rate, and the number of frames its header states."""
    waveform, rate, stated = flac.decode(source) or _decode_with_libsndfile(source)
    mono = waveform[:, 0] if waveform.shape[1] == 1 else waveform.mean(axis=1, dtype=np.float32)
    return mono, rate, stated


def _decode_with_libsndfile(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    with _opened(source) as sound:
        waveform = sound.read(dtype="float32", always_2d=True)
        if len(waveform) != sound.frames and sound.format != "MP3":
            raise DataError(f"it is cut off after {len(waveform)} of {sound.frames} frames")
        if sound.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(waveform).all():
            raise DataError("it holds NaN or infinite values")
        return waveform, sound.samplerate, sound.frames


def resampled_length(frames: _Frames, rate: _Frames | int, target_rate: int) -> _Frames:
    return (2 * frames * target_rate + rate) // (2 * rate)


def resample(waveform: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    if rate == target_rate:
        return waveform
    length = resampled_length(len(waveform), rate, target_rate)
    resampled = soxr.resample(waveform, rate, target_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled))) if len(resampled) < length else resampled


@contextmanager
def _opened(source: str | BinaryIO) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(source) as sound:
            if sound.frames == _UNKNOWN_FRAMES:
                raise DataError("its header does not state its length")
            sizes = _CUT_OFF.search(sound.extra_info)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_SIZE:
                raise DataError(f"it is cut off after {sizes[2]} of {sizes[1]} bytes")
            yield sound
    except soundfile.LibsndfileError as error:
        if isinstance(source, str):
            open(source, "rb").close()  # libsndfile says only "System error" for a missing file.
        raise DataError(f"cannot decode it as audio ({error.error_string.rstrip('.')})") from None
