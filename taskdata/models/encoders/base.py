"""The base of modality encoders. A new modality needs only a front end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import ComponentConfig, setting
from taskdata.modalities.masking import MASK_METHOD_HELP, MaskMethod, draw_masks
from taskdata.models.convolution import Decoder, DecoderConfig
from taskdata.models.positions import ArrayLike, Visible, lengths_of, padding_of, zero_at
from taskdata.models.transformer import (
    BlockStack,
    TransformerConfig,
    call_module,
    padding_bias,
    rate,
    shared_bias,
)


@dataclass
class EncoderConfig(ComponentConfig):
    """The keys that every encoder has, under `model.modalities.MODE`. Derive yours from it."""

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
    """Connects a modality to the shared transformer of `data2vec_multi`.

    Register it under the `mode` of its batches. It needs only `build_frontend`, and gets positions,
    masks and a decoder for free.

    Args:
        cfg: Its config, which derives from `EncoderConfig`. It is kept as `self.cfg`.
        shared: The model's config, which has `embed_dim` among others.

    Example:
        >>> @taskdata.register_encoder("series")
        ... class SeriesEncoder(taskdata.Encoder):
        ...     def build_frontend(self, width):
        ...         return nn.Linear(3, width)  # A source has the shape (rows, steps, 3).
    """

    #: The config of a subclass that is registered without one of its own.
    config_class: ClassVar[type] = EncoderConfig

    def __init__(self, cfg: Any, shared: TransformerConfig) -> None:
        super().__init__()
        self.cfg = cfg
        width = shared.embed_dim
        self.frontend = self.build_frontend(width)
        self.context = ContextEncoder(cfg, shared, self.build_positions(width), self.needs_norm())
        self.decoder = Decoder(cfg.decoder, width, cfg.mask_noise_std, self.grid())

    @abstractmethod
    def build_frontend(self, width: int) -> nn.Module:
        """Builds the layers that turn raw input into features. `__init__` calls it.

        Args:
            width: The transformer's width.

        Returns:
            A module from a batch's `source` to features of the shape (rows, positions, width).
        """

    def build_positions(self, width: int) -> nn.Module | None:
        """A module from features and their padding to what is added to tell positions apart."""
        return SinusoidalPositions()

    def count_positions(self, lengths: np.ndarray) -> np.ndarray:
        """Says how the front end changes lengths. Override it if it strides or pools.

        Args:
            lengths: The unpadded length of each row of `source`.

        Returns:
            How many positions the front end makes of each row. By default they are `lengths`.
        """
        return lengths

    def grid(self) -> tuple[int, int] | None:
        """Says whether positions form a picture, so that masks and the decoder are 2-D.

        A row may hold several grids, as a clip does frames. The decoder then works on each alone,
        and you must override `draw_masks`.

        Returns:
            The (height, width) that the positions form row by row, or None for a sequence.
        """
        return None

    def draw_masks(self, sample_keys: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        """Draws the masks of a batch that brings none. By default it follows its config.

        Args:
            sample_keys: A key for each sample, from which all randomness must come.
            lengths: Each sample's number of positions, without its padding.
            width: The number of positions in a padded row.

        Returns:
            The masks, in the form that `taskdata.draw_masks` gives.
        """
        return draw_masks(sample_keys, lengths, width, self.cfg, self.grid())

    def needs_norm(self) -> bool:
        """Whether features are normalised once positions are added."""
        return True


def run_frontend(
    encoder: Encoder, source: torch.Tensor, padding_mask: ArrayLike | None, recompute: bool = False
) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
    """The source with its padding zeroed, its features, and how many of those each row has."""
    source = source.float() if source.dtype == torch.float64 else source  # NumPy's default.
    # A second run would move a batch norm's statistics again.
    recompute = recompute and not any(
        getattr(module, "track_running_stats", False) for module in encoder.frontend.modules()
    )
    if padding_mask is None:
        features = call_module(encoder.frontend, source, recompute=recompute)
        return source, features, np.full(len(source), features.shape[1])
    lengths = lengths_of(source, padding_mask)
    if (padding := padding_of(lengths, source.shape[1], source.device)) is not None:
        source = source.masked_fill(padding.view(*padding.shape, *[1] * (source.ndim - 2)), 0)
    features = call_module(encoder.frontend, source, recompute=recompute)
    return source, features, encoder.count_positions(lengths)


class SinusoidalPositions(nn.Module):
    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        return sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2])


def sinusoids(places: torch.Tensor, channels: int) -> torch.Tensor:
    """Sines, then cosines, of each place at falling frequencies."""
    half = (channels + 1) // 2
    angles = places[:, None] * 10_000 ** (-torch.arange(half, device=places.device) / half)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :channels]


class ContextEncoder(nn.Module):
    """Takes features up to the shared blocks: positions, dropping, CLS tokens, its own blocks."""

    def __init__(
        self,
        cfg: EncoderConfig,
        shared: TransformerConfig,
        positions: nn.Module | None,
        has_norm: bool,
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.positions = positions
        self.extra_tokens = None
        if cfg.num_extra_tokens:
            self.extra_tokens = nn.Parameter(torch.randn(1, cfg.num_extra_tokens, shared.embed_dim))
            if cfg.init_extra_token_zero:
                nn.init.zeros_(self.extra_tokens[:, 0])
        self.alibi_scale = None
        if cfg.use_alibi_encoder:
            scales = shared.num_heads if cfg.learned_alibi_scale_per_head else 1
            self.alibi_scale = nn.Parameter(torch.ones(scales), cfg.learned_alibi_scale)
            self.register_buffer("slopes", alibi_slopes(shared.num_heads), persistent=False)
        self.norm = nn.LayerNorm(shared.embed_dim, shared.norm_eps) if has_norm else nn.Identity()
        self.prenet = BlockStack(shared, cfg.prenet_depth, cfg.prenet_layerdrop, str(cfg._name))

    def forward(
        self,
        x: torch.Tensor,
        padding: torch.Tensor | None,
        visible: Visible | None = None,
        update: int = 0,
        runs_prenet: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The input of the next blocks, and the bias of their attention scores."""
        x = zero_at(x, visible.hidden if visible else padding)
        if self.positions is not None:
            x = x + self.positions(x, padding)
        places = torch.arange(x.shape[1], device=x.device)[None]
        if visible:
            places, padding = visible.positions, visible.padding
            x = x.gather(1, places.unsqueeze(-1).expand(-1, -1, x.shape[-1]))
        extra = self.cfg.num_extra_tokens
        if self.extra_tokens is not None:
            x = torch.cat([self.extra_tokens.expand(len(x), -1, -1), x], dim=1)
        bias = padding_bias(None if padding is None else F.pad(padding, (extra, 0)))
        if self.alibi_scale is not None:
            distances = (places[:, :, None] - places[:, None, :]).abs().float()
            slopes = -self.get_buffer("slopes") * self.alibi_scale.clamp_min(0)
            alibi = slopes[:, None, None] * F.pad(distances, (extra, 0, extra, 0))[:, None]
            bias = alibi if bias is None else alibi + bias
        bias = shared_bias(bias)
        x = F.dropout(self.norm(x), self.cfg.prenet_dropout, self.training)
        return self.prenet(x, bias, update)[0] if runs_prenet else x, bias


def alibi_slopes(heads: int) -> torch.Tensor:
    """Press et al. (2022): a geometric series, topped up from the next finer one."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return 2 ** (-4 * torch.tensor(steps) / whole)
