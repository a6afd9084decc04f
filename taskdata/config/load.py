"""A run's whole config, from a file and overrides."""

from __future__ import annotations

import os
from collections.abc import Iterable

from omegaconf import DictConfig

from taskdata.config.expansion import require_bounded
from taskdata.config.groups import RunConfig
from taskdata.config.sources import Tree, merge, read_file, read_override, text_of
from taskdata.config.typed import checked_object, typed_node
from taskdata.errors import ConfigError, blame, suggest
from taskdata.registry import TASKS


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Iterable[str] = ()
) -> DictConfig:
    """The typed, checked config of a run: defaults, then the YAML file, then KEY=VALUE in order."""
    return config_from(read_sources([] if path is None else [path], overrides))


def read_sources(paths: Iterable[str | os.PathLike[str]], overrides: Iterable[str]) -> Tree:
    if isinstance(overrides, str):
        overrides = [overrides]
    return merge(*map(read_file, paths), *map(read_override, overrides))


def config_from(given: Tree) -> DictConfig:
    cfg = unchecked_config(given)
    checked_object(cfg)
    return cfg


def unchecked_config(given: Tree) -> DictConfig:
    """Its keys are known and typed, but their values may not go together."""
    require_bounded(given)
    task = task_name(given)
    if task is None:
        raise ConfigError(
            f"No task is named. Pass --task NAME or set task._name. {suggest('', TASKS.names())}"
        )
    defaults = {"evaluator": {}, "model": {"_name": default_model(task)}}
    filled = {name: group for name, group in given.items() if group is not None}
    return typed_node(RunConfig, {**given, **merge(defaults, filled)})


def task_name(given: Tree) -> str | None:
    task = given.get("task")
    name = task.get("_name") if isinstance(task, dict) else task
    return None if name is None else text_of(name)


def default_model(task: str) -> str:
    with blame("task._name"):
        return getattr(TASKS.get(task).cls, "default_model", "data2vec_multi")
