"""Turns the values of a row into arrays that a collator can stack."""

from __future__ import annotations

import io
from typing import Any

import datasets
import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

# ImageNet's, as in the task mae_image_pretraining.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_STD = np.array([0.229, 0.224, 0.225], np.float32)


def number_type(feature: Any) -> type | None:
    """The NumPy type for a column of numbers, or of lists of them. None for anything else."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    name = str(getattr(feature, "dtype", ""))
    if name.startswith(("int", "uint")):
        return np.int64
    return np.float32 if name.startswith("float") else np.bool_ if name == "bool" else None


def from_column(value: Any, feature: Any, sample_rate: int) -> Any:
    """Images stay Pillow's, for the user's transform."""
    if isinstance(feature, datasets.Audio):
        return _waveform(value, sample_rate)
    if (dtype := number_type(feature)) is None:
        return value
    try:
        numbers = np.array(value)
    except ValueError:
        return value  # Lists of unequal lengths.
    if numbers.dtype == object:
        raise ValueError("a list has a null in it")
    return numbers.astype(dtype)[()]


def from_image(image: Image.Image, side: int | None) -> np.ndarray:
    """Normalised red, green and blue, channels first."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    image = image.convert("RGB")
    if side is not None:
        image = ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
    return ((np.asarray(image, np.float32) / 255 - _MEAN) / _STD).transpose(2, 0, 1).copy()


def _waveform(stored: dict[str, Any], sample_rate: int) -> np.ndarray:
    # The library's own decoder needs torchcodec, and with it FFmpeg on the system.
    source = io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"]
    channels, rate = soundfile.read(source, dtype="float32", always_2d=True)
    mono = channels.mean(axis=1)
    return mono if rate == sample_rate else soxr.resample(mono, rate, sample_rate)
