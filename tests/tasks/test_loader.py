from collections import namedtuple
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

import taskdata
from taskdata import TaskdataError, build_loader
from tests.support.loading import frozen

PAIRS = TensorDataset(torch.arange(46.0).reshape(23, 2), torch.arange(23))
Named = namedtuple("Named", "image label")


@dataclass
class Record:
    image: int


def test_a_torch_dataset_is_shuffled_sharded_and_resumed_on_other_ranks():
    seen = []
    for rank in range(2):
        batches = build_loader(PAIRS, 2, num_shards=2, shard_id=rank, update_freq=2)
        seen += islice(batches, 2)
    for rank in range(3):
        resumed = build_loader(PAIRS, 2, num_shards=3, shard_id=rank)
        resumed.load_state_dict(batches.state_dict())
        seen += [batch for batch in resumed if not batch["filler"]]
    targets = torch.cat([batch["target"] for batch in seen]).tolist()
    assert targets != sorted(targets) == list(range(23))
    assert all(torch.equal(batch["source"], PAIRS.tensors[0][batch["id"]]) for batch in seen)


def test_the_seed_decides_the_order_and_evaluation_keeps_the_datas_own():
    first, again, other = (frozen(list(build_loader(PAIRS, seed=seed))) for seed in (1, 1, 2))
    assert first == again != other
    batches = build_loader(PAIRS, 23, evaluation=True)
    assert [batch["id"].tolist() for batch in batches] == [list(range(23))]


@pytest.mark.parametrize(
    ("sample", "keys"),
    [
        ((np.ones(2), 1, "a"), ["source", "target", "item_2"]),
        ([np.ones(2), 1], ["source", "target"]),
        ([5, 6], ["source"]),
        (torch.ones(2), ["source"]),
        ("some text", ["source"]),
        (Named(1, 2), ["image", "label"]),
        (Record(1), ["image"]),
    ],
)
def test_each_kind_of_sample_has_its_keys(sample, keys):
    (batch,) = build_loader([sample] * 3)
    assert [key for key, value in batch.items() if np.ndim(value) and key != "id"] == keys
    assert all(len(batch[key]) == 3 for key in keys)


def test_a_collate_fn_gets_the_samples_as_they_are():
    def collate(samples):
        assert type(samples[0]) is tuple
        return default_collate(samples)

    assert frozen(list(build_loader(PAIRS, collator=collate))) == frozen(list(build_loader(PAIRS)))


@pytest.mark.parametrize("count", [2, 3])
def test_a_collate_fn_may_give_a_list_of_samples_or_of_columns(count):
    pairs = [(torch.ones(5), n) for n in range(count)]
    for collate in (lambda samples: samples, lambda samples: [x for x, _ in samples]):
        (batch,) = build_loader(pairs, collator=collate)
        assert (type(batch["source"]), len(batch["source"])) == (list, count)
    (batch,) = build_loader(pairs, collator=default_collate)
    assert (batch["source"].shape, batch["target"].shape) == ((count, 5), (count,))


def test_a_class_and_the_tasks_and_the_runs_keys_take_effect():
    class Backwards(taskdata.Sampler):
        keeps_order = True

        def order(self, random):
            return self.samples.ids[::-1]

    class Sized(list):
        sizes = (1, 9, 2, 3)

    keys = {"max_tokens": np.int64(6), "ratio": 2, "ignore_invalid_inputs": True}
    batches = build_loader(Sized(range(4)), sampler=Backwards, **keys)
    assert [batch["id"].tolist() for batch in batches] == [[3, 2], [0]] * 2


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        (PAIRS, {"num_worker": 1}, 'no argument "num_worker". Did you mean "num_workers"'),
        (PAIRS, {"shuffle": False}, 'sampler="sequential"'),
        (PAIRS, {"valid_subset": "dev"}, 'no argument "valid_subset"'),
        (PAIRS, {"batch_size": 0}, "build_loader.batch_size: 0 is out of range"),
        (PAIRS, {"batch_size": 2.5}, "expected a whole number"),
        (PAIRS, {"update_freq": []}, "update_freq is empty"),
        (PAIRS, {"worker_type": "fork"}, "is not a choice"),
        (PAIRS, {"sampler": torch.utils.data.RandomSampler(PAIRS)}, "not a RandomSampler object"),
        (PAIRS, {"sampler": torch.utils.data.RandomSampler}, "derived from taskdata.Sampler"),
        (PAIRS, {"sampler": {"step": 2}}, "_name is missing"),
        ("photos/", {}, 'not the path "photos/"'),
        (iter(PAIRS), {}, "Give it __len__ and __getitem__"),
    ],
)
def test_a_wrong_argument_is_explained(dataset, arguments, message):
    with pytest.raises(TaskdataError, match=message):
        build_loader(dataset, **arguments)
