"""What decoded sound may be, in length, rate and values, and how its channels become one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import DataError

MAX_HOURS = 24
MAX_SAMPLES = 1 << 31  # Over all channels: six hours of stereo at 48 kHz.
MAX_RATE = 4_000_000
MAX_UPSAMPLING = 64
# Channels cancel if their sum has less than this share of the power that unrelated ones would have.
_CANCELLED = 0.25
# Floats run to 1, or to the full scale of the 16-bit or 32-bit integers that they were made from.
_SMALLER_SCALES, _LARGEST_SCALE = (1, 2**15), 2**31
# As multiples of the full scale: sound may overshoot this far, and a stray value is beyond that.
_HEADROOM, _STRAY = 4, 32
_MOST_STRAYS = 0.01
#: What 1 is worth in int16. A power of two, so it may be applied at any step for the same bits.
INT16_STEP = np.float32(2**-15)
_FRAMES_AT_ONCE = 1 << 16  # These stay in the CPU's cache, and float32 can sum them.


class Part(NamedTuple):
    """Some frames of a recording that has `total`, and the channels to mix, or None for all."""

    frames: range
    total: int
    channels: tuple[int, ...] | None = None


def is_within_limits(frames: int, channels: int, rate: int) -> bool:
    return frames * channels <= MAX_SAMPLES and frames <= MAX_HOURS * 3600 * rate


def require_within_limits(frames: int, channels: int, rate: int) -> None:
    if not is_within_limits(frames, channels, rate):
        raise DataError(
            f"it has {frames * channels:,} samples at {rate:,} Hz, and a file may have "
            f"{MAX_SAMPLES:,}, or {MAX_HOURS} hours"
        )


def cut_off(decoded: int, stated: int) -> DataError:
    """`stated` is 0 where the file does not say."""
    count = f"{decoded} of {stated}" if stated else decoded
    return DataError(f"it is damaged or cut off: {count} frames decode")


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


def require_sound(samples: np.ndarray) -> None:
    """Of floats, which can hold anything. One stray value would leave the rest as silence."""
    peak = float(np.maximum(samples.max(initial=0), -samples.min(initial=0)))
    if not np.isfinite(peak):
        raise DataError("it holds NaN or infinite values")
    if peak > _HEADROOM * _LARGEST_SCALE or (peak > _STRAY and _has_strays(np.abs(samples))):
        raise DataError(f"it holds a value of {peak:.3g}, which is far too large for its sound")


def _has_strays(levels: np.ndarray) -> bool:
    """Whether all are on one scale, but for a few that are far off it with none in between."""
    for scale in _SMALLER_SCALES:
        is_over = levels > _HEADROOM * scale
        over = levels[is_over]
        if 0 < len(over) <= 1 + _MOST_STRAYS * levels.size and over.min() > _STRAY * scale:
            rest = levels[~is_over]
            # A click among zeros, or among small whole numbers, is sound on a larger scale.
            if (rest % 1 if scale == 1 else rest).any():
                return True
    return False


def as_floats(waveform: np.ndarray) -> np.ndarray:
    """Decoders give 16-bit sound as int16, which is quicker to make and half as much to move."""
    if waveform.dtype != np.int16:
        return waveform
    floats = waveform.astype(np.float32)
    floats *= INT16_STEP
    return floats


def mixed_down(waveform: np.ndarray, chosen: tuple[int, ...] | None = None) -> np.ndarray:
    """The mean of (frames, channels). If channels would cancel, some are inverted first.

    Only a single channel stays int16.
    """
    if chosen:
        if max(chosen) >= (count := waveform.shape[1]):
            raise DataError(f"it has no channel {max(chosen)}, but only {count}, counted from 0")
        waveform = waveform.take(chosen, axis=1)
    if waveform.shape[1] == 1:
        return waveform[:, 0]
    if waveform.shape[1] == 2 and (mean := _mean_of_ordinary_stereo(waveform)) is not None:
        return mean
    waveform = as_floats(waveform)
    if len(waveform) and _cancel(products := _covariances(waveform)):
        signs = np.ones(len(products), np.float32)
        for channel in range(1, len(signs)):
            if products[channel, :channel] @ signs[:channel] < 0:
                signs[channel] = -1
        waveform = waveform * signs
    return waveform.mean(axis=1, dtype=np.float32)


def _mean_of_ordinary_stereo(waveform: np.ndarray) -> np.ndarray | None:
    """None unless it is far from cancelling. NumPy's mean of a short axis is ten times slower."""
    mean = np.empty(len(waveform), np.float32)
    half = (INT16_STEP if waveform.dtype == np.int16 else np.float32(1)) / np.float32(2)
    # Offsets can only make the sum's power seem less here, and the channels' more.
    power_of_sum = power_of_channels = 0.0
    for first in range(0, len(waveform), _FRAMES_AT_ONCE):
        pairs = waveform[first : first + _FRAMES_AT_ONCE].astype(np.float32, copy=False)
        sums = np.add(pairs[:, 0], pairs[:, 1], out=mean[first : first + _FRAMES_AT_ONCE])
        if waveform.dtype != np.int16:
            sums += 0  # As in NumPy's mean, no zero is negative.
        offset = float(np.einsum("i->", sums))
        power_of_sum += float(np.einsum("i,i->", sums, sums)) - offset * offset / len(sums)
        power_of_channels += float(np.einsum("ij,ij->", pairs, pairs))
        sums *= half
    return mean if power_of_sum > 2 * _CANCELLED * power_of_channels else None


def _covariances(waveform: np.ndarray) -> np.ndarray:
    channels = np.array(waveform.T, order="C")
    channels -= channels.mean(axis=1, keepdims=True)
    return np.einsum("it,jt->ij", channels, channels)  # BLAS would start threads of its own.


def _cancel(products: np.ndarray) -> bool:
    """Whether any two channels do, or all together."""
    powers = products.diagonal()
    of_pairs = powers[:, None] + powers
    in_pairs = (of_pairs + 2 * products < _CANCELLED * of_pairs).any()
    return bool(in_pairs or products.sum() < _CANCELLED * powers.sum())
