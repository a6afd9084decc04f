"""Turns a tree of text into a typed OmegaConf node, picking components by `_name` on the way."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from taskdata.config.nodes import item_hints, member_for, node_of, object_of, set_key
from taskdata.config.schema import (
    Key,
    check_values,
    config_class_for,
    join,
    keys_of,
    without_none,
)
from taskdata.config.sources import Scalar, leaves, text_of
from taskdata.errors import ConfigError, blame, excerpt, suggest, summarise
from taskdata.registry import Registry

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_WANTED = {int: "a whole number", float: "a number", bool: "true or false"}
_NOT_FINITE = re.compile(r"\.(?=inf$|nan$)", re.IGNORECASE)  # YAML writes .inf and .nan.


def typed_node(schema: Any, given: Mapping[str, Any], path: str = "") -> DictConfig:
    """The defaults of `schema`, a dataclass or an instance of one, with `given` laid over them."""
    cls = schema if isinstance(schema, type) else type(schema)
    keys = keys_of(cls)
    if expand := getattr(cls, "expand", None):
        with blame(path):
            given = expand(given)
    with _our_errors(path):
        node = node_of(schema)
    for name, value in given.items():
        key_path = join(path, name)
        if name not in keys:
            unknown, nearest = join(path, excerpt(name)), _suggest_key(name, cls, path)
            raise ConfigError(f'{_place(value)}unknown key "{unknown}". {nearest}')
        key = keys[name]
        if value is None and not key.optional:
            if dataclasses.is_dataclass(key.hint) or typing.get_origin(key.hint) is dict:
                continue  # A group left empty in YAML.
            raise ConfigError(f"{key_path} needs a value. Give one, or leave the key out.")
        converted = _convert_key(key, value, key_path, _default_instance(schema, name))
        with _our_errors(_place(value) + key_path):
            set_key(node, name, converted)
    return node


def component_node(registry: Registry, given: Any, path: str, name: str | None) -> DictConfig:
    """The typed config of one component. A bare name stands for `{_name: name}`."""
    if isinstance(given, (Scalar, str)):
        given = {"_name": given}
    given = _mapping(given, path)
    if given.get("_name") is not None:
        name = text_of(given["_name"])
    if name is None:
        raise ConfigError(
            f"{path}._name is missing: say which {registry.kind} this is. "
            f"{suggest('', registry.names())}"
        )
    with blame(f"{_place(given.get('_name'))}{path}._name"):
        cls = config_class_for(registry, name)
    return typed_node(cls, {**given, "_name": name}, path)


def component_config(registry: Registry, given: Any, path: str, name: str | None = None) -> Any:
    """`component_node` as checked dataclasses, for a component outside of a run's config."""
    return checked_object(component_node(registry, given, path, name), path)


def checked_object(node: DictConfig, path: str = "") -> Any:
    """The node as plain dataclasses of its own, with interpolations resolved and values checked."""
    with _our_errors(path):
        built = object_of(node, path)
    check_values(built, path)
    return built


def conformed(cfg: Any, path: str) -> Any:
    """A config made by hand, with its paths as text and its dicts as the dataclasses meant."""
    if isinstance(cfg, DictConfig):
        return checked_object(cfg, path)
    if not dataclasses.is_dataclass(cfg) or isinstance(cfg, type):
        return cfg
    changes = {}
    for name, key in keys_of(type(cfg)).items():
        value = new = getattr(cfg, name)
        if isinstance(value, os.PathLike) and str in (key.hint, *typing.get_args(key.hint)):
            new = os.fspath(value)
        elif isinstance(value, list | tuple) and list[str] in typing.get_args(key.hint):
            new = list(map(os.fspath, value))
        elif dataclasses.is_dataclass(key.hint):
            is_raw = isinstance(value, (dict, str))
            node = _convert_key(key, value, join(path, name), None) if is_raw else value
            new = conformed(node, join(path, name))
        if new is not value:
            changes[name] = new
    return dataclasses.replace(cfg, **changes) if changes else cfg


def truth_of(value: Any) -> bool | None:
    """Whether a given flag or number is on, for an `expand`. None if that is not yet known."""
    text = text_of(value).strip().lower()
    try:
        return bool(float(text))
    except ValueError:
        return _BOOLEANS.get(text)


def _convert_key(key: Key, value: Any, path: str, default: Any) -> Any:
    if value is None:
        return None
    if key.registry is None:
        return _convert(key.hint, value, path, default)
    if typing.get_origin(key.hint) is not dict:
        return component_node(key.registry, value, path, key.name)
    known = key.registry.names()
    return {
        name: component_node(key.registry, entry, join(path, name), name if name in known else None)
        for name, entry in _mapping(value, path).items()
        if entry is not None
    }


def _convert(hint: Any, value: Any, path: str, default: Any = None) -> Any:
    hint = member_for(without_none(hint)[0], value)
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if value is None or (isinstance(value, Scalar) and "${" in value.text):
        return value and value.text
    if dataclasses.is_dataclass(hint):
        return typed_node(default or hint, _mapping(value, path), path)
    if origin is dict or (hint is Any and isinstance(value, dict)):
        key, member = members or (Any, Any)
        return {
            _convert_name(key, name, path): _convert(member, entry, join(path, name))
            for name, entry in _mapping(value, path).items()
        }
    if origin in (list, tuple) or (hint is Any and isinstance(value, list)):
        items = value if isinstance(value, (list, tuple)) else [value]
        members = item_hints(hint, len(items), _place(value) + path)
        return [_convert(member, item, path) for member, item in zip(members, items, strict=True)]
    if isinstance(value, (dict, list)):
        raise ConfigError(
            f"{_place(value)}{path} takes one value, not a list or keys. "
            "If the brackets are part of it, put it in quotes."
        )
    if isinstance(value, Scalar):
        return _convert_scalar(hint, value, path)
    return copy.deepcopy(value) if OmegaConf.is_config(value) else value  # It is the caller's.


def _convert_name(hint: Any, name: Any, path: str) -> Any:
    """A mapping's keys are text in YAML as we read it, and in JSON."""
    return (
        _convert_scalar(hint, Scalar(name), path) if hint in _WANTED and type(name) is str else name
    )


def _convert_scalar(hint: Any, value: Scalar, path: str) -> Any:
    text = value.text
    if typing.get_origin(hint) is Literal:
        choices = {
            str(own).lower() if isinstance(own, bool) else str(own): own
            for own in typing.get_args(hint)
        }
        if text not in choices:
            nearest = suggest(text, choices)
            raise ConfigError(
                f'{_place(value)}{path}: "{excerpt(text)}" is not a choice. {nearest}'
            )
        return choices[text]
    try:
        if hint is bool:
            return _BOOLEANS[text.strip().lower()]
        if hint is float:
            return float(_NOT_FINITE.sub("", text))
        if hint is int:
            return _whole_number(text)
    except (KeyError, ValueError):
        raise ConfigError(
            f'{_place(value)}{path}: expected {_WANTED[hint]}, found "{excerpt(text)}".'
        ) from None
    scalars = [member for member in typing.get_args(hint) if not typing.get_origin(member)]
    is_text = scalars == [str] or (isinstance(hint, type) and hint is not Any)
    return text if value.quoted or is_text else _guess(text)


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise
        return int(float(text))


def _guess(text: str) -> Any:
    """What YAML makes of a value whose key has no one type."""
    try:
        value = yaml.safe_load(text)
        # PyYAML takes 1e-4 for text.
        return value if isinstance(value, (int, float)) else float(text)
    except (yaml.YAMLError, ValueError):
        return text


def _default_instance(schema: Any, name: str) -> Any:
    """The dataclass instance that a group defaults to, which may differ from its class's."""
    if not isinstance(schema, type):
        default = getattr(schema, name)
    else:
        factory = schema.__dataclass_fields__[name].default_factory  # type: ignore[attr-defined]
        default = factory() if callable(factory) and not isinstance(factory, type) else None
    return default if dataclasses.is_dataclass(default) else None


def _mapping(value: Any, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{_place(value)}{path} is a group. Set its keys, as {path}.KEY=VALUE.")
    return value


def _suggest_key(name: str, cls: type, path: str) -> str:
    """Compares last names only: a shared prefix would make every key look near."""
    keys = keys_of(cls)
    for group, key in keys.items():
        if dataclasses.is_dataclass(key.hint) and name in keys_of(key.hint) and name != "_name":
            return f'Did you mean "{join(path, group)}.{name}"?'
    return suggest(name, keys, prefix=join(path, ""))


def _place(value: Any) -> str:
    """Where a value was written, as a prefix for a message."""
    first = next(leaves({"": value}), ("", None))[1]
    if isinstance(first, list) and first:
        return _place(first[0])
    return f"{first.place}: " if isinstance(first, Scalar) and first.place else ""


@contextmanager
def _our_errors(path: str) -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(f"{key} has no default. Set it, as {key}=VALUE.") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{path or error.full_key}: {cause.rstrip('.')}.") from None
    except ConfigError:
        raise
    except ValueError as error:  # From a plugin's own __post_init__.
        raise ConfigError(f"{path or 'The config'}: {summarise(error)}.") from error
