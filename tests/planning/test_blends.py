"""The guarantees for blends and packed rows, drawn together with echo, shares and other ranks."""

import gc
import itertools
import json
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import TaskdataError, current_pass
from taskdata.keys import digest as digest_of
from taskdata.planning import blend as planning
from taskdata.planning.passes import Cursor
from tests.support.blends import runs_task, samples_in
from tests.support.loading import entries, frozen, iterator, make_task
from tests.support.worlds import LAYOUT, RATIO, World, quick_task, real

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=40)
CORPORA = st.dictionaries(st.sampled_from("wxyz"), SIZES, min_size=1)
KEYS = st.fixed_dictionaries(
    {"sampler": st.sampled_from(["pack", "pack", "length", "random", "block"])},
    optional={
        "max_tokens": st.integers(12, 40),
        "required_batch_size_multiple": st.integers(1, 3),
        "echo": st.integers(1, 3),
        "ratio": RATIO,
    },
).flatmap(lambda keys: st.builds(dict, st.just(keys), batch_size=st.integers(1, 4)))
OTHERS = st.sampled_from([None, {"b": {"count": 7, "batch_size": 2}}])


def weighted(corpora, weights):
    return {name: {"sizes": corpora[name], "weight": weight} for name, weight in weights.items()}


def some_weights(corpora):
    return st.dictionaries(st.sampled_from(sorted(corpora)), st.integers(1, 9), min_size=1)


def steps_of(world):
    return world.steps(last_epoch=10**6)


@pytest.mark.slow
@settings(max_examples=60)
@given(CORPORA, KEYS, OTHERS, st.data())
def test_any_chain_of_weights_corpora_and_layouts_keeps_each_pass_whole(
    corpora, keys, others, data
):
    times, newest, state = Counter(), defaultdict(int), None
    for _ in range(data.draw(st.integers(1, 4))):
        blend = weighted(corpora, data.draw(some_weights(corpora)))
        world = World(
            runs_task({**keys, "corpora": blend}, others=others), *data.draw(LAYOUT), state
        )
        # A stop may come in the middle of an update, or of its echoes.
        for batch in real(itertools.islice(steps_of(world), data.draw(st.integers(0, 12)))):
            times.update(own := samples_in(batch) if batch["subtask"] == "a" else [])
            for corpus, number, _ in own:
                assert corpus in blend
                for ended in range(newest[corpus], number):
                    assert all(times[corpus, ended, n] for n in range(len(corpora[corpus])))
                newest[corpus] = max(newest[corpus], number)
        state = world.state()
    assert max(times.values(), default=0) <= keys.get("echo", 1)


@pytest.mark.slow
@settings(max_examples=50)
@given(CORPORA, KEYS, OTHERS, st.booleans(), st.data())
def test_the_same_width_gives_the_same_tensors_for_any_ranks_and_restarts(
    corpora, keys, others, is_blend, data
):
    blend = {"corpora": weighted(corpora, data.draw(some_weights(corpora)))}
    task = runs_task(
        keys | (blend if is_blend else {"sizes": max(corpora.values())}), others=others
    )

    def updates(ranks, count, state=None):
        world = World(task, ranks, [4 // ranks], state)
        steps = itertools.islice(steps_of(world), count * 4 // ranks)
        slots = [{**batch, "ends_update": None} for step in steps for batch in step]
        return frozen(slots), world.state()

    delivered, state = [], None
    for count in (counts := data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))):
        slots, state = updates(data.draw(st.sampled_from([1, 2, 4])), count, state)
        delivered += slots
    assert delivered == updates(1, sum(counts))[0]


@settings(max_examples=50)
@given(CORPORA, KEYS, st.booleans(), st.lists(LAYOUT, min_size=1, max_size=3), st.data())
def test_other_ranks_get_the_same_batches_each_as_often(corpora, keys, is_blend, layouts, data):
    blend = {"corpora": weighted(corpora, data.draw(some_weights(corpora)))}
    task = runs_task(keys | (blend if is_blend else {"sizes": max(corpora.values())}))

    def contents(steps):
        return [(samples_in(batch), batch["noise"].tolist()) for batch in real(steps)]

    delivered, state = [], None
    for layout in layouts:
        world = World(task, *layout, state)
        stop = None if layout is layouts[-1] else data.draw(st.integers(1, 9))
        delivered += contents(itertools.islice(world.steps(last_epoch=1), stop))
        state = world.state()
    assert sorted(delivered) == sorted(contents(World(task, 1, [1]).steps(last_epoch=1)))


@settings(max_examples=40)
@given(CORPORA, KEYS, LAYOUT)
def test_validation_takes_each_sample_of_each_corpus_once_whatever_its_weight(
    corpora, keys, layout
):
    blend = weighted(corpora, {name: 1 + 50 * n for n, name in enumerate(corpora)})
    batches = real(World(runs_task({**keys, "corpora": blend}), *layout, split="valid").epoch())
    expected = [(name, 0, n) for name in corpora for n in range(len(corpora[name]))]
    assert sorted(sample for batch in batches for sample in samples_in(batch)) == sorted(expected)
    assert all(len(set(batch["corpus"])) == 1 for batch in batches)


@settings(max_examples=60)
@given(CORPORA, KEYS, st.booleans())
def test_a_batch_keeps_its_limits_and_a_packed_one_has_each_sample_whole(corpora, keys, is_blend):
    blend = {"corpora": {name: {"sizes": sizes} for name, sizes in corpora.items()}}
    task = runs_task(keys | (blend if is_blend else {"sizes": max(corpora.values())}))
    for batch in itertools.islice(iterator(task).endless(), 12):
        inputs, sizes = batch["net_input"], batch["size"].numpy()
        rows, is_kept = len(inputs["source"]), ~inputs["padding_mask"]
        assert rows <= keys["batch_size"]
        assert inputs["source"].numel() <= keys.get("max_tokens", 48)
        assert (
            inputs["source"][is_kept].tolist() == (batch["id"].numpy() + 1).repeat(sizes).tolist()
        )
        assert batch["ntokens"] == sizes.sum()
        if keys["sampler"] == "pack":
            assert inputs["source"].shape[1] == 12
            assert inputs["cu_seqlens"].tolist() == [0, *sizes.cumsum()]
            assert inputs["position_ids"][is_kept].tolist() == [p for n in sizes for p in range(n)]
            assert not inputs["position_ids"][:, 0].any()
            assert batch["max_seqlen"] == sizes.max()


def planned(task, batches):
    """The corpus and size of each sample, and the bounds of the batches. Nothing is loaded."""
    loader = iterator(task)
    dataset, passes = loader.datasets["a"], loader.schedule.streams["a"].passes
    pieces = list(passes.pieces(Cursor(0, 0), batches))
    ids = np.concatenate([piece.ids for piece in pieces])
    rows = np.concatenate([np.diff(piece.bounds) for piece in pieces])
    sizes = np.ones(len(ids), int) if dataset.sizes is None else dataset.sizes[ids]
    return dataset.bounds.searchsorted(ids, "right") - 1, sizes, rows


def worst_error(corpora, sizes, rows, weights):
    """Of any corpus's share, in any 100 batches."""
    held = np.zeros((len(rows) + 1, len(weights)))
    np.add.at(held, (np.arange(len(rows)).repeat(rows) + 1, corpora), sizes)
    spans = (sums := held.cumsum(axis=0))[100:] - sums[:-100]
    return np.abs(spans / spans.sum(axis=1, keepdims=True) - np.divide(weights, sum(weights))).max()


def sizes_between(low, high, count, seed=0):
    return np.random.RandomState(seed).randint(low, high + 1, count)


UNLIKE = [sizes_between(1, 3, 5000), sizes_between(9, 12, 700), sizes_between(1, 12, 2000)]
LIMITS = [
    {"sampler": "pack", "batch_size": 4},
    {"sampler": "pack", "batch_size": 1},
    {"max_tokens": 48},
    {"max_tokens": 12},
    {"max_tokens": 48, "sampler": "random"},
    {"max_tokens": 48, "sampler": "block"},
    {"max_tokens": 96, "batch_size": 6},
]


@pytest.mark.parametrize("keys", LIMITS, ids=str)
@pytest.mark.parametrize(
    ("sizes", "weights"),
    [
        (UNLIKE, [1, 1, 1]),
        (UNLIKE, [90, 9, 1]),
        ([UNLIKE[0], [12, 5, 7]], [1, 1]),
        ([UNLIKE[1], *(sizes_between(1, 12, 30, n) for n in range(200))], [200, *[1] * 200]),
    ],
    ids=["even", "uneven", "a tiny corpus", "one among 200"],
)
def test_shares_hold_within_2_percent_over_any_100_batches(keys, sizes, weights):
    corpora = {f"c{n}": {"sizes": sizes[n], "weight": weights[n]} for n in range(len(sizes))}
    assert worst_error(*planned(runs_task({**keys, "corpora": corpora}), 400), weights) < 0.02


@pytest.mark.parametrize(
    "limits", ["max_tokens: 3200000, batch_size: 16", "max_tokens: 1400000, sampler: random"]
)
def test_shares_hold_between_spoken_digits_and_whole_sentences(test_data, limits):
    keys = [
        f"task.extra.a.corpora.{name}={{data: {test_data}/corpora/{name}, weight: 1}}"
        for name in ("digits", "speech")
    ]
    keys.append(f"task.extra.a={{_name: audio_pretraining, {limits}}}")
    assert worst_error(*planned(make_task("multimodal_pretraining", *keys), 500), [1, 1]) < 0.02


def test_under_batch_size_alone_a_corpus_stays_within_one_batch_of_its_due():
    corpora = {f"c{n}": {"sizes": UNLIKE[n], "weight": w} for n, w in enumerate([90, 9, 1])}
    names, sizes, rows = planned(runs_task({"batch_size": 4, "corpora": corpora}), 400)
    assert set(rows) == {4}
    ahead = (sizes * (names == 1) - 0.09 * sizes).cumsum()[3::4]
    assert np.abs(ahead).max() < 4 * 12


@pytest.mark.parametrize("keys", LIMITS[::2], ids=str)
def test_new_shares_hold_from_the_first_batch_after_a_resume(keys):
    def loader(*weights):
        corpora = {f"c{n}": {"sizes": UNLIKE[n], "weight": w} for n, w in enumerate(weights)}
        return iterator(runs_task({**keys, "corpora": corpora}))

    before, after = loader(1, 9), loader(8, 1, 1)
    before.seek(37)
    after.load_state_dict(before.state_dict())
    batches = list(itertools.islice(after.endless(), 130))
    corpora = [int(name[1]) for batch in batches for name in batch["corpus"]]
    sizes, rows = np.concatenate([b["size"] for b in batches]), [len(b["id"]) for b in batches]
    assert worst_error(corpora, sizes, rows, [8, 1, 1]) < 0.02


@pytest.mark.parametrize(("temperature", "due"), [(None, [1, 16]), (2, [1, 4]), (1e9, [1, 1])])
def test_without_weights_shares_follow_size_as_the_temperature_flattens_it(temperature, due):
    corpora = {"small": {"count": 100}, "large": {"count": 1600}}
    found = planned(runs_task({"corpora": corpora, "blend_temperature": temperature}), 200)
    assert worst_error(*found, due) < 0.005
    assert set(found[2]) == {16}


@pytest.mark.parametrize("keys", [*LIMITS, {"batch_size": 4}], ids=str)
def test_without_weights_the_first_epoch_has_every_sample(keys):
    corpora = {"w": {"sizes": UNLIKE[0][:150]}, "x": {"sizes": UNLIKE[1][:40]}}
    *whole, last = map(samples_in, iterator(runs_task({**keys, "corpora": corpora})))
    assert all(number == 0 for batch in whole for _, number, _ in batch)
    assert sum(number == 0 for batch in [*whole, last] for _, number, _ in batch) == 190


def test_a_batch_mixes_its_corpora_and_pads_little():
    corpora = {name: {"sizes": sizes_between(100, 2000, 3000, n)} for n, name in enumerate("wx")}
    names, sizes, rows = planned(runs_task({"corpora": corpora, "max_tokens": 16_000}), 300)
    firsts = rows.cumsum() - rows
    assert sizes.sum() / (np.maximum.reduceat(sizes, firsts) @ rows) > 0.97
    assert np.mean(np.add.reduceat(names, firsts) % rows > 0) > 0.95


def test_a_samples_key_is_of_its_corpus_pass_and_id_alone():
    def noise(**weights):
        corpora = {name: {"count": 5, "weight": weight} for name, weight in weights.items()}
        batches = itertools.islice(iterator(runs_task({"corpora": corpora})).endless(), 6)
        return {
            s: n for b in batches for s, n in zip(samples_in(b), b["noise"].tolist(), strict=True)
        }

    one, other = noise(w=1, x=1), noise(a=3, x=2, w=1)
    assert len(set(one.values())) == len(one) == 96
    assert len(both := one.keys() & other.keys()) > 40
    assert all(one[sample] == other[sample] for sample in both)


def test_the_order_of_the_corpora_in_a_config_changes_no_batch():
    corpora = {"w": {"sizes": UNLIKE[0][:50]}, "x": {"sizes": UNLIKE[1][:40]}}
    one, other = (
        iterator(runs_task({"corpora": c})) for c in (corpora, dict(reversed(corpora.items())))
    )
    one.seek(2)
    other.load_state_dict(one.state_dict())
    assert frozen(list(one)) == frozen(list(other))


def test_a_blend_that_is_dropped_in_the_middle_of_an_update_goes_on_when_it_is_back():
    keys, others = {"corpora": {"w": {"count": 3}, "x": {"count": 2}}}, {"b": {"count": 1}}
    task = runs_task({**keys, "ratio": 40}, others=others)
    expected = [samples_in(batch) for batch in itertools.islice(iterator(task), 4)]
    first = World(task, 1, [4])
    assert [samples_in(batch) for (batch,) in itertools.islice(steps_of(first), 3)] == expected[:3]
    without = World(quick_task(others), 1, [4], first.state())
    back = (batch for (batch,) in steps_of(World(task, 1, [4], without.state())))
    assert samples_in(next(batch for batch in back if batch["subtask"] == "a")) == expected[3]


def test_a_state_that_lags_far_behind_the_plan_is_the_same(monkeypatch):
    task = runs_task({"corpora": {"w": {"count": 3}, "x": {"count": 500}}, "blend_temperature": 9})
    expected = iterator(task)
    expected.seek(21)
    monkeypatch.setattr(planning, "_SAMPLES_KEPT", 200)
    monkeypatch.setattr(planning, "_STARTS_KEPT", 8)
    loader = iterator(task)
    for _ in zip(range(21), loader, strict=False):
        pass
    assert loader.state_dict() == expected.state_dict()
    assert len(loader.schedule.streams["a"].passes._starts) <= 8


def test_the_state_of_1000_corpora_is_under_200_kb():
    corpora = {f"corpus-{n:04d}": {"sizes": sizes_between(1, 12, 40, n)} for n in range(1000)}
    loader = iterator(runs_task({"corpora": corpora, "sampler": "pack", "batch_size": 8}))
    loader.seek(100)
    # Real data has digests too, of about 70 letters.
    assert len(json.dumps(loader.state_dict())) + 70 * 1000 < 200_000


def test_a_resume_says_what_has_changed_and_refuses_a_corpus_with_other_data(caplog):
    def loader(**counts):
        return iterator(runs_task({"corpora": {n: {"count": c} for n, c in counts.items()}}))

    state = loader(w=30, x=10).state_dict()
    (without := loader(w=30, y=30)).load_state_dict(state)
    assert caplog.messages == [
        'The mix has changed: in "a", "x" is dropped, "w" had 75% of the blend and now has 50% of '
        'the blend, "y" is added with 50% of the blend'
    ]
    for saved in (state, without.state_dict()):
        with pytest.raises(TaskdataError, match=r'in "a", the data or .* has changed in "x"'):
            loader(w=30, x=11).load_state_dict(saved)
    with pytest.raises(TaskdataError, match='the data of "a" has changed'):
        iterator(runs_task({"count": 30})).load_state_dict(state)


@pytest.mark.parametrize(
    ("place", "word"),
    [(0, "x"), (4, "-1"), (5, "31"), (6, "ff"), (6, "zz"), (7, "9" * 30), (8, None)],
)
def test_a_damaged_place_of_a_corpus_is_refused(place, word):
    loader = iterator(runs_task({"corpora": {"w": {"count": 30}}}))
    corpora = (state := entries(loader))["subtasks"]["a"]["blend"]["corpora"]
    words = corpora["w"].split(" ")
    words[place : place + 1] = [word] if word else []
    corpora["w"] = " ".join(words)
    with pytest.raises(TaskdataError, match="damaged"):
        loader.load_state_dict(state)


def test_a_place_outside_the_saved_window_is_refused_without_planning_the_way_there():
    loader = iterator(runs_task({"corpora": {"w": {"count": 30}}}))
    (state := entries(loader))["subtasks"]["a"]["pass"] = 10**12
    with pytest.raises(TaskdataError, match="not in its blend's window"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("keys", [{"sampler": "pack", "batch_size": 2}, {"batch_size": 1}], ids=str)
def test_a_broken_sample_is_skipped_and_named_with_its_corpus(keys):
    corpora = {"w": {"sizes": [3] * 9}, "x": {"sizes": [3] * 9, "broken": [4]}}
    loader = iterator(runs_task({**keys, "corpora": corpora}, "dataset.on_error=skip"))
    batches = real([itertools.islice(loader.endless(), 40)])
    seen = {(corpus, index) for batch in batches for corpus, _, index in samples_in(batch)}
    assert seen == set(itertools.product("wx", range(9))) - {("x", 4)}
    assert [(each["corpus"], each["id"]) for each in loader.skipped] == [("x", 4)]


def test_an_error_that_is_let_go_later_leaves_the_current_pass_alone():
    task = runs_task({"corpora": {"w": {"count": 4}, "x": {"count": 4, "broken": [1]}}})
    with pytest.raises(TaskdataError, match="it is broken") as raised:
        list(iterator(task, epoch=3))
    del raised
    gc.collect()
    assert current_pass() == 0


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({"sizes": UNLIKE[2], "sampler": "pack", "batch_size": 4}, "6561fd16a5437156"),
        ({"sampler": "pack", "batch_size": 4}, "357a0734d8246fce"),
        ({"max_tokens": 48, "batch_size": 12}, "1b1f0ef7e0a5cb95"),
        ({"batch_size": 4, "sampler": "random"}, "7b09adef980906f7"),
    ],
)
def test_the_order_that_stored_states_refer_to_has_not_changed(keys, digest):
    """If this fails, stored positions mean other samples: the state needs a new version."""
    corpora = {f"c{n}": {"sizes": UNLIKE[n][: 400 + n], "weight": 1 + n} for n in range(3)}
    loader = iterator(runs_task(keys if "sizes" in keys else {**keys, "corpora": corpora}))
    batches = itertools.islice(loader.endless(), 300)
    assert digest_of(repr([(samples_in(b), b["noise"].tolist()) for b in batches])) == digest
