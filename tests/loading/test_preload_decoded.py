"""`preload: decoded`, and `max_side`."""

import os
import shlex
import shutil
import sys
import tarfile
import tempfile

import numpy as np
import psutil
import pytest
import simplejpeg
import torch
from PIL import Image

import taskdata
from taskdata import TaskdataError
from taskdata.corpus import file_column
from taskdata.loading import preloading
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.audio.field import AudioConfig
from taskdata.modalities.image import decoding
from taskdata.storage.store import Store
from taskdata.system import memory
from tests.support import commands, files, objectives
from tests.support.loading import frozen, iterator, make_task, one_epoch, task_of

DECODED = "task.preload=decoded"
IMAGES = "mae_image_pretraining", "task={input_size: 32, batch_size: 4}"
SOUNDS = "audio_pretraining", "task.batch_size=3"


def halved_in_place(waveform):
    waveform *= 0.5
    return waveform


def random_corner(image):
    left = int(torch.randint(8, ()))
    return image.crop((left, 0, left + 32, 32))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Sounds of several formats and rates, and small photos in every orientation."""
    root = tmp_path_factory.mktemp("originals")
    kinds = ("wav", 16_000, 1), ("flac", 16_000, 2), ("flac", 22_050, 1), ("ogg", 44_100, 2)
    rows = []
    for n, (extension, rate, channels) in enumerate(kinds * 2):
        name = f"sounds/{'ab'[n % 2]}/{n}.{extension}"
        files.write_audio(root / name, rate // 2 + 99 * n, rate, channels, seed=n)
        rows += [{"audio_filepath": name, "offset": at, "duration": 0.2} for at in (0.05, 0.25)]
        path, exif = files.write_image(root / f"photos/{'ab'[n % 2]}/{n}.png", seed=n), Image.Exif()
        exif[0x0112] = n + 1
        Image.open(path).save(path.with_suffix(".jpg"), exif=exif)
    objectives.write_rows(root / "segments.jsonl", rows)
    for name in ("sounds", "photos"):
        with tarfile.open(root / f"{name}.tar", "w") as shard:
            for path in sorted((root / name).glob("*/*.[!p]*")):
                shard.add(path, path.name)
    return root


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copy")


@pytest.fixture
def decodes(monkeypatch):
    """Each image that is decoded."""
    calls = []
    for module, name in (simplejpeg, "decode_jpeg"), (decoding, "decode"):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, real=real, **more: calls.append(1) or real(*given, **more)
        )
    return calls


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (SOUNDS, "data: ROOT/sounds"),
        (SOUNDS, "data: ROOT/sounds, max_sample_size: 3000, echo: 2, valid_fraction: 0.3"),
        (SOUNDS, "data: ROOT/sounds, segment_size: 3000"),
        (SOUNDS, "data: ROOT/segments.jsonl"),
        (SOUNDS, "data: ROOT/sounds.tar, sample_rate: 8000"),
        (SOUNDS, f"data: ROOT/sounds, transform: '{__name__}:halved_in_place', ratio: 2"),
        (SOUNDS, "corpora: {a: {data: ROOT/sounds/a}, b: {data: ROOT/sounds/b}}"),
        (IMAGES, "data: ROOT/photos, ratio: 2"),
        (IMAGES, "data: ROOT/photos, max_side: 20, echo: 2"),
        (IMAGES, "data: ROOT/photos, sampler: {_name: image_size, multiple: 8}, dtype: uint8"),
        (IMAGES, "data: ROOT/photos.tar"),
        (IMAGES, f"data: ROOT/photos, train_transform: '{__name__}:random_corner'"),
        (IMAGES, "corpora: {a: {data: ROOT/photos/a}, b: {data: ROOT/photos/b}}"),
    ],
)
def test_batches_are_the_same_bit_for_bit_with_the_files_gone(root, task, keys):
    keys = *task, f"task={{{keys}}}".replace("ROOT", str(root))
    expected = frozen(one_epoch(*keys))
    with iterator(make_task(*keys, DECODED)) as batches:
        shutil.rmtree(root)
        assert frozen(list(batches)) == expected


def test_paired_fields_on_one_column_share_a_copy(table, tmp_path, decodes):
    root = shutil.copytree(table, tmp_path / "copy")
    views = (f"{n}: {{_name: image, column: image, input_size: 32}}" for n in "ab")
    fields = f"fields: {{audio: {{}}, text: {{}}, label: {{}}, {', '.join(views)}}}"
    keys = "paired", f"task={{{objectives.source(root)}, {fields}, batch_size: 4}}"
    expected, task = frozen(one_epoch(*keys)), make_task(*keys, DECODED)
    decodes.clear()
    with iterator(task) as batches:
        shutil.rmtree(root)
        assert frozen(list(batches)) == expected
    assert len(decodes) == 11


def test_each_image_is_decoded_once_in_all_epochs_and_progress_is_shown(root, decodes, caplog):
    task = make_task(*IMAGES, f"task.data={root}/photos", DECODED)
    decodes.clear()
    with caplog.at_level("INFO", "taskdata"), iterator(task) as batches:
        assert sum(batch["nsentences"] for _ in range(3) for batch in batches) == 48
    assert len(decodes) == 16
    assert "preloading mae_image_pretraining train" in caplog.text.lower()


def test_max_side_shrinks_as_pillow_does_and_spares_memory(tmp_path):
    path = files.write_image(tmp_path / "large/0.jpg", (1200, 800))
    (tmp_path / "small").mkdir()
    Image.open(path).resize((60, 40), Image.Resampling.BICUBIC).save(tmp_path / "small/0.png")
    task = make_task(*IMAGES, f"task={{data: {path.parent}, max_side: 60, dtype: uint8}}", DECODED)
    (shrunk,) = iterator(task)
    (expected,) = one_epoch(*IMAGES, f"task={{data: {tmp_path}/small, dtype: uint8}}")
    error = shrunk["net_input"]["source"].int() - expected["net_input"]["source"]
    assert error.abs().float().mean() < 1
    assert 7200 < len(task.dataset("train")._decoded.items._file.data) < 7400


@pytest.mark.parametrize(
    ("task", "folder", "size"), [(IMAGES, "photos", 92_160), (SOUNDS, "sounds", 260_000)]
)
def test_what_will_not_fit_is_refused_before_anything_is_decoded(
    root, monkeypatch, task, folder, size
):
    task = make_task(*task, f"task.data={root / folder}", DECODED)
    shutil.rmtree(root)
    monkeypatch.setattr(preloading, "free_bytes", lambda: size)
    with pytest.raises(TaskdataError, match=r"would take .* and images with max_side"):
        iterator(task)


@pytest.mark.parametrize(
    ("task", "name"), [(IMAGES, "photos/b/3.jpg"), (SOUNDS, "sounds/b/5.flac")]
)
def test_a_cut_off_file_is_refused_at_the_start_or_skipped_as_ever(root, task, name):
    (path := root / name).write_bytes(path.read_bytes()[:-150])
    keys = *task, f"task.data={path.parents[1]}"
    with pytest.raises(TaskdataError, match=name):
        iterator(make_task(*keys, DECODED))
    skipping = *keys, "dataset.on_error=skip"
    assert frozen(one_epoch(*skipping, DECODED)) == frozen(one_epoch(*skipping))


def test_an_excluded_file_is_not_read_and_another_broken_one_still_is_refused(root, command):
    (path := root / "photos/b/3.jpg").write_bytes(path.read_bytes()[:-150])
    data = f"task.data={root}/photos"
    printed = command("check", f"--task={IMAGES[0]}", data, f"--out={root}/found", code=1)
    keys = data, *shlex.split(printed.splitlines()[-1])
    assert frozen(one_epoch(*IMAGES, *keys, DECODED)) == frozen(one_epoch(*IMAGES, *keys))
    (path := root / "photos/a/4.jpg").write_bytes(path.read_bytes()[:-150])
    with pytest.raises(TaskdataError, match=r"4\.jpg"):
        iterator(make_task(*IMAGES, *keys, DECODED))


@pytest.mark.parametrize("preload", ["true", "decoded"])
def test_an_earlier_jobs_copy_hides_no_change_and_only_a_later_job_looks(
    root, monkeypatch, preload
):
    def opened():
        task = make_task(*IMAGES, f"task={{data: {root}/photos, preload: {preload}}}")
        looks.clear()
        return iterator(task)

    looks, look_up = [], Store.look_up
    monkeypatch.setattr(Store, "look_up", lambda *a: looks.append(a) or look_up(*a))
    monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 2)
    monkeypatch.setattr(file_column, "FILES_SAMPLED", 2)
    with opened():
        assert not looks
        with opened():
            assert len(looks) == 16
        files.write_image(root / "photos/a/4.png", seed=99)
        with pytest.raises(TaskdataError, match=r"4\.png has changed"):
            opened()
        with opened() as batches:
            assert frozen(list(batches)) == frozen(one_epoch(*IMAGES, f"task.data={root}/photos"))


def test_a_subclass_may_work_in_place_but_not_decode_in_its_own_way(root):
    class Muting(AudioDataset):
        def transform(self, loaded, draw):
            for waveform in loaded:
                waveform[:100] = 0
            return super().transform(loaded, draw)

    class Reversing(AudioDataset):
        def decode(self, index, source):
            return super().decode(index, source)[::-1]

    def epoch(kind, *keys):
        return frozen(
            list(iterator(task_of(kind(AudioConfig(data=f"{root}/sounds"), "train"), *keys)))
        )

    assert epoch(Muting, DECODED) == epoch(Muting)
    with pytest.raises(TaskdataError, match=r"Reversing decodes in its own way\. Set preload"):
        epoch(Reversing, DECODED)


RANK = """
import sys, time, numpy, simplejpeg, taskdata
real = simplejpeg.decode_jpeg
simplejpeg.decode_jpeg = lambda *a, **k: sys.stdout.write("decoding\\n") and real(*a, **k)
keys = ["task._name=mae_image_pretraining", f"task.data={sys.argv[1]}", "task.preload=decoded"]
task = taskdata.setup_task(taskdata.load_config(None, [*keys, "task.batch_size=1"]))
task.load_dataset("train")
batches = task.get_batch_iterator(task.dataset("train"), num_shards=3, shard_id=int(sys.argv[2]))
assert len(list(batches)) == 2
assert all(each.pixels.sum() for each in task.dataset("train").load(numpy.arange(6)))
print("holding", flush=True)
time.sleep(1000)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_nodes_ranks_decode_once_and_hold_one_copy(tmp_path):
    for n in range(6):
        files.write_image(tmp_path / f"{n}.jpg", (1000, 1000), seed=n)
    jobs = [commands.PythonJob(["-c", RANK, tmp_path, rank]) for rank in range(3)]
    for job in jobs:
        job.wait_for("holding")
    maps = (own for job in jobs for own in psutil.Process(job.process.pid).memory_maps())
    assert 17e6 < sum(own.pss for own in maps if "memfd" in own.path) < 19e6
    assert sum(job.kill().output.count("decoding\n") for job in jobs) == 6


@pytest.mark.slow
def test_worker_processes_read_the_parents_pixels(root):
    keys = *IMAGES, f"task.data={root}/photos"
    expected = frozen(one_epoch(*keys))
    workers = "dataset={worker_type: process, num_workers: 1}"
    with iterator(make_task(*keys, DECODED, workers)) as batches:
        shutil.rmtree(root)
        assert frozen(list(batches)) == expected


@pytest.mark.parametrize("has_memfd", {memory._HAS_MEMFD, False})
def test_the_next_job_removes_what_a_killed_one_left_of_other_data(
    tmp_path, monkeypatch, has_memfd
):
    script = (
        "import os, sys, tempfile, taskdata\n"
        f"tempfile.tempdir, taskdata.system.memory._HAS_MEMFD = sys.argv[1], {has_memfd}\n"
        "rows = taskdata.preload(bytes, 3, key='first')\n"
        "os._exit(0)"
    )
    commands.PythonJob(["-c", script, tmp_path]).finish().succeeded()
    (left,) = tmp_path.glob("*/*-*")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(memory, "_HAS_MEMFD", has_memfd)
    assert list(taskdata.preload(np.int64, 2, key="second")) == [0, 1]
    assert not os.path.lexists(left)
