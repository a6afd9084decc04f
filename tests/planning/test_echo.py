import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import TaskdataError
from tests.support.loading import Numbers, entries, frozen, iterator, numbers_task, task_of
from tests.support.worlds import LAYOUT, SUBTASK, World, contents, quick_task, real, seen

ECHOING = st.dictionaries(
    st.sampled_from("abc"),
    st.builds(lambda keys, echo: {**keys, "echo": echo}, SUBTASK, st.integers(1, 3)),
    min_size=1,
    max_size=3,
)
STOPS = st.lists(st.tuples(LAYOUT, st.integers(1, 7)), max_size=4)


def each_echo(mix, epochs=1):
    counts = {name: epochs * keys["echo"] for name, keys in mix.items()}
    return Counter(
        {(name, n): counts[name] for name in mix for n in range(len(mix[name]["sizes"]))}
    )


@settings(max_examples=40)
@given(ECHOING, LAYOUT)
def test_an_update_comes_again_on_the_same_ranks_with_fresh_chance(mix, layout):
    world = World(quick_task(mix), *layout)
    length = len(world.ranks[0])
    updates = world.epoch()
    assert sum(map(len, updates)) == length * layout[0]
    assert seen(real(updates)) == each_echo(mix)
    for name, keys in mix.items():
        own = [update for update in updates if update[0]["subtask"] == name]
        for start in range(0, len(own), keys["echo"]):
            echoes = own[start : start + keys["echo"]]
            assert len({str([(b["id"], b["filler"]) for b in update]) for update in echoes}) == 1
            assert len({str(update[0]["source"].tolist()) for update in echoes}) == keys["echo"]


@settings(max_examples=40)
@given(ECHOING, STOPS, LAYOUT)
def test_any_chain_of_layouts_and_stops_delivers_each_echo_once(mix, stops, last):
    task, state, delivered = quick_task(mix), None, []
    for layout, steps in stops:
        world = World(task, *layout, state)
        delivered += [step for _, step in zip(range(steps), world.steps(2), strict=False)]
        state = world.state()
    delivered += World(task, *last, state).steps(2)
    assert sorted(contents(real(delivered))) == sorted(contents(real(World(task, 1, [1]).steps(2))))
    assert seen(real(delivered)) == each_echo(mix, epochs=2)


@settings(max_examples=30)
@given(ECHOING, LAYOUT, st.integers(0, 20))
def test_a_resume_between_echoes_is_exact(mix, layout, steps):
    task = quick_task(mix)
    first = World(task, *layout)
    rest = first.steps(2)
    for _ in zip(range(steps), rest, strict=False):
        pass
    resumed = World(task, *layout, first.state())
    assert frozen(list(map(list, resumed.steps(2)))) == frozen(list(map(list, rest)))


def test_the_state_holds_the_open_groups_start_width_and_progress():
    world = World(numbers_task({"a": {"count": 40, "batch_size": 2, "echo": 3}}), 2, [2])
    for _ in zip(range(10), world.steps(1), strict=False):
        pass
    own = entries(world.ranks[0])["subtasks"]["a"]
    assert (own["pass"], own["batch"]) == (0, 4)
    assert own["echo_group"] == {"size": 4, "width": 4, "progress": 8}


@pytest.mark.parametrize("workers", ["num_workers=0", "worker_type=thread", "worker_type=process"])
def test_a_batch_is_loaded_once_and_what_is_held_never_changes(workers, tmp_path):
    class Careless(Numbers):
        def load(self, ids):
            with open(tmp_path / "loads", "a") as file:
                file.write(json.dumps(ids.tolist()) + "\n")
            return {"rows": [ids.astype(float)]}

        def transform(self, loaded, draw):
            loaded["rows"][0] += 0.5
            return {"source": loaded["rows"][0]}

    task = task_of(Careless(10, None), "task={echo: 4, batch_size: 2}", f"dataset.{workers}")
    with iterator(task) as batches:
        for batch in batches:
            assert (batch["source"] - batch["id"]).tolist() == [0.5, 0.5]
            batch["source"].zero_(), batch["id"].zero_()
    loads = map(json.loads, (tmp_path / "loads").read_text().splitlines())
    assert sorted(np.concatenate(list(loads))) == list(range(10))


def test_a_plain_dataset_is_asked_once_for_each_sample():
    asked = []

    class Plain:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            asked.append(index)
            return {"source": np.random.rand(2)}

    batches = list(iterator(task_of(Plain(), "task={echo: 3, batch_size: 2}")))
    assert (sorted(asked), len(batches)) == (list(range(6)), 9)


def test_validation_never_echoes():
    mix = {"a": {"count": 7, "batch_size": 2}}
    echoing = numbers_task({"a": {**mix["a"], "echo": 3}})
    assert frozen(list(iterator(echoing, "valid"))) == frozen(
        list(iterator(numbers_task(mix), "valid"))
    )


def test_skipping_remainders_drops_all_echoes_of_the_last_group(caplog):
    mix = {"a": {"count": 7, "batch_size": 1, "echo": 2}}
    updates = World(numbers_task(mix, "optimization.skip_remainder_batch=true"), 3, [1]).epoch()
    assert (len(updates), len(real(updates))) == (4, 12)
    assert "drops 2 of the 14 batches" in caplog.text


def test_another_echo_is_refused_on_a_resume():
    state = iterator(numbers_task({"a": {"count": 7, "echo": 2}})).state_dict()
    with pytest.raises(TaskdataError, match="had echo=2"):
        iterator(numbers_task({"a": {"count": 7}})).load_state_dict(state)
