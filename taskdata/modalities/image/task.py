"""Pretraining on images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from taskdata.modalities import Modality
from taskdata.modalities.corpus_task import CorpusTask
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.image.field import ImageConfig
from taskdata.registry import register_task
from taskdata.tasks.config import TaskConfig


@dataclass
class MaeImagePretrainingConfig(ImageConfig, TaskConfig):
    pass


@register_task("mae_image_pretraining", dataclass=MaeImagePretrainingConfig)
class MaeImagePretrainingTask(CorpusTask):
    """Random crops of images, labelled by their folders. Without limits, a batch holds 16."""

    modality = Modality.IMAGE

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        self.datasets[split] = ImageDataset(*self._dataset_arguments(task_cfg, split))
