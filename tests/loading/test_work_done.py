"""Holds the loader's speed by counting its work: files touched, bytes held and objects made."""

import gc
import os
import sys
import threading
import tracemalloc
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from taskdata.loading.dataset import LoadTraits
from taskdata.loading.workers.process import pack_fetcher
from taskdata.storage.local import LocalStorage
from tests.support import commands, files
from tests.support.loading import Numbers, frozen, iterator, make_task, numbers_task, task_of

MODES = ("audio", "image", "text")


def mixed(corpus, *overrides):
    keys = [f"task.{mode}.data={corpus / mode}" for mode in MODES]
    keys += ["task.batch_size=3", "task.image.input_size=64", "task.text.tokens_per_sample=16"]
    return make_task("multimodal_pretraining", *keys, *overrides)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_planning_peaks_under_20_bytes_a_sample_and_goes_through_the_sizes_once():
    class Counted(np.ndarray):
        def __getitem__(self, index):
            found = np.asarray(self)[index]
            read.append(found.size)
            return found

    def three_epochs():
        batches = iterator(task, num_shards=1024, shard_id=3, num_workers=0)
        assert sum(1 for _ in range(3) for _ in batches) > 600

    dataset, read = Numbers(1_000_000, None), []
    sizes = np.random.RandomState(0).randint(32_000, 480_000, 1_000_000).clip(0, 320_000)
    dataset.sizes = sizes.view(Counted)
    task = task_of(dataset, "task.max_tokens=1000000")
    assert peak_bytes(three_epochs) < 20 * len(dataset)
    assert sum(read) // len(dataset) == 1


def test_a_manifest_is_indexed_without_an_object_for_each_line(tmp_path):
    def calls_for(lines):
        path = tmp_path / f"{lines}.tsv"
        path.write_text("/root\n" + "".join(f"a/{n}.flac\t{n + 9}\n" for n in range(lines)))
        events = Counter()
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            task = make_task("audio_pretraining", f"task.data={path}")
        finally:
            sys.setprofile(None)
        assert task.dataset("train").sizes[-1] == lines + 8
        return events.total()

    calls_for(10)  # A process's first read also looks for plugins.
    # Both are long enough that only a sample of their files is looked for.
    assert calls_for(205_000) - calls_for(5000) < 200_000 // 10


def large_folder(root):
    first = files.write_image(root / "0.png", (4, 4))
    for number in range(1, 50_001):
        os.link(first, root / f"{number}.png")
    return "mae_image_pretraining", f"task.data={root}"


def long_manifest(root):
    first = files.write_audio(root / "0.wav", 400)
    for number in range(1, 4097):
        os.link(first, root / f"{number}.wav")
    (root / "a.tsv").write_text(f"{root}\n" + "".join(f"{n}.wav\t400\n" for n in range(4097)))
    return "audio_pretraining", f"task.data={root}/a.tsv"


@pytest.mark.parametrize(
    "write", [pytest.param(large_folder, marks=pytest.mark.slow), long_manifest]
)
def test_opening_a_large_corpus_again_touches_only_256_of_its_files(tmp_path, monkeypatch, write):
    def spy(real):
        return lambda self, address, *rest: touched.append(address) or real(self, address, *rest)

    keys, touched = write(tmp_path), []
    make_task(*keys)
    for name in ("stat", "list", "local_path"):
        monkeypatch.setattr(LocalStorage, name, spy(getattr(LocalStorage, name)))
    assert len(iterator(make_task(*keys))) > 0
    assert len({address for address in touched if address.endswith((".wav", ".png"))}) == 256


def test_an_epoch_reads_each_jpeg_once(tmp_path, monkeypatch):
    paths = [str(files.write_image(tmp_path / f"{number}.jpg")) for number in range(9)]
    task, opened, real = (
        make_task("mae_image_pretraining", f"task.data={tmp_path}"),
        [],
        LocalStorage.local_path,
    )
    monkeypatch.setattr(
        LocalStorage, "local_path", lambda *given: opened.append(given[1]) or real(*given)
    )
    list(iterator(task, max_sentences=2))
    assert sorted(opened) == paths


@pytest.mark.slow
def test_what_a_worker_process_is_sent_does_not_grow_with_the_data(tmp_path):
    def bytes_sent(lines):
        files.write_text(tmp_path / "a.txt", lines)
        (tmp_path / "a.tsv").write_text("/root\n" + "".join(f"{n}.wav\t9\n" for n in range(lines)))
        keys = [f"task.audio={{data: {tmp_path}/a.tsv, valid_fraction: 0.1}}"]
        keys += [f"task.text={{data: {tmp_path}/a.txt, sample_break_mode: eos}}"]
        subtasks = iterator(make_task("multimodal_pretraining", *keys))._subtasks
        return sum(len(pack_fetcher(name, own.fetcher, 1e9)) for name, own in subtasks.items())

    assert bytes_sent(50_000) - bytes_sent(500) < 100


@pytest.mark.parametrize("kind", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_twenty_epochs_leave_no_more_files_threads_or_objects(corpus, kind):
    servers = set(psutil.Process().children())  # Other tests' may still be up.

    def held():
        gc.collect()
        family = [psutil.Process(), *set(psutil.Process().children()) - servers]
        return sum(p.num_fds() + p.num_threads() for p in family), len(gc.get_objects())

    with iterator(mixed(corpus, f"dataset.worker_type={kind}")) as batches:
        counts = []
        for epochs in (4, 20):
            assert sum(1 for _ in range(epochs) for _ in batches)
            counts.append(held())
    assert counts[1][0] == counts[0][0]
    assert counts[1][1] - counts[0][1] < 200


@pytest.mark.parametrize("kind", ["auto", pytest.param("process", marks=pytest.mark.slow)])
def test_a_batch_that_the_caller_holds_never_changes_and_may_be_changed(corpus, kind):
    task = mixed(corpus, f"dataset.worker_type={kind}")
    with iterator(task) as batches:
        kept = [(batch, frozen(batch)) for _ in range(2) for batch in batches]
    assert all(frozen(batch) == was for batch, was in kept)
    for batch, _ in kept:
        batch["net_input"]["source"].zero_()
    assert frozen(list(iterator(task, num_workers=0))) == [was for _, was in kept[: len(kept) // 2]]


@pytest.mark.slow
def test_loader_threads_start_no_team_of_torchs_and_leave_its_settings(tmp_path):
    for number in range(8):
        files.write_image(tmp_path / f"{number}.jpg", (440, 440))
    script = (
        "import sys, psutil, torch, taskdata\n"
        "torch.set_num_threads(4)\n"
        "cfg = taskdata.load_config(None, ['task._name=mae_image_pretraining', *sys.argv[1:]])\n"
        "task = taskdata.setup_task(cfg)\n"
        "task.load_dataset('train')\n"
        "before = psutil.Process().num_threads()\n"
        "batches = task.get_batch_iterator(task.dataset('train'), max_sentences=2)\n"
        "list(batches)\n"
        "print(psutil.Process().num_threads() - before, torch.get_num_threads())\n"
    )
    job = commands.Job([sys.executable, "-c", script, f"task.data={tmp_path}"])
    assert job.finish().succeeded() == "2 4\n"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no /dev/shm")
def test_process_workers_put_nothing_in_shared_memory(corpus):
    servers = set(psutil.Process().children())  # Other tests' may still be up.
    with iterator(mixed(corpus, "dataset.worker_type=process")) as batches:
        held = list(batches)
        family = [psutil.Process(), *set(psutil.Process().children()) - servers]
        mapped = [region for process in family for region in process.memory_maps()]
    assert len(family) == 3
    # tqdm keeps a semaphore there.
    assert sum(region.size for region in mapped if region.path.startswith("/dev/shm")) <= 65_536
    assert not any(torch.Tensor.is_shared(batch["net_input"]["source"]) for batch in held)


def test_instant_batches_leave_the_whole_buffer_to_those_that_take_work():
    class Instant(Numbers):
        load_traits = LoadTraits(is_instant=True)

        def load(self, ids):
            made_at_once.append(threading.current_thread())

    class Heavy(Numbers):
        def load(self, ids):
            loaded.release()

    loaded, made_at_once = threading.Semaphore(0), []
    task = numbers_task({"text": {"count": 1}, "images": {"count": 1}})
    task.dataset("train").datasets.update(text=Instant(9000, None), images=Heavy(300, None))
    with iterator(task, num_workers=2) as batches:
        assert next(iter(batches))["subtask"] == "text"
        assert all(loaded.acquire(timeout=30) for _ in range(4))
        assert not loaded.acquire(timeout=0.3)
    assert made_at_once == [threading.current_thread()]
