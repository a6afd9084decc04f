"""Tags around a file, channels that cancel, stray values, and the rarer formats."""

import io
import struct

import av
import numpy as np
import pytest
import soundfile

from taskdata import DataError, TaskdataError
from taskdata.modalities.audio.decoding import decode, probe
from tests.modalities.test_audio_formats import KINDS, WRONG_LENGTHS, waveform_of
from tests.support.loading import iterator, make_task, one_epoch, sources_by_id
from tests.support.sounds import FRAMES, RATE, SOUND, encoded

OTHER = np.random.RandomState(1).uniform(-0.3, 0.3, FRAMES)


def id3(size, footer=False):
    fields = bytes([4, 0, 0x10 * footer, *(size >> shift & 0x7F for shift in (21, 14, 7, 0))])
    return b"ID3" + fields + b"x" * size + (b"3DI" + fields) * footer


def ape(size):
    header, footer = (
        b"APETAGEX" + struct.pack("<4I8x", 2000, size + 32, 1, flags << 24)
        for flags in (0xA0, 0x80)
    )
    return header + b"x" * size + footer


ID3V1 = b"TAG" + b"Title".ljust(90, b"\0") + b"1999" + bytes(31)
TAGS = [
    (id3(219), b""),
    (id3(70_000), b""),
    (id3(50, footer=True) + id3(99) + bytes(33), b""),
    (id3(50, footer=True), b""),
    (ape(100), b""),
    (b"", ID3V1),
    (b"", id3(219)),
    (b"", id3(20_000)),
    (b"", id3(200_000, footer=True)),
    (id3(219), ape(200_000) + b"LYRICSBEGINxx000013LYRICS200" + ID3V1),
]
CONTAINERS = {
    **{kind: encoded(kind) for kind in [*KINDS, "IRCAM PCM_16", "VOC PCM_16"]},
    **{name: data for name, data in WRONG_LENGTHS.items() if name.startswith("streamed")},
    "bare MP3": encoded("mp3 libmp3lame", write_xing="0"),
}


def samples(data, *keys):
    batches = one_epoch(
        "audio_pretraining", f"task.data={data}", "task.normalize=false", *keys, evaluation=True
    )
    return list(sources_by_id(batches).values())


def float_wav(values):
    soundfile.write(file := io.BytesIO(), values, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def float_matroska(values):
    layout = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad"}[values.size // len(values)]
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("pcm_f32le", rate=RATE, layout=layout)
        frame = av.AudioFrame.from_ndarray(values.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize("kind", CONTAINERS)
def test_tags_before_or_after_any_container_change_no_sample(tmp_path, kind):
    expected, path = waveform_of(CONTAINERS[kind]), tmp_path / "a.wav"
    for number, (before, after) in enumerate(TAGS):
        path.write_bytes(before + CONTAINERS[kind] + after)
        assert np.array_equal(waveform_of(path.read_bytes()), expected), number
        assert np.array_equal(decode(str(path))[0], expected), number
        assert probe(str(path)) == (len(expected), RATE), number


@pytest.mark.parametrize("data", ["loose", "packed"])
@pytest.mark.parametrize(
    "way", ["task.preload=false", "task.preload=true", "storage.disk_cache.dir={}"]
)
def test_a_tagged_wav_is_the_same_however_it_is_read(test_data, tmp_path, data, way):
    case = test_data / "cases/id3_tags"
    expected = [
        soundfile.read(case / f"loose/{n}.wav", dtype="float32")[0] for n in ("plain", "tagged")
    ]
    assert list(map(len, expected)) == [8000, 16_000]
    for _ in range(2):
        found = samples(case / data, way.format(tmp_path))
        assert [own.numpy().tobytes() for own in found] == [own.tobytes() for own in expected]


@pytest.mark.parametrize("write", [float_wav, float_matroska])
@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([SOUND, -SOUND], SOUND),
        ([SOUND, -0.8 * SOUND + OTHER / 10], 0.9 * SOUND - OTHER / 20),
        ([0.5 + SOUND / 9, 0.5 - SOUND / 9], SOUND / 9),
        ([0 * SOUND, SOUND, -SOUND], SOUND * 2 / 3),
        ([SOUND, SOUND, -SOUND, -SOUND], SOUND),
    ],
)
def test_channels_of_opposite_phase_do_not_cancel(write, channels, expected):
    np.testing.assert_allclose(waveform_of(write(np.stack(channels, 1))), expected, atol=1e-6)


@pytest.mark.parametrize(
    "channels", [[SOUND, -SOUND, OTHER, OTHER], [SOUND, OTHER, -SOUND - OTHER]]
)
def test_no_mix_of_many_channels_is_quieter_than_unrelated_ones_would_be(channels):
    waveform = waveform_of(float_wav(np.stack(channels, 1)))
    assert waveform.var() > 0.99 * np.var(channels, axis=1).sum() / len(channels) ** 2
    assert abs(np.corrcoef(waveform, SOUND)[0, 1]) > 0.5


@pytest.mark.parametrize("write", [float_wav, float_matroska])
@pytest.mark.parametrize(
    "right", [SOUND, OTHER, 0 * SOUND, OTHER - SOUND / 2, -SOUND / 10, np.roll(SOUND, 9)]
)
def test_ordinary_stereo_is_the_plain_mean(write, right):
    stereo = np.stack([SOUND, right], 1).astype(np.float32)
    assert waveform_of(write(stereo)).tobytes() == stereo.mean(axis=1).tobytes()


def test_the_opposite_phase_case_is_its_tone(test_data):
    folder = test_data / "cases/odd_sounds/opposite_phase"
    (waveform,) = samples(folder)
    assert np.array_equal(waveform, soundfile.read(folder / "0.wav", dtype="float32")[0][:, 0])
    assert (len(waveform), np.abs(np.fft.rfft(waveform.numpy())).argmax()) == (1600, 100)


def test_the_huge_sample_case_is_a_broken_file(test_data):
    folder = test_data / "cases/odd_sounds/huge_sample"
    with pytest.raises(TaskdataError, match=r"1\.wav: it holds a value of 1e\+30"):
        samples(folder)
    task = make_task("audio_pretraining", f"task.data={folder}", "dataset.on_error=skip")
    with iterator(task) as batches:
        assert list(sources_by_id(batches)) == [0]
        assert [sample["id"] for sample in batches.skipped] == [1]


@pytest.mark.parametrize("write", [float_wav, float_matroska])
@pytest.mark.parametrize(
    ("scale", "strays"),
    [(1, [1e30]), (1, [-500]), (1, [1e4, 1e6]), (1, [np.nan]), (2**15, [1e9]), (2**31, [-1e12])],
)
def test_a_stray_value_is_refused_on_any_scale(write, scale, strays):
    values = SOUND * scale
    values[100 : 100 + len(strays)] = strays
    with pytest.raises(DataError, match="it holds"):
        decode(io.BytesIO(write(values)))


@pytest.mark.parametrize(
    "values",
    [
        *(SOUND * scale for scale in (1, 8, 2**15, 2**23, 2**31 / np.abs(SOUND).max())),
        np.append(np.rint(OTHER * 9), 32_767),
        np.append(0 * SOUND, 2**31),
        OTHER * 1e5 * np.exp(-np.arange(FRAMES) / 20),
    ],
)
def test_floats_on_an_integer_scale_are_sound(values):
    assert np.array_equal(waveform_of(float_wav(values)), values.astype(np.float32))


def shortened(values):
    """Shorten, as in the WSJ corpus's SPHERE files, with no prediction. No library writes it."""

    def rice(value, bits):
        return "0" * (value >> bits) + bin(1 << bits | value % (1 << bits))[2:]

    # 16-bit samples, one channel, blocks of 256, and no LPC, means or bytes to skip.
    bits = [rice(9, 2) + rice(field, 9) for field in (5, 1, 256, 0, 0, 0)]
    for block in values.reshape(-1, 256).tolist():
        bits += [rice(0, 2), rice(13, 3), *(rice(max(2 * v, ~(2 * v)), 14) for v in block)]
    stream = "".join([*bits, rice(4, 2)])
    stream += "0" * (-len(stream) % 32)
    return b"ajkg\2" + int("1" + stream, 2).to_bytes(len(stream) // 8 + 1, "big")[1:]


def test_sphere_compressed_with_shorten_is_read(tmp_path):
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i 20480\nsample_rate -i {RATE}\n"
        "sample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        "sample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    )
    data = header.encode().ljust(1024) + shortened((SOUND[:20_480] * 2**15).astype(int))
    (tmp_path / "a.wv1").write_bytes(data)
    assert samples(tmp_path)[0].tolist() == SOUND[:20_480].tolist()
    with pytest.raises(DataError):
        decode(io.BytesIO(data[:-5000]))


def test_rarer_extensions_are_samples(tmp_path):
    kinds = {
        "wave": "WAV",
        "aifc": "AIFF",
        "snd": "AU",
        "nist": "NIST",
        "WV1": "NIST",
        "rf64": "RF64",
    }
    kinds |= {"voc": "VOC", "sf": "IRCAM", "avr": "AVR", "paf": "PAF", "pvf": "PVF"}
    for extension, kind in (kinds | {"mp4": "WAV", "npy": "WAV"}).items():
        (tmp_path / f"a.{extension}").write_bytes(encoded(f"{kind} PCM_16"))
    assert [own.tolist() for own in samples(tmp_path)] == [SOUND.tolist()] * len(kinds)


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.wv", encoded("wv wavpack"), "WavPack"),
        ("a.tta", id3(9) + encoded("tta tta"), "True Audio"),
        ("a.amr", b"#!AMR\n" + bytes(320), "AMR"),
        ("a.pcm", (SOUND * 2**15).astype("<i2").tobytes(), "Bare samples"),
        ("a.snd", (SOUND * 2**15).astype("<i2").tobytes(), "Bare samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_a_broken_sample_and_is_named(tmp_path, name, data, said):
    (tmp_path / "0.wav").write_bytes(encoded("WAV PCM_16"))
    (tmp_path / name).write_bytes(data)
    with pytest.raises(TaskdataError, match=f"{name}: .*{said}.*converted to WAV or FLAC"):
        samples(tmp_path)
    assert len(samples(tmp_path, "dataset.on_error=skip")) == 1


def test_an_image_is_called_one():
    with pytest.raises(DataError, match="it is an image"):
        decode(io.BytesIO(b"\xff\xd8\xff\xe0" + bytes(320)))
