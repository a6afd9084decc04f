"""The built-ins pass the conformance suite, and each kind of fault fails it by name."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import taskdata
from taskdata.testing import check_dataset, check_sampler, check_storage, check_task


@pytest.mark.slow
def test_the_built_in_tasks_and_datasets_pass(corpus):
    keys = [f"task.{mode}.data={corpus / mode}" for mode in taskdata.Modality]
    sizes = ["task.image.input_size=32", "task.text.tokens_per_sample=24", "task.batch_size=4"]
    check_task("multimodal_pretraining", [*keys, *sizes, "task.text_ratio=1.5"])


@pytest.mark.parametrize("name", ["sequential", "random", "length", "block"])
def test_the_built_in_samplers_pass(name):
    check_sampler(name)


def test_the_built_in_backend_passes(corpus):
    check_storage(f"file://{corpus}/image", corpus / "image")


class Rows:
    def __init__(self):
        self.cache = np.arange(20.0).reshape(10, 2)

    def __len__(self):
        return len(self.cache)


class Steps(Rows, taskdata.Dataset):
    def load(self, ids):
        return self.cache[ids]

    def transform(self, loaded, draw):
        return {"source": loaded + draw.uniform(2, "noise")}


class OwnGenerator(Rows):
    def __getitem__(self, index):
        return self.cache[index] + np.random.default_rng().random(), 0


class GlobalGenerator(Steps):
    def transform(self, loaded, draw):
        return {"source": loaded + np.random.rand()}


class DeniesItsChance(Rows):
    uses_global_generators = False

    def __getitem__(self, index):
        return {"source": self.cache[index] + np.random.rand()}


class ChanceInLoad(Steps):
    def load(self, ids):
        return self.cache[ids] + np.random.rand()


class ItemInPlace(Rows):
    def __getitem__(self, index):
        row = self.cache[index]
        row += 1
        return {"source": row}


class TransformInPlace(Steps):
    def transform(self, loaded, draw):
        loaded -= 1
        return {"source": loaded}


class GivesAView(Steps):
    def transform(self, loaded, draw):
        return {"source": self.cache[draw.ids[0] :][:1]}


class HoldsALock(Steps):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class ByProcess(Steps):
    def transform(self, loaded, draw):
        return {"source": loaded + os.getpid()}


class Raises(Rows):
    def __getitem__(self, index):
        return {"source": 1 // (index - 7)}


def test_a_sound_dataset_passes():
    check_dataset(Steps(), batch_size=3)


@pytest.mark.parametrize(
    ("dataset", "verdict"),
    [
        (OwnGenerator, 'is not repeatable: on a second reading, "source" differs in batch 0'),
        (GlobalGenerator, "is not repeatable: on a second reading"),
        (DeniesItsChance, "is not repeatable: on a second reading.*uses_global_generators"),
        (ChanceInLoad, "is not repeatable: the value of what load gives for sample 0"),
        (ItemInPlace, 'mutates what it cached: reading sample 0 again changed "source"'),
        (TransformInPlace, "mutates what it cached: transform changed"),
        (GivesAView, 'hands out memory that it keeps, as "source"'),
        (HoldsALock, "cannot cross into a worker process: .*lock"),
        (ByProcess, "changes in a worker process"),
        (Raises, "fails: ZeroDivisionError"),
        (Rows, "is refused: .*__getitem__"),
    ],
)
def test_a_faulty_dataset_is_caught(dataset, verdict):
    with pytest.raises(AssertionError, match=f"The dataset {dataset.__name__} {verdict}"):
        check_dataset(dataset(), batch_size=3)


class DropsTheTail(taskdata.Sampler):
    def order(self, random):
        return random.permutation(self.samples.ids)[: self.samples.count // 4 * 4]


class Doubles(taskdata.Sampler):
    def order(self, random):
        return np.append(self.samples.ids, 5)


class Unseeded(taskdata.Sampler):
    def order(self, random):
        return np.random.permutation(self.samples.ids)


class Counts(taskdata.Sampler):
    """The same from a fresh start, but not when it starts at a later pass."""

    passes = 0

    def order(self, random):
        self.passes += 1
        return np.roll(self.samples.ids, self.passes)


@pytest.mark.parametrize(
    ("sampler", "verdict"),
    [
        (DropsTheTail, "drops 1 of 53 samples in pass 1"),
        (Doubles, r"repeats 1 of 53 samples in pass 1, such as \[5\]"),
        (Unseeded, "is not repeatable: on a second reading, the choice of samples differs"),
        (Counts, "does not resume exactly"),
    ],
)
def test_a_faulty_sampler_is_caught(sampler, verdict):
    with pytest.raises(AssertionError, match=f"The sampler {sampler.__name__} {verdict}"):
        check_sampler(sampler)


def test_a_sampler_may_say_that_it_repeats():
    check_sampler(Doubles, repeats=True)


class Disk(taskdata.Storage):
    def path(self, address):
        return Path(address.partition("://")[2])

    def stat(self, address):
        path = self.path(address)
        if not path.exists():
            return None
        return taskdata.Entry(path.name, path.is_dir(), path.stat().st_size)

    def list(self, address):
        return [self.stat(f"any://{path}") for path in self.path(address).iterdir()]

    def read(self, address, start=0, length=None):
        return self.path(address).read_bytes()[start:][:length]


@taskdata.register_storage("keeps-its-client")
class KeepsItsClient(Disk):
    def read(self, address, start=0, length=None):
        self.client = threading.Lock()
        return super().read(address, start, length)


@taskdata.register_storage("ignores-ranges")
class IgnoresRanges(Disk):
    def read(self, address, start=0, length=None):
        return super().read(address)


@taskdata.register_storage("lists-deep")
class ListsDeep(Disk):
    def list(self, address):
        return [self.stat(f"any://{path}") for path in self.path(address).rglob("*.png")]


@taskdata.register_storage("makes-up-files")
class MakesUpFiles(Disk):
    def read(self, address, start=0, length=None):
        return super().read(address, start, length) if self.stat(address) else b""


@pytest.mark.parametrize(
    ("scheme", "verdict"),
    [
        ("keeps-its-client", "KeepsItsClient cannot cross into a worker process: .*lock"),
        ("ignores-ranges", r"IgnoresRanges: read\(.*\) must give \d+ bytes"),
        ("lists-deep", r"ListsDeep: list\(.*\) must give"),
        ("makes-up-files", "must raise FileNotFoundError"),
    ],
)
def test_a_faulty_backend_is_caught(scheme, verdict, corpus):
    with pytest.raises(AssertionError, match=verdict):
        check_storage(f"{scheme}://{corpus}/image/valid", corpus / "image/valid")


@dataclass
class FaultConfig(taskdata.TaskConfig):
    fault: str = ""


@taskdata.register_task("faulty", dataclass=FaultConfig)
class FaultyTask(taskdata.Task):
    def load_dataset(self, split):
        dataset, fault = Steps(), self.cfg.fault
        if fault == "shuffles":
            np.random.shuffle(dataset.cache)
        elif fault == "edits":
            self.cfg.data = split
        elif fault == "mode":
            dataset.mode = "other"
        elif fault == "split":
            {"train": 1}[split]
        self.datasets[split] = TransformInPlace() if fault == "mutates" else dataset


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("shuffles", 'is not repeatable: when "train" is loaded a second time'),
        ("edits", 'changes "data" of its config'),
        ("mode", r"gives batches of \['other'\]"),
        ("split", 'must load "valid", or raise FileNotFoundError'),
        ("mutates", "mutates what it cached"),
    ],
)
def test_a_faulty_task_is_caught(fault, verdict):
    with pytest.raises(AssertionError, match=f'The task "faulty" {verdict}'):
        check_task("faulty", [f"task.fault={fault}"])
