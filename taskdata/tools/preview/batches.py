"""The first batches of each sub-task, from the iterator that training would use."""

from __future__ import annotations

import os
from typing import Any

from taskdata import keys
from taskdata.loading.dataset import Dataset
from taskdata.loading.fetcher import Batch
from taskdata.modalities import Modality
from taskdata.modalities.text.dataset import TextDataset
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.planning.schedule import Schedule
from taskdata.tasks.base import Task
from taskdata.tools.plan.forecast import Forecast
from taskdata.tools.preview.masks import MaskFinder
from taskdata.tools.preview.views import Viewer, shapes_of
from taskdata.urls import public

#: How many samples of a batch fill a few lines of the page, by the kind of their view.
_USUAL_SAMPLES = {"picture": 8, "series": 4, "fields": 4, "sound": 4, "text": 3, "clip": 2}


def first_updates(schedule: Schedule, ahead: Forecast, count: int) -> list[int]:
    """The numbers, from 1, of each sub-task's first `count` updates that the run trains on."""
    found: list[int] = []
    left = dict.fromkeys(ahead.subtasks, count)
    position, made = schedule.start_of(1), 0
    for first, last, has in ((own.first, own.last, own.updates) for own in ahead.bins):
        if not any(left[name] and has[name] for name in left):
            continue  # A sub-task may start late in a long run.
        position, made = schedule.skip(position, first - 1 - made), last
        for number, update in zip(range(first, last + 1), schedule.endless(position), strict=False):
            position = update.after
            if left[update.subtask] and not any(a <= number <= b for a, b in ahead.skip_updates):
                left[update.subtask] -= 1
                found.append(number)
    return found


def describe_batch(
    task: Task,
    batch: Batch,
    addresses: list[str],
    dataset: Dataset,
    update: int,
    finder: MaskFinder,
    samples: int | None,
) -> dict[str, Any]:
    """The first batch of an update. Each sample's `view` is for the page alone."""
    dictionary = _dictionary(task, dataset, batch)
    key = keys.derive(task.context.seed, update, 0)
    pad = dataset.dictionary.pad() if isinstance(dataset, TextDataset) else None
    masks = finder.masks_of(batch, pad, key)
    viewer = Viewer(batch, masks, _config(dataset), dictionary)
    shown = []
    for row, index in enumerate(batch["id"].tolist()[: samples or _USUAL_SAMPLES[viewer.kind]]):
        mask = masks.first_of(row)
        shown.append(
            {
                "id": index,
                "address": addresses[row],
                "name": public(dataset.sample_name(index) or os.path.basename(addresses[row])),
                "masked": None if mask is None else int(mask.sum()),
                "view": viewer.view(row),
            }
        )
    return {
        "update": update,
        "size": batch["nsentences"],
        "tensors": shapes_of(batch),
        "masks_drawn_by": masks.drawn_by,
        "masks_per_sample": 0 if masks.rows is None else masks.rows.shape[1],
        "shown_as": viewer.kind,
        "why_no_masks": masks.why_none,
        "samples": shown,
    }


def _dictionary(task: Task, dataset: Dataset, batch: Batch) -> Dictionary | None:
    owner = getattr(task, "subtasks", {}).get(batch["subtask"], task)
    candidates = [getattr(dataset, "dictionary", None), owner.source_dictionary]
    if batch["net_input"]["mode"] == Modality.TEXT:
        candidates.append(task.source_dictionary)
    return next((found for found in candidates if isinstance(found, Dictionary)), None)


def _config(dataset: Dataset) -> Any:
    return getattr(getattr(dataset, "samples", dataset), "cfg", None)
