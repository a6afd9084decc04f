import numpy as np
import pytest
import torch

import taskdata
from taskdata import TaskdataError
from tests.support.loading import frozen


def loader(samples, name, **keys):
    collator = {"_name": name, **keys}
    return taskdata.build_loader(samples, sampler="sequential", collator=collator, num_workers=0)


def only_batch(samples, name, **keys):
    (batch,) = loader(samples, name, **keys)
    return batch


@pytest.mark.parametrize("row", [np.array, torch.tensor, list])
def test_pad_gives_each_sequence_its_value_and_mask(row):
    samples = [(row([1, 2, 3]), row([7, 8, 9])), (row([4]), row([6]))]
    batch = only_batch(samples, "pad", multiple=4, pad_values={"target": -100})
    assert batch["net_input"]["source"].tolist() == [[1, 2, 3, 0], [4, 0, 0, 0]]
    assert batch["target"].tolist() == [[7, 8, 9, -100], [6, -100, -100, -100]]
    assert batch["net_input"]["padding_mask"].int().tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]
    assert (batch["ntokens"], batch["target"].dtype) == (4, torch.int64)


@pytest.mark.parametrize("name", ["default", "pad"])
@pytest.mark.parametrize("row", [np.array, torch.tensor, list])
def test_padding_keeps_values_whatever_type_the_first_sample_has(name, row):
    fractions = only_batch([row([1, 2]), row([0.5])], name)["source"]
    assert fractions.tolist() == [[1, 2], [0.5, 0]]
    tokens = only_batch([row([]), row([2**24 + 1])], name)["source"]
    assert (tokens.tolist(), tokens.dtype) == ([[0], [2**24 + 1]], torch.int64)


def test_pad_gives_a_mask_where_nothing_is_padded_and_leaves_fixed_vectors_alone():
    samples = [(np.ones(4), np.ones(3))] * 2
    assert only_batch(samples, "pad")["padding_mask"].tolist() == [[False] * 4] * 2
    batch = only_batch(samples, "pad", length=6)
    assert (batch["source"].shape, batch["target"].shape) == ((2, 6), (2, 3))


def test_pad_works_on_the_left_along_several_axes_and_inside_dicts():
    samples = [{"net_input": {"source": np.ones((3, *shape))}} for shape in [(1, 2), (2, 1)]]
    inputs = only_batch(samples, "pad", axes=[-2, -1], left=True)["net_input"]
    assert inputs["source"][:, 2].tolist() == [[[0, 0], [1, 1]], [[0, 1], [0, 1]]]
    assert torch.equal(inputs["padding_mask"], inputs["source"][:, 0] == 0)


def test_pad_pads_other_uneven_arrays_to_their_own_longest():
    samples = [{"ids": [1, 2, 3], "labels": []}, {"ids": [4, 5, 6], "labels": [7]}]
    batch = only_batch(samples, "pad", pad_value=-1, length=4)
    assert (batch["labels"].tolist(), batch["labels"].dtype) == ([[-1], [7]], torch.int64)
    assert batch["labels_padding_mask"].tolist() == [[True], [False]]


def test_crop_cuts_a_samples_sequences_at_one_place_that_changes_with_the_pass():
    samples = [
        {"source": np.tile(np.arange(n), (2, 1)), "steps": torch.arange(n), "fixed": np.ones(2)}
        for n in (5, 40)
    ]
    batches = loader(samples, "crop", axis=-1)
    passes = [batch for _ in range(6) for batch in batches]
    for batch in passes:
        assert batch["source"].shape == (2, 2, 5)
        assert torch.equal(batch["source"][:, 1], batch["steps"])
        assert (batch["steps"].diff() == 1).all()
        assert (batch["fixed"].shape, batch["ntokens"]) == ((2, 2), 10)
    assert len({int(batch["steps"][1, 0]) for batch in passes}) > 3
    assert frozen(only_batch(samples, "crop", axis=-1)) == frozen(passes[0])


def test_crop_can_keep_the_start_up_to_a_length():
    batch = only_batch([np.arange(5), np.arange(9)], "crop", max_length=2, random=False)
    assert batch["source"].tolist() == [[0, 1], [0, 1]]


def test_passthrough_gives_each_sample_as_a_batch_of_its_own():
    samples = [
        {"net_input": {"source": torch.zeros(rows, 2)}, "y": np.zeros(rows)} for rows in (3, 5)
    ]
    batches = list(loader(samples, "passthrough"))
    assert [batch["net_input"]["source"].shape for batch in batches] == [(3, 2), (5, 2)]
    batches[0]["y"] += 1
    batches[0]["net_input"]["source"] += 1
    assert samples[0]["net_input"].keys() == {"source"}
    assert not samples[0]["y"].any()
    assert not samples[0]["net_input"]["source"].any()


ROWS = [(np.ones(3), np.ones(1)), (np.ones(2), np.ones(1))]


@pytest.mark.parametrize(
    ("samples", "keys", "message"),
    [
        (ROWS, {"_name": "padd"}, 'no collator "padd". Did you mean "pad"'),
        (ROWS, {"_name": "pad", "length": 2}, "is 3 long, over the collator's length"),
        (ROWS, {"_name": "pad", "sequences": ["sorce"]}, 'Did you mean "source"'),
        (ROWS, {"_name": "pad", "pad_values": {"targets": 1}}, 'Did you mean "target"'),
        (ROWS, {"_name": "pad", "axes": [1]}, "lacks the collator's axes"),
        ([np.ones((1, 2)), np.ones((1, 3))], {"_name": "crop"}, "differ along more than"),
        (ROWS, {"_name": "crop", "sequences": ["source", "target"]}, "cannot be cropped together"),
        ([{"source": [1], "padding_mask": [0]}], {"_name": "pad"}, 'makes "padding_mask"'),
        ([1, 2], {"_name": "crop"}, "no array to work on"),
        (ROWS, {"_name": "passthrough"}, "one sample as a batch, not 2. Set batch_size=1"),
    ],
)
def test_a_collator_that_cannot_work_says_why(samples, keys, message):
    with pytest.raises(TaskdataError, match=message):
        list(taskdata.build_loader(samples, 2, collator=keys, num_workers=0))
