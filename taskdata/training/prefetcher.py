"""Takes batches from the iterator to the device, one ahead of the model."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from taskdata.criteria.attached import criteria_of
from taskdata.errors import DataError, OutageError
from taskdata.loading.arrays import as_arrays
from taskdata.loading.byte_images import normalised_batch
from taskdata.loading.fetcher import Batch, TooManyErrors
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.models.base import Model


@dataclass(frozen=True)
class StagedBatch:
    """A batch, as loaded and as its criterion gets it, and the iterator as it was right after."""

    batch: Batch
    on_device: Batch
    seconds_waited: float
    epoch: int
    ends_epoch: bool
    state: dict[str, Any] | None  # Only where it ends an update.
    is_stand_in: bool = False


class DevicePrefetcher:
    def __init__(
        self,
        batches: GroupedEpochBatchIterator,
        stream: Iterator[Batch],
        device: torch.device,
        model: Model,
    ) -> None:
        self.batches = batches
        self._stream = stream
        self._device = device
        self._host_inputs, self._criteria = model.host_inputs, criteria_of(model)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: StagedBatch | Exception | None = None
        self._last_state: dict[str, Any] | None = None

    @property
    def halt(self) -> DataError | None:
        """Why no further batch will come, if the cause is one that a later launch gets past."""
        return self._ahead if isinstance(self._ahead, (OutageError, TooManyErrors)) else None

    def stand_in(self, last: StagedBatch, step: int) -> StagedBatch:
        """After a halt, a filler for an update's `step`: the other ranks wait for this one's."""
        keys = {"filler": True, "ends_update": step + 1 == self.batches.update_freq}
        both = {**last.batch, **keys}, {**last.on_device, **keys}
        return replace(last, batch=both[0], on_device=both[1], is_stand_in=True)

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
            for value in tree_leaves(staged.on_device):
                if isinstance(value, torch.Tensor) and value.is_cuda:
                    value.record_stream(computing)  # Or the next copy could reuse its memory.
        return replace(staged, on_device=normalised_batch(staged.on_device))

    def stage_next(self) -> float:
        """Call this once the device has work queued. Returns the seconds waited for data."""
        try:
            self._ahead = self._ahead or self._fetch()
        except Exception as error:
            self._ahead = error  # It belongs to the next batch, which may never be asked for.
        return 0.0 if isinstance(self._ahead, Exception) else self._ahead.seconds_waited

    def _fetch(self) -> StagedBatch:
        started, batches = time.perf_counter(), self.batches
        batch = next(self._stream)
        waited = time.perf_counter() - started
        state = batches.state_dict() if batch["ends_update"] else None
        on_device = self._on_device(batch)
        return StagedBatch(batch, on_device, waited, batches.epoch, batches.end_of_epoch(), state)

    def _on_device(self, batch: Batch) -> Batch:
        """The model's own loss needs only `net_input`."""
        copies: dict[Any, torch.Tensor] = {}

        def copy_once(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_nested:
                return self._copy(tensor)
            view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            return copies[view] if view in copies else copies.setdefault(view, self._copy(tensor))

        def moved(value: Any) -> Any:
            return tree_map_only(torch.Tensor, copy_once, value)

        criterion = self._criteria.get(batch["subtask"])
        on_host = self._host_inputs if criterion is None or criterion.keeps_host_inputs else ()
        net_input = {
            key: as_arrays(value) if key in on_host else moved(value)
            for key, value in batch["net_input"].items()
        }
        rest = {key: value for key, value in batch.items() if key != "net_input"}
        return {**(rest if criterion is None else moved(rest)), "net_input": net_input}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._copies is None:
            return tensor
        with torch.cuda.stream(self._copies):
            return tensor.pin_memory().to(self._device, non_blocking=True)
