"""Convolutions over (rows, positions, channels), the layout that the rest of the model uses."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from taskdata.errors import ConfigError
from taskdata.models.positions import zero_at


def convolve(conv: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """On (rows, height, width, channels). That is channels-last, so nothing is copied."""
    x = x.permute(0, 3, 1, 2)
    if conv.groups == x.shape[1] and x.is_cpu and torch.is_autocast_enabled("cpu"):
        x = x.contiguous()  # With AVX-512, oneDNN's depthwise bf16 kernel hangs on channels-last.
    return conv(x).permute(0, 2, 3, 1)


class ConvLayer(nn.Module):
    """Keeps the number of positions, and ends with a weightless layer norm and GELU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, groups: int, grid: tuple[int, int] | None
    ) -> None:
        super().__init__()
        if inputs % groups or outputs % groups:
            raise ConfigError(
                f"a convolution from {inputs} to {outputs} channels cannot have {groups} groups. "
                "Make embed_dim and decoder_dim multiples of decoder_groups and conv_pos_groups."
            )
        height = kernel if grid else 1
        padding = height // 2, kernel // 2
        self.conv = nn.Conv2d(inputs, outputs, (height, kernel), padding=padding, groups=groups)
        self.grid = grid

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        height, width = self.grid or (1, x.shape[1])
        # Padding must look like the zeros past the end of an unpadded row.
        grids = zero_at(x, padding).reshape(-1, height, width, x.shape[-1])  # A row may be several.
        grids = convolve(self.conv, grids)[:, :height, :width]  # An even kernel gives one too many.
        x = grids.reshape(len(x), -1, grids.shape[-1])
        return F.gelu(F.layer_norm(x, x.shape[-1:]))
