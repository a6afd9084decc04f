"""From what was given to checked dataclasses, picking components by `_name` on the way.

`complete` fills in the defaults and gives each value its key's type. Only then can an interpolation
find what it refers to, so `instantiate` resolves those, and makes the dataclasses.
"""

from __future__ import annotations

import dataclasses
import os
import re
import typing
from collections.abc import Mapping
from typing import Any

import yaml
from omegaconf import AnyNode, DictConfig, ListConfig

from taskdata.config.nodes import node_of, omegaconf_errors, tree_of
from taskdata.config.schema import (
    MISSING,
    ComponentConfig,
    Key,
    TypedTree,
    check_values,
    choices_of,
    config_class_for,
    join,
    keys_of,
    not_a_choice,
    union_members,
    without_none,
)
from taskdata.config.sources import Scalar, as_group, has_interpolation, place_of, text_of
from taskdata.errors import ConfigError, blame, excerpt, suggest, summarise
from taskdata.registry import OWN_COMPONENT, Registry

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_WANTED = {int: "a whole number", float: "a number", bool: "true or false"}
_NOT_FINITE = re.compile(r"\.(?=inf$|nan$)", re.IGNORECASE)  # YAML writes .inf and .nan.


def parse_config(schema: type, given: Mapping[str, Any], path: str) -> Any:
    """A checked instance of the dataclass `schema`. `path` is its key, for errors."""
    return instantiate(complete(schema, tree_of(given), path), path)


def component_config(registry: Registry, given: Any, path: str, name: str | None = None) -> Any:
    """`parse_config` for the component that `given` names, or else `name`."""
    return instantiate(complete_component(registry, tree_of(given), path, name), path)


def as_dataclasses(cfg: Any, path: str) -> Any:
    """A config from a user's code as dataclasses: a part of `load_config`'s, or one made by hand.

    One made by hand gets its paths as text, and its dicts as the dataclasses meant.
    """
    if isinstance(cfg, DictConfig):
        return _checked(_from_node(cfg, path), path)
    if not dataclasses.is_dataclass(cfg) or isinstance(cfg, type):
        return cfg
    changes = {}
    for name, key in keys_of(type(cfg)).items():
        value = new = getattr(cfg, name)
        key_path = join(path, name)
        if isinstance(value, os.PathLike) and str in (key.hint, *typing.get_args(key.hint)):
            new = os.fspath(value)
        elif isinstance(value, list | tuple) and list[str] in typing.get_args(key.hint):
            new = list(map(os.fspath, value))
        elif dataclasses.is_dataclass(key.hint) and isinstance(value, dict | str):
            new = instantiate(_convert_key(key, tree_of(value), key_path), key_path)
        elif dataclasses.is_dataclass(key.hint):
            new = as_dataclasses(value, key_path)
        if new is not value:
            changes[name] = new
    return dataclasses.replace(cfg, **changes) if changes else cfg


def complete(schema: Any, given: Mapping[str, Any], path: str, defaults: Any = None) -> TypedTree:
    """`given`, typed and laid over `defaults`, which are by default those of `schema`."""
    keys, tree = keys_of(schema), TypedTree(schema, defaults or _defaults(schema))
    if issubclass(schema, ComponentConfig) and not isinstance(given, TypedTree):
        with blame(path):
            given = schema.with_implied_keys(given)
    for name, value in {**given, **{n: v for n, v in tree.items() if n not in given}}.items():
        key_path = join(path, name)
        if name not in keys:
            unknown, nearest = join(path, excerpt(name)), _suggest_key(name, schema, path)
            raise ConfigError(f'{place_of(value)}unknown key "{unknown}". {nearest}')
        key = keys[name]
        if value is None and not key.optional:
            if not dataclasses.is_dataclass(key.hint) and typing.get_origin(key.hint) is not dict:
                raise ConfigError(f"{key_path} needs a value. Give one, or leave the key out.")
            value = tree[name]  # A group left empty in YAML.
        tree[name] = _convert_key(key, value, key_path, tree[name])
    return tree


def complete_component(registry: Registry, given: Any, path: str, name: str | None) -> TypedTree:
    """A bare name stands for `{_name: name}`."""
    if isinstance(given, TypedTree):
        return complete(given.schema, given, path)
    given = _mapping(as_group(given), path)
    if given.get("_name") is not None:
        name = text_of(given["_name"])
    if name is None:
        raise ConfigError(
            f"{path}._name is missing: say which {registry.kind} this is. "
            f"{suggest('', registry.names())} {OWN_COMPONENT}"
        )
    with blame(f"{place_of(given.get('_name'))}{path}._name"):
        schema = config_class_for(registry, name)
    return complete(schema, {**given, "_name": name}, path)


def resolve(tree: TypedTree, path: str = "", group: str = "") -> TypedTree:
    """`tree` with its interpolations resolved, or else that one group of a run's."""
    if not has_interpolation(wanted := tree[group] if group else tree):
        return wanted
    with omegaconf_errors(path):
        node = node_of(tree)
        return _from_node(node[group] if group else node, path or group)


def instantiate(tree: TypedTree, path: str = "", group: str = "") -> Any:
    """What `resolve` gives, as checked dataclasses."""
    return _checked(resolve(tree, path, group), path or group)


def convert(hint: Any, value: Any, path: str, default: Any = None) -> Any:
    """Text as it was typed, or a value of Python's, as the type `hint`."""
    hint, optional = without_none(hint)
    if value is None and not optional:
        raise ConfigError(f"{path} needs a value. Give one.")
    if isinstance(value, Scalar) and "${" in value.text:
        with omegaconf_errors(place_of(value) + path):
            AnyNode(value.text)  # Checks its syntax, while its place is known.
        return value.text
    if value is None or (isinstance(value, str) and (value == MISSING or "${" in value)):
        return value
    hint = _member_for(hint, value)
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(value, TypedTree) and hint in (Any, *value.schema.__mro__):
        return complete(value.schema, value, path)
    if dataclasses.is_dataclass(hint):  # Its default may differ from that of its class.
        default = default if isinstance(default, TypedTree) else _defaults(hint)
        return complete(default.schema, _mapping(value, path), path, default)
    if origin is dict or (hint is Any and isinstance(value, dict)):
        name_hint, member = members or (Any, Any)
        return {
            convert(name_hint, name, path): convert(member, entry, join(path, name))
            for name, entry in _mapping(value, path).items()
        }
    if origin in (list, tuple) or (hint is Any and isinstance(value, list)):
        items = value if isinstance(value, list | tuple) else [value]
        if origin is not tuple or not members or members[-1] is Ellipsis:
            members = (members[0] if members else Any,) * len(items)
        if len(members) != len(items):
            raise ConfigError(f"{place_of(value)}{path}: expected a list of {len(members)} values.")
        converted = [convert(*pair, path) for pair in zip(members, items, strict=True)]
        return tuple(converted) if origin is tuple else converted
    if members and not (union_members(hint) or choices_of(hint)):
        raise ConfigError(f"{path}: a key cannot be a {hint}. Declare it as a list, tuple or dict.")
    if isinstance(value, dict | list):
        raise ConfigError(
            f"{place_of(value)}{path} takes one value, not a list or keys. "
            "If the brackets are part of it, put it in quotes."
        )
    return _convert_scalar(hint, value, place_of(value) + path)


def parse_flag(value: Any) -> bool | None:
    """Whether a given flag or number is on. None if that is not yet known."""
    text = text_of(value).strip().lower()
    try:
        return bool(float(text))
    except ValueError:
        return _BOOLEANS.get(text)


def _defaults(schema: Any) -> TypedTree:
    tree = TypedTree(schema, {})
    for name in keys_of(schema):
        field = schema.__dataclass_fields__[name]
        if dataclasses.is_dataclass(factory := field.default_factory):
            tree[name] = _defaults(factory)
        elif callable(factory):
            tree[name] = tree_of(field.default_factory())
        else:
            tree[name] = MISSING if field.default is dataclasses.MISSING else tree_of(field.default)
    return tree


def _convert_key(key: Key, value: Any, path: str, default: Any = None) -> Any:
    if value is None:
        return None
    if key.registry is None:
        return convert(key.hint, value, path, default)
    if typing.get_origin(key.hint) is not dict:
        return complete_component(key.registry, value, path, key.name)
    entries = _mapping(value, path)
    known = key.registry.names() if entries else []
    return {
        name: complete_component(
            key.registry, entry, join(path, name), name if name in known else None
        )
        for name, entry in entries.items()
        if entry is not None
    }


def _member_for(hint: Any, value: Any) -> Any:
    """Of a union such as `str | list[str]`, the one member that `value` can be meant as."""

    def shape(kind: Any) -> Any:
        kind = typing.get_origin(kind) or kind
        return {dict: dict, TypedTree: dict, list: list, tuple: list}.get(kind)

    fitting = [member for member in union_members(hint) if shape(member) is shape(type(value))]
    return fitting[0] if len(fitting) == 1 or (fitting and shape(type(value))) else hint


def _convert_scalar(hint: Any, value: Any, where: str) -> Any:
    kinds = union_members(hint) or (hint,)
    if type(value) in kinds:
        return value
    if kinds[0] is bool and len(kinds) == 2 and choices_of(kinds[1]):  # A flag with more settings.
        flag = _BOOLEANS.get(_spell(value).strip().lower())
        choices = typing.Literal[False, True, kinds[1]]  # type: ignore[valid-type]
        return _parse_text(choices, _spell(value), where) if flag is None else flag
    if hint in _WANTED or choices_of(hint):
        return _parse_text(hint, _spell(value), where)
    if isinstance(value, Scalar):
        is_text = [k for k in kinds if not typing.get_origin(k)] == [str]
        is_text |= isinstance(hint, type) and hint is not Any
        value = value.text if value.quoted or is_text else _guess(value.text)
    if hint is Any or type(value) in kinds or any(map(choices_of, kinds)):
        return value
    with omegaconf_errors(where):  # It knows paths, enums and unions.
        return ListConfig([value], element_type=hint)[0]


def _parse_text(hint: Any, text: str, where: str) -> Any:
    if hint not in _WANTED:
        choices = {_spell(choice): choice for choice in choices_of(hint)}
        if text not in choices:
            raise not_a_choice(where, text, choices)
        return choices[text]
    try:
        if hint is bool:
            return _BOOLEANS[text.strip().lower()]
        return float(_NOT_FINITE.sub("", text)) if hint is float else _whole_number(text)
    except (KeyError, ValueError):
        raise ConfigError(f'{where}: expected {_WANTED[hint]}, found "{excerpt(text)}".') from None


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else text_of(value)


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


def _mapping(value: Any, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{place_of(value)}{path} is a group. Set its keys, as {path}.KEY=VALUE.")
    return value


def _suggest_key(name: str, schema: type, path: str) -> str:
    """Compares last names only: a shared prefix would make every key look near."""
    keys = keys_of(schema)
    for group, key in keys.items():
        if dataclasses.is_dataclass(key.hint) and name in keys_of(key.hint) and name != "_name":
            return f'Did you mean "{join(path, group)}.{name}"?'
    return suggest(name, keys, prefix=join(path, ""))


def _from_node(node: DictConfig, path: str) -> Any:
    with omegaconf_errors(path):
        return convert(Any, tree_of(node), path)


def _checked(tree: Any, path: str) -> Any:
    cfg = _instance_of(tree, path)
    check_values(cfg, path)
    return cfg


def _instance_of(value: Any, path: str) -> Any:
    if isinstance(value, str) and value == MISSING:
        raise ConfigError(f"{path} has no default. Set it, as {path}=VALUE.")
    if type(value) in (list, tuple):
        return type(value)(_instance_of(item, path) for item in value)
    if not isinstance(value, TypedTree):
        is_dict = isinstance(value, dict)
        return {n: _instance_of(v, join(path, n)) for n, v in value.items()} if is_dict else value
    late = {field.name for field in dataclasses.fields(value.schema) if not field.init}
    entries = _instance_of({n: v for n, v in value.items() if n not in late or v != MISSING}, path)
    try:
        instance = value.schema(**{n: entry for n, entry in entries.items() if n not in late})
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:  # From a plugin's own __post_init__.
        raise ConfigError(f"{path or 'The config'}: {summarise(error)}.") from error
    for name in entries.keys() & late:
        setattr(instance, name, entries[name])
    return instance
