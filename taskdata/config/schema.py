"""How a dataclass, or an ordinary class's signature, declares keys, and how values are checked."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import operator
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from taskdata.errors import ConfigError, blame, excerpt, suggest
from taskdata.registry import DATASETS, Registry

MISSING = "???"  # Stands for the value of a key that must be given, here as in OmegaConf.
_SIMPLE = (bool, int, float, str)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def setting(default: Any, help: str, **bounds: float) -> Any:
    """Declares a config key in a dataclass, in place of `dataclasses.field`.

    Args:
        default: The key's default. A list or dict is copied for each config, and a class is called
            to make one.
        help: What `--help` and `taskdata plugins NAME` say about the key.
        **bounds: Any of `at_least`, `above`, `at_most` and `below`. A number outside them is
            refused when the config is loaded.

    Returns:
        A dataclass field.

    Raises:
        TypeError: A bound has some other name.

    Example:
        >>> @dataclass
        ... class SeriesConfig(taskdata.TaskConfig):
        ...     window: int = taskdata.setting(64, "Steps in a sample.", at_least=1)
        >>> SeriesConfig().window
        64
    """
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

    @classmethod
    def with_implied_keys(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`given`, still as it was typed, with the defaults that follow from it."""
        return given


class TypedTree(dict[str, Any]):
    """All the keys of the dataclass `schema`, before an instance is made of them."""

    def __init__(self, schema: Any, values: Mapping[Any, Any]) -> None:
        super().__init__(values)
        self.schema = schema


def as_plain(value: Any) -> Any:
    """A tree as YAML and JSON can hold it."""
    if isinstance(value, dict):
        return {as_plain(name): as_plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return value.name if isinstance(value, enum.Enum) else value


@dataclass(frozen=True)
class Key:
    """What a dataclass says about one of its fields."""

    hint: Any
    optional: bool
    help: str = ""
    bounds: Mapping[str, float] = field(default_factory=dict)
    registry: Registry | None = None
    name: str | None = None


def keys_of(cls: Any) -> Mapping[str, Key]:
    """The keys of a config class. A subclass that only changes a default keeps help and bounds."""
    return _declared_keys(cls)


@functools.cache
def _declared_keys(cls: Any) -> Mapping[str, Key]:
    hints = typing.get_type_hints(cls)
    keys = {}
    for name in (f.name for f in dataclasses.fields(cls) if f.metadata.get("is_key", True)):
        metadata: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if declared := vars(base).get("__dataclass_fields__", {}).get(name):
                metadata.update(declared.metadata)
        ours = {entry: metadata[entry] for entry in metadata.keys() & Key.__annotations__}
        hint, optional = without_none(hints[name])
        if not (dataclasses.is_dataclass(hint) or typing.get_origin(hint) is dict):
            ours.pop("registry", None)  # A plugin's own key may have the name of a later one.
        keys[name] = Key(hint, optional, **ours)
    return keys


def union_members(hint: Any) -> tuple[Any, ...]:
    """Empty for a type that is no union."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else ()


def choices_of(hint: Any) -> tuple[Any, ...]:
    """Empty for a type that is no `Literal`."""
    return typing.get_args(hint) if typing.get_origin(hint) is Literal else ()


def without_none(hint: Any) -> tuple[Any, bool]:
    """The type less its `| None`, and whether it had one."""
    if not union_members(hint):
        return hint, hint is Any
    kept = [member for member in typing.get_args(hint) if member is not type(None)]
    return functools.reduce(operator.or_, kept), len(kept) < len(typing.get_args(hint))


def config_class_for(registry: Registry, name: str) -> type:
    """The dataclass that holds a component's `_name` and its own keys."""
    found = registry.get(name)
    schema = found.config_class or getattr(found.cls, "config_class", None)
    if schema is None and registry is DATASETS:
        schema = config_from_signature(found.cls)
    schema = schema or ComponentConfig
    return schema if issubclass(schema, ComponentConfig) else _with_name(schema)


def build_component(registry: Registry, cfg: Any, *arguments: Any) -> Any:
    """An instance of the component that `cfg` names. A bare name gets its default config."""
    if isinstance(cfg, str):
        cfg = config_class_for(registry, cfg)(_name=cfg)
    return registry.buildable(cfg._name)(cfg, *arguments)


@functools.cache
def _with_name(plain: type) -> type:
    """`plain` with a `_name` key, so that plugins need not inherit from a class of ours."""

    def reduce(self: Any) -> tuple[Any, ...]:
        slots = {name: getattr(self, name) for name in getattr(plain, "__slots__", ())}
        return _blank_with_name, (plain,), (vars(self), slots)

    return dataclasses.make_dataclass(
        plain.__name__, [], bases=(ComponentConfig, plain), namespace={"__reduce__": reduce}
    )


def _blank_with_name(plain: type) -> Any:
    return object.__new__(_with_name(plain))


def check_values(value: Any, path: str, bounds: Mapping[str, float] | None = None) -> None:
    """Check the bounds of every key below `value`, and call each dataclass's own `check`."""
    if dataclasses.is_dataclass(value):
        for name, key in keys_of(type(value)).items():
            entry, choices = getattr(value, name), choices_of(key.hint)
            if choices and entry is not None and entry not in choices:
                raise not_a_choice(join(path, name), str(entry), map(str, choices))
            check_values(entry, join(path, name), key.bounds)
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
        within = (_BOUNDS[kind](value, limit) for kind, limit in bounds.items())
        if (isinstance(value, float) and not math.isfinite(value)) or not all(within):
            wanted = " and ".join(f"{kind.replace('_', ' ')} {bounds[kind]}" for kind in bounds)
            raise ConfigError(
                f"{path}: {excerpt(value)} is out of range. Give a number that is {wanted}."
            )


def not_a_choice(where: str, text: str, choices: Iterable[str]) -> ConfigError:
    return ConfigError(f'{where}: "{excerpt(text)}" is not a choice. {suggest(text, choices)}')


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else str(name)


@dataclass
class ArgumentsConfig:
    """The base of a config whose keys are a class's arguments."""


def takes_config(cls: type) -> bool:
    return next(iter(_parameters(cls)), None) in ("cfg", "config")


def takes_split(cls: type) -> bool:
    return takes_config(cls) or "split" in _parameters(cls)


@functools.cache
def config_from_signature(cls: type) -> type | None:
    """The dataclass that `cfg` is annotated with, or else one with a key for each argument."""
    hints: dict[str, Any] = {}
    with suppress(Exception):  # Annotations may name what only a type checker imports.
        hints = typing.get_type_hints(cls.__init__)  # type: ignore[misc]
    if takes_config(cls):
        hint = hints.get(next(iter(_parameters(cls))))
        return hint if isinstance(hint, type) and dataclasses.is_dataclass(hint) else None
    fields = [
        (name, _hint(hints.get(name), parameter.default), _default(parameter))
        for name, parameter in _parameters(cls).items()
        if name != "split"
    ]
    return dataclasses.make_dataclass(f"{cls.__name__}Config", fields, bases=(ArgumentsConfig,))


def build_from_arguments(cls: type, cfg: Any, split: str) -> Any:
    """A key that is left as it was is not passed, so the class's own default holds."""
    arguments = {
        name: split if name == "split" else getattr(cfg, name)
        for name, parameter in _parameters(cls).items()
        if name == "split" or getattr(cfg, name) != _default(parameter)
    }
    return cls(**arguments)


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    except ValueError:
        return {}
    return {each.name: each for each in list(parameters)[1:] if each.kind in _NAMED}


def _hint(annotation: Any, default: Any) -> Any:
    """A simple type where there is just one, as in `str | Path`. Otherwise YAML decides."""
    members = union_members(annotation) or [annotation]
    simple = [member for member in members if member in _SIMPLE]
    takes_lists = any(typing.get_origin(member) or member in (list, tuple) for member in members)
    is_one_type = len(simple) == 1 and not takes_lists
    fits = type(default) not in _SIMPLE or type(default) in simple
    return simple[0] | None if is_one_type and fits else Any


def _default(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return MISSING
    return parameter.default if type(parameter.default) in _SIMPLE else None
