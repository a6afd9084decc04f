"""OmegaConf: it resolves a bounded number of interpolations, and `load_config` returns its node."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from taskdata.config.schema import MISSING, Key, TypedTree, keys_of
from taskdata.config.sources import Scalar, text_of, value_at
from taskdata.errors import ConfigError

# OmegaConf copies each node that it is handed, at every level. Ours are made for the purpose.
_NO_COPIES = "no_deepcopy_set_nodes"
_SCALARS = (int, float, str, bytes, Path, enum.Enum)
MAX_INTERPOLATIONS = 5_000
_CHARACTERS_EACH = 1_000  # A longer value counts as several.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]*)")


def node_of(value: Any) -> Any:
    """`value` with a node in place of each `TypedTree`."""
    if not isinstance(value, TypedTree):
        return _map_entries(node_of, value)
    node = copy.deepcopy(_empty_node(value.schema))  # Quicker, and a blend has one for each corpus.
    node._set_flag(_NO_COPIES, True)
    for name, entry in value.items():
        node[name] = node_of(entry)
    node._set_flag(_NO_COPIES, None)
    return node


def tree_of(value: Any) -> Any:
    """`value` with a `TypedTree` in place of each dataclass. A node's interpolations resolve."""
    if isinstance(value, DictConfig):
        schema: Any = OmegaConf.get_type(value)
        is_typed = dataclasses.is_dataclass(schema)
        entries = {
            name: MISSING if OmegaConf.is_missing(value, name) else tree_of(value[name])
            for name in value
            if not is_typed or name in keys_of(schema)  # `open_dict` lets a user add their own.
        }
        return TypedTree(schema, entries) if is_typed else entries
    if OmegaConf.is_config(value):
        return (list if isinstance(value, ListConfig) else tuple)(map(tree_of, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Scalar):
        names = keys_of(type(value))
        return TypedTree(type(value), {name: tree_of(getattr(value, name)) for name in names})
    return _map_entries(tree_of, value)


def _map_entries(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {name: function(entry) for name, entry in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


@contextmanager
def omegaconf_errors(path: str) -> Iterator[None]:
    """Raises them as ours."""
    try:
        yield
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{path or error.full_key}: {cause.rstrip('.')}.") from None


@functools.cache
def _empty_node(schema: type) -> Any:
    """With its type, `${oc.env:STEPS}` reads as a number, and an assignment is checked at once."""
    fields = [(name, _simple_hint(key)) for name, key in keys_of(schema).items()]
    node = OmegaConf.structured(dataclasses.make_dataclass(schema.__name__, fields))
    node._metadata.object_type = schema
    return node


def _simple_hint(key: Key) -> Any:
    """The key's type if that is a scalar, or a container of scalars. Otherwise `Any`.

    OmegaConf 2.3, which Hydra 1.3 needs, refuses `Literal` and unions that hold containers. So
    whatever comes back from a node is converted again.
    """
    hint, origin = key.hint, typing.get_origin(key.hint)
    items = set(typing.get_args(hint)) - {Ellipsis} if origin in (list, tuple, dict) else {hint}
    if not all(isinstance(item, type) and issubclass(item, _SCALARS) for item in items):
        return Any
    if origin is tuple:  # Its length is checked later, with a better message.
        hint = tuple[items.pop() if len(items) == 1 else Any, ...]  # type: ignore[misc]
    return hint | None if key.optional else hint


def require_bounded(tree: Mapping[str, Any]) -> None:
    """Follows each reference as OmegaConf will, but only so many: they can double at each step."""
    steps = 0
    # Each value with its key, and the key whose interpolation led to it.
    waiting: list[tuple[Any, tuple[str, ...], str]] = [(tree, (), "")]
    while waiting:
        value, key, origin = waiting.pop()
        if isinstance(value, Mapping | list):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            waiting += [(entry, (*key, str(name)), origin) for name, entry in entries]
            steps += len(value) if origin else 0
        else:
            text = text_of(value)
            steps += len(text) // _CHARACTERS_EACH if origin else 0
            references = _REFERENCE.findall(text)
            steps += len(references)
            origin = origin or ".".join(key)
            for dots, path in references[:MAX_INTERPOLATIONS]:
                target = (*key[: -len(dots)], *re.findall(r"[\w-]+", path))
                with suppress(LookupError):  # A default, or a resolver.
                    waiting += [(value_at(tree, target), target, origin)] if target else []
        if steps > MAX_INTERPOLATIONS:
            raise ConfigError(
                f"{origin}: a config may resolve {MAX_INTERPOLATIONS:,} interpolations. "
                "Look for ${...} values that repeat or refer to each other."
            )
