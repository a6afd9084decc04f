"""The keys of a config with their defaults and help, for `--help` and the reference page."""

from __future__ import annotations

import dataclasses
import json
import typing
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from omegaconf import DictConfig, OmegaConf

from taskdata.config.groups import RunConfig
from taskdata.config.schema import Key, join, keys_of
from taskdata.config.typed import component_node, typed_node


class KeyHelp(NamedTuple):
    key: str
    default: str
    help: str


def describe(node: DictConfig, path: str) -> Iterator[KeyHelp]:
    """Every key below `node`, including those of groups that are off by default."""
    values: Any = OmegaConf.to_container(node, enum_to_str=True)
    for name, key in keys_of(OmegaConf.get_type(node)).items():
        key_path, value = join(path, name), values[name]
        if name == "_name":
            continue
        if isinstance(value, dict) and value and key.registry and not _is_group(node[name]):
            for entry in value:
                yield from describe(node[name][entry], join(key_path, entry))
        elif isinstance(value, dict) and _is_group(node[name]):
            yield from describe(node[name], key_path)
        else:
            yield KeyHelp(key_path, _spell(value), _help(key))
            if key.registry and key.name:
                yield from describe(component_node(key.registry, {}, key_path, key.name), key_path)
            elif not key.registry and dataclasses.is_dataclass(key.hint):
                yield from describe(typed_node(key.hint, {}), key_path)
            elif not key.registry and (entry_class := _entry_class(key.hint)):
                yield from describe(typed_node(entry_class, {}), join(key_path, "NAME"))


def describe_general_groups() -> Iterator[tuple[str, Iterator[KeyHelp]]]:
    """The groups that every run has, whatever its task and model."""
    for name, key in keys_of(RunConfig).items():
        if key.registry is None:
            yield name, describe(typed_node(key.hint, {}), name)


def _entry_class(hint: Any) -> Any:
    """The dataclass of a mapping's entries, if they have one."""
    entry = typing.get_args(hint)[-1] if typing.get_origin(hint) is dict else None
    return entry if dataclasses.is_dataclass(entry) else None


def _is_group(node: DictConfig) -> bool:
    return dataclasses.is_dataclass(OmegaConf.get_type(node))


def _spell(value: Any) -> str:
    """A value as one would type it after the equals sign."""
    if isinstance(value, str) and value and not value.startswith(("[", "{")):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)


def _help(key: Key) -> str:
    choices = typing.get_args(key.hint) if typing.get_origin(key.hint) is Literal else ()
    return f"{key.help} One of: {', '.join(map(str, choices))}." if len(choices) > 1 else key.help
