"""One sub-task's split: its dataset, and the samples that its config excludes."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from taskdata.config.groups import StorageConfig
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, blame, hide_secrets
from taskdata.loading.dataset import Dataset
from taskdata.loading.plain import PlainDataset
from taskdata.registry import COLLATORS
from taskdata.tasks.config import TaskConfig
from taskdata.tasks.exclusions import Entry, find_excluded, read_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One sub-task's split. `key` is where its config is."""

    name: str
    key: str
    dataset: Any
    mode: str
    ratio: float
    cfg: TaskConfig
    storage: StorageConfig | None = None


def as_dataset(part: Part) -> Dataset:
    if not isinstance(part.dataset, Dataset):
        return PlainDataset(
            part.dataset, build_component(COLLATORS, part.cfg.collator or "default")
        )
    if part.cfg.collator is not None:
        raise ConfigError(f"{part.key}.collator: this task makes whole batches itself. Remove it.")
    return part.dataset


def listed_for(part: Part) -> dict[int, Entry]:
    if part.cfg.exclude is None:
        return {}
    with blame(f"{part.key}.exclude"):
        return read_list(part.cfg.exclude, getattr(part.cfg, "storage", None) or part.storage)


def excluded_from(part: Part, dataset: Dataset, split: str) -> dict[int, Entry]:
    if part.cfg.exclude is None:
        return {}
    entries = listed_for(part)
    address = hide_secrets(part.cfg.exclude)
    excluded = find_excluded(dataset, entries, split, address) if len(dataset) else {}
    logger.log(
        logging.WARNING if excluded else logging.INFO,
        '%s: excluded %d of %d samples in "%s", by %s',
        *(part.name, len(excluded), len(dataset), split, address),
    )
    return excluded
