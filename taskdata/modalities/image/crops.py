"""Which part of each image to keep: boxes of (left, top, width, height), a batch at a time."""

from __future__ import annotations

import math

import numpy as np

from taskdata.loading.dataset import Draw

_TRIES = 10
_WIDEST = 4 / 3
_CENTRE_SHARE = 224 / 256  # The convention for ImageNet validation.


def random_boxes(
    sizes: np.ndarray, min_scale: float, draw: Draw, wanted: np.ndarray | float = 1.0
) -> np.ndarray:
    """A random share of the area, at 3/4 to 4/3 of the `wanted` width over height.

    `sizes` is (width, height), and `wanted` a number or a column.
    """
    widths, heights = sizes.T
    chances = draw.uniform(2 * _TRIES + 2, "crop")
    areas = (widths * heights)[:, None] * (min_scale + (1 - min_scale) * chances[:, :_TRIES])
    aspects = wanted * np.exp((2 * chances[:, _TRIES:-2] - 1) * math.log(_WIDEST))
    tried = np.rint(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))).astype(np.int64)
    fits = ((tried >= 1) & (tried <= sizes[:, None, :])).all(axis=2)

    # Where no try fits, take the middle of the image at the nearest allowed aspect ratio.
    fallback = _within(sizes, _matching(sizes, wanted) * _WIDEST)
    found = fits.any(axis=1, keepdims=True)
    boxes = np.where(found, tried[np.arange(len(sizes)), fits.argmax(axis=1)], fallback)
    spare = sizes - boxes
    corners = np.where(found, (chances[:, -2:] * (spare + 1)).astype(np.int64), spare // 2)
    return np.hstack([corners, boxes])


def least_side(size: tuple[float, float], min_scale: float) -> float:
    """No random box of an image of this size has a shorter side."""
    return min(*size, int(math.sqrt(size[0] * size[1] * min_scale / _WIDEST)))


def centre_boxes(sizes: np.ndarray, wanted: np.ndarray | float = 1.0) -> np.ndarray:
    boxes = _within(sizes, np.minimum(sizes, _matching(sizes, wanted)) * _CENTRE_SHARE)
    return np.hstack([(sizes - boxes) // 2, boxes])


def _matching(sizes: np.ndarray, aspect: np.ndarray | float) -> np.ndarray:
    """The width that goes with each height at this aspect ratio, and the height with each width."""
    return np.hstack([sizes[:, 1:] * aspect, sizes[:, :1] / aspect])


def _within(sizes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(boxes), 1, sizes).astype(np.int64)
