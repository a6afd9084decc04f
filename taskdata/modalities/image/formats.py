"""Which files are images, and which of those can be read."""

from __future__ import annotations

import re

from taskdata.errors import DataError

#: Not every format that Pillow has: it would hand a PostScript file named .jpg to Ghostscript.
#: DIB and TGA have no magic number, so they come last.
PILLOW_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "QOI", "DDS", "SGI"),
    *("SUN", "PCX", "XBM", "XPM", "DIB", "TGA"),
)
_READ = """
    .jpg .jpeg .jpe .jfif .jfi .jif .pjpeg .pjp .mpo .png .apng .webp .gif .bmp .dib .avif .avifs
    .tif .tiff .btf .tf8 .ppm .pgm .pbm .pnm .pfm .jp2 .j2k .j2c .jpc .jpf .jpx .qoi .dds .sgi .rgb
    .rgba .ras .pcx .xbm .xpm .tga
"""
# These are samples too, so that they are reported as broken and do not vanish.
_NOT_READ = """
    .heic .heif .hif .jxl .jxr .wdp .hdp .jls .bpg .exr .pam .dcm .dicom .fits .fts
    .dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .rw2 .raf .pef .srw
"""
EXTENSIONS = frozenset((_READ + _NOT_READ).split())

CAMERA_RAW = "a camera's raw file"
CAMERA_RAW_MAGIC = re.compile(
    rb"II\*\0....CR|....ftypcrx |II....HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILM", re.DOTALL
)
MAGIC_BYTES = 132
_NAMES = {
    rb"....ftyp(?:he[iv][cxms]|m[is]f1)": "HEIF (HEIC)",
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


def name_of(head: bytes) -> str | None:
    """The format of a file that Pillow cannot open."""
    return next((name for magic, name in _NAMES.items() if re.match(magic, head, re.DOTALL)), None)


def not_read(name: str | None) -> DataError:
    advice = f": it is {name}, which has to be converted to PNG or JPEG" if name else ""
    return DataError(f"cannot decode it as an image{advice}")
