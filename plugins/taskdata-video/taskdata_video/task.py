"""Pretraining on video."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import taskdata
from taskdata_video.dataset import VideoDataset
from taskdata_video.field import TubeMaskSettings, VideoConfig


@dataclass
class VideoPretrainingConfig(VideoConfig, taskdata.TaskConfig):
    pass


@taskdata.register_task("video_pretraining", dataclass=VideoPretrainingConfig)
class VideoPretrainingTask(taskdata.Task):
    """A random clip of each video, labelled by its folder. Without limits, a batch holds 4."""

    modality = "video"

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        cfg = type(self)(task_cfg).cfg if task_cfg else self.cfg  # It may be a config's node.
        if (masks := cfg.precompute_mask_config) is not None:
            cfg = replace(cfg, precompute_mask_config=_completed(masks, self.context.model))
        self.datasets[split] = VideoDataset(*self.context.own_split(cfg, split))


def _completed(masks: TubeMaskSettings, model: Any) -> TubeMaskSettings:
    """With the keys left out taken from the model's video encoder, or else from the model."""
    from taskdata_video.encoder import VideoEncoderConfig  # Late, since it imports torch.

    encoder = getattr(model, "modalities", {}).get("video") or VideoEncoderConfig()
    for source in (encoder, model):
        gaps = [key for key, value in vars(masks).items() if value is None]
        masks = replace(masks, **{key: getattr(source, key, None) for key in gaps})
    return masks
