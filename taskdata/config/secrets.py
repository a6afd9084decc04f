"""Keeps keys and signed queries out of every config that is printed or saved."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from taskdata.config.groups import RunConfig
from taskdata.config.schema import as_plain
from taskdata.config.sources import leaves
from taskdata.config.typed import resolve
from taskdata.urls import HIDDEN, public_setting

# Any option could be a secret, so only those that are known not to be are shown.
_HARMLESS = frozenset(
    {"addressing_style", "endpoint_url", "host", "port", "profile", "project", "region_name"}
    | {"signature_version", "verify"}
)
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
    return not isinstance(value, (int, float)) or bool(_SECRET_NAME.search(name))
