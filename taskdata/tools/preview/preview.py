"""Gathers all that the page shows."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig
from tqdm import tqdm

from taskdata.tasks.setup import load_split, setup_task
from taskdata.tools.plan.forecast import forecast_of
from taskdata.tools.preview.batches import describe_batch, first_updates
from taskdata.tools.preview.lengths import histogram
from taskdata.tools.preview.masks import MaskFinder

_BINS = 800  # About one for each pixel of the chart.


def preview(cfg: DictConfig, world_size: int, count: int, samples: int | None) -> dict[str, Any]:
    """The forecast, with each sub-task's `lengths`, and rank 0's batches of `count` updates."""
    task = setup_task(cfg)
    task.context = replace(task.context, plans_only=True)  # A few batches are worth no preload.
    dataset, finder = load_split(task, task.context.dataset.train_subset), MaskFinder(task)
    with task.get_batch_iterator(
        dataset, num_shards=world_size, shard_id=0, num_workers=0
    ) as batches:
        schedule, datasets = batches.schedule, batches.datasets
        ahead = forecast_of(task, batches, cfg, _BINS)
        report = {"task": task.name, **asdict(ahead)}
        for part in task.subtask_splits(dataset):
            ids = schedule.streams[part.name].passes.sampler.samples.ids
            lengths = histogram(datasets[part.name], ids)
            report["subtasks"][part.name].update(mode=part.mode, lengths=lengths, shown=[])
        updates = first_updates(schedule, ahead, count)
        for update in tqdm(updates, "loading", unit="batch", delay=1, disable=None, leave=False):
            batches.seek(update - 1)
            batch = next(batches.endless())
            name, addresses = batch["subtask"], batches.addresses(batch)
            report["subtasks"][name]["shown"].append(
                describe_batch(task, batch, addresses, datasets[name], update, finder, samples)
            )
    return report
