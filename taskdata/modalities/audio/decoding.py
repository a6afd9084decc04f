"""Audio files to mono float32 waveforms."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import BinaryIO, TypeVar

import numpy as np
import soundfile
import soxr

from taskdata.errors import DataError
from taskdata.modalities.audio import containers, flac, formats, pyav
from taskdata.modalities.audio.guarded_file import guarded
from taskdata.modalities.audio.limits import require_resamplable, require_within_limits
from taskdata.modalities.audio.mono import mixed_down, require_sound

EXTENSIONS = formats.EXTENSIONS
_UNKNOWN_FRAMES = 2**63 - 1
_UNRECOGNISED = 1  # libsndfile's code for a file of no format that it knows.
_Frames = TypeVar("_Frames", int, np.ndarray)
_Result = TypeVar("_Result")


def probe(source: str | BinaryIO) -> tuple[int, int]:
    """A file's number of frames and its sample rate."""
    return _read(source, flac.probe, _probe_sound, pyav.probe)


def decode(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    """A file's channels as one, its sample rate, and the number of frames its header states."""
    waveform, rate, stated = _read(source, flac.decode, _decode_sound, pyav.decode)
    return mixed_down(waveform), rate, stated


def resampled_length(frames: _Frames, rate: _Frames | int, target_rate: int) -> _Frames:
    return (2 * frames * target_rate + rate) // (2 * rate)


def resample(waveform: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    if rate == target_rate:
        return waveform
    length = resampled_length(len(waveform), rate, target_rate)
    require_resamplable(length, rate, target_rate)
    resampled = soxr.resample(waveform, rate, target_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled))) if len(resampled) < length else resampled


def _as_file(source: str | BinaryIO) -> AbstractContextManager[BinaryIO]:
    return open(source, "rb", buffering=0) if isinstance(source, str) else nullcontext(source)


def _read(
    source: str | BinaryIO,
    with_dr_flac: Callable[[BinaryIO], _Result | None],
    with_libsndfile: Callable[[soundfile.SoundFile, int | None], _Result],
    with_pyav: Callable[[BinaryIO, str], _Result],
) -> _Result:
    with _as_file(source) as file, ExitStack() as stack:
        if result := with_dr_flac(file):  # FLAC with no tag in front needs no inspection.
            return result
        layout = containers.inspect(file)
        view = stack.enter_context(guarded(file, layout.part, layout.patch))
        if layout.part is not None and (result := with_dr_flac(view)):
            return result
        if layout.needs_pyav:
            return with_pyav(view, layout.needs_pyav)
        view.seek(0)
        is_plain_path = isinstance(source, str) and layout.part is None and not layout.patch
        try:
            sound = soundfile.SoundFile(os.fsencode(str(source)) if is_plain_path else view)
        except soundfile.LibsndfileError as error:
            if importlib.util.find_spec("av") is None:
                raise _undecodable(error, '; if it is valid, try "pip install av"') from None
            try:
                return with_pyav(view, "this file")
            except pyav.UnknownFormat:
                if error.code != _UNRECOGNISED:
                    raise
                raise DataError(f"cannot decode it as audio: {formats.NO_HEADER}") from None
        with sound:
            if sound.format == "RAW":  # libsndfile's guess from a path's extension.
                raise DataError(f"cannot decode it as audio: {formats.NO_HEADER}")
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
    if sound.subtype in ("FLOAT", "DOUBLE"):
        require_sound(waveform)
    return waveform, sound.samplerate, sound.frames


def _undecodable(error: soundfile.LibsndfileError, advice: str = "") -> DataError:
    return DataError(f"cannot decode it as audio ({error.error_string.rstrip('.')}{advice})")
