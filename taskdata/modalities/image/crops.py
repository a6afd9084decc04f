"""Which part of each image to keep: boxes of (left, top, width, height), a batch at a time."""

from __future__ import annotations

import math

import numpy as np

from taskdata.loading.dataset import Draw

_TRIES = 10
_WIDEST = 4 / 3
_CENTRE_SHARE = 224 / 256  # The convention for ImageNet validation.


def random_boxes(sizes: np.ndarray, min_scale: float, draw: Draw) -> np.ndarray:
    """A random share of the area at an aspect ratio of 3:4 to 4:3. `sizes` is (width, height)."""
    widths, heights = sizes.T
    chances = draw.uniform(2 * _TRIES + 2, "crop")
    areas = (widths * heights)[:, None] * (min_scale + (1 - min_scale) * chances[:, :_TRIES])
    aspects = np.exp((2 * chances[:, _TRIES:-2] - 1) * math.log(_WIDEST))
    tried = np.rint(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))).astype(np.int64)
    fits = ((tried >= 1) & (tried <= sizes[:, None, :])).all(axis=2)

    # Where no try fits, take the middle of the image at the nearest allowed aspect ratio.
    fallback = np.minimum(sizes, np.rint(sizes[:, ::-1] * _WIDEST)).astype(np.int64)
    found = fits.any(axis=1, keepdims=True)
    boxes = np.where(found, tried[np.arange(len(sizes)), fits.argmax(axis=1)], fallback)
    spare = sizes - boxes
    corners = np.where(found, (chances[:, -2:] * (spare + 1)).astype(np.int64), spare // 2)
    return np.hstack([corners, boxes])


def least_side(size: tuple[int, int], min_scale: float) -> int:
    """No random box of an image of this size has a shorter side."""
    return min(*size, int(math.sqrt(size[0] * size[1] * min_scale / _WIDEST)))


def centre_boxes(sizes: np.ndarray) -> np.ndarray:
    sides = np.rint(sizes.min(axis=1, keepdims=True) * _CENTRE_SHARE).astype(np.int64)
    return np.hstack([(sizes - sides) // 2, sides, sides])
