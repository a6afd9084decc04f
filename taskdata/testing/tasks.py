"""What a task must do for the guarantees to hold."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from taskdata.config.load import load_config
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.tasks.base import Task
from taskdata.tasks.setup import setup_task
from taskdata.testing import iterators
from taskdata.testing.datasets import check_batches_are_copies, check_leaves_its_cache_alone
from taskdata.testing.verdicts import difference, failing_as, require, snapshot


def check_task(
    name: str, overrides: Iterable[str] = (), config: str | os.PathLike[str] | None = None
) -> None:
    """Check a task, set up from a YAML file and KEY=VALUE overrides as by `load_config`.

    Its train split must pass all of `check_dataset`, and come out the same from a second setup.
    Its valid split, if it has one, must be repeatable. It must leave its config as it was.
    """
    subject = f'The task "{name}"'
    overrides = [overrides] if isinstance(overrides, str) else overrides
    with failing_as(f"{subject} cannot be set up"):
        cfg = load_config(config, [*overrides, f"task._name={name}"])
    train, valid = cfg.dataset.train_subset, cfg.dataset.valid_subset
    task, twin = (_loaded(cfg, subject, seed) for seed in (1, 2))
    for part in task.subtask_splits(task.dataset(train)):
        check_leaves_its_cache_alone(part.dataset, subject)
    open_batches = _opener(task, train)
    epoch = iterators.check_repeatable(open_batches, subject)
    for split, evaluation in {train: False, valid: True}.items():
        if split in task.datasets:
            _require_same_setup(task, twin, split, evaluation, subject)
    if valid in task.datasets:
        iterators.check_repeatable(_opener(task, valid), subject, evaluation=True)
    iterators.check_ranks_and_resuming(open_batches, subject, epoch)
    check_batches_are_copies(open_batches, subject)
    _require_known_modes(task, open_batches, subject)
    iterators.check_workers(open_batches, subject, epoch)


def _loaded(cfg: DictConfig, subject: str, seed: int) -> Task:
    """As on one rank, or at one start: each finds the global generators in another state."""
    train, valid = cfg.dataset.train_subset, cfg.dataset.valid_subset
    with iterators.global_generators_at(seed), failing_as(f'{subject} cannot load "{train}"'):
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


def _opener(task: Task, split: str) -> iterators.Open:
    def open_batches(worker_type: Any = "auto", **changes: Any) -> GroupedEpochBatchIterator:
        defaults = replace(task.context.dataset, worker_type=worker_type)
        task.context = replace(task.context, dataset=defaults)
        alone = {"num_workers": 0, "num_shards": 1, "shard_id": 0, "skip_remainder_batch": False}
        return task.get_batch_iterator(task.dataset(split), **{**alone, **changes})

    return open_batches


def _require_same_setup(task: Task, twin: Task, split: str, evaluation: bool, subject: str) -> None:
    failure = f'{subject} is not repeatable: when "{split}" is loaded a second time'
    advice = (
        "load_dataset runs on each rank and at each start. Seed its chance, and sort its files."
    )
    epochs, states = [], []
    for open_batches in (_opener(task, split), _opener(twin, split)):
        with failing_as(f"{subject} fails"), open_batches(evaluation=evaluation) as batches:
            states.append(snapshot(batches.state_dict()))
            epochs.append(iterators.read(batches))
    iterators.require_same(epochs[0], epochs[1], failure, advice)
    part = difference(*states)
    require(not part, f"{failure}, {part} differs in the iterator's state. {advice}")


def _require_known_modes(task: Task, open_batches: iterators.Open, subject: str) -> None:
    with open_batches() as batches:
        modes = {batch["net_input"]["mode"] for batch in batches}
    supported = list(map(str, task.supported_modalities))
    require(
        modes <= set(supported),
        f"{subject} gives batches of {sorted(modes)}, but its supported_modalities are "
        f"{supported}. Set its modality, which picks the model's encoder.",
    )
