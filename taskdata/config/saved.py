"""A config as it is saved or printed: it holds no secrets, imports nothing and computes nothing."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from taskdata.addresses import HIDDEN, public_setting
from taskdata.config.groups import RunConfig
from taskdata.config.load import config_from
from taskdata.config.nodes import tree_of
from taskdata.config.parsing import component_config, resolve
from taskdata.config.schema import as_plain
from taskdata.config.sources import Tree, has_interpolation, leaves, read_file, text_of
from taskdata.errors import StateError, blame
from taskdata.registry import Registry, stored_names

# Any option could be a secret, so only those that are known not to be are shown.
_HARMLESS = frozenset(
    {"addressing_style", "endpoint_url", "host", "port", "profile", "project", "region_name"}
    | {"signature_version", "verify"}
)
_STEPPING = ("optimizer", "lr_scheduler")
FROM_ENVIRONMENT = re.compile(r"\$\{oc\.env:\w+\}")
_SECRET_NAME = re.compile("key|secret|token|pass|auth|user", re.IGNORECASE)


def public_yaml(cfg: RunConfig, group: str = "") -> str:
    """The config, or one group, with interpolations resolved but for those that fetch a secret."""
    written = cfg.written[group] if group else cfg.written
    return OmegaConf.to_yaml(_public(as_plain(resolve(cfg.written, group=group)), written, ()))


def secret_values(options: Mapping[str, Any]) -> list[str]:
    """Those that are long enough to be looked for in other people's messages."""
    found = (str(v) for key, v in leaves(options) if _is_secret(key.rpartition(".")[2], v))
    return [value for value in found if len(value) > 3]


def _public(value: Any, written: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        written = written if isinstance(written, dict) else {}
        return {key: _public(entry, written.get(key), (*path, key)) for key, entry in value.items()}
    if isinstance(value, list):
        return [_public(entry, None, path) for entry in value]
    if isinstance(value, os.PathLike):  # YAML would tag it as a Python object.
        value = os.fspath(value)
    is_option = ("storage", "options") in itertools.pairwise(path)
    shown = public_setting(value) if isinstance(value, str) else value
    if is_option and _is_secret(str(path[-1]), value):
        shown = HIDDEN
    return written if shown != value and FROM_ENVIRONMENT.fullmatch(str(written)) else shown


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or name in _HARMLESS:
        return False
    return not isinstance(value, (int, float)) or is_secret_name(name)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def read_saved_config(path: Path) -> Tree:
    """For what does not train, and so must not need the plugin of the run's optimizer."""
    saved = {name: keys for name, keys in read_file(path).items() if name not in _STEPPING}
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
