"""Joins clips of bytes into the normalised, padded batch that the encoder takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

import taskdata
from taskdata import setting


@dataclass
class ColourConfig:
    mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "Taken from red, green and blue, on a scale of 0 to 1."
    )
    std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225), "What they are then divided by.", above=0
    )


@taskdata.register_collator("video", dataclass=ColourConfig)
class VideoCollator(taskdata.Collator):
    """For samples whose `source` is uint8 RGB of (frames, height, width, 3).

    Other keys are stacked if they are numbers, and otherwise listed.
    """

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        clips = [np.asarray(sample["source"]) for sample in samples]
        for clip in clips:
            if clip.dtype != np.uint8 or clip.shape[1:] != (*clips[0].shape[1:3], 3):
                raise taskdata.DataError(
                    f'"source" is {clip.dtype} of {clip.shape}. Give uint8 of '
                    "(frames, height, width, 3), at one height and width."
                )
        mean, std = (np.array(v, np.float32)[:, None, None] for v in (self.cfg.mean, self.cfg.std))
        lengths = np.array([len(clip) for clip in clips])
        source = np.zeros((len(clips), lengths.max(), 3, *clips[0].shape[1:3]), np.float32)
        for row, clip in zip(source, clips, strict=True):
            frames = np.multiply(clip.transpose(0, 3, 1, 2), 1 / (255 * std), out=row[: len(clip)])
            frames -= mean / std
        inputs: dict[str, Any] = {"source": source}
        if lengths.min() < lengths.max():
            inputs["padding_mask"] = np.arange(lengths.max()) >= lengths[:, None]
        batch: dict[str, Any] = {"net_input": inputs, "ntokens": int(lengths.sum())}
        for key in [key for key in samples[0] if key != "source"]:
            values = [sample[key] for sample in samples]
            batch[key] = np.array(values) if isinstance(values[0], (Number, np.bool_)) else values
        return batch
