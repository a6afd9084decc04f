"""A run's whole config, from a file and overrides."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from taskdata.config.groups import RunConfig
from taskdata.config.nodes import node_of, omegaconf_errors, require_bounded
from taskdata.config.parsing import as_dataclasses, complete, instantiate
from taskdata.config.schema import TypedTree, keys_of
from taskdata.config.sources import (
    Tree,
    merge,
    read_file,
    read_override,
    text_of,
    value_at,
)
from taskdata.errors import ConfigError, blame, suggest
from taskdata.optim.parameter_groups import group_schema
from taskdata.registry import TASKS


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Iterable[str] = ()
) -> DictConfig:
    """Builds a run's config from the defaults, a YAML file and overrides, and checks it.

    Args:
        path: A YAML file. Without one, the overrides must name the task.
        overrides: Strings of the form `KEY=VALUE`, as on the command line. They win over the file,
            and a later one wins over an earlier one.

    Returns:
        An OmegaConf config. You may change its keys or merge others in, since `setup_task` checks
        it again.

    Raises:
        ConfigError: The file cannot be read, no task is named, or a key or value is wrong.

    Example:
        >>> cfg = taskdata.load_config(None, ["task._name=masked_lm", "task.data=corpus.txt"])
        >>> cfg.task.tokens_per_sample = 128
        >>> cfg.task.data
        'corpus.txt'
    """
    cfg = config_from(read_sources([] if path is None else [path], overrides))
    with omegaconf_errors(""):
        return node_of(cfg.written)


def as_run_config(cfg: DictConfig | RunConfig) -> RunConfig:
    """A copy that shares nothing with `cfg`."""
    if isinstance(cfg, RunConfig) and cfg.written is not None:
        return _run_config(copy.deepcopy(cfg.written))
    if not isinstance(cfg, DictConfig) or OmegaConf.get_type(cfg) is not RunConfig:
        raise ConfigError(
            f"setup_task takes what taskdata.load_config returns, not a {type(cfg).__name__}."
        )
    return as_dataclasses(cfg, "")


def read_sources(paths: Iterable[str | os.PathLike[str]], overrides: Iterable[str]) -> Tree:
    if isinstance(overrides, str):
        overrides = [overrides]
    return merge(*map(read_file, paths), *map(read_override, overrides))


def config_from(given: Tree) -> RunConfig:
    return _run_config(complete_run(given))


def with_changes(cfg: RunConfig, changes: Mapping[tuple[str, ...], Any]) -> RunConfig:
    """`cfg` as if those keys had been given these values."""
    written = copy.deepcopy(cfg.written)
    for (*groups, name), value in changes.items():
        literal = value.replace("${", "\\${") if isinstance(value, str) else value
        value_at(written, groups)[name] = literal
    return _run_config(written) if changes else cfg


def complete_run(given: Tree) -> TypedTree:
    """Its keys are known and typed, but their values may not go together."""
    require_bounded(given)
    task = task_name(given)
    if task is None:
        raise ConfigError(
            f"No task is named. Pass --task NAME or set task._name. {suggest('', TASKS.names())}"
        )
    defaults: Tree = {name: {} for name, key in keys_of(RunConfig).items() if key.name}
    defaults["model"] = {"_name": default_model(task)}
    filled = {name: group for name, group in given.items() if group is not None}
    whole = {**given, **merge(defaults, filled)}
    tree = complete(RunConfig, whole, "")
    _complete_groups(tree, whole["optimizer"])
    return tree


def _complete_groups(run: TypedTree, given: Any) -> None:
    """A parameter group's keys are known only once the optimizer and the schedule are."""
    groups = run["optimizer"].get("groups")
    for name, group in groups.items() if isinstance(groups, dict) else ():
        if isinstance(group, dict):  # And no interpolation.
            schema = group_schema(run["optimizer"].schema, run["lr_scheduler"].schema)
            groups[name] = dict(complete(schema, given["groups"][name], f"optimizer.groups.{name}"))


def task_name(given: Tree) -> str | None:
    task = given.get("task")
    name = task.get("_name") if isinstance(task, dict) else task
    return None if name is None else text_of(name)


def default_model(task: str) -> str:
    with blame("task._name"):
        TASKS.get(task)
    return TASKS.buildable(task).default_model


def _run_config(written: TypedTree) -> RunConfig:
    return replace(instantiate(written), written=written)
