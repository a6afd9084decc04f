"""Dataclasses as OmegaConf nodes, and back, with the same results in OmegaConf 2.3 and later.

2.3, which Hydra 1.3 needs, refuses `Literal` and unions that hold containers, and makes lists of
tuples. So OmegaConf is shown looser types, and values get their declared ones on the way back.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf

from taskdata.config.schema import join, keys_of, union_members, without_none
from taskdata.errors import ConfigError, summarise

# OmegaConf copies each node that it is handed, at every level. Ours are made for the purpose.
_NO_COPIES = "no_deepcopy_set_nodes"
_CONTAINERS = (list, tuple, dict)


def node_of(schema: Any) -> DictConfig:
    """What `OmegaConf.structured` makes of a dataclass, or of an instance of one."""
    cls = schema if isinstance(schema, type) else type(schema)
    defaults = {
        field.name: _default_of(field) if schema is cls else getattr(schema, field.name)
        for field in dataclasses.fields(cls)
    }
    groups = {name: value for name, value in defaults.items() if _has_keys(value)}
    node = OmegaConf.structured(_loosened_class(cls)(**defaults | dict.fromkeys(groups, MISSING)))
    node._metadata.object_type = cls
    for name, group in groups.items():
        set_key(node, name, group)
    return node


def set_key(node: DictConfig, name: str, value: Any) -> None:
    """`value` may hold dataclasses, and nodes that nothing else uses."""
    node._set_flag(_NO_COPIES, True)
    OmegaConf.update(node, name, _with_nodes(value), merge=False)
    node._set_flag(_NO_COPIES, None)


def object_of(value: Any, path: str, hint: Any = Any) -> Any:
    """A node as plain dataclasses and containers, with its interpolations resolved."""
    if isinstance(value, DictConfig) and dataclasses.is_dataclass(OmegaConf.get_type(value)):
        return _instance_of(value, path)
    hint = member_for(without_none(hint)[0], value)
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(value, DictConfig) and origin in (dict, Any):
        member = members[1] if members else Any
        return {name: object_of(value[name], join(path, str(name)), member) for name in value}
    if _is_sequence(value) and origin in (list, tuple):
        items = zip(value, item_hints(hint, len(value), path), strict=True)
        return origin(object_of(item, path, member) for item, member in items)
    value = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    return value if value is None else _as_declared(value, hint, path)


def member_for(hint: Any, value: Any) -> Any:
    """Of a union such as `str | list[str]`, the one member that `value` can be meant as."""
    shape = (dict,) if isinstance(value, Mapping) else (list, tuple) if _is_sequence(value) else ()
    fitting = [
        member
        for member in union_members(hint)
        if (_origin(member) in shape if shape else _origin(member) not in _CONTAINERS)
    ]
    return fitting[0] if len(fitting) == 1 or (fitting and shape) else hint


def item_hints(hint: Any, count: int, path: str) -> tuple[Any, ...]:
    """The type of each of the `count` items of a list or tuple."""
    members = typing.get_args(hint)
    if _origin(hint) is not tuple or not members or members[-1] is Ellipsis:
        return (members[0] if members else Any,) * count
    if len(members) != count:
        raise ConfigError(f"{path}: expected a list of {len(members)} values.")
    return members


def _instance_of(node: DictConfig, path: str) -> Any:
    cls: Any = OmegaConf.get_type(node)
    keys = keys_of(cls)
    given: dict[str, Any] = {}
    later: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        name = field.name
        if name in node.keys() and (field.init or not OmegaConf.is_missing(node, name)):  # noqa: SIM118
            value = object_of(node[name], join(path, name), keys[name].hint)
            if value is None and not keys[name].optional:
                raise ConfigError(f"{join(path, name)} needs a value. Give one.")
            (given if field.init else later)[name] = value
    try:
        built = cls(**given)
    except TypeError as error:
        raise ConfigError(f"{path or 'The config'}: {summarise(error)}.") from error
    for name, value in later.items():
        setattr(built, name, value)
    return built


def _as_declared(value: Any, hint: Any, path: str) -> Any:
    """OmegaConf has seen to this already, unless the key's type was loosened."""
    members = union_members(hint) or (hint,)
    if any(m is Any or _origin(m) is Literal or isinstance(value, _origin(m)) for m in members):
        return value
    if str in members and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not union_members(hint) and not {_origin(hint), type(value)} & set(_CONTAINERS):
        return ListConfig([value], element_type=hint)[0]
    wanted = hint.__name__ if type(hint) is type else hint
    raise ConfigError(f"{path}: expected {wanted}, found a {type(value).__name__}.")


@functools.cache
def _loosened_class(cls: type) -> type:
    hints = typing.get_type_hints(cls)
    return dataclasses.make_dataclass(
        cls.__name__, [(n, _loosened(hints[n])) for n in keys_of(cls)]
    )


def _loosened(declared: Any, is_item: bool = False) -> Any:
    hint, optional = without_none(declared)
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    holds_container = any(typing.get_origin(m) or m in _CONTAINERS for m in union_members(hint))
    if origin is Literal:
        hint = str if all(isinstance(choice, str) for choice in members) else Any
    elif holds_container or (_origin(hint) is tuple and is_item):
        hint = Any
    elif origin is tuple:
        alike = set(members) - {Ellipsis}
        hint = tuple[_loosened(alike.pop(), True) if len(alike) == 1 else Any, ...]  # type: ignore[misc]
    elif origin in (list, dict) and members:
        hint = origin[(*members[:-1], _loosened(members[-1], True))]
    return typing.Optional[hint] if optional and hint is not Any else hint  # noqa: UP045


def _default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return MISSING if field.default is dataclasses.MISSING else field.default


def _has_keys(value: Any) -> bool:
    """Whether it is or holds a dataclass."""
    if type(value) in _CONTAINERS:
        return any(map(_has_keys, value.values() if type(value) is dict else value))
    return not OmegaConf.is_config(value) and dataclasses.is_dataclass(value)


def _with_nodes(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return value
    if dataclasses.is_dataclass(value):
        return node_of(value)
    if type(value) is dict:
        return {name: _with_nodes(entry) for name, entry in value.items()}
    return type(value)(map(_with_nodes, value)) if type(value) in (list, tuple) else value


def _origin(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))
