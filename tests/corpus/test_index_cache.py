"""The cache is believed only once it is checked, is built safely, and is its owner's alone."""

import os
import shutil
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest

from taskdata import TaskdataError
from taskdata.corpus import index as index_cache
from taskdata.corpus.cells import index_cells
from taskdata.corpus.index import ReadByRow, cached_index
from taskdata.system import memory as mapping
from tests.support import commands, files
from tests.support.damage import FILE_DAMAGES, damage_file
from tests.support.loading import frozen, iterator, make_task


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKDATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Files of a large index are mapped, and trusted by their times."""
    if request.param == "large":
        monkeypatch.setattr(index_cache, "SMALL_BYTES", 0)
        monkeypatch.setattr(mapping, "_MOST_COPIED_BYTES", 0)
    return request.param


def mixed(corpus):
    return make_task(
        "multimodal_pretraining",
        f"task.audio={{data: {corpus}/audio/valid}}",
        f"task.image={{data: {corpus}/image, input_size: 32}}",
        f"task.text={{data: {corpus}/text/train.txt, tokens_per_sample: 24, valid_fraction: 0.2}}",
        "task.text.sample_break_mode=complete",
        "dataset.num_workers=0",
    )


def long_text(folder):
    files.write_text(folder / "train.txt", 5000)
    return make_task("masked_lm", f"task.data={folder}", "dataset.num_workers=0")


def epoch(task):
    return frozen(list(iterator(task)))


@pytest.mark.slow
@pytest.mark.parametrize("damage", FILE_DAMAGES)
def test_a_damaged_cache_gives_the_same_batches(corpus, cache, size, damage):
    expected = epoch(mixed(corpus))
    for pattern in ("*.npy", "*.bin", "*.idx", "*.txt", "*.json", "checksums"):
        victims = list(cache.glob(f"*/built-*/{pattern}"))
        assert victims
        for victim in victims:
            damage_file(victim, damage)
        assert epoch(mixed(corpus)) == expected, pattern


def test_tokens_that_rot_with_their_times_unchanged_are_never_served(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index_cache, "SMALL_BYTES", 0)
    monkeypatch.setattr(index_cache, "stamp_of", lambda path: [os.path.getsize(path), 0, 0])
    expected = epoch(long_text(tmp_path / "data"))
    damage_file(next(cache.glob("text-*/built-*/text.bin")), "one bit")
    task = make_task("masked_lm", f"task.data={tmp_path}/data", "dataset.on_error=skip")
    with pytest.raises(TaskdataError, match=r"text\.bin, in the index cache, is damaged"):
        epoch(task)
    assert epoch(make_task("masked_lm", f"task.data={tmp_path}/data")) == expected


def test_transcripts_that_rot_with_their_times_unchanged_are_never_served(cache, monkeypatch):
    def texts():
        cells = index_cells([], 9000, lambda names: ((n, f"words {n}") for n in range(9000)))
        return [cells[row] for row in range(9000)]

    monkeypatch.setattr(index_cache, "SMALL_BYTES", 0)
    monkeypatch.setattr(index_cache, "stamp_of", lambda path: [os.path.getsize(path), 0, 0])
    expected = texts()
    damage_file(next(cache.glob("cells-*/built-*/text.npy")), "one bit")
    with pytest.raises(TaskdataError, match=r"text\.npy, in the index cache, is damaged"):
        texts()
    assert texts() == expected


@pytest.mark.parametrize("damage", ["zeros", "cut off"])
@pytest.mark.parametrize("victim", ["text.bin", "*headers.npy"])
def test_damage_under_a_running_job_stops_it(corpus, cache, monkeypatch, victim, damage):
    monkeypatch.setattr(mapping, "_MOST_COPIED_BYTES", 0)
    expected = epoch(task := mixed(corpus))
    time.sleep(0.02)  # Past the file system's clock tick.
    batches = iterator(task)
    for path in cache.glob(f"*/built-*/{victim}"):
        damage_file(path, damage)
    with pytest.raises(TaskdataError, match="in the index cache, is damaged"):
        list(batches)
    assert epoch(mixed(corpus)) == expected


def test_a_cache_that_was_copied_or_touched_is_kept(corpus, cache, size):
    mixed(corpus)
    built = sorted(cache.glob("*/built-*"))
    shutil.copytree(cache.rename(cache.with_name("old")), cache)
    mixed(corpus)
    assert [own for folder in built for own in folder.parent.glob("built-*")] == built


def test_a_large_index_is_not_read_again_at_each_start(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "SMALL_BYTES", 1000)

    def build(draft):
        (draft / "text.bin").write_bytes(bytes(100_000))
        return {}

    folder = cached_index("test", [], build).folder
    monkeypatch.delattr(index_cache, "page_sums")
    assert cached_index("test", [], build).folder == folder


@pytest.mark.parametrize("wrap", [ReadByRow, np.asarray])
def test_a_start_checks_all_arrays_but_those_read_by_row(monkeypatch, wrap):
    monkeypatch.setattr(index_cache, "SMALL_BYTES", 0)
    monkeypatch.setattr(index_cache, "stamp_of", lambda path: [os.path.getsize(path), 0, 0])
    values = np.arange(100_000)
    index = cached_index("test", [], lambda _: {"audio.offset": wrap(values)})
    assert (list(index.arrays), index.facts) == (["audio.offset"], {})
    assert np.array_equal(index["audio.offset"], values)
    damage_file(index.folder / "audio.offset.npy", "one bit")
    again = cached_index("test", [], lambda _: {})
    assert (again.folder == index.folder) == (wrap is ReadByRow)


def test_builders_that_cannot_see_each_others_lock_publish_whole_indexes(monkeypatch):
    monkeypatch.setattr(index_cache, "locked", lambda path: nullcontext())
    rivals = []

    def build(draft, has_rival=True):
        with open(draft / "text.bin", "wb", buffering=0) as file:
            file.write(b"first half, ")
            if has_rival:
                rivals.append(cached_index("test", [], lambda own: build(own, False)))
            file.write(b"second half")
        return {}

    indexes = [cached_index("test", [], build), *rivals]
    assert [own.file("text.bin").tobytes() for own in indexes] == [b"first half, second half"] * 2


@pytest.mark.slow
def test_the_draft_of_a_killed_builder_is_cleared_away(cache):
    script = (
        "import time\n"
        "from taskdata.corpus.index import cached_index\n"
        "cached_index('test', [], lambda _: print('building', flush=True) or time.sleep(999))"
    )
    job = commands.PythonJob(["-c", script])
    job.wait_for("building")
    job.kill()
    assert list(cache.glob("*/draft-*"))
    assert cached_index("test", [], lambda _: {"values": np.arange(2)})["values"].tolist() == [0, 1]
    assert not list(cache.glob("*/draft-*"))


def open_to_others(folder):
    return [path for path in [folder, *folder.rglob("*")] if path.stat().st_mode & 0o077]


def test_the_cache_is_its_owners_alone(corpus, cache, size):
    mask = os.umask(0)
    try:
        mixed(corpus)
    finally:
        os.umask(mask)
    assert open_to_others(cache) == []


@pytest.mark.parametrize("is_shared", [False, True])
def test_what_an_earlier_release_left_open_is_closed_and_nothing_else(cache, is_shared):
    old, other = cache / "text-v1-0123456789abcdef", cache / "notes"
    for folder in [cache, old, other] if is_shared else [cache, old]:
        folder.mkdir()
        folder.chmod(0o755)
    cached_index("test", [], lambda _: {})
    assert sorted(open_to_others(cache)) == ([cache, other] if is_shared else [])


@pytest.mark.slow
def test_an_index_is_built_once_however_many_ranks_ask(tmp_path):
    script = (
        "import sys, time, numpy\n"
        "from taskdata.corpus.index import cached_index\n"
        "def build(draft):\n"
        "    print('building'); time.sleep(1); return {'values': numpy.arange(3)}\n"
        "print(cached_index('test', sys.argv[1:], build)['values'])\n"
    )
    jobs = [commands.Job([sys.executable, "-c", script, tmp_path]) for _ in range(4)]
    outputs = sorted(job.finish().succeeded() for job in jobs)
    assert outputs == ["[0 1 2]\n"] * 3 + ["building\n[0 1 2]\n"]


def test_a_cache_that_cannot_be_written_names_the_variable(corpus, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TASKDATA_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(TaskdataError, match="Set TASKDATA_CACHE"):
        mixed(corpus)
