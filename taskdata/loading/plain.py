"""Gives any object with `__getitem__` the guarantees of a `Dataset`, by seeding its generators."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from taskdata.errors import ConfigError, DataError
from taskdata.loading.arrays import is_tensor
from taskdata.loading.collators import (
    Collator,
    DefaultCollator,
    FunctionCollator,
    PassthroughCollator,
    count_tokens,
    require_keys,
)
from taskdata.loading.dataset import Dataset, Draw, LoadTraits
from taskdata.loading.field import Field
from taskdata.loading.sequences import PadCollator
from taskdata.loading.tracing import each_sample
from taskdata.planning.samplers.base import address_in

_in_use = threading.RLock()


def seed_generators(key: int) -> None:
    import torch

    random.seed(key)
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)


@contextmanager
def generators_borrowed(lock: AbstractContextManager[Any] = _in_use) -> Iterator[None]:
    import torch

    with lock:
        saved: Any = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(_with_list(saved[1]))
            torch.default_generator.set_state(saved[2])


def _with_list(state: Any) -> Any:
    """NumPy reads the Mersenne twister's words one by one, and much faster from a list."""
    return (state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state


def _unwrapped(samples: Any) -> list[Any]:
    """The datasets inside torch's `Subset` and `ConcatDataset`, which only pass an index on."""
    kind, data = type(samples), sys.modules.get("torch.utils.data")
    if data and kind is data.Subset:
        return _unwrapped(samples.dataset)
    if data and kind is data.ConcatDataset:
        return [inner for part in samples.datasets for inner in _unwrapped(part)]
    return [samples]


def _only_looks_up(samples: Any) -> bool:
    """Whether it is one of the containers that Python, NumPy and torch keep rows in."""
    kind, data = type(samples), sys.modules.get("torch.utils.data")
    is_torchs = is_tensor(samples) or (data is not None and kind is data.TensorDataset)
    return is_torchs or kind in (list, tuple, range, np.ndarray, np.memmap)


def _may_draw(samples: Any) -> bool:
    if (declared := getattr(samples, "uses_global_generators", None)) is not None:
        return bool(declared)
    parts = _unwrapped(samples)
    return not _only_looks_up(samples) if parts[0] is samples else any(map(_may_draw, parts))


class PlainDataset(Dataset):
    """`__getitem__` may use the global generators, so reading and transforming are one step.

    One that has `uses_global_generators = False` is spared the seeding, and loads in threads.
    """

    def __init__(self, samples: Any, collator: Collator, sizes: Any) -> None:
        self.samples = samples
        self.collator = collator
        self.default_limits = collator.default_limits or self.default_limits
        reorders = isinstance(collator, FunctionCollator)
        is_ours = type(collator) in (DefaultCollator, PadCollator, PassthroughCollator)
        #: Whether the dataset or its collator may draw from the global generators.
        self._draws = not is_ours or _may_draw(samples)
        # A user's collator may do all the work, as one that opens a list's paths does.
        is_instant = is_ours and all(map(_only_looks_up, _unwrapped(samples)))
        self.load_traits = LoadTraits(self._draws, is_instant, may_reorder=reorders)
        if sizes is not None:
            self.sizes = np.asarray(sizes)
            if self.sizes.shape != (len(samples),):
                raise DataError(
                    f"{type(samples).__name__} has {len(samples)} samples, but sizes of shape "
                    f"{self.sizes.shape}. Give one size for each sample."
                )

    def __len__(self) -> int:
        return len(self.samples)

    def address(self, index: int) -> str:
        return address_in(self.samples, index)

    def fingerprint(self) -> str:
        fingerprint = getattr(self.samples, "fingerprint", "")
        return str(fingerprint() if callable(fingerprint) else fingerprint)

    def input_field(self) -> Field:
        return Field(getattr(self.samples, "cfg", None))

    def load(self, ids: np.ndarray) -> None:
        return None

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> list[Any] | None:
        if not echo_keys:
            return None
        with self._generators():
            return self._items(draw)

    def transform(self, loaded: list[Any] | None, draw: Draw) -> dict[str, Any]:
        if loaded is not None:
            return self.stack(loaded, draw)
        with self._generators():
            return self._collated(self._items(draw))

    def rows_of(self, loaded: list[Any] | None, draw: Draw) -> list[Any]:
        with self._generators():
            return loaded or self._items(draw)

    def stack(self, rows: Any, draw: Draw) -> dict[str, Any]:
        with self._generators():
            if self._draws:
                seed_generators(int(draw.keys[0]))  # For the collator.
            return self._collated(rows)

    def pad_values(self) -> Mapping[str, float]:
        cfg = self.collator.cfg
        return {"source": getattr(cfg, "pad_value", 0), **getattr(cfg, "pad_values", {})}

    def _generators(self) -> AbstractContextManager[None]:
        return generators_borrowed() if self._draws else nullcontext()

    def _collated(self, items: list[Any]) -> dict[str, Any]:
        batch = require_keys(self.collator.join(items), self.collator)
        if self.sizes is None and "ntokens" not in batch:
            # Ours give a mask wherever they pad. A user's own may not.
            unpadded = () if type(self.collator) is DefaultCollator else items
            batch["ntokens"] = count_tokens(batch, len(items), unpadded)
        return batch

    def _items(self, draw: Draw) -> list[Any]:
        if not self._draws and draw.shape is None:
            return each_sample(draw.ids, self.samples.__getitem__, self.address)
        sample_keys = iter(draw.keys.tolist())

        def get(index: int) -> Any:
            if self._draws:
                seed_generators(next(sample_keys))
            return self._item(index, draw.shape)

        return each_sample(draw.ids, get, self.address)

    def _item(self, index: int, shape: tuple[int, int] | None) -> Any:
        if shape is None:
            return self.samples[index]
        if not hasattr(self.samples, "resized"):
            raise ConfigError(
                f"The sampler picks each batch's size. Give {type(self.samples).__name__} a method "
                "resized(index, height, width), which returns the sample at that size."
            )
        return self.samples.resized(index, *shape)
