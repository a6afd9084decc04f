"""`dataset.updates_per_epoch`, `seek` and `endless`."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import TaskdataError, build_loader
from taskdata.planning.samplers.base import SequentialSampler
from tests.support.loading import Numbers, entries, frozen, iterator, numbers_task, task_of
from tests.support.worlds import LAYOUT, RATIO, SUBTASK, World, contents, mixes, quick_task, real

LENGTH = st.sampled_from([1, 3, 10])
ECHOING = st.builds(
    lambda keys, ratio, echo: {**keys, "ratio": ratio, "echo": echo},
    SUBTASK,
    RATIO,
    st.integers(1, 3),
)


@settings(max_examples=30)
@given(mixes(), st.integers(1, 3), LENGTH)
def test_a_fixed_length_only_cuts_the_same_run_into_other_epochs(mix, ranks, length):
    world = World(quick_task(mix, f"dataset.updates_per_epoch={length}"), ranks, [2])
    assert len(world.ranks[0]) == 2 * length
    epochs = [world.epoch() for _ in range(4)]
    assert [len(updates) for updates in epochs] == [length] * 4
    plain = itertools.islice(World(quick_task(mix), ranks, [2]).steps(10**6), 8 * length)
    fixed = [batch for updates in epochs for update in updates for batch in update]
    assert frozen(fixed) == frozen([batch for step in plain for batch in step])


@settings(max_examples=30)
@given(mixes(), st.lists(st.tuples(LAYOUT, st.integers(1, 9)), min_size=1, max_size=4), LENGTH)
def test_other_layouts_lose_and_repeat_nothing_in_fixed_epochs(mix, stops, length):
    task, state, delivered = quick_task(mix, f"dataset.updates_per_epoch={length}"), None, []
    for layout, steps in stops:
        world = World(task, *layout, state)
        delivered += [step for _, step in zip(range(steps), world.steps(10**6), strict=False)]
        state = world.state()
    for name in mix:
        own = [batch for batch in real(delivered) if batch["subtask"] == name]
        alone = iterator(quick_task({name: mix[name]})).endless()
        assert contents(own) == contents(itertools.islice(alone, len(own)))


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from("abc"), ECHOING, min_size=1),
    LAYOUT,
    st.sampled_from(["null", 4]),
    st.integers(0, 30),
)
def test_seeking_lands_where_running_would(mix, layout, length, update):
    task = quick_task(mix, f"dataset.updates_per_epoch={length}")
    running, seeking = (World(task, *layout).ranks[-1] for _ in range(2))
    ends = (batch for batch in running.endless() if batch["ends_update"])
    assert len(list(itertools.islice(ends, update))) == update
    seeking.seek(update)
    assert seeking.state_dict() == running.state_dict()
    first, second = (list(itertools.islice(own.endless(), 5)) for own in (running, seeking))
    assert frozen(first) == frozen(second)


def test_seeking_far_reads_only_what_comes_next():
    class Counted(Numbers):
        def load(self, ids):
            loaded.append(ids.tolist())

    loaded = []
    task = task_of(Counted(1_000_000, None), "dataset={updates_per_epoch: 1000, num_workers: 0}")
    batches = iterator(task)
    batches.seek(5_000_123)
    assert (loaded, batches.epoch) == ([], 5001)
    assert [next(iter(batches))["id"].tolist()] == loaded
    assert entries(iterator(task, epoch=5001))["round"] == entries(batches)["round"] == 81


def test_seeking_builds_no_sequential_pass_on_its_way(monkeypatch):
    built, order = [], SequentialSampler.order
    monkeypatch.setattr(SequentialSampler, "order", lambda *given: built.append(1) or order(*given))
    with build_loader(list(range(10)), batch_size=2, sampler="sequential") as batches:
        batches.seek(5_001)
        assert built == []
        assert (next(iter(batches))["id"].tolist(), batches.epoch) == ([2, 3], 1001)
        with pytest.raises(TypeError, match="integer"):
            batches.seek(1.5)


def test_validation_ignores_a_fixed_length():
    task = numbers_task({"a": {"count": 7, "batch_size": 1}}, "dataset.updates_per_epoch=2")
    assert len(list(iterator(task, "valid"))) == 7


def test_another_length_is_refused_on_a_resume():
    state = iterator(numbers_task({"a": {"count": 7}}, "dataset.updates_per_epoch=2")).state_dict()
    with pytest.raises(TaskdataError, match="had updates_per_epoch=2"):
        iterator(numbers_task({"a": {"count": 7}})).load_state_dict(state)
