import os
import shutil
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import taskdata
from taskdata import TaskdataError
from taskdata.loading import preloading
from taskdata.system import cgroups
from taskdata.system import memory as node_memory
from tests.support import commands
from tests.support.loading import Numbers, frozen, iterator, make_task, task_of
from tests.support.web import WebServer


@pytest.fixture(params=["memfd", "file"])
def any_system(request, monkeypatch):
    if request.param == "file":
        monkeypatch.setattr(node_memory, "_HAS_MEMFD", False)


def mixed(root, *keys):
    own = {"audio": "batch_size: 3", "image": "input_size: 32", "text": "tokens_per_sample: 24"}
    data = [f"task.{name}={{data: {root}/{name}, {more}}}" for name, more in own.items()]
    return make_task("multimodal_pretraining", *data, *keys, splits=("train", "valid"))


def test_preloaded_splits_give_the_same_batches_with_their_files_gone(
    corpus, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    root = shutil.copytree(corpus, tmp_path / "copy")
    task = mixed(root, *(f"task.{name}.preload=true" for name in ("audio", "image", "text")))
    splits = {split: iterator(task, split) for split in ("train", "valid")}
    shutil.rmtree(root)
    for split, batches in splits.items():
        assert frozen(list(batches)) == frozen(list(iterator(mixed(corpus), split)))
    bars = capsys.readouterr().err
    assert all(
        f"preloading {label}" in bars for label in ("audio train", "image valid", "text train")
    )


@pytest.mark.slow
def test_worker_processes_read_the_parents_copy(corpus, tmp_path):
    root = shutil.copytree(corpus, tmp_path / "copy")
    keys = "task.audio.preload=true", "task={image_ratio: 0, text_ratio: 0}"
    with iterator(mixed(root, *keys, "dataset={worker_type: process, num_workers: 1}")) as batches:
        shutil.rmtree(root)
        assert frozen(list(batches)) == frozen(list(iterator(mixed(corpus, keys[1]))))


def test_any_value_comes_back_as_a_fresh_copy(tmp_path, any_system):
    table = torch.arange(1_000_000).reshape(1000, -1)

    def load(index):
        return {"row": table[:, index], "half": torch.ones(2).bfloat16(), "array": np.arange(index)}

    rows = taskdata.preload(load, 5, key=str(tmp_path))
    rows[3]["row"].zero_(), rows[3]["array"].fill(0)
    assert (len(rows), len(list(rows)), rows[-2]["array"].tolist()) == (5, 5, [0, 1, 2])
    assert torch.equal(rows[3]["row"], table[:, 3])
    assert rows[0]["half"].dtype == torch.bfloat16
    assert len(rows._file.data) < 100_000


def test_a_copy_is_shared_while_anyone_holds_it_and_then_is_gone(tmp_path, any_system):
    loads = []

    def held():
        return taskdata.preload(lambda index: loads.append(index) or index, 100, key=str(tmp_path))

    first, second = held(), held()
    del first
    assert (list(held()), sorted(loads)) == (list(range(100)), list(range(100)))
    del second
    held()
    assert len(loads) == 200


HOLDER = """
import sys, time, taskdata
def load(index):
    if index == 0:
        print("loading", flush=True)
    return bytes([index]) * 1_000_000
rows = taskdata.preload(load, 100, key=sys.argv[1])
assert all(row[-1] == index for index, row in enumerate(rows))
print("holding", flush=True)
time.sleep(1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_nodes_processes_hold_one_copy_and_a_kill_leaves_none(tmp_path):
    jobs = [commands.PythonJob(["-c", HOLDER, tmp_path]) for _ in range(3)]
    for job in jobs:
        job.wait_for("holding")
    maps = (own for job in jobs for own in psutil.Process(job.process.pid).memory_maps())
    assert 99e6 < sum(own.pss for own in maps if "memfd" in own.path) < 101e6
    assert sum(job.kill().output.count("loading\n") for job in jobs) == 1
    assert taskdata.preload(lambda index: "new", 100, key=str(tmp_path))[0] == "new"


def test_data_that_will_not_fit_is_refused_at_the_start(corpus, tmp_path, monkeypatch):
    loads = []
    with pytest.raises(TaskdataError, match=r"Preloading huge would take 10,0\d\d\.\d\d GB"):
        taskdata.preload(
            lambda n: loads.append(n) or bytes(10**6), 10**7, key=str(tmp_path), name="huge"
        )
    assert len(loads) == 32
    monkeypatch.setattr(preloading, "free_bytes", lambda: 1000)
    for name in ("audio", "text"):
        with pytest.raises(TaskdataError, match=f"task.{name}: Preloading {name} train would take"):
            iterator(mixed(corpus, f"task.{name}.preload=true"))


def test_a_jobs_own_limit_counts_as_the_memory_there_is(tmp_path, monkeypatch):
    for name, text in {
        "max": "5000",
        "current": "3000",
        "stat": "anon 9\ninactive_file 500\n",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    (tmp_path / "memberships").write_text("0::/job\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    assert node_memory.free_bytes() == 2500


@pytest.mark.parametrize("ending", ["error", "interrupt"])
def test_a_failure_or_ctrl_c_ends_it_at_once_and_leaves_no_thread(tmp_path, ending):
    loads, before = [], set(threading.enumerate())

    def load(index):
        loads.append(index)
        if index == 50 and ending == "error":
            raise ValueError("no good")
        if index == 50:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.001)

    with pytest.raises((TaskdataError, KeyboardInterrupt)) as raised:
        taskdata.preload(load, 10**4, key=str(tmp_path), total_bytes=1)
    assert ending == "interrupt" or "sample 50: ValueError: no good" in str(raised.value)
    assert len(loads) < 200
    assert {t.name for t in set(threading.enumerate()) - before} <= {"tqdm_monitor"}


def test_a_failing_read_ends_it_though_others_stall(corpus):
    with WebServer(corpus) as web:
        task = make_task(
            "audio_pretraining",
            f"task={{data: '{web.url}/audio', preload: true}}",
            "storage.timeout=1e6",
        )
        web.fault = lambda request: 404 if request.path.endswith("09.wav") else "stall"
        with pytest.raises(TaskdataError, match=r"09\.wav: HTTP 404"):
            iterator(task)
        assert not [
            thread for thread in threading.enumerate() if thread.name.startswith("taskdata")
        ]


def test_a_dataset_that_cannot_preload_says_what_to_do():
    with pytest.raises(TaskdataError, match=r"call taskdata\.preload"):
        iterator(task_of(Numbers(3, None), "task.preload=true"))
