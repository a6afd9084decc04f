"""A config that a run has saved. It is data, so it imports nothing and computes nothing."""

from __future__ import annotations

from pathlib import Path

from taskdata.config.load import config_from
from taskdata.config.secrets import FROM_ENVIRONMENT
from taskdata.config.sources import Tree, leaves, read_file, text_of
from taskdata.errors import StateError, blame
from taskdata.registry import stored_names


def read_saved_config(path: Path) -> Tree:
    saved = read_file(path)
    with blame(str(path)), stored_names():
        for key, value in leaves(saved):
            # A run saves every value resolved, but for a secret that is one variable.
            if "${" in text_of(value) and not FROM_ENVIRONMENT.fullmatch(text_of(value)):
                raise StateError(f"{key} holds an interpolation. Write its value there.")
        config_from(saved)
    return saved
