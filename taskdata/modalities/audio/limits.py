"""How long an audio file may be."""

from __future__ import annotations

from taskdata.errors import DataError

MAX_HOURS = 24
MAX_SAMPLES = 1 << 31  # Over all channels: six hours of stereo at 48 kHz.


def is_within_limits(frames: int, channels: int, rate: int) -> bool:
    return frames * channels <= MAX_SAMPLES and frames <= MAX_HOURS * 3600 * rate


def require_within_limits(frames: int, channels: int, rate: int) -> None:
    if not is_within_limits(frames, channels, rate):
        raise DataError(
            f"it has {frames * channels:,} samples at {rate:,} Hz, and a file may have "
            f"{MAX_SAMPLES:,}, or {MAX_HOURS} hours"
        )
