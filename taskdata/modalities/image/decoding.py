"""Image files to upright RGB arrays."""

from __future__ import annotations

import errno
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from taskdata.corpus.probing import with_shortcut
from taskdata.errors import DataError, TaskdataError, import_extra, summarise
from taskdata.modalities.image import deep_grey, headers
from taskdata.system.files import opened

#: Not every format that Pillow has: it would hand a PostScript file named .jpg to Ghostscript.
#: DIB and TGA have no magic number, so they come last.
_PILLOW_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "QOI", "DDS", "SGI"),
    *("SUN", "PCX", "XBM", "XPM", "DIB", "TGA"),
)
_READ = """
    .jpg .jpeg .jpe .jfif .jfi .jif .pjpeg .pjp .mpo .png .apng .webp .gif .bmp .dib .avif .avifs
    .tif .tiff .btf .tf8 .ppm .pgm .pbm .pnm .pfm .jp2 .j2k .j2c .jpc .jpf .jpx .qoi .dds .sgi .rgb
    .rgba .ras .pcx .xbm .xpm .tga .heic .heics .heif .heifs .hif
"""
# These are samples too, so that they are reported as broken and do not vanish.
_NOT_READ = """
    .jxl .jxr .wdp .hdp .jls .bpg .exr .pam .dcm .dicom .fits .fts
    .dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .rw2 .raf .pef .srw
"""
EXTENSIONS = frozenset((_READ + _NOT_READ).split())

_CAMERA_RAW = "a camera's raw file"
_CAMERA_RAW_MAGIC = re.compile(
    rb"II\*\0....CR|....ftypcrx |II....HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILM", re.DOTALL
)
_HEIF_MAGIC = re.compile(rb"....ftyp(?:he[iv][cxms]|m[is]f1)", re.DOTALL)
_MAGIC_BYTES = 132
_UNREAD_MAGICS = {
    rb"\xff\x0a|....JXL ": "JPEG XL",
    rb"II\xbc": "JPEG XR",
    rb"\xff\xd8(?:\xff[\xe0-\xef].*)?\xff\xf7": "JPEG-LS",
    rb"BPG\xfb": "BPG",
    rb"v/1\x01": "OpenEXR",
    rb"#\?R(?:ADIANCE|GBE)": "Radiance HDR",
    rb"P7\n": "PAM",
    rb"PF\n": "PFM in colour",
    rb".{128}DICM": "DICOM",
    rb"SIMPLE  =": "FITS",
    rb"II[*+]\0|MM\0[*+]": "a damaged or unusual TIFF (as with several bands of floats), or raw",
}
_Tag = ExifTags.Base
# libtiff gives samples in the machine's byte order, and Pillow takes these for big-endian still.
_NATIVE_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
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
_JPEG = b"\xff\xd8\xff"
_PNG_SIGNATURE_BYTES = 8
_PNG_NOTES = (b"iCCP", b"iTXt", b"zTXt")
_Result = TypeVar("_Result")


@with_shortcut(headers.plain_header)
def probe(source: str | BinaryIO) -> tuple[int, int, int]:
    """A plain JPEG's stored width, height and EXIF orientation. Of others, upright ones and 0."""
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
    with opened(source) as file:
        file.seek(0)
        data = file.read()
    kept, start = [data[:_PNG_SIGNATURE_BYTES]], _PNG_SIGNATURE_BYTES
    while start < len(data):
        end = start + int.from_bytes(data[start : start + 4], "big") + 12
        if data[start + 4 : start + 8] not in _PNG_NOTES:
            kept.append(data[start:end])
        start = end
    return read(io.BytesIO(b"".join(kept)))


def _probe(source: str | BinaryIO) -> tuple[int, int, int]:
    with _opened(source) as image:
        tags, orientation = _tiff_tags(image), _orientation(image)
        # Only later Pillows give a TIFF's size upright.
        width, height = (tags[_Tag.ImageWidth], tags[_Tag.ImageLength]) if tags else image.size
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            return width, height, orientation
        return (height, width, 0) if orientation > 4 else (width, height, 0)


def _decode(source: str | BinaryIO, upright: bool) -> np.ndarray:
    with _opened(source) as file:
        stored_mode = file.tile[0][3] if file.format == "PNG" and file.tile else None
        _mend_byte_order(file)
        _require_whole_dds(file)
        image: Image.Image = file
        image.load()  # It turns a TIFF upright.
        turn = _TURNS.get(_orientation(image)) if upright and file.format != "TIFF" else None
        if turn is not None:
            image = image.transpose(turn)
        clear = image.info.get("transparency")
        if image.mode.startswith(("I", "F")):
            return deep_grey.as_rgb(np.asarray(image), _tiff_tags(file), clear)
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
        # A PNG's own method would decode its pixels, to look behind them.
        orientation = int(Image.Image.getexif(image)[_Tag.Orientation])
    except TaskdataError:
        raise
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1
    return orientation if orientation in _TURNS else 1


def _tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _mend_byte_order(file: Any) -> None:
    if file.tile and file.tile[0][0] == "libtiff":
        *where, (mode, *options) = tile = file.tile[0]
        make = getattr(tile, "_make", tuple)  # Later Pillows name a tile's fields.
        file.tile = [make([*where, (_NATIVE_MODES.get(mode, mode), *options)])]


def _require_whole_dds(file: Any) -> None:
    """Older Pillows make the missing pixels black."""
    if file.tile and file.tile[0][0] == "dds_rgb":
        start, bits = file.fp.tell(), file.tile[0][3][0]
        if file.fp.seek(0, io.SEEK_END) < start + file.width * file.height * (bits // 8):
            raise DataError("cannot decode it as an image (it is cut off)")
        file.fp.seek(start)


def _is_camera_raw(tags: Any) -> bool:
    """Such a file is a TIFF whose first picture is only a preview."""
    is_preview = tags.get(_Tag.NewSubfileType) == 1 and _Tag.SubIFDs in tags
    return is_preview or _Tag.DNGVersion in tags


@cache
def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _PILLOW_FORMATS if name in Image.OPEN]


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    file.seek(0)
    if _CAMERA_RAW_MAGIC.match(head := file.read(_MAGIC_BYTES)):
        raise _not_read(_CAMERA_RAW)
    try:
        # Loading all of Pillow's plugins takes as long as indexing a hundred photos.
        image = Image.open(file, formats=["JPEG"] if head[:3] == _JPEG else _known_formats())
    except UnidentifiedImageError:
        if _HEIF_MAGIC.match(head):
            heif = import_extra("pillow_heif", "heic", "Reading HEIC (HEIF)", "pillow-heif")
            file.seek(0)
            return heif.HeifImageFile(file)  # Not registered: that would change the user's Pillow.
        names = (name for magic, name in _UNREAD_MAGICS.items() if re.match(magic, head, re.DOTALL))
        raise _not_read(next(names, None)) from None
    if _is_camera_raw(_tiff_tags(image)):
        raise _not_read(_CAMERA_RAW)
    return image


@contextmanager
def _opened(source: str | BinaryIO) -> Iterator[ImageFile.ImageFile]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, at the wrong width if turned.
    try:
        with opened(source) as file, _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise DataError(_TOO_LARGE) from None
    except (TaskdataError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds for a damaged file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk's fault. EINVAL is a seek to an offset that the file gave.
        raise DataError(f"cannot decode it as an image ({summarise(error)})") from None


def _not_read(name: str | None) -> DataError:
    advice = f": it is {name}, which has to be converted to PNG or JPEG" if name else ""
    return DataError(f"cannot decode it as an image{advice}")
