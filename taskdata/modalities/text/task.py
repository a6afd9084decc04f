"""Pretraining on text."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from taskdata.config.typed import conformed
from taskdata.modalities import Modality
from taskdata.modalities.corpus_task import CorpusTask
from taskdata.modalities.masking import MaskSettings
from taskdata.modalities.text.corpus import choose_dictionary
from taskdata.modalities.text.dataset import TextConfig, TextDataset
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.registry import register_task
from taskdata.tasks.config import TaskConfig

logger = logging.getLogger(__name__)


@dataclass
class MaskedLMConfig(TextConfig, TaskConfig):
    pass


@register_task("masked_lm", dataclass=MaskedLMConfig)
class MaskedLMTask(CorpusTask):
    """Blocks of tokens. Without limits, a batch holds 4,096 tokens."""

    modality = Modality.TEXT
    default_model = "masked_lm"

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        cfg = conformed(task_cfg, self.context.key) or self.cfg
        if cfg.skip_masking is None:
            is_subtask = self.context.earlier_subtasks is not None
            model_masks = getattr(self.context.model, "draws_masks", False)
            cfg = replace(cfg, skip_masking=is_subtask or model_masks)
        if cfg.mask_whole_words and cfg.skip_masking and cfg.precompute_mask_config is None:
            cfg = replace(cfg, precompute_mask_config=MaskSettings())  # The model knows no words.
        cfg, name = self._dataset_arguments(cfg, split)
        self.datasets[split] = TextDataset(cfg, name, self.dictionary)

    @cached_property
    def dictionary(self) -> Dictionary:
        # Text sub-tasks share an embedding, so raw text takes the dictionary of the first.
        texts = (t for t in self.context.earlier_subtasks or () if isinstance(t, MaskedLMTask))
        shared = next((task.dictionary for task in texts), None)
        cfg, _ = self.context.own_split(self.cfg, "train")
        dictionary = choose_dictionary(cfg, shared)
        if dictionary is shared:
            logger.info("%s: using the dictionary of the first text sub-task", self.context.key)
        return dictionary

    @property
    def source_dictionary(self) -> Dictionary:
        return self.dictionary

    @property
    def target_dictionary(self) -> Dictionary:
        return self.dictionary

    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample
