"""The headers of ordinary JPEGs and PNGs, in a tenth of the time that Pillow takes.

Pillow stays the judge. Whatever it might read otherwise, or refuse, is left to it.
"""

from __future__ import annotations

import re
import struct
import zlib
from typing import BinaryIO

from PIL import Image

#: Pillow warns of more, unless a program has changed that.
_USUAL_PIXELS = 89_478_485

_SEGMENT, _FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
_SCAN, _QUANTISATION = 0xFFDA, 0xFFDB
_PASSED_OVER = frozenset({0xFFC4, 0xFFDD, 0xFFFE})  # Huffman tables, restarts and comments.
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_APP0, _APP1, _APP2, _APP13, _APP15 = 0xFFE0, 0xFFE1, 0xFFE2, 0xFFED, 0xFFEF
_TABLES = re.compile(rb"(?:[\0-\x0f].{64})+", re.DOTALL)
_TURNED_BY_XMP = re.compile(rb'tiff:Orientation(?:="|>)[2-8]')
_READ_AHEAD = 4096

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_SHORT, _RATIONAL, _ORIENTATION = 3, 5, 0x112
#: Pillow works with these tags, so each has to be one value of its usual type.
_TAG_TYPES = {_ORIENTATION: _SHORT, 0x11A: _RATIONAL, 0x128: _SHORT}
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8), 1))

_PNG_START = re.compile(
    rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR.{8}"
    rb"(?:[\x01\x02\x04\x08][\0\3]|\x10\0|[\x08\x10][\x02\x04\x06])\0\0[\0\x01]",
    re.DOTALL,
)
_PLAIN_CHUNK = re.compile(
    rb"\0\0\0(?:\x04gAMA| cHRM|\x01sRGB|\tpHYs)"
    rb"|....(?:PLTE|bKGD|sBIT|tIME|iCCP[^\0]+\0\0|tEXt(?:date:|Software\0))",
    re.DOTALL,
)


def plain_header(file: BinaryIO, head: bytes, size: int) -> tuple[int, int, int] | None:
    """What `decoding.probe` gives, or None."""
    is_jpeg = head[:2] == b"\xff\xd8" and head[4:8] != b"ftyp"
    try:
        header = _of_jpeg(file, head) if is_jpeg else _of_png(head)
    except struct.error:  # It ends too soon.
        return None
    most = min(Image.MAX_IMAGE_PIXELS or _USUAL_PIXELS, _USUAL_PIXELS)
    return header if header and 0 < header[0] * header[1] <= most else None


def _of_jpeg(file: BinaryIO, data: bytes) -> tuple[int, int, int] | None:
    """`data` is what has been read of the file. Only the rest of it is kept as more is read."""
    end, frame, orientation, xmp_turns = 2, None, None, False
    while True:
        marker, length = _SEGMENT.unpack_from(data, end)
        start, end = end + 4, end + 2 + length
        if length < 2:
            return None
        if end + 4 > len(data):
            data = data[start:] + file.read(end - len(data) + _READ_AHEAD)
            start, end = 0, end - start
        if marker in _PASSED_OVER:
            continue
        if marker == _QUANTISATION:
            if not _TABLES.fullmatch(data, start, end):
                return None
        elif marker == _APP1:
            if not data.startswith(b"Exif\0\0", start):
                xmp_turns = xmp_turns or bool(_TURNED_BY_XMP.search(data, start, end))
            elif orientation is None:
                if (orientation := _exif_orientation(data[start + 6 : end])) is None:
                    return None
            else:
                return None
        elif _APP0 <= marker <= _APP15:
            # Pillow trips over short segments and cut-off resources. MPF has several pictures.
            if (
                length < 9
                or (marker == _APP2 and (length < 16 or data.startswith(b"MPF\0", start)))
                or (marker == _APP13 and data.startswith(b"8BIM", end - 6))
            ):
                return None
        elif marker in _FRAMES and not frame:
            bits, height, width, channels = frame = _FRAME.unpack_from(data, start)
            if bits != 8 or channels not in (1, 3) or length != 8 + 3 * channels:
                return None
        elif marker == _SCAN and frame and end <= len(data) and (orientation or not xmp_turns):
            return width, height, orientation or 1
        else:
            return None


def _exif_orientation(tiff: bytes) -> int | None:
    """0 if it states none."""
    if (order := _BYTE_ORDERS.get(tiff[:4])) is None:
        return None
    (first,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, first)
    if (end := first + 2 + 12 * count) + 4 > len(tiff):
        return None
    orientation = 0
    for tag, kind, values, place in struct.iter_unpack(f"{order}HHII", tiff[first + 2 : end]):
        size = values * _TYPE_BYTES.get(kind, 0)
        if kind not in _TYPE_BYTES or (size > 4 and place + size > len(tiff)):
            return None
        if tag in _TAG_TYPES and (kind != _TAG_TYPES[tag] or values != 1):
            return None
        if tag == _ORIENTATION:
            if orientation:
                return None
            value = place >> 16 if order == ">" else place & 0xFFFF
            orientation = value if 1 <= value <= 8 else 1
    return orientation


def _of_png(head: bytes) -> tuple[int, int, int] | None:
    if not _PNG_START.match(head):
        return None
    start = 8
    while True:
        (length,) = struct.unpack_from(">I", head, start)
        (checksum,) = struct.unpack_from(">I", head, end := start + 8 + length)
        is_plain = start == 8 or _PLAIN_CHUNK.match(head, start, end)
        if not is_plain or zlib.crc32(head[start + 4 : end]) != checksum:
            return None
        start = end + 4
        if head.startswith(b"IDAT", start + 4):
            width, height = struct.unpack_from(">II", head, 16)
            return width, height, 0
