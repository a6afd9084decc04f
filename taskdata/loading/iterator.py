"""The iterator: delivers one rank's batches in the schedule's order, and knows where it is."""

from __future__ import annotations

import copy
import itertools
import json
import logging
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from taskdata import keys
from taskdata.addresses import public
from taskdata.config.groups import DatasetConfig, OptimizationConfig
from taskdata.config.schema import check_values
from taskdata.errors import ConfigError, DataError, StateError, blame
from taskdata.loading.arrays import as_tensors
from taskdata.loading.dataset import Dataset
from taskdata.loading.fetcher import NO_ID, Batch, SkippedSamples
from taskdata.loading.read_ahead import announced
from taskdata.loading.shards import Shard, read_too_early, require_right_share
from taskdata.loading.state import SubtaskData, whole_state
from taskdata.loading.workers.pool import Prefetcher
from taskdata.planning.mix import describe_mix
from taskdata.planning.schedule import Schedule
from taskdata.planning.state import Restored, restore_position, save_position, unpacked
from taskdata.planning.updates import Delivery, Position
from taskdata.system.parallel import in_lists

logger = logging.getLogger(__name__)

DEFAULT_MAX_UPDATE = 1000
_BURST = 64
# A gradient scaler or a non-finite loss skips a step now and then, but not in a steady rhythm.
_STEADY_STEPS = 3


class StartPoint(NamedTuple):
    """Where the caller put the iterator: at a state, else after `update`, else at an epoch."""

    epoch: int = 1
    update: int | None = None
    state: Mapping[str, Any] | None = None


class GroupedEpochBatchIterator:
    """Delivers one rank's batches. Each loop over it runs to the end of an epoch.

    You get one from `Task.get_batch_iterator` or `build_loader`. It finds its own share of the
    data, and is not a `DataLoader`, so that Lightning and Accelerate do not shard it again.

    A batch is a dict. Beside the dataset's keys it has `id`, `net_input`, `subtask`, `ends_update`
    and `filler`. Step the optimizer when `ends_update` is true. A filler is a batch that only keeps
    the ranks in step, so run it, but multiply its loss by zero.

    Example:
        >>> batches = taskdata.build_loader(range(6), batch_size=2)
        >>> first = next(iter(batches))
        >>> resumed = taskdata.build_loader(range(6), batch_size=2)
        >>> resumed.load_state_dict(batches.state_dict())
        >>> sorted(torch.cat([batch["id"] for batch in [first, *resumed]]).tolist())
        [0, 1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        subtasks: Mapping[str, SubtaskData],
        schedule: Schedule,
        shard: Shard,
        epoch: int,
        cfg: DatasetConfig,
        for_evaluation: Callable[[], GroupedEpochBatchIterator] | None,
    ) -> None:
        """`for_evaluation` makes one that reads the data as validation does, unless this does."""
        self._subtasks, self._shard, self._cfg = subtasks, shard, cfg
        self._for_evaluation = for_evaluation
        self._evaluation: GroupedEpochBatchIterator | None = None
        self._skipped = SkippedSamples(cfg.max_errors)
        self._count_skipped_lines(is_logged=shard.rank == 0)
        self._creator_pid = os.getpid()
        # The second also knows where the mix last changed, once a state has said so.
        self._configured = self.schedule = schedule
        # Kept as it was given: the place that it stands for depends on the number of ranks.
        self.start_point = StartPoint(epoch)
        self.position = schedule.start_of(epoch)
        self._epoch = epoch
        self._has_delivered = self._has_told_length = False
        self._updates_delivered = self._round_reported = 0
        self._prefetcher: Prefetcher | None = None
        self._deliveries: Iterator[Delivery] | None = None
        # Only while the shard is a guess: a process group may start between any two batches.
        self._has_group: Callable[[], bool] | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop, counted from 1. Before any loop, that of the first."""
        return self._epoch

    @property
    def next_epoch_idx(self) -> int:
        """The epoch that the next batch belongs to."""
        return self.position.epoch

    @property
    def update_freq(self) -> int:
        """How many of this rank's batches make up the update that the next batch belongs to."""
        return self.schedule.steps(self.position.epoch)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """The broken samples that this rank has left out under `dataset.on_error=skip`.

        Each is a dict of `subtask`, `id`, `address` and `cause`. Broken lines of text are listed
        from the start, on every rank, with the id -1.
        """
        return list(self._skipped.records.values())

    def end_of_epoch(self) -> bool:
        """Tells a finished loop from one that was broken off.

        Returns:
            Whether the last batch of `epoch` has been delivered.
        """
        return self.position.epoch > self._epoch

    def __len__(self) -> int:
        """Counts an epoch's batches without reading any. Epochs may differ in length.

        Returns:
            The number of this rank's batches in the whole epoch that the next loop runs, including
            fillers and any that have already been delivered.
        """
        self.follow_ranks()
        self._has_told_length = True
        return self.epoch_length()

    def __iter__(self) -> EpochLoop:
        """Starts a loop over the rest of this epoch, or over the next if this one is finished.

        After a `break`, training goes on with the next batch, and evaluation starts again.

        Returns:
            An iterator of batches. If a sample cannot be loaded, it raises `DataError` with the
            sample's address, and the position does not move.
        """
        return self.next_epoch_itr()

    def next_epoch_itr(
        self,
        shuffle: bool = True,
        fix_batches_to_gpus: bool = False,
        set_dataset_epoch: bool = True,
    ) -> EpochLoop:
        """Starts a loop as `iter(batches)` does, under fairseq's name.

        Args:
            shuffle: If false, the data is read as in validation, and the position does not move.
            fix_batches_to_gpus: Ignored, since no batch belongs to a GPU.
            set_dataset_epoch: Ignored, since datasets call `current_pass` instead.

        Returns:
            An iterator of batches, which also has a length and `has_next()`.
        """
        if not shuffle and self._for_evaluation is not None:
            if self._evaluation is not None:
                self._evaluation.close()
            self._evaluation = self._for_evaluation()
            self._evaluation._skipped = self._skipped
            return self._evaluation.next_epoch_itr()
        if self._for_evaluation is None and self._has_delivered:
            # A loop that was broken off, as by a sanity check, must not shorten the next.
            self.start_point, self._has_delivered = StartPoint(self.position.epoch), False
            self._move_to(self.schedule.start_of(self.position.epoch))
        self.follow_ranks()
        self._epoch = self.position.epoch
        return EpochLoop(self)

    def endless(self) -> Iterator[Batch]:
        """Goes on from epoch to epoch, for a loop that counts updates.

        Returns:
            An iterator of batches that starts at the current position and never ends.
        """
        return itertools.chain.from_iterable(itertools.repeat(self))

    def seek(self, update: int) -> None:
        """Moves to where a run would be after some updates, without reading any sample.

        That run is taken to have had this iterator's config and number of ranks throughout.

        Args:
            update: How many updates have been made.

        Raises:
            ConfigError: `update` is negative.
        """
        check_values(update := operator.index(update), "seek", {"at_least": 0})
        self._go_to(StartPoint(update=update))

    def state_dict(self) -> dict[str, Any]:
        """Saves the position after the last batch that was delivered, even within an update.

        Returns:
            A small dict of JSON values. It is the same on all ranks, so any one can save it. You
            may read its `epoch` and `updates_in_epoch`.
        """
        self.follow_ranks()
        data = {name: subtask.record() for name, subtask in self._subtasks.items()}
        return save_position(self.position, self.schedule, data)

    def load_state_dict(self, state: Mapping[str, Any], update: int | None = None) -> None:
        """Goes on from a saved position, with no sample repeated or lost.

        The number of ranks, `update_freq` and the mix may all differ from when it was saved.

        Args:
            state: What `state_dict` returned.
            update: How many updates have been made, which `task.mix.schedule` goes by. Give it if
                the state was saved under ratios, since it can then only be estimated.

        Raises:
            TaskdataError: The state is damaged, is from a later release, or was saved with other
                data or batching settings.
        """
        check_values(update, "update", {"at_least": 0})
        state = whole_state(state, self._fits) or {}
        self._go_to(StartPoint(update=None if update is None else int(update), state=state))

    def check_accumulation(self, optimizer: Any) -> None:
        """Guards against a loop whose gradient accumulation differs from `update_freq`.

        From now on, `optimizer.step()` raises `ConfigError` if it comes in the middle of an update,
        or steadily comes only once in several. Such steps would mix sub-tasks.

        Args:
            optimizer: A torch optimizer, or Accelerate's or Lightning's wrapper of one.
        """
        steps = deque([self._updates_delivered], _STEADY_STEPS + 1)

        def check(*hook_arguments: Any) -> None:
            steps.append(self._updates_delivered)
            gap, *others = (after - before for before, after in itertools.pairwise(steps))
            if self.position.open_update is not None:
                fault = "in the middle of an update"
            elif gap > 1 and others == [gap] * (_STEADY_STEPS - 1):
                fault = f"only once in {gap} updates"
            else:
                return
            raise ConfigError(
                f"The optimizer steps {fault}, so its steps mix sub-tasks. The loop must "
                f"accumulate exactly optimization.update_freq ({self.update_freq}) batches: step "
                'when batch["ends_update"] is true.'
            )

        # Accelerate and Lightning wrap the optimizer, and step the inner one.
        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(check)

    def addresses(self, batch: Batch) -> list[str]:
        """Says where a batch's samples came from.

        Args:
            batch: A batch from this iterator.

        Returns:
            An address for each sample, such as its file's path, with any secrets removed.
        """
        dataset = self._subtasks[batch["subtask"]].fetcher.dataset
        return ["" if n == NO_ID else public(dataset.address(n)) for n in dataset.ids_in(batch)]

    def close(self) -> None:
        """Ends all its threads and processes. A later loop starts new ones at the same place."""
        self._deliveries = None
        if self._prefetcher is not None:
            self._prefetcher = None
            self._close_workers()
        if self._evaluation is not None:
            self._evaluation.close()

    def __enter__(self) -> GroupedEpochBatchIterator:
        """Starts a `with` block, at whose end `close` is called.

        Returns:
            The iterator itself.
        """
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as `mp.spawn` hands each rank, starts workers of its own."""
        running = dict.fromkeys(["_prefetcher", "_deliveries", "_evaluation", "_close_workers"])
        return {**vars(self), **running}

    # What the trainer and the tools use, beside `schedule` and `position`. None of it is public.

    @property
    def rank(self) -> int:
        return self._shard.rank

    @property
    def datasets(self) -> dict[str, Dataset]:
        return {name: subtask.fetcher.dataset for name, subtask in self._subtasks.items()}

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: subtask.fingerprint for name, subtask in self._subtasks.items()}

    @property
    def digests(self) -> dict[str, str]:
        return {name: subtask.digests for name, subtask in self._subtasks.items()}

    def state_digest(self) -> str:
        """Of an iterator for evaluation, a text that changes when its batches would."""
        # Unpacked, since runs have the digest of that form on record.
        return keys.digest(json.dumps(unpacked(self.state_dict()), sort_keys=True))

    def sample_counts(self) -> dict[str, int]:
        """How many samples each sub-task has in a loop for evaluation, over all ranks."""
        self.follow_ranks()
        if self._for_evaluation is not None:
            raise ConfigError(
                "These batches are for training, which may repeat samples. Get them with "
                "get_batch_iterator(..., evaluation=True)."
            )
        return {name: s.passes.sample_count(0) for name, s in self.schedule.streams.items()}

    def skip_updates(self, count: int) -> None:
        """Moves on from the end of an update. No sample is read."""
        self._restart_at(self.schedule.skip(self.position, count))

    def count_updates_from(self, update: int) -> None:
        """Its data starts afresh in a run that has made this many updates, which shares go by."""
        tally = self.position.tally._replace(updates=update)
        self._restart_at(self.position._replace(tally=tally))

    def last_update(self, cfg: OptimizationConfig, update: int) -> int:
        """Where a run ends that has come here in `update` updates."""
        limits = [cfg.max_update] if cfg.max_update else []
        if cfg.max_epoch:
            limits.append(update + self.schedule.updates_through(cfg.max_epoch, self.position))
        return min(limits, default=DEFAULT_MAX_UPDATE)

    def describe_epoch(self) -> list[str]:
        """A line for each sub-task about what comes next, and one for each change of shares."""
        datasets, phrases = self.datasets, self.schedule.describe(self.position)
        lines = [f"{name}: {len(datasets[name]):,} samples; {phrases[name]}" for name in phrases]
        _, *later = self.schedule.mixes_from(self.position.tally.updates)
        return [*lines, *map(describe_mix, later)]

    def try_loading(self) -> None:
        """Finds now, not when its turn comes, that a sub-task's files are not where it says."""
        for subtask in self._subtasks.values():
            subtask.fetcher.require_present()

    def only(self, subtask: str) -> GroupedEpochBatchIterator:
        """Of an iterator for evaluation, another for one sub-task, which reads nothing ahead."""
        schedule = replace(self.schedule, streams={subtask: self.schedule.streams[subtask]})
        cfg = replace(self._cfg, num_workers=0)
        data = {subtask: self._subtasks[subtask]}
        other = GroupedEpochBatchIterator(data, schedule, self._shard, 1, cfg, None)
        other._skipped = self._skipped
        return other

    def watch_skipping(
        self, on_new: Callable[[dict[str, Any]], None], *others: GroupedEpochBatchIterator
    ) -> None:
        """From now on it counts broken samples together with `others`, and tells of each."""
        for other in others:
            other._skipped = self._skipped
            other._count_skipped_lines(is_logged=False)
        for record in self.skipped if self.rank == 0 else ():  # All ranks have the same lines.
            on_new(record)
        self._skipped.on_new = on_new

    # What a loop over it uses, beside `start_point`.

    def epoch_length(self) -> int:
        return self.schedule.epoch_updates(self.position) * self.update_freq

    def follow_ranks(self, is_mid_loop: bool = False) -> None:
        """Deals the batches anew, if the ranks have become known since the iterator was made."""
        was, now = self._shard, self._shard.refreshed()
        if (was.world_size, was.rank) == (now.world_size, now.rank):
            self._shard = now
            return
        # Validation begins again with each loop, so that what it read earlier does no harm.
        if self._has_delivered and (is_mid_loop or self._for_evaluation is not None):
            raise read_too_early(was, now)
        length = self.epoch_length()
        self._go_to(self.start_point)
        if self._has_told_length and self.epoch_length() != length and now.rank == 0:
            logger.warning(
                "len(batches) was %d before the ranks were known, and is %d on %d of them",
                *(length, self.epoch_length(), now.world_size),
            )

    def begin_loop(self) -> None:
        import torch.distributed as distributed

        require_right_share(self._shard, self._creator_pid)
        may_change = self._shard.is_guess and distributed.is_available()
        self._has_group = distributed.is_initialized if may_change else None

    def next_batch(self, epoch: int) -> Batch | None:
        """None once that epoch is over."""
        if self._has_group and self._has_group():
            self.follow_ranks(is_mid_loop=True)
            self._has_group = None
        if self.position.epoch != epoch:
            return None
        try:
            if self._deliveries is None:  # First, since worker processes copy the datasets.
                self._deliveries = self._rest_of_epoch()
            if (prefetcher := self._prefetcher) is None:
                fetchers = {name: subtask.fetcher for name, subtask in self._subtasks.items()}
                prefetcher = Prefetcher(fetchers, self._cfg, self._shard.world_size)
                self._prefetcher = prefetcher
                self._close_workers = weakref.finalize(self, prefetcher.workers.close)
            if self._round_reported != self.position.round:
                self._report_dropped()
            if (taken := prefetcher.take(self._deliveries)) is None:
                # Fractional ratios can leave an epoch with no batch.
                self._move_to(self.schedule.start_of(epoch + 1))
                return None
            delivery, wait = taken
            try:
                planned = fetched = wait()
                if planned.broken:
                    others = map(prefetcher.start, self.schedule.substitutes(delivery))
                    name, dataset = delivery.subtask, self.datasets[delivery.subtask]
                    fetched = self._skipped.first_readable(name, dataset, planned, others)
            except DataError:
                with blame(f'In "{delivery.subtask}"'):
                    raise
        except BaseException:
            self.close()  # The position has not moved, so a later loop tries this batch again.
            raise
        if delivery.after.epoch != epoch:
            self._deliveries = None
        self.position, self._has_delivered = delivery.after, True
        self._updates_delivered += delivery.ends_update
        batch = as_tensors(fetched.value)
        batch["subtask"] = delivery.subtask
        batch["filler"] = delivery.filler or fetched is not planned
        batch["ends_update"] = delivery.ends_update
        return batch

    def _rest_of_epoch(self) -> Iterator[Delivery]:
        # No sooner, since another iterator may read the same datasets as another rank.
        for dataset in self.datasets.values():
            for _, column in dataset.file_columns():
                column.rank, column.world_size = self.rank, self._shard.world_size
        deliveries = self.schedule.deliveries(self.schedule.updates(self.position), self.rank)
        # Planning takes half as long when no batch pushes it out of the CPU's cache in between.
        in_bursts = itertools.chain.from_iterable(in_lists(deliveries, _BURST))
        return announced(in_bursts, self.datasets, self.schedule)

    def _count_skipped_lines(self, is_logged: bool) -> None:
        for name, dataset in self.datasets.items():
            self._skipped.add_lines(name, dataset, is_logged)

    def _go_to(self, start: StartPoint) -> None:
        shard = self._shard.refreshed()
        schedule = replace(self._configured, world_size=shard.world_size)
        if start.state is None:
            position = schedule.skip(schedule.start_of(start.epoch), start.update or 0)
            found = Restored(schedule, position)
        else:
            found = restore_position(start.state, schedule, self._is_same_data, start.update)
        self._shard, self._configured, self.start_point = shard, schedule, copy.deepcopy(start)
        self.schedule = found.schedule
        self._restart_at(found.position)
        for name, subtask in self._subtasks.items():
            if subtask.adopt_settings(found.lasting.get(name)):
                self.close()  # The workers hold the other dataset.
                if name in found.lasting and self.rank == 0:
                    settings = subtask.lasting_settings.items()
                    kept = ", ".join(f"{key}={json.dumps(value)}" for key, value in settings)
                    logger.warning("%s: the run keeps %s, as its saved state has it", name, kept)
        if found.changes and self.rank == 0:
            logger.warning("The mix has changed: %s", "; ".join(found.changes))

    def _is_same_data(self, subtask: str, fingerprint: str, digests: str) -> bool:
        return self._subtasks[subtask].matches(fingerprint, digests)

    def _fits(self, state: Mapping[str, Any]) -> bool:
        try:
            restore_position(state, self._configured, self._is_same_data, None)
        except StateError:
            return False
        return True

    def _restart_at(self, position: Position) -> None:
        self._move_to(position)
        self._epoch, self._has_delivered = position.epoch, False

    def _move_to(self, position: Position) -> None:
        if self._prefetcher and self._prefetcher.pending:
            self.close()
        self.position, self._deliveries, self._round_reported = position, None, 0

    def _report_dropped(self) -> None:
        self._round_reported = self.position.round
        for name, totals in self.schedule.rest_of_round(self.position).items():
            if totals.dropped and self.rank == 0:
                logger.warning(
                    "%s: skip_remainder_batch drops %d of the %d batches left in epoch %d",
                    *(name, totals.dropped, totals.batches, self.position.epoch),
                )


class EpochLoop:
    """The batches left in one epoch."""

    def __init__(self, batches: GroupedEpochBatchIterator) -> None:
        self._batches = batches
        self._has_begun = False
        self._start: StartPoint | None = None
        self._catch_up()

    def __len__(self) -> int:
        self._catch_up()
        return self._length

    def __iter__(self) -> EpochLoop:
        return self

    def __next__(self) -> Batch:
        if not self._has_begun:
            self._catch_up()
            self._batches.begin_loop()
            self._has_begun = True
        if (batch := self._batches.next_batch(self._epoch)) is None:
            raise StopIteration
        return batch

    def has_next(self) -> bool:
        self._catch_up()
        return self._batches.position.epoch == self._epoch

    def _catch_up(self) -> None:
        """A trainer may take its loop first, and only then start its ranks or load a state."""
        if not self._has_begun:
            (batches := self._batches).follow_ranks()
            if self._start is not batches.start_point:
                self._start = batches.start_point
                self._epoch, self._length = batches.epoch, batches.epoch_length()
