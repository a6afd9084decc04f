"""Random mixes and layouts, and all ranks of a run in one process."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache

from hypothesis import strategies as st

from tests.support.loading import NumbersConfig, frozen, iterator, numbers_task

SUBTASK = st.fixed_dictionaries(
    {"sizes": st.lists(st.integers(1, 12), min_size=1, max_size=30)},
    optional={
        "max_tokens": st.integers(12, 40),
        "batch_size": st.integers(1, 5),
        "required_batch_size_multiple": st.integers(1, 3),
        "sampler": st.sampled_from(["length", "random", "sequential", "block"]),
        "rebuild_batches": st.booleans(),
    },
)
RATIO = st.sampled_from([0.1, 0.25, 1 / 3, 0.5, 1, 1.5, 2, 3])
UPDATE_FREQ = st.lists(st.integers(1, 3), min_size=1, max_size=3)
LAYOUT = st.tuples(st.integers(1, 4), UPDATE_FREQ)


def mixes(ratio=RATIO):
    with_ratio = st.builds(lambda keys, ratio: {**keys, "ratio": ratio}, SUBTASK, ratio)
    return st.dictionaries(st.sampled_from("abcd"), with_ratio, min_size=1, max_size=3)


@cache
def template(*overrides):
    return numbers_task({"a": {"count": 1}}, *overrides)


def quick_task(mix, *overrides):
    """As `numbers_task`, without loading a config for each example, which would take longest."""
    base = template(*overrides)
    extra = {name: NumbersConfig(_name="numbers", **keys) for name, keys in mix.items()}
    task = type(base).setup_task(replace(base.cfg, extra=extra))
    task.context = base.context
    for split in ("train", "valid"):
        task.load_dataset(split)
    return task


class World:
    """All ranks of a run, in step."""

    def __init__(self, task, ranks, update_freq, state=None, split="train", **arguments):
        task.context = replace(task.context, update_freq=tuple(update_freq))
        self.ranks = [
            iterator(task, split, num_shards=ranks, shard_id=rank, **arguments)
            for rank in range(ranks)
        ]
        for batches in self.ranks if state else []:
            batches.load_state_dict(json.loads(json.dumps(state)))

    def steps(self, last_epoch):
        """Each step's batches, by rank."""
        while self.ranks[0].next_epoch_idx <= last_epoch:
            yield from zip(*self.ranks, strict=True)

    def epoch(self):
        """The rest of the epoch as updates, each a list of batches by slot."""
        updates = [[]]
        for step in zip(*self.ranks, strict=True):
            updates[-1].extend(step)
            assert len({batch["ends_update"] for batch in step}) == 1
            if step[0]["ends_update"]:
                updates.append([])
        assert updates.pop() == []
        return updates

    def state(self):
        states = [batches.state_dict() for batches in self.ranks]
        assert all(state == states[0] for state in states)
        return states[0]


def real(groups):
    return [batch for group in groups for batch in group if not batch["filler"]]


def contents(batches):
    return [(b["subtask"], b["id"].tolist(), frozen(b["source"])) for b in batches]


def seen(batches):
    return Counter((batch["subtask"], index) for batch in batches for index in batch["id"].tolist())


def everything(mix):
    return Counter((name, n) for name in mix for n in range(len(mix[name]["sizes"])))
