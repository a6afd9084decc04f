"""What a run will be given, in its first epoch and over its whole length. No sample is read."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig
from tqdm import tqdm

from taskdata.config.groups import OptimizationConfig
from taskdata.config.typed import checked_object
from taskdata.loading.dataset import Dataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.planning.schedule import Position, Schedule
from taskdata.planning.steering import mixes_from
from taskdata.tasks.base import Task
from taskdata.tasks.setup import load_split, load_validation, setup_task
from taskdata.tasks.subtask_split import as_dataset
from taskdata.tools.plan.contents import Contents, first_epoch, share_of_sound

_ORDER_SHOWN = 200
# A sub-task is repeated many times at this many passes, or at the second times those of another.
_MANY_PASSES, _MANY_MORE = 40, 10


@dataclass(frozen=True)
class SubtaskForecast:
    """Up to `cropped`, the first epoch: each echo counts, and no filler does."""

    samples: int
    #: Audio has hours, and other samples with sizes have tokens.
    hours: float | None
    tokens: int | None
    batches: int
    updates: int
    share: float
    fillers: int
    #: The part of the batches' positions that is padding. None without sizes.
    padding: float | None
    #: The part of the audio that is cut off, by max_sample_size or to a batch's shortest.
    cropped: float | None
    #: The part of the split's audio that a pass delivers, after filtering and cropping.
    sound_used: float | None
    #: The samples that passes are made of, and the split's others: too short, too long, excluded,
    #: or not selected by the sampler.
    usable: int
    filtered: int
    run_updates: int
    run_share: float
    run_passes: float


@dataclass(frozen=True)
class Bin:
    """How many of the updates `first` to `last` each sub-task has. They count from 1."""

    first: int
    last: int
    updates: dict[str, int]


@dataclass(frozen=True)
class Forecast:
    #: What was understood of the data, by sub-task and then by split.
    data: dict[str, dict[str, str]]
    world_size: int
    #: G, and the number of updates, in the first epoch.
    batches_per_update: int
    epoch_updates: int
    run_updates: int
    #: The epoch of the last update.
    run_epochs: int
    subtasks: dict[str, SubtaskForecast]
    #: The sub-task of each of the first updates.
    order: list[str]
    #: The whole run, in order.
    bins: list[Bin]
    #: Each as {"update": the first with this mix, and "ratios" or "shares": {NAME: number}}.
    mix: list[dict[str, Any]]
    #: Each as (first, last). The other figures count these updates too.
    skip_updates: list[tuple[int, int]]
    warnings: list[str]


def open_plan(task: Task, world_size: int) -> GroupedEpochBatchIterator:
    """Rank 0's training iterator, to be asked for its plan and not for batches."""
    task.context = replace(task.context, plans_only=True)
    dataset = load_split(task, task.context.dataset.train_subset)
    return task.get_batch_iterator(dataset, num_shards=world_size, shard_id=0)


def forecast(cfg: DictConfig, world_size: int, bins: int = 200) -> Forecast:
    """Of a new run of a config from `load_config`. A short run has a bin for each update."""
    task = setup_task(cfg)
    return forecast_of(task, open_plan(task, world_size), cfg, bins)


def forecast_of(
    task: Task, batches: GroupedEpochBatchIterator, cfg: DictConfig, bins: int
) -> Forecast:
    """Of an iterator that has not moved yet."""
    schedule, start, datasets = batches.schedule, batches.position, batches.datasets
    optimization: OptimizationConfig = checked_object(cfg.optimization, "optimization")
    last = batches.last_update(optimization, 0)
    contents = first_epoch(schedule)
    with progress_bar(
        "sizing epoch 1", sum(own.batches for own in contents.values()), "batch"
    ) as bar:
        for name, own in contents.items():
            own.measure(schedule.streams[name].passes, datasets[name], bar.update)
    binned, end = _bins(schedule, start, last, min(bins, last))
    subtasks = {
        name: _subtask(name, own, datasets[name], schedule, binned, end)
        for name, own in contents.items()
    }
    first_updates = itertools.islice(schedule.endless(start), min(last, _ORDER_SHOWN))
    skipped = optimization.skipped_ranges
    return Forecast(
        data=_understood(task),
        world_size=schedule.world_size,
        batches_per_update=schedule.width(1),
        epoch_updates=schedule.updates_in(1),
        run_updates=last,
        run_epochs=end.epoch - (end.updates == 0),
        subtasks=subtasks,
        order=[update.subtask for update in first_updates],
        bins=binned,
        mix=mixes_from(schedule, 0),
        skip_updates=[(own[0], own[-1]) for own in skipped],
        warnings=list(_warnings(subtasks, schedule, last, skipped)),
    )


def _understood(task: Task) -> dict[str, dict[str, str]]:
    load_validation(task)
    lines: dict[str, dict[str, str]] = {}
    for split, dataset in task.datasets.items():
        for part in task.subtask_splits(dataset):
            lines.setdefault(part.name, {})[split] = as_dataset(part).describe()
    return lines


def progress_bar(label: str, total: int, unit: str) -> tqdm[Any]:
    return tqdm(None, label, total, unit=unit, delay=1, disable=None, leave=False)


def _bins(
    schedule: Schedule, position: Position, last: int, count: int
) -> tuple[list[Bin], Position]:
    bins = []
    with progress_bar("planning the run", last, "update") as bar:
        for before, end in itertools.pairwise(last * n // count for n in range(count + 1)):
            updates = Counter(dict.fromkeys(schedule.streams, 0))
            while left := end - before - updates.total():
                turns, position = schedule.leg(position, left)
                updates.update(turns)
                bar.update(sum(turns.values()))
            bins.append(Bin(before + 1, end, dict(updates)))
    return bins, position


def _subtask(
    name: str, own: Contents, dataset: Dataset, schedule: Schedule, bins: list[Bin], end: Position
) -> SubtaskForecast:
    passes, (cursor, group) = schedule.streams[name].passes, end.places[name]
    cursor = passes.advance(cursor, group.size if group else 0)
    hours = tokens = padding = cropped = sound_used = None
    filtered = len(dataset) - passes.sampler.samples.count
    if dataset.sizes is not None:
        tokens, padding = own.size, 1 - own.size / own.padded_size if own.size else 0.0
    if isinstance(dataset, AudioDataset):
        hours, tokens = own.size / dataset.cfg.sample_rate / 3600, None
        filtered += dataset.too_short
        cropped = 1 - own.size / own.whole_size if own.size else 0.0
        sound_used = share_of_sound(passes, dataset)
    run_updates = sum(each.updates[name] for each in bins)
    return SubtaskForecast(
        samples=own.samples,
        hours=hours,
        tokens=tokens,
        batches=own.batches,
        updates=own.updates,
        share=own.updates / schedule.updates_in(1),
        fillers=own.updates * schedule.width(1) - own.batches,
        padding=padding,
        cropped=cropped,
        sound_used=sound_used,
        usable=passes.sampler.samples.count,
        filtered=filtered,
        run_updates=run_updates,
        run_share=run_updates / bins[-1].last,
        run_passes=cursor.pass_number + cursor.batch / passes.count(cursor.pass_number),
    )


def _warnings(
    subtasks: dict[str, SubtaskForecast], schedule: Schedule, last: int, skipped: list[range]
) -> Iterator[str]:
    fewest = min(own.run_passes for own in subtasks.values() if own.run_updates)
    for name, own in subtasks.items():
        if own.fillers > own.batches:
            yield (
                f'"{name}" is mostly fillers: {own.fillers:,} beside its {own.batches:,} batches. '
                "Give it smaller batches or a higher ratio, or use task.mix, which needs none."
            )
        times = own.run_passes * schedule.streams[name].echo
        if times >= _MANY_PASSES or times >= _MANY_MORE * max(fewest, 1):
            yield (
                f'"{name}" is repeated many times: the run sees each sample {times:,.0f} times. '
                "If that is not meant, give it more data or less of the mix."
            )
        if not own.run_updates:
            yield f'"{name}" gets none of the {last:,} updates. Give it more of the mix.'
    for update in (mix["update"] for mix in mixes_from(schedule, 0) if mix["update"] > last):
        yield f"task.mix.schedule has update {update:,}, but the run ends at {last:,}."
    for update in (own.start for own in skipped if own.start > last):
        yield f"optimization.skip_updates has update {update:,}, but the run ends at {last:,}."
