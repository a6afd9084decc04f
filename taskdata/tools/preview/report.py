"""Gathers all that the page shows: the forecast, the lengths, and real batches with their masks."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch

from taskdata import keys
from taskdata.addresses import public
from taskdata.config.groups import RunConfig
from taskdata.errors import ConfigError, DataError
from taskdata.loading.byte_images import normalised_batch
from taskdata.loading.dataset import Dataset, Lengths, identities
from taskdata.loading.fetcher import Batch
from taskdata.loading.field import Field, Vocabulary
from taskdata.loading.packing import unpacked
from taskdata.loading.plain import generators_borrowed, seed_generators
from taskdata.planning.schedule import Schedule
from taskdata.registry import MODELS
from taskdata.system.progress import progress_bar
from taskdata.tasks.base import Task
from taskdata.tasks.config import criterion_in
from taskdata.tasks.setup import setup_task
from taskdata.tools.plan.forecast import Forecast, forecast_of, open_plan
from taskdata.tools.preview.page import round_step
from taskdata.tools.preview.views import Masks, Viewer, shapes_of

logger = logging.getLogger(__name__)

_MIX_BINS = 800  # About one for each pixel of the chart.
_MOST_LENGTH_BINS = 32
#: How many samples of a batch fill a few lines of the page, by the kind of their view.
_USUAL_SAMPLES = {"picture": 8, "series": 4, "fields": 4, "sound": 4, "text": 3, "clip": 2}


def preview(cfg: RunConfig, world_size: int, count: int, samples: int | None) -> dict[str, Any]:
    """The forecast, with each sub-task's `lengths`, and rank 0's batches of `count` updates."""
    task = setup_task(cfg)
    with open_plan(task, world_size) as batches:
        dataset, finder = task.dataset(task.context.dataset.train_subset), _MaskFinder(task)
        schedule, datasets = batches.schedule, batches.datasets
        ahead = forecast_of(task, batches, cfg, _MIX_BINS)
        report = {"task": task.name, **asdict(ahead)}
        for subtask in task.subtask_splits(dataset):
            ids = schedule.streams[subtask.name].passes.sampler.samples.ids
            lengths = _histogram(datasets[subtask.name].describe_lengths(), ids)
            report["subtasks"][subtask.name].update(mode=subtask.mode, lengths=lengths, shown=[])
        updates = _first_updates(schedule, ahead, count)
        with progress_bar("loading", len(updates), "batch") as bar:
            for update in updates:
                batches.seek(update - 1)
                batch = next(batches.endless())
                name, addresses = batch["subtask"], batches.addresses(batch)
                shown = _describe(task, batch, addresses, datasets[name], update, finder, samples)
                report["subtasks"][name]["shown"].append(shown)
                bar.update()
    return report


def _histogram(described: Lengths | None, ids: np.ndarray) -> dict[str, Any] | None:
    """`counts[n]` of these samples are at least `edges[n]` long, and below `edges[n + 1]`."""
    if described is None or not len(lengths := described.of(ids)):
        return None
    longest = lengths.max().item()
    step = round_step(longest / (_MOST_LENGTH_BINS - 2))
    step = step if lengths.dtype.kind == "f" else math.ceil(step)
    # From zero, so that the page shows how much the lengths differ, and not only that they do.
    counts = np.bincount((lengths / step + 1e-9).astype(np.int64))
    return {
        "unit": described.unit,
        "shortest": lengths.min().item(),
        "median": float(np.median(lengths)),
        "longest": longest,
        "edges": [round(step * number, 9) for number in range(len(counts) + 1)],
        "counts": counts.tolist(),
        "limit": described.limit and {"key": described.limit[0], "at": described.limit[1]},
    }


def _first_updates(schedule: Schedule, ahead: Forecast, count: int) -> list[int]:
    """The numbers, from 1, of each sub-task's first `count` updates that the run trains on."""
    found: list[int] = []
    left = dict.fromkeys(ahead.subtasks, count)
    position, done = schedule.start_of(1), 0
    for first, last, has in ((each.first, each.last, each.updates) for each in ahead.bins):
        if not any(left[name] and has[name] for name in left):
            continue  # A sub-task may start late in a long run.
        position, done = schedule.skip(position, first - 1 - done), last
        for number, update in zip(range(first, last + 1), schedule.endless(position), strict=False):
            position = update.after
            if left[update.subtask] and not any(a <= number <= b for a, b in ahead.skip_updates):
                left[update.subtask] -= 1
                found.append(number)
    return found


def _describe(
    task: Task,
    batch: Batch,
    addresses: list[str],
    dataset: Dataset,
    update: int,
    finder: _MaskFinder,
    samples: int | None,
) -> dict[str, Any]:
    """The first batch of an update. Each sample's `view` is for the page alone."""
    field, tensors, batch = (
        dataset.input_field(),
        shapes_of(batch),
        unpacked(normalised_batch(batch), dataset.pad_values()),
    )
    masks = finder.masks_of(batch, field, keys.derive(task.context.seed, update, 0))
    viewer = Viewer(batch, masks, field, _dictionary(task, field, batch))
    others = {
        name: Viewer(
            {"net_input": batch["fields"][name], "nsentences": batch["nsentences"]},
            Masks(),
            own,
            own.dictionary,
        )
        for name, own in list(dataset.named_fields().items())[1:]
    }
    shown = []
    ids = dataset.ids_in(batch)[: samples or _USUAL_SAMPLES[viewer.kind]]
    for row, (index, which) in enumerate(zip(ids, identities(dataset, ids), strict=True)):
        mask = masks.first_of(row)
        name = public(dataset.sample_name(index) or os.path.basename(addresses[row]))
        shown.append(
            {
                **which,
                "address": addresses[row],
                "name": f"{which['corpus']}: {name}" if "corpus" in which else name,
                "masked": None if mask is None else int(mask.sum()),
                "view": viewer.view(row)
                | {"others": [(n, v.kind, v.view(row)) for n, v in others.items()]},
            }
        )
    return {
        "update": update,
        "size": batch["nsentences"],
        "tensors": tensors,
        "masks_drawn_by": masks.drawn_by,
        "masks_per_sample": 0 if masks.rows is None else masks.rows.shape[1],
        "shown_as": viewer.kind,
        "why_no_masks": masks.why_none,
        "samples": shown,
    }


def _dictionary(task: Task, field: Field, batch: Batch) -> Vocabulary | None:
    owner = task.tasks_by_name().get(batch["subtask"], task)
    candidates = [field.dictionary, owner.source_dictionary]
    if batch["net_input"]["mode"] == "text":
        candidates.append(task.source_dictionary)
    return next((found for found in candidates if isinstance(found, Vocabulary)), None)


class _MaskFinder:
    """A batch's masks, whether it brings them or the model draws them. No model is built."""

    def __init__(self, task: Task) -> None:
        self._task, self._name = task, str(task.context.model._name)
        self._drawers: dict[str, Callable[..., np.ndarray] | None] = {}
        self._why_no_drawer = (
            f"The batch brings none. If the model {self._name} draws its own, they are not shown."
        )

    def masks_of(self, batch: Batch, field: Field, key: int) -> Masks:
        """`key` is what the trainer seeds this forward pass with."""
        inputs, count = batch["net_input"], batch["nsentences"]
        source, given = inputs.get("source"), inputs.get("precomputed_mask")
        if isinstance(given, torch.Tensor) and given.ndim > 1 and not len(given) % count:
            return Masks("loader", given.bool().numpy().reshape(count, len(given) // count, -1))
        if given is not None:
            return Masks(why_none="precomputed_mask is not a tensor with rows for each sample.")
        if not isinstance(source, torch.Tensor):
            return Masks(why_none='The batch has no tensor "source" for the model to mask.')
        if (replaced := field.masked_positions(inputs)) is not None:
            return Masks("loader", replaced[:, None])
        if criterion := criterion_in(self._task.tasks_by_name()[batch["subtask"]].cfg):
            return Masks(why_none=f"Its criterion is {criterion._name}, and not the model's loss.")
        with generators_borrowed(), torch.no_grad():
            if (mode := str(inputs["mode"])) not in self._drawers:
                cfg = self._model_config
                self._drawers[mode] = cfg and MODELS.buildable(self._name).mask_drawer(cfg, mode)
            if (draw := self._drawers[mode]) is None:
                return Masks(why_none=self._why_no_drawer)
            seed_generators(key)
            try:
                rows = draw(source, inputs.get("padding_mask"))
            except DataError as error:
                return Masks(why_none=self._unfit(f'"{batch["subtask"]}"', error))
        return Masks("model", rows.reshape(len(source), -1, rows.shape[1]))

    @cached_property
    def _model_config(self) -> Any:
        model, context = MODELS.buildable(self._name), self._task.context
        if not context.model_draws_masks:
            return None
        try:
            return model.config_for(context.model, self._task)
        except ConfigError as error:
            self._why_no_drawer = self._unfit("this task", error)
            return None

    def _unfit(self, data: str, error: Exception) -> str:
        """No error, since the batches may be meant for a loop and a model of the user's own."""
        text = f"The model {self._name} cannot train on {data}. {error}"
        logger.warning("%s", text)
        return text
