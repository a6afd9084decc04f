"""The splits that raw data has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from taskdata.errors import MissingSplitError
from taskdata.modalities.splits import CorpusConfig, Split

SPLITS = ("train", "valid", "test")
_Config = TypeVar("_Config", bound=CorpusConfig)


def find_splits(cfg: _Config, find: Callable[[_Config, str], Split]) -> dict[str, Split]:
    """Each whole, and under its usual name, whatever the config calls it."""
    found, whole = {}, replace(cfg, valid_fraction=0)
    names = {"train": cfg.train_split, "valid": cfg.valid_split}
    if "test" not in names.values():
        names["test"] = "test"
    for split, name in names.items():
        with suppress(MissingSplitError):
            found[split] = find(whole, name)
            found[split].voice_doubts()
    return found
