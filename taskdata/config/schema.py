"""How a dataclass declares its keys, and how their values are checked."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from taskdata.config.signatures import config_from_signature
from taskdata.errors import ConfigError, blame, excerpt, suggest
from taskdata.registry import DATASETS, Registry

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def setting(default: Any, help: str, **bounds: float) -> Any:
    """A key with its help. `at_least`, `above`, `at_most` and `below` bound its numbers."""
    for name in bounds.keys() - _BOUNDS.keys():
        raise TypeError(f'setting has no bound "{name}". {suggest(name, _BOUNDS)}')
    return _field(default, {"help": help, "bounds": bounds})


def component(registry: Registry, default: Any, help: str, name: str | None = None) -> Any:
    """A key that holds a component of `registry`, or a mapping of them, picked by `_name`.

    `name` stands in for a `_name` left out. In a mapping, an entry's own key does.
    """
    return _field(default, {"help": help, "registry": registry, "name": name})


def _field(default: Any, metadata: dict[str, Any]) -> Any:
    if isinstance(default, (list, dict)):
        return field(default_factory=default.copy, metadata=metadata)
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ComponentConfig:
    _name: str | None = setting(None, "The registered name of the component.")


@dataclass(frozen=True)
class Key:
    """What a dataclass says about one of its fields."""

    hint: Any
    optional: bool
    help: str = ""
    bounds: Mapping[str, float] = field(default_factory=dict)
    registry: Registry | None = None
    name: str | None = None


def keys_of(cls: Any) -> dict[str, Key]:
    """The keys of a config class. A subclass that only changes a default keeps help and bounds."""
    return dict(_declared_keys(cls))


@functools.cache
def _declared_keys(cls: Any) -> dict[str, Key]:
    hints = typing.get_type_hints(cls)
    keys = {}
    for own in dataclasses.fields(cls):
        metadata: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if declared := vars(base).get("__dataclass_fields__", {}).get(own.name):
                metadata.update(declared.metadata)
        ours = {name: metadata[name] for name in metadata.keys() & Key.__annotations__}
        keys[own.name] = Key(*without_none(hints[own.name]), **ours)
    return keys


def union_members(hint: Any) -> tuple[Any, ...]:
    """Empty for a type that is no union."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else ()


def without_none(hint: Any) -> tuple[Any, bool]:
    """The type less its `| None`, and whether it had one."""
    if not union_members(hint):
        return hint, hint is Any
    kept = [member for member in typing.get_args(hint) if member is not type(None)]
    return functools.reduce(operator.or_, kept), len(kept) < len(typing.get_args(hint))


def config_class_for(registry: Registry, name: str) -> type:
    """The dataclass that holds a component's `_name` and its own keys."""
    found = registry.get(name)
    own = found.config_class or getattr(found.cls, "config_class", None)
    if own is None and registry is DATASETS:
        own = config_from_signature(found.cls)
    own = own or ComponentConfig
    return own if issubclass(own, ComponentConfig) else _with_name(own)


def build_component(registry: Registry, cfg: Any, *arguments: Any) -> Any:
    """An instance of the component that `cfg` names. A bare name gets its default config."""
    if isinstance(cfg, str):
        cfg = config_class_for(registry, cfg)(_name=cfg)
    return registry.buildable(cfg._name)(cfg, *arguments)


@functools.cache
def _with_name(plain: type) -> type:
    """`plain` with a `_name` key, so that plugins need not inherit from a class of ours."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank_with_name, (plain,), vars(self)

    return dataclasses.make_dataclass(
        plain.__name__, [], bases=(ComponentConfig, plain), namespace={"__reduce__": reduce}
    )


def _blank_with_name(plain: type) -> Any:
    return object.__new__(_with_name(plain))


def check_values(value: Any, path: str, bounds: Mapping[str, float] | None = None) -> None:
    """Check the bounds of every key below `value`, and call each dataclass's own `check`."""
    if dataclasses.is_dataclass(value):
        for name, key in keys_of(type(value)).items():
            own = getattr(value, name)
            choices = typing.get_args(key.hint) if typing.get_origin(key.hint) is Literal else ()
            if choices and own is not None and own not in choices:
                nearest = suggest(str(own), map(str, choices))
                raise ConfigError(
                    f'{join(path, name)}: "{excerpt(own)}" is not a choice. {nearest}'
                )
            check_values(own, join(path, name), key.bounds)
        if callable(check := getattr(value, "check", None)):
            with blame(path):
                check()
    elif isinstance(value, dict):
        for name, entry in value.items():
            check_values(entry, join(path, name), bounds)
    elif isinstance(value, (list, tuple)):
        for entry in value:
            check_values(entry, path, bounds)
    elif bounds and isinstance(value, (int, float)):
        held = (_BOUNDS[kind](value, limit) for kind, limit in bounds.items())
        if (isinstance(value, float) and not math.isfinite(value)) or not all(held):
            wanted = " and ".join(f"{kind.replace('_', ' ')} {bounds[kind]}" for kind in bounds)
            raise ConfigError(
                f"{path}: {excerpt(value)} is out of range. Give a number that is {wanted}."
            )


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else str(name)
