"""Image files to upright RGB arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from taskdata.errors import DataError

EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)
# Not every format that Pillow has: it would hand a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_BITS_PER_SAMPLE_TAG = 258


def probe(source: str | BinaryIO) -> tuple[int, int, int]:
    """A file's width and height as stored, and a plain JPEG's EXIF orientation, or else 0."""
    with _opened(source) as image:
        if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
            return *image.size, 0
        orientation = 1
        with suppress(Exception):
            orientation = int(image.getexif()[ExifTags.Base.Orientation])
        return *image.size, orientation if 1 <= orientation <= 8 else 1


def decode(source: str | BinaryIO, upright: bool = True) -> np.ndarray:
    """The first frame, as (height, width, 3) uint8. Transparent parts are white."""
    with _opened(source) as image:
        image.load()
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0]
        if upright:
            with suppress(Exception):  # Damaged EXIF data says nothing about the pixels.
                ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _deep_grey(np.asarray(image), min(bits, 16))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            return np.asarray(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _deep_grey(values: np.ndarray, bits: int) -> np.ndarray:
    """Pillow's own conversion would clip these to white instead of scaling them."""
    top = 1.0 if values.dtype.kind == "f" else 2.0**bits - 1
    values = np.nan_to_num(values.astype(np.float64), posinf=top, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), top)
    grey = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    return np.repeat(grey[:, :, None], 3, axis=2)


@contextmanager
def _opened(source: str | BinaryIO) -> Iterator[Image.Image]:
    Image.init()
    try:
        image = Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise DataError("cannot decode it as an image") from None
    with image:
        yield image
