"""The samplers `frame`, `weighted` and `image_size`."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import taskdata
from taskdata import TaskdataError
from taskdata.testing import check_sampler


class Described(list):
    def __init__(self, count, **columns):
        super().__init__((index, 0) for index in range(count))
        vars(self).update(columns)


def loader(dataset, name, batch_size=4, evaluation=False, **keys):
    sampler = {"_name": name, **keys}
    return taskdata.build_loader(
        dataset, batch_size, sampler=sampler, evaluation=evaluation, num_workers=0
    )


def ids_of(batches):
    return [index for batch in batches for index in batch["id"].tolist()]


@pytest.mark.parametrize("count", [2, 120])
def test_a_sample_in_no_class_is_of_no_named_camera(count):
    classes = [f"camera{number}" for number in range(count)]
    dataset = Described(count + 1, classes=classes, labels=[*range(count), -100])
    assert ids_of(loader(dataset, "frame", cameras=classes)) == list(range(count))


RIG = Described(12, frames=np.repeat([10, 11, 12, 13], 3), cameras=["left", "top", "right"] * 4)
FOLDERS = Described(7, classes=["2", "1"], targets=[0, 0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("dataset", "keys", "selected"),
    [
        (Described(10), {"start": 1, "stop": 8, "step": 3}, [1, 4, 7]),
        (RIG, {"start": 11, "step": 2, "cameras": ["right", "left"]}, [3, 5, 9, 11]),
        (Described(12), {"cameras_per_frame": 3, "cameras": [1], "step": 2}, [1, 7]),
        (FOLDERS, {"step": 2}, [0, 2, 4, 6]),
        (FOLDERS, {"start": 1, "cameras": "1"}, [5, 6]),
    ],
)
def test_frame_selects_the_same_for_training_and_validation(dataset, keys, selected):
    assert ids_of(loader(dataset, "frame", **keys)) == selected
    assert ids_of(loader(dataset, "frame", evaluation=True, shuffle=True, **keys)) == selected


def test_frame_shuffles_when_asked_and_conforms():
    keys = {"step": 2, "shuffle": True}
    assert ids_of(loader(Described(30), "frame", **keys)) != list(range(0, 30, 2))
    check_sampler({"_name": "frame", **keys}, selects=range(0, 53, 2))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any), st.integers(1, 40))
def test_weighted_takes_each_sample_as_often_as_is_due_within_one(weights, count):
    found = Counter(
        ids_of(
            loader(
                Described(len(weights)), "weighted", 40, False, weights=weights, num_samples=count
            )
        )
    )
    assert found.total() == count
    assert all(abs(found[n] - count * w / sum(weights)) < 1 for n, w in enumerate(weights))


def test_weighted_gives_rare_samples_their_share_over_the_passes():
    batches = loader(Described(3, weights=torch.tensor([1, 2, 7])), "weighted", num_samples=1)
    found = Counter(index for _ in range(500) for index in ids_of(batches))
    assert [found[index] / 500 for index in range(3)] == pytest.approx([0.1, 0.2, 0.7], abs=0.05)


def test_balanced_classes_come_equally_often_in_every_pass():
    labels = np.repeat([0, 1, 2, 3], [3, 13, 13, 31])
    for dataset, keys in [
        (Described(60, targets=labels), {}),
        (Described(60), {"labels": labels}),
        (torch.utils.data.Subset(Described(62, labels=[9, 9, *labels]), range(2, 62)), {}),
    ]:
        batches = loader(dataset, "weighted", balance_classes=True, **keys)
        for _ in range(3):
            assert np.bincount(labels[ids_of(batches)]).tolist() == [15] * 4


def test_weighted_validates_on_each_sample_once_whatever_the_weights_are_for():
    assert ids_of(loader(Described(5), "weighted", evaluation=True, weights=[0, 1])) == [*range(5)]


def test_weighted_conforms_and_with_equal_weights_repeats_nothing():
    check_sampler({"_name": "weighted", "weights": np.arange(53)}, repeats=True)
    assert sorted(ids_of(loader(Described(49), "weighted", weights=[0.1] * 49))) == [*range(49)]


def test_a_mask_serves_as_weights():
    assert ids_of(loader(Described(3), "weighted", weights=np.arange(3) == 1)) == [1, 1, 1]


def test_many_weights_keep_the_state_small_and_a_change_in_them_is_refused():
    dataset, weights = Described(50_000), np.ones(50_000)
    state = loader(dataset, "weighted", weights=weights).state_dict()
    assert len(str(state)) < 600
    weights[-1] = 2
    with pytest.raises(TaskdataError, match="had sampler="):
        loader(dataset, "weighted", weights=weights).load_state_dict(state)


class Photos:
    image_sizes = np.array([(100, 200), (300, 300), (80, 30), (90, 185), (0, 0)] * 5)

    def __len__(self):
        return len(self.image_sizes)

    def __getitem__(self, index):
        return self.resized(index, *self.image_sizes[index])

    def resized(self, index, height, width):
        return np.zeros((1, height, width)), index % 5


def test_image_size_gives_like_aspects_a_batch_and_a_size_of_their_own():
    for evaluation in (False, True):
        shapes = {}
        for batch in loader(Photos(), "image_size", evaluation=evaluation, size=64, multiple=8):
            shapes.setdefault(batch["source"].shape[2:], []).extend(batch["target"].tolist())
        assert {shape: sorted(kinds) for shape, kinds in shapes.items()} == {
            (48, 88): [0] * 5 + [3] * 5,
            (64, 64): [1] * 5 + [4] * 5,
            (88, 48): [2] * 5,
        }


def test_image_size_draws_from_several_sizes_in_training_only():
    def sides(evaluation):
        batches = loader(Photos(), "image_size", 2, evaluation, size=[32, 16, 48], buckets=1)
        return {batch["source"].shape[2:] for batch in batches}

    assert sides(False) == {(16, 16), (32, 32), (48, 48)}
    assert sides(True) == {(32, 32)}


def test_image_size_conforms():
    check_sampler({"_name": "image_size", "size": [32, 48]}, Photos())


@pytest.mark.parametrize(
    ("dataset", "name", "keys", "message"),
    [
        (RIG, "frame", {"cameras": ["lef"]}, 'no "lef". Did you mean "left"'),
        (RIG, "frame", {"stop": 5}, "selects nothing: the frames are 10 to 13"),
        (RIG, "frame", {"start": 5, "stop": 5}, "must be above start"),
        (RIG, "frame", {"cameras_per_frame": 3}, "has its own cameras"),
        (Described(2, frames=np.ones((2, 4, 4))), "frame", {}, "each sample's frame number"),
        (Described(2), "weighted", {}, "has no weights"),
        (Described(2), "weighted", {"weights": [1, 1, 1]}, "3 entries for 2 samples"),
        (Described(2), "weighted", {"weights": [0, 0]}, "one above 0"),
        (Described(2), "weighted", {"weights": [1, -1]}, "out of range"),
        (Described(2, weights=[1, np.nan]), "weighted", {}, "finite weight"),
        (Described(2), "weighted", {"balance_classes": True}, "no such labels or targets"),
        (Described(2), "image_size", {}, "needs Described.image_sizes"),
        (Described(1, image_sizes=[(4, 4)]), "image_size", {}, r"resized\(index, height, width\)"),
        (Photos(), "image_size", {"size": 8}, "below sampler.multiple"),
    ],
)
def test_a_sampler_that_cannot_work_says_why(dataset, name, keys, message):
    with pytest.raises(TaskdataError, match=message):
        list(loader(dataset, name, **keys))
