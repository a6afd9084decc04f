"""Batches of clips, with one from each video."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np

import taskdata
from taskdata_video import decoding, tubes
from taskdata_video.collator import VideoCollator
from taskdata_video.containers import EXTENSIONS
from taskdata_video.field import MIDDLE, Video, VideoConfig, VideoField


@taskdata.register_dataset("video", dataclass=VideoConfig)
class VideoDataset(taskdata.FileDataset):
    """A sample's size is the number of frames in its clip."""

    mode = "video"
    extensions = EXTENSIONS
    class_folders = True
    field_class = VideoField
    default_limits = taskdata.Limits(batch_size=4)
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
        self._field, self._collate = VideoField(cfg), VideoCollator(cfg)
        self.sizes = self._frame_counts(np.arange(len(self.headers)))[1]

    @staticmethod
    def probe(source: str | BinaryIO) -> tuple[int]:
        return (decoding.duration_of(source),)

    def seconds(self, ids: np.ndarray) -> np.ndarray:
        """The length of each of these videos."""
        return self.headers[ids, 0] / decoding.MICROSECONDS

    def encoder_settings(self) -> dict[str, Any]:
        return {"input_size": self.cfg.input_size}

    def decode(self, index: int, source: str | BinaryIO) -> Video:
        """A video stays encoded until its clip is known."""
        if decoding.duration_of(source) != self.headers[index, 0]:
            raise self.changed(index)
        if isinstance(source, str):
            return source
        source.seek(0)
        return source.read()

    def transform(self, loaded: list[Video], draw: taskdata.Draw) -> dict[str, Any]:
        places = draw.uniform(3, "clip") if draw.training else [MIDDLE] * len(loaded)
        flips = draw.uniform(1, "flip")[:, 0] < (self.cfg.flip_prob if draw.training else 0)
        rows = zip(loaded, self.seconds(draw.ids), places, flips, strict=True)

        def next_clip(index: int) -> dict[str, np.ndarray]:
            video, seconds, place, flip = next(rows)
            clip = self._field.clip(video, seconds, place)
            return {"source": clip[:, :, ::-1] if flip else clip}

        batch = self._collate(self.each_file(draw.ids, next_clip))
        if masks := self.cfg.precompute_mask_config:
            lengths = self._frame_counts(draw.ids)[1]
            positions = tubes.count_positions(lengths, self._grid_side, masks.tubelet_size or 0)
            batch["net_input"]["precomputed_mask"] = tubes.draw_tubes(
                draw.keys, positions, positions.max(), masks, self._grid_side
            )
        return {**batch, **self.targets(draw.ids)}

    def inspect_samples(self, draw: taskdata.Draw) -> list[taskdata.Inspection]:
        videos = zip(self.load(draw.ids), self.seconds(draw.ids), strict=True)
        return self.each_file(draw.ids, lambda index: self._field.inspect(*next(videos)))

    def describe_lengths(self) -> taskdata.Lengths:
        return taskdata.Lengths(
            "seconds",
            self.seconds,
            limit=("clip_frames", self.cfg.clip_frames / self.cfg.frame_rate),
            sizes_per_second=self.cfg.frame_rate,
            crop=lambda ids, bounds: self._frame_counts(ids),
        )

    def _frame_counts(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In each of these videos, and in its clip."""
        frames = self._field.frames_in(self.seconds(ids))
        return frames, np.minimum(frames, self.cfg.clip_frames)
