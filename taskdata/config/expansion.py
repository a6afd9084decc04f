"""Bounds the work of resolving interpolations, which can double at each step as aliases can."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from taskdata.config.sources import text_of
from taskdata.errors import ConfigError

MAX_INTERPOLATIONS = 5_000
_CHARACTERS_EACH = 1_000  # A longer value counts as several.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]*)")


def require_bounded(tree: Mapping[str, Any]) -> None:
    """Follows each reference as OmegaConf will, but only so many."""
    steps = 0
    # Each value with its key, and the key whose interpolation led to it.
    waiting: list[tuple[Any, tuple[str, ...], str]] = [(tree, (), "")]
    while waiting:
        value, key, origin = waiting.pop()
        if isinstance(value, Mapping | list):
            waiting += [(entry, (*key, name), origin) for name, entry in _entries(value).items()]
            steps += len(value) if origin else 0
        else:
            text = text_of(value)
            steps += len(text) // _CHARACTERS_EACH if origin else 0
            references = _REFERENCE.findall(text)
            steps += len(references)
            origin = origin or ".".join(key)
            for dots, path in references[:MAX_INTERPOLATIONS]:
                target = (*key[: -len(dots)], *re.findall(r"[\w-]+", path))
                with suppress(LookupError, TypeError, ValueError):  # A default, or a resolver.
                    waiting += [(_value_at(tree, target), target, origin)] if target else []
        if steps > MAX_INTERPOLATIONS:
            raise ConfigError(
                f"{origin}: a config may resolve {MAX_INTERPOLATIONS:,} interpolations. "
                "Look for ${...} values that repeat or refer to each other."
            )


def _entries(group: Mapping[str, Any] | list[Any]) -> Mapping[str, Any]:
    return group if isinstance(group, Mapping) else {str(n): item for n, item in enumerate(group)}


def _value_at(tree: Any, key: tuple[str, ...]) -> Any:
    for name in key:
        tree = tree[int(name) if isinstance(tree, list) else name]
    return tree
