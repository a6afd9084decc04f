"""Shares, and changes of the mix on a resume, in combination with echo, epochs and layouts."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import ConfigError, TaskdataError
from taskdata.tasks.multimodal import MixChangeConfig, MixConfig
from tests.support.loading import entries, frozen, iterator, numbers_task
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

ECHOING = st.builds(lambda keys, echo: {**keys, "echo": echo}, SUBTASK, st.integers(1, 3))
THREE = st.fixed_dictionaries(dict.fromkeys("abc", ECHOING))
WEIGHTS = st.fixed_dictionaries(
    dict.fromkeys("abc", st.sampled_from([0, 0.1, 0.25, 1 / 3, 1, 7]))
).filter(lambda weights: any(weights.values()))
RATIOS = st.fixed_dictionaries(dict.fromkeys("abc", st.just(0) | RATIO)).filter(
    lambda ratios: any(ratios.values())
)
EPOCH = st.sampled_from([(), ("dataset.updates_per_epoch=5",)])
FEW = settings(max_examples=25)
PAIR = {"a": {"count": 40, "batch_size": 1}, "b": {"count": 10, "batch_size": 1}}


@st.composite
def shares(draw):
    updates = sorted(draw(st.sets(st.integers(2, 20), max_size=2)))
    changes = [MixChangeConfig(draw(WEIGHTS), update=update) for update in updates]
    return MixConfig(draw(WEIGHTS), schedule=changes)


def steered(subtasks, mix, *overrides):
    """`mix` is a `MixConfig`, or a ratio for each sub-task."""
    if isinstance(mix, dict):
        return quick_task({n: {**subtasks[n], "ratio": mix[n]} for n in mix}, *overrides)
    base = quick_task(subtasks, *overrides)
    task = type(base).setup_task(replace(base.cfg, mix=mix))
    task.context = base.context
    for split in ("train", "valid"):
        task.load_dataset(split)
    return task


def steps_of(world, count):
    return list(itertools.islice(world.steps(10**9), count))


def order_of(batches, updates):
    ends = (batch["subtask"] for batch in batches.endless() if batch["ends_update"])
    return list(itertools.islice(ends, updates))


def assert_within_one_update(order, weights):
    exact = {name: Fraction(weight).limit_denominator(100) for name, weight in weights.items()}
    for end, name in itertools.product(range(len(order) + 1), exact):
        assert abs(order[:end].count(name) - end * exact[name] / sum(exact.values())) < 1


def resumed(before, batches_taken, after):
    first, second = iterator(before), iterator(after)
    taken = list(itertools.islice(first.endless(), batches_taken))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return taken, second


@FEW
@given(THREE, shares(), LAYOUT, EPOCH)
def test_each_subtask_is_within_one_update_of_its_due_since_the_shares_changed(
    subtasks, mix, layout, epoch
):
    order = order_of(World(steered(subtasks, mix, *epoch), *layout).ranks[0], 40)
    stages = [(0, mix.weights), *((change.update - 1, change.weights) for change in mix.schedule)]

    def proportions(stage):
        return {name: round(w / sum(stage[1].values()), 9) for name, w in stage[1].items()}

    changes = [next(group) for _, group in itertools.groupby(stages, proportions)]
    for (start, weights), (end, _) in itertools.pairwise([*changes, (40, None)]):
        assert_within_one_update(order[start:end], weights)


@FEW
@given(THREE, shares(), LAYOUT, EPOCH)
def test_an_epoch_of_shares_is_as_long_as_at_ratio_1_and_has_whole_updates(
    subtasks, mix, layout, epoch
):
    world = World(steered(subtasks, mix, *epoch), *layout)
    on = {name: int(mix.ever_has(name)) for name in subtasks}
    assert len(world.ranks[0]) == len(World(steered(subtasks, on, *epoch), *layout).ranks[0])
    for _ in range(3):
        length, steps = len(world.ranks[0]), world.ranks[0].update_freq
        updates = world.epoch()
        assert len(updates) * steps == length
        assert all(len({batch["subtask"] for batch in update}) == 1 for update in updates)


@FEW
@given(THREE, shares(), EPOCH, st.data())
def test_shares_give_the_same_updates_for_any_split_and_restarts(subtasks, mix, epoch, data):
    task, freq = steered(subtasks, mix, *epoch), data.draw(st.sampled_from([[1], [1, 2], [2, 1]]))

    def updates(ranks, count, state=None):
        world, found = World(task, ranks, [2 // ranks * entry for entry in freq], state), []
        for step in world.steps(10**9):
            found += [(*contents([batch]), batch["filler"]) for batch in step]
            if not (count := count - step[0]["ends_update"]):
                break
        return found, world.state()

    delivered, state = [], None
    stops = data.draw(st.lists(st.integers(1, 8), min_size=2, max_size=4))
    for count in stops:
        found, state = updates(data.draw(st.integers(1, 2)), count, state)
        delivered += found
    assert (delivered, state) == updates(1, sum(stops))


@FEW
@given(THREE, shares(), LAYOUT, EPOCH, st.integers(1, 30))
def test_seek_and_a_later_first_epoch_land_where_shares_lead(subtasks, mix, layout, epoch, update):
    task = steered(subtasks, mix, *epoch)
    walker, jumper = (World(task, *layout).ranks[0] for _ in range(2))
    order_of(walker, update)
    jumper.seek(update)
    assert jumper.state_dict() == walker.state_dict()
    list(walker)
    assert World(task, *layout, epoch=walker.next_epoch_idx).state() == walker.state_dict()


LAUNCH = st.tuples(RATIOS | shares(), LAYOUT, st.integers(0, 12))


@pytest.mark.slow
@settings(max_examples=60)
@given(THREE, st.lists(LAUNCH, min_size=1, max_size=5), EPOCH)
def test_any_chain_of_mixes_layouts_and_stops_skips_and_repeats_nothing(subtasks, launches, epoch):
    delivered, ones = [], dict.fromkeys(subtasks, 1)
    state = World(steered(subtasks, ones, *epoch), 1, [1]).state()
    for mix, layout, steps in launches:  # A stop may come in the middle of an update.
        task = steered(subtasks, mix, *epoch)
        world = World(task, *layout, state)
        twin = World(task, *layout, world.state())
        taken = steps_of(world, steps)
        assert contents(real(taken)) == contents(real(steps_of(twin, steps)))
        delivered, state = delivered + contents(real(taken)), world.state()
    # The last launch finishes every echo, and ends on a round.
    world = World(steered(subtasks, ones, *epoch), 1, [1], state)
    last = entries(world.ranks[0])["round"] + 1
    for step in world.steps(10**9):
        delivered += contents(real([step]))
        if entries(world.ranks[0])["round"] > last:
            break
    for name in subtasks:
        own = [entry for entry in delivered if entry[0] == name]
        assert entries(world.ranks[0])["subtasks"][name]["batch"] == 0
        alone = World(steered(subtasks, {name: 1}), 1, [1])
        passes = entries(world.ranks[0])["subtasks"][name]["pass"]
        assert sorted(own) == sorted(contents(real(alone.steps(passes))))


@FEW
@given(mixes(st.just(1)), SUBTASK, LAYOUT, LAYOUT, st.integers(0, 30), st.booleans())
def test_adding_or_dropping_a_subtask_leaves_the_others_epoch_whole(
    mix, other, first, second, steps, adds
):
    larger = {**mix, "z": other}
    before, after = (mix, larger) if adds else (larger, mix)
    world = World(quick_task(before), *first)
    taken = list(itertools.islice(world.steps(1), min(steps, len(world.ranks[0]) - 1)))
    world = World(quick_task(after), *second, world.state())
    if world.ranks[0].epoch == 1:
        length, done = len(world.ranks[0]), world.state()["updates_in_epoch"]
        taken += (rest := world.epoch())
        assert length == (done + len(rest)) * second[1][0]
        order = [update[0]["subtask"] for update in rest]
        assert_within_one_update(order, Counter(order) or {"z": 1})
    assert seen(b for b in real(taken) if b["subtask"] in after) == everything(after)
    assert seen(real(world.epoch())) == everything(after)


@FEW
@given(THREE, RATIOS | shares(), WEIGHTS, LAYOUT, st.integers(0, 20))
def test_weights_changed_on_a_resume_hold_from_its_first_update(
    subtasks, before, weights, layout, steps
):
    world = World(steered(subtasks, dict.fromkeys(subtasks, 1)), *layout)
    world = World(steered(subtasks, before), *layout, world.state())
    steps_of(world, steps)
    was = {n: own.get("share") for n, own in entries(world.ranks[0])["subtasks"].items()}
    world = World(steered(subtasks, MixConfig(weights)), *layout, world.state())
    if was != {n: own["share"] for n, own in entries(world.ranks[0])["subtasks"].items()}:
        assert_within_one_update(order_of(world.ranks[0], 30), weights)


@pytest.mark.parametrize(
    ("was", "taken", "now", "rest", "next_epoch"),
    [
        (1, 4, 2, 16, 20),
        (1, 10, 2, 20, 20),
        (1, 4, 0.5, 1, 5),
        (1, 7, 0.5, 5, 5),  # It is past its new end, so the next epoch starts.
        (2, 15, 1, 5, 10),  # A whole ratio finishes the pass.
        (0.5, 5, 1, 5, 10),
    ],
)
def test_a_changed_ratio_counts_what_the_epoch_has_had(was, taken, now, rest, next_epoch):
    before, after = (steered(PAIR, {"b": ratio}) for ratio in (was, now))
    _, batches = resumed(before, taken, after)
    assert [len(list(batches)) for _ in range(2)] == [rest, next_epoch]


def test_a_change_is_logged_once_and_the_state_stays_small(caplog):
    three = {**PAIR, "c": {"count": 5}}
    after = steered(three, {"a": 2, "c": 1})
    _, batches = resumed(steered(three, {"a": 1, "b": 1}), 7, after)
    iterator(after).load_state_dict(batches.state_dict())
    assert caplog.messages == [
        'The mix has changed: "b" is dropped; "a" had ratio 1 and now has ratio 2; '
        '"c" is added with ratio 1'
    ]
    assert len(json.dumps(batches.state_dict())) < 1200


def test_seek_after_a_changed_mix_is_that_of_a_new_run():
    after = steered(PAIR, {"a": 2, "b": 1})
    (_, batches), fresh = resumed(steered(PAIR, {"a": 1}), 7, after), iterator(after)
    for each in (batches, fresh):
        each.seek(3)
    assert batches.state_dict() == fresh.state_dict()


def test_a_dropped_subtask_cannot_come_back_with_other_data():
    _, batches = resumed(steered(PAIR, {"a": 1, "b": 1}), 7, steered(PAIR, {"a": 1}))
    other = iterator(numbers_task(PAIR, "task.extra.b.count=11"))
    with pytest.raises(TaskdataError, match='the data of "b" has changed'):
        other.load_state_dict(batches.state_dict())


def test_a_state_with_no_subtask_in_common_is_refused():
    with pytest.raises(TaskdataError, match='"a" is gone or off; "b" is new'):
        resumed(steered(PAIR, {"a": 1}), 3, steered(PAIR, {"b": 1}))


def test_skip_remainder_does_not_take_what_a_change_leaves_over_for_a_whole_subtask():
    skip = "optimization.skip_remainder_batch=true"
    pair = {"a": PAIR["b"], "b": PAIR["a"]}
    world = World(steered(pair, {"a": 1, "b": 1}, skip), 4, [1])
    steps_of(world, 11)
    assert entries(world.ranks[0])["subtasks"]["a"]["batch"] == 8  # Of 10.
    world = World(steered(pair, {"a": 1, "b": 2}, skip), 4, [1], world.state())
    assert {update[0]["subtask"] for update in world.epoch()} == {"b"}


def test_a_schedule_added_on_a_resume_goes_by_the_number_of_updates_given():
    first = iterator(steered(PAIR, {"a": 2, "b": 1}))
    order_of(first, 100)
    anneal = "task.mix={weights: {a: 1, b: 0}, schedule: [{update: 103, weights: {a: 0, b: 1}}]}"
    second = iterator(numbers_task(PAIR, anneal))
    second.load_state_dict(first.state_dict(), update=100)
    assert order_of(second, 4) == list("aabb")


@pytest.mark.parametrize(("temperature", "of_a"), [(1, 240), (2, 200), (1e9, 150), (1e-9, 300)])
def test_temperature_sets_shares_from_the_sizes(temperature, of_a):
    batches = iterator(numbers_task(PAIR, f"task.mix.temperature={temperature}"))
    assert order_of(batches, 300).count("a") == of_a


def test_shares_leave_validation_alone_and_a_weight_of_zero_opens_no_data():
    task = numbers_task(PAIR, "task.audio.data=/nowhere", "task.mix.weights={a: 1, b: 9, audio: 0}")
    plain = iterator(numbers_task(PAIR), "valid")
    assert frozen(list(iterator(task, "valid"))) == frozen(list(plain))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.mix.temperature=2", "task.extra.a.ratio=1"], 'mix and a ratio for "a"'),
        (["task.mix={temperature: 2, weights: {a: 1, b: 1}}"], "weights and temperature"),
        (["task.mix.weights={a: 1}"], 'leaves out "b"'),
        (["task.mix.weights={a: 1, b: 1, bb: 1}"], 'no sub-task. Did you mean "b"'),
        (["task.mix.weights={a: 0, b: 0}"], "all weights are zero"),
        (["task.mix.weights={a: -1, b: 1}"], "task.mix.weights.a: -1.0 is out of range"),
        (["task.mix.weights={a: nan, b: 1}"], "out of range"),
        (["task.mix.temperature=0"], "out of range"),
        (["task.mix.schedule=[{update: 5}]"], "each entry needs"),
        (["task.mix.schedule=[{temperature: 5}]"], "each entry needs"),
        (["task.mix.schedule=[{update: 5, weights: {a: 1}}]"], 'at update 5, leaves out "b"'),
        (
            ["task.mix.schedule=[{update: 5, temperature: 2}, {update: 5, temperature: 3}]"],
            "Make each above the last",
        ),
    ],
)
def test_a_wrong_mix_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        numbers_task(PAIR, *overrides)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own: own.update(ratio="1"),
        lambda own: own["origin"].update(end=[1, 0]),
        lambda own: own["origin"].update(end=[10**18, 1]),
        lambda own: own["origin"].update(round=9),
    ],
)
def test_a_damaged_record_of_a_change_is_refused(damage):
    _, batches = resumed(steered(PAIR, {"a": 1}), 7, steered(PAIR, {"a": 2}))
    state = entries(batches)
    damage(state["subtasks"]["a"])
    with pytest.raises(TaskdataError, match="damaged"):
        batches.load_state_dict(state)
