"""The base of datasets whose samples are cut from sources that may be far larger."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taskdata.loading.dataset import Draw, LoadTraits, overrides
from taskdata.loading.file_dataset import FileDataset
from taskdata.modalities.masking import require_complete
from taskdata.modalities.user_transform import UserTransform
from taskdata.system.threads import claim_core

#: Sources may take this much together, or as much as their batch, so that they are fetched at once.
CHUNK_BYTES = 1 << 25


class Crops(dict[int, list[Any]]):
    """Stands in for a batch's sources: their crops, by the key of each draw that is to come."""

    def __deepcopy__(self, memo: Any) -> Crops:
        return self  # Stacking copies from it, and never changes it.


class CroppingDataset(FileDataset):
    """Large sources are loaded a few at a time, and only their crops are kept.

    A subclass that overrides `load` or `transform` gets the whole batch in each instead.
    """

    class_folders = True
    _probe_tells_kind = True
    #: Its `stack(crops, draw)` gives the batch.
    _field: Any

    def __init__(self, cfg: Any, split: str) -> None:
        require_complete(cfg.precompute_mask_config)
        self._user_transform = UserTransform(cfg.transform) if cfg.transform else None
        self.load_traits = LoadTraits(uses_global_generators=bool(cfg.transform))
        super().__init__(cfg, split)

    @abstractmethod
    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        """What each takes once it is loaded, by the index, besides its file's bytes."""

    @abstractmethod
    def _batch_bytes(self, draw: Draw) -> int: ...

    @abstractmethod
    def _crop(self, loaded: list[Any], draw: Draw, copies: bool = False) -> Any:
        """One for each sample, from it alone. With `copies`, none may keep its source alive."""

    def transform(self, loaded: list[Any] | Crops, draw: Draw) -> dict[str, Any]:
        crops = loaded[draw.pass_key] if isinstance(loaded, Crops) else self._crop(loaded, draw)
        return self._field.stack(crops, draw) | self.targets(draw.ids)

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> list[Any] | Crops:
        load = self._load_to_reuse if echo_keys else lambda some: self.load(some.ids)
        sizes, pass_keys = (
            self._loaded_bytes(draw.ids, bool(echo_keys)),
            echo_keys or [draw.pass_key],
        )
        total = sum(sizes)
        if (
            total <= CHUNK_BYTES
            or total <= len(pass_keys) * self._batch_bytes(draw)
            or overrides(self, CroppingDataset, ("load", "transform"))
        ):
            return load(draw)
        crops = Crops({key: [] for key in pass_keys})
        room = max(CHUNK_BYTES, self._batch_bytes(draw))
        for run in _runs(sizes, room):
            if sum(sizes[run]) > room:
                claim_core()  # Or each thread that waits for a network would fetch one.
            loaded = load(chunk := replace(draw, ids=draw.ids[run]))
            for key, rows in crops.items():
                rows.extend(self._crop(loaded, replace(chunk, pass_key=key), copies=True))
            del loaded
        return crops

    def _chunks(self, ids: np.ndarray) -> list[np.ndarray]:
        """These ids in runs that are small enough to load together, or are one source."""
        return [ids[run] for run in _runs(self._loaded_bytes(ids, False), CHUNK_BYTES)]

    def _load_to_reuse(self, draw: Draw) -> list[Any]:
        return self.load(draw.ids)

    def _loaded_bytes(self, ids: np.ndarray, echoes: bool) -> list[int]:
        files, sizes = self.files.sizes, self._source_bytes(ids, echoes)
        return (sizes if files is None else sizes + files[ids]).tolist()


def _runs(sizes: list[int], room: int) -> Iterator[slice]:
    """Each fits in `room`, or has one member."""
    start = taken = 0
    for place, size in enumerate(sizes):
        if taken + size > room and place > start:
            yield slice(start, place)
            start, taken = place, 0
        taken += size
    yield slice(start, None)
