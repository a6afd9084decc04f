"""AdamW, its learning rate over time, and gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from taskdata.config.groups import OptimizerConfig, ParameterGroupConfig, RunConfig
from taskdata.errors import ConfigError


@dataclass(frozen=True)
class CosineSchedule:
    peak: float
    floor: float
    warmup: int
    length: int
    start: float | None = None

    def __call__(self, update: int) -> float:
        """The learning rate of an update, counted from 1."""
        if update <= self.warmup and self.start is not None:
            return self.start + (self.peak - self.start) * (update - 1) / self.warmup
        if update <= self.warmup:
            return self.peak * update / self.warmup
        progress = min((update - self.warmup - 1) / max(self.length - self.warmup, 1), 1)
        return self.floor + (self.peak - self.floor) * (1 + math.cos(math.pi * progress)) / 2


def schedules_for(cfg: RunConfig, last_update: int) -> list[CosineSchedule]:
    """The run's settings schedule, then that of each of `optimizer.groups`."""
    schedules = []
    for group in _all_groups(cfg.optimizer):
        settings = _overridden(cfg.lr_scheduler, group)
        peak = cfg.optimization.lr[0] if group.lr is None else group.lr
        length = settings.max_update or cfg.optimization.max_update or last_update
        warmup = length // 10 if settings.warmup_updates is None else settings.warmup_updates
        schedules.append(
            CosineSchedule(peak, settings.min_lr, warmup, length, settings.warmup_init_lr)
        )
    return schedules


class Optimizer:
    def __init__(self, model: nn.Module, cfg: OptimizerConfig, device: torch.device) -> None:
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        groups: list[dict[str, Any]] = []
        members = _weights_by_group(self._weights, cfg)
        for number, (group, weights) in enumerate(zip(_all_groups(cfg), members, strict=True)):
            settings = _overridden(cfg, group)
            shared = {"schedule": number, "betas": settings.adam_betas, "eps": settings.adam_eps}
            decayed = [weight for weight in weights if weight.ndim > 1 or cfg.decay_vectors]
            spared = [weight for weight in weights if weight.ndim <= 1 and not cfg.decay_vectors]
            groups.append({**shared, "params": decayed, "weight_decay": settings.weight_decay})
            groups.append({**shared, "params": spared, "weight_decay": 0})
        fused = device.type in ("cpu", "cuda")
        self._adam = torch.optim.AdamW(groups, fused=fused, foreach=not fused)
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
            f"{name}.{key}": tensor
            for name, weight in self._weights.items()
            for key, tensor in self._adam.state[weight].items()
        }

    def gradient_norm(self) -> torch.Tensor:
        norm = nn.utils.get_total_norm(self._gradients())
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def step(self, rates: Sequence[float], gradient_scale: float) -> None:
        """With a rate from each schedule. Weights without a gradient get no step and no decay."""
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, gradient_scale)
        for group in self._adam.param_groups:
            group["lr"] = rates[group["schedule"]]
        self._adam.step()

    def clear_gradients(self) -> None:
        self._adam.zero_grad(set_to_none=True)

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]


def _all_groups(cfg: OptimizerConfig) -> list[ParameterGroupConfig]:
    """The first overrides nothing, and holds the weights that no other takes."""
    return [ParameterGroupConfig(), *cfg.groups.values()]


def _overridden(settings: Any, group: ParameterGroupConfig) -> Any:
    given = {key: value for key, value in vars(group).items() if value is not None}
    return replace(settings, **{key: given[key] for key in given.keys() & vars(settings).keys()})


def _weights_by_group(
    weights: dict[str, nn.Parameter], cfg: OptimizerConfig
) -> list[list[nn.Parameter]]:
    """The weights of each of `_all_groups`. One that several groups name goes to the first."""
    left = dict(weights)
    members: list[list[nn.Parameter]] = []
    for name, group in cfg.groups.items():
        members.append([])
        for pattern in group.weights:
            if not (matching := [weight for weight in left if fnmatchcase(weight, pattern)]):
                examples = ", ".join(list(weights)[:: max(len(weights) // 3, 1)])
                raise ConfigError(
                    f'optimizer.groups.{name}.weights: "{pattern}" matches no trained weight that '
                    f"is not taken already. Their names are like {examples}."
                )
            members[-1] += map(left.pop, matching)
    return [list(left.values()), *members]
