"""A segment is that part of its whole recording, however it is stored, and only it is read."""

import io
import json
import os
import zipfile

import numpy as np
import pytest
import soundfile

import taskdata
from taskdata import Reference, TaskdataError
from taskdata.corpus import probing
from taskdata.loading.dataset import Draw
from taskdata.modalities.audio import dataset as audio_dataset
from taskdata.modalities.audio import decoding, flac
from taskdata.modalities.audio.waveforms import Part
from tests.support import buckets, files, servers, sounds
from tests.support.loading import frozen, iterator, make_task, one_epoch, sources_by_id
from tests.support.packing import files_below, write_parquet, write_tar, write_zip

RATE, AUDIO = 16_000, "audio_pretraining"
RAW = "task.normalize=false", "task.enable_padding=true"


class Stretches(taskdata.Format):
    extensions = (".stretches",)

    def rows(self, file):
        for _, row in file.records("path"):
            label = row.pop("label", None)
            yield {"audio": Reference(**row), "label": label}


@pytest.fixture(autouse=True)
def stretches(register_format):
    register_format("stretches", Stretches)


def listed(folder, *rows):
    keys = "path", "start_time", "duration", "channels", "label"
    lines = (json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows)
    (folder / "all.stretches").write_text("".join(lines))
    return f"task.data={folder}"


def dataset(*keys, split="train"):
    return make_task(AUDIO, *keys, splits=[split]).dataset(split)


def loaded(samples):
    return samples.load(np.arange(len(samples)))


def whole(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0]


def assert_parts_are_the_wholes(data, tolerance=0, count=3):
    expected = decoding.decode(io.BytesIO(data))[0]
    total = decoding.probe(io.BytesIO(data))[0]
    starts = [0, *np.random.RandomState(0).randint(0, total - 5000, count), total - 700]
    for frames in (range(start, min(start + 5000, total)) for start in starts):
        found = decoding.decode_part(io.BytesIO(data), Part(frames, total))[0]
        np.testing.assert_allclose(found, expected[frames.start : frames.stop], 0, tolerance)


@pytest.mark.parametrize("kind", [*sounds.BY_LIBSNDFILE, *sounds.BY_FFMPEG])
def test_a_part_is_that_of_the_whole_decode(kind):
    assert_parts_are_the_wholes(sounds.encoded(kind), 1e-6 * ("MP3" in kind), count=1)


@pytest.mark.parametrize(
    ("kind", "repeats", "tolerance"),
    [("MP3 MPEG_LAYER_III", 8, 1e-6), ("OGG OPUS", 8, 0), ("OGG VORBIS", 50, 0)],
)
def test_so_it_is_after_a_seek_in_a_lossy_file(kind, repeats, tolerance):
    (container, codec), file = kind.split(), io.BytesIO()
    soundfile.write(file, np.tile(sounds.SOUND, repeats), RATE, codec, format=container)
    assert_parts_are_the_wholes(file.getvalue(), tolerance)


def test_so_it_is_in_real_files(test_data):
    paths = [*test_data.glob("formats/flac/*"), *test_data.glob("formats/audio-other/*")]
    assert len(paths) == 14
    for path in paths:
        channel = (0,)  # Some have channels that cancel in places.
        total, _ = decoding.probe(str(path))
        everything = decoding.decode_part(str(path), Part(range(total), total, channel))[0]
        frames = range(total // 2, total // 2 + 999)
        found = decoding.decode_part(str(path), Part(frames, total, channel))[0]
        np.testing.assert_allclose(found, everything[frames.start : frames.stop], 0, 1e-6)


def test_a_flac_is_searched_through_silence_and_never_decoded_whole(monkeypatch):
    noise = np.random.RandomState(0).randint(-9000, 9000, 150_000).astype(np.int16)
    sound, file = np.concatenate([noise, np.zeros(2_000_000, np.int16), noise[::-1]]), io.BytesIO()
    soundfile.write(file, sound, RATE, format="FLAC")
    monkeypatch.delattr(flac, "_decode_whole")
    for start in (0, 4095, 4096, 149_000, 1_000_000, 2_149_000, 2_200_000, len(sound) - 9000):
        found, _ = decoding.decode_part(file, Part(range(start, start + 9000), len(sound)))
        assert np.array_equal(found * 2**15, sound[start : start + 9000])


def test_damage_in_a_flac_breaks_only_the_segments_that_hold_it(tmp_path):
    path = files.write_audio(tmp_path / "a.flac", 10 * RATE)
    data = path.read_bytes()
    path.write_bytes(sounds.replaced(data, len(data) // 2, b"junk"))
    samples = dataset(listed(tmp_path, ("a.flac", 0, 2), ("a.flac", 4, 2), ("a.flac", 8, 2)))
    assert list(map(len, samples.load(np.array([0, 2])))) == [2 * RATE] * 2
    with pytest.raises(TaskdataError, match=r"a\.flac\[4s-6s\]: it is damaged"):
        samples.load(np.array([1]))


def test_rows_give_their_frames_and_channels_and_each_recording_is_probed_once(
    tmp_path, monkeypatch
):
    a = whole(files.write_audio(tmp_path / "a.wav", RATE, channels=3))
    b = whole(files.write_audio(tmp_path / "b.flac", 22_050, 22_050))[:, 0]
    rows = [("a.wav", 0.25, 0.5, [2]), ("b.flac", 0.1001, 0.5), ("a.wav", 0, None, [0, 1])]
    rows += [("b.flac", 0.5), ("a.wav", 0.9, 0.19)]
    probes, probe = [], probing.probe_file
    monkeypatch.setattr(probing, "probe_file", lambda *given: probes.append(1) or probe(*given))
    samples = dataset(listed(tmp_path, *rows * 20))
    assert len(probes) == 2
    expected = [
        a[4000:12_000, 2],
        decoding.resample(b[2207 : 2207 + 11_025], 22_050, RATE),
        a[:, :2].mean(axis=1),
        decoding.resample(b[11_025:], 22_050, RATE),
        a[14_400:].mean(axis=1),
    ]
    assert all(map(np.array_equal, samples.load(np.arange(5)), expected))
    assert samples.sizes[:5].tolist() == list(map(len, expected))
    names = ["a.wav[0.25s-0.75s, channel 2]", "b.flac[0.1001s-0.6001s]", "a.wav[channel 0+1]"]
    assert list(map(samples.sample_name, range(4))) == [*names, "b.flac[0.5s-end]"]
    assert samples.address(0) == f"{tmp_path}/{names[0]}"


def test_segments_join_whole_files_and_are_mixed_down_by_their_own_sound(tmp_path):
    loose = whole(files.write_audio(tmp_path / "loose/a.wav", 2 * RATE))[:, 0]
    (folder := tmp_path / "listed").mkdir()
    turns_over = np.column_stack([loose, loose * np.repeat([1, -1], RATE)])
    soundfile.write(folder / "b.wav", turns_over, RATE, "FLOAT")
    listed(folder, ("b.wav", 0, 1), ("b.wav", 1, 1))
    samples = dataset(f"task.data=[{tmp_path}/loose, {folder}]")
    assert samples.sizes.tolist() == [2 * RATE, RATE, RATE]
    assert all(map(np.array_equal, loaded(samples), [loose, loose[:RATE], loose[RATE:]]))


def test_times_and_channels_are_in_the_fingerprint_only_where_there_are_some(tmp_path):
    files.write_audio(tmp_path / "a.wav", RATE, channels=2)
    loose = dataset(f"task.data={tmp_path}").fingerprint()
    rows = [("a.wav",), ("a.wav", 0.5), ("a.wav", 0, None, [0]), ("a.wav", 0, None, [1])]
    found = [dataset(listed(tmp_path, row)).fingerprint() for row in rows]
    assert found[0] == loose
    assert len(set(found)) == 4


def test_broken_segments_are_named_checked_skipped_and_excluded(tmp_path, command):
    (folder := tmp_path / "data").mkdir()
    files.write_audio(folder / "a.wav", RATE)
    rows = [(0, 0.5), (0.5, 0.5), (0.5, 0.7), (3,), (-1, 1.5), (0, 0.5, [1])]
    data = listed(folder, *(("a.wav", *row) for row in rows))
    with pytest.raises(TaskdataError, match=r"a\.wav\[0\.5s-1\.2s\]: .* outside .* lasts 1\.000s"):
        one_epoch(AUDIO, data)
    with pytest.raises(TaskdataError, match=r"a\.wav\[0s-0\.5s, channel 1\]: it has no channel 1"):
        dataset(data).load(np.array([5]))
    assert list(sources_by_id(one_epoch(AUDIO, data, "dataset.on_error=skip"))) == [0, 1]
    command("check", f"task._name={AUDIO}", data, "--out", tmp_path / "lists", code=1)
    (out,) = (tmp_path / "lists").iterdir()
    assert list(sources_by_id(one_epoch(AUDIO, data, f"task.exclude={out}"))) == [0, 1]


def test_a_recordings_segments_stay_on_one_side_and_keep_its_label(tmp_path):
    for n in range(12):
        files.write_audio(tmp_path / f"{'ab'[n % 2]}/{n}.wav", 3000, seed=n)
    keys = f"task.data={tmp_path}", "task.valid_fraction=0.4"
    for split in ("train", "valid"):
        uncut, cut = (dataset(*keys, *k, split=split) for k in ([], ["task.segment_size=1000"]))
        names = [cut.sample_name(index).partition("[")[0] for index in cut.ids]
        assert names == list(map(uncut.sample_name, uncut.ids.repeat(3)))
        assert np.array_equal(cut.labels(cut.ids), uncut.labels(uncut.ids).repeat(3))


def test_segment_size_cuts_evenly_and_a_pass_has_all_of_the_sound(tmp_path):
    a = whole(files.write_audio(tmp_path / "a.flac", 10_001))[:, 0]
    files.write_audio(tmp_path / "b.wav", 44_100, 44_100)
    data = listed(tmp_path, ("a.flac",), ("a.flac", 0.1, 0.4), ("a.flac", 0, 0.1), ("b.wav",))
    sizes = dataset(data, "task.segment_size=5000").sizes.tolist()
    assert sizes == [3333, 3334, 3334, 3200, 3200, 1600, *[4000] * 4]
    found = list(sources_by_id(one_epoch(AUDIO, data, *RAW, "task.segment_size=5000")).values())
    assert list(map(len, found)) == sizes
    assert np.array_equal(np.concatenate(found[:6]), np.concatenate([a, a[1600:8000], a[:1600]]))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    files.write_audio(folder / "a.flac", 600_000)
    files.write_audio(folder / "b.wav", 600_000, seed=1)
    files.write_audio(folder / "c.wav", 900, seed=2)
    return folder


def stored_as(way, recordings, web):
    """The key `data` for the recordings, which are put where `web` serves them."""
    contents, folder = files_below(recordings), web.folder
    if "tar" in way:
        write_tar(folder / "all.tar", contents)
    elif "zip" in way:
        method = zipfile.ZIP_DEFLATED if "deflated" in way else zipfile.ZIP_STORED
        write_zip(folder / "all.zip", contents, method)
    elif "parquet" in way:
        write_parquet(folder / "all.parquet", "audio", contents)
    else:
        for name, data in contents.items():
            (folder / name).write_bytes(data)
    if "tsv" in way:
        (folder / "train.tsv").write_text(".\na.flac\t600000\nb.wav\t600000\nc.wav\t900\n")
    web.has_ranges = "no ranges" not in way
    return f"task.data={web.url if 'http' in way else folder}"


CUT = "task.segment_size=200000", "task.batch_size=3"


@pytest.fixture(scope="module")
def cut_batches(recordings):
    return frozen(one_epoch(AUDIO, f"task.data={recordings}", *CUT))


@pytest.mark.parametrize(
    "way",
    [
        *("tar", "zip", "deflated zip", "parquet", "tsv", "http", "http tar", "http tsv"),
        *("http, no ranges", "http preload", "tar preload", "tsv preload", "cache"),
    ],
)
def test_segments_are_the_same_however_they_are_stored(recordings, cut_batches, web, tmp_path, way):
    keys = [stored_as(way, recordings, web), f"task.preload={'preload' in way}"]
    keys += [f"storage.disk_cache.dir={tmp_path}/cache"] * ("cache" in way)
    assert frozen(one_epoch(AUDIO, *keys, *CUT)) == cut_batches


def test_so_they_are_in_a_bucket(recordings, cut_batches):
    with buckets.serving(files_below(recordings)) as endpoint:
        keys = "task.data=s3://bucket", buckets.s3_keys(endpoint)
        assert frozen(one_epoch(AUDIO, *keys, *CUT)) == cut_batches


def test_a_worker_process_reads_recordings_that_are_preloaded_once(recordings, cut_batches):
    keys = "task.preload=true", "dataset.num_workers=1", "dataset.worker_type=process"
    task = make_task(AUDIO, f"task.data={recordings}", *CUT, *keys)
    with iterator(task) as batches:
        assert frozen(list(batches)) == cut_batches
    assert len(task.dataset("train").files.preloaded.items) == 3


@pytest.mark.parametrize("way", ["http", "http tar", "http zip"])
def test_only_a_segments_part_of_a_remote_file_is_fetched(recordings, web, way):
    samples = dataset(stored_as(way, recordings, web), "task.segment_size=10000")
    for index in (30, 90):
        web.forget()
        samples.load(np.array([index]))
        assert sum(web.sent) < 300_000
        assert len(web.requests) <= 4


@pytest.mark.parametrize("cache", ["disk", "memcached"])
def test_a_cache_spares_all_requests_the_second_time(recordings, web, tmp_path, cache):
    def fetched(key):
        samples = dataset(stored_as("http", recordings, web), "task.segment_size=10000", key)
        rounds = []
        for _ in range(2):
            web.forget()
            rounds.append((np.stack(samples.load(np.array([30, 90]))).tobytes(), sum(web.sent)))
        return rounds

    if cache == "disk":
        first, second = fetched(f"storage.disk_cache.dir={tmp_path}/cache")
    else:
        with servers.memcached(tmp_path) as (server, _):
            first, second = fetched(f"storage.memcached.servers=['{server}']")
    assert 0 < first[1] < 600_000
    assert second == (first[0], 0)


@pytest.mark.parametrize("way", ["loose", "cache", "tar", "http", "http tar"])
def test_a_file_that_changes_under_its_segments_is_noticed(recordings, web, tmp_path, way):
    keys = [f"storage.disk_cache.dir={tmp_path}/cache"] * (way == "cache")
    samples = dataset(stored_as(way, recordings, web), "task.segment_size=10000", *keys)
    path = web.folder / ("all.tar" if "tar" in way else "b.wav")
    if "http" not in way:
        path.chmod(0o600)
        assert len(samples.load(np.array([80]))[0]) == 10_000
    path.write_bytes(sounds.replaced(path.read_bytes(), path.stat().st_size - 99_999, b"other"))
    os.utime(path, (1, 1))
    with pytest.raises(TaskdataError, match="has changed since it was indexed"):
        samples.load(np.array([90]))


@pytest.mark.parametrize(
    ("keys", "split"),
    [("echo: 1", "train"), ("echo: 2, enable_padding: false", "train"), ("echo: 1", "valid")],
)
def test_seeking_to_crops_gives_the_batches_of_whole_files(tmp_path, monkeypatch, keys, split):
    folder = tmp_path / split
    files.write_audio(folder / "a.flac", 50_000)
    files.write_audio(folder / "b.sph", 50_000, format="NIST")
    files.write_audio(folder / "short.wav", 900)
    files.write_audio(folder / "slow.wav", 50_000, 8000)
    files.write_audio(folder / "stereo.wav", 50_000, channels=2)
    files.write_audio(folder / "lossy.mp3", 50_000)
    own = f"task={{data: {tmp_path}, max_sample_size: 2000, batch_size: 6, {keys}}}"
    expected = frozen(one_epoch(AUDIO, own, split=split))
    monkeypatch.setattr(audio_dataset, "_FRAMES_WORTH_SEEKING", 0)
    decoded, decode = set(), decoding.decode_compactly
    monkeypatch.setattr(decoding, "decode_compactly", lambda at: decoded.add(at) or decode(at))
    task = make_task(AUDIO, own, splits=[split])
    with iterator(task, split) as batches:
        decoded.clear()  # The first file has been tried.
        assert frozen(list(batches)) == expected
    assert {os.path.basename(path) for path in decoded} - {"a.flac"} == {
        *("short.wav", "slow.wav", "stereo.wav", "lossy.mp3")
    }


def test_a_crop_of_a_long_remote_file_fetches_little_and_has_its_stated_bounds(recordings, web):
    samples = dataset(stored_as("http", recordings, web), "task.max_sample_size=4000", *RAW)
    draw = Draw(np.arange(3), 7, training=True)
    web.forget()
    source = samples.transform(samples.load_for(draw), draw)["net_input"]["source"]
    assert sum(web.sent) < 800_000
    starts, lengths = samples.crop_bounds(draw)
    assert lengths.tolist() == [4000, 4000, 900]
    assert starts[0] > 0
    for row, sound, start, length in zip(source, loaded(samples), starts, lengths, strict=True):
        assert np.array_equal(row[:length], sound[start : start + length])


@pytest.mark.parametrize("name", ["a.flac", "b.wav"])
def test_a_long_file_that_is_cut_off_is_noticed_in_any_crop(recordings, tmp_path, name):
    (tmp_path / name).write_bytes((recordings / name).read_bytes()[:-200])
    files.write_audio(tmp_path / "sound.wav", 900)
    samples = dataset(f"task.data={tmp_path}", "task.max_sample_size=4000")
    with pytest.raises(TaskdataError, match="cut off"):
        samples.load_for(Draw(np.arange(1), 0, training=False))


def test_a_dataset_that_reads_whole_files_refuses_segments(tmp_path):
    class Sizes(taskdata.FileDataset):
        mode, extensions = "audio", (".wav",)
        probe, decode, transform = staticmethod(decoding.probe), None, None

    files.write_audio(tmp_path / "a.wav", RATE)
    listed(tmp_path, ("a.wav",), ("a.wav", 0.5))
    with pytest.raises(TaskdataError, match=r"a\.wav\[0\.5s-end\] is a segment, and Sizes reads"):
        Sizes(taskdata.FileConfig(data=str(tmp_path)), "train")
