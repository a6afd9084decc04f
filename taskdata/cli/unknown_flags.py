"""What someone may have meant by a flag that the command does not have."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress

from taskdata.config.describe import describe, describe_general_groups
from taskdata.config.load import default_model, read_sources, task_name
from taskdata.config.parsing import complete_component
from taskdata.errors import TaskdataError, suggest
from taskdata.registry import MODELS, TASKS

_OF_TORCHRUN = re.compile(
    r"--(nproc.*|nnodes|node-rank|master-(addr|port)|rdzv-.+|standalone|max-restarts"
    r"|monitor-interval|start-method|local-addr|local-ranks-filter|redirects|tee|no-python)"
)
#: With these, fairseq starts its ranks itself.
_FOR_RANKS = re.compile(r"--(distributed-(world-size|rank|port|init-method)|local-rank)")
_NEAR = 0.8


def advice_on_flag(flag: str, arguments: argparse.Namespace) -> str:
    flags = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", arguments.parser.format_help(), re.M))
    prog = arguments.parser.prog
    if flag in flags:
        return f'Give it after "{prog}".'
    name = f"--{flag.lstrip('-').replace('_', '-')}"
    if near := difflib.get_close_matches(name, flags, 1, _NEAR):
        return f'Did you mean "{near[0]}"?'
    if _OF_TORCHRUN.fullmatch(name) or _FOR_RANKS.fullmatch(name):
        if "--world-size" in flags:
            return "Give the number of ranks as --world-size."
        module = prog if prog == "taskdata evaluate" else "taskdata.train"
        return (
            "torchrun starts the ranks, and its flags come before -m: "
            f"torchrun --nproc-per-node N -m {module} ..."
        )
    if "overrides" not in arguments:
        return suggest(flag, flags)
    if key := _key_like(name[2:].replace("-", "_"), arguments):
        return f"Settings are KEY=VALUE, with no dashes: {key}=VALUE."
    return f"{suggest(flag, flags)} Settings are KEY=VALUE, such as optimization.max_update=100."


def _key_like(name: str, arguments: argparse.Namespace) -> str | None:
    """fairseq has a flag for each key, under the key's last name."""
    by_name = {"arch": "model._name"}
    for keys in _groups_of_keys(arguments):
        for key in keys:
            by_name.setdefault(key.removesuffix("._name").rpartition(".")[2], key)
        if name in by_name:
            break
    near = difflib.get_close_matches(name, by_name, 1, _NEAR)
    return by_name[near[0]] if near else None


def _groups_of_keys(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The model's come last, since they import torch."""
    yield [row.key for _, rows in describe_general_groups({}) for row in rows]
    # The flag's value is among the overrides, and whatever else is wrong is reported later.
    overrides = [text for text in arguments.overrides if "=" in text]
    overrides += [f"task._name={task}" for task in vars(arguments).get("task") or []]
    with suppress(TaskdataError):
        given = read_sources(vars(arguments).get("config") or [], overrides)
        if task := task_name(given):
            parts = (TASKS, "task", task), (MODELS, "model", default_model(task))
            for registry, group, name in parts:
                tree = complete_component(registry, given.get(group) or {}, group, name)
                yield [row.key for row in describe(tree, group)]
