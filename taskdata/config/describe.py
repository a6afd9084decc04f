"""The keys of a config with their defaults and help, for `--help` and the reference page."""

from __future__ import annotations

import dataclasses
import json
import shutil
import textwrap
import typing
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from taskdata.config.groups import RunConfig
from taskdata.config.parsing import complete, complete_component
from taskdata.config.schema import MISSING, Key, TypedTree, as_plain, choices_of, join, keys_of
from taskdata.config.sources import Tree
from taskdata.optim.parameter_groups import group_schema
from taskdata.registry import LR_SCHEDULERS, OPTIMIZERS, Registry

_KEY_COLUMN = 44
_MOST_NEEDED = {
    *("task.data", "task.audio.data", "task.image.data", "task.text.data", "task.dataset"),
    *("task.fields", "task.labels", "task.tokenizer", "task.valid_fraction"),
    *("common.bf16", "dataset.max_tokens", "dataset.batch_size"),
    *("optimization.max_update", "optimization.update_freq", "optimization.lr"),
    *("checkpoint.save_dir", "checkpoint.finetune_from_model"),
}


class KeyHelp(NamedTuple):
    key: str
    default: str
    help: str


def describe(tree: TypedTree, path: str) -> Iterator[KeyHelp]:
    """Every key below `tree`, including those of groups that are off by default."""
    for name, key in keys_of(tree.schema).items():
        key_path, value = join(path, name), tree[name]
        if isinstance(value, TypedTree):
            yield from describe(value, key_path)
        elif value and key.registry:
            for entry_name, entry in value.items():
                yield from describe(entry, join(key_path, entry_name))
        elif name != "_name":
            yield KeyHelp(key_path, _spell(as_plain(value)), _help(key))
            if key.registry and key.name:
                yield from describe_component(key.registry, key.name, key_path)
            elif not key.registry and typing.get_origin(key.hint) is dict:
                yield from _describe_group(typing.get_args(key.hint)[-1], join(key_path, "NAME"))
            elif not key.registry:
                yield from _describe_group(key.hint, key_path)


def describe_component(registry: Registry, name: str, path: str) -> Iterator[KeyHelp]:
    return describe(complete_component(registry, {}, path, name), path)


def describe_general_groups(given: Tree) -> Iterator[tuple[str, Iterator[KeyHelp]]]:
    """The groups that every run has, with the optimizer and schedule that `given` picks."""
    keys = keys_of(RunConfig)
    picked = {
        name: complete_component(registry, given.get(name) or {}, name, keys[name].name)
        for name, registry in (("optimizer", OPTIMIZERS), ("lr_scheduler", LR_SCHEDULERS))
    }
    for name, key in keys.items():
        if key.registry is None:
            yield name, _describe_group(key.hint, name)
        elif name in picked:
            choices = f"{key.help} One of: {', '.join(key.registry.names())}."
            rows = [KeyHelp(f"{name}._name", picked[name]["_name"], choices)]
            rows += describe(picked[name], name)
            if name == "optimizer":
                schema = group_schema(*(tree.schema for tree in picked.values()))
                rows += _describe_group(schema, "optimizer.groups.NAME")
            yield name, iter(rows)


def most_needed(keys: Iterable[KeyHelp]) -> list[KeyHelp]:
    """Those that a first run is likely to set, and any of a plugin's that have no default."""
    return [key for key in keys if key.key in _MOST_NEEDED or key.default == MISSING]


def format_keys(title: str, keys: Iterable[KeyHelp]) -> str:
    """Laid out for a terminal."""
    width = max(shutil.get_terminal_size((140, 24)).columns - _KEY_COLUMN, 30)
    lines = [f"{title}:"]
    for key in keys:
        head, wrapped = f"  {key.key}={key.default}", textwrap.wrap(key.help, width)
        if wrapped and len(head) < _KEY_COLUMN - 1:
            head = head.ljust(_KEY_COLUMN) + wrapped.pop(0)
        lines += [head, *(" " * _KEY_COLUMN + line for line in wrapped)]
    return "\n".join(lines)


def _describe_group(hint: Any, path: str) -> Iterator[KeyHelp]:
    if dataclasses.is_dataclass(hint):
        yield from describe(complete(hint, {}, path), path)


def _spell(value: Any) -> str:
    """A value as one would type it after the equals sign."""
    if isinstance(value, str) and value and not value.startswith(("[", "{")):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)


def _help(key: Key) -> str:
    choices = choices_of(key.hint)
    return f"{key.help} One of: {', '.join(map(str, choices))}." if len(choices) > 1 else key.help
