"""Each kind of component, written as a plugin's author would, takes effect."""

from dataclasses import dataclass

import pytest

import taskdata
from tests.support.commands import read_metrics
from tests.support.loading import frozen, iterator, make_task, one_epoch


@dataclass
class SquaresKeys:
    count: int = 6


@taskdata.register_dataset("squares", dataclass=SquaresKeys)
class Squares:
    def __init__(self, cfg, split):
        self.count = cfg.count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"square": index**2}


@taskdata.register_sampler("odd_twice")
class OddTwice(taskdata.Sampler):
    def order(self, random):
        return random.permutation(self.samples.ids[1::2].repeat(2))


@taskdata.register_collator("total")
class Total(taskdata.Collator):
    def __call__(self, samples):
        return {"total": sum(sample["square"] for sample in samples)}


@taskdata.register_storage("shelf")
class Shelf(taskdata.Storage):
    files = {}  # noqa: RUF012

    def stat(self, address):
        if address in self.files:
            return taskdata.Entry(address.rpartition("/")[2], False, len(self.files[address]))
        inside = any(name.startswith(address.rstrip("/") + "/") for name in self.files)
        return taskdata.Entry(address.rpartition("/")[2], True) if inside else None

    def list(self, address):
        names = (name.removeprefix(address) for name in self.files if name.startswith(address))
        return [self.stat(address + name) for name in {name.split("/")[0] for name in names}]

    def read(self, address, start=0, length=None):
        return self.files[address][start:][:length]


@taskdata.register_evaluator("lines")
class CountLines(taskdata.Evaluator):
    def evaluate(self, results):
        return {"lines": len(list(results))}


def test_a_dataset_sampler_and_collator_are_picked_by_name():
    keys = (
        "task.dataset={_name: squares, count: 4}",
        "task.sampler=odd_twice",
        "task.collator=total",
    )
    task = make_task("generic", *keys)
    assert [batch["total"] for batch in iterator(task)] == [2 * (1 + 9)]
    assert [batch["total"] for batch in iterator(task, evaluation=True)] == [0 + 1 + 4 + 9]


@pytest.mark.parametrize("mode", taskdata.Modality)
def test_a_storage_backend_gives_the_same_batches_as_the_disk(corpus, mode):
    for path in filter(lambda path: path.is_file(), corpus.rglob("*")):
        Shelf.files[f"shelf://{path.relative_to(corpus)}"] = path.read_bytes()
    local, remote = (
        one_epoch("generic", f"task.dataset={{_name: {mode}, data: '{root}{mode}'}}")
        for root in (f"{corpus}/", "shelf://")
    )
    assert local[0]["net_input"]["mode"] == mode
    assert frozen(remote) == frozen(local)


def test_an_evaluator_gives_the_validation_figures(train, small_run, tmp_path):
    train(*small_run, "evaluator._name=lines", "optimization.max_update=1").succeeded()
    assert [line["lines"] for line in read_metrics(tmp_path / "run", "valid")][:2] == [5, 5]
