"""The base of datasets that work on a batch at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.errors import ConfigError
from taskdata.planning.samplers.batching import Limits

#: Any other pickle of a dataset, such as `mp.spawn` hands each rank, must be whole.
is_packing_for_worker = ContextVar("is_packing_for_worker", default=False)


@dataclass(frozen=True)
class Draw:
    """A batch's samples, and a key for each: the only source of chance for a transform."""

    ids: np.ndarray
    pass_key: int
    training: bool
    #: The (height, width) that the batch's images are to have, if the sampler decides that.
    shape: tuple[int, int] | None = None

    @property
    def keys(self) -> np.ndarray:
        return keys.derive_each(self.pass_key, self.ids)

    def uniform(self, count: int, purpose: str) -> np.ndarray:
        """`count` floats in [0, 1) for each sample. Each purpose has numbers of its own."""
        return keys.uniform(self.keys, count, purpose)


class Dataset(ABC):
    """Loads in two steps, from several threads at once: `load`, then `transform`."""

    #: The `mode` of its batches, if not the task's.
    mode: str | None = None
    #: The size of each sample, by id. It turns on `max_tokens`.
    sizes: np.ndarray | None = None
    #: The ids in this split, rising, if they are not all of 0 to len - 1.
    ids: np.ndarray | None = None
    #: The limits that hold when the config has none.
    default_limits = Limits(batch_size=16)
    #: What to do about a sample that is too long, besides raising the limit.
    too_long_advice = ""
    #: Such a dataset cannot share a process with other running threads.
    uses_global_generators = False
    #: Its batches take less time to make than to hand from one thread to another.
    is_instant = False
    #: Its `load` mostly waits for a network, so that many batches should load at once.
    is_remote = False
    #: Its batches may hold their samples in another order, which their `id` then gives.
    _may_reorder = False

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in this split."""

    @abstractmethod
    def load(self, ids: np.ndarray) -> Any:
        """Read and decode these samples. The result may depend on nothing but `ids`."""

    @abstractmethod
    def transform(self, loaded: Any, draw: Draw) -> dict[str, Any]:
        """Crop, mask and stack what `load` gave, without changing it. Arrays become tensors."""

    def address(self, index: int) -> str:
        """Where a person would find this sample."""
        return f"{type(self).__name__}[{index}]"

    def sample_name(self, index: int) -> str | None:
        """What tells this sample from the others when the data moves or grows, if anything does."""
        return None

    def describe(self) -> str:
        """What it has made of its data, for the line that training, plan and check begin with."""
        return f"{len(self):,} sample{'s' * (len(self) != 1)}."

    def fingerprint(self) -> str:
        """Changes when the data does, but not when it moves. Ids and sizes are counted anyway."""
        return ""

    def encoder_settings(self) -> dict[str, Any]:
        """What a model must know of the data. Those that are keys of its encoder fill them."""
        return {}

    def trial_ids(self) -> np.ndarray:
        """Samples to load before training starts, to find out early that they are not there."""
        return np.array([0 if self.ids is None else self.ids[0]], np.int64)

    def unreadable_ids(self) -> np.ndarray:
        """Samples that are known to be broken before any is loaded."""
        return np.empty(0, np.int64)

    def expect_runs(self, length: int) -> None:  # noqa: B027
        """The sampler reads runs of this many consecutive ids close together in time."""

    def preload(self, name: str, skips_errors: bool) -> None:
        raise ConfigError(
            "preload is for the built-in datasets and any taskdata.FileDataset. Remove it, and "
            "call taskdata.preload in the dataset instead."
        )

    def load_for_echoes(self, draw: Draw, echo_keys: Sequence[int]) -> Any:
        """`load`, for a result that is transformed once with each of `echo_keys`."""
        return self.load(draw.ids)

    def read(self, draw: Draw) -> dict[str, Any]:
        return self.transform(self.load(draw.ids), draw)

    def _digests(self) -> Mapping[str, str]:
        """What else it knows of its data, where `storage.digests` says how that is compared."""
        return {}

    def _former_fingerprints(self) -> Iterable[str]:
        """Those that an earlier release may have given these same samples."""
        return ()

    def _lasting_settings(self) -> dict[str, Any]:
        """Keys that a training state records, so that a run outlasts a change of their default."""
        return {}

    def _going_on_with(self, saved: Mapping[str, Any]) -> Dataset:
        """Itself, or a copy that has the `saved` values of the keys that its config leaves open."""
        return self


class IndexedDataset(Dataset):
    """Loads from a memory-mapped index, so a worker process needs no array of its own."""

    _unused_in_workers: tuple[str, ...] = ("ids",)

    def __getstate__(self) -> dict[str, Any]:
        unused = self._unused_in_workers if is_packing_for_worker.get() else ()
        return {**vars(self), **dict.fromkeys(unused)}
