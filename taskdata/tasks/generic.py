"""The task for a registered dataset that needs no task of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from taskdata.config.schema import ComponentConfig, build_component, component
from taskdata.errors import ConfigError
from taskdata.registry import DATASETS, register_task
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskConfig


@dataclass
class GenericConfig(TaskConfig):
    dataset: ComponentConfig | None = component(
        DATASETS, None, "A registered dataset with its keys, as {_name: NAME, ...}."
    )

    def check(self) -> None:
        if self.data is not None:
            raise ConfigError("data belongs to the dataset here. Set dataset.data instead.")
        if self.dataset is None:
            raise ConfigError("dataset is missing. Set dataset._name to a registered dataset.")


@register_task("generic", dataclass=GenericConfig)
class GenericTask(Task):
    """Loads a registered dataset."""

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        cfg, name = self.context.own_split((task_cfg or self.cfg).dataset, split)
        self.datasets[split] = build_component(DATASETS, cfg, name)

    @property
    def supported_modalities(self) -> list[str]:
        dataset = DATASETS.get(self.cfg.dataset._name)
        mode = getattr(dataset.cls, "mode", None)
        return [mode if isinstance(mode, str) else dataset.name]
