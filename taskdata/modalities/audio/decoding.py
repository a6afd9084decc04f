"""Audio files to mono float32 waveforms."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, TypeVar

import numpy as np
import soundfile
import soxr

from taskdata.errors import DataError
from taskdata.modalities.audio import containers, flac, pyav
from taskdata.modalities.audio.guarded_file import guarded
from taskdata.modalities.audio.limits import require_within_limits

EXTENSIONS = frozenset(
    {".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph"}
    | {".w64", ".wav", ".aac", ".m4a", ".mka", ".wma"}
)
_UNKNOWN_FRAMES = 2**63 - 1
_Frames = TypeVar("_Frames", int, np.ndarray)
_Result = TypeVar("_Result")


def probe(source: str | BinaryIO) -> tuple[int, int]:
    """A file's number of frames and its sample rate."""
    with _as_file(source) as file:
        return flac.probe(file) or _read(source, file, _probe_sound, pyav.probe)


def decode(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    """A file's mean over channels, its sample rate, and the number of frames its header states."""
    with _as_file(source) as file:
        waveform, rate, stated = flac.decode(file) or _read(
            source, file, _decode_sound, pyav.decode
        )
    mono = waveform[:, 0] if waveform.shape[1] == 1 else waveform.mean(axis=1, dtype=np.float32)
    return mono, rate, stated


def resampled_length(frames: _Frames, rate: _Frames | int, target_rate: int) -> _Frames:
    return (2 * frames * target_rate + rate) // (2 * rate)


def resample(waveform: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    if rate == target_rate:
        return waveform
    length = resampled_length(len(waveform), rate, target_rate)
    resampled = soxr.resample(waveform, rate, target_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled))) if len(resampled) < length else resampled


def _as_file(source: str | BinaryIO) -> AbstractContextManager[BinaryIO]:
    return open(source, "rb", buffering=0) if isinstance(source, str) else nullcontext(source)


def _read(
    source: str | BinaryIO,
    file: BinaryIO,
    with_libsndfile: Callable[[soundfile.SoundFile, int | None], _Result],
    with_pyav: Callable[[BinaryIO, str], _Result],
) -> _Result:
    layout = containers.inspect(file)
    with guarded(file, layout.patch) as view:
        if layout.needs_pyav:
            return with_pyav(view, layout.needs_pyav)
        is_plain_path = isinstance(source, str) and not layout.patch
        try:
            sound = soundfile.SoundFile(os.fsencode(str(source)) if is_plain_path else view)
        except soundfile.LibsndfileError as error:
            if importlib.util.find_spec("av") is None:
                raise _undecodable(error, '; if it is valid, try "pip install av"') from None
            return with_pyav(view, "this file")
        with sound:
            if sound.frames == _UNKNOWN_FRAMES:
                return with_pyav(view, "a file that does not state its length")
            # libsndfile stops at its own estimate.
            if sound.frames < (layout.estimated_frames or 0):
                return with_pyav(view, "an MP3 whose header misstates its length")
            frames = layout.estimated_frames or sound.frames
            require_within_limits(frames, sound.channels, sound.samplerate)
            try:
                return with_libsndfile(sound, layout.estimated_frames)
            except soundfile.LibsndfileError as error:
                raise _undecodable(error) from None


def _probe_sound(sound: soundfile.SoundFile, most_frames: int | None) -> tuple[int, int]:
    frames = len(sound.read(most_frames, "int16")) if most_frames else sound.frames
    return frames, sound.samplerate


def _decode_sound(
    sound: soundfile.SoundFile, most_frames: int | None
) -> tuple[np.ndarray, int, int]:
    waveform = sound.read(most_frames or sound.frames, "float32", always_2d=True)
    if len(waveform) != sound.frames and not most_frames:
        raise DataError(
            f"it is damaged or cut off: {len(waveform)} of {sound.frames} frames decode"
        )
    if sound.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(waveform).all():
        raise DataError("it holds NaN or infinite values")
    return waveform, sound.samplerate, sound.frames


def _undecodable(error: soundfile.LibsndfileError, advice: str = "") -> DataError:
    return DataError(f"cannot decode it as audio ({error.error_string.rstrip('.')}{advice})")
