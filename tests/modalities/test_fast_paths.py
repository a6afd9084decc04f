"""Each fast path against a plain reference."""

import io
import random

import numpy as np
import pytest
import simplejpeg
import soundfile
import torch
from PIL import Image, ImageOps

from taskdata import Draw, TaskdataError
from taskdata.modalities.audio import decoding, flac
from taskdata.modalities.audio.waveforms import as_floats
from taskdata.modalities.image.pictures import Jpeg, random_boxes, write_crops
from taskdata.modalities.image.resizing import Resizer
from tests.support import files
from tests.support.loading import one_epoch, sources_by_id


def pillows_crop(image, box, side=224):
    left, top, width, height = box
    part = image.convert("RGB").crop((left, top, left + width, top + height))
    return np.asarray(part.resize((side, side), Image.Resampling.BICUBIC)).astype(int)


def crop_of(picture, box, shape):
    next(write_crops([picture], [box], [crop := np.empty((*shape, 3), np.uint8)]))
    return crop


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def test_flac_is_libsndfiles_bit_for_bit(test_data):
    paths = sorted(test_data.glob("corpora/speech/*/*.flac"))[::8]
    paths += [p for p in test_data.glob("formats/flac/*") if p.name[:2] not in ("22", "45")]
    assert len(paths) == 24 + 6
    for path in paths:
        waveform, rate, _ = flac.decode(io.BytesIO(path.read_bytes()))
        expected, expected_rate = soundfile.read(path, dtype="float32", always_2d=True)
        assert (rate, as_floats(waveform).tobytes()) == (expected_rate, expected.tobytes())


def test_without_miniaudio_flac_gives_the_same_samples(tmp_path, monkeypatch):
    path = str(files.write_audio(tmp_path / "a.flac", 9000, channels=2))
    fast = decoding.probe(path), decoding.decode(path)[0].tobytes()
    monkeypatch.setattr(flac, "lib", None)
    assert (decoding.probe(path), decoding.decode(path)[0].tobytes()) == fast


def test_one_flipped_bit_in_a_flacs_frames_is_an_error(tmp_path):
    data, chance = files.write_audio(tmp_path / "a.flac", 30_000).read_bytes(), random.Random(0)
    for _ in range(60):
        damaged = bytearray(data)
        damaged[chance.randrange(200, len(data))] ^= 1 << chance.randrange(8)
        with pytest.raises(TaskdataError, match="damaged"):
            decoding.decode(io.BytesIO(damaged))


@pytest.mark.parametrize(("longest", "mean", "most"), [(None, 0.3, 20), (2000, 1, 20)])
def test_jpeg_crops_are_within_the_stated_tolerance_of_pillows(test_data, longest, mean, most):
    """In levels of 255. docs/reference/images.md states these bounds."""
    for number, path in enumerate(sorted(test_data.glob("corpora/photos/*/*.jpg"))[::10]):
        data, image = path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))
        if longest:
            data = encoded(ImageOps.contain(image, (longest, longest)), quality=90)
            image = Image.open(io.BytesIO(data))
        draw = Draw(np.array([number]), 1, training=True)
        (box,) = random_boxes(np.array([image.size]), 0.2, draw, 1.0)
        # A scaled decode takes the box on its own, coarser grid.
        shrink = 2 ** int(np.clip(np.log2(box[2:].min() / 224), 0, 3))
        expected = pillows_crop(image, box // shrink * shrink)
        errors = np.abs(crop_of(Jpeg(data, image.size, 1), box.tolist(), (224, 224)) - expected)
        assert errors.mean() < mean
        assert errors.max() < most


@pytest.mark.parametrize(("side", "decoded"), [(200, 799), (199, 400), (99, 200), (49, 100)])
def test_a_jpeg_is_decoded_once_and_no_larger_than_its_crop_needs(monkeypatch, side, decoded):
    def spy(*arguments, **options):
        shapes.append((pixels := real(*arguments, **options)).shape)
        return pixels

    shapes, real = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    crop_of(
        Jpeg(encoded(Image.new("RGB", (799, 799))), (799, 799), 1), [0, 0, 500, 399], (side, side)
    )
    assert shapes == [(decoded, decoded, 3)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpegs_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, orientation):
    image, exif = Image.open(files.write_image(tmp_path / ".a.png", (96, 64))), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif)
    ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).save(tmp_path / "b.png")
    keys = f"task.data={tmp_path}", "task.input_size=32", "task.std=[1,1,1]"
    jpeg, png = sources_by_id(one_epoch("mae_image_pretraining", *keys, evaluation=True)).values()
    assert (jpeg - png).abs().max() < 3.01 / 255


def test_a_jpeg_with_stray_bytes_is_read_and_one_with_lost_pixels_is_not(tmp_path):
    data = encoded(Image.open(files.write_image(tmp_path / "a.png", (200, 200))))
    box, tables = [0, 0, 200, 200], data.index(b"\xff\xdb")
    untidy = Jpeg(data[:tables] + b"\0\0" + data[tables:], (200, 200), 1)
    assert (
        crop_of(untidy, box, (150, 150)) == crop_of(Jpeg(data, (200, 200), 1), box, (150, 150))
    ).all()
    with pytest.raises(TaskdataError, match="damaged"):
        crop_of(Jpeg(data[: len(data) // 2] + b"\xff\xd9", (200, 200), 1), box, (150, 150))


def test_reused_buffers_give_what_torchs_public_function_gives():
    resize, chance = Resizer(), np.random.RandomState(0)
    for size in (40, 50), (1, 9), (700, 600), (9, 1), (1, 1), (32, 32), (32, 7), (3, 3):
        for shape in (32, 32), (1, 1), (16, 48):
            pixels = chance.randint(0, 256, (*size, 3), np.uint8)
            image = torch.from_numpy(pixels.reshape(1, *size, 3)).permute(0, 3, 1, 2)
            expected = torch.nn.functional.interpolate(image, shape, mode="bicubic", antialias=True)
            assert np.array_equal(resize(pixels, shape), expected[0].permute(1, 2, 0))
