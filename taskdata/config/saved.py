"""A config that a run has saved. It is data, so it imports nothing and computes nothing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from taskdata.config.load import config_from
from taskdata.config.nodes import tree_of
from taskdata.config.schema import as_plain
from taskdata.config.secrets import FROM_ENVIRONMENT
from taskdata.config.sources import Tree, has_interpolation, leaves, read_file, text_of
from taskdata.config.typed import component_config
from taskdata.errors import StateError, blame
from taskdata.registry import Registry, stored_names


def read_saved_config(path: Path) -> Tree:
    saved = read_file(path)
    with blame(str(path)), stored_names():
        for key, value in leaves(saved):
            # A run saves every value resolved, but for a secret that is one variable.
            if "${" in text_of(value) and not FROM_ENVIRONMENT.fullmatch(text_of(value)):
                raise StateError(f"{key} holds an interpolation. Write its value there.")
        config_from(saved)
    return saved


def as_saved(cfg: Any) -> Any:
    """A component's config as it comes back from JSON."""
    return json.loads(json.dumps(as_plain(tree_of(cfg)), default=str))


def saved_component(registry: Registry, saved: Any, path: str, name: str | None = None) -> Any:
    """The config that `as_saved` gave. Call this within `stored_names`."""
    if has_interpolation(saved):  # It could read the environment.
        raise StateError(f"its {path} holds an interpolation, which is never resolved.")
    return component_config(registry, saved, path, name)
