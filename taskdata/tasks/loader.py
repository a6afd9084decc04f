"""An iterator over one dataset, with no task or YAML."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taskdata.config.groups import CommonConfig, DatasetConfig, OptimizationConfig
from taskdata.config.parsing import component_config, parse_config
from taskdata.config.schema import keys_of
from taskdata.errors import ConfigError, suggest
from taskdata.loading.collators import FunctionCollator, FunctionCollatorConfig
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.registry import COLLATORS, SAMPLERS, Registry
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskConfig, TaskContext

Choice = str | Mapping[str, Any] | type
# Keys that say where data is or when to validate, which is the caller's business here.
_MOOT = re.compile(r"_name|data|\w+_subset|\w*validat\w+")
_INSTEAD = {
    "shuffle": 'It shuffles unless sampler="sequential".',
    "collate_fn": "Pass the function as collator.",
    "drop_last": "skip_remainder_batch drops an incomplete update.",
}
# Each entry of a list is converted by itself, which is too slow for a weight per sample.
_LONGEST_LIST = 1000


def build_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    sampler: Choice | None = None,
    collator: Choice | Callable[[list[Any]], Any] | None = None,
    evaluation: bool = False,
    seed: int = CommonConfig.seed,
    update_freq: int | Sequence[int] = 1,
    skip_remainder_batch: bool = False,
    num_shards: int | None = None,
    shard_id: int | None = None,
    epoch: int = 1,
    mesh: Any = None,
    **settings: Any,
) -> GroupedEpochBatchIterator:
    """Batches any map-style dataset, as a `DataLoader` does, with an exact and resumable order.

    It needs no task or YAML file, and gives every guarantee that a task's iterator does.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or a `Dataset`.
        batch_size: The most samples in a batch. Without it and `max_tokens`, the dataset's
            `default_limits` hold, which are 16 samples unless it sets others.
        sampler: A sampler's name, a dict of `_name` and its keys, or a `Sampler` class. The default
            is `length` for a dataset with `sizes`, and otherwise `random`.
        collator: A collator given in the same ways, or a function like a `DataLoader`'s
            `collate_fn`.
        evaluation: Whether to read as validation does, with each sample once and the same batches
            in every loop.
        seed: Decides the order and all random augmentation.
        update_freq: How many batches each rank accumulates for an update, or a list with a number
            for each epoch.
        skip_remainder_batch: Whether to drop an incomplete last update instead of completing it
            with fillers.
        num_shards: The number of ranks. By default that of `torch.distributed`.
        shard_id: This process's rank. By default that of `torch.distributed`.
        epoch: The epoch to start in, counted from 1.
        mesh: A `DeviceMesh` whose data-parallel dimensions give `num_shards` and `shard_id`.
        **settings: Keys that every task has and keys of the `dataset` group, such as `max_tokens`
            and `num_workers`.

    Returns:
        An iterator over this rank's batches. Each loop over it is one epoch.

    Raises:
        ConfigError: An argument is unknown or wrong.
        DataError: The dataset is empty, or a sample fits in no batch.

    Example:
        >>> dataset = torch.utils.data.TensorDataset(torch.randn(10, 8), torch.arange(10) % 2)
        >>> with taskdata.build_loader(dataset, batch_size=5) as batches:
        ...     for batch in batches:
        ...         print(batch["source"].shape, batch["target"].shape)
        torch.Size([5, 8]) torch.Size([5])
        torch.Size([5, 8]) torch.Size([5])
    """
    if isinstance(dataset, (str, os.PathLike)):
        raise ConfigError(
            f'build_loader takes a dataset, not the path "{dataset}". '
            'To load files by config, use the task "generic".'
        )
    task_keys = keys_of(TaskConfig)
    known = [name for name in {**task_keys, **keys_of(DatasetConfig)} if not _MOOT.fullmatch(name)]
    for name in settings.keys() - known:
        advice = _INSTEAD.get(name) or suggest(name, known)
        raise ConfigError(f'build_loader has no argument "{name}". {advice}')
    of_task = {name: settings.pop(name) for name in task_keys if name in settings}
    cfg = _checked(TaskConfig, {**of_task, "batch_size": batch_size})
    cfg.sampler = _component(SAMPLERS, sampler)
    if callable(collator) and not isinstance(collator, type):
        cfg.collator = FunctionCollatorConfig(COLLATORS.adopt(FunctionCollator), collator)
    else:
        cfg.collator = _component(COLLATORS, collator)
    task = Task(replace(cfg, _name="dataset"))
    task.context = TaskContext(
        key="build_loader",
        seed=_checked(CommonConfig, {"seed": seed}).seed,
        dataset=_checked(DatasetConfig, settings),
        update_freq=tuple(_checked(OptimizationConfig, {"update_freq": update_freq}).update_freq),
        skip_remainder_batch=skip_remainder_batch,
    )
    return task.get_batch_iterator(
        dataset,
        num_shards=num_shards,
        shard_id=shard_id,
        epoch=epoch,
        evaluation=evaluation,
        mesh=mesh,
    )


def _component(registry: Registry, choice: Any) -> Any:
    if choice is None:
        return None
    given = dict(choice) if isinstance(choice, Mapping) else {"_name": choice}
    if isinstance(given.get("_name"), type):
        given["_name"] = registry.adopt(given["_name"])
    elif not isinstance(given.get("_name", ""), str):
        raise ConfigError(
            f"build_loader takes a {registry.kind}'s name or class, not a "
            f"{type(given['_name']).__name__} object. {suggest('', registry.names())}"
        )
    long = {name: value for name, value in given.items() if _is_long(value)}
    given.update({name: value[:1] for name, value in long.items()})
    cfg = component_config(registry, _as_written(given), f"build_loader.{registry.kind}")
    for name, value in long.items():
        setattr(cfg, name, np.array(np.asarray(value)))
    return cfg


def _is_long(value: Any) -> bool:
    is_row = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0
    return is_row and len(value) > _LONGEST_LIST


def _checked(schema: type, given: Mapping[str, Any]) -> Any:
    return parse_config(schema, _as_written(given), "build_loader")


def _as_written(value: Any) -> Any:
    """Arrays, ranges and paths as the lists and text that a config holds."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _as_written(entry) for name, entry in value.items()}
    if isinstance(value, (list, tuple, range)):
        # A row of booleans is a mask, to be used as weights.
        return [_as_written(int(entry) if isinstance(entry, bool) else entry) for entry in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
