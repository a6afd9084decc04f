"""Config keys for an ordinary dataset class, which takes arguments instead of a `cfg`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import typing
from contextlib import suppress
from typing import Any

MISSING = "???"  # Stands for the value of a key that must be given, here as in OmegaConf.
_SIMPLE = (bool, int, float, str)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass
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
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    simple = [member for member in members if member in _SIMPLE]
    takes_lists = any(typing.get_origin(member) or member in (list, tuple) for member in members)
    if (
        len(simple) != 1
        or takes_lists
        or (type(default) in _SIMPLE and type(default) is not simple[0])
    ):
        return Any
    return simple[0] | None


def _default(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return MISSING
    return parameter.default if type(parameter.default) in _SIMPLE else None
