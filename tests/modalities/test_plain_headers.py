"""The quick readers of headers give what the decoders give, or leave the file to them."""

import io
import random
import struct
import wave
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image

from taskdata.corpus.probing import HEAD_BYTES, FileKind, probe_file
from taskdata.modalities.audio import decoding as audio
from taskdata.modalities.audio import headers as audio_headers
from taskdata.modalities.image import decoding as image
from taskdata.modalities.image import headers as image_headers

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {image: image_headers.plain_header, audio: audio_headers.plain_header}
DAMAGES = 120


def is_read_quickly(modality, data):
    """And it is indexed as it would be by the decoder alone."""

    def indexed(probe):
        return probe_file(FileKind("", (), probe), "a", len(data), lambda: io.BytesIO(data))

    found = indexed(modality.probe)
    assert found == indexed(lambda source: modality.probe(source)), data[:2000]
    file = io.BytesIO(data)
    return bool(found.header and QUICK[modality](file, file.read(HEAD_BYTES), len(data)))


def damaged(data, reach, seed):
    """Cut off, or with a few bytes changed, dropped or added within `reach` of its start."""
    chance = random.Random(seed)
    for _ in range(DAMAGES):
        changed, place = bytearray(data), chance.randrange(min(reach, len(data)))
        new = [chance.choice((0, 1, 2, 5, 255, chance.randrange(256))) for _ in range(2)]
        size, kind = chance.randint(1, 2), chance.randrange(12)
        end = {0: len(data), 1: place}.get(kind, place + size)
        changed[place:end] = b"" if kind in (0, 2) else bytes(new[:size])
        yield bytes(changed)


def picture(kind, mode="RGB", **options):
    Image.new(mode, (24, 16)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def jpeg(*segments):
    data = picture("JPEG")
    return data[:2] + b"".join(segments) + data[20:]  # In place of JFIF's.


def exif(*entries, order="<"):
    """Each entry is a tag, a type, a count, and a short value or the place of a long one."""
    tiff = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}IH", 8, len(entries))
    for entry in entries:
        tiff += struct.pack(order + ("HHIHxx" if entry[1] == 3 else "HHII"), *entry)
    return segment(0xE1, b"Exif\0\0" + tiff + bytes(4))


def xmp(orientation):
    return segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0tiff:Orientation="%d"' % orientation)


def chunk(name, content):
    body = name + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png(*chunks):
    data = picture("PNG")
    return data[:33] + b"".join(chunks) + data[33:]


def with_checksums_mended(data):
    mended, start = data[:8], 8
    while start + 12 <= len(data):
        end = start + 8 + int.from_bytes(data[start : start + 4], "big")
        mended += chunk(data[start + 4 : start + 8], data[start + 8 : end])
        start = end + 4
    return mended


def sound(kind="WAV", subtype="PCM_16", channels=1):
    samples = np.random.RandomState(0).uniform(-1, 1, (300, channels))
    soundfile.write(file := io.BytesIO(), samples, 16_000, subtype, format=kind)
    return file.getvalue()


def wav(between=b"", samples=bytes(600), longer_format=False):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(samples)
    data = file.getvalue()
    format_ = b"\x12\0\0\0" + data[20:36] + b"\0\0" if longer_format else data[16:36]
    body = b"WAVEfmt " + format_ + between + data[36:]
    return b"RIFF" + struct.pack("<I", len(body)) + body


TURNED, RESOLUTION = (0x112, 3, 1, 6), [(0x11A, 5, 1, 8), (0x128, 3, 1, 2)]
PHOTOSHOP = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0\0\0\0\x02ab"
PROFILE = b"sRGB\0\0" + zlib.compress(bytes(40))
PLAIN_IMAGES = {
    "baseline": picture("JPEG"),
    "progressive grey": picture("JPEG", "L", progressive=True, comment="a"),
    "Intel's EXIF": jpeg(exif((0x10F, 2, 9, 8), TURNED, *RESOLUTION)),
    "Motorola's EXIF": jpeg(exif((0x10F, 2, 9, 8), TURNED, *RESOLUTION, order=">"), xmp(3)),
    "no orientation": jpeg(exif(*RESOLUTION), xmp(1)),
    "an editor's": jpeg(
        segment(0xE2, b"ICC_PROFILE\0\1\1"),
        segment(0xED, PHOTOSHOP),
        segment(0xEE, b"Adobe\0d\0\0\0\0\1"),
    ),
    "long notes": jpeg(
        segment(0xFE, bytes(HEAD_BYTES - 9)), exif(TURNED), segment(0xE5, bytes(60_000))
    ),
    **{f"PNG in {mode}": picture("PNG", mode) for mode in ("1", "L", "P", "RGBA", "I;16")},
    "PNG with notes": png(
        chunk(b"gAMA", bytes(4)),
        chunk(b"sRGB", b"\0"),
        chunk(b"pHYs", bytes(9)),
        chunk(b"iCCP", PROFILE),
        chunk(b"tEXt", b"Software\0a"),
    ),
}
ODD_IMAGES = {
    "CMYK": picture("JPEG", "CMYK"),
    "turned by XMP": jpeg(xmp(6)),
    "two EXIFs": jpeg(exif(TURNED), exif((0x112, 3, 1, 3))),
    "two orientations": jpeg(exif(TURNED, (0x112, 3, 1, 3))),
    "a tag that points outside": jpeg(exif((0x10F, 2, 9, 999), TURNED)),
    "a resolution of one byte": jpeg(exif((0x11A, 1, 1, 7), RESOLUTION[1])),
    "a short JFIF": jpeg(segment(0xE0, b"JFIF\0")),
    "a short profile": jpeg(segment(0xE2, b"ICC_PROFILE\0\1")),
    "a cut-off resource": jpeg(segment(0xED, PHOTOSHOP[:20])),
    "several pictures": picture("MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    "too large": picture("JPEG").replace(b"\x08\0\x10\0\x18", b"\x08\xff\xff\xff\xff"),
    "a turned PNG": png(chunk(b"eXIf", exif(TURNED)[10:])),
    "a profile of no known method": png(chunk(b"iCCP", PROFILE.replace(b"\0\0", b"\0\1", 1))),
}
PLAIN_SOUNDS = {
    **{kind: sound("WAV", kind, 2) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32")},
    "FFmpeg's": wav(b"LIST\x1a\0\0\0INFOISFT\x0e\0\0\0Lavf58.76.100\0"),
    "with a count": wav(b"fact\4\0\0\0\x2c\1\0\0", longer_format=True),
    "FLAC": sound("FLAC"),
}


@pytest.mark.parametrize("name", PLAIN_IMAGES)
def test_a_plain_image_is_read_quickly_and_a_damaged_one_as_by_pillow(name):
    data = PLAIN_IMAGES[name]
    assert is_read_quickly(image, data)
    is_png = "PNG" in name
    reach = data.index(b"IDAT") + 8 if is_png else data.index(b"\xff\xc4") + 8
    for changed in damaged(data, reach, name):
        is_read_quickly(image, changed)
        if is_png:
            is_read_quickly(image, with_checksums_mended(changed))


def test_an_image_that_ends_anywhere_in_its_header_is_judged_as_by_pillow():
    for data in (PLAIN_IMAGES["Intel's EXIF"], PLAIN_IMAGES["PNG with notes"]):
        assert {is_read_quickly(image, data[:end]) for end in range(len(data))} == {True, False}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_an_odd_image_is_left_to_pillow(name):
    assert not is_read_quickly(image, ODD_IMAGES[name])


def test_a_programs_lower_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert not is_read_quickly(image, picture("JPEG"))


@pytest.mark.parametrize("name", PLAIN_SOUNDS)
def test_a_plain_sound_is_read_quickly_and_a_damaged_one_as_by_its_decoder(name):
    data = PLAIN_SOUNDS[name]
    assert is_read_quickly(audio, data)
    for changed in (*damaged(data, 84, name), data[:-1], data[:-200], data + bytes(2000)):
        is_read_quickly(audio, changed)


@pytest.mark.parametrize("samples", [b"", b"wvpk" + bytes(96), b"OggS" + bytes(96)])
def test_an_odd_wav_is_left_to_libsndfile(samples):
    assert not is_read_quickly(audio, wav(samples=samples))


@pytest.mark.parametrize(("modality", "least"), [(image, 100), (audio, 8)])
def test_real_files_of_every_format_are_indexed_as_by_the_decoders(test_data, modality, least):
    paths = [path for path in test_data.glob("formats/*/*") if path.suffix in modality.EXTENSIONS]
    assert sum(is_read_quickly(modality, path.read_bytes()) for path in paths) >= least
