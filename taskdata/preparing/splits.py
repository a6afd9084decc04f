"""The splits that a folder of raw data has."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from taskdata.errors import MissingSplitError
from taskdata.modalities.splits import CorpusConfig, Split, find_split

SPLITS = ("train", "valid", "test")


def find_splits(cfg: CorpusConfig, suffixes: Sequence[str] = ()) -> dict[str, Split]:
    found = {}
    for split in SPLITS:
        with suppress(MissingSplitError):
            found[split] = find_split(cfg, split, suffixes)
            found[split].voice_doubts()
    return found
