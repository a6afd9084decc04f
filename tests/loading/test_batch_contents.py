"""What becomes of the values that a user's dataset gives."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import taskdata
from tests.support.loading import Numbers, one_epoch

Box = collections.namedtuple("Box", "corners name")
Record = dataclasses.make_dataclass("Record", ["name", "words"])
LENGTHS = [3, 3, 2, 5, 4]


class Giving(Numbers):
    def __init__(self, batch):
        super().__init__(2, None)
        self.batch = batch

    def transform(self, loaded, draw):
        return self.batch


def first(dataset, *arguments, **keys):
    with taskdata.build_loader(dataset, *arguments, sampler="sequential", **keys) as batches:
        return next(iter(batches))


@pytest.mark.parametrize("workers", ["thread", "process"])
def test_arrays_become_tensors_at_any_depth(workers):
    row = np.arange(3)
    given = {
        "views": [row, (row, {"deep": [row]}), torch.ones(2)],
        "box": Box(row, "cat"),
        "encoded": collections.UserDict(ids=row),
        "plain": [["a", 1], np.array(["b"]), torch.Size([2])],
    }
    batch = first(Giving(given), num_workers=1, worker_type=workers)
    one, (two, inner), ones = batch["views"]
    for tensor in (one, two, inner["deep"][0], batch["box"].corners, batch["encoded"]["ids"]):
        assert torch.equal(tensor, torch.arange(3))
    assert torch.equal(ones, torch.ones(2))
    kinds = [batch["views"], batch["views"][1], batch["box"], batch["encoded"], *batch["plain"]]
    assert list(map(type, kinds)) == [
        list,
        tuple,
        Box,
        collections.UserDict,
        list,
        np.ndarray,
        torch.Size,
    ]
    assert given["views"][0] is given["views"][1][1]["deep"][0] is given["encoded"]["ids"] is row


@pytest.mark.parametrize("collator", ["default", "passthrough"])
def test_listed_arrays_are_copies_of_what_the_dataset_keeps(collator):
    samples = [{"views": (np.zeros(2), [np.zeros(n + 1)])} for n in range(4)]
    views = first(samples, collator=collator)["views"]
    whole, (part,) = views if collator == "passthrough" else views[0]
    whole.add_(1), part.add_(1)
    assert not samples[0]["views"][0].any()
    assert not samples[0]["views"][1][0].any()


def padded(samples):
    return pad_sequence([torch.as_tensor(sample) for sample in samples], batch_first=True)


@pytest.mark.parametrize(
    ("sample", "collator"),
    [
        (np.ones, None),
        (lambda n: (torch.ones(n, 4), 7), None),
        (lambda n: [5] * n, None),
        (lambda n: {"label": 1, "words": [5] * n}, None),
        (lambda n: {"input_ids": np.ones(n, int), "labels": np.ones(9, int)}, None),
        (lambda n: {"input_ids": np.ones(9, int), "attention_mask": np.arange(9) < n}, None),
        (lambda n: {"net_input": {"frames": np.ones((n, 2))}}, None),
        (np.ones, padded),
        (lambda n: (torch.ones(n), 7), lambda samples: (padded(x for x, _ in samples), None)),
        (lambda n: Record("a", [5] * n), lambda samples: padded(s.words for s in samples)),
        (
            lambda n: {"net_input": {"x": np.ones(n)}, "target": np.ones(9)},
            lambda samples: {"net_input": {"x": padded(s["net_input"]["x"] for s in samples)}},
        ),
        (lambda n: {"text": [5] * n}, lambda samples: {"x": padded(s["text"] for s in samples)}),
    ],
)
def test_ntokens_counts_what_is_not_padding_for_a_dataset_without_sizes(sample, collator):
    dataset = list(map(sample, LENGTHS))
    batches = taskdata.build_loader(dataset, 2, sampler="sequential", collator=collator)
    assert [batch["ntokens"] for batch in batches] == [6, 7, 4]


@pytest.mark.parametrize(
    ("dataset", "count"),
    [
        ([np.ones((3, 8, 8))] * 2, 2),
        ([1.5, 2.5], 2),
        (["some", "words"], 2),
        (Giving({"source": np.ones((2, 5), np.int32)}), 10),
        (Giving({"net_input": {"source": np.ones((2, 3)), "padding_mask": np.eye(2, 3) > 0}}), 4),
    ],
)
def test_ntokens_counts_one_for_a_sample_that_is_no_sequence(dataset, count):
    assert first(dataset)["ntokens"] == count


class Sized(taskdata.FileDataset):
    extensions = (".txt",)
    probe = staticmethod(lambda source: (1,))

    def decode(self, index, source):
        return 0.5

    def transform(self, loaded, draw):
        return {"source": np.array(loaded)}


def test_a_file_datasets_sizes_count_in_a_worker_process_too(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    dataset = Sized(taskdata.FileConfig(data=str(tmp_path)), "train")
    dataset.sizes = np.array([3, 4])
    assert first(dataset, num_workers=1, worker_type="process")["ntokens"] == 7


@pytest.mark.parametrize("keys", [{}, {"echo": 2}, {"on_error": "skip"}])
@pytest.mark.parametrize("given", [[np.ones(2), np.ones(2)], [{"a": 1, "b": 2}] * 2, None])
def test_a_transform_that_returns_no_dict_is_named_and_no_sample_is_blamed(given, keys):
    with pytest.raises(taskdata.ConfigError, match=r"^Giving.transform returned (a list|None)\. "):
        first(Giving(given), **keys)


def test_a_collator_that_returns_a_list_is_named():
    class Listing(taskdata.Collator):
        def __call__(self, samples):
            return samples

    with pytest.raises(taskdata.ConfigError, match=r"^Listing returned a list"):
        first([1, 2], collator=Listing)


def test_a_net_input_that_is_no_dict_is_named():
    with pytest.raises(taskdata.ConfigError, match=r"net_input is a ndarray\. Make it a dict"):
        first([{"net_input": np.ones(2)}] * 2)


def two_views(value):
    return [value, value]


def uneven_views(value):
    return np.asarray(value), np.asarray(value)[:5]


@pytest.mark.parametrize("transform", ["two_views", "uneven_views"])
@pytest.mark.parametrize("task", ["audio_pretraining", "mae_image_pretraining"])
def test_a_transform_in_the_config_that_returns_several_views_is_named(corpus, task, transform):
    data = corpus / ("audio" if "audio" in task else "image")
    keys = f"task.data={data}", f"task.transform={__name__}:{transform}", "dataset.on_error=skip"
    with pytest.raises(taskdata.ConfigError, match=r"transform returned a (list|tuple) of 2\. "):
        one_epoch(task, *keys)
