"""Takes batches from the iterator to the device, one ahead of the model."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from taskdata.errors import DataError, OutageError
from taskdata.loading.arrays import as_arrays
from taskdata.loading.fetcher import Batch, TooManyErrors
from taskdata.loading.iterator import GroupedEpochBatchIterator


@dataclass(frozen=True)
class StagedBatch:
    """A batch, its inputs on the device, and the iterator as it was right after that batch."""

    batch: Batch
    net_input: dict[str, Any]
    seconds_waited: float
    epoch: int
    ends_epoch: bool
    state: dict[str, Any] | None  # Only where it ends an update.


class DevicePrefetcher:
    def __init__(
        self,
        batches: GroupedEpochBatchIterator,
        stream: Iterator[Batch],
        device: torch.device,
        host_inputs: Collection[str],
    ) -> None:
        self.batches = batches
        self._stream = stream
        self._device = device
        self._host_inputs = host_inputs
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: StagedBatch | Exception | None = None
        self._last_state: dict[str, Any] | None = None

    @property
    def halt(self) -> DataError | None:
        """Why no further batch will come, if the cause is one that a later launch gets past."""
        return self._ahead if isinstance(self._ahead, (OutageError, TooManyErrors)) else None

    def stand_in(self, last: StagedBatch, step: int) -> StagedBatch:
        """After a halt, a filler for an update's `step`: the other ranks wait for this one's."""
        ends_update = step + 1 == self.batches.update_freq
        return replace(last, batch={**last.batch, "filler": True, "ends_update": ends_update})

    def rewind(self) -> None:
        """Between two updates, puts back what was staged, so that the iterator may be moved."""
        if self._last_state is not None:
            self.batches.load_state_dict(self._last_state)
        self._ahead, self._last_state, self._stream = None, None, self.batches.endless()

    def __iter__(self) -> DevicePrefetcher:
        return self

    def __next__(self) -> StagedBatch:
        staged, self._ahead = self._ahead or self._fetch(), None
        if isinstance(staged, Exception):
            raise staged
        self._last_state = staged.state
        if self._copies is not None:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_stream(self._copies)
            for value in tree_leaves(staged.net_input):
                if isinstance(value, torch.Tensor):
                    value.record_stream(computing)  # Or the next copy could reuse its memory.
        return staged

    def stage_next(self) -> float:
        """Call this once the device has work queued. Returns the seconds waited for data."""
        try:
            self._ahead = self._fetch()
        except Exception as error:
            self._ahead = error  # It belongs to the next batch, which may never be asked for.
            return 0.0
        return self._ahead.seconds_waited

    def _fetch(self) -> StagedBatch:
        started, batches = time.perf_counter(), self.batches
        batch = next(self._stream)
        waited = time.perf_counter() - started
        net_input = {
            key: as_arrays(value)
            if key in self._host_inputs
            else tree_map_only(torch.Tensor, self._copy, value)
            for key, value in batch["net_input"].items()
        }
        state = batches.state_dict() if batch["ends_update"] else None
        return StagedBatch(batch, net_input, waited, batches.epoch, batches.end_of_epoch(), state)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._copies is None:
            return tensor
        with torch.cuda.stream(self._copies):
            return tensor.pin_memory().to(self._device, non_blocking=True)
