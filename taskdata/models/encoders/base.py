"""The base of modality encoders. A new modality needs only a front end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from taskdata.config.schema import ComponentConfig, setting
from taskdata.modalities.masking import MASK_METHOD_HELP, MaskMethod, draw_masks
from taskdata.models.decoder import Decoder, DecoderConfig
from taskdata.models.encoders.context import Context
from taskdata.models.transformer import TransformerConfig, rate


@dataclass
class EncoderConfig(ComponentConfig):
    mask_prob: float = setting(0.5, "The share of positions masked.", above=0, below=1)
    mask_length: int = setting(5, "The side of a span or block.", at_least=1)
    mask_prob_adjust: float = setting(
        0.0, "Draw blocks for this much more, since they overlap.", at_least=0, at_most=1
    )
    inverse_mask: bool = setting(False, "The blocks are what stays visible.")
    mask_method: MaskMethod = setting("blocks", MASK_METHOD_HELP)
    mask_noise_std: float = setting(0.01, "The decoder's noise at masked positions.", at_least=0)
    clone_batch: int | None = setting(
        None, "Overrides model.clone_batch.", at_least=1, at_most=1024
    )
    average_top_k_layers: int | None = setting(
        None, "Overrides model.average_top_k_layers.", at_least=1
    )
    instance_norm_target_layer: bool = setting(True, "Normalise each layer over positions.")
    layer_norm_target_layer: bool = setting(False, "Normalise each layer over channels.")
    layer_norm_targets: bool = setting(False, "Normalise the layers' mean over channels.")
    instance_norm_targets: bool = setting(False, "Normalise the layers' mean over positions.")
    loss_beta: float = setting(0.0, "Above 0, a smooth L1 loss with this beta.", at_least=0)
    loss_scale: float | None = setting(
        None, "Multiplies the loss. By default 1/sqrt(embed_dim).", above=0
    )
    cls_loss: float = setting(0.0, "The weight of the CLS token's loss.", at_least=0)
    num_extra_tokens: int = setting(0, "Learned tokens put first. The last is CLS.", at_least=0)
    init_extra_token_zero: bool = setting(False, "The first of them starts at zero.")
    ema_local_encoder: bool = setting(False, "The teacher has a front end of its own.")
    prenet_depth: int = setting(0, "Blocks of its own before the shared ones.", at_least=0)
    prenet_dropout: float = rate(0.0, "Dropout before those.")
    prenet_layerdrop: float = rate(0.0, "The chance that an update skips one of those.")
    use_alibi_encoder: bool = setting(False, "Lower attention scores with distance (ALiBi).")
    learned_alibi_scale: bool = setting(False, "Learn a scale for ALiBi's slopes.")
    learned_alibi_scale_per_head: bool = setting(True, "Each head has a scale of its own.")
    decoder: DecoderConfig = setting(DecoderConfig, "The convolutional decoder.")


class Encoder(nn.Module, ABC):
    config_class: ClassVar[type] = EncoderConfig

    def __init__(self, cfg: Any, shared: TransformerConfig) -> None:
        super().__init__()
        self.cfg = cfg
        width = shared.embed_dim
        self.frontend = self.build_frontend(width)
        self.context = Context(cfg, shared, self.build_positions(width), self.needs_norm())
        self.decoder = Decoder(cfg.decoder, width, cfg.mask_noise_std, self.grid())

    @abstractmethod
    def build_frontend(self, width: int) -> nn.Module:
        """A module from a batch's `source` to features of (rows, positions, width)."""

    def build_positions(self, width: int) -> nn.Module | None:
        """A module from features and their padding to what is added to tell positions apart."""
        return SinusoidalPositions()

    def count_positions(self, lengths: np.ndarray) -> np.ndarray:
        """How many positions the front end makes of sources with these unpadded lengths."""
        return lengths

    def grid(self) -> tuple[int, int] | None:
        """The (height, width) that positions form, row by row, if masks are to be 2-D.

        A row may be several grids, as a clip's frames are. The decoder then works on each alone,
        and `draw_masks` must be your own.
        """
        return None

    def draw_masks(self, sample_keys: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        """The masks of a batch that brings none, in the form that `taskdata.draw_masks` gives."""
        return draw_masks(sample_keys, lengths, width, self.cfg, self.grid())

    def needs_norm(self) -> bool:
        """Whether features are normalised once positions are added."""
        return True


class SinusoidalPositions(nn.Module):
    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        return sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2])


def sinusoids(places: torch.Tensor, channels: int) -> torch.Tensor:
    """Sines, then cosines, of each place at falling frequencies."""
    half = (channels + 1) // 2
    angles = places[:, None] * 10_000 ** (-torch.arange(half, device=places.device) / half)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :channels]
