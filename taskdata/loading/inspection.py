"""What our own commands ask of an iterator, beyond its public methods. None of it moves it."""

from __future__ import annotations

from taskdata.loading.iterator import GroupedEpochBatchIterator


def describe_epoch(batches: GroupedEpochBatchIterator) -> list[str]:
    """A line for each sub-task about the whole of the epoch that comes next."""
    schedule, epoch = batches._schedule, batches.next_epoch_idx
    return [
        f"{name}: {len(batches._feeds[name].dataset):,} samples; epoch {epoch} has "
        f"{share.batches:,} batches and {share.fillers:,} fillers in {share.updates:,} updates"
        for name, share in schedule.rest_of_epoch(schedule.start_of(epoch)).items()
    ]


def updates_left(batches: GroupedEpochBatchIterator, last_epoch: int) -> int:
    """The number of updates from here to the end of `last_epoch`."""
    schedule, position = batches._schedule, batches._position
    starts = map(schedule.start_of, range(position.epoch + 1, last_epoch + 1))
    positions = [position, *starts] if position.epoch <= last_epoch else []
    return sum(share.updates for at in positions for share in schedule.rest_of_epoch(at).values())


def try_loading(batches: GroupedEpochBatchIterator) -> None:
    """Finds now, not when its turn comes, that a sub-task's files are not where it says."""
    for feed in batches._feeds.values():
        feed.load_singly(feed.dataset.trial_ids())
