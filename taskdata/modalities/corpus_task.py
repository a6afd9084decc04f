"""What the three built-in tasks have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from taskdata.config.typed import conformed
from taskdata.modalities.masking import complete_from_model
from taskdata.tasks.base import Task


class CorpusTask(Task):
    def _dataset_arguments(self, task_cfg: Any, split: str) -> tuple[Any, str]:
        """The config to load with, completed from the run's, and the data's name for the split."""
        cfg = conformed(task_cfg, self.context.key) or self.cfg
        if (masks := cfg.precompute_mask_config) is not None:
            masks = complete_from_model(masks, self.context.model, str(self.modality))
        return self.context.own_split(replace(cfg, precompute_mask_config=masks), split)
