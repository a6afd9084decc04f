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
    """What the `forward` of a model or a criterion returns.

    The loss is a sum with a count, and not a mean. The trainer divides by the count of the whole
    update, so the result does not depend on how its batches are spread over ranks.

    Example:
        >>> errors = torch.tensor([0.5, 1.5])
        >>> loss = taskdata.Loss(errors.sum(), len(errors), {"worst": errors.max()})
        >>> loss.total / loss.count
        tensor(1.)
    """

    #: The loss summed over the batch, as a scalar with a gradient.
    total: torch.Tensor
    #: What to divide `total` by, such as the number of samples or of predicted tokens.
    count: torch.Tensor | int
    #: Further figures to log, each a mean over this batch. They are averaged by `count`.
    stats: Mapping[str, torch.Tensor] = field(default_factory=dict)
    #: For evaluation, values with a row for each sample. They are its parts of `total` and `count`
    #: under those names, and anything else that an evaluator needs, such as `logits`.
    by_sample: Mapping[str, Any] = field(default_factory=dict)


class Model(nn.Module):
    """The base of the models that `model._name` picks.

    Implement `forward`, which gets a batch's `net_input` as keyword arguments and returns a `Loss`.
    To take a criterion's head or be probed, also implement `extract_features`. It gets those of the
    same arguments that it names, and returns a dict with features of the shape (rows, positions,
    width) as `x`, and any `padding_mask` of those positions.

    A model is built from its config alone, so that a checkpoint loads with no data. Everything in
    its `state_dict` must be a tensor.

    Args:
        cfg: Its config, as `config_for` returned it. It is kept as `self.cfg`.

    Attributes:
        num_updates: How many updates it has had. It is restored on a resume.

    Example:
        >>> @taskdata.register_model("autoencoder")
        ... class Autoencoder(taskdata.Model):
        ...     def __init__(self, cfg):
        ...         super().__init__(cfg)
        ...         self.layers = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))
        ...
        ...     def forward(self, source, mode):
        ...         return taskdata.Loss((self.layers(source) - source).square().sum(), len(source))
        >>> batch = next(iter(taskdata.build_loader(torch.randn(4, 8))))
        >>> Autoencoder(None)(**batch["net_input"]).count
        4
    """

    #: Inputs that the trainer passes as NumPy arrays, so that reading them does not stall a GPU.
    host_inputs: ClassVar[tuple[str, ...]] = ()
    #: Keys that change what weights mean, but not their shapes. A resume must keep these.
    architecture_keys: ClassVar[frozenset[str]] = frozenset()
    #: Whether its config's `modalities` and its own `encoders`, an `nn.ModuleDict`, have an entry
    #: for each mode. A run then keeps the encoder of a sub-task that is dropped, and an export can
    #: keep one alone.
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
        """Completes the config with what depends on the data, before the model is built.

        Args:
            cfg: The model's config, as the user gave it.
            task: The task, with its train split loaded. See its `encoder_settings`.

        Returns:
            The config to build the model from, which checkpoints store. By default it is `cfg`.
        """
        return cfg

    @classmethod
    def with_encoders(cls, cfg: Any, encoders: Mapping[str, Any]) -> Any:
        """Makes the config of the same model with other modes. It is for `encoder_per_mode`.

        Args:
            cfg: The model's config.
            encoders: The config of each encoder that the new model is to have, by mode.

        Returns:
            A new config. By default its `modalities` are `encoders`.
        """
        return replace(cfg, modalities={str(mode): each for mode, each in encoders.items()})

    @classmethod
    def mask_drawer(cls, cfg: Any, mode: str) -> Callable[..., np.ndarray] | None:
        """Lets `taskdata preview` show the masks that the model draws for itself.

        It is called only if the model's config class has `draws_masks = True`.

        Args:
            cfg: The model's config.
            mode: The mode of the batches that are previewed.

        Returns:
            A function from `source` and `padding_mask` to the masks that `forward` would draw, in
            the form that `draw_masks` gives. It is None if that mode is not masked.
        """
        return None

    def teacher_names(self) -> dict[str, str]:
        """Lets `taskdata export --teacher` put a moving average in the student's place.

        Returns:
            A dict from the name of each averaged tensor to that of the student's tensor. It is
            empty if the model has no teacher.
        """
        return {}

    def token_weight_names(self, vocab_size: int) -> set[str]:
        """Names the weights that start afresh when the model is fine-tuned on another dictionary.

        Args:
            vocab_size: The size of the model's dictionary.

        Returns:
            The names of the tensors that have an entry for each token. By default they are found by
            their shapes.
        """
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
        """Sums each sample up as one vector, for probes, embeddings and classification.

        Args:
            net_input: A batch's `net_input`.

        Returns:
            A tensor of the shape (samples, width). By default it is the mean of `extract_features`
            over each sample's unpadded positions, or None if the model lacks that method.
        """
        return pooled(self, net_input) if hasattr(self, "extract_features") else None

    def layer_depths(self) -> dict[str, int]:
        """Assigns each weight to a layer, for `optimizer.layer_decay`.

        Returns:
            A dict from each parameter's name to its layer, where the input's is 0. A higher layer
            learns faster. Override it if your model is to use that key.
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
        """Counts an update. Override it for work that follows one, such as a moving average.

        The trainer calls it after each optimizer step, and a loop of your own must do the same.
        """
        self.num_updates += 1

    def check_stats(self, mode: str, stats: Mapping[str, float]) -> None:
        """Gets each update's `stats` over all ranks, and may raise to stop the run."""

    def shard_units(self) -> Iterable[nn.Module]:
        """Chooses the parts that FSDP gathers one at a time, such as a transformer's blocks.

        Returns:
            The modules. Each must be used by calling it, and never by reaching for its weights. By
            default there are none, and the model is gathered whole.
        """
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


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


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
        elif not serves_data(key, given, needed):
            raise ConfigError(
                f"{path}.{key} is {given}, but the data needs {needed}. "
                "Leave it out: the model takes it from the task."
            )
    return replace(cfg, **taken)


def serves_data(key: str, value: Any, needed: Any) -> bool:
    return value >= needed if key.startswith("max_") else value == needed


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
