"""The splits that raw data has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from taskdata.corpus.config import CorpusConfig
from taskdata.corpus.splits.names import TEST, TRAIN, VALID
from taskdata.errors import MissingSplitError

_Split = TypeVar("_Split")


def open_splits(cfg: CorpusConfig, open_split: Callable[[str], _Split]) -> dict[str, _Split]:
    """Each under its usual name, whatever the config calls it."""
    found, names = {}, {TRAIN: cfg.train_split, VALID: cfg.valid_split}
    if TEST not in names.values():
        names[TEST] = TEST
    for split, name in names.items():
        with suppress(MissingSplitError):
            found[split] = open_split(name)
    return found
