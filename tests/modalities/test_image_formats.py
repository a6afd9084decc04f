import io
import struct
import zlib
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given
from PIL import Image, ImageOps

from taskdata import DataError, TaskdataError
from taskdata.modalities.image.decoding import decode, probe
from tests.support.damage import damaged
from tests.support.loading import one_epoch, sources_by_id

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]
PICTURE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (3, 4, 3), np.uint8)).resize(
    (48, 36), Image.Resampling.BICUBIC
)
COLOUR = (200, 40, 90)
FLAT, BLACK = Image.new("RGB", (16, 16), COLOUR), Image.new("RGB", (16, 16))

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # Of damaged tags.


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(depth, colour_type, row, transparent):
    """Two pixels. Pillow cannot write these kinds."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"tRNS" + transparent, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def test_pngsuite_and_gifs_give_what_ffmpeg_makes_of_them(test_data):
    paths = [*test_data.glob("formats/pngsuite/*"), *test_data.glob("formats/gif/*")]
    assert len(paths) == 165
    for path in paths:
        with av.open(str(path)) as file:
            frame = next(file.decode(video=0))
        # FFmpeg's scaler refuses a single pixel with a palette.
        if frame.width > 1:
            rgba = frame.to_ndarray(format="rgba").astype(float)
            on_white = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
            assert np.abs(decode(str(path)) - on_white).max() <= 2, path.name


def test_every_public_test_file_has_the_size_that_probing_gives(test_data):
    for folder in ("pngsuite", "jpeg", "webp", "tiff", "gif"):
        for path in (test_data / "formats" / folder).iterdir():
            width, height, _ = probe(str(path))
            pixels = decode(io.BytesIO(path.read_bytes()))
            assert (pixels.shape, pixels.dtype) == ((height, width, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "top"),
    [("12bit.cropped", 4095), ("16bit.MM.cropped", 65_535), ("16bit.deflate", 65_535)],
)
def test_deep_grey_is_scaled_by_its_depth(test_data, name, top):
    path = test_data / f"formats/tiff/{name}.tif"
    expected = np.asarray(Image.open(path)) / top * 255
    assert np.abs(decode(str(path))[..., 0] - expected).max() < 0.501


SAME_COLOUR = {
    "CMYK JPEG": saved(FLAT.convert("CMYK"), "JPEG", quality=98),
    "CMYK TIFF": saved(FLAT.convert("CMYK"), "TIFF"),
    "progressive": saved(FLAT, "JPEG", progressive=True, quality=98),
    "one pixel wide": saved(FLAT.resize((1, 300)), "JPEG", quality=98),
    "cut-off EXIF": saved(FLAT, "JPEG", quality=98, exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01"),
    "a large profile": saved(FLAT, "PNG", icc_profile=bytes(2 << 20)),
    "junk for EXIF": saved(FLAT, "PNG", exif=b"Exif\0\0junk"),
    **{
        f"first frame of {kind}": saved(
            FLAT, kind, save_all=True, append_images=[BLACK.copy()], quality=98
        )
        for kind in ("GIF", "PNG", "WEBP", "MPO")
    },
    "first page": saved(FLAT, "TIFF", save_all=True, append_images=[BLACK.copy()]),
}


@pytest.mark.parametrize("name", SAME_COLOUR)
def test_any_kind_of_file_keeps_its_colour(tmp_path, name):
    (tmp_path / "a.JPEG").write_bytes(SAME_COLOUR[name])
    keys = f"task.data={tmp_path}", "task={input_size: 4, mean: [0, 0, 0], std: [1, 1, 1]}"
    (source,) = sources_by_id(one_epoch("mae_image_pretraining", *keys)).values()
    assert (255 * source[:, 2, 2]).tolist() == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize(
    "data",
    [
        png(2, 0, bytes([0b10_01_0000]), b"\0\2"),
        png(4, 0, b"\x35", b"\0\3"),
        png(16, 0, b"\x12\x34\x55\x55", b"\x12\x34"),
        png(16, 2, 3 * b"\x12\x55" + 3 * b"\x55\x55", 3 * b"\x12\x55"),
    ],
    ids=["2-bit", "4-bit", "16-bit", "16-bit colour"],
)
def test_a_transparent_colour_is_white_at_any_depth(data):
    assert decode(io.BytesIO(data)).tolist() == [[[255] * 3, [85] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_exif_rotation_holds_beyond_jpeg(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, "PNG", exif=exif))))
        data = saved(PICTURE, kind, exif=exif, lossless=True)
        assert np.array_equal(decode(io.BytesIO(data)), expected)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_off_image_is_an_error(kind):
    data = saved(PICTURE, kind)
    for tenths in range(10):
        with pytest.raises(DataError, match="cannot decode"):
            decode(io.BytesIO(data[: len(data) * tenths // 10]))


@pytest.mark.parametrize("kind", FORMATS)
def test_an_error_of_the_files_own_passes_through(kind):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size < 0 or self.tell() + size > 400:
                raise error
            return super().read(size)

        getvalue = read

    error = TaskdataError("the store is down")
    with pytest.raises(TaskdataError) as raised:
        decode(Failing(saved(PICTURE, kind)))
    assert raised.value is error


@pytest.mark.slow
@given(damaged(*(saved(PICTURE, kind) for kind in FORMATS)))
def test_any_bytes_give_pixels_or_our_error(data):
    with suppress(DataError):
        width, height, _ = probe(io.BytesIO(data))
        if width * height < 1 << 20:
            assert decode(io.BytesIO(data)).size == 3 * width * height
