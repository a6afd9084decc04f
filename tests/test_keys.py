import numpy as np
import pytest

from taskdata import keys


def test_keys_are_splitmix64():
    # The first two outputs of the published generator, seeded with 0.
    assert keys.derive_each(0, np.array([1, 2])).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
    ]
    assert keys.derive(0) == 0xE220A8397B1DCDAF


def test_neighbouring_seeds_and_passes_share_no_key():
    derived = {keys.derive(seed, "audio", number) for seed in range(50) for number in range(50)}
    assert len(derived) == 2500


def test_asking_for_more_numbers_keeps_the_earlier_ones():
    some = keys.derive_each(7, np.arange(4))
    assert (keys.uniform(some, 9, "crop")[:, :3] == keys.uniform(some, 3, "crop")).all()


def test_numbers_are_uniform_and_purposes_are_independent():
    many = keys.derive_each(7, np.arange(20_000))
    crop, flip = keys.uniform(many, 2, "crop"), keys.uniform(many, 2, "flip")
    assert np.abs(np.histogram(crop, 10, (0, 1))[0] - 4000).max() < 250
    correlations = np.corrcoef(np.hstack([crop, flip]).T) - np.eye(4)
    assert np.abs(correlations).max() < 0.03


@pytest.mark.parametrize("count", [1, 2, 3, 10, 97, 4096, 100_003])
def test_a_keyed_shuffle_moves_each_place_to_one_of_its_own(count):
    assert sorted(keys.permuted(np.arange(count), count, 7).tolist()) == list(range(count))


@pytest.mark.parametrize("count", [2, 3, 5, 12, 50])
def test_a_keyed_shuffle_makes_all_places_of_a_pair_about_equally_likely(count):
    draws = 400 * count * (count - 1)
    own_keys = keys.derive_each(1, np.arange(draws))
    first, second = (keys.permuted(np.full(draws, place), count, own_keys) for place in (0, 1))
    pairs = np.unique(first * count + second, return_counts=True)[1]
    assert len(pairs) == count * (count - 1)
    assert 300 < pairs.min() <= pairs.max() < 500
