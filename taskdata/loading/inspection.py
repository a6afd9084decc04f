"""What our own commands ask of an iterator, beyond its public methods. None of it moves it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskdata.loading.iterator import GroupedEpochBatchIterator


def describe_epoch(batches: GroupedEpochBatchIterator) -> list[str]:
    """A line for each sub-task about the whole of the round that comes next."""
    schedule, position = batches._schedule, batches._position
    whole = "a round of its passes" if schedule.updates_per_epoch else f"epoch {position.epoch}"
    return [
        f"{name}: {len(batches._feeds[name].dataset):,} samples; {whole} has "
        f"{share.batches:,} batches and {share.fillers:,} fillers in {share.updates:,} updates"
        for name, share in schedule.whole_round(position).items()
    ]


def updates_left(batches: GroupedEpochBatchIterator, last_epoch: int) -> int:
    """The number of updates from here to the end of `last_epoch`."""
    schedule, position = batches._schedule, batches._position
    if position.epoch > last_epoch:
        return 0
    later = range(position.epoch + 1, last_epoch + 1)
    own = schedule.epoch_updates(position) - position.updates
    if schedule.updates_per_epoch:
        return own + len(later) * schedule.updates_per_epoch
    return own + sum(schedule.epoch_updates(schedule.start_of(epoch)) for epoch in later)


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
