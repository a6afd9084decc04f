"""What a sampler must do for the guarantees to hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from taskdata.loading.dataset import Dataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.tasks.loader import Choice, build_loader
from taskdata.testing import iterators
from taskdata.testing.iterators import Seen, require_each_once, samples_in
from taskdata.testing.verdicts import failing_as, require

_PASSES = 3


class _Sized:
    """A prime number of samples, so that no batch size divides it."""

    sizes = 1 + np.arange(53) * 7 % 23

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"source": index}


def check_sampler(
    sampler: Choice,
    dataset: Any = None,
    *,
    selects: Iterable[int] | None = None,
    repeats: bool = False,
) -> None:
    """Check a sampler, given as to `build_loader`, on `dataset` or on 53 samples with sizes.

    Each pass, and validation, must have each sample once, within the batch limits, the same on any
    rank and after a resume. `selects` gives the ids of a sampler that means to take only some.
    With `repeats`, training passes may repeat samples and leave some out.
    """
    name = sampler.get("_name") if isinstance(sampler, Mapping) else sampler
    subject = f"The sampler {getattr(name, '__name__', name)}"
    dataset = _Sized() if dataset is None else dataset
    if selects is None:
        own = dataset.ids if isinstance(dataset, Dataset) else None
        selects = range(len(dataset)) if own is None else own
    wanted = [("dataset", int(id_)) for id_ in selects]
    limits: list[dict[str, int]] = [{"batch_size": 4}]
    if (sizes := getattr(dataset, "sizes", None)) is not None:
        limits.append({"max_tokens": 3 * max(int(np.max(sizes)), 1)})
    for limit in limits:
        open_batches = _opener(dataset, sampler, limit)
        epoch = iterators.check_repeatable(open_batches, subject)
        evaluation = iterators.check_repeatable(open_batches, subject, evaluation=True)
        with failing_as(f"{subject} fails"), open_batches() as batches:
            passes = [iterators.read(batches) for _ in range(_PASSES)]
        for number, batches_seen in enumerate(passes, 1):
            found = samples_in(batches_seen)
            expected = [*(s for s in wanted for _ in range(found[s]))] if repeats else wanted
            require_each_once(found, expected, subject, f"pass {number}")
        require_each_once(samples_in(evaluation), wanted, subject, "validation")
        for seen in (seen for batches_seen in [*passes, evaluation] for seen in batches_seen):
            _require_within(seen, limit, sizes, subject)
        iterators.check_ranks_and_resuming(open_batches, subject, epoch)


def _opener(dataset: Any, sampler: Choice, limit: Mapping[str, int]) -> iterators.Open:
    # Only the choice of samples is on trial, so they need not fit together.
    collator: Any = None if isinstance(dataset, Dataset) else lambda samples: {}
    fixed = {"sampler": sampler, "collator": collator, "num_workers": 0, **limit}

    def open_batches(**changes: Any) -> GroupedEpochBatchIterator:
        return build_loader(dataset, **{"num_shards": 1, "shard_id": 0, **fixed, **changes})

    return open_batches


def _require_within(seen: Seen, limit: Mapping[str, int], sizes: Any, subject: str) -> None:
    ((name, most),) = limit.items()
    cost = len(seen.ids) * (int(np.asarray(sizes)[seen.ids].max()) if name == "max_tokens" else 1)
    require(cost <= most, f"{subject} goes over {name}={most}: the batch {seen.ids} takes {cost}.")
