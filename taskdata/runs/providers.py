"""Who provided a saved model's components, so that a missing plugin can be named."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from taskdata.config.schema import keys_of
from taskdata.errors import PluginError, StateError
from taskdata.registry import MODELS, REGISTRIES, Registry, stored_names

_DISTRIBUTION = re.compile(r"[A-Za-z0-9][\w.-]*")


def providers_of(model_cfg: Any) -> list[dict[str, str]]:
    """A record of the model and of each component in its config, to be saved beside it."""
    return [
        {"kind": registry.kind, "name": name, "provider": by.name, "version": by.version}
        for registry, name in _components(model_cfg, MODELS)
        for by in [registry.get(name).provider]
    ]


@contextmanager
def saved_components(state: Mapping[str, Any]) -> Iterator[None]:
    """Build a saved model in this. It imports installed plugins, and nothing that a file names."""
    try:
        records = {
            (str(each["kind"]), str(each["name"])): (str(each["provider"]), str(each["version"]))
            for each in state.get("providers", [])
        }
    except (KeyError, TypeError):
        raise StateError("its list of providers is damaged. Use another checkpoint.") from None
    for registry in REGISTRIES:
        for (kind, name), (provider, version) in records.items():
            if kind == registry.kind and ":" not in name and not registry.has(name):
                raise PluginError(f'it needs the {kind} "{name}" {_how_to_get(provider, version)}')
    with stored_names({key: provider for key, (provider, _) in records.items()}):
        yield


def _components(value: Any, registry: Registry | None) -> Iterator[tuple[Registry, str]]:
    if isinstance(value, Mapping):
        for entry in value.values():
            yield from _components(entry, registry)
    elif dataclasses.is_dataclass(value):
        if registry and (name := getattr(value, "_name", None)):
            yield registry, name
        for name, key in keys_of(type(value)).items():
            yield from _components(getattr(value, name), key.registry)


def _how_to_get(provider: str, version: str) -> str:
    if version and _DISTRIBUTION.fullmatch(provider):
        # No command to paste: on an index, the name of a private package may be a stranger's.
        return f"from {provider} {version}. Install that package."
    if provider == "__main__":
        return "that the training script registered. Register it here too."
    return f"from the module {provider}. Import that first, or pass its file as --user-dir."
