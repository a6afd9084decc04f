"""The base class of optimizers, and the built-in ones. torch is imported on use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from taskdata.config.schema import ComponentConfig, setting
from taskdata.registry import register_optimizer

if TYPE_CHECKING:
    import torch


@dataclass
class OptimizerConfig(ComponentConfig):
    """The keys that every optimizer has. Derive your optimizer's config from it."""

    weight_decay: float = setting(0.0, "Applies to matrices.", at_least=0)
    decay_vectors: bool = setting(False, "It applies to biases and norms too.")
    layer_decay: float = setting(
        1.0, "Each layer's learning rate, as a share of the next one's.", above=0, at_most=1
    )
    # Their keys depend on the optimizer and the schedule, so `parameter_groups` checks them.
    groups: dict[str, dict[str, Any]] = setting(
        {}, "Weights with their own settings, as NAME: {weights: [PATTERN], lr: ...}."
    )


class Optimizer(ABC):
    """Makes a torch optimizer. The trainer sets its learning rate, steps it and saves its state.

    Args:
        cfg: The keys of `optimizer` as they apply to the weights at hand, which are kept as
            `self.cfg`. They include those of the weights' parameter group, and `weight_decay` is 0
            for weights that are spared it.

    Example:
        >>> @taskdata.register_optimizer("radam")
        ... class RAdam(taskdata.Optimizer):
        ...     def build(self, weights):
        ...         return torch.optim.RAdam(weights, weight_decay=self.cfg.weight_decay)
        >>> RAdam(taskdata.OptimizerConfig()).build([nn.Parameter(torch.ones(2))]).step()
    """

    config_class: ClassVar[type] = OptimizerConfig

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def build(self, weights: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        """Builds the optimizer of some of the model's weights. It is called for each such set.

        Args:
            weights: Parameters that have the same settings and the same number of dimensions.

        Returns:
            A torch optimizer. Its state may hold tensors and numbers, and its `step` is called with
            no closure.
        """


@dataclass
class AdamConfig(OptimizerConfig):
    weight_decay: float = 0.01
    adam_betas: tuple[float, float] = setting(
        (0.9, 0.98), "Decay of the two moments.", at_least=0, below=1
    )
    adam_eps: float = setting(1e-6, "Added to the denominator.", above=0)


@register_optimizer("adam", dataclass=AdamConfig)
class Adam(Optimizer):
    """Adam with decoupled weight decay (AdamW)."""

    def build(self, weights: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        from taskdata.optim.on_shards import AdamW

        fused = weights[0].device.type in ("cpu", "cuda")
        return AdamW(
            weights,
            betas=self.cfg.adam_betas,
            eps=self.cfg.adam_eps,
            weight_decay=self.cfg.weight_decay,
            fused=fused,
            foreach=not fused,
        )


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: float = setting(
        0.0, "The share of each step that the next keeps.", at_least=0, below=1
    )


@register_optimizer("sgd", dataclass=SGDConfig)
class SGD(Optimizer):
    """Gradient descent with momentum. Its weight decay is added to the gradient."""

    def build(self, weights: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        import torch

        cfg = self.cfg
        return torch.optim.SGD(weights, momentum=cfg.momentum, weight_decay=cfg.weight_decay)
