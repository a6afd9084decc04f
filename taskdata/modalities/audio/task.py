"""Pretraining on speech."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from taskdata.modalities import Modality
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.audio.field import AudioConfig
from taskdata.modalities.corpus_task import CorpusTask
from taskdata.registry import register_task
from taskdata.tasks.config import TaskConfig


@dataclass
class AudioPretrainingConfig(AudioConfig, TaskConfig):
    pass


@register_task("audio_pretraining", dataclass=AudioPretrainingConfig)
class AudioPretrainingTask(CorpusTask):
    """Waveforms of like length. Without limits, a batch holds 1,000,000 audio samples."""

    modality = Modality.AUDIO

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        self.datasets[split] = AudioDataset(*self._dataset_arguments(task_cfg, split))
