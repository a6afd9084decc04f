"""Bounds the work of resolving interpolations, which can double at each step as aliases can."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from taskdata.config.sources import text_of, value_at
from taskdata.errors import ConfigError

MAX_INTERPOLATIONS = 5_000
_CHARACTERS_EACH = 1_000  # A longer value counts as several.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]*)")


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
