"""The guarantees of docs/plan.md, over many mixes and layouts, through the public iterator."""

import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import TaskdataError
from tests.support.loading import frozen, iterator, numbers_task
from tests.support.worlds import (
    LAYOUT,
    RATIO,
    SUBTASK,
    World,
    contents,
    everything,
    mixes,
    quick_task,
    real,
    seen,
)


@pytest.mark.slow
@settings(max_examples=20)
@given(mixes())
def test_a_config_made_by_hand_gives_the_batches_of_a_loaded_one(mix):
    assert frozen(list(iterator(quick_task(mix)))) == frozen(list(iterator(numbers_task(mix))))


@given(mixes(), LAYOUT)
def test_updates_have_one_subtask_and_len_is_what_each_rank_gets(mix, layout):
    ranks, update_freq = layout
    world = World(quick_task(mix), *layout)
    for epoch in range(1, 5):
        steps = update_freq[min(epoch, len(update_freq)) - 1]
        lengths = {len(batches) for batches in world.ranks}
        updates = world.epoch()
        assert lengths == {len(updates) * steps}
        assert all(b.epoch == epoch and b.end_of_epoch() for b in world.ranks)
        for update in updates:
            assert len(update) == steps * ranks
            assert len({batch["subtask"] for batch in update}) == 1


@given(mixes(st.just(1)), LAYOUT)
def test_each_sample_comes_once_and_fillers_only_complete_a_last_update(mix, layout):
    world = World(quick_task(mix), *layout)
    for _ in range(3):
        updates = world.epoch()
        assert seen(real(updates)) == everything(mix)
        last = {update[0]["subtask"]: update for update in updates}
        for update in updates:
            fillers = contents(batch for batch in update if batch["filler"])
            assert not fillers or update is last[update[0]["subtask"]]
            assert all(filler in contents(real([update])) for filler in fillers)


@given(SUBTASK, RATIO, LAYOUT)
def test_epoch_e_ends_at_e_times_ratio_passes_rounded_up_to_a_batch(keys, ratio, layout):
    exact = Fraction(ratio).limit_denominator(100)
    whole = World(quick_task({"a": keys}), 1, [1])
    passes = [contents(real(whole.epoch())) for _ in range(math.ceil(4 * exact) + 1)]
    world, delivered = World(quick_task({"a": {**keys, "ratio": ratio}}), *layout), []
    for epoch in range(1, 5):
        delivered += contents(real(world.epoch()))
        done, part = divmod(epoch * exact, 1)
        expected = [batch for batches in passes[:done] for batch in batches]
        assert delivered == expected + passes[done][: math.ceil(part * len(passes[done]))]


@pytest.mark.slow
@given(mixes(), st.lists(st.integers(1, 2), min_size=1, max_size=3), st.data())
def test_the_same_width_gives_the_same_updates_for_any_split_and_restarts(mix, freq, data):
    task = quick_task(mix)

    def world(ranks, state=None):
        return World(task, ranks, [6 // ranks * entry for entry in freq], state)

    def slots(steps):
        return [(contents([batch]), batch["filler"]) for step in steps for batch in step]

    delivered, state = [], None
    for stop_after in [*data.draw(st.lists(st.integers(1, 4), max_size=4)), math.inf]:
        current = world(data.draw(st.sampled_from([1, 2, 3, 6])), state)
        for step in current.steps(last_epoch=3):
            delivered.append(step)
            stop_after -= step[0]["ends_update"]
            if not stop_after:
                break
        state = current.state()
    assert slots(delivered) == slots(world(1).steps(last_epoch=3))


@settings(max_examples=200)
@given(mixes(), st.lists(st.tuples(LAYOUT, st.integers(1, 9)), max_size=5), LAYOUT)
def test_any_chain_of_layouts_and_stops_loses_and_repeats_nothing(mix, launches, last_layout):
    task, delivered, state = quick_task(mix), [], None
    for layout, stop_after in [*launches, (last_layout, None)]:
        world = World(task, *layout, state)
        # A stop may come in the middle of an update.
        for number, step in enumerate(world.steps(last_epoch=3), 1):
            delivered += [(world.ranks[0].epoch, *entry) for entry in contents(real([step]))]
            if number == stop_after:
                break
        state = world.state()
    alone = World(task, 1, [1])
    expected = [(epoch, *entry) for epoch in (1, 2, 3) for entry in contents(real(alone.epoch()))]
    assert sorted(delivered) == sorted(expected)


@given(mixes(), LAYOUT, st.integers(1, 20))
def test_a_stop_in_the_middle_of_an_update_goes_on_at_the_next_batch(mix, layout, stop_after):
    task = quick_task(mix)
    expected = frozen([list(step) for step in World(task, *layout).steps(last_epoch=2)])
    first = World(task, *layout)
    steps = [list(step) for _, step in zip(range(stop_after), first.steps(2), strict=False)]
    steps += map(list, World(task, *layout, first.state()).steps(last_epoch=2))
    assert frozen(steps) == expected


@given(mixes(), LAYOUT)
def test_no_subtask_is_ever_a_whole_update_from_its_share(mix, layout):
    order = [update[0]["subtask"] for update in World(quick_task(mix), *layout).epoch()]
    for end in range(len(order)):
        for name, total in Counter(order).items():
            assert abs(order[:end].count(name) - Fraction(end * total, len(order))) < 1


@given(mixes(), LAYOUT, st.sampled_from(["train", "valid"]))
def test_validation_sees_each_sample_once_and_the_same_way_every_time(mix, layout, split):
    task = quick_task(mix, "optimization.skip_remainder_batch=true")
    evaluation = True if split == "train" else None
    world = World(task, *layout, split=split, evaluation=evaluation)
    first, second = real(world.epoch()), real(world.epoch())
    alone = real(World(task, 1, [1], split=split, evaluation=evaluation).epoch())
    assert seen(first) == everything(mix)
    assert contents(first) == contents(second)
    assert sorted(contents(first)) == sorted(contents(alone))


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 4), st.integers(1, 3))
def test_skip_remainder_drops_only_an_incomplete_update_and_never_a_subtask(a, b, ranks, steps):
    mix = {"a": {"count": a, "batch_size": 1}, "b": {"count": b, "batch_size": 1}}
    task, width = quick_task(mix, "optimization.skip_remainder_batch=true"), ranks * steps
    if min(a, b) < width:
        with pytest.raises(TaskdataError, match=f'drop all of "{"a" if a < width else "b"}"'):
            World(task, ranks, [steps])
        return
    batches = [batch for update in World(task, ranks, [steps]).epoch() for batch in update]
    assert Counter(name for name, _ in seen(batches)) == {"a": a - a % width, "b": b - b % width}
    assert len(batches) == len(seen(batches)) == len(real([batches]))


def test_skip_remainder_says_how_much_it_drops(caplog):
    task = numbers_task({"a": {"count": 11, "batch_size": 1}})
    World(task, 2, [2], skip_remainder_batch=True).epoch()
    assert caplog.messages == ["a: skip_remainder_batch drops 3 of the 11 batches left in epoch 1"]


def test_skip_remainder_refuses_at_once_what_a_later_update_freq_would_drop():
    task = numbers_task({"a": {"count": 5, "batch_size": 1}})
    with pytest.raises(TaskdataError, match='all of "a" in epoch 3'):
        World(task, 1, [1, 2, 6], skip_remainder_batch=True)


# Each of the following fails in fairseq's multimodal task.

LARGE_AND_SMALL = {
    "large": {"sizes": [1] * 400, "batch_size": 2},
    "small": {"sizes": [1] * 62, "batch_size": 2},
}


def test_a_subtask_of_31_batches_survives_8_ranks_with_update_freq_4():
    updates = World(numbers_task(LARGE_AND_SMALL), 8, [4]).epoch()
    (small,) = [update for update in updates if update[0]["subtask"] == "small"]
    assert [batch["filler"] for batch in small] == [False] * 31 + [True]
    assert seen(real(updates)) == everything(LARGE_AND_SMALL)


def test_update_freq_2_then_3_never_mixes_modalities():
    batches = iterator(numbers_task(LARGE_AND_SMALL, "optimization.update_freq=[2,3]"))
    for steps in (2, 3, 3):
        assert batches.update_freq == steps
        names = [batch["subtask"] for batch in batches]
        assert names == [name for name in names[::steps] for _ in range(steps)]


def test_resume_on_fewer_ranks_repeats_nothing():
    task = numbers_task(LARGE_AND_SMALL)
    four = World(task, 4, [1])
    before = [step for _, step in zip(range(21), four.steps(1), strict=False)]
    after = World(task, 2, [1], four.state()).epoch()
    assert seen(real(before + after)) == everything(LARGE_AND_SMALL)


def test_ratios_do_not_change_validation():
    ratios = "task.extra.large.ratio=0.1", "task.extra.small.ratio=3"
    with_ratios = iterator(numbers_task(LARGE_AND_SMALL, *ratios), "valid")
    assert frozen(list(with_ratios)) == frozen(
        list(iterator(numbers_task(LARGE_AND_SMALL), "valid"))
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"count": 60, "batch_size": 4},
        {"sizes": [7] * 60, "max_tokens": 30},
        {"sizes": list(range(1000, 7000, 100)), "max_tokens": 20_000},
    ],
    ids=["no sizes", "equal sizes", "no two sizes equal"],
)
@pytest.mark.parametrize("rebuild", [True, False])
def test_rebuild_batches_decides_which_samples_share_a_batch(keys, rebuild):
    batches = iterator(numbers_task({"a": keys}, f"task.rebuild_batches={rebuild}"))
    first, second = ([frozenset(batch["id"].tolist()) for batch in batches] for _ in range(2))
    assert first != second
    assert (set(first) != set(second)) == rebuild


def test_len_is_one_ranks_batches():
    batches = iterator(numbers_task(LARGE_AND_SMALL), num_shards=8, shard_id=5)
    assert len(batches) == len(list(batches)) == 25 + 4


def test_a_second_pass_is_augmented_differently():
    batches = iterator(numbers_task({"a": {"count": 9, "batch_size": 1, "ratio": 2}}))
    assert len({frozen(batch["source"]) for batch in batches}) == 18


def test_a_ratio_of_zero_turns_a_subtask_off_without_opening_its_data():
    task = numbers_task(LARGE_AND_SMALL, "task.audio.data=/nowhere", "task.audio_ratio=0")
    for split in ("train", "valid"):
        assert {batch["subtask"] for batch in iterator(task, split)} == {"large", "small"}
