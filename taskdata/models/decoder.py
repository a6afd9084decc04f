"""The convolutional decoder, which predicts the teacher's targets at masked positions."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import setting
from taskdata.models.convolution import ConvLayer
from taskdata.models.positions import Visible
from taskdata.models.transformer import rate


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
            ConvLayer(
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
