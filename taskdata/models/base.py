"""What the trainer needs from a model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from taskdata.errors import ConfigError
from taskdata.loading.byte_images import normalised_input
from taskdata.loading.plain import seed_generators
from taskdata.models.packed_rows import is_packed, mean_by_sample, refuse_packed
from taskdata.models.positions import lengths_of, mean_over_positions, on_device
from taskdata.tasks.base import Task

#: The submodule that a model gets for its sub-tasks' criteria.
CRITERIA_NAME = "criteria"


@dataclass
class Loss:
    """`total` is a sum, and `count` is what to divide it by. `stats` are means, to be logged.

    `by_sample` is for evaluation, and has a row for each sample in each value: its parts of `total`
    and `count` under those names, and anything else to be dumped, such as `logits`.
    """

    total: torch.Tensor
    count: torch.Tensor | int
    stats: Mapping[str, torch.Tensor] = field(default_factory=dict)
    by_sample: Mapping[str, Any] = field(default_factory=dict)


class Model(nn.Module):
    """Built from its config alone. `forward` takes a batch's `net_input` and returns a `Loss`."""

    #: Inputs that the trainer passes as NumPy arrays, so that reading them does not stall a GPU.
    host_inputs: ClassVar[tuple[str, ...]] = ()
    #: Keys that change what weights mean, but not their shapes. A resume must keep these.
    architecture_keys: ClassVar[frozenset[str]] = frozenset()
    #: Its config's `modalities` and its own `encoders` have an entry for each mode. A run then
    #: keeps the encoder of a sub-task that is dropped, and an export can keep one alone.
    encoder_per_mode: ClassVar[bool] = False
    #: Whether its own loss is that of the next token. If it says, other data is refused.
    predicts_next: ClassVar[bool | None] = None
    encoders: nn.ModuleDict

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg
        self.num_updates = 0

    @classmethod
    def config_for(cls, cfg: Any, task: Task) -> Any:
        """`cfg` with what it takes from the task and its loaded data. Checkpoints store this."""
        return cfg

    @classmethod
    def with_encoders(cls, cfg: Any, encoders: Mapping[str, Any]) -> Any:
        """`cfg` for exactly these modes, given each one's config. For `encoder_per_mode`."""
        return replace(cfg, modalities={str(mode): each for mode, each in encoders.items()})

    @classmethod
    def mask_drawer(cls, cfg: Any, mode: str) -> Callable[..., np.ndarray] | None:
        """`draw(source, padding_mask)` for the masks that `forward` would draw, if it draws any."""
        return None

    def teacher_names(self) -> dict[str, str]:
        """For each tensor of its moving average, if it has one, the name of the student's."""
        return {}

    def token_weight_names(self, vocab_size: int) -> set[str]:
        """The names of the tensors that have an entry for each token of a dictionary this large."""
        own = (each for each in self.state_dict().items() if not is_of_criterion(each[0]))
        shapes = {name: weight.shape for name, weight in own}
        names = {name for name, shape in shapes.items() if vocab_size in shape}
        # A width may happen to be the same number, so see which grow with the dictionary.
        cfg = copy.deepcopy(self.cfg)
        for group in _groups(cfg):
            if getattr(group, "vocab_size", None) == vocab_size:
                object.__setattr__(group, "vocab_size", vocab_size + 1)
        # A plugin's model may not build without memory, or may call its size something else.
        with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
            larger = type(self)(cfg).state_dict()
            return {name for name in names if larger[name].shape != shapes[name]} or names
        return names

    def sample_features(self, net_input: Mapping[str, Any]) -> torch.Tensor | None:
        """A vector for each sample: the mean of `extract_features` over its unpadded positions."""
        return pooled(self, net_input) if hasattr(self, "extract_features") else None

    def layer_depths(self) -> dict[str, int]:
        """Each weight's layer, for `optimizer.layer_decay`, counted from the input's 0.

        By default its `compile_units` are its layers. What is registered before the first of them
        is 0, and any other weight is on top.
        """
        layers = [unit for unit in self.compile_units() if unit is not self]
        depths = {weight: n for n, layer in enumerate(layers, 1) for weight in layer.parameters()}
        names, weights = zip(*self.named_parameters(), strict=True)
        first = next((n for n, weight in enumerate(weights) if weight in depths), 0)
        return {
            name: depths.get(weight, 0 if n < first and "." in name else len(layers) + 1)
            for n, (name, weight) in enumerate(zip(names, weights, strict=True))
        }

    def finish_update(self) -> None:
        """Call this after each optimizer step."""
        self.num_updates += 1

    def check_stats(self, mode: str, stats: Mapping[str, float]) -> None:
        """Gets each update's `stats` over all ranks, and may raise to stop the run."""

    def shard_units(self) -> Iterable[nn.Module]:
        """The modules that FSDP gathers one at a time. Each is called, never reached into."""
        return ()

    def compile_units(self) -> Iterable[nn.Module]:
        """The modules that `common.torch_compile` compiles: by default, the whole model."""
        return [self]


def is_of_criterion(name: str) -> bool:
    return name.startswith(f"{CRITERIA_NAME}.")


def extracted(model: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """`extract_features`, with those of the inputs that it takes."""
    taken, inputs = inspect.signature(model.extract_features).parameters, normalised_input(inputs)
    if "cu_seqlens" not in taken:
        refuse_packed(inputs, "The model's extract_features has no argument cu_seqlens")
    return model.extract_features(**{key: value for key, value in inputs.items() if key in taken})


def pooled(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The mean of each sample's features, unless the model gives a vector for each as it is."""
    found = extracted(model, inputs)
    x, padding = found["x"].float(), found.get("padding_mask")
    if not is_packed(inputs):
        return x if x.ndim == 2 else mean_over_positions(x, padding)[:, 0]
    source, cu_seqlens = inputs["source"], inputs["cu_seqlens"]
    if x.ndim == 2 and len(x) == len(cu_seqlens) - 1:
        return x
    if x.shape[:-1] != source.shape[:2]:
        refuse_packed(inputs, "The model's features are not one for each position or sample")
    return mean_by_sample(x, lengths_of(source, inputs.get("padding_mask")), cu_seqlens)


def seed_with_device(key: int, device: torch.device) -> None:
    seed_generators(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def sums_by_sample(
    losses: torch.Tensor, samples: np.ndarray, count: int
) -> dict[str, torch.Tensor]:
    """The `total` and `count` of each of `count` samples. `samples` says whose each loss is."""
    owners = on_device(samples, losses.device)
    totals = losses.new_zeros(count, dtype=torch.float64).index_add_(0, owners, losses.double())
    return {"total": totals, "count": torch.bincount(owners, minlength=count)}


def take_from_data(cfg: Any, settings: Mapping[str, Any], path: str) -> Any:
    """`cfg` with the keys that the data decides. A user may only raise a `max_` key."""
    taken = {}
    for key, needed in settings.items():
        given = getattr(cfg, key, needed)
        if given is None:
            taken[key] = needed
        elif given < needed if key.startswith("max_") else given != needed:
            raise ConfigError(
                f"{path}.{key} is {given}, but the data needs {needed}. "
                "Leave it out: the model takes it from the task."
            )
    return replace(cfg, **taken)


def required(cfg: Any, key: str) -> int:
    """A key that `take_from_data` should have filled."""
    if (value := getattr(cfg, key)) is None:
        raise ConfigError(f"{key} is not set, and the task's dataset does not give it. Set it.")
    return value


def _groups(cfg: Any) -> Iterator[Any]:
    yield cfg
    for value in cfg.values() if isinstance(cfg, dict) else getattr(cfg, "__dict__", {}).values():
        if isinstance(value, dict) or is_dataclass(value):
            yield from _groups(value)
