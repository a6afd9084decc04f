"""Stepping over many updates at once ends where taking them one by one does."""

import itertools
import random

import pytest

from taskdata.planning.mix import done_later, next_due
from tests.support.loading import entries
from tests.support.worlds import World, quick_task


@pytest.mark.parametrize("largest", [4, 40, 10**12])
def test_the_rule_keeps_all_within_one_update_and_a_jump_lands_where_it_leads(largest):
    chance = random.Random(largest)
    for _ in range(40):
        weights = {name: chance.randint(0, largest) for name in "abcdef"[: chance.randint(0, 6)]}
        weights["z"] = chance.randint(1, largest)
        whole, done = sum(weights.values()), dict.fromkeys(weights, 0)
        history = [dict(done)]
        for turn in range(1, 300):
            done[next_due(done, weights)] += 1
            history.append(dict(done))
            assert all(abs(done[n] * whole - turn * weights[n]) < whole for n in weights)
        for _ in range(20):
            start, end = sorted(chance.sample(range(300), 2))
            assert done_later(history[start], weights, end - start) == history[end]


@pytest.mark.parametrize("epoch", [(), ("dataset.updates_per_epoch=7",)])
def test_stepping_over_rounds_after_any_resume_lands_where_the_updates_lead(epoch):
    chance = random.Random(1)

    def launch(state):
        ratios = {name: chance.choice([0.05, 1 / 3, 0.7, 1, 2.5]) for name in subtasks}
        task = quick_task({n: {**subtasks[n], "ratio": ratios[n]} for n in subtasks}, *epoch)
        update_freq = [chance.randint(1, 4) for _ in range(chance.randint(1, 3))]
        return World(task, 1, update_freq, state).ranks[0]

    for _ in range(30):
        subtasks = {
            name: {"count": chance.randint(1, 30), "batch_size": 1, "echo": chance.randint(1, 2)}
            for name in "abc"[: chance.randint(1, 3)]
        }
        first = launch(None)
        first.seek(chance.randint(0, 20))
        resumed = launch(first.state_dict())
        schedule, start = resumed.schedule, resumed.position
        walked = [start]
        while len(walked) < 300:
            updates = list(itertools.islice(schedule.updates(walked[-1]), 300))
            walked += [update.after for update in updates]
            if not updates:  # Fractional ratios can leave an epoch with no batch.
                walked[-1] = schedule.settled(walked[-1])
        for count in chance.sample(range(1, 299), 10):
            # One more update each, since one of the two may stand before an empty epoch.
            landed, expected = schedule.skip(start, count), walked[count]
            assert schedule.skip(landed, 1) == schedule.skip(expected, 1)


def test_a_seek_far_into_a_run_takes_no_step_for_each_update():
    pair = {"a": {"count": 7, "batch_size": 1}, "b": {"count": 3, "batch_size": 1}}
    for overrides in [(), ("task.mix.temperature=1",)]:
        batches = World(quick_task(pair, *overrides), 1, [1]).ranks[0]
        batches.seek(10**13)
        assert [own["pass"] for own in entries(batches)["subtasks"].values()] == [10**12] * 2
