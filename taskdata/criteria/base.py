"""The base of criteria, and the default one, which leaves the loss to the model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from taskdata.errors import ConfigError, PluginError
from taskdata.loading.fetcher import Batch
from taskdata.modalities import Modality
from taskdata.models.base import Loss, extracted, pooled
from taskdata.models.packed_rows import refuse_packed
from taskdata.models.positions import lengths_of
from taskdata.registry import ENCODERS, register_criterion

#: A minute at 16 kHz.
_LONGEST_SOUND = 960_000


@dataclass(frozen=True)
class HeadSpec:
    """What a criterion has taken from its data and model. It is saved, so that it needs neither."""

    #: The mode of each field that goes through the model. The first is `net_input`.
    modes: dict[str, str] = field(default_factory=dict)
    #: The width of the model's features, by mode.
    feature_sizes: dict[str, int] = field(default_factory=dict)
    #: What its head's outputs stand for.
    classes: list[str] = field(default_factory=list)
    #: Plain values of its own.
    extras: dict[str, Any] = field(default_factory=dict)


class Example(NamedTuple):
    """What a criterion may look at before it builds its heads."""

    model: nn.Module
    #: The sub-task's training data, and a batch of one sample from it.
    dataset: Any
    batch: Batch
    #: That of the head which the run goes on with or starts from, if there is one.
    earlier: HeadSpec | None


class Criterion(nn.Module):
    """Turns a model and a batch into a `Loss`. `task.criterion` picks one for each sub-task.

    It needs only `forward`. It is a module, and its weights are trained, saved and exported with
    the model's.

    Args:
        cfg: Its config, which is kept as `self.cfg`.

    Example:
        >>> @taskdata.register_criterion("regression")
        ... class Regression(taskdata.Criterion):
        ...     def build_heads(self):
        ...         self.head = nn.Linear(self.feature_size, 1)
        ...
        ...     def forward(self, model, batch):
        ...         guess = self.head(self.pooled_features(model, batch["net_input"]))[:, 0]
        ...         return taskdata.Loss((guess - batch["target"]).square().sum(), len(guess))
        >>> keys = ["task={_name: mae_image_pretraining, data: photos, criterion: regression}"]
        >>> task = taskdata.setup_task(taskdata.load_config(None, keys))
        >>> task.load_dataset("train")
        >>> taskdata.Objective(task).model.criteria["mae_image_pretraining"].head
        Linear(in_features=96, out_features=1, bias=True)
    """

    #: The name of an evaluator whose figures validation reports beside the loss. It gets the loss's
    #: `by_sample`.
    evaluator: ClassVar[str | None] = None
    #: The sampler of a task that names none, if not the usual one.
    default_sampler: ClassVar[str | None] = None
    #: It only passes `net_input` on, so the model's `host_inputs` in that may stay on the host.
    keeps_host_inputs: ClassVar[bool] = False

    def __init__(self, cfg: Any = None) -> None:
        super().__init__()
        self.cfg = cfg
        self.spec = HeadSpec()

    @classmethod
    def input_fields(cls, cfg: Any, modes: Mapping[str, str]) -> list[str]:
        """Chooses the fields that it passes to the model, which gets an encoder for each.

        Args:
            cfg: The criterion's config.
            modes: The kind of each field that could go through the model, by name.

        Returns:
            The fields' names. By default they are the first, and any other whose kind has a
            registered encoder.
        """
        first, *others = modes
        return [first, *(name for name in others if modes[name] in ENCODERS.names())]

    def build_heads(self) -> None:
        """Builds its layers. Do that here, where `feature_size` and `classes` are known.

        Both are saved with the model, so this also runs when it is loaded with no data.
        """

    def forward(self, model: Any, batch: Batch) -> Loss:
        """Computes a batch's loss. Every criterion must implement it.

        All ranks must call the same modules, whatever their batches hold. The loss must be finite
        even for a filler.

        Args:
            model: The model. Calling it on `net_input` gives its own loss.
            batch: The whole batch, whose tensors are on the model's device.

        Returns:
            The summed loss and its count.
        """
        raise PluginError(f"{type(self).__name__} needs a method forward(self, model, batch).")

    def predict(self, model: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Makes the predictions that `taskdata predict` prints.

        Args:
            model: The model.
            inputs: The model's arguments, as a preprocessor gives them.

        Returns:
            A dict in which each value has an entry for each sample. By default it has each sample's
            pooled features as `embedding`.
        """
        return {"embedding": pooled_in_pieces(model, inputs)}

    @property
    def feature_size(self) -> int:
        """The width of the model's features of `net_input`."""
        return self.feature_size_of(next(iter(self.spec.modes.values()), ""))

    @property
    def classes(self) -> list[str]:
        """The names of the training data's classes, in the order of their numbers."""
        return self.spec.classes

    @staticmethod
    def features(model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Runs the model's `extract_features`, for a head that works on each position.

        Args:
            model: The model.
            inputs: A batch's `net_input`, or one of its `fields`.

        Returns:
            Features of the shape (rows, positions, width), and their padding mask or None.
        """
        found = extracted(model, inputs)
        return found["x"], found.get("padding_mask")

    @staticmethod
    def pooled_features(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
        """Runs the model for one vector for each sample, for a head that works on whole samples.

        Args:
            model: The model.
            inputs: A batch's `net_input`, or one of its `fields`.

        Returns:
            The model's `sample_features`, of the shape (samples, width). By default they are the
            mean over each sample's unpadded positions.
        """
        own = model.sample_features(inputs) if hasattr(model, "sample_features") else None
        return pooled(model, inputs) if own is None else own

    # What the built-in criteria override.

    def feature_size_of(self, mode: str) -> int:
        if mode not in self.spec.feature_sizes:
            raise ConfigError(
                "the criterion needs features, and the model gives none. Give the model a method "
                "extract_features that returns {'x': ...}, and make heads in build_heads."
            )
        return self.spec.feature_sizes[mode]

    def completed(self, spec: HeadSpec, example: Example) -> HeadSpec:
        """`spec` with what else it takes from the data. It raises for data that it cannot use."""
        return spec

    def expect(self, dataset: Any) -> None:
        """Its next batches come from this dataset, which need not be the one that it learned."""

    def look_ahead(self, model: Any, batches: Sequence[Batch], seeds: Sequence[int]) -> list[Batch]:
        """This rank's batches of an update, with what `forward` must know of the others."""
        return list(batches)

    def check_stats(self, model: Any, mode: str, stats: Mapping[str, float]) -> None:
        """Gets each update's `stats` over all ranks, and may raise to stop the run."""


@register_criterion("model")
class ModelCriterion(Criterion):
    """The model's own loss, such as data2vec's."""

    @classmethod
    def input_fields(cls, cfg: Any, modes: Mapping[str, str]) -> list[str]:
        return list(modes)[:1]

    def forward(self, model: Any, batch: Batch) -> Loss:
        net_input = batch["net_input"]
        if net_input.keys() <= {"mode"}:
            raise PluginError(
                'The batch has no net_input, and no "source" to make one from. Have the dataset '
                'give "source", or a dict of the model\'s arguments as "net_input".'
            )
        signature = inspect.signature(model.forward)
        try:
            signature.bind(**net_input)
        except TypeError as error:
            takes_any = any(own.kind is own.VAR_KEYWORD for own in signature.parameters.values())
            if not takes_any and "cu_seqlens" not in signature.parameters:
                refuse_packed(net_input, "The model's forward has no argument cu_seqlens")
            raise PluginError(
                f"The model cannot take a net_input with {', '.join(net_input)}: {error}. Have the "
                'dataset give a dict of the model\'s arguments as "net_input". Without one, the '
                'model gets only "source", its masks and "mode".'
            ) from None
        return checked_loss(model(**net_input), model)

    def check_stats(self, model: Any, mode: str, stats: Mapping[str, float]) -> None:
        model.check_stats(mode, stats)


def pooled_in_pieces(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """For predictions. Attention over all of a long recording would not fit in memory."""
    if inputs.get("mode") != Modality.AUDIO or inputs["source"].shape[1] <= _LONGEST_SOUND:
        return Criterion.pooled_features(model, inputs)
    others, vectors = {key: inputs[key] for key in inputs.keys() - {"padding_mask"}}, []
    lengths = lengths_of(inputs["source"], inputs.get("padding_mask")).tolist()
    for row, length in zip(inputs["source"], lengths, strict=True):
        pieces = row[:length].tensor_split(-(-length // _LONGEST_SOUND))
        found = [Criterion.pooled_features(model, {**others, "source": x[None]}) for x in pieces]
        vectors.append(torch.cat(found).mean(dim=0))
    return torch.stack(vectors)


def checked_loss(loss: Any, module: nn.Module) -> Loss:
    if not isinstance(loss, Loss):
        raise PluginError(
            f"{type(module).__name__}.forward returned a {type(loss).__name__}. "
            "Return taskdata.Loss(total, count)."
        )
    return loss
