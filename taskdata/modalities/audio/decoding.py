"""Audio files to mono float32 waveforms."""

from __future__ import annotations

import importlib.util
import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np
import soundfile
import soxr

from taskdata.corpus.probing import with_shortcut
from taskdata.errors import DataError
from taskdata.modalities.audio import containers, flac, headers, pyav, waveforms
from taskdata.modalities.audio.waveforms import Part
from taskdata.system.files import opened

_READ = """
    .wav .wave .bwf .rf64 .bw64 .w64 .flac .mp3 .mp2 .mpga .ogg .oga .opus .spx .aif .aifc .aiff
    .au .snd .caf .sph .nist .wv1 .wv2 .voc .avr .paf .pvf .ircam .sf .8svx .svx .wve
    .aac .adts .m4a .m4b .3ga .mka .weba .wma
"""
# These are samples too, so that they are reported as broken and do not vanish.
_NOT_READ = ".amr .awb .ape .wv .tta .tak .mpc .shn .ac3 .eac3 .dts .dsf .dff .ra .pcm .ulaw .alaw"
EXTENSIONS = frozenset((_READ + _NOT_READ).split())
_NO_HEADER = (
    "cannot decode it as audio: it has no known header. Bare samples, as in .pcm, have to be "
    "converted to WAV or FLAC"
)
_SMALL_BYTES = 1 << 21
_UNKNOWN_FRAMES = 2**63 - 1
_UNRECOGNISED = 1  # libsndfile's code for a file of no format that it knows.
_WHOLE_NUMBERS = ("PCM_", "ULAW", "ALAW")  # In FLAC too.
_LOSSLESS_MAGIC = (b"fLaC", b"RIFF", b"RF64", b"BW64", b"riff", b"NIST", b"FORM", b"caff", b".snd")
# After a seek, a lossy decoder needs a run-up to come to the state that it would have had.
_RUN_UP_SECONDS = 5
# libsndfile misplaces a seek into the last page of Ogg Vorbis, which may hold this many frames.
_MOST_PAGE_FRAMES = 255 * 4096
_Frames = TypeVar("_Frames", int, np.ndarray)
_Result = TypeVar("_Result")


@with_shortcut(headers.plain_header)
def probe(source: str | BinaryIO) -> tuple[int, int]:
    """A file's number of frames and its sample rate."""
    return _read(source, flac.probe, _probe_sound, pyav.probe)


def decode(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    """A file's channels as one, its sample rate, and the number of frames its header states."""
    waveform, rate, stated = decode_compactly(source)
    return waveforms.as_floats(waveform), rate, stated


def decode_compactly(source: str | BinaryIO) -> tuple[np.ndarray, int, int]:
    """The same, but one channel of 16 bits may be left as int16."""
    data = _small_flac(source) if isinstance(source, str) else None
    found = data and flac.decode_bytes(data)
    waveform, rate, stated = found or _read(source, flac.decode, _decode_sound, pyav.decode)
    return waveforms.mixed_down(waveform), rate, stated


def decode_part(source: str | BinaryIO, part: Part) -> tuple[np.ndarray, int]:
    """The part's channels as one, and the sample rate. It reads as little else as it can."""

    def with_dr_flac(file: BinaryIO) -> tuple[np.ndarray, int] | None:
        found = flac.decode_part(file, part)
        return found and (_whole_part(found[0], part), found[1])

    return _read(
        source,
        with_dr_flac,
        lambda sound, _: (_whole_part(_seek_and_read(sound, part), part), sound.samplerate),
        lambda file, kind: pyav.decode_part(file, kind, part),
    )


def has_exact_parts(source: str | BinaryIO, channels: tuple[int, ...] | None) -> bool:
    """Whether any part has the very bits of the whole: a mix-down depends on all of the sound."""
    with opened(source, buffering=0) as file:
        file.seek(0)
        if not file.read(4).startswith(_LOSSLESS_MAGIC):
            return False

    def of_sound(sound: soundfile.SoundFile, most_frames: int | None) -> int:
        return sound.channels * sound.subtype.startswith(_WHOLE_NUMBERS)

    count = _read(source, flac.count_channels, of_sound, lambda file, kind: 0)
    return bool(count) and len(channels or range(count)) == 1


def resampled_length(frames: _Frames, rate: _Frames | int, target_rate: int) -> _Frames:
    return (2 * frames * target_rate + rate) // (2 * rate)


def resample(waveform: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    if rate == target_rate:
        return waveform
    length = resampled_length(len(waveform), rate, target_rate)
    waveforms.require_resamplable(length, rate, target_rate)
    resampled = soxr.resample(waveforms.as_floats(waveform), rate, target_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled))) if len(resampled) < length else resampled


def _small_flac(path: str) -> bytes | None:
    """In four system calls, where a file object takes ten. Each hands the GIL over."""
    if not path.endswith(".flac"):
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.read(descriptor, _SMALL_BYTES)
        return None if os.read(descriptor, 1) else data
    finally:
        os.close(descriptor)


def _read(
    source: str | BinaryIO,
    with_dr_flac: Callable[[BinaryIO], _Result | None],
    with_libsndfile: Callable[[soundfile.SoundFile, int | None], _Result],
    with_pyav: Callable[[BinaryIO, str], _Result],
) -> _Result:
    with opened(source, buffering=0) as file:
        if result := with_dr_flac(file):  # FLAC with no tag in front needs no inspection.
            return result
        hints = containers.inspect(file)
        with cast(BinaryIO, _GuardedFile(file, hints)) as view:
            if hints.part is not None and (result := with_dr_flac(view)):
                return result
            return _read_inspected(source, view, hints, with_libsndfile, with_pyav)


def _read_inspected(
    source: str | BinaryIO,
    view: BinaryIO,
    hints: containers.ReadHints,
    with_libsndfile: Callable[[soundfile.SoundFile, int | None], _Result],
    with_pyav: Callable[[BinaryIO, str], _Result],
) -> _Result:
    if hints.needs_pyav:
        return with_pyav(view, hints.needs_pyav)
    view.seek(0)
    is_plain_path = isinstance(source, str) and hints.part is None and not hints.patch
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
            raise DataError(_NO_HEADER) from None
    with sound:
        if sound.format == "RAW":  # libsndfile's guess from a path's extension.
            raise DataError(_NO_HEADER)
        if sound.frames == _UNKNOWN_FRAMES:
            return with_pyav(view, "a file that does not state its length")
        # libsndfile stops at its own estimate.
        if sound.frames < (hints.estimated_frames or 0):
            return with_pyav(view, "an MP3 whose header misstates its length")
        frames = hints.estimated_frames or sound.frames
        waveforms.require_within_limits(frames, sound.channels, sound.samplerate)
        try:
            return with_libsndfile(sound, hints.estimated_frames)
        except soundfile.LibsndfileError as error:
            raise _undecodable(error) from None


def _probe_sound(sound: soundfile.SoundFile, most_frames: int | None) -> tuple[int, int]:
    frames = len(sound.read(most_frames, "int16")) if most_frames else sound.frames
    return frames, sound.samplerate


def _decode_sound(
    sound: soundfile.SoundFile, most_frames: int | None
) -> tuple[np.ndarray, int, int]:
    waveform = _read_frames(sound, most_frames or sound.frames)
    if len(waveform) != sound.frames and not most_frames:
        raise waveforms.cut_off(len(waveform), sound.frames)
    if sound.subtype in ("FLOAT", "DOUBLE"):
        waveforms.require_sound(waveform)
    return waveform, sound.samplerate, sound.frames


def _seek_and_read(sound: soundfile.SoundFile, part: Part) -> np.ndarray:
    first, start = part.frames.start, 0
    is_float = sound.subtype in ("FLOAT", "DOUBLE")
    if is_float or sound.subtype.startswith(_WHOLE_NUMBERS):
        start = first
    elif sound.format in ("MP3", "OGG"):
        start = first - _RUN_UP_SECONDS * sound.samplerate
        if sound.subtype == "VORBIS":
            start = min(start, part.total - _MOST_PAGE_FRAMES)
    if start := max(start, 0) * sound.seekable():
        sound.seek(start)
    # In one call, since soundfile seeks again after each.
    waveform = _read_frames(sound, part.frames.stop - start)
    if first > start:
        waveform = waveform[first - start :].copy()
    if is_float:
        waveforms.require_sound(waveform)
    return waveform


def _read_frames(sound: soundfile.SoundFile, count: int) -> np.ndarray:
    """libsndfile makes floats of 16 bits a few KB at a time, which takes five times as long."""
    fits = sound.subtype == "PCM_16" and sound.format != "SDS"  # That has 21 bits by this name.
    return sound.read(count, "int16" if fits else "float32", always_2d=True)


def _whole_part(waveform: np.ndarray, part: Part) -> np.ndarray:
    if len(waveform) != (count := len(part.frames)):
        raise waveforms.cut_off(len(waveform), count)
    return waveforms.as_floats(waveforms.mixed_down(waveform, part.channels))


def _undecodable(error: soundfile.LibsndfileError, advice: str = "") -> DataError:
    return DataError(f"cannot decode it as audio ({error.error_string.rstrip('.')}{advice})")


class _GuardedFile(io.RawIOBase):
    """A file's sound alone, patched, for decoders written in C, whose callbacks cannot raise.

    A failed read is its end, and the error is raised on leaving the `with` block.
    """

    def __init__(self, file: BinaryIO, hints: containers.ReadHints) -> None:
        part = range(file.seek(0, os.SEEK_END)) if hints.part is None else hints.part
        self._file, self._patch = file, hints.patch or (0, b"")
        self._start, self._size, self._place = part.start, len(part), 0
        self._failure: BaseException | None = None

    def __exit__(self, *details: object) -> None:
        if self._failure is not None:
            raise self._failure from self._failure.__cause__

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = min(max(offset + (0, self._place, self._size)[whence], 0), 1 << 62)
        return self._place

    def readall(self) -> bytes:
        return self.read(max(self._size - self._place, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        if self._failure is not None or self._place >= self._size:
            return 0
        try:
            self._file.seek(self._start + self._place)
            data = self._file.read(min(len(buffer), self._size - self._place))
        except BaseException as error:
            self._failure = error
            return 0
        buffer[: len(data)] = data
        start, new = self._patch
        first, end = max(start, self._place), min(start + len(new), self._place + len(data))
        if first < end:
            buffer[first - self._place : end - self._place] = new[first - start : end - start]
        self._place += len(data)
        return len(data)
