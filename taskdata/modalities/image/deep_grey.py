"""Grey of more than 8 bits, as bytes. Pillow's own conversion would clip it instead of scaling."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags

#: What rasters hold for "no data" when no tag says so, besides numbers near a float's limit.
_USUAL_MARKS = frozenset(
    {10.0**digits - 1 for digits in range(3, 8)}
    | {float(np.float32(number)) for number in (999.9, 9999.9, 2**31, 2**32)}
    | {2.0**15 - 1, 2.0**15, 2.0**16 - 1}
)
_NEAR_THE_LIMIT = 1e30
# An extreme is a mark if it is this many times as far out as the next value.
_GAP_OF_A_USUAL_MARK, _GAP_OF_ANY_MARK = 2, 1000
_MOST_MARKS = 4
_GDAL_NODATA_TAG = 42113


def as_rgb(stored: np.ndarray, tags: Any, clear: int | None) -> np.ndarray:
    """`tags` are a TIFF's, and `clear` is the value that stands for transparent."""
    bits, no_data = tags.get(ExifTags.Base.BitsPerSample, (16,))[0], None
    if bits == 32 and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        stored = stored.view(np.uint32)  # Pillow has only signed ones.
    with suppress(KeyError, TypeError, ValueError):
        no_data = float(tags[_GDAL_NODATA_TAG])
    grey = _as_bytes(stored, min(bits, 16), no_data)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    if clear is not None:
        grey[stored == clear] = 255
    return np.repeat(grey[:, :, None], 3, axis=2)


def _as_bytes(stored: np.ndarray, bits: int, no_data: float | None) -> np.ndarray:
    """The scale is 0 to 1 for floats and that of `bits` for integers, widened to hold all data."""
    top = 1.0 if stored.dtype.kind == "f" else 2.0**bits - 1
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=top, neginf=0)
    low, high = 0.0, top
    if values.min() < low or values.max() > high:
        data = _without_marks(values, top, no_data)
        low, high = float(data.min(initial=low)), float(data.max(initial=high))
        np.clip(values, low, high, out=values)
    values *= 255 / (high - low)
    values -= low * 255 / (high - low)
    return np.rint(values, out=values).astype(np.uint8)


def _without_marks(values: np.ndarray, top: float, no_data: float | None) -> np.ndarray:
    data = values[np.abs(values) < _NEAR_THE_LIMIT]
    if no_data is not None and abs(no_data) < _NEAR_THE_LIMIT:
        data = data[data != np.float32(no_data)]
    for _ in range(_MOST_MARKS):
        ends = {float(data.min(initial=0)), float(data.max(initial=0))}
        marks = [end for end in ends if not 0 <= end <= top and _is_mark(end, data, top)]
        if not marks:
            break
        data = data[~np.isin(data, marks)]
    return data


def _is_mark(end: float, data: np.ndarray, top: float) -> bool:
    others = data[data != end]
    if not others.any():
        return False  # A picture in two tones.
    on_its_side = float((others * np.sign(end)).max())
    if abs(end) in _USUAL_MARKS and abs(end) > _GAP_OF_A_USUAL_MARK * on_its_side:
        return True
    return abs(end) > _GAP_OF_ANY_MARK * max(on_its_side, float(np.median(np.abs(others))), top)
