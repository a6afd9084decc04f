import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskdata import keys
from taskdata.modalities.masking import MaskSettings, draw_masks, lowest


def sample_keys(count):
    return keys.derive_each(1, np.arange(count))


def mean_run(mask):
    return mask.sum() / (np.diff(mask.astype(int), prepend=0, axis=1) == 1).sum()


def test_block_masks_have_fairseqs_statistics(test_data):
    entries = json.loads((test_data / "reference/masks.json").read_text())
    entries = [entry for entry in entries if entry["function"].startswith("compute_block_mask")]
    assert len(entries) == 8
    for entry in entries:
        length, rows = entry["length"], entry["rows"]
        del entry["settings"]["require_same_masks"]
        settings = MaskSettings(**entry["settings"], clone_batch=1)
        grid = (math.isqrt(length),) * 2 if entry["function"].endswith("2d") else None
        mask = draw_masks(sample_keys(rows), np.full(rows, length), length, settings, grid)
        assert set(mask.sum(axis=1)) == {entry["masked_count"]["min"]}
        assert mean_run(mask) == pytest.approx(entry["mean_masked_run"], rel=0.03)
        assert mean_run(~mask) == pytest.approx(entry["mean_visible_run"], rel=0.03)


SETTINGS = st.builds(
    MaskSettings,
    st.floats(0.01, 0.99),
    st.integers(1, 10),
    st.floats(0, 0.2),
    st.booleans(),
    st.integers(1, 3),
)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5).map(np.array), SETTINGS)
def test_a_rows_mask_ignores_padding_and_the_other_rows(lengths, settings):
    some = sample_keys(len(lengths))
    together = draw_masks(some, lengths, 80, settings).reshape(len(lengths), -1, 80)
    for row, length in enumerate(lengths):
        alone = draw_masks(some[row : row + 1], lengths[row : row + 1], length, settings)
        assert (together[row, :, :length] == alone).all()
        assert not together[row, :, length:].any()
        (count,) = set(alone.sum(axis=1))
        assert abs(count - length * settings.mask_prob) <= 1
        assert min(length - 1, 1) <= count < length


def test_clones_have_masks_of_their_own():
    settings = MaskSettings(0.8, 3, 0.07, True, 16)
    mask = draw_masks(sample_keys(4), np.full(4, 196), 196, settings, (14, 14))
    assert len(np.unique(mask, axis=0)) == 64


def test_counts_stay_exact_when_scores_tie():
    scores = np.array([[5, 5, 5, 5], [7, 1, 7, 7], [3, 2, 1, 0], [3, 2, 1, 0]], np.uint32)
    chosen = lowest(scores, np.array([2, 3, 0, 4]), None)
    assert chosen.astype(int).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0] * 4, [1] * 4]
