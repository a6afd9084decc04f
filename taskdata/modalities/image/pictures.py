"""A loaded image, which box of it to keep, and how to get that resized.

A box is (left, top, width, height).
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from taskdata.errors import DataError
from taskdata.loading.dataset import Draw
from taskdata.modalities.image import decoding
from taskdata.modalities.image.resizing import Resizer

# libjpeg's warnings that pixels are lost. Pillow would fill them in with grey, and say nothing.
_LOST_PIXELS = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST", re.I)
_REVERSE_TURNS = {6: 8, 8: 6}  # Each of the others undoes itself.
_TRIES = 10
_WIDEST = 4 / 3

#: An upright (height, width).
Shape = tuple[int, int]


@dataclass(slots=True)
class Pixels:
    """Crops are drawn on the image as it is stored, and turned upright when they are small."""

    pixels: np.ndarray
    #: The image's own size, if the pixels have only one `shrink`th of each side.
    full_size: tuple[int, int] | None = None
    shrink: int = 1
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        return self.full_size or (self.pixels.shape[1], self.pixels.shape[0])

    def __deepcopy__(self, memo: Any) -> Pixels:
        return self  # Cropping copies from it, and never changes it.

    def decoded(self, least_side: float, side: float) -> Pixels:
        return self


@dataclass(slots=True)
class Jpeg:
    """Stays encoded until its crop is known: a large crop needs only a fraction of the pixels."""

    data: bytes
    size: tuple[int, int]
    orientation: int

    def decoded(self, least_side: float, side: float) -> Pixels:
        """As few pixels as leave `side` of them to a box whose shorter side is `least_side`."""
        shrink = 8
        while shrink > 1 and least_side < side * shrink:
            shrink //= 2
        width, height = -(-self.size[0] // shrink), -(-self.size[1] // shrink)
        try:
            pixels = simplejpeg.decode_jpeg(
                self.data, min_width=width, min_height=height, min_factor=shrink
            )
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise DataError(f"it is damaged or truncated ({error})") from None
            pixels, shrink = decoding.decode(io.BytesIO(self.data), upright=False), 1
        else:
            if pixels.shape[:2] != (height, width):  # Too few pixels to tell the scales apart.
                pixels, shrink = simplejpeg.decode_jpeg(self.data), 1
        return Pixels(pixels, self.size, shrink, self.orientation)


Picture = Pixels | Jpeg


def write_crops(
    pictures: Sequence[Picture], boxes: list[list[int]], crops: Sequence[np.ndarray]
) -> Iterator[None]:
    """Each step resizes a box into its upright (height, width, 3), so an error is its own."""
    resize, steps = Resizer(), []
    # Decoding empties the CPU's caches, after which Python is several times as slow. So all that
    # can be worked out beforehand is.
    for picture, box, crop in zip(pictures, boxes, crops, strict=True):
        target = _turned_back(crop, picture.orientation)
        sides, side = squared(box[2:], shape := target.shape[:2])
        steps.append((picture, min(sides), side, box, shape, target))
    for picture, least, side, (left, top, width, height), shape, target in steps:
        whole = picture.decoded(least, side)
        if (by := whole.shrink) > 1:
            left, top, width, height = left // by, top // by, width // by, height // by
        target[...] = resize(whole.pixels[top : top + height, left : left + width], shape)
        del whole  # Or two would be in memory at once.
        yield


def in_full(picture: Picture) -> Pixels:
    return picture.decoded(least_side=0, side=1)


def as_pil(picture: Picture) -> Image.Image:
    """All of it, upright."""
    return Image.fromarray(_upright(in_full(picture).pixels, picture.orientation))


def shrunk_sizes(sizes: np.ndarray, max_side: int | None) -> np.ndarray:
    """Pairs of sides, each scaled so that its longer is at most `max_side`."""
    if max_side is None:
        return sizes
    longer = sizes.max(axis=-1, keepdims=True).clip(max_side)
    return np.where(sizes > 0, np.rint(sizes * (max_side / longer)).clip(1), 0).astype(np.int64)


def shrunk(picture: Picture, max_side: int | None) -> Picture:
    if max_side is None or max(picture.size) <= max_side:
        return picture
    width, height = shrunk_sizes(np.array(picture.size), max_side).tolist()
    pixels = picture.decoded(max(picture.size), max_side).pixels
    return Pixels(Resizer()(pixels, (height, width)), orientation=picture.orientation)


def as_stored(shape: Shape, orientation: int) -> tuple[int, int]:
    return shape[::-1] if orientation > 4 else shape


def squared(size: Sequence[int], shape: Sequence[int]) -> tuple[tuple[float, float], float]:
    """A (width, height) under the stretch that makes `shape` a square, and that square's side."""
    stretch = math.sqrt(shape[1] / shape[0])
    return (size[0] / stretch, size[1] * stretch), math.sqrt(shape[0] * shape[1])


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    return pixels.swapaxes(0, 1) if orientation > 4 else pixels


def _turned_back(upright: np.ndarray, orientation: int) -> np.ndarray:
    return _upright(upright, _REVERSE_TURNS.get(orientation, orientation))


def random_boxes(
    sizes: np.ndarray, min_scale: float, draw: Draw, wanted: np.ndarray | float
) -> np.ndarray:
    """A random share of the area, at 3/4 to 4/3 of the `wanted` width over height.

    `sizes` is (width, height), and `wanted` a number or a column.
    """
    widths, heights = sizes.T
    chances = draw.uniform(2 * _TRIES + 2, "crop")
    areas = (widths * heights)[:, None] * (min_scale + (1 - min_scale) * chances[:, :_TRIES])
    aspects = wanted * np.exp((2 * chances[:, _TRIES:-2] - 1) * math.log(_WIDEST))
    tried = np.rint(np.sqrt([areas * aspects, areas / aspects])).astype(np.int64)
    fits = (tried >= 1) & (tried <= sizes.T[:, :, None])
    fits, rows = fits[0] & fits[1], np.arange(len(sizes))
    first = fits.argmax(axis=1)
    boxes = tried[:, rows, first].T
    corners = (chances[:, -2:] * (sizes - boxes + 1)).astype(np.int64)
    if not (found := fits[rows, first]).all():
        # Where no try fits, take the middle of the image at the nearest allowed aspect ratio.
        middle = _within(sizes, _matching(sizes, wanted) * _WIDEST)
        boxes = np.where(found[:, None], boxes, middle)
        corners = np.where(found[:, None], corners, (sizes - middle) // 2)
    return np.concatenate([corners, boxes], axis=1)


def least_side(size: tuple[float, float], min_scale: float) -> float:
    """No random box of an image of this size has a shorter side."""
    return min(*size, int(math.sqrt(size[0] * size[1] * min_scale / _WIDEST)))


def centre_boxes(sizes: np.ndarray, share: float, wanted: np.ndarray | float) -> np.ndarray:
    boxes = _within(sizes, np.minimum(sizes, _matching(sizes, wanted)) * share)
    return np.hstack([(sizes - boxes) // 2, boxes])


def _matching(sizes: np.ndarray, aspect: np.ndarray | float) -> np.ndarray:
    """The width that goes with each height at this aspect ratio, and the height with each width."""
    return np.hstack([sizes[:, 1:] * aspect, sizes[:, :1] / aspect])


def _within(sizes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(boxes), 1, sizes).astype(np.int64)
