"""What the three built-in tasks have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from taskdata.modalities.masking import complete_from_model
from taskdata.tasks.base import Task


class CorpusTask(Task):
    def _dataset_config(self, task_cfg: Any) -> Any:
        """The config to load with, its mask settings completed from the model's."""
        cfg = task_cfg or self.cfg
        if cfg.precompute_mask_config is None:
            return cfg
        mode = str(self.modality)
        masks = complete_from_model(cfg.precompute_mask_config, self.context.model, mode)
        return replace(cfg, precompute_mask_config=masks)
