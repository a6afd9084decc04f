"""The guarantees, checked on whatever makes an iterator, with no `assert`: `python -O` drops it."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.errors import summarise
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.loading.plain import generators_borrowed, seed_generators

#: A digest of each part of a value, by its path.
Snapshot = dict[str, str]
CANNOT_CROSS = "cannot cross into a worker process"
_DEEPEST = 8
_RANKS = 3
_UNSTEADY = (
    "Look for chance that comes from the clock, from a generator of its own, or from a global one "
    "despite uses_global_generators = False, for state that reading changes, and for work in place "
    "on something cached."
)


class BatchRecord(NamedTuple):
    """What is kept of a batch."""

    subtask: str
    ids: list[int]
    filler: bool
    content: Snapshot


@dataclass
class Trial:
    """The checks that datasets, samplers and tasks share. `subject` begins each failure."""

    subject: str
    #: Takes `evaluation`, `num_shards`, `shard_id`, `num_workers` and `worker_type`, all optional.
    open: Callable[..., GroupedEpochBatchIterator]
    #: The first of training, which the other checks compare with. `check_repeatable` reads it.
    epoch: list[BatchRecord] = field(default_factory=list)

    def check_repeatable(self, evaluation: bool = False) -> list[BatchRecord]:
        """The epoch, which must be the same whatever state the global generators are in."""
        epochs = []
        for seed in (1, 2):
            with global_generators_at(seed):
                epochs.append(self._read("fails", evaluation=evaluation))
        self.require_same(epochs[0], epochs[1], "is not repeatable: on a second reading")
        self.epoch = self.epoch if evaluation else epochs[0]
        return epochs[0]

    def check_ranks_and_resuming(self) -> None:
        dealt = [
            self._read(f"fails on rank {rank}", num_shards=_RANKS, shard_id=rank)
            for rank in reversed(range(_RANKS))
        ]
        lengths = set(map(len, dealt))
        require(len(lengths) == 1, f"{self.subject} gives ranks unequal numbers of batches.")
        # Ranks change how sub-tasks interleave, but not the order within each.
        together = [seen for step in zip(*dealt[::-1], strict=True) for seen in step]
        for name in {seen.subtask for seen in self.epoch}:
            alone, shared = (
                [seen for seen in batches if seen.subtask == name and not seen.filler]
                for batches in (self.epoch, together)
            )
            both = min(len(alone), len(shared))  # Some configs give other ranks a longer epoch.
            self.require_same(alone[:both], shared[:both], f"depends on the ranks: on {_RANKS}")
        with failing_as(f"{self.subject} cannot resume"):
            with self.open() as batches:
                read(batches)
                read(islice(batches, len(batches) // 2))
                state = json.loads(json.dumps(batches.state_dict()))
                unbroken = read(batches)
            with self.open() as batches:
                batches.load_state_dict(state)
                rest = read(batches)
        self.require_same(unbroken, rest, "does not resume exactly: after it")

    def check_batches_are_copies(self) -> None:
        """A loop may work on its batch in place."""
        with self.open() as one, self.open() as other:
            first, second = (dict(leaves(next(iter(batches), {}))) for batches in (one, other))
        for path, value in first.items():
            require(
                not isinstance(value, np.ndarray) or not np.shares_memory(value, second[path]),
                f'{self.subject} hands out memory that it keeps, as "{path}". '
                "Give the batch a copy.",
            )

    def check_workers(self) -> None:
        threaded = self._read("fails in threads", num_workers=4, worker_type="thread")
        self.require_same(self.epoch, threaded, "is not safe in threads: there")
        crossed = self._read(CANNOT_CROSS, num_workers=1, worker_type="process")
        advice = "Look for hash(), the order of a set, and globals that are filled after import."
        self.require_same(self.epoch, crossed, "changes in a worker process: there", advice)

    def require_same(
        self,
        first: list[BatchRecord],
        second: list[BatchRecord],
        failure: str,
        advice: str = _UNSTEADY,
    ) -> None:
        require_same(first, second, f"{self.subject} {failure}", advice)

    def _read(self, failure: str, **arguments: Any) -> list[BatchRecord]:
        with failing_as(f"{self.subject} {failure}"), self.open(**arguments) as batches:
            return read(batches)


def require_same(
    first: list[BatchRecord], second: list[BatchRecord], failure: str, advice: str
) -> None:
    for number, (one, other) in enumerate(zip(first, second, strict=False)):
        part = "the choice of samples" if one.ids != other.ids else None
        part = part or difference(one.content, other.content)
        where = f"batch {number} (ids {one.ids})"
        require(not part, f"{failure}, {part} differs in {where}. {advice}")
    counts = f"there are {len(second)} batches, not {len(first)}"
    require(len(first) == len(second), f"{failure}, {counts}. {advice}")


def read(batches: Iterable[dict[str, Any]]) -> list[BatchRecord]:
    # Which batch ends an update depends on the number of ranks.
    return [
        BatchRecord(
            b["subtask"], b["id"].tolist(), b["filler"], snapshot({**b, "ends_update": None})
        )
        for b in batches
    ]


@contextmanager
def global_generators_at(seed: int) -> Iterator[None]:
    # With no lock, since the code on trial may borrow them in threads of its own.
    with generators_borrowed(nullcontext()):
        seed_generators(keys.derive(seed))
        yield


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Any error inside fails the check, and stays attached as the cause."""
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"{what}: {summarise(error)}") from error


def snapshot(value: Any) -> Snapshot:
    return {path: _digest(leaf) for path, leaf in leaves(value)}


def difference(first: Snapshot, second: Snapshot) -> str | None:
    """The first part in which two values differ, as a phrase."""
    for path in {**first, **second}:
        if first.get(path) != second.get(path):
            return f'"{path}"' if path else "the value"
    return None


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each part of a value that has no parts of its own. Tensors and pictures come as arrays."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        try:
            value = tensor.numpy()
        except TypeError:  # NumPy lacks bfloat16, for one.
            value = tensor.float().numpy()
    elif hasattr(value, "__array_interface__") and not isinstance(value, type):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, (list, tuple)):
        parts = list(enumerate(value))
    else:
        is_whole = isinstance(value, (np.ndarray, str, type))
        parts = [] if is_whole else list(getattr(value, "__dict__", {}).items())
    if not parts:
        yield path, value
    for name, part in parts if depth < _DEEPEST else []:
        yield from leaves(part, f"{path}.{name}".removeprefix("."), depth + 1)


def _digest(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):
        return keys.digest(f"{leaf.dtype}{leaf.shape}", leaf.tobytes())
    if isinstance(leaf, (set, frozenset)):
        return keys.digest(*sorted(map(repr, leaf)))
    with suppress(Exception):
        return keys.digest(pickle.dumps(leaf))
    return type(leaf).__name__
