"""Pretraining on text."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from taskdata.config.typed import conformed
from taskdata.corpus.text_corpus import TextCorpus
from taskdata.errors import blame
from taskdata.modalities import Modality
from taskdata.modalities.corpus_task import CorpusTask
from taskdata.modalities.masking import MaskSettings
from taskdata.modalities.text.dataset import TextDataset
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import (
    counted_dictionary,
    given_dictionary,
    refuse_max_words,
)
from taskdata.modalities.text.field import TextConfig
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
            is_subtask = self.context.subtasks is not None
            cfg = replace(cfg, skip_masking=is_subtask or self.context.model_draws_masks)
        if cfg.mask_whole_words and cfg.skip_masking and cfg.precompute_mask_config is None:
            cfg = replace(cfg, precompute_mask_config=MaskSettings())  # The model knows no words.
        cfg, name = self._dataset_arguments(cfg, split)
        self.datasets[split] = TextDataset(cfg, name, self.dictionary)

    @cached_property
    def dictionary(self) -> Dictionary:
        """Text sub-tasks share an embedding, so all that are given no dictionary get the same."""
        if self._given_dictionary is not None:
            return self._given_dictionary
        tasks = (self.context.subtasks or {}).values()
        texts = [task for task in tasks if isinstance(task, MaskedLMTask)] or [self]
        for task in (task for task in texts if task._given_dictionary is not None):
            refuse_max_words(self.cfg)
            logger.info("%s: using the dictionary of %s", self.context.key, task.context.key)
            return task.dictionary
        if self is not texts[0]:
            return texts[0].dictionary
        return counted_dictionary([task._corpus() for task in texts])

    @cached_property
    def _given_dictionary(self) -> Dictionary | None:
        with blame(self.context.key) if self.context.subtasks else nullcontext():
            return given_dictionary(self._corpus())

    def _corpus(self) -> TextCorpus:
        return TextCorpus(self.context.own_split(self.cfg, "train")[0])

    @property
    def source_dictionary(self) -> Dictionary:
        return self.dictionary

    @property
    def target_dictionary(self) -> Dictionary:
        return self.dictionary

    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample
