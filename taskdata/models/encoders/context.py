"""Takes a modality's features up to the shared blocks: positions, dropping, CLS tokens, prenet."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional as F

from taskdata.models.positions import Visible, zero_at
from taskdata.models.transformer import Blocks, TransformerConfig, padding_bias, shared_bias

if TYPE_CHECKING:
    from taskdata.models.encoders.base import EncoderConfig


class Context(nn.Module):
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
        self.prenet = Blocks(shared, cfg.prenet_depth, cfg.prenet_layerdrop, str(cfg._name))

    def forward(
        self,
        x: torch.Tensor,
        padding: torch.Tensor | None,
        visible: Visible | None = None,
        update: int = 0,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The input of the shared blocks, and the bias of their attention scores."""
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
        return self.prenet(x, bias, update)[0], bias


def alibi_slopes(heads: int) -> torch.Tensor:
    """Press et al. (2022): a geometric series, topped up from the next finer one."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return 2 ** (-4 * torch.tensor(steps) / whole)
