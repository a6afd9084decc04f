"""Makes a batch from a sub-task's dataset. This is all that runs in a worker."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.errors import ConfigError, SampleError
from taskdata.loading.collators import NUMERIC_KINDS
from taskdata.loading.dataset import Dataset, Draw
from taskdata.loading.tracing import OUR_OWN, blamed_on, each_sample, name_batch
from taskdata.urls import public

Batch = dict[str, Any]
_MODEL_INPUTS = ("source", "padding_mask", "precomputed_mask")
_RESERVED = frozenset({"subtask", "filler", "ends_update", "nsentences"})


class Order(NamedTuple):
    ids: np.ndarray
    sample_key: int
    echo: int = 0


class Broken(NamedTuple):
    id: int
    address: str
    cause: str


class Made(NamedTuple):
    """What came of the samples `ids`: None if there are none, since all were `broken`."""

    ids: np.ndarray
    value: Any
    broken: tuple[Broken, ...] = ()


@dataclass
class Held:
    """What was loaded for a batch that echoes. Its first echo fills it, and the others wait."""

    loaded: Made | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Feed:
    dataset: Dataset
    mode: str
    training: bool
    batch_shape: Callable[[np.ndarray, int, bool], tuple[int, int]] | None = None
    #: How many times each batch comes, or 0 if only once.
    echoes: int = 0
    skips_errors: bool = False
    #: The ids that are never to be read.
    excluded: np.ndarray | None = None

    def without_excluded(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.excluded is None else ids[~np.isin(ids, self.excluded)]

    def make_batch(self, order: Order, held: Held | None = None) -> Made:
        ids, key, echo = order
        shape = self.batch_shape(ids, key, self.training) if self.batch_shape else None
        if not self.echoes:
            return self._surviving(
                ids, lambda own: self._read(Draw(own, key, self.training, shape))
            )
        draw = partial(Draw, training=self.training, shape=shape)

        def key_of(number: int) -> int:
            return keys.derive(key, "echo", number) if number else key

        def load(own: np.ndarray) -> Any:
            return self.dataset.load_for_echoes(draw(own, key), [*map(key_of, range(self.echoes))])

        def transform(own: np.ndarray) -> Batch:
            # A copy, so that neither a transform nor the caller can change what later echoes get.
            value = copy.deepcopy(loaded.value) if own is loaded.ids else load(own)
            own_key = key_of(echo)
            return self._completed(self.dataset.transform(value, draw(own, own_key)), own)

        held = held or Held()
        with held.lock:
            loaded = held.loaded = held.loaded or self._surviving(ids, load)
        if not len(loaded.ids):
            return loaded
        made = self._surviving(loaded.ids, transform)
        return made._replace(broken=loaded.broken + made.broken)

    def load_singly(self, ids: np.ndarray) -> None:
        """Raises an error that names the first of these samples that cannot be loaded."""
        each_sample(ids, lambda index: self.dataset.load(np.array([index])), self.dataset.address)

    def _surviving(self, ids: np.ndarray, work: Callable[[np.ndarray], Any]) -> Made:
        """`work` on all of `ids` or, where errors are skipped, on those that it can do alone."""
        try:
            return Made(ids, self._blaming(ids, work))
        except SampleError:
            broken = self._find_broken(ids, work) if self.skips_errors else ()
            if not broken:
                raise
        ids = ids[~np.isin(ids, [sample.id for sample in broken])]
        return Made(ids, self._blaming(ids, work) if len(ids) else None, broken)

    def _blaming(self, ids: np.ndarray, work: Callable[[np.ndarray], Any]) -> Any:
        try:
            return work(ids)
        except OUR_OWN:
            raise
        except Exception as error:
            self.load_singly(ids)
            raise blamed_on(
                f"The batch of {name_batch(ids, self.dataset.address)}", error
            ) from error

    def _find_broken(
        self, ids: np.ndarray, work: Callable[[np.ndarray], Any]
    ) -> tuple[Broken, ...]:
        broken = []
        for index in dict.fromkeys(ids.tolist()):
            try:
                each_sample(
                    np.array([index]), lambda one: work(np.array([one])), self.dataset.address
                )
            except SampleError as error:
                address = public(self.dataset.address(index))
                cause = str(error).removeprefix(address).lstrip(": ").rstrip(".")
                broken.append(Broken(index, address, cause))
        return tuple(broken)

    def _read(self, draw: Draw) -> Batch:
        return self._completed(self.dataset.read(draw), draw.ids)

    def _completed(self, batch: Batch, ids: np.ndarray) -> Batch:
        dataset, batch = self.dataset, dict(batch)
        self._check_keys(batch, ids)
        if "net_input" not in batch:
            batch["net_input"] = {key: batch[key] for key in _MODEL_INPUTS if key in batch}
        batch["net_input"]["mode"] = self.mode
        if "ntokens" not in batch:
            batch["ntokens"] = len(ids) if dataset.sizes is None else dataset.sizes[ids]
        if not isinstance(batch["ntokens"], int):
            batch["ntokens"] = int(np.asarray(batch["ntokens"]).sum())
        batch["id"], batch["nsentences"] = ids.copy() if self.echoes else ids, len(ids)
        return batch

    def _check_keys(self, batch: Batch, ids: np.ndarray) -> None:
        taken = [] if _RESERVED.isdisjoint(batch) else sorted(_RESERVED.intersection(batch))
        # A sample may state its own index as its id, as fairseq's do.
        if "id" in batch and not np.array_equal(batch["id"], ids):
            taken.append("id")
        if taken:
            raise ConfigError(
                f'{self.dataset.address(int(ids[0]))}: the key "{taken[0]}" is the iterator\'s '
                "own. Rename the dataset's."
            )


def as_tensors(batch: Batch) -> Batch:
    """Turns the arrays of a batch into tensors, in place and where possible without copying."""
    from_numpy = _torch().from_numpy
    for key, value in batch.items():
        if isinstance(value, np.ndarray):
            if value.dtype.kind in NUMERIC_KINDS:
                batch[key] = from_numpy(value if value.flags.carray else value.copy())
        elif isinstance(value, dict):
            as_tensors(value)
    return batch


@cache
def _torch() -> Any:
    import torch

    return torch


def as_arrays(batch: Batch) -> Batch:
    """The reverse, for crossing between processes, which arrays do without being pickled."""
    for key, value in batch.items():
        if isinstance(value, dict):
            as_arrays(value)
        elif type(value).__name__ == "Tensor":
            with suppress(RuntimeError, TypeError):  # NumPy lacks bfloat16, for one.
                batch[key] = value.numpy()
    return batch
