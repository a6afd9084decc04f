"""The iterator: delivers one rank's batches in the schedule's order, and knows where it is."""

from __future__ import annotations

import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from taskdata.config.groups import WorkerType
from taskdata.errors import SampleError, blame
from taskdata.loading.accumulation import AccumulationCheck
from taskdata.loading.feed import Batch, Feed, as_tensors
from taskdata.loading.workers import Workers
from taskdata.planning.schedule import Delivery, Position, Schedule
from taskdata.planning.state import restore_position, save_position

logger = logging.getLogger(__name__)

_INSTANT_PER_PLACE = 64


@dataclass(frozen=True)
class Prefetch:
    num_workers: int
    worker_type: WorkerType
    depth: int


class GroupedEpochBatchIterator:
    """One rank's batches. Each loop over it runs to the end of an epoch.

    Get one from `Task.get_batch_iterator`. It is no `DataLoader`, so that Lightning and Accelerate
    do not shard it a second time.
    """

    def __init__(
        self,
        feeds: Mapping[str, Feed],
        fingerprints: Mapping[str, str],
        schedule: Schedule,
        rank: int,
        epoch: int,
        prefetch: Prefetch,
        for_evaluation: Callable[[], GroupedEpochBatchIterator] | None,
    ) -> None:
        self._feeds = feeds
        self._fingerprints = fingerprints
        self._schedule = schedule
        self._rank = rank
        self._prefetch = prefetch
        self._for_evaluation = for_evaluation
        self._evaluation: GroupedEpochBatchIterator | None = None
        self._position = schedule.start_of(epoch)
        self._epoch = epoch
        self._restored: Position | None = None
        self._updates_delivered = 0
        self._workers: Workers | None = None
        self._deliveries: Iterator[Delivery] | None = None
        self._loading: deque[tuple[Delivery, Callable[[], Batch], bool]] = deque()
        self._in_buffer = 0

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop, from 1. Before any loop, that of the next."""
        return self._epoch

    @property
    def next_epoch_idx(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.epoch

    @property
    def update_freq(self) -> int:
        """How many of this rank's batches make the update that the next batch belongs to."""
        return self._schedule.steps(self._position.epoch)

    def end_of_epoch(self) -> bool:
        """Whether the last batch of `epoch` has been delivered."""
        return self._position.epoch > self._epoch

    def __len__(self) -> int:
        """The number of this rank's batches in the whole epoch that the next loop runs."""
        return self._schedule.epoch_length(self._position)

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
        two arguments are moot: no batch belongs to a GPU, and keys tell datasets their pass.
        """
        if not shuffle and self._for_evaluation is not None:
            if self._evaluation is not None:
                self._evaluation.close()
            self._evaluation = self._for_evaluation()
            return self._evaluation.next_epoch_itr()
        if self._for_evaluation is None and self._position != self._restored:
            # A loop that was broken off, as by a sanity check, must not shorten the next.
            self._move_to(self._schedule.start_of(self._position.epoch))
        self._epoch = self._position.epoch
        return EpochLoop(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as JSON. It is the same on all ranks."""
        return save_position(self._position, self._schedule, self._fingerprints)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a position saved on any number of ranks, with any `update_freq`."""
        self._restored = restore_position(state, self._schedule, self._fingerprints)
        self._move_to(self._restored)
        self._epoch = self._position.epoch

    def check_accumulation(self, optimizer: Any) -> None:
        """From now on, `optimizer.step()` raises unless it comes at the end of each update."""
        check = AccumulationCheck(
            lambda: (self._position, self.update_freq, self._updates_delivered)
        )
        # Accelerate and Lightning wrap the optimizer, and step the inner one.
        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(check)

    def addresses(self, batch: Batch) -> list[str]:
        """Where each sample of a batch came from."""
        return list(map(self._feeds[batch["subtask"]].dataset.address, batch["id"].tolist()))

    def close(self) -> None:
        """End all threads and processes. The position stays, and a later loop starts new ones."""
        self._deliveries = None
        self._loading.clear()
        self._in_buffer = 0
        if self._workers is not None:
            self._workers = None
            self._close_workers()
        if self._evaluation is not None:
            self._evaluation.close()

    def __enter__(self) -> GroupedEpochBatchIterator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _move_to(self, position: Position) -> None:
        if self._loading:
            self.close()
        self._position, self._deliveries = position, None

    def _next_batch(self) -> Batch | None:
        try:
            if not self._loading:
                self._load_ahead(1)
            if not self._loading:  # Fractional ratios can leave an epoch with no batch.
                self._move_to(self._schedule.start_of(self._position.epoch + 1))
                return None
            delivery, wait, took_room = self._loading.popleft()
            self._in_buffer -= took_room
            self._load_ahead(self._prefetch.depth)
            try:
                batch = as_tensors(wait())
            except SampleError:
                with blame(f'In "{delivery.subtask}"'):
                    raise
        except BaseException:
            self.close()  # The position has not moved, so a later loop tries this batch again.
            raise
        if delivery.after.epoch != self._position.epoch:
            self._deliveries = None
        self._position = delivery.after
        self._updates_delivered += delivery.ends_update
        batch.update(
            subtask=delivery.subtask, filler=delivery.filler, ends_update=delivery.ends_update
        )
        return batch

    def _load_ahead(self, depth: int) -> None:
        if self._workers is None:
            prefetch = self._prefetch
            self._workers = Workers(self._feeds, prefetch.num_workers, prefetch.worker_type)
            self._close_workers = weakref.finalize(self, self._workers.close)
        if self._deliveries is None:
            self._report_dropped()
            self._deliveries = self._schedule.deliveries(self._position, self._rank)
        # Instant batches take no room, or a run of them would leave the workers with nothing to do.
        while self._in_buffer < depth and len(self._loading) < depth * _INSTANT_PER_PLACE:
            if (delivery := next(self._deliveries, None)) is None:
                return
            takes_room = not self._workers.is_instant(delivery.subtask)
            self._loading.append((delivery, self._workers.start(delivery), takes_room))
            self._in_buffer += takes_room

    def _report_dropped(self) -> None:
        for name, share in self._schedule.rest_of_epoch(self._position).items():
            if share.dropped and self._rank == 0:
                logger.warning(
                    "%s: skip_remainder_batch drops %d of the %d batches left in epoch %d",
                    *(name, share.dropped, share.batches, self._position.epoch),
                )


class EpochLoop:
    """The batches left in one epoch."""

    def __init__(self, batches: GroupedEpochBatchIterator) -> None:
        self._batches = batches
        self._length = len(batches)
        self._epoch = batches.epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> EpochLoop:
        return self

    def __next__(self) -> Batch:
        batch = self._batches._next_batch() if self.has_next() else None
        if batch is None:
            raise StopIteration
        return batch

    def has_next(self) -> bool:
        return self._batches.next_epoch_idx == self._epoch
