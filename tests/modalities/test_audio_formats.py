import io
import os
import struct
import sys
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings

from taskdata import ConfigError, DataError, TaskdataError
from taskdata.modalities.audio import containers, flac, pyav
from taskdata.modalities.audio.decoding import decode, probe
from taskdata.modalities.audio.frames import parse_feature_encoder_spec
from tests.support.damage import damaged
from tests.support.loading import one_epoch, sources_by_id
from tests.support.sounds import (
    BY_FFMPEG,
    BY_LIBSNDFILE,
    FRAMES,
    RATE,
    SOUND,
    encoded,
    replaced,
    with_flac_length,
)

KINDS = [*BY_LIBSNDFILE, *BY_FFMPEG]
WAV, FLAC, MP3 = map(encoded, ["WAV PCM_16", "FLAC PCM_16", "MP3 MPEG_LAYER_III"])
FLAC_WITHOUT_MD5 = replaced(FLAC, 26, bytes(16))
BARE_MP3 = encoded("mp3 libmp3lame", write_xing="0")
ID3 = b"ID3\4\0\0\0\0\1\0" + bytes(128)


def waveform_of(data):
    """It must also be as long as `probe` says."""
    waveform, rate, _ = decode(io.BytesIO(data))
    assert probe(io.BytesIO(data)) == (len(waveform), rate)
    return waveform


def wav_with_sizes(total=None, samples=None):
    data = WAV if total is None else replaced(WAV, 4, struct.pack("<I", total))
    return data if samples is None else replaced(data, 40, struct.pack("<I", samples))


def likeness(waveform):
    """Its correlation with the sound, at the delay of a codec that does not state its own."""
    padded = np.fft.rfft(waveform, 4 * FRAMES) * np.fft.rfft(SOUND, 4 * FRAMES).conj()
    return np.fft.irfft(padded).max() / np.square(SOUND).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_sound_from_a_path_or_a_file(tmp_path, kind):
    path = tmp_path / os.fsdecode(b"caf\xe9.wav" if sys.platform == "linux" else b"a.wav")
    path.write_bytes(encoded(kind))
    waveform = waveform_of(encoded(kind))
    assert decode(str(path))[0].tobytes() == waveform.tobytes()
    assert probe(str(path)) == (len(waveform), RATE)
    assert len(waveform) == pytest.approx(FRAMES, abs=2048 * (kind in ("adts aac", "asf wmav2")))
    assert likeness(waveform) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "data",
    [
        *map(encoded, KINDS),
        with_flac_length(FLAC, 0),
        with_flac_length(FLAC_WITHOUT_MD5, 0),
        ID3 + FLAC,
        BARE_MP3,
    ],
    ids=[*KINDS, "no length", "no length or checksum", "tagged FLAC", "bare MP3"],
)
def test_a_cut_off_file_is_never_a_short_sample(data):
    whole = waveform_of(data)
    between_frames = set()
    if data in (encoded("adts aac"), BARE_MP3):  # They state no length, so such a cut is whole.
        with av.open(io.BytesIO(data)) as source:
            between_frames = {packet.pos for packet in source.demux()}
    for size in [0, 3, 30, 50, *range(101, len(data), len(data) // 11), len(data) - 2]:
        size += size in between_frames - {0}
        with suppress(DataError):  # Only a cut in what follows the sound may pass.
            assert decode(io.BytesIO(data[:size]))[0].tobytes() == whole.tobytes(), size
            assert size > 0.9 * len(data)


def test_a_cut_between_frames_or_pages_is_noticed(tmp_path):
    ogg, aac = encoded("OGG VORBIS"), encoded("adts aac")
    with av.open(io.BytesIO(encoded("ipod aac"))) as source:
        options = {"movflags": "faststart"}
        with av.open(str(tmp_path / "a.m4a"), "w", container_options=options) as target:
            stream = target.add_stream_from_template(source.streams.audio[0])
            for packet in list(source.demux())[:-1]:
                packet.stream = stream
                target.mux(packet)
    m4a = (tmp_path / "a.m4a").read_bytes()
    assert len(waveform_of(m4a)) == FRAMES
    with av.open(io.BytesIO(MP3)) as source:
        last_mp3_frame = list(source.demux())[-2].pos
    for data, size in [
        (ogg, ogg.rindex(b"OggS")),
        (MP3, last_mp3_frame),
        (aac, aac.rindex(aac[:3]) + 3),
        (FLAC, FLAC.rindex(b"\xff\xf8\x75")),
        (m4a, len(m4a) - packet.size),
    ]:
        for read in (probe, decode):
            with pytest.raises(DataError, match="cut off"):
                read(io.BytesIO(data[:size]))


WRONG_LENGTHS = {
    "WAV of 0": wav_with_sizes(0, 0),
    "WAV never closed": wav_with_sizes(36, 0),
    "WAV from sox": wav_with_sizes(0x7FFFF024, 0x7FFFF000),
    "WAV with too few": wav_with_sizes(samples=1000),
    "WAV with too many": wav_with_sizes(samples=10**6),
    "WAV with a wrong total": wav_with_sizes(total=10**6),
    "WAV and a chunk": wav_with_sizes(len(WAV) + 2000) + b"LIST\xd0\7\0\0" + b"x" * 2000,
    "WAV and a tag": WAV + ID3 + b"x" * 2000,
    "WAV and zeros": WAV + bytes(4000),
    "RF64 of 0": replaced(encoded("RF64 PCM_16"), 20, bytes(24)),
    "AU of 0": replaced(encoded("AU PCM_16"), 8, bytes(4)),
    "SPHERE with too few": encoded("NIST PCM_16").replace(b"-i 24000", b"-i 12000"),
    "FLAC of 0": with_flac_length(FLAC, 0),
    "FLAC of 0, unsummed": with_flac_length(FLAC_WITHOUT_MD5, 0),
    "FLAC with too few": with_flac_length(FLAC, 4096),
    "FLAC with too many": with_flac_length(FLAC, 2**36 - 1),
    "FLAC of 0, tagged": ID3 + with_flac_length(FLAC, 0),
    **{
        f"streamed {kind}": encoded(kind, streamed=True)
        for kind in ("wav pcm_s16le", "aiff pcm_s16be", "au pcm_s16be", "caf pcm_s16le")
    },
    "streamed w64": encoded("w64 pcm_s16le", streamed=True),
    "streamed flac": encoded("flac flac", streamed=True),
}


@pytest.mark.parametrize("name", WRONG_LENGTHS)
def test_a_wrong_or_missing_length_gives_the_whole_sound(tmp_path, name):
    (tmp_path / "a.wav").write_bytes(WRONG_LENGTHS[name])
    (batch,) = one_epoch("audio_pretraining", f"task.data={tmp_path}", "task.normalize=false")
    assert np.array_equal(batch["net_input"]["source"][0], SOUND)


def test_bytes_that_may_be_sound_or_junk_are_refused():
    with pytest.raises(DataError, match="states 1000 bytes of samples, but 96000 follow"):
        decode(io.BytesIO(wav_with_sizes(1036, 1000)))


def test_an_mp3_or_ogg_is_read_past_what_its_start_says():
    count = MP3.index(b"Xing") + 8
    for data, length in [
        (replaced(MP3, count, struct.pack(">I", 5)), FRAMES),
        (replaced(MP3, count, struct.pack(">I", 5000)), FRAMES),
        (MP3.replace(b"Xing", bytes(4)), FRAMES),
        (ID3 + bytes(99) + MP3 + b"TAG" + bytes(125), FRAMES),
        (ID3 + bytes(9000) + MP3.replace(b"Xing", bytes(4)), FRAMES),
        (MP3 + MP3, 2 * FRAMES),
        (encoded("OGG VORBIS") + encoded.__wrapped__("OGG VORBIS"), 2 * FRAMES),
    ]:
        assert length <= len(waveform_of(data)) < length + 3500


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "ogg"])
def test_silence_normalises_to_silence(tmp_path, extension):
    soundfile.write(tmp_path / f"a.{extension}", np.zeros((9000, 2)), 44_100)
    (source,) = sources_by_id(one_epoch("audio_pretraining", f"task.data={tmp_path}")).values()
    assert source.abs().max() < 1e-3


def test_public_test_files_give_what_ffmpeg_makes_of_them(test_data):
    folders = ("wav", "flac", "audio-other")
    paths = [path for name in folders for path in (test_data / "formats" / name).iterdir()]
    assert len(paths) == 27
    for path in paths:
        waveform = waveform_of(path.read_bytes())
        # FFmpeg lacks big-endian WAV, and treats the ends of lossy files in its own way.
        if path.suffix in (".wav", ".flac", ".sph") and "-be" not in path.name:
            expected = pyav.decode(io.BytesIO(path.read_bytes()), "")[0][:, 0]
            np.testing.assert_allclose(waveform, expected, atol=1e-6, err_msg=path.name)


def test_without_miniaudio_pyav_reads_what_libsndfile_cannot(test_data, monkeypatch):
    for path in test_data.glob("formats/flac/[24][25] *"):
        with monkeypatch.context() as patch:
            expected = waveform_of(path.read_bytes())
            patch.setattr(flac, "lib", None)
            np.testing.assert_allclose(waveform_of(path.read_bytes()), expected, atol=1e-6)
            with pytest.raises(DataError):
                decode(io.BytesIO(path.read_bytes()[:-1000]))


def test_without_pyav_the_extra_is_named(monkeypatch):
    m4a = encoded("ipod aac")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match="Reading M4A needs the av extra"):
        probe(io.BytesIO(m4a))
    with pytest.raises(DataError, match="pip install av"):
        probe(io.BytesIO(b"not audio"))


def test_a_tag_that_is_not_utf8_is_no_fault():
    data = encoded("matroska flac")
    assert b"Lavf" in data
    assert len(waveform_of(data.replace(b"Lavf", b"\xe9\xff\xe9\xff"))) == FRAMES


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(WAV)
    with pytest.raises(DataError, match="cannot decode"):
        decode(io.BytesIO(b"ffconcat version 1.0\nfile a.wav\n"))


class Watched(io.BytesIO):
    """Counts its reads, and fails at one of them."""

    def __init__(self, data, failing=None):
        super().__init__(data)
        self.reads = self.bytes = 0
        self.failing, self.error = failing, TaskdataError("the store is down")

    def read(self, size=-1):
        self.reads += 1
        if self.reads == self.failing:
            raise self.error
        self.bytes += len(data := super().read(size))
        return data


@pytest.mark.parametrize(
    "kind", ["WAV PCM_16", "FLAC PCM_16", "MP3 MPEG_LAYER_III", "OGG OPUS", "ipod aac"]
)
@pytest.mark.parametrize("read", [probe, decode])
def test_an_error_of_the_files_own_passes_through(kind, read):
    read(sound := Watched(encoded(kind)))
    for failing in {*range(1, sound.reads, max(sound.reads // 8, 1)), sound.reads}:
        with pytest.raises(TaskdataError) as raised:
            read(file := Watched(encoded(kind), failing))
        assert raised.value is file.error


@pytest.mark.parametrize("extension", ["WAV", "FLAC", "NIST", "MP3"])
def test_probing_reads_a_small_part_of_a_long_file(extension, monkeypatch):
    monkeypatch.setattr(containers, "_MP3_READ_WHOLE", 50_000)
    soundfile.write(file := io.BytesIO(), np.tile(SOUND, 20), RATE, format=extension)
    assert probe(watched := Watched(file.getvalue())) == (20 * FRAMES, RATE)
    assert watched.bytes < 16_000 < len(file.getvalue()) / 4


@pytest.mark.slow
@settings(max_examples=200)
@given(damaged(*map(encoded, KINDS)))
def test_any_bytes_give_a_waveform_or_our_error(data):
    with suppress(DataError):
        assert probe(io.BytesIO(data))[1] > 0
    with suppress(DataError):
        assert np.isfinite(decode(io.BytesIO(data))[0]).all()


@given(damaged(FLAC[:42], with_flac_length(FLAC_WITHOUT_MD5, 0)[:42]))
def test_any_flac_header_gives_a_length_or_our_error(header):
    with suppress(DataError):
        waveform, _, _ = decode(io.BytesIO(header + FLAC[42:]))
        assert len(waveform) == FRAMES


@pytest.mark.filterwarnings("ignore:invalid")
@given(damaged(b"[(512, 10, 5, 'mel')] + [(512, 3, 2)] * 4 + 2 * [(8,2,2)]"))
def test_any_text_gives_layers_or_our_error(data):
    with suppress(ConfigError):
        layers = parse_feature_encoder_spec(data.decode(errors="surrogateescape"))
        assert min(min(layer[:3]) for layer in layers) >= 1
