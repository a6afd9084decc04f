"""The learning rate of each update: the base class, and the built-in schedules.

fairseq gives an update the rate for the number of updates before it, hence each `update - 1`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError
from taskdata.registry import register_lr_scheduler

_USUAL_PHASES = (0.1, 0.4, 0.5)


class LRScheduler(ABC):
    """Gives the learning rate as a pure function of the update, so it has no state to save.

    Args:
        cfg: The keys of `lr_scheduler`, with those of one parameter group. They are kept as
            `self.cfg`.
        peak: That group's `lr`, or else `optimization.lr`. It is kept as `self.peak`.
        length: The number of updates in the run, which is kept as `self.length`.

    Example:
        >>> @taskdata.register_lr_scheduler("halving")
        ... class Halving(taskdata.LRScheduler):
        ...     def rate(self, update, epoch):
        ...         return self.peak / 2 ** (epoch - 1)
        >>> Halving(None, peak=0.1, length=1000).rate(update=250, epoch=3)
        0.025
    """

    def __init__(self, cfg: Any, peak: float, length: int) -> None:
        self.cfg = cfg
        self.peak = peak
        self.length = length

    @abstractmethod
    def rate(self, update: int, epoch: int) -> float:
        """Computes one update's learning rate.

        Args:
            update: The update that is about to be made, counted from 1.
            epoch: The epoch that it is in, counted from 1.

        Returns:
            The learning rate.
        """


@dataclass
class CosineConfig(ComponentConfig):
    warmup_updates: int | None = setting(
        None, "Length of the warm-up. By default a tenth of the schedule.", at_least=0
    )
    warmup_init_lr: float | None = setting(
        None, "The first update's rate. By default one step of the warm-up above 0.", at_least=0
    )
    max_update: int | None = setting(
        None, "Length of the schedule. By default that of the run.", at_least=1
    )
    min_lr: float = setting(0.0, "The learning rate that the decay ends at.", at_least=0)


@register_lr_scheduler("cosine", dataclass=CosineConfig)
class Cosine(LRScheduler):
    """A linear warm-up, then half a cosine."""

    def rate(self, update: int, epoch: int) -> float:
        cfg, length = self.cfg, self.cfg.max_update or self.length
        warmup = length // 10 if cfg.warmup_updates is None else cfg.warmup_updates
        if update <= warmup and cfg.warmup_init_lr is not None:
            return _between(cfg.warmup_init_lr, self.peak, update - 1, warmup)
        if update <= warmup:
            return self.peak * update / warmup
        progress = min((update - warmup - 1) / max(length - warmup, 1), 1)
        return cfg.min_lr + (self.peak - cfg.min_lr) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class PolynomialDecayConfig(ComponentConfig):
    warmup_updates: int = setting(0, "Length of the warm-up, which starts at 0.", at_least=0)
    total_num_update: int | None = setting(
        None, "Length of the schedule. By default that of the run.", at_least=1
    )
    end_learning_rate: float = setting(0.0, "The rate that the decay ends at.", at_least=0)
    power: float = setting(1.0, "The decay's exponent. 1 is a straight line.", at_least=0)


@register_lr_scheduler("polynomial_decay", dataclass=PolynomialDecayConfig)
class PolynomialDecay(LRScheduler):
    """A linear warm-up, then a power of the share of updates that is left."""

    def rate(self, update: int, epoch: int) -> float:
        cfg, done, length = self.cfg, update - 1, self.cfg.total_num_update or self.length
        if cfg.warmup_updates and done <= cfg.warmup_updates:
            return _between(0.0, self.peak, done, cfg.warmup_updates)
        if done >= length:
            return cfg.end_learning_rate
        left = (length - done) / (length - cfg.warmup_updates)
        return cfg.end_learning_rate + (self.peak - cfg.end_learning_rate) * left**cfg.power


@dataclass
class TriStageConfig(ComponentConfig):
    phase_ratio: tuple[float, float, float] | None = setting(
        None, "The stages' shares of the schedule. With no steps set, [0.1,0.4,0.5].", at_least=0
    )
    warmup_steps: int = setting(0, "In place of phase_ratio: updates of warm-up.", at_least=0)
    hold_steps: int = setting(0, "Updates at the peak.", at_least=0)
    decay_steps: int = setting(0, "Updates of decay. 0 is the rest of the schedule.", at_least=0)
    init_lr_scale: float = setting(0.01, "The first rate, as a share of the peak.", at_least=0)
    final_lr_scale: float = setting(0.01, "The last rate, as a share of the peak.", above=0)
    max_update: int | None = setting(
        None, "Length of the schedule. By default that of the run.", at_least=1
    )

    @property
    def has_steps(self) -> bool:
        return bool(self.warmup_steps or self.hold_steps or self.decay_steps)

    def check(self) -> None:
        if self.phase_ratio and self.has_steps:
            raise ConfigError("phase_ratio and the stages' steps are both set. Keep one of them.")
        if self.phase_ratio and not math.isclose(sum(self.phase_ratio), 1):
            raise ConfigError(f"phase_ratio adds up to {sum(self.phase_ratio):g}. Make that 1.")


@register_lr_scheduler("tri_stage", dataclass=TriStageConfig)
class TriStage(LRScheduler):
    """A linear warm-up, a stay at the peak, then an exponential decay."""

    def rate(self, update: int, epoch: int) -> float:
        done, (warmup, hold, decay) = update - 1, self._stages()
        if done < warmup:
            return _between(self.peak * self.cfg.init_lr_scale, self.peak, done, warmup)
        progress = min(max(done - warmup - hold, 0) / max(decay, 1), 1)
        return self.peak * self.cfg.final_lr_scale**progress

    def _stages(self) -> list[int]:
        cfg, length = self.cfg, self.cfg.max_update or self.length
        if not cfg.has_steps:
            return [int(length * share) for share in cfg.phase_ratio or _USUAL_PHASES]
        rest = length - cfg.warmup_steps - cfg.hold_steps
        return [cfg.warmup_steps, cfg.hold_steps, cfg.decay_steps or rest]


@dataclass
class InverseSqrtConfig(ComponentConfig):
    warmup_updates: int = setting(4000, "Length of the warm-up.", at_least=1)
    warmup_init_lr: float = setting(0.0, "The first update's rate.", at_least=0)


@register_lr_scheduler("inverse_sqrt", dataclass=InverseSqrtConfig)
class InverseSqrt(LRScheduler):
    """A linear warm-up, then the inverse square root of the number of updates."""

    def rate(self, update: int, epoch: int) -> float:
        done, warmup = update - 1, self.cfg.warmup_updates
        if done < warmup:
            return _between(self.cfg.warmup_init_lr, self.peak, done, warmup)
        return self.peak * math.sqrt(warmup / done)


@dataclass
class FixedConfig(ComponentConfig):
    warmup_updates: int = setting(0, "Length of the warm-up.", at_least=0)
    force_anneal: int | None = setting(
        None, "From this epoch on, each epoch shrinks the rate.", at_least=1
    )
    lr_shrink: float = setting(0.1, "What it is then multiplied by.", at_least=0, at_most=1)


@register_lr_scheduler("fixed", dataclass=FixedConfig)
class Fixed(LRScheduler):
    """A constant rate, after any warm-up."""

    def rate(self, update: int, epoch: int) -> float:
        cfg = self.cfg
        shrinks = max(epoch + 1 - cfg.force_anneal, 0) if cfg.force_anneal else 0
        return self.peak * cfg.lr_shrink**shrinks * min(update / max(cfg.warmup_updates, 1), 1)


def _between(start: float, end: float, done: int, length: int) -> float:
    return start + (end - start) * done / length
