import gc
import importlib
import os
import random
import signal
import sys
import threading
import time
import tracemalloc
from collections import UserList

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from taskdata import TaskdataError, build_loader
from taskdata.loading import plain
from taskdata.loading.fetcher import Fetcher, FetchRequest
from taskdata.loading.workers import pool
from taskdata.loading.workers.process import NotPicklable, WorkerProcess, pack_fetcher
from tests.support import commands
from tests.support.loading import Numbers, frozen, iterator, make_task, task_of

pytestmark = pytest.mark.auto_workers

KINDS = ["thread", pytest.param("process", marks=pytest.mark.slow)]


class Noisy:
    """Uses every global generator, as torchvision's transforms use torch's."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.001)
        return {"source": torch.rand(2), "numpy": np.random.rand(2), "python": random.random()}


class Faulty:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 17:
            self.fault()
        return {"source": index}

    def address(self, index):
        return f"row-{index}"


def running():
    return set(threading.enumerate()), {child.pid for child in psutil.Process().children(True)}


def all_modalities(corpus, *overrides):
    keys = [f"task.{name}.data={corpus / name}" for name in ("audio", "image", "text")]
    keys += [f"task.{name}.precompute_mask_config={{}}" for name in ("audio", "image", "text")]
    keys += ["task.image.input_size=64", "task.text.tokens_per_sample=32", "task.batch_size=3"]
    return make_task("multimodal_pretraining", *keys, *overrides)


@pytest.mark.parametrize(
    ("kind", "count"), [("auto", 2), ("thread", 1), ("thread", 3), ("process", 2)]
)
def test_any_workers_give_the_same_tensors_and_close_leaves_none(corpus, kind, count):
    alone, before = iterator(all_modalities(corpus), num_workers=0), running()
    task = all_modalities(corpus, f"dataset.worker_type={kind}")
    with iterator(task, num_workers=count) as batches:
        for _ in range(2):
            assert frozen(list(batches)) == frozen(list(alone))
        next(iter(batches))
        threads, processes = running()
        assert threads > before[0]
        assert len(processes - before[1]) == (count if kind == "process" else 0)
    assert running() == before


@pytest.mark.parametrize("kind", KINDS)
def test_global_generators_are_keyed_by_sample_and_left_as_they_were(kind):
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def reseed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    expected = list(iterator(task_of(Noisy()), max_sentences=3, num_workers=0))
    assert len({value for batch in expected for value in batch["python"].tolist()}) == 24
    reseed()
    undisturbed = [draws() for _ in expected]
    reseed()
    with iterator(task_of(Noisy(), f"dataset.worker_type={kind}"), max_sentences=3) as batches:
        delivered, own = zip(*((batch, draws()) for batch in batches), strict=True)
    assert frozen(list(delivered)) == frozen(expected)
    assert list(own) == undisturbed


def test_prefetch_runs_ahead_but_no_further_than_the_buffer():
    class Counted(Numbers):
        def load(self, ids):
            loaded.release()

    loaded = threading.Semaphore(0)
    with iterator(task_of(Counted(900, None)), num_workers=2, data_buffer_size=5) as batches:
        next(iter(batches))
        assert all(loaded.acquire(timeout=30) for _ in range(1 + 5))
        assert not loaded.acquire(timeout=0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_reaches_the_caller_with_the_address_and_moves_nothing(kind):
    before = running()
    batches = iterator(
        task_of(Faulty(lambda: 1 / 0), f"dataset.worker_type={kind}"), max_sentences=4
    )
    states = [batches.state_dict()]
    with pytest.raises(TaskdataError, match="row-17: ZeroDivisionError") as caught:
        states.extend(batches.state_dict() for _ in batches)
    assert "division by zero" in str(caught.value.__cause__)
    assert batches.state_dict() == states[-1]
    assert running() == before


def test_an_error_in_a_whole_batch_load_is_traced_to_its_sample():
    class BrokenSample(Numbers):
        def load(self, ids):
            if 17 in ids:
                raise OSError("no luck")

    with pytest.raises(TaskdataError, match=r"BrokenSample\[17\]: OSError: no luck"):
        list(iterator(task_of(BrokenSample(40, None))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "how"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"), (lambda: os._exit(3), "code 3")],
)
def test_a_workers_death_names_the_sample_that_it_was_reading(fault, how):
    before = running()
    with pytest.raises(TaskdataError, match=rf"died .*{how}.* while reading row-17\. "):
        list(iterator(task_of(Faulty(fault), "dataset.worker_type=process"), num_workers=1))
    assert running() == before


def test_a_dataset_that_cannot_cross_into_a_process_says_so():
    task = task_of(Faulty(threading.Lock()), "dataset.worker_type=process")
    with pytest.raises(TaskdataError, match=r"cannot be copied to a worker process.*lock"):
        list(iterator(task))


@pytest.mark.parametrize("kind", KINDS)
def test_an_iterator_that_is_dropped_ends_its_workers(kind):
    before = running()
    next(iter(iterator(task_of(Numbers(900, None), f"dataset.worker_type={kind}"))))
    gc.collect()
    assert running() == before


def test_a_loop_goes_on_after_a_break_or_a_close():
    task = task_of(Numbers(100, None))
    batches, delivered = iterator(task), []
    for interrupt in (lambda: None, batches.close):
        delivered.append(next(iter(batches)))
        interrupt()
    assert frozen(delivered + list(batches)) == frozen(list(iterator(task)))


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import time, taskdata\n"
        "class Squares:\n"
        "    def __len__(self): return 9\n"
        "    def __getitem__(self, index): return {'square': index**2}\n"
        "@taskdata.register_task('squares')\n"
        "class Task(taskdata.Task):\n"
        "    def load_dataset(self, split): self.datasets[split] = Squares()\n"
        "cfg = taskdata.load_config(None, ['task._name=squares', 'dataset.num_workers=2'])\n"
        "task = taskdata.setup_task(cfg)\n"
        "task.load_dataset('train')\n"
        "batches = task.get_batch_iterator(task.dataset('train'))\n"
        "print('sum', sum(int(batch['square'].sum()) for batch in batches), flush=True)\n"
        "time.sleep(200)\n"
    )
    job = commands.Job([sys.executable, script])
    job.wait_for("sum 204")
    workers = job.process.children()
    assert len(workers) == 2
    job.process.kill()
    assert all(commands.has_ended(worker, within=60) for worker in workers)


def test_a_schedulers_signal_does_not_end_a_worker_that_is_still_starting():
    fetchers = {"numbers": Fetcher(Numbers(4, None), "numbers", training=True)}
    before = running()[1]
    worker = WorkerProcess(fetchers)
    try:
        (pid,) = running()[1] - before
        os.kill(pid, signal.SIGTERM)
        packed = pack_fetcher("numbers", fetchers["numbers"], np.inf)
        made, _ = worker.load("numbers", packed, FetchRequest(np.arange(4), 0), None)
        assert made.value["nsentences"] == 4
    finally:
        worker.kill()
        worker.close()


class Located(Noisy):
    def __getitem__(self, index):
        where = {"pid": os.getpid(), "thread": threading.current_thread().name}
        return {**super().__getitem__(index), "half": torch.ones(2).bfloat16(), **where}


class Locked(Located):
    def __init__(self):
        self.lock = threading.Lock()


class Unreadable(Located):
    def __reduce__(self):
        return importlib.import_module, ("a_module_that_workers_lack",)


class Large(Located):
    def __init__(self):
        self.rows = np.zeros(200_000, np.uint8)


@pytest.mark.parametrize(
    ("dataset", "warning"),
    [(Located, ""), (Locked, "cannot be copied"), (Unreadable, "lack"), (Large, "would copy")],
)
def test_a_getitem_loads_in_processes_from_its_first_batch_if_it_can(
    dataset, warning, monkeypatch, caplog
):
    monkeypatch.setattr(pool, "_MOST_COPIED_UNASKED", 100_000)
    with iterator(task_of(dataset()), max_sentences=2, num_workers=1) as batches:
        delivered = list(batches)
    assert {int(batch["pid"][0]) == os.getpid() for batch in delivered} == {bool(warning)}
    assert [warning in record.message for record in caplog.records] == [True] * bool(warning)
    expected = iterator(task_of(dataset()), max_sentences=2, num_workers=0)
    for batch, reference in zip(delivered, expected, strict=True):
        assert torch.equal(batch["source"], reference["source"])
        assert torch.equal(batch["half"], reference["half"])


@pytest.mark.parametrize(
    ("kind", "free", "expected"),
    [("auto", 100e9, 16), ("auto", 20e9, 4), ("auto", 1e9, 1), ("process", 1e9, 16)],
)
def test_a_nodes_ranks_start_only_the_processes_that_fit_its_memory(
    kind, free, expected, monkeypatch, caplog
):
    started, dataset = [], Large()
    dataset.rows = np.zeros(20_000_000, np.uint8)
    fetchers = {"large": iterator(task_of(dataset))._subtasks.popitem()[1].fetcher}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(pool, "free_bytes", lambda: int(free))
    monkeypatch.setattr(pool, "WorkerProcess", started.append)  # Real ones would take a minute.
    pool.Workers(fetchers, 16, kind, world_size=32)
    assert len(started) == expected
    assert (f"only {expected} of 16" in caplog.text) == (expected < 16)


@pytest.mark.parametrize("kind", ["memory map", "strided array", "view of a tensor"])
def test_a_dataset_that_is_too_large_for_processes_is_not_copied_to_find_that_out(kind, tmp_path):
    size = 20_000_000
    rows = {
        "memory map": lambda: np.memmap(tmp_path / "tokens.bin", np.uint8, "w+", shape=size),
        "strided array": lambda: np.zeros((size, 2), np.uint8)[:, 0],
        "view of a tensor": lambda: torch.empty(size, dtype=torch.uint8)[:1],
    }[kind]()
    tracemalloc.start()
    try:
        with pytest.raises(NotPicklable, match="holds over 1 MB"):
            pack_fetcher("tokens", Subset(rows, [0]), 1_000_000)
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


def test_a_list_with_a_collate_function_loads_in_processes():
    def collate(paths):
        return {"source": np.full(len(paths), os.getpid())}

    with build_loader(["a.wav", "b.wav"], collator=collate, num_workers=1) as batches:
        assert int(next(iter(batches))["source"][0]) != os.getpid()


@pytest.mark.parametrize("key", ["transform", "train_transform"])
@pytest.mark.parametrize("kind", ["alone", "blend", "paired"])
def test_validation_needs_no_processes_for_a_transform_that_it_does_not_run(corpus, kind, key):
    data, own = f"data: {corpus / 'audio'}", f"{key}: 'numpy:negative'"
    name, keys = {
        "alone": ("audio_pretraining", f"{data}, {own}"),
        "blend": ("audio_pretraining", f"corpora: {{a: {{{data}}}, b: {{{data}}}}}, {own}"),
        "paired": ("paired", f"{data}, fields: {{audio: {{{own}}}}}"),
    }[kind]
    task = make_task(name, f"task={{{keys}}}", splits=["train", "valid"])
    for split in ("train", "valid"):
        with iterator(task, split, num_workers=1) as batches:
            (subtask,) = batches._subtasks.values()
            runner = pool.choose_runner(subtask.fetcher.load_traits, "auto")
            assert (runner is pool.Runner.PROCESSES) == (split == "train" or key == "transform")


class Declared(list):
    uses_global_generators = False

    def __getitem__(self, index):
        return {"source": np.full(3, index), "thread": threading.current_thread().name}


@pytest.fixture
def seedings(monkeypatch):
    keys, seed = [], plain.seed_generators
    monkeypatch.setattr(plain, "seed_generators", lambda key: (keys.append(key), seed(key)))
    return keys


def test_a_dataset_that_declares_no_global_generator_loads_unseeded_in_threads(seedings):
    with build_loader(Declared(range(20)), batch_size=4) as batches:
        names = [name for batch in batches for name in batch["thread"]]
    assert (len(names), seedings) == (20, [])
    assert all(name.startswith("taskdata-loader") for name in names)


@pytest.mark.parametrize(("other", "seeds"), [(Declared, False), (list, False), (UserList, True)])
def test_a_declaration_holds_through_torchs_wrappers_if_it_does_for_all(other, seeds, seedings):
    rows = Subset(ConcatDataset([Declared(range(4)), other([0])]), range(4))
    assert len(list(build_loader(rows, batch_size=2, num_workers=0))) == 2
    assert bool(seedings) == seeds


def test_its_collator_still_gets_seeded_generators():
    def collate(samples):
        return {"source": torch.rand(len(samples))}

    def epoch(seed):
        torch.manual_seed(seed)
        keys = {"collator": collate, "worker_type": "thread"}
        return frozen(list(build_loader(Declared(range(8)), batch_size=4, **keys)))

    assert epoch(1) == epoch(2)


@pytest.mark.parametrize(
    "rows",
    [
        list(range(8)),
        np.zeros((8, 2)),
        TensorDataset(torch.zeros(8, 2)),
        Subset(ConcatDataset([TensorDataset(torch.zeros(8, 2))] * 2), range(8)),
    ],
)
def test_containers_of_rows_need_neither_workers_nor_seeds(rows, seedings):
    before = running()
    with build_loader(rows, batch_size=2) as batches:
        assert sum(batch["nsentences"] for batch in batches) == 8
        assert (running(), seedings) == (before, [])


@pytest.mark.parametrize(("share", "expected"), [(1, 1), (5, 5), (200, 16)])
def test_the_default_workers_are_this_ranks_share_of_the_cores(share, expected, monkeypatch):
    class Together(Numbers):
        def load(self, ids):
            names.add(threading.current_thread().name)
            everyone.wait(30)

    names, everyone = set(), threading.Barrier(expected)
    monkeypatch.setattr(pool, "usable_cores", lambda world_size: share)
    with iterator(task_of(Together(4 * expected, None)), max_sentences=1) as batches:
        assert len(list(batches)) == 4 * expected
    assert len(names) == expected
