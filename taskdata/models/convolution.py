"""Convolutions over (rows, positions, channels), and the decoder that is made of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import setting
from taskdata.errors import ConfigError
from taskdata.models.positions import Visible, zero_at
from taskdata.models.transformer import rate


def convolve(conv: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """On (rows, height, width, channels). That is channels-last, so nothing is copied."""
    x = x.permute(0, 3, 1, 2)
    if conv.groups == x.shape[1] and x.is_cpu and torch.is_autocast_enabled("cpu"):
        x = x.contiguous()  # With AVX-512, oneDNN's depthwise bf16 kernel hangs on channels-last.
    return conv(x).permute(0, 2, 3, 1)


class ConvBlock(nn.Module):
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


@dataclass
class DecoderConfig:
    decoder_dim: int | None = setting(None, "Its width. By default embed_dim.", at_least=1)
    decoder_groups: int = setting(4, "Groups in each convolution.", at_least=1)
    decoder_kernel: int = setting(5, "The side of each kernel.", at_least=1)
    decoder_layers: int = setting(2, "The number of convolutions.", at_least=1)
    decoder_residual: bool = setting(True, "Add each layer's input to its output.")
    input_dropout: float = rate(0.0, "Dropout of the student's output.")
    projection_layers: int = setting(1, "Linear layers at the end.", at_least=1)
    projection_ratio: float = setting(2.0, "Their inner width, in decoder widths.", above=0)


class Decoder(nn.Module):
    def __init__(
        self, cfg: DecoderConfig, width: int, noise_std: float, grid: tuple[int, int] | None
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.noise_std = noise_std
        inner = cfg.decoder_dim or width
        self.layers = nn.ModuleList(
            ConvBlock(
                inner if number else width, inner, cfg.decoder_kernel, cfg.decoder_groups, grid
            )
            for number in range(cfg.decoder_layers)
        )
        self.proj = nn.Sequential()
        hidden = int(inner * cfg.projection_ratio)
        for _ in range(cfg.projection_layers - 1):
            self.proj.extend([nn.Linear(inner, hidden), nn.GELU()])
            inner = hidden
        self.proj.append(nn.Linear(inner, width))

    def forward(
        self, x: torch.Tensor, visible: Visible, padding: torch.Tensor | None, wanted: torch.Tensor
    ) -> torch.Tensor:
        """Predictions at the flat positions `wanted`, from the student's outputs `x`."""
        x = F.dropout(x, self.cfg.input_dropout, self.training)
        placed = x.new_zeros(*visible.hidden.shape, x.shape[-1])
        placed = placed.scatter(1, visible.positions.unsqueeze(-1).expand_as(x), x)
        # Without noise in evaluation, a validation loss depends on nothing but data and masks.
        noisy = self.training and self.noise_std
        noise = torch.randn_like(placed) * self.noise_std if noisy else placed.new_zeros(())
        x = torch.where(visible.hidden.unsqueeze(-1), noise, placed)
        for layer in self.layers:
            output = layer(x, padding)
            x = output + x if self.cfg.decoder_residual and output.shape == x.shape else output
        return self.proj(x.flatten(0, 1).index_select(0, wanted))
