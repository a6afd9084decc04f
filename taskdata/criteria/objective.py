"""Gives a model the criteria of a task's sub-tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from taskdata import keys
from taskdata.criteria.attached import (
    attach,
    counterpart,
    criteria_of,
    criterion_for,
    new_criterion,
    saved_criteria,
    spec_in,
    with_heads,
)
from taskdata.criteria.base import Criterion, Example, HeadSpec, checked_loss
from taskdata.errors import ConfigError, blame
from taskdata.loading.arrays import as_tensors
from taskdata.loading.byte_images import normalised_batch
from taskdata.loading.dataset import class_names
from taskdata.loading.fetcher import Batch, Fetcher
from taskdata.loading.plain import generators_borrowed, seed_generators
from taskdata.models.base import Loss, device_of, extracted
from taskdata.registry import CRITERIA, MODELS
from taskdata.tasks.base import Task
from taskdata.tasks.config import criterion_in
from taskdata.tasks.subtask_split import SubtaskSplit, as_dataset


class Objective(nn.Module):
    """A model together with each sub-task's criterion, for a training loop of your own.

    Give its parameters to the optimizer. On several ranks, wrap it in DDP with
    `find_unused_parameters=True`.

    Args:
        task: A task that has loaded its train split.
        model: Any module with `extract_features`. By default a new model is built from the task's
            config. It is kept as `self.model`, and gets the heads as `model.criteria`. Heads that
            it already has keep their weights if they still fit the data.

    Raises:
        ConfigError: A criterion does not suit the data or the model.

    Example:
        >>> keys = ["task={_name: mae_image_pretraining, data: photos, criterion: cross_entropy}"]
        >>> task = taskdata.setup_task(taskdata.load_config(None, keys))
        >>> task.load_dataset("train")
        >>> objective = taskdata.Objective(task)
        >>> optimizer = torch.optim.AdamW(objective.parameters())
        >>> for batch in task.get_batch_iterator(task.dataset("train")):
        ...     (objective(batch).total * (not batch["filler"])).backward()
        ...     if batch["ends_update"]:
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         objective.model.finish_update()
        >>> objective.model.criteria["mae_image_pretraining"].classes
        ['cat', 'dog']
    """

    def __init__(self, task: Task, model: nn.Module | None = None) -> None:
        super().__init__()
        self.model = new_model(task) if model is None else model
        had, saved = criteria_of(self.model), saved_criteria(self.model)
        criteria = build_criteria(task, self.model, saved)
        for name, criterion in criteria.items():
            if (earlier := fitting_head(saved, name, criterion)) is not None:
                _take_weights(criterion, had[earlier])
            criterion.to(device_of(self.model))
        attach(self.model, criteria)
        self.train()

    def forward(self, batch: Batch) -> Loss:
        """Computes a batch's loss with the criterion of its sub-task.

        Args:
            batch: A batch from the task's iterator, with its tensors on the model's device.

        Returns:
            The summed loss and its count.
        """
        return loss_of(self.model, normalised_batch(batch))

    def look_ahead(self, batches: Sequence[Batch]) -> list[Batch]:
        """Lets `contrastive` compare samples across the batches that one update accumulates.

        Other criteria do not need it, and leave the batches as they are.

        Args:
            batches: All of this rank's batches of one update, on the model's device.

        Returns:
            The batches to pass to `forward` in their place, in the same order.
        """
        seeds = torch.randint(2**62, (len(batches),), device="cpu").tolist()
        return criterion_for(self.model, batches[0]["subtask"]).look_ahead(
            self.model, list(map(normalised_batch, batches)), seeds
        )


def loss_of(model: nn.Module, batch: Batch) -> Loss:
    criterion = criterion_for(model, batch["subtask"])
    return checked_loss(criterion(model, batch), criterion)


def new_model(task: Task) -> nn.Module:
    if (cfg := task.context.model) is None:
        raise ConfigError("This task was not made from a run's config. Pass a model.")
    cls = MODELS.buildable(str(cfg._name))
    with generators_borrowed():
        seed_generators(keys.derive(task.context.seed, "weights"))
        return cls(cls.config_for(cfg, task))


def build_criteria(task: Task, model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Criterion]:
    """With new weights, which follow from the seed. `saved` are those that the run starts from."""
    criteria = {}
    for subtask in task.subtask_splits(task.dataset(task.context.dataset.train_subset)):
        if (cfg := criterion_in(subtask.cfg)) is None:
            continue
        with blame(f"{subtask.key}.criterion"), generators_borrowed():
            spec, example = _looked_at(subtask, cfg, model)
            if earlier := counterpart(saved, subtask.name, cfg._name, spec.modes):
                example = example._replace(earlier=spec_in(saved[earlier]))
            seed_generators(keys.derive(task.context.seed, "heads", subtask.name))
            criterion = new_criterion(cfg)
            criteria[subtask.name] = with_heads(criterion, criterion.completed(spec, example))
            criterion.expect(subtask.dataset)
    return criteria


def fitting_head(saved: Mapping[str, Any], name: str, criterion: Criterion) -> str | None:
    """The name of the saved criterion whose weights mean what this one's do, if there is one."""
    spec = criterion.spec
    if (found := counterpart(saved, name, criterion.cfg._name, spec.modes)) is None:
        return None
    was = spec_in(saved[found])
    return found if (was.classes, was.feature_sizes) == (spec.classes, spec.feature_sizes) else None


def fit_to_data(model: nn.Module, task: Task, split: str) -> None:
    """Readies a saved model's heads for a task that only evaluates them."""
    had, saved, criteria = criteria_of(model), saved_criteria(model), {}
    for subtask in task.subtask_splits(task.dataset(split)):
        if (cfg := criterion_in(subtask.cfg)) is None:
            continue
        with blame(f"{subtask.key}.criterion"):
            modes = _input_modes(subtask, cfg)
            if (found := counterpart(saved, subtask.name, cfg._name, modes)) is None:
                raise ConfigError(
                    f'the model has no head of "{cfg._name}" for this data. Train one, with '
                    "checkpoint.finetune_from_model."
                )
            spec = replace(had[found].spec, modes=modes)
            criteria[subtask.name] = criterion = with_heads(new_criterion(cfg), spec)
            if not _take_weights(criterion, had[found]):
                raise ConfigError("its keys give the head another shape. Leave them as they were.")
            criterion.expect(subtask.dataset)
    attach(model, criteria)


def _take_weights(criterion: Criterion, earlier: Criterion) -> bool:
    """All of them, if they fit."""
    own, saved = criterion.state_dict(), earlier.state_dict()
    if fits := {n: t.shape for n, t in own.items()} == {n: t.shape for n, t in saved.items()}:
        criterion.load_state_dict(saved)
    return fits


def _input_modes(subtask: SubtaskSplit, cfg: Any) -> dict[str, str]:
    dataset = as_dataset(subtask)
    first = next(iter(dataset.named_fields()), subtask.mode)
    modes = {first: subtask.mode} | {n: str(o.mode) for n, o in dataset.other_inputs().items()}
    return {name: modes[name] for name in CRITERIA.buildable(cfg._name).input_fields(cfg, modes)}


@torch.no_grad()
def _looked_at(subtask: SubtaskSplit, cfg: Any, model: nn.Module) -> tuple[HeadSpec, Example]:
    """One sample shows how wide the features are, so that no model needs to declare that."""
    modes, sizes = _input_modes(subtask, cfg), {}
    batch = as_tensors(Fetcher(as_dataset(subtask), subtask.mode, training=False).one_sample())
    batch = normalised_batch(batch)
    if hasattr(model, "extract_features"):
        training = {module: module.training for module in model.modules()}
        model.eval()
        for place, (name, mode) in enumerate(modes.items()):
            inputs = batch["fields"][name] if place else batch["net_input"]
            inputs = tree_map_only(torch.Tensor, lambda t: t.to(device_of(model)), inputs)
            if isinstance(found := extracted(model, inputs), Mapping) and "x" in found:
                sizes[mode] = found["x"].shape[-1]
        for module, was_training in training.items():
            module.training = was_training
    spec = HeadSpec(modes, sizes, class_names(subtask.dataset))
    return spec, Example(model, subtask.dataset, batch, None)
