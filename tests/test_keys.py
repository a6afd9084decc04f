import numpy as np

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
