"""One sub-task's split: its dataset, and the samples that its config excludes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from taskdata.config.groups import StorageConfig
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, DataError, OutageError, blame
from taskdata.loading.collators import Collator, FunctionCollator, FunctionCollatorConfig
from taskdata.loading.dataset import Dataset
from taskdata.loading.plain import PlainDataset
from taskdata.registry import COLLATORS
from taskdata.tasks.config import TaskConfig
from taskdata.tasks.exclusions import Exclusion, Matches, match_entries, read_list
from taskdata.tasks.fairseq_hooks import own_hook, refuse_dataset_hooks, sizes_of
from taskdata.urls import public

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubtaskSplit:
    """One sub-task's split. `key` is where its config is."""

    name: str
    key: str
    dataset: Any
    mode: str
    ratio: float
    cfg: TaskConfig
    storage: StorageConfig | None
    #: The splits that the run names, and a way to any split of this sub-task.
    run_splits: tuple[str, ...]
    load_split: Callable[[str], Any]


def as_dataset(part: SubtaskSplit) -> Dataset:
    dataset = part.dataset
    if not isinstance(dataset, Dataset):
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise DataError(
                f"{type(dataset).__name__} is not a dataset. Give it __len__ and __getitem__."
            )
        dataset = PlainDataset(dataset, _collator(part), sizes_of(dataset))
    elif part.cfg.collator is not None:
        raise ConfigError(f"{part.key}.collator: this task makes whole batches itself. Remove it.")
    refuse_dataset_hooks(part.dataset, dataset.sizes)
    return dataset


def _collator(part: SubtaskSplit) -> Collator:
    if part.cfg.collator is None and (collater := own_hook(part.dataset, "collater")):
        return FunctionCollator(FunctionCollatorConfig(function=collater))
    return build_component(COLLATORS, part.cfg.collator or "default")


def listed_for(part: SubtaskSplit) -> dict[int, Exclusion]:
    if part.cfg.exclude is None:
        return {}
    with blame(f"{part.key}.exclude"):
        return read_list(part.cfg.exclude, getattr(part.cfg, "storage", None) or part.storage)


def match_list(part: SubtaskSplit, dataset: Dataset, split: str) -> Matches:
    def other_split(name: str) -> Dataset | None:
        try:
            other = as_dataset(replace(part, dataset=part.load_split(name)))
        except OutageError:
            raise
        except Exception:  # A plugin's task may say in any way that it has no such split.
            return None
        return other if len(other) else None

    entries = listed_for(part)
    if not entries or not len(dataset):
        return Matches({}, {})
    matches = match_entries(dataset, entries, split, part.run_splits, other_split)
    logger.log(
        logging.WARNING if matches.excluded else logging.INFO,
        '%s: excluded %d of %d samples in "%s", by %s',
        *(
            part.name,
            len(matches.excluded),
            len(dataset),
            split,
            public(str(part.cfg.exclude)),
        ),
    )
    return matches


def excluded_from(part: SubtaskSplit, dataset: Dataset, split: str) -> dict[int, Exclusion]:
    """An entry that matches nothing may be a slip, and then its sample would be trained on."""
    excluded, stale = match_list(part, dataset, split)
    for line, cause in stale.items():
        others = f" Nor do {len(stale) - 1:,} more lines match." if len(stale) > 1 else ""
        raise DataError(
            f"{part.key}.exclude: {public(str(part.cfg.exclude))}:{line}: {cause}{others} Mend or "
            'remove the line. If the data has changed, "taskdata check" writes the list anew.'
        )
    return excluded
