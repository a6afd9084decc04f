"""The base of datasets whose samples are cut from sources that may be far larger."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taskdata.loading.dataset import Draw
from taskdata.loading.file_dataset import FileDataset
from taskdata.system.threads import claim_core

#: Sources may take this much together, or as much as their batch, so that they are fetched at once.
LOT_BYTES = 1 << 25
_STEPS = ("load", "transform")


class Crops(dict[int, list[Any]]):
    """Stands in for a batch's sources: their crops, by the key of each draw that is to come."""

    def __deepcopy__(self, memo: Any) -> Crops:
        return self  # Stacking copies from it, and never changes it.


class CroppingDataset(FileDataset):
    """Large sources are loaded a few at a time, and only their crops are kept."""

    @abstractmethod
    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        """What each takes once it is loaded, by the index, besides its file's bytes."""

    @abstractmethod
    def _batch_bytes(self, draw: Draw) -> int: ...

    @abstractmethod
    def _crop(self, loaded: list[Any], draw: Draw, copies: bool) -> Any:
        """One for each sample, from it alone. With `copies`, none may keep its source alive."""

    @abstractmethod
    def _stack(self, crops: Any, draw: Draw) -> dict[str, Any]: ...

    def transform(self, loaded: list[Any] | Crops, draw: Draw) -> dict[str, Any]:
        if isinstance(loaded, Crops):
            return self._stack(loaded[draw.pass_key], draw)
        return self._stack(self._crop(loaded, draw, copies=False), draw)

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> Any:
        if not echo_keys:
            return self._bounded(draw, [draw.pass_key], lambda own: self.load(own.ids))
        return self._bounded(draw, echo_keys, self._load_to_reuse)

    def lots(self, ids: np.ndarray) -> list[np.ndarray]:
        """These ids in runs that are small enough to load together, or are one source."""
        return [ids[run] for run in _runs(self._bytes_held(ids, False), LOT_BYTES)]

    def _load_to_reuse(self, draw: Draw) -> list[Any]:
        return self.load(draw.ids)

    def _bounded(
        self, draw: Draw, pass_keys: Sequence[int], load: Callable[[Draw], list[Any]]
    ) -> list[Any] | Crops:
        sizes, count = self._bytes_held(draw.ids, len(pass_keys) > 1), len(pass_keys)
        total = sum(sizes)
        if total <= LOT_BYTES or total <= count * self._batch_bytes(draw) or self._is_overridden():
            return load(draw)
        crops = Crops({key: [] for key in pass_keys})
        room = max(LOT_BYTES, self._batch_bytes(draw))
        for run in _runs(sizes, room):
            ids = draw.ids[run]
            if sum(sizes[run]) > room:
                claim_core()  # Or each thread that waits for a network would fetch one.
            loaded = load(replace(draw, ids=ids))
            for key, rows in crops.items():
                rows.extend(self._crop(loaded, replace(draw, ids=ids, pass_key=key), copies=True))
            del loaded
        return crops

    def _bytes_held(self, ids: np.ndarray, echoes: bool) -> list[int]:
        index, sizes = self.files.index, self._source_bytes(ids, echoes)
        return (sizes + index["bytes"][ids] if "bytes" in index else sizes).tolist()

    def _is_overridden(self) -> bool:
        """A subclass with steps of its own expects each of them to get the whole batch."""
        own = type(self)
        return any(getattr(own, step) is not getattr(CroppingDataset, step) for step in _STEPS)


def _runs(sizes: list[int], room: int) -> Iterator[slice]:
    """Each fits in `room`, or has one member."""
    start = taken = 0
    for place, size in enumerate(sizes):
        if taken + size > room and place > start:
            yield slice(start, place)
            start, taken = place, 0
        taken += size
    yield slice(start, None)
