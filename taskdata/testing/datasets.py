"""What a dataset must do for the guarantees to hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from taskdata.loading.dataset import Dataset, Draw
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.tasks.loader import build_loader
from taskdata.testing import iterators
from taskdata.testing.verdicts import difference, failing_as, leaves, require, snapshot

_SAMPLES_PROBED = 16


def check_dataset(dataset: Any, **arguments: Any) -> None:
    """Check a `Dataset`, or anything with `__getitem__`. `arguments` are `build_loader`'s.

    It must give the same batches every time: on any rank, after a resume, in threads and in a
    worker process. It must not change what it has cached.
    """
    subject = f"The dataset {type(dataset).__name__}"
    alone = {"num_workers": 0, "num_shards": 1, "shard_id": 0}

    def open_batches(**changes: Any) -> GroupedEpochBatchIterator:
        return build_loader(dataset, **{**arguments, **alone, **changes})

    with failing_as(f"{subject} is refused"):
        open_batches().close()
    check_leaves_its_cache_alone(dataset, subject)
    epoch = iterators.check_repeatable(open_batches, subject)
    iterators.check_repeatable(open_batches, subject, evaluation=True)
    iterators.check_ranks_and_resuming(open_batches, subject, epoch)
    check_batches_are_copies(open_batches, subject)
    iterators.check_workers(open_batches, subject, epoch)


def check_leaves_its_cache_alone(dataset: Any, subject: str) -> None:
    with failing_as(f"{subject} fails"):
        own = dataset.ids if isinstance(dataset, Dataset) else None
        ids = np.arange(min(len(dataset), _SAMPLES_PROBED)) if own is None else own
        for index in ids[:_SAMPLES_PROBED].tolist():
            (_probe_steps if isinstance(dataset, Dataset) else _probe_item)(dataset, index, subject)


def check_batches_are_copies(open_batches: iterators.Open, subject: str) -> None:
    """A loop may work on its batch in place."""
    firsts = []
    for _ in range(2):
        with open_batches() as batches:
            firsts.append(dict(leaves(next(iter(batches), {}))))
    for path, value in firsts[0].items():
        require(
            not isinstance(value, np.ndarray) or not np.shares_memory(value, firsts[1][path]),
            f'{subject} hands out memory that it keeps, as "{path}". Give the batch a copy.',
        )


def _probe_steps(dataset: Dataset, index: int, subject: str) -> None:
    ids = np.array([index], np.int64)
    loaded = dataset.load(ids)
    before = snapshot(loaded)
    for training in (True, False):
        dataset.transform(loaded, Draw(ids, 1, training))
        part = difference(before, snapshot(loaded))
        require(
            not part,
            f"{subject} mutates what it cached: transform changed {part} of what load gave for "
            f"sample {index}. Work on a copy.",
        )
    part = difference(before, snapshot(dataset.load(ids)))
    require(
        not part,
        f"{subject} is not repeatable: {part} of what load gives for sample {index} differs the "
        "second time. Leave all chance to transform, and take it from the Draw.",
    )


def _probe_item(dataset: Any, index: int, subject: str) -> None:
    with iterators.global_generators_at(1):
        sample = dataset[index]
        before = snapshot(sample)
        dataset[index]
    part = difference(before, snapshot(sample))
    require(
        not part,
        f"{subject} mutates what it cached: reading sample {index} again changed {part} of what "
        "the first reading gave. Work on a copy.",
    )
