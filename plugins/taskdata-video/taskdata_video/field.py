"""From a video to its clip, by the config alone: for the dataset, `check` and an export."""

from __future__ import annotations

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import taskdata
from taskdata import setting
from taskdata_video import decoding
from taskdata_video.collator import ColourConfig, VideoCollator

#: A path or a file's bytes.
Video = str | bytes
#: Where validation's clip is in time, from the top and from the left, each on a scale of 0 to 1.
MIDDLE = np.full(3, 0.5)

_FRAMES_INSPECTED, _SIDE_INSPECTED = 16, 32
_BLANK_LEVELS = 4  # Of 255. A codec leaves about this much noise in one flat colour.
_CROP_SHARE = 224 / 256  # Of the shorter side, as is the convention for Kinetics.


@dataclass
class TubeMaskSettings(taskdata.MaskSettings):
    patch_size: int | None = setting(None, "The side of a patch, in pixels.", at_least=1)
    tubelet_size: int | None = setting(None, "The frames that a patch spans.", at_least=1)


@dataclass
class VideoConfig(ColourConfig, taskdata.FileConfig):
    clip_frames: int = setting(16, "The frames in a clip, if the video has enough.", at_least=1)
    frame_rate: float = setting(8.0, "Frames per second in a clip.", above=0)
    input_size: int = setting(224, "The side of the square crops, in pixels.", at_least=1)
    flip_prob: float = setting(
        0.5, "The chance of a left-right flip in training.", at_least=0, at_most=1
    )
    precompute_mask_config: TubeMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )


class VideoField(taskdata.Field):
    saved_keys = ("clip_frames", "frame_rate", "input_size", "mean", "std")
    fault_kinds = ("blank",)

    def preprocess(self, inputs: list[Any], transform: Any) -> dict[str, np.ndarray]:
        if transform is not None:
            raise taskdata.ConfigError("Video takes no transform. Leave it out.")

        def middle_clip(video: bytes) -> dict[str, np.ndarray]:
            seconds = decoding.duration_of(io.BytesIO(video)) / decoding.MICROSECONDS
            return {"source": self.clip(video, seconds, MIDDLE)}

        return VideoCollator(self.cfg)(self.each_input(inputs, middle_clip))["net_input"]

    def frames_in(self, seconds: Any) -> Any:
        """At `frame_rate`, for a number or an array."""
        return np.maximum(np.rint(seconds * self.cfg.frame_rate), 1).astype(np.int64)

    def clip(self, video: Video, seconds: float, place: np.ndarray) -> np.ndarray:
        """Bytes of (frames, height, width, 3). `place` is as `MIDDLE`."""
        rate, size = self.cfg.frame_rate, self.cfg.input_size
        length = min(self.frames_in(seconds), self.cfg.clip_frames)
        times = place[0] * max(seconds - length / rate, 0) + np.arange(length) / rate
        crops = []
        for picture in _frames(video, times, round(size / _CROP_SHARE)):
            top, left = (place[1:] * (np.array(picture.shape[:2]) - size + 1)).astype(int)
            crops.append(picture[top : top + size, left : left + size])
        return np.stack(crops)

    def inspect(self, video: Video, seconds: float) -> taskdata.Inspection:
        """Decodes it to its end, since a clip may come from anywhere."""
        frames = _frames(video, np.linspace(0, seconds, _FRAMES_INSPECTED), _SIDE_INSPECTED)
        is_blank = np.ptp(np.vstack([f.reshape(-1, 3) for f in frames]), 0).max() <= _BLANK_LEVELS
        data = Path(video).read_bytes() if isinstance(video, str) else video
        fault = ("blank", "it shows one colour from start to end") if is_blank else None
        return taskdata.Inspection(hashlib.sha256(data).digest(), fault)


def _frames(video: Video, times: np.ndarray, side: int) -> list[np.ndarray]:
    source = video if isinstance(video, str) else io.BytesIO(video)
    return decoding.read_frames(source, times.tolist(), side)
