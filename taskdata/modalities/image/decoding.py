"""Image files to upright RGB arrays."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from taskdata.errors import DataError, TaskdataError, summarise

EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)
# Not every format that Pillow has: it would hand a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_BITS_PER_SAMPLE_TAG = 258
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MAX_PIXELS = 178_956_970  # Pillow refuses more, unless a program changes that for all its users.
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels, the most that an image may have"
_PNG_SIGNATURE_BYTES = 8
_PNG_NOTES = (b"iCCP", b"iTXt", b"zTXt")
_Result = TypeVar("_Result")


def probe(source: str | BinaryIO) -> tuple[int, int, int]:
    """A file's width and height as stored, and a plain JPEG's EXIF orientation, or else 0."""
    return _despite_large_notes(_probe, source)


def decode(source: str | BinaryIO, upright: bool = True) -> np.ndarray:
    """The first frame, as (height, width, 3) uint8. Transparent parts are white."""
    return _despite_large_notes(lambda file: _decode(file, upright), source)


def _despite_large_notes(
    read: Callable[[str | BinaryIO], _Result], source: str | BinaryIO
) -> _Result:
    """Photo editors write profiles and XMP of more than the 1 MB at which Pillow refuses a PNG.

    That limit is the whole process's, so such a file is read again without its packed notes.
    """
    try:
        return read(source)
    except DataError as error:
        if "decompressed data too large" not in str(error).lower():
            raise
    if not isinstance(source, str):
        source.seek(0)
    data = Path(source).read_bytes() if isinstance(source, str) else source.read()
    kept, start = [data[:_PNG_SIGNATURE_BYTES]], _PNG_SIGNATURE_BYTES
    while start < len(data):
        end = start + int.from_bytes(data[start : start + 4], "big") + 12
        if data[start + 4 : start + 8] not in _PNG_NOTES:
            kept.append(data[start:end])
        start = end
    return read(io.BytesIO(b"".join(kept)))


def _probe(source: str | BinaryIO) -> tuple[int, int, int]:
    with _opened(source) as image:
        if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
            return *image.size, 0
        return *image.size, _orientation(image)


def _decode(source: str | BinaryIO, upright: bool) -> np.ndarray:
    with _opened(source) as file:
        stored_mode = file.tile[0][3] if file.format == "PNG" and file.tile else None
        image: Image.Image = file
        image.load()
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0]
        if upright and (turn := _TURNS.get(_orientation(image))) is not None:
            image = image.transpose(turn)
        clear = image.info.get("transparency")
        if image.mode.startswith(("I", "F")):
            return _deep_grey(np.asarray(image), min(bits, 16), clear)
        if not image.has_transparency_data:
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        # Pillow scales these pixels to 8 bits, but not the colour that stands for transparent.
        if clear is not None and stored_mode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in clear)
        elif clear is not None and stored_mode in ("L;2", "L;4"):
            image.info["transparency"] = clear * 255 // (2 ** int(stored_mode[2]) - 1)
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return np.asarray(white)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
    except TaskdataError:
        raise
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1
    return orientation if orientation in _TURNS else 1


def _deep_grey(stored: np.ndarray, bits: int, clear: int | None) -> np.ndarray:
    """Pillow's own conversion would clip these to white instead of scaling them."""
    top = 1.0 if stored.dtype.kind == "f" else 2.0**bits - 1
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=top, neginf=0)
    low, high = min(float(values.min()), 0), max(float(values.max()), top)
    values *= 255 / (high - low)
    values -= low * 255 / (high - low)
    grey = np.rint(values, out=values).astype(np.uint8)
    if clear is not None:
        grey[stored == clear] = 255
    return np.repeat(grey[:, :, None], 3, axis=2)


@contextmanager
def _opened(source: str | BinaryIO) -> Iterator[ImageFile.ImageFile]:
    Image.init()
    try:
        with Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(_TOO_LARGE)
            yield image
    except UnidentifiedImageError:
        raise DataError("cannot decode it as an image") from None
    except Image.DecompressionBombError:
        raise DataError(_TOO_LARGE) from None
    except (TaskdataError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds for a damaged file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk's fault. EINVAL is a seek to an offset that the file gave.
        raise DataError(f"cannot decode it as an image ({summarise(error)})") from None
