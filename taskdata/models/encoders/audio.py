"""Waveforms: strided convolutions make frames, and more convolutions tell their positions."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import setting
from taskdata.errors import DataError
from taskdata.modalities.audio.frames import (
    count_frames,
    parse_feature_encoder_spec,
    receptive_field,
)
from taskdata.models.convolution import ConvLayer, convolve
from taskdata.models.decoder import DecoderConfig
from taskdata.models.encoders.base import Encoder, EncoderConfig
from taskdata.models.transformer import linear
from taskdata.registry import register_encoder


@dataclass
class AudioEncoderConfig(EncoderConfig):
    mask_prob_adjust: float = 0.05
    use_alibi_encoder: bool = True
    decoder: DecoderConfig = field(default_factory=lambda: DecoderConfig(decoder_kernel=7))
    feature_encoder_spec: str = setting(
        "[(64, 80, 40)] + [(64, 3, 2)] * 2 + [(64, 2, 2)]",
        "The (channels, kernel, stride) of each convolution that makes frames.",
    )
    conv_pos_depth: int = setting(2, "Convolutions that tell positions.", at_least=1)
    conv_pos_width: int = setting(30, "Their kernels' widths, added up.", at_least=1)
    conv_pos_groups: int = setting(4, "Groups in each.", at_least=1)

    def check(self) -> None:
        parse_feature_encoder_spec(self.feature_encoder_spec)


@register_encoder("audio", dataclass=AudioEncoderConfig)
class AudioEncoder(Encoder):
    cfg: AudioEncoderConfig

    def build_frontend(self, width: int) -> nn.Module:
        return WaveformFrontend(self.cfg.feature_encoder_spec, width)

    def build_positions(self, width: int) -> nn.Module:
        return ConvPositions(self.cfg, width)

    def count_positions(self, lengths: np.ndarray) -> np.ndarray:
        return count_frames(lengths, self.cfg.feature_encoder_spec)


class WaveformFrontend(nn.Module):
    def __init__(self, spec: str, width: int) -> None:
        super().__init__()
        self.shortest = receptive_field(spec)
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        inputs = 1
        for channels, kernel, stride in parse_feature_encoder_spec(spec):
            conv = nn.Conv2d(inputs, channels, (1, kernel), (1, stride), bias=False)
            nn.init.kaiming_normal_(conv.weight)
            self.convs.append(conv)
            self.norms.append(nn.LayerNorm(channels))
            inputs = channels
        self.norm = nn.LayerNorm(inputs)
        self.proj = linear(inputs, width)

    def forward(self, waveforms: torch.Tensor) -> torch.Tensor:
        if waveforms.ndim != 2 or not waveforms.is_floating_point():
            raise DataError(f"Audio is floats of (rows, samples), not {tuple(waveforms.shape)}.")
        x = F.pad(waveforms, (0, max(self.shortest - waveforms.shape[1], 0)))[:, None, :, None]
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.gelu(norm(convolve(conv, x)))
        return self.proj(self.norm(x[:, 0]))


class ConvPositions(nn.ModuleList):
    def __init__(self, cfg: AudioEncoderConfig, width: int) -> None:
        kernel = max(3, cfg.conv_pos_width // cfg.conv_pos_depth)
        layers = range(cfg.conv_pos_depth)
        super().__init__(ConvLayer(width, width, kernel, cfg.conv_pos_groups, None) for _ in layers)

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        for layer in self:
            x = layer(x, padding)
        return x
