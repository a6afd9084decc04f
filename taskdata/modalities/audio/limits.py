"""How long an audio file may be, and how far it may be resampled."""

from __future__ import annotations

from typing import Any

from taskdata.errors import DataError

MAX_HOURS = 24
MAX_SAMPLES = 1 << 31  # Over all channels: six hours of stereo at 48 kHz.
MAX_RATE = 4_000_000
MAX_UPSAMPLING = 64


def is_within_limits(frames: int, channels: int, rate: int) -> bool:
    return frames * channels <= MAX_SAMPLES and frames <= MAX_HOURS * 3600 * rate


def require_within_limits(frames: int, channels: int, rate: int) -> None:
    if not is_within_limits(frames, channels, rate):
        raise DataError(
            f"it has {frames * channels:,} samples at {rate:,} Hz, and a file may have "
            f"{MAX_SAMPLES:,}, or {MAX_HOURS} hours"
        )


def can_resample(length: Any, rate: Any, target_rate: int) -> Any:
    """For numbers or arrays. `length` is the one at `target_rate`."""
    return (rate >= -(-target_rate // MAX_UPSAMPLING)) & (length <= MAX_SAMPLES)


def require_resamplable(length: int, rate: int, target_rate: int) -> None:
    if not can_resample(length, rate, target_rate):
        raise DataError(
            f"its header says {rate:,} Hz, so it would have {length:,} samples at sample_rate "
            f"({target_rate:,}). A file may be resampled to {MAX_UPSAMPLING} times its rate, "
            f"and to {MAX_SAMPLES:,} samples"
        )
