"""What a dataset, a sampler and a task must do for the guarantees to hold."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from taskdata.config.load import load_config
from taskdata.loading.dataset import Dataset, Draw
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.tasks.base import Task
from taskdata.tasks.loader import Choice, build_loader
from taskdata.tasks.setup import setup_task
from taskdata.testing.trial import (
    BatchRecord,
    Trial,
    difference,
    failing_as,
    global_generators_at,
    read,
    require,
    snapshot,
)

ALONE: dict[str, Any] = {"num_workers": 0, "num_shards": 1, "shard_id": 0}
_SAMPLES_PROBED = 16
_PASSES = 3


def check_dataset(dataset: Any, **arguments: Any) -> None:
    """Checks that a dataset keeps the guarantees.

    It must give the same batches every time: on any rank, after a resume, in threads and in a
    worker process. It must not change anything that it has cached.

    Args:
        dataset: A `Dataset`, or anything with `__len__` and `__getitem__`.
        **arguments: Those of `build_loader`, such as a `collator` to check along with it.

    Raises:
        AssertionError: The dataset fails a check.

    Example:
        >>> taskdata.testing.check_dataset(np.arange(80.0).reshape(10, 8), batch_size=4)
    """
    subject = f"The dataset {type(dataset).__name__}"
    trial = Trial(subject, partial(build_loader, dataset, **{**arguments, **ALONE}))
    with failing_as(f"{subject} is refused"):
        trial.open().close()
    _check_leaves_its_cache_alone(dataset, subject)
    trial.check_repeatable()
    trial.check_repeatable(evaluation=True)
    trial.check_ranks_and_resuming()
    trial.check_batches_are_copies()
    trial.check_workers()


def check_sampler(
    sampler: Choice,
    dataset: Any = None,
    *,
    selects: Iterable[int] | None = None,
    repeats: bool = False,
) -> None:
    """Checks that a sampler keeps the guarantees.

    Each pass, and validation, must have each sample once, within the batch limits. The batches must
    be the same on any rank and after a resume.

    Args:
        sampler: Its name, a dict of `_name` and its keys, or its class.
        dataset: What to sample from. By default it is 53 samples with sizes.
        selects: The ids that it should take, if it means to take only some.
        repeats: Whether a training pass may repeat samples and leave some out.

    Raises:
        AssertionError: The sampler fails a check.

    Example:
        >>> class Forgetful(taskdata.Sampler):
        ...     def order(self, random):
        ...         return random.permutation(self.samples.ids[1:])
        >>> taskdata.testing.check_sampler(Forgetful)
        Traceback (most recent call last):
        AssertionError: The sampler Forgetful drops 1 of 53 samples in pass 1, such as [0].
    """
    name = sampler.get("_name") if isinstance(sampler, Mapping) else sampler
    subject = f"The sampler {getattr(name, '__name__', name)}"
    dataset = _Sized() if dataset is None else dataset
    wanted = Counter(map(int, _ids(dataset) if selects is None else selects))
    # Only the choice of samples is on trial, so they need not fit together.
    collator: Any = None if isinstance(dataset, Dataset) else lambda samples: {}
    loader = partial(build_loader, dataset, sampler=sampler, collator=collator, **ALONE)
    limits: dict[str, Any] = {"batch_size": 4}
    if (sizes := getattr(dataset, "sizes", None)) is not None:
        limits["max_tokens"] = 3 * max(int(np.max(sizes)), 1)
    for key, most in limits.items():
        trial = Trial(subject, partial(loader, **{key: most}))
        trial.check_repeatable()
        evaluation = trial.check_repeatable(evaluation=True)
        with failing_as(f"{subject} fails"), trial.open() as batches:
            passes = [read(batches) for _ in range(_PASSES)]
        for number, one_pass in enumerate(passes, 1):
            _require_each_once(one_pass, wanted, repeats, subject, f"pass {number}")
        _require_each_once(evaluation, wanted, False, subject, "validation")
        for ids in (seen.ids for one_pass in [*passes, evaluation] for seen in one_pass):
            cost = len(ids) * (int(np.asarray(sizes)[ids].max()) if key == "max_tokens" else 1)
            require(
                cost <= most, f"{subject} goes over {key}={most}: the batch {ids} takes {cost}."
            )
        trial.check_ranks_and_resuming()


def check_task(
    name: str, overrides: Iterable[str] = (), config: str | os.PathLike[str] | None = None
) -> None:
    """Checks that a task keeps the guarantees.

    Its train split must pass all of `check_dataset`, and come out the same from a second setup. Its
    valid split, if it has one, must be repeatable. It must leave its config as it was.

    Args:
        name: The task's registered name.
        overrides: Strings of the form `KEY=VALUE`, as for `load_config`.
        config: A YAML file, as for `load_config`.

    Raises:
        AssertionError: The task fails a check.

    Example:
        >>> taskdata.testing.check_task("masked_lm", ["task.data=corpus.txt"])
    """
    subject = f'The task "{name}"'
    overrides = [overrides] if isinstance(overrides, str) else overrides
    with failing_as(f"{subject} cannot be set up"):
        cfg = load_config(config, [*overrides, f"task._name={name}"])
    train, valid = cfg.dataset.train_subset, cfg.dataset.valid_subset
    task, twin = (_loaded(cfg, subject, seed) for seed in (1, 2))
    for subtask in task.subtask_splits(task.dataset(train)):
        _check_leaves_its_cache_alone(subtask.dataset, subject)
    trial = Trial(subject, partial(_open_split, task, train))
    trial.check_repeatable()
    for split in dict.fromkeys([train, valid]):
        if split in task.datasets:
            _require_same_setup(trial, (task, twin), split, evaluation=split == valid)
    if valid in task.datasets:
        Trial(subject, partial(_open_split, task, valid)).check_repeatable(evaluation=True)
    trial.check_ranks_and_resuming()
    trial.check_batches_are_copies()
    with trial.open() as batches:
        modes = {batch["net_input"]["mode"] for batch in batches}
    supported = list(map(str, task.supported_modalities))
    require(
        modes <= set(supported),
        f"{subject} gives batches of {sorted(modes)}, but its supported_modalities are "
        f"{supported}. Set its modality, which picks the model's encoder.",
    )
    trial.check_workers()


def _ids(dataset: Any) -> Any:
    is_part = isinstance(dataset, Dataset) and dataset.ids is not None
    return dataset.ids if is_part else range(len(dataset))


def _check_leaves_its_cache_alone(dataset: Any, subject: str) -> None:
    with failing_as(f"{subject} fails"):
        for index in map(int, _ids(dataset)[:_SAMPLES_PROBED]):
            (_probe_steps if isinstance(dataset, Dataset) else _probe_item)(dataset, index, subject)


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
    with global_generators_at(1):
        sample = dataset[index]
        before = snapshot(sample)
        dataset[index]
    part = difference(before, snapshot(sample))
    require(
        not part,
        f"{subject} mutates what it cached: reading sample {index} again changed {part} of what "
        "the first reading gave. Work on a copy.",
    )


class _Sized:
    """A prime number of samples, so that no batch size divides it."""

    sizes = 1 + np.arange(53) * 7 % 23

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"source": index}


def _require_each_once(
    batches: list[BatchRecord], wanted: Counter[int], may_repeat: bool, subject: str, where: str
) -> None:
    found = Counter(index for seen in batches if not seen.filler for index in seen.ids)
    if may_repeat:
        wanted = +Counter({index: found[index] for index in wanted})
    for verb, wrong in (
        ("drops", wanted - found),
        ("makes up", found.keys() - wanted.keys()),
        ("repeats", found - wanted),
    ):
        ids = sorted(wrong)
        require(
            not ids,
            f"{subject} {verb} {len(ids)} of {len(wanted)} samples in {where}, such as {ids[:5]}.",
        )


def _loaded(cfg: Any, subject: str, seed: int) -> Task:
    """As on one rank, or at one start: each finds the global generators in another state."""
    train, valid = cfg.dataset.train_subset, cfg.dataset.valid_subset
    with global_generators_at(seed), failing_as(f'{subject} cannot load "{train}"'):
        task = setup_task(cfg)
        before = snapshot(task.cfg)
        task.load_dataset(train)
        require(
            train in task.datasets, f'{subject} must put the split in self.datasets["{train}"].'
        )
        with failing_as(f'{subject} must load "{valid}", or raise FileNotFoundError'):
            try:
                task.load_dataset(valid)
            except FileNotFoundError:
                task.datasets.pop(valid, None)
    part = difference(before, snapshot(task.cfg))
    require(not part, f"{subject} changes {part} of its config. Use dataclasses.replace.")
    return task


def _open_split(
    task: Task, split: str, worker_type: Any = "auto", **changes: Any
) -> GroupedEpochBatchIterator:
    defaults = replace(task.context.dataset, worker_type=worker_type)
    task.context = replace(task.context, dataset=defaults)
    arguments = {**ALONE, "skip_remainder_batch": False, **changes}
    return task.get_batch_iterator(task.dataset(split), **arguments)


def _require_same_setup(trial: Trial, tasks: Iterable[Task], split: str, evaluation: bool) -> None:
    subject, failure = trial.subject, f'is not repeatable: when "{split}" is loaded a second time'
    advice = (
        "load_dataset runs on each rank and at each start. Seed its chance, and sort its files."
    )
    epochs, states = [], []
    for task in tasks:
        with (
            failing_as(f"{subject} fails"),
            _open_split(task, split, evaluation=evaluation) as batches,
        ):
            states.append(snapshot(batches.state_dict()))
            epochs.append(read(batches))
    trial.require_same(epochs[0], epochs[1], failure, advice)
    part = difference(*states)
    require(not part, f"{subject} {failure}, {part} differs in the iterator's state. {advice}")
