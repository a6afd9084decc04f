import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import Limits
from taskdata.planning.samplers.base import LengthSampler, Samples
from taskdata.planning.samplers.batching import cut, cut_sorted

SIZES = st.lists(st.integers(0, 40), min_size=1, max_size=120).map(np.array)
LIMITS = st.builds(
    Limits, st.none() | st.integers(40, 900), st.none() | st.integers(1, 50), st.integers(1, 8)
)


def cut_one_by_one(sizes, limits):
    def fits(rows):
        tokens = limits.max_tokens is None or len(rows) * max(rows) <= limits.max_tokens
        return tokens and len(rows) <= (limits.batch_size or len(rows))

    bounds = [0]
    while (start := bounds[-1]) < len(sizes):
        rows = max(n for n in range(1, len(sizes) - start + 1) if fits(sizes[start : start + n]))
        bounds.append(start + (rows // limits.multiple * limits.multiple or rows))
    return bounds


@settings(max_examples=300)
@given(SIZES, LIMITS)
def test_the_fast_cuts_equal_the_plain_one(sizes, limits):
    assert cut(sizes, limits).tolist() == cut_one_by_one(sizes.tolist(), limits)
    sizes.sort()
    assert cut_sorted(sizes, limits).tolist() == cut_one_by_one(sizes.tolist(), limits)


def test_batches_are_fairseqs_with_its_dropped_samples_kept(test_data):
    cases = json.loads((test_data / "reference/batching.json").read_text())
    assert len(cases) == 42
    for case in cases:
        limits = Limits(
            case["max_tokens"], case["max_sentences"], case["required_batch_size_multiple"]
        )
        bounds = cut(np.array(case["sizes"]), limits)
        batches = [batch.tolist() for batch in np.split(np.arange(bounds[-1]), bounds[1:-1])]
        assert batches == case["batches"] + ([case["dropped"]] if case["dropped"] else [])


@settings(max_examples=300)
@given(SIZES, LIMITS, st.integers(0, 2**64 - 1))
def test_any_pass_by_length_has_each_sample_once_within_the_limits(sizes, limits, key):
    batches = LengthSampler(None, Samples(len(sizes), sizes), limits).batches(key)
    order, bounds = batches.gather(np.arange(len(batches)))
    assert sorted(order) == list(range(len(sizes)))
    for ids in np.split(order, bounds[1:-1]):
        assert len(ids) * sizes[ids].max() <= (limits.max_tokens or np.inf)
        assert len(ids) <= (limits.batch_size or np.inf)
        assert len(ids) < limits.multiple or len(ids) % limits.multiple == 0


def test_rebuilt_batches_of_a_large_corpus_are_new_and_under_one_percent_padding():
    sizes = np.random.RandomState(0).randint(32_000, 320_000, 50_000)
    sampler = LengthSampler(None, Samples(len(sizes), sizes), Limits(1_000_000))
    passes = (sampler.batches(key).gather(np.arange(sampler.fixed_count())) for key in (1, 2))
    first, second = (np.split(ids, bounds[1:-1]) for ids, bounds in passes)
    assert sum(len(ids) * sizes[ids].max() for ids in first) < 1.01 * sizes.sum()
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.01 * len(first)
