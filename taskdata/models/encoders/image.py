"""Images: square patches, with fixed positions and a CLS token."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from taskdata.config.schema import setting
from taskdata.errors import DataError
from taskdata.modalities.image.dataset import patch_grid
from taskdata.models.base import required
from taskdata.models.encoders.base import Encoder, EncoderConfig, sinusoids
from taskdata.models.transformer import linear
from taskdata.registry import register_encoder


@dataclass
class ImageEncoderConfig(EncoderConfig):
    mask_prob: float = 0.8
    mask_length: int = 3
    mask_prob_adjust: float = 0.07
    inverse_mask: bool = True
    layer_norm_targets: bool = True
    cls_loss: float = 0.01
    num_extra_tokens: int = 1
    ema_local_encoder: bool = True
    patch_size: int = setting(16, "The side of a patch, in pixels.", at_least=1)
    embed_dim: int | None = setting(
        None, "A patch's width, if a linear layer is to take it to the model's.", at_least=1
    )
    input_size: int | None = setting(None, "Taken from the task.", at_least=1)


@register_encoder("image", dataclass=ImageEncoderConfig)
class ImageEncoder(Encoder):
    cfg: ImageEncoderConfig

    def build_frontend(self, width: int) -> nn.Module:
        return PatchFrontend(self.cfg.patch_size, self.grid(), self.cfg.embed_dim or width, width)

    def build_positions(self, width: int) -> nn.Module:
        return GridPositions(self.grid(), width)

    def grid(self) -> tuple[int, int]:
        return patch_grid(required(self.cfg, "input_size"), self.cfg.patch_size)


class PatchFrontend(nn.Module):
    def __init__(self, patch_size: int, grid: tuple[int, int], inner: int, width: int) -> None:
        super().__init__()
        self.shape = (3, grid[0] * patch_size, grid[1] * patch_size)
        self.proj = nn.Conv2d(3, inner, patch_size, patch_size)
        self.resize = nn.Identity() if inner == width else linear(inner, width)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[1:] != self.shape:
            raise DataError(
                f"This model takes a batch of images of {self.shape}, not {tuple(images.shape)}. "
                "Resize them."
            )
        if not images.is_floating_point():
            raise DataError(
                f"This model takes normalised images, not {images.dtype}. Under dtype=uint8, pass "
                "all of the batch's net_input, which has pixel_mean and pixel_std."
            )
        return self.resize(self.proj(images).flatten(2).transpose(1, 2))


class GridPositions(nn.Module):
    """Half of the channels tell the column, and half the row."""

    def __init__(self, grid: tuple[int, int], width: int) -> None:
        super().__init__()
        places = torch.arange(grid[0] * grid[1])
        halves = (
            sinusoids(places % grid[1], width // 2),
            sinusoids(places // grid[1], -(-width // 2)),
        )
        self.register_buffer("table", torch.cat(halves, dim=1), persistent=False)

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        return self.get_buffer("table")
