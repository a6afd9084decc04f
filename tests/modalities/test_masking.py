import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskdata import MaskSettings, draw_masks, keys
from taskdata.modalities.masking import lowest


def sample_keys(count):
    return keys.derive_each(1, np.arange(count))


def mean_run(mask):
    return mask.sum() / (np.diff(mask.astype(int), prepend=0, axis=1) == 1).sum()


@pytest.mark.slow
def test_masks_have_all_of_fairseqs_statistics(test_data):
    entries = json.loads((test_data / "reference/masks.json").read_text())
    assert len({entry["function"] for entry in entries}) == 3
    for entry in entries:
        length, rows, given = entry["length"], entry["rows"], entry["settings"]
        assert (given.pop("require_same_masks"), given.pop("min_masks", 1)) == (True, 1)
        method = "spans" if entry["function"] == "compute_mask_indices" else "blocks"
        settings = MaskSettings(**given, clone_batch=1, mask_method=method)
        grid = (math.isqrt(length),) * 2 if entry["function"].endswith("2d") else None
        calls = sample_keys(rows).reshape(-1, entry["rows_per_call"] if method == "spans" else rows)
        lengths = np.full(calls.shape[1], length)
        mask = np.concatenate([draw_masks(call, lengths, length, settings, grid) for call in calls])
        counts, expected = mask.sum(axis=1), entry["masked_count"]
        # An extreme is one draw, so its slack follows the spread. Exact counts get none.
        spread = counts.std()
        is_outlier = (length, expected["min"]) == (249, 73)  # Five deviations under fairseq's mean.
        assert counts.min() == pytest.approx(
            expected["min"], abs=spread * (2.5 if is_outlier else 1)
        )
        assert counts.max() == pytest.approx(expected["max"], abs=spread)
        assert counts.mean() == pytest.approx(expected["mean"], rel=0.01)
        assert mean_run(mask) == pytest.approx(entry["mean_masked_run"], rel=0.03)
        assert mean_run(~mask) == pytest.approx(entry["mean_visible_run"], rel=0.03)


@pytest.mark.parametrize(("length", "visible"), [(128, 66), (512, 266)])
def test_single_positions_are_counted_from_the_visible_side_as_in_fairseqs_model(length, visible):
    settings = MaskSettings(0.48, 1, 0, False, 1)
    mask = draw_masks(sample_keys(2000), np.full(2000, length), length, settings)
    assert set((~mask).sum(axis=1)) == {visible}
    assert mask.mean(axis=0) == pytest.approx(1 - visible / length, abs=0.05)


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


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5).map(np.array), SETTINGS)
def test_spans_ignore_padding_and_leave_each_row_something_of_both_kinds(lengths, settings):
    settings = replace(settings, mask_method="spans", clone_batch=1)
    mask = draw_masks(sample_keys(len(lengths)), lengths, 80, settings)
    narrow = draw_masks(sample_keys(len(lengths)), lengths, lengths.max(), settings)
    assert (mask[:, : lengths.max()] == narrow).all()
    for row, length in zip(mask, lengths, strict=True):
        assert min(length - 1, 1) <= row[:length].sum() == row.sum() < length


def test_clones_have_masks_of_their_own():
    settings = MaskSettings(0.8, 3, 0.07, True, 16)
    mask = draw_masks(sample_keys(4), np.full(4, 196), 196, settings, (14, 14))
    assert len(np.unique(mask, axis=0)) == 64


def test_counts_stay_exact_when_scores_tie():
    scores = np.array([[5, 5, 5, 5], [7, 1, 7, 7], [3, 2, 1, 0], [3, 2, 1, 0]], np.uint32)
    chosen = lowest(scores, np.array([2, 3, 0, 4]), None)
    assert chosen.astype(int).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0] * 4, [1] * 4]
