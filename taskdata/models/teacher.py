"""The teacher: a moving average of the student, whose upper layers are the targets."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional as F

from taskdata.models.encoders.base import Encoder, EncoderConfig
from taskdata.models.positions import mean_over_positions, zero_at
from taskdata.models.transformer import BlockStack
from taskdata.optim.on_shards import shards_of

_EPSILON = 1e-5


class Teacher(nn.Module):
    def __init__(self, encoders: Mapping[str, Encoder], blocks: BlockStack) -> None:
        super().__init__()
        self.blocks = copy.deepcopy(blocks)
        self.contexts, self.frontends = nn.ModuleDict(), nn.ModuleDict()
        for mode, encoder in encoders.items():
            self.contexts[mode] = copy.deepcopy(encoder.context)
            if encoder.cfg.ema_local_encoder:
                self.frontends[mode] = copy.deepcopy(encoder.frontend)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Teacher:
        return super().train(False)  # Targets never have dropout.

    @torch.no_grad()
    def forward(
        self,
        mode: str,
        cfg: EncoderConfig,
        source: torch.Tensor,
        student_features: torch.Tensor,
        padding: torch.Tensor | None,
    ) -> torch.Tensor:
        """Float32 targets for every position of the unmasked input. They are zero at padding."""
        features = self.frontends[mode](source) if mode in self.frontends else student_features
        _, layers = self.blocks(*self.contexts[mode](features, padding))
        top = layers[-(cfg.average_top_k_layers or len(layers)) :]
        total = torch.zeros((), device=features.device)
        for layer in top:
            layer = layer[:, cfg.num_extra_tokens :].float()
            if cfg.instance_norm_target_layer:
                layer = _normalise_over_positions(layer, padding)
            if cfg.layer_norm_target_layer:
                layer = F.layer_norm(layer, layer.shape[-1:])
            total = total + layer
        targets = total / len(top)
        if cfg.layer_norm_targets:
            targets = F.layer_norm(targets, targets.shape[-1:])
        if cfg.instance_norm_targets:
            targets = _normalise_over_positions(targets, padding)
        return zero_at(targets, padding)

    @torch.no_grad()
    def follow(
        self, mode: str, encoder: Encoder, blocks: BlockStack, decay: float, blocks_only: bool
    ) -> None:
        """Move towards the student, in the shared blocks and the one encoder that was used."""
        encoder_decay = 0.0 if blocks_only else decay
        _average(self.blocks, blocks, decay)
        _average(self.contexts[mode], encoder.context, encoder_decay)
        if mode in self.frontends:
            _average(self.frontends[mode], encoder.frontend, encoder_decay)


def _average(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    if weights := shards_of(teacher.parameters()):
        goals = [each.float() for each in shards_of(student.parameters())]
        torch._foreach_lerp_(weights, goals, 1 - decay)


def _normalise_over_positions(x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    centred = x - mean_over_positions(x, padding)
    return centred * torch.rsqrt(mean_over_positions(centred.square(), padding) + _EPSILON)
