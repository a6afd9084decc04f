"""Batches of clips, with one from each video."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

import taskdata
from taskdata import setting
from taskdata_video import decoding, tubes
from taskdata_video.collator import ColourConfig, VideoCollator
from taskdata_video.containers import EXTENSIONS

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


@taskdata.register_dataset("video", dataclass=VideoConfig)
class VideoDataset(taskdata.FileDataset):
    """A sample's size is the number of frames in its clip."""

    mode = "video"
    extensions = EXTENSIONS
    class_folders = True
    default_limits = replace(taskdata.Dataset.default_limits, batch_size=4)
    too_long_advice = "lower {key}.clip_frames"

    def __init__(self, cfg: VideoConfig, split: str) -> None:
        if masks := cfg.precompute_mask_config:
            gaps = {key for key, value in vars(masks).items() if value is None} - {"mask_method"}
            if gaps:
                raise taskdata.ConfigError(
                    f"precompute_mask_config lacks {', '.join(sorted(gaps))}, and there is no "
                    "model to take them from. Set them."
                )
            self._grid_side = tubes.grid_side(cfg.input_size, masks.patch_size or 0)
        super().__init__(cfg, split)
        self.sizes = self._clip_lengths(np.arange(len(self.headers)))
        self._collate = VideoCollator(cfg)

    @staticmethod
    def probe(source: str | BinaryIO) -> tuple[int]:
        return (decoding.duration_of(source),)

    def seconds(self, ids: np.ndarray) -> np.ndarray:
        """The length of each of these videos."""
        return self.headers[ids, 0] / decoding.MICROSECONDS

    def encoder_settings(self) -> dict[str, Any]:
        return {"input_size": self.cfg.input_size}

    def decode(self, index: int, source: str | BinaryIO) -> str | bytes:
        """A video stays encoded until its clip is known."""
        if decoding.duration_of(source) != self.headers[index, 0]:
            raise self.changed(index)
        if isinstance(source, str):
            return source
        source.seek(0)
        return source.read()

    def transform(self, loaded: list[str | bytes], draw: taskdata.Draw) -> dict[str, Any]:
        cfg, count = self.cfg, len(loaded)
        # Where the clip is in time, from the top and from the left, each on a scale of 0 to 1.
        places = draw.uniform(3, "clip") if draw.training else np.full((count, 3), 0.5)
        flips = draw.uniform(1, "flip")[:, 0] < (cfg.flip_prob if draw.training else 0)
        lengths = self._clip_lengths(draw.ids)
        starts = places[:, 0] * np.maximum(self.seconds(draw.ids) - lengths / cfg.frame_rate, 0)
        rows = zip(loaded, starts, lengths, places[:, 1:], flips, strict=True)

        def next_clip(index: int) -> dict[str, np.ndarray]:
            video, start, length, corner, flip = next(rows)
            clip = self._clip(video, start + np.arange(length) / cfg.frame_rate, corner)
            return {"source": clip[:, :, ::-1] if flip else clip}

        batch = self._collate(self.each_file(draw.ids, next_clip))
        if masks := cfg.precompute_mask_config:
            positions = tubes.count_positions(lengths, self._grid_side, masks.tubelet_size or 0)
            batch["net_input"]["precomputed_mask"] = tubes.draw_tubes(
                draw.keys, positions, positions.max(), masks, self._grid_side
            )
        return {**batch, **self.targets(draw.ids)}

    def _clip_lengths(self, ids: np.ndarray) -> np.ndarray:
        frames = np.rint(self.seconds(ids) * self.cfg.frame_rate)
        return np.clip(frames, 1, self.cfg.clip_frames).astype(np.int64)

    def _clip(self, video: str | bytes, times: np.ndarray, corner: np.ndarray) -> np.ndarray:
        size = self.cfg.input_size
        source = video if isinstance(video, str) else io.BytesIO(video)
        crops = []
        for picture in decoding.read_frames(source, times.tolist(), round(size / _CROP_SHARE)):
            top, left = (corner * (np.array(picture.shape[:2]) - size + 1)).astype(int)
            crops.append(picture[top : top + size, left : left + size])
        return np.stack(crops)
