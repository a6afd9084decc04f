"""The guarantees, checked on whatever makes an iterator."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.testing.verdicts import Snapshot, difference, failing_as, require, snapshot

#: Takes `evaluation`, `num_shards`, `shard_id`, `num_workers` and `worker_type`, all optional.
Open = Callable[..., GroupedEpochBatchIterator]
Sample = tuple[str, int]  # A sub-task's name, and an id.

_RANKS = 3
_UNSTEADY = (
    "Look for chance that comes from the clock or a generator of its own, for state that reading "
    "changes, and for work in place on something cached."
)


class Seen(NamedTuple):
    """What is kept of a batch."""

    subtask: str
    ids: list[int]
    filler: bool
    content: Snapshot


def read(batches: Iterable[dict[str, Any]]) -> list[Seen]:
    return [
        Seen(
            batch["subtask"],
            batch["id"].tolist(),
            batch["filler"],
            snapshot({key: value for key, value in batch.items() if key != "ends_update"}),
        )
        for batch in batches
    ]


def read_epoch(open_batches: Open, failure: str, **arguments: Any) -> list[Seen]:
    with failing_as(failure), open_batches(**arguments) as batches:
        return read(batches)


def samples_in(batches: Iterable[Seen]) -> Counter[Sample]:
    return Counter((seen.subtask, id_) for seen in batches if not seen.filler for id_ in seen.ids)


def check_repeatable(open_batches: Open, subject: str, evaluation: bool = False) -> list[Seen]:
    """The epoch, which must be the same whatever state the global generators are in."""
    epochs = []
    for seed in (1, 2):
        with global_generators_at(seed):
            epochs.append(read_epoch(open_batches, f"{subject} fails", evaluation=evaluation))
    require_same(
        epochs[0], epochs[1], f"{subject} is not repeatable: on a second reading", _UNSTEADY
    )
    return epochs[0]


def check_ranks_and_resuming(open_batches: Open, subject: str, epoch: list[Seen]) -> None:
    dealt = [
        read_epoch(open_batches, f"{subject} fails on rank {r}", num_shards=_RANKS, shard_id=r)
        for r in reversed(range(_RANKS))
    ]
    require(len(set(map(len, dealt))) == 1, f"{subject} gives ranks unequal numbers of batches.")
    # Ranks change how sub-tasks interleave, but not the order within each.
    together = [seen for step in zip(*dealt[::-1], strict=True) for seen in step if not seen.filler]
    for name in {seen.subtask for seen in epoch}:
        alone = [seen for seen in epoch if seen.subtask == name and not seen.filler]
        shared = [seen for seen in together if seen.subtask == name]
        both = min(len(alone), len(shared))  # Some configs give other ranks a longer epoch.
        require_same(
            alone[:both], shared[:both], f"{subject} depends on the ranks: on {_RANKS}", _UNSTEADY
        )
    with failing_as(f"{subject} cannot resume"):
        with open_batches() as batches:
            read(batches)
            read(islice(batches, len(batches) // 2))
            state = json.loads(json.dumps(batches.state_dict()))
            unbroken = read(batches)
        with open_batches() as batches:
            batches.load_state_dict(state)
            rest = read(batches)
    require_same(unbroken, rest, f"{subject} does not resume exactly: after it", _UNSTEADY)


def check_workers(open_batches: Open, subject: str, epoch: list[Seen]) -> None:
    threaded = read_epoch(
        open_batches, f"{subject} fails in threads", num_workers=4, worker_type="thread"
    )
    require_same(epoch, threaded, f"{subject} is not safe in threads: there", _UNSTEADY)
    failure = f"{subject} cannot cross into a worker process"
    crossed = read_epoch(open_batches, failure, num_workers=1, worker_type="process")
    advice = "Look for hash(), the order of a set, and globals that are filled after import."
    require_same(epoch, crossed, f"{subject} changes in a worker process: there", advice)


def require_same(first: list[Seen], second: list[Seen], failure: str, advice: str) -> None:
    for number, (one, other) in enumerate(zip(first, second, strict=False)):
        part = "the choice of samples" if one.ids != other.ids else None
        part = part or difference(one.content, other.content)
        require(not part, f"{failure}, {part} differs in batch {number} (ids {one.ids}). {advice}")
    counts = f"there are {len(second)} batches, not {len(first)}"
    require(len(first) == len(second), f"{failure}, {counts}. {advice}")


def require_each_once(
    found: Counter[Sample], wanted: Iterable[Sample], subject: str, where: str
) -> None:
    wanted = Counter(wanted)
    for verb, wrong in (
        ("drops", wanted - found),
        ("makes up", found.keys() - wanted.keys()),
        ("repeats", found - wanted),
    ):
        ids = sorted(id_ for _, id_ in wrong)
        require(
            not ids,
            f"{subject} {verb} {len(ids)} of {len(wanted)} samples in {where}, such as {ids[:5]}.",
        )


@contextmanager
def global_generators_at(seed: int) -> Iterator[None]:
    import torch

    saved = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
