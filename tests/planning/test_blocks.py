import numpy as np
import pytest

from taskdata import build_loader, testing
from tests.support.loading import Numbers

SIZES = np.random.RandomState(0).randint(100, 1000, 20_000)


def one_pass(sizes, limits, seed=1):
    dataset = Numbers(len(SIZES), None)
    dataset.sizes = sizes
    sampler = {"_name": "block", "shard_size": 100, "window": 8}
    batches = build_loader(dataset, sampler=sampler, seed=seed, num_workers=0, **limits)
    return [batch["id"].numpy() for batch in batches]


@pytest.mark.parametrize("sampler", ["block", {"_name": "block", "shard_size": 5, "window": 3}])
def test_it_passes_the_conformance_suite(sampler):
    testing.check_sampler(sampler)


@pytest.mark.parametrize(
    ("sizes", "limits"), [(None, {"batch_size": 16}), (SIZES, {"max_tokens": 8000})]
)
def test_a_shard_is_used_up_within_two_windows_and_batches_mix_shards(sizes, limits):
    batches = one_pass(sizes, limits)
    places = np.concatenate(batches).argsort().reshape(-1, 100)
    assert np.ptp(places, axis=1).max() < 2 * 8 * 100
    assert np.mean([len(set(ids // 100)) for ids in batches]) > 6
    assert abs(np.corrcoef(places.mean(axis=1), np.arange(200))[0, 1]) < 0.25
    assert one_pass(sizes, limits, seed=2)[0].tolist() != batches[0].tolist()


def test_lengths_are_matched_and_come_in_no_order():
    batches = one_pass(SIZES, {"max_tokens": 8000})
    longest = np.array([SIZES[ids].max() for ids in batches])
    assert longest @ list(map(len, batches)) < 1.06 * SIZES.sum()
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.2
