"""Post-norm transformer blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError


def rate(default: float, help: str) -> float:
    return setting(default, help, at_least=0, below=1)


@dataclass
class TransformerConfig(ComponentConfig):
    embed_dim: int = setting(96, "The width of the transformer.", at_least=4, at_most=1 << 16)
    depth: int = setting(4, "The number of shared blocks.", at_least=1, at_most=1024)
    num_heads: int = setting(4, "Attention heads.", at_least=1)
    mlp_ratio: float = setting(4.0, "The MLP's width, in widths.", above=0, at_most=64)
    norm_eps: float = setting(1e-5, "The epsilon of the blocks' layer norms.", above=0)
    encoder_dropout: float = rate(0.0, "Dropout after attention.")
    attention_dropout: float = rate(0.0, "Dropout of attention weights.")
    activation_dropout: float = rate(0.0, "Dropout inside the MLP.")
    post_mlp_drop: float = rate(0.0, "Dropout after the MLP.")
    layerdrop: float = rate(0.0, "The chance that an update skips a block.")
    seed: int | None = setting(None, "Picks the blocks to skip. By default common.seed.")

    def check(self) -> None:
        if self.embed_dim % self.num_heads:
            raise ConfigError(
                f"embed_dim ({self.embed_dim}) must be a multiple of num_heads ({self.num_heads})."
            )


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer that starts as BERT's do."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.cfg = cfg
        width, hidden = cfg.embed_dim, int(cfg.embed_dim * cfg.mlp_ratio)
        self.qkv = linear(width, 3 * width)
        self.proj = linear(width, width)
        self.norm1 = nn.LayerNorm(width, cfg.norm_eps)
        self.fc1 = linear(width, hidden)
        self.fc2 = linear(hidden, width)
        self.norm2 = nn.LayerNorm(width, cfg.norm_eps)

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The block's output, and its MLP's, from which data2vec makes targets."""
        cfg, training = self.cfg, self.training
        heads = self.qkv(x).unflatten(-1, (3, cfg.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        attended = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if bias is None else bias.to(query.dtype),
            dropout_p=cfg.attention_dropout if training else 0.0,
        )
        attended = self.proj(attended.transpose(1, 2).flatten(2))
        x = self.norm1(x + F.dropout(attended, cfg.encoder_dropout, training))
        mlp = self.fc2(F.dropout(F.gelu(self.fc1(x)), cfg.activation_dropout, training))
        return self.norm2(x + F.dropout(mlp, cfg.post_mlp_drop, training)), mlp


class Blocks(nn.ModuleList):
    def __init__(self, cfg: TransformerConfig, depth: int, layerdrop: float, name: str) -> None:
        super().__init__(Block(cfg) for _ in range(depth))
        self.layerdrop = layerdrop
        self.key = keys.derive(cfg.seed or 0, "layerdrop", name)

    def forward(
        self, x: torch.Tensor, bias: torch.Tensor | None, update: int = 0
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The last block's output, and the MLP output of each block that ran."""
        skipped = np.zeros(len(self), bool)
        if self.training and self.layerdrop:
            # Keyed by update alone: FSDP's ranks must all call the same blocks.
            update_key = keys.derive_each(self.key, np.array([update]))
            skipped = keys.uniform(update_key, len(self), "skip")[0] < self.layerdrop
        mlp_outputs = []
        for block, skip in zip(self, skipped, strict=True):
            if not skip:
                x, mlp = block(x, bias)
                mlp_outputs.append(mlp)
        return x, mlp_outputs


def padding_bias(padding: torch.Tensor | None) -> torch.Tensor | None:
    """What to add to attention scores so that no position attends to padding."""
    if padding is None:
        return None
    bias = torch.zeros(padding.shape, device=padding.device)
    return bias.masked_fill(padding, -torch.inf)[:, None, None, :]
