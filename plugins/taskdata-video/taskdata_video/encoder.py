"""Video for data2vec: patches of a few frames each, told apart by their time, row and column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import taskdata
from taskdata import setting
from taskdata_video import tubes


@dataclass
class VideoEncoderConfig(taskdata.EncoderConfig):
    mask_prob: float = 0.8
    mask_length: int = 1
    layer_norm_targets: bool = True
    ema_local_encoder: bool = True
    patch_size: int = setting(16, "The side of a patch, in pixels.", at_least=1)
    tubelet_size: int = setting(2, "The frames that a patch spans.", at_least=1)
    input_size: int | None = setting(None, "Taken from the task.", at_least=1)


@taskdata.register_encoder("video", dataclass=VideoEncoderConfig)
class VideoEncoder(taskdata.Encoder):
    """Takes clips of (frames, 3, input_size, input_size)."""

    cfg: VideoEncoderConfig

    def build_frontend(self, width: int) -> nn.Module:
        return TubeletFrontend(self.cfg, width)

    def build_positions(self, width: int) -> nn.Module:
        return SpaceTimePositions(self._side)

    def count_positions(self, lengths: np.ndarray) -> np.ndarray:
        return tubes.count_positions(lengths, self._side, self.cfg.tubelet_size)

    def grid(self) -> tuple[int, int]:
        return self._side, self._side

    def draw_masks(self, sample_keys: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        return tubes.draw_tubes(sample_keys, lengths, width, self.cfg, self._side)

    @property
    def _side(self) -> int:
        if self.cfg.input_size is None:
            raise taskdata.ConfigError("input_size is not set, and the task does not give it.")
        return tubes.grid_side(self.cfg.input_size, self.cfg.patch_size)


class TubeletFrontend(nn.Module):
    def __init__(self, cfg: VideoEncoderConfig, width: int) -> None:
        super().__init__()
        self.frame_shape = (3, cfg.input_size, cfg.input_size)
        self.tubelet_size = cfg.tubelet_size
        # With a tubelet's frames as channels, this is a 3-D convolution at the speed of a 2-D one.
        self.proj = nn.Conv2d(3 * cfg.tubelet_size, width, cfg.patch_size, cfg.patch_size)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        if clips.shape[2:] != self.frame_shape:
            raise taskdata.DataError(
                f"This model takes a batch of clips whose frames are {self.frame_shape}, not "
                f"{tuple(clips.shape)}. Resize them."
            )
        clips = F.pad(clips, (0, 0, 0, 0, 0, 0, 0, -clips.shape[1] % self.tubelet_size))
        patches = self.proj(clips.reshape(-1, self.proj.in_channels, *clips.shape[3:]))
        return patches.permute(0, 2, 3, 1).reshape(len(clips), -1, self.proj.out_channels)


class SpaceTimePositions(nn.Module):
    """Sines and cosines. A third of the channels tell each of the time, the row and the column."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        places, side = torch.arange(x.shape[1], device=x.device), self.side
        axes = torch.stack([places // side**2, places // side % side, places % side], dim=1)
        steps = -(-x.shape[2] // 6)
        frequencies = 10_000 ** (-torch.arange(steps, device=x.device) / steps)
        angles = axes[:, None, :] * frequencies[:, None]
        return torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)[:, : x.shape[2]]
