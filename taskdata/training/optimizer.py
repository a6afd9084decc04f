"""Steps a whole model: which weights learn, with which torch optimizer, and at what rate."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from taskdata.config.groups import RunConfig
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, PluginError, StateError
from taskdata.models.base import CRITERIA_NAME, Model, is_of_criterion
from taskdata.optim.lr_schedulers import LRScheduler
from taskdata.optim.on_shards import shards_of
from taskdata.optim.optimizers import OptimizerConfig
from taskdata.optim.parameter_groups import group_numbers
from taskdata.registry import LR_SCHEDULERS, OPTIMIZERS, short_name
from taskdata.training.optimizer_state import OptimizerState, StateEntry

RESET_ADVICE = "Undo the change, or set checkpoint.reset_optimizer=true to forget the saved state."


def freeze_groups(model: nn.Module, cfg: RunConfig) -> dict[str, int]:
    """The group of each weight that is left to train. Call this before DDP or FSDP wraps it."""
    groups = cfg.parameter_groups()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    numbers = group_numbers(weights, groups)
    for name, weight in weights.items():
        if groups[numbers[name]].is_frozen:
            weight.requires_grad_(False)
            del numbers[name]
    if not numbers:
        raise ConfigError("The model has no weight to train. Freeze fewer in optimizer.groups.")
    return numbers


def schedules_for(cfg: RunConfig, last_update: int) -> list[LRScheduler]:
    """One for each parameter group."""
    length = cfg.optimization.max_update or last_update
    return [
        build_component(LR_SCHEDULERS, group.lr_scheduler, group.lr, length)
        for group in cfg.parameter_groups()
    ]


def rates_of(schedules: Sequence[LRScheduler], update: int, epoch: int) -> list[float]:
    rates = [float(schedule.rate(update, epoch)) for schedule in schedules]
    for rate in (rate for rate in rates if not 0 <= rate < math.inf):
        raise PluginError(
            f"{type(schedules[0]).__name__}.rate gave {rate} for update {update}. "
            "A learning rate must be finite, and at least 0."
        )
    return rates


@dataclass
class _Bucket:
    """Weights that share all of their settings, and so one torch optimizer."""

    weights: dict[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    state: OptimizerState
    group: int
    lr_scale: float

    @property
    def has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self.weights.values())


class ModelOptimizer:
    """`trained` is what `freeze_groups` gave. Make this once the weights are placed and sharded."""

    def __init__(self, model: Model, cfg: RunConfig, trained: Mapping[str, int]) -> None:
        self.name = short_name(str(cfg.optimizer._name))
        self._weights = {name: w for name, w in model.named_parameters() if name in trained}
        self._buckets = list(_buckets(model, cfg, self._weights, trained))
        self._body = [w for name, w in self._weights.items() if not is_of_criterion(name)]
        self._frozen_updates = cfg.optimization.freeze_finetune_updates
        self._frozen: list[nn.Parameter] = []
        self._has_stepped = False
        if self._frozen_updates and len(self._body) == len(self._weights):
            raise ConfigError(
                "optimization.freeze_finetune_updates lets only the criteria's heads learn, and "
                "this model has none to train. Set it to 0, or pick another task.criterion."
            )

    def start_update(self, update: int, subtask: str) -> None:
        """Call this before an update's first forward pass, and `end_update` after its last."""
        self._frozen = self._body if update <= self._frozen_updates else []
        # Frozen weights' gradients are thrown away, but two cases must still work them out. DDP
        # waits for a backward pass, which needs a head. And FSDP settles the types of gradients
        # at its first pass, by the weights that need one.
        head = f"{CRITERIA_NAME}.{subtask}."
        if self._frozen and any(name.startswith(head) for name in self._weights):
            for weight in self._frozen:
                weight.requires_grad_(isinstance(weight, DTensor))

    def gradient_norm(self) -> torch.Tensor:
        gradients = self._gradients()
        norm = nn.utils.get_total_norm(shards_of(gradients))
        if gradients and isinstance(gradients[0], DTensor):
            squares = DTensor.from_local(norm.square(), gradients[0].device_mesh, [Partial()])
            return squares.full_tensor().sqrt()
        return norm

    def step(self, rates: Sequence[float], gradient_scale: float) -> None:
        """With a rate for each group. Weights without a gradient get no step and no decay."""
        if gradients := self._gradients():
            torch._foreach_mul_(shards_of(gradients), gradient_scale)
        for bucket in (bucket for bucket in self._buckets if bucket.has_gradients):
            for group in bucket.optimizer.param_groups:
                group["lr"] = rates[bucket.group] * bucket.lr_scale
            bucket.optimizer.step()
        if not self._has_stepped:
            self._entries()  # State that cannot be saved is refused now, not hours later.
            self._has_stepped = True

    def end_update(self) -> None:
        for weight in self._frozen:
            weight.requires_grad_(True)
        for weight in self._weights.values():
            weight.grad = None

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its state, by the names of the weights."""
        return {name: entry.tensor() for name, entry in self._entries().items()}

    @contextmanager
    def loading(self, saved: Collection[str]) -> Iterator[dict[str, torch.Tensor]]:
        """Gives tensors to fill, for the state with these names. Load the weights with them.

        A checkpoint loads only into tensors that exist, so those weights take a step to get theirs.
        """
        stepped = {name.rpartition(".")[0] for name in saved} & self._weights.keys()
        for bucket in self._buckets:
            for name in stepped & bucket.weights.keys():
                bucket.weights[name].grad = torch.ones_like(bucket.weights[name])
            if bucket.has_gradients:
                bucket.optimizer.step()
                bucket.optimizer.zero_grad(set_to_none=True)
        entries = self._entries(saved)
        made, wanted = (
            {name for name in names if name.rpartition(".")[0] in stepped}
            for names in (entries, saved)
        )
        if made != wanted:
            keys = ", ".join(sorted({name.rpartition(".")[2] for name in made ^ wanted}))
            raise StateError(
                f"its optimizer and this run's do not both have {keys}. {RESET_ADVICE}"
            )
        tensors = {name: entries[name].tensor() for name in sorted(wanted)}
        yield tensors
        for name, tensor in tensors.items():
            entries[name].restore(tensor)

    def _entries(self, saved: Collection[str] = ()) -> dict[str, StateEntry]:
        return dict(entry for bucket in self._buckets for entry in bucket.state.entries(saved))

    def _gradients(self) -> list[torch.Tensor]:
        for weight in self._frozen:
            weight.grad = None
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]


def _buckets(
    model: Model, cfg: RunConfig, weights: Mapping[str, nn.Parameter], groups: Mapping[str, int]
) -> Iterator[_Bucket]:
    scales, settings = _lr_scales(model, cfg.optimizer.layer_decay), cfg.parameter_groups()
    alike: dict[tuple[int, float, int], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, weight in weights.items():
        alike[groups[name], scales.get(name, 1.0), weight.ndim][name] = weight
    for (group, scale, dimensions), members in alike.items():
        own = settings[group].optimizer
        if dimensions <= 1 and not own.decay_vectors:
            own = replace(own, weight_decay=0.0)
        optimizer = _build(own, list(members.values()))
        yield _Bucket(members, optimizer, OptimizerState(optimizer, members), group, scale)


def _build(cfg: OptimizerConfig, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    component = build_component(OPTIMIZERS, cfg)
    built = component.build(weights)
    if not isinstance(built, torch.optim.Optimizer):
        raise PluginError(
            f"{type(component).__name__}.build returned a {type(built).__name__}. "
            "Return a torch.optim.Optimizer."
        )
    return built


def _lr_scales(model: Model, layer_decay: float) -> dict[str, float]:
    if layer_decay == 1:
        return {}
    depths = model.layer_depths()
    if len(set(depths.values())) < 2:
        raise ConfigError(
            f"optimizer.layer_decay needs layers, but {type(model).__name__}.layer_depths gives "
            "all weights one depth. Override that, or leave the key out."
        )
    top = max(depths.values())
    return {name: layer_decay ** (top - depth) for name, depth in depths.items()}
