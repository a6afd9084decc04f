"""What our own commands ask of an iterator, beyond its public methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from taskdata.config.groups import OptimizationConfig
from taskdata.errors import ConfigError
from taskdata.loading.dataset import Dataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.planning.passes import EvaluationPasses
from taskdata.planning.schedule import Position, Schedule
from taskdata.planning.shares import ShareSchedule
from taskdata.planning.steering import describe_mix, mix_of, mixes_from

DEFAULT_MAX_UPDATE = 1000


def describe_epoch(batches: GroupedEpochBatchIterator) -> list[str]:
    """A line for each sub-task about what comes next, and one for each later change of shares."""
    schedule, position = plan_of(batches)
    parts, made = {}, position.tally.updates
    if isinstance(schedule, ShareSchedule):
        for name, amount in mix_of(schedule, made).items():
            count = schedule.streams[name].passes.count(0)
            parts[name] = f"a pass has {count:,} batches, and it gets {amount}"
    else:
        whole = "a round of its passes" if schedule.updates_per_epoch else f"epoch {position.epoch}"
        if any(s.origin and s.origin.round == position.round for s in schedule.streams.values()):
            whole = f"since the mix changed, {whole}"
        for name, share in schedule.whole_round(position).items():
            parts[name] = (
                f"{whole} has {share.batches:,} batches and {share.fillers:,} fillers in "
                f"{share.updates:,} updates"
            )
    feeds, later = batches._feeds, list(map(describe_mix, mixes_from(schedule, made)[1:]))
    return [f"{n}: {len(feeds[n].dataset):,} samples; {part}" for n, part in parts.items()] + later


def plan_of(batches: GroupedEpochBatchIterator) -> tuple[Schedule, Position]:
    return batches._schedule, batches._position


def datasets_of(batches: GroupedEpochBatchIterator) -> dict[str, Dataset]:
    return {name: feed.dataset for name, feed in batches._feeds.items()}


def digests_of(batches: GroupedEpochBatchIterator) -> dict[str, str]:
    """By sub-task, as texts."""
    return batches._digests


def step_over(batches: GroupedEpochBatchIterator, updates: int) -> None:
    """Moves on by this many updates, from the end of one. No sample is read."""
    batches._restore(batches._schedule, batches._schedule.skip(batches._position, updates))


def count_from(batches: GroupedEpochBatchIterator, update: int) -> None:
    """Its data starts afresh in a run that has made this many updates, which shares go by."""
    schedule, position = plan_of(batches)
    batches._restore(schedule, position._replace(tally=position.tally._replace(updates=update)))


def find_last_update(
    cfg: OptimizationConfig, batches: GroupedEpochBatchIterator, update: int
) -> int:
    """Where a run ends that has come here in `update` updates."""
    limits = [cfg.max_update] if cfg.max_update else []
    if cfg.max_epoch:
        limits.append(update + _updates_left(batches, cfg.max_epoch))
    return min(limits, default=DEFAULT_MAX_UPDATE)


def _updates_left(batches: GroupedEpochBatchIterator, last_epoch: int) -> int:
    schedule, position = batches._schedule, batches._position
    if position.epoch > last_epoch:
        return 0
    later = range(position.epoch + 1, last_epoch + 1)
    own = schedule.epoch_updates(position) - position.updates
    return own + sum(map(schedule.updates_in, later))


def try_loading(batches: GroupedEpochBatchIterator) -> None:
    """Finds now, not when its turn comes, that a sub-task's files are not where it says."""
    for feed in batches._feeds.values():
        if not feed.skips_errors:
            feed.load_singly(feed.without_excluded(feed.dataset.trial_ids()))


def watch_skipping(
    on_new: Callable[[dict[str, Any]], None], *iterators: GroupedEpochBatchIterator
) -> None:
    """From now on they count their broken samples together, and tell of each."""
    for batches in iterators:
        batches._skipped = iterators[0]._skipped
    iterators[0]._skipped.on_new = on_new


class EvaluationPlan(NamedTuple):
    """The last three are by sub-task."""

    rank: int
    world_size: int
    datasets: dict[str, Dataset]
    sample_counts: dict[str, int]
    fingerprints: Mapping[str, str]


def evaluation_plan(batches: GroupedEpochBatchIterator) -> EvaluationPlan:
    batches._follow_ranks()
    schedule, counts = batches._schedule, {}
    for name, stream in schedule.streams.items():
        if not isinstance(stream.passes, EvaluationPasses):
            raise ConfigError(
                "These batches are for training, which may repeat samples. Get them with "
                "get_batch_iterator(..., evaluation=True)."
            )
        counts[name] = stream.passes.sample_count
    datasets = datasets_of(batches)
    return EvaluationPlan(
        batches._rank, schedule.world_size, datasets, counts, batches._fingerprints
    )
