import numpy as np
import pytest
import torch

from taskdata import Modality, TaskdataError
from tests.support.loading import frozen, iterator, make_task, task_of


class Listed(list):
    sizes = None


def only_batch(samples, *overrides, sizes=None):
    dataset = Listed(samples)
    dataset.sizes = sizes
    (batch,) = iterator(task_of(dataset, "task.sampler=sequential", *overrides))
    return batch


def test_a_batch_has_the_documented_keys(corpus):
    keys = [f"task.{mode}.data={corpus / mode}" for mode in Modality]
    batches = {b["subtask"]: b for b in iterator(make_task("multimodal_pretraining", *keys))}
    common = {"id", "subtask", "filler", "ends_update", "nsentences", "ntokens", "net_input"}
    assert batches["audio"].keys() == batches["text"].keys() == common
    assert batches["image"].keys() == common | {"target"}
    for mode, dtype in zip(Modality, (torch.float32, torch.float32, torch.int64), strict=True):
        batch, inputs = batches[mode], batches[mode]["net_input"]
        assert (type(inputs["mode"]), inputs["mode"]) == (str, mode)
        assert (inputs["source"].dtype, batch["id"].dtype) == (dtype, torch.int64)
        assert batch["nsentences"] == len(batch["id"]) == len(inputs["source"])
        assert (type(batch["filler"]), type(batch["ends_update"])) == (bool, bool)
        assert type(batch["ntokens"]) is int


def test_a_samples_keys_join_the_batch():
    batch = only_batch(
        {"id": n, "x": np.full(2, n), "y": n / 2, "name": f"s{n}", "more": {"z": torch.ones(3)}}
        for n in range(2)
    )
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[0, 0], [1, 1]], [0, 0.5])
    assert (batch["name"], batch["more"]["z"].shape) == (["s0", "s1"], (2, 3))


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_sources_of_unequal_length_are_padded_for_the_model(ones):
    samples = [{"source": ones(3)}, {"source": ones(1)}]
    batch = only_batch(samples, "task.collator={_name: default, pad_value: -1}", sizes=[3, 1])
    assert batch["net_input"]["source"].tolist() == [[1, 1, 1], [1, -1, -1]]
    assert batch["net_input"]["padding_mask"].tolist() == [[False] * 3, [False, True, True]]
    assert (batch["net_input"]["mode"], batch["ntokens"]) == ("numbers", 4)


@pytest.mark.parametrize(
    ("samples", "sizes", "message"),
    [
        ([None], None, r"Listed\[0\]: a sample is None"),
        ([{"a": 1}, {"a": 1, "b": 2}], None, r"only some samples have \['b'\]"),
        ([{"a": np.ones((1, 2))}, {"a": np.ones((1, 3))}], None, "only the first axis"),
        ([{"filler": 1}], None, '"filler" is the iterator\'s own'),
        ([{"id": 7}], None, '"id" is the iterator\'s own'),
        ([{"a": 1}], [1, 2], "one size for each sample"),
        ([{"a": 1}], [1.5], "must be integers"),
        ([], None, "has 0 samples"),
    ],
)
def test_samples_that_make_no_batch_are_explained(samples, sizes, message):
    with pytest.raises(TaskdataError, match=message):
        only_batch(samples, sizes=sizes)


def test_shuffle_false_reads_as_validation_and_leaves_the_position(corpus):
    task = make_task("mae_image_pretraining", f"task.data={corpus}/image", "task.input_size=32")
    with iterator(task) as batches, iterator(task, evaluation=True) as evaluation:
        state = batches.state_dict()
        assert frozen(list(batches.next_epoch_itr(shuffle=False))) == frozen(list(evaluation))
        assert batches.state_dict() == state
