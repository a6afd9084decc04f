"""Waveforms: strided convolutions make frames, and more convolutions tell their positions."""

from __future__ import annotations

import itertools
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
from taskdata.models.convolution import ConvBlock, DecoderConfig, convolve
from taskdata.models.encoders.base import Encoder, EncoderConfig
from taskdata.models.transformer import linear
from taskdata.registry import register_encoder


@dataclass
class AudioEncoderConfig(EncoderConfig):
    mask_length: int = 3  # A word lasts about 20 frames.
    mask_prob_adjust: float = 0.05
    ema_local_encoder: bool = True
    use_alibi_encoder: bool = True
    decoder: DecoderConfig = field(default_factory=lambda: DecoderConfig(decoder_kernel=7))
    feature_encoder_spec: str = setting(
        "[(40, 320, 160, 'mel'), (96, 2, 2)]",
        "The (channels, kernel, stride) of each convolution that makes frames. With 'mel', the "
        "first is a fixed log-mel filter bank.",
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
        layers = parse_feature_encoder_spec(spec)
        self.first = first = layers[0]
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        self.mel = LogMel(first.kernel, first.channels) if first.kind == "mel" else None
        if self.mel is None:
            # With one input channel, a convolution is a linear layer over windows.
            self.convs.append(nn.Linear(first.kernel, first.channels, bias=False))
            self.norms.append(nn.LayerNorm(first.channels))
        for before, (channels, kernel, stride, _) in itertools.pairwise(layers):
            self.convs.append(
                nn.Conv2d(before.channels, channels, (1, kernel), (1, stride), bias=False)
            )
            self.norms.append(nn.LayerNorm(channels))
        for weight in self.convs.parameters():
            nn.init.kaiming_normal_(weight)
        self.norm = nn.LayerNorm(layers[-1].channels)
        self.proj = linear(layers[-1].channels, width)

    def forward(self, waveforms: torch.Tensor) -> torch.Tensor:
        if waveforms.ndim != 2 or not waveforms.is_floating_point():
            raise DataError(f"Audio is floats of (rows, samples), not {tuple(waveforms.shape)}.")
        x = F.pad(waveforms, (0, max(self.shortest - waveforms.shape[1], 0)))
        x = x.unfold(1, self.first.kernel, self.first.stride)[:, None]
        if self.mel is not None:
            x = self.mel(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.gelu(norm(conv(x) if isinstance(conv, nn.Linear) else convolve(conv, x)))
        return self.proj(self.norm(x[:, 0]))


class LogMel(nn.Module):
    """Blind to phase. A learned first layer takes far longer than a CPU's run to become so."""

    def __init__(self, window: int, bands: int) -> None:
        super().__init__()
        mels = torch.log1p(torch.linspace(0, 8000, window // 2 + 1) / 700)  # As if at 16 kHz.
        places = mels[:, None] / mels[-1] * (bands + 1)
        triangles = (1 - (places - torch.arange(1, bands + 1)).abs()).clamp_min(0)
        self.register_buffer("filters", triangles / window, persistent=False)
        self.register_buffer("taper", torch.hann_window(window), persistent=False)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        spectra = torch.view_as_real(torch.fft.rfft(windows * self.get_buffer("taper")))
        energies = spectra.square().sum(dim=-1) @ self.get_buffer("filters")
        return torch.log10(energies + 1e-4) + 1.5  # About zero for normalised speech.


class ConvPositions(nn.ModuleList):
    def __init__(self, cfg: AudioEncoderConfig, width: int) -> None:
        kernel = max(3, cfg.conv_pos_width // cfg.conv_pos_depth)
        layers = range(cfg.conv_pos_depth)
        super().__init__(ConvBlock(width, width, kernel, cfg.conv_pos_groups, None) for _ in layers)

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        for layer in self:
            x = layer(x, padding)
        return x
