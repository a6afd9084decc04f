"""What a run will be given, in its first epoch and over its whole length. No sample is read."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from taskdata.config.groups import RunConfig
from taskdata.errors import listed
from taskdata.loading.dataset import Dataset, Lengths
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.planning.blend import BlendPasses
from taskdata.planning.passes import Cursor, Passes
from taskdata.planning.schedule import Schedule
from taskdata.planning.updates import Position
from taskdata.system.progress import progress_bar
from taskdata.tasks.base import Task
from taskdata.tasks.setup import load_split, load_validation, setup_task
from taskdata.tasks.subtask_split import as_dataset

_ORDER_SHOWN = 200
# A sub-task is repeated many times at this many passes, or at the second times those of another.
_MANY_PASSES, _MANY_MORE = 40, 10


@dataclass(frozen=True)
class CorpusForecast:
    """A corpus of a blend. Its size is in hours or tokens, as its sub-task's is."""

    usable: int
    hours: float | None
    tokens: int | None
    #: Of the sizes, or of the samples where they have none.
    share: float
    #: Worked out from what the first batches hold, since only planning all of them would tell.
    run_passes: float


@dataclass(frozen=True)
class SubtaskForecast:
    """Up to `cropped`, the first epoch: each echo counts, and no filler does."""

    samples: int
    #: Samples whose sizes stand for time have hours, and others with sizes have tokens.
    hours: float | None
    tokens: int | None
    batches: int
    updates: int
    share: float
    fillers: int
    #: The part of the batches' positions that is padding. None without sizes.
    padding: float | None
    #: The part of the samples that is cut off, by a limit or to a batch's shortest.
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
    corpora: dict[str, CorpusForecast]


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


class _Stretch(NamedTuple):
    """Consecutive batches of a sub-task, each delivered this many `times`."""

    start: Cursor
    batches: int
    times: int


@dataclass
class _Contents:
    """What the first epoch holds of a sub-task. Each echo counts, and no filler does."""

    updates: int = 0
    stretches: list[_Stretch] = field(default_factory=list)
    samples: int = 0
    #: The sum of the samples' sizes: as delivered, with their padding, and before any crop.
    size: int = 0
    padded_size: int = 0
    whole_size: int = 0

    @property
    def batches(self) -> int:
        return sum(stretch.batches * stretch.times for stretch in self.stretches)

    def add(self, stretch: _Stretch, passes: Passes) -> None:
        start, batches, times = self.stretches[-1] if self.stretches else (stretch.start, 0, 0)
        if times == stretch.times and passes.advance(start, batches) == stretch.start:
            self.stretches[-1] = _Stretch(start, batches + stretch.batches, times)
        else:
            self.stretches.append(stretch)

    def measure(self, passes: Passes, dataset: Dataset, progress: Callable[[int], object]) -> None:
        """Counts the samples of the stretches. `progress` is told of batches."""
        lengths, batcher = dataset.describe_lengths(), passes.sampler.batcher
        for start, count, times in self.stretches:
            for piece in passes.pieces(start, count):
                self.samples += len(piece.ids) * times
                if dataset.sizes is not None:
                    whole = sizes = dataset.sizes[piece.ids].astype(np.int64)
                    if lengths and lengths.crop:
                        whole, sizes = lengths.crop(piece.ids, piece.bounds)
                    self.size += int(sizes.sum()) * times
                    self.padded_size += batcher.padded_size(sizes, piece.bounds) * times
                    self.whole_size += int(whole.sum()) * times
                progress(len(piece) * times)


def _first_epoch(schedule: Schedule) -> dict[str, _Contents]:
    """With the updates and stretches, but not yet measured."""
    found = {name: _Contents() for name in schedule.streams}
    position, left = schedule.start_of(1), schedule.updates_in(1)
    while left:
        # A round at a time, since each may drop its last batches.
        rest = schedule.rest_of_round(position).values()
        most = min(left, max(sum(share.updates for share in rest), 1)) if rest else left
        turns, after = schedule.leg(position, most)
        for name, lane in schedule.lanes(position).items():
            whole = lane.batches - lane.after(turns[name]).batches
            stretch = _Stretch(position.places[name].cursor, whole, lane.echo)
            found[name].add(stretch, schedule.streams[name].passes)
            found[name].updates += turns[name]
        position, left = after, left - sum(turns.values())
    for name, (cursor, group) in position.places.items():
        if group:
            found[name].stretches.append(_Stretch(cursor, group.size, group.progress // group.size))
    return found


def open_plan(task: Task, world_size: int) -> GroupedEpochBatchIterator:
    """Rank 0's training iterator, for its plan and a few batches, which are worth no preload."""
    task.context = replace(task.context, plans_only=True)
    dataset = load_split(task, task.context.dataset.train_subset)
    return task.get_batch_iterator(dataset, num_shards=world_size, shard_id=0, num_workers=0)


def forecast(cfg: RunConfig, world_size: int, bins: int) -> Forecast:
    """Of a new run. A short run has a bin for each update."""
    task = setup_task(cfg)
    return forecast_of(task, open_plan(task, world_size), cfg, bins)


def forecast_of(
    task: Task, batches: GroupedEpochBatchIterator, cfg: RunConfig, bins: int
) -> Forecast:
    """Of an iterator that has not moved yet."""
    schedule, start, datasets = batches.schedule, batches.position, batches.datasets
    last = batches.last_update(cfg.optimization, 0)
    epoch = _first_epoch(schedule)
    total = sum(contents.batches for contents in epoch.values())
    with progress_bar("sizing epoch 1", total, "batch") as bar:
        for name, contents in epoch.items():
            contents.measure(schedule.streams[name].passes, datasets[name], bar.update)
    binned, end = _bins(schedule, start, last, min(bins, last))
    subtasks = {
        name: _subtask(name, contents, datasets[name], schedule, binned, end)
        for name, contents in epoch.items()
    }
    first_updates = itertools.islice(schedule.endless(start), min(last, _ORDER_SHOWN))
    skipped = cfg.optimization.skipped_ranges
    return Forecast(
        data=_report(task),
        world_size=schedule.world_size,
        batches_per_update=schedule.width(1),
        epoch_updates=schedule.updates_in(1),
        run_updates=last,
        run_epochs=end.epoch - (end.updates == 0),
        subtasks=subtasks,
        order=[update.subtask for update in first_updates],
        bins=binned,
        mix=schedule.mixes_from(0),
        skip_updates=[(span[0], span[-1]) for span in skipped],
        warnings=list(_warnings(subtasks, schedule, last, skipped)),
    )


def _report(task: Task) -> dict[str, dict[str, str]]:
    load_validation(task)
    lines: dict[str, dict[str, str]] = {}
    for split, dataset in task.datasets.items():
        for subtask in task.subtask_splits(dataset):
            for part in subtask.parts():
                lines.setdefault(part.name, {})[split] = as_dataset(part).describe()
    return lines


def _bins(
    schedule: Schedule, position: Position, last: int, count: int
) -> tuple[list[Bin], Position]:
    bins = []
    with progress_bar("planning the run", last, "update") as bar:
        for before, end in itertools.pairwise(last * n // count for n in range(count + 1)):
            updates = Counter(dict.fromkeys(schedule.streams, 0))
            for turns, after in schedule.legs(position, end - before):
                position = after
                updates.update(turns)
                bar.update(sum(turns.values()))
            bins.append(Bin(before + 1, end, dict(updates)))
    return bins, position


def _subtask(
    name: str,
    epoch: _Contents,
    dataset: Dataset,
    schedule: Schedule,
    bins: list[Bin],
    end: Position,
) -> SubtaskForecast:
    passes, (cursor, group) = schedule.streams[name].passes, end.places[name]
    cursor = passes.advance(cursor, group.size if group else 0)
    lengths, usable = dataset.describe_lengths(), passes.sampler.samples.count
    hours = tokens = padding = cropped = sound_used = None
    if dataset.sizes is not None:
        tokens, padding = epoch.size, 1 - epoch.size / epoch.padded_size if epoch.size else 0.0
        if lengths and lengths.sizes_per_second:
            hours, tokens = epoch.size / lengths.sizes_per_second / 3600, None
        if lengths and lengths.crop:
            cropped = 1 - epoch.size / epoch.whole_size if epoch.size else 0.0
        if lengths and lengths.crop and lengths.total_sound:
            kept = np.zeros(len(dataset.sizes), np.uint32)  # A repeated sample counts once.
            for piece in passes.pieces(Cursor(0, 0), passes.count(0)):
                sizes = lengths.crop(piece.ids, piece.bounds)[1]
                np.maximum.at(kept, piece.ids, sizes.astype(np.uint32))
            sound_used = int(kept.sum(dtype=np.int64)) / lengths.total_sound
    run_updates = sum(each.updates[name] for each in bins)
    return SubtaskForecast(
        samples=epoch.samples,
        hours=hours,
        tokens=tokens,
        batches=epoch.batches,
        updates=epoch.updates,
        share=epoch.updates / schedule.updates_in(1),
        fillers=epoch.updates * schedule.width(1) - epoch.batches,
        padding=padding,
        cropped=cropped,
        sound_used=sound_used,
        usable=usable,
        filtered=len(dataset) - usable + (lengths.filtered if lengths else 0),
        run_updates=run_updates,
        run_share=run_updates / bins[-1].last,
        run_passes=cursor.pass_number + cursor.batch / passes.count(cursor.pass_number),
        corpora=_corpora(passes, cursor, lengths) if isinstance(passes, BlendPasses) else {},
    )


def _corpora(
    passes: BlendPasses, end: Cursor, lengths: Lengths | None
) -> dict[str, CorpusForecast]:
    blend, per_second = passes.sampler, lengths and lengths.sizes_per_second
    delivered = passes.distance(Cursor(0, 0), end) * passes.size_of_a_batch()
    has_tokens = blend.samples.sizes is not None and not per_second
    return {
        corpus.name: CorpusForecast(
            usable=corpus.sampler.samples.count,
            hours=corpus.size / per_second / 3600 if per_second else None,
            tokens=corpus.size if has_tokens else None,
            share=share,
            run_passes=share * delivered / corpus.size,
        )
        for corpus, share in zip(blend.corpora, blend.mix.amounts.values(), strict=True)
    }


def _warnings(
    subtasks: dict[str, SubtaskForecast], schedule: Schedule, last: int, skipped: list[range]
) -> Iterator[str]:
    fewest = min(each.run_passes for each in subtasks.values() if each.run_updates)
    for name, each in subtasks.items():
        if each.fillers > each.batches:
            yield (
                f'"{name}" is mostly fillers: {each.fillers:,} beside its {each.batches:,} '
                "batches. Give it smaller batches or a higher ratio, or use task.mix, which needs "
                "none."
            )
        times = each.run_passes * schedule.streams[name].echo
        if not each.corpora and (times >= _MANY_PASSES or times >= _MANY_MORE * max(fewest, 1)):
            yield (
                f'"{name}" is repeated many times: the run sees each sample {times:,.0f} times. '
                "If that is not meant, give it more data or less of the mix."
            )
        echo = schedule.streams[name].echo
        passes = {corpus: own.run_passes * echo for corpus, own in each.corpora.items()}
        bar = min(_MANY_PASSES, _MANY_MORE * max(min(passes.values(), default=0), 1))
        if many := sorted((c for c in passes if passes[c] >= bar), key=passes.__getitem__)[::-1]:
            yield (
                f'"{name}" repeats {listed(many)} many times: the run sees each sample of the '
                f"first {passes[many[0]]:,.0f} times. If that is not meant, lower the weight."
            )
        if not each.run_updates:
            yield f'"{name}" gets none of the {last:,} updates. Give it more of the mix.'
    for update in (mix["update"] for mix in schedule.mixes_from(0) if mix["update"] > last):
        yield f"task.mix.schedule has update {update:,}, but the run ends at {last:,}."
    for update in (each.start for each in skipped if each.start > last):
        yield f"optimization.skip_updates has update {update:,}, but the run ends at {last:,}."
