"""AdamW, its learning rate over time, and gradient clipping."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from taskdata.config.groups import OptimizerConfig


@dataclass(frozen=True)
class CosineSchedule:
    peak: float
    floor: float
    warmup: int
    length: int

    def __call__(self, update: int) -> float:
        """The learning rate of an update, counted from 1."""
        if update <= self.warmup:
            return self.peak * update / self.warmup
        progress = min((update - self.warmup - 1) / max(self.length - self.warmup, 1), 1)
        return self.floor + (self.peak - self.floor) * (1 + math.cos(math.pi * progress)) / 2


class Optimizer:
    def __init__(self, model: nn.Module, cfg: OptimizerConfig, device: torch.device) -> None:
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        matrices = [weight for weight in self._weights.values() if weight.ndim > 1]
        others = [weight for weight in self._weights.values() if weight.ndim <= 1]
        fused = device.type == "cuda"
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self._adam = torch.optim.AdamW(
            groups,
            betas=cfg.adam_betas,
            eps=cfg.adam_eps,
            weight_decay=cfg.weight_decay,
            fused=fused,
            foreach=not fused,
        )
        # Made now, not at each weight's first step, so that a checkpoint has a place to load into.
        for weight in self._weights.values():
            self._adam.state[weight] = {
                "step": torch.zeros((), device=device if fused else "cpu"),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its state, by the names of the weights."""
        return {
            f"{name}.{part}": tensor
            for name, weight in self._weights.items()
            for part, tensor in self._adam.state[weight].items()
        }

    def gradient_norm(self) -> torch.Tensor:
        norm = nn.utils.get_total_norm(self._gradients())
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def step(self, lr: float, gradient_scale: float) -> None:
        """Weights without a gradient get no step and no decay."""
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, gradient_scale)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()

    def clear_gradients(self) -> None:
        self._adam.zero_grad(set_to_none=True)

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]
