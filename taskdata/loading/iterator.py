"""The iterator: delivers one rank's batches in the schedule's order, and knows where it is."""

from __future__ import annotations

import copy
import itertools
import json
import logging
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from taskdata.config.groups import OptimizationConfig
from taskdata.config.schema import check_values
from taskdata.corpus.digests import agree, as_text
from taskdata.errors import ConfigError, DataError, SampleError, StateError, blame
from taskdata.loading.accumulation import AccumulationCheck
from taskdata.loading.arrays import as_tensors
from taskdata.loading.dataset import Dataset
from taskdata.loading.fetcher import Batch, Fetched, Fetcher
from taskdata.loading.flattened_state import is_partial, whole_state
from taskdata.loading.shards import (
    Shard,
    read_too_early,
    refuse_dataloader_workers,
    require_known_share,
    shard_of_group,
    shard_of_launch,
)
from taskdata.loading.skipping import Skipped
from taskdata.loading.workers.prefetch import Lookahead, Prefetch
from taskdata.planning.passes import EvaluationPasses
from taskdata.planning.schedule import Delivery, Position, Schedule
from taskdata.planning.state import restore_position, save_position
from taskdata.planning.steering import describe_epoch
from taskdata.urls import public

logger = logging.getLogger(__name__)

DEFAULT_MAX_UPDATE = 1000
_BURST = 64


class EvaluationPlan(NamedTuple):
    """The last three are by sub-task."""

    rank: int
    world_size: int
    datasets: dict[str, Dataset]
    sample_counts: dict[str, int]
    fingerprints: Mapping[str, str]


class _Start(NamedTuple):
    """Where the caller put the iterator: at a state, else after `update`, else at an epoch."""

    epoch: int = 1
    update: int | None = None
    state: Mapping[str, Any] | None = None


class GroupedEpochBatchIterator:
    """One rank's batches. Each loop over it runs to the end of an epoch.

    Get one from `Task.get_batch_iterator`. It is no `DataLoader`, so that Lightning and Accelerate
    do not shard it a second time.
    """

    def __init__(
        self,
        fetchers: Mapping[str, Fetcher],
        fingerprints: Mapping[str, str],
        is_former: Mapping[str, Callable[[str], bool]],
        schedule: Schedule,
        shard: Shard,
        epoch: int,
        prefetch: Prefetch,
        skipped: Skipped,
        for_evaluation: Callable[[], GroupedEpochBatchIterator] | None,
    ) -> None:
        # The second has the values that the run began with, once a state has said so.
        self._configured_fetchers = self._fetchers = fetchers
        self.fingerprints, self._is_former = fingerprints, is_former
        # The second also knows where the mix last changed, once a state has said so.
        self._configured = self.schedule = schedule
        self._shard = shard
        # Kept as it was given: the place that it stands for depends on the number of ranks.
        self._start = _Start(epoch)
        self._has_delivered = self._has_told_length = False
        self._made_in = os.getpid()
        self._prefetch = prefetch
        self._skipped = skipped
        self._for_evaluation = for_evaluation
        self._evaluation: GroupedEpochBatchIterator | None = None
        self.position = schedule.start_of(epoch)
        self._epoch = epoch
        self._updates_delivered = 0
        self._lookahead: Lookahead | None = None
        self._deliveries: Iterator[Delivery] | None = None
        self._round_reported = 0

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop, from 1. Before any loop, that of the next."""
        return self._epoch

    @property
    def next_epoch_idx(self) -> int:
        """The epoch that the next batch belongs to."""
        return self.position.epoch

    @property
    def update_freq(self) -> int:
        """How many of this rank's batches make the update that the next batch belongs to."""
        return self.schedule.steps(self.position.epoch)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """The `subtask`, `id`, `address` and `cause` of each broken sample left out so far."""
        return list(self._skipped.records.values())

    def end_of_epoch(self) -> bool:
        """Whether the last batch of `epoch` has been delivered."""
        return self.position.epoch > self._epoch

    def __len__(self) -> int:
        """The number of this rank's batches in the whole epoch that the next loop runs."""
        self._follow_ranks()
        self._has_told_length = True
        return self._length()

    def __iter__(self) -> EpochLoop:
        return self.next_epoch_itr()

    def next_epoch_itr(
        self,
        shuffle: bool = True,
        fix_batches_to_gpus: bool = False,
        set_dataset_epoch: bool = True,
    ) -> EpochLoop:
        """A loop over the rest of this epoch, or over the next if this one is finished.

        `shuffle=False` reads the data as validation does, and leaves the position alone. The other
        two arguments are moot: no batch belongs to a GPU, and datasets ask `current_pass`.
        """
        if not shuffle and self._for_evaluation is not None:
            if self._evaluation is not None:
                self._evaluation.close()
            self._evaluation = self._for_evaluation()
            self._evaluation._skipped = self._skipped
            return self._evaluation.next_epoch_itr()
        if self._for_evaluation is None and self._has_delivered:
            # A loop that was broken off, as by a sanity check, must not shorten the next.
            self._start, self._has_delivered = _Start(self.position.epoch), False
            self._move_to(self.schedule.start_of(self.position.epoch))
        self._follow_ranks()
        self._epoch = self.position.epoch
        return EpochLoop(self)

    def endless(self) -> Iterator[Batch]:
        """The batches of one epoch after another, from here on."""
        return itertools.chain.from_iterable(itertools.repeat(self))

    def seek(self, update: int) -> None:
        """Go to where a run of this layout is after `update` updates. No sample is read."""
        check_values(update := operator.index(update), "seek", {"at_least": 0})
        self._go_to(_Start(update=update))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as JSON. It is the same on all ranks."""
        self._follow_ranks()
        fetchers = self._fetchers.items()
        lasting = {
            name: fetcher.dataset._lasting_settings()
            for name, fetcher in fetchers
            if fetcher.training
        }
        # Runs keep a digest of validation's state, which must be the same in any storage.
        is_training = self._for_evaluation is not None
        known = self.digests if is_training else {}
        return save_position(self.position, self.schedule, self.fingerprints, lasting, known)

    @cached_property
    def digests(self) -> dict[str, str]:
        fetchers = self._configured_fetchers.items()
        return {name: as_text(fetcher.dataset._digests()) for name, fetcher in fetchers}

    def _is_same_data(self, subtask: str, saved: Mapping[str, Any]) -> bool:
        fingerprint = saved["fingerprint"]
        if fingerprint != self.fingerprints[subtask] and not self._is_former[subtask](fingerprint):
            return False
        return "digests" not in saved or agree(saved["digests"], self.digests[subtask])

    def load_state_dict(self, state: Mapping[str, Any], update: int | None = None) -> None:
        """Go on from a position saved on any number of ranks, with any `update_freq` and any mix.

        `update` is the number of updates made, which `task.mix.schedule` goes by. A state that was
        saved under shares knows it. One that was saved under ratios only gives an estimate.
        """
        check_values(update, "update", {"at_least": 0})
        if is_partial(state):
            state = whole_state(state, self._fits)
        self._go_to(_Start(update=None if update is None else int(update), state=state or {}))

    def check_accumulation(self, optimizer: Any) -> None:
        """From now on, `optimizer.step()` raises unless it comes at the end of each update."""
        check = AccumulationCheck(
            lambda: (self.position, self.update_freq, self._updates_delivered)
        )
        # Accelerate and Lightning wrap the optimizer, and step the inner one.
        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(check)

    def addresses(self, batch: Batch) -> list[str]:
        """Where each sample of a batch came from."""
        address = self._fetchers[batch["subtask"]].dataset.address
        return [public(address(index)) for index in batch["id"].tolist()]

    def close(self) -> None:
        """End all threads and processes. The position stays, and a later loop starts new ones."""
        self._deliveries = None
        if self._lookahead is not None:
            self._lookahead = None
            self._close_workers()
        if self._evaluation is not None:
            self._evaluation.close()

    def __enter__(self) -> GroupedEpochBatchIterator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as `mp.spawn` hands each rank, starts workers of its own."""
        running = dict.fromkeys(["_lookahead", "_deliveries", "_evaluation", "_close_workers"])
        return {**vars(self), **running}

    # From here on, what the trainer and the tools use. It is no part of the public surface.

    @property
    def datasets(self) -> dict[str, Dataset]:
        return {name: fetcher.dataset for name, fetcher in self._fetchers.items()}

    def skip_updates(self, count: int) -> None:
        """Moves on from the end of an update. No sample is read."""
        self._restore(self.schedule, self.schedule.skip(self.position, count))

    def count_updates_from(self, update: int) -> None:
        """Its data starts afresh in a run that has made this many updates, which shares go by."""
        tally = self.position.tally._replace(updates=update)
        self._restore(self.schedule, self.position._replace(tally=tally))

    def last_update(self, cfg: OptimizationConfig, update: int) -> int:
        """Where a run ends that has come here in `update` updates."""
        limits = [cfg.max_update] if cfg.max_update else []
        if cfg.max_epoch:
            limits.append(update + self.schedule.updates_through(cfg.max_epoch, self.position))
        return min(limits, default=DEFAULT_MAX_UPDATE)

    def describe_epoch(self) -> list[str]:
        """A line for each sub-task about what comes next, and one for each change of shares."""
        counts = {name: len(dataset) for name, dataset in self.datasets.items()}
        return describe_epoch(self.schedule, self.position, counts)

    def try_loading(self) -> None:
        """Finds now, not when its turn comes, that a sub-task's files are not where it says."""
        for fetcher in self._fetchers.values():
            if not fetcher.skips_errors:
                fetcher.load_singly(fetcher.without_excluded(fetcher.dataset.trial_ids()))

    def watch_skipping(
        self, on_new: Callable[[dict[str, Any]], None], *others: GroupedEpochBatchIterator
    ) -> None:
        """From now on it counts broken samples together with `others`, and tells of each."""
        self._skipped.on_new = on_new
        for other in others:
            other._skipped = self._skipped

    def evaluation_plan(self) -> EvaluationPlan:
        self._follow_ranks()
        counts = {}
        for name, stream in self.schedule.streams.items():
            if not isinstance(stream.passes, EvaluationPasses):
                raise ConfigError(
                    "These batches are for training, which may repeat samples. Get them with "
                    "get_batch_iterator(..., evaluation=True)."
                )
            counts[name] = stream.passes.sample_count
        world_size = self.schedule.world_size
        return EvaluationPlan(self.rank, world_size, self.datasets, counts, self.fingerprints)

    @property
    def rank(self) -> int:
        return self._shard.rank

    def _length(self) -> int:
        return self.schedule.epoch_updates(self.position) * self.update_freq

    def _latest_shard(self) -> Shard:
        return (shard_of_group() or shard_of_launch()) if self._shard.is_guess else self._shard

    def _follow_ranks(self, is_mid_loop: bool = False) -> None:
        """Deals the batches anew, if the ranks have become known since the iterator was made."""
        was, now = self._shard, self._latest_shard()
        if (was.world_size, was.rank) == (now.world_size, now.rank):
            self._shard = now
            return
        # Validation begins again with each loop, so that what it read earlier does no harm.
        if self._has_delivered and (is_mid_loop or self._for_evaluation is not None):
            raise read_too_early(was, now)
        length = self._length()
        self._go_to(self._start)
        if self._has_told_length and self._length() != length and now.rank == 0:
            logger.warning(
                "len(batches) was %d before the ranks were known, and is %d on %d of them",
                *(length, self._length(), now.world_size),
            )

    def _go_to(self, start: _Start) -> None:
        shard, schedule = self._latest_shard(), self._configured
        if shard.world_size != schedule.world_size:
            schedule = replace(schedule, world_size=shard.world_size)
        configured = schedule
        changes: list[str] = []
        lasting: dict[str, dict[str, Any]] = {}
        if start.state is not None:
            schedule, position, changes, lasting = restore_position(
                start.state, schedule, self._is_same_data, start.update
            )
        else:
            position = schedule.skip(schedule.start_of(start.epoch), start.update or 0)
        self._shard, self._configured, self._start = shard, configured, copy.deepcopy(start)
        self._restore(schedule, position)
        self._go_on_with(lasting)
        if changes and self.rank == 0:
            logger.warning("The mix has changed: %s", "; ".join(changes))

    def _fits(self, state: Mapping[str, Any]) -> bool:
        try:
            restore_position(state, self._configured, self._is_same_data)
        except StateError:
            return False
        return True

    def _restore(self, schedule: Schedule, position: Position) -> None:
        self._move_to(position)
        self.schedule = schedule
        self._epoch, self._has_delivered = position.epoch, False

    def _go_on_with(self, lasting: Mapping[str, Mapping[str, Any]]) -> None:
        fetchers = dict(self._configured_fetchers)
        for name, fetcher in fetchers.items():
            if fetcher.training and name in lasting:
                fetchers[name] = replace(
                    fetcher, dataset=fetcher.dataset._going_on_with(lasting[name])
                )
            was, now = (own[name].dataset._lasting_settings() for own in (self._fetchers, fetchers))
            if now != was:
                self.close()  # The workers hold the other dataset.
                if name in lasting and self.rank == 0:
                    kept = ", ".join(f"{key}={json.dumps(value)}" for key, value in now.items())
                    logger.warning("%s: the run keeps %s, as its saved state has it", name, kept)
        self._fetchers = fetchers

    def _move_to(self, position: Position) -> None:
        if self._lookahead:
            self.close()
        self.position, self._deliveries, self._round_reported = position, None, 0

    def _next_batch(self) -> Batch | None:
        try:
            if self._lookahead is None:
                self._lookahead = Lookahead(self._fetchers, self._prefetch)
                self._close_workers = weakref.finalize(self, self._lookahead.workers.close)
            if self._deliveries is None:
                updates = self.schedule.updates(self.position)
                self._deliveries = _in_bursts(self.schedule.deliveries(updates, self.rank))
            if self._round_reported != self.position.round:
                self._report_dropped()
            if (taken := self._lookahead.take(self._deliveries)) is None:
                # Fractional ratios can leave an epoch with no batch.
                self._move_to(self.schedule.start_of(self.position.epoch + 1))
                return None
            delivery, wait = taken
            try:
                made, filler = wait(), delivery.filler
                if made.broken:
                    made, filler = self._without_broken(made, delivery, self._lookahead)
            except DataError:
                with blame(f'In "{delivery.subtask}"'):
                    raise
        except BaseException:
            self.close()  # The position has not moved, so a later loop tries this batch again.
            raise
        if delivery.after.epoch != self.position.epoch:
            self._deliveries = None
        self.position, self._has_delivered = delivery.after, True
        self._updates_delivered += delivery.ends_update
        batch = as_tensors(made.value)
        batch["subtask"], batch["filler"] = delivery.subtask, filler
        batch["ends_update"] = delivery.ends_update
        return batch

    def _without_broken(
        self, made: Fetched, delivery: Delivery, lookahead: Lookahead
    ) -> tuple[Fetched, bool]:
        """The batch or, if nothing is left of it, a readable one. Also whether it is a filler."""
        others = (lookahead.start(other)() for other in self.schedule.substitutes(delivery))
        for tried in itertools.chain([made], others):
            self._skipped.add(delivery.subtask, tried.broken)
            if len(tried.ids):
                return tried, delivery.filler or tried is not made
        _, address, cause = made.broken[0]
        raise SampleError(f"{address}: {cause}. No other sample can be read either.")

    def _report_dropped(self) -> None:
        self._round_reported = self.position.round
        for name, share in self.schedule.rest_of_round(self.position).items():
            if share.dropped and self.rank == 0:
                logger.warning(
                    "%s: skip_remainder_batch drops %d of the %d batches left in epoch %d",
                    *(name, share.dropped, share.batches, self.position.epoch),
                )


class EpochLoop:
    """The batches left in one epoch."""

    def __init__(self, batches: GroupedEpochBatchIterator) -> None:
        self._batches = batches
        self._has_begun = False
        # Only while the shard is a guess: a process group may start between any two batches.
        self._has_group: Callable[[], bool] | None = None
        self._aim()

    def __len__(self) -> int:
        self._catch_up()
        return self._length

    def __iter__(self) -> EpochLoop:
        return self

    def __next__(self) -> Batch:
        batches = self._batches
        if not self._has_begun:
            self._begin()
        elif self._has_group and self._has_group():
            batches._follow_ranks(is_mid_loop=True)
            self._has_group = None
        batch = batches._next_batch() if batches.position.epoch == self._epoch else None
        if batch is None:
            raise StopIteration
        return batch

    def has_next(self) -> bool:
        self._catch_up()
        return self._batches.position.epoch == self._epoch

    def _aim(self) -> None:
        batches = self._batches
        self._start, self._epoch, self._length = batches._start, batches.epoch, batches._length()

    def _catch_up(self) -> None:
        """A trainer may take its loop first, and only then start its ranks or load a state."""
        batches = self._batches
        if not self._has_begun:
            batches._follow_ranks()
            if self._start is not batches._start:
                self._aim()

    def _begin(self) -> None:
        import torch.distributed as distributed

        self._catch_up()
        shard = self._batches._shard
        refuse_dataloader_workers(shard, self._batches._made_in)
        require_known_share(shard)
        if shard.is_guess and distributed.is_available():
            self._has_group = distributed.is_initialized
        self._has_begun = True


def _in_bursts(deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
    """Planning takes half as long when no batch pushes it out of the CPU's cache in between."""
    bursts = iter(lambda: list(itertools.islice(deliveries, _BURST)), [])
    return itertools.chain.from_iterable(bursts)
