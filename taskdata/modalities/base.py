"""What the built-in modalities share: the bases of their datasets and tasks."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from taskdata.corpus.file_corpus import FileSplit
from taskdata.loading.dataset import Draw, LoadTraits, PreloadRequest, overrides
from taskdata.loading.file_dataset import FileDataset
from taskdata.loading.preloaded_samples import PreloadedSamples, preload_samples
from taskdata.modalities.masking import complete_from_model, require_complete
from taskdata.modalities.user_transforms import UserTransforms
from taskdata.storage.base import unwrap
from taskdata.system.parallel import claim_core
from taskdata.tasks.blending import BlendingTask

#: Sources may take this much together, or as much as their batch, so that they are fetched at once.
CHUNK_BYTES = 1 << 25
FLOAT_BYTES = 4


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
    #: The keys that a decoded sample depends on.
    _decoding_keys: ClassVar[tuple[str, ...]]
    _decoded: PreloadedSamples | None = None

    def __init__(self, cfg: Any, split: str, opened: FileSplit | None = None) -> None:
        require_complete(cfg.precompute_mask_config)
        self._user_transforms = UserTransforms(cfg.transform, cfg.train_transform)
        self.load_traits = LoadTraits(
            uses_global_generators=self._user_transforms.run_in(training=True),
            draws_only_in_training=not self._user_transforms.run_in(training=False),
        )
        super().__init__(cfg, split, opened)

    @property
    @abstractmethod
    def _field(self) -> Any:
        """Its `stack(crops, draw)` gives the batch."""

    @abstractmethod
    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        """What each takes once it is loaded, by the index, besides its file's bytes."""

    @abstractmethod
    def _decoded_bytes(self, ids: np.ndarray) -> np.ndarray:
        """What each takes under `preload: decoded`, by the index."""

    def _as_array(self, loaded: Any) -> np.ndarray:
        """What `preload: decoded` holds of what `decode` gave."""
        return loaded

    def _from_array(self, index: int, array: np.ndarray) -> Any:
        """The reverse."""
        return array

    @abstractmethod
    def _batch_bytes(self, draw: Draw) -> int: ...

    @abstractmethod
    def _crop(self, loaded: list[Any], draw: Draw, copies: bool = False) -> Any:
        """One for each sample, from it alone. With `copies`, none may keep its source alive."""

    def expect_training(self) -> None:
        self._user_transforms.require_importable()

    def _preload_decoded(self, request: PreloadRequest) -> None:
        built_in = next(cls for cls in type(self).__mro__ if "_decoding_keys" in vars(cls))
        if overrides(self, built_in, ("load", "decode")):
            return super()._preload_decoded(request)
        if self._decoded is not None:
            return None

        def decode(index: int) -> np.ndarray:
            (loaded,) = self.load(one := np.array([index]))
            return self.each_file(one, lambda _: np.ascontiguousarray(self._as_array(loaded)))[0]

        ids = np.arange(len(self.files)) if self.ids is None else self.ids
        ids = ids[~np.isin(ids, request.excluded)]
        sizes = self._decoded_bytes(ids[~np.isin(ids, self.suspect_ids().unreadable)])
        # Another environment may have other decoders.
        form = f"{self.mode} {sys.prefix} {[getattr(self.cfg, key) for key in self._decoding_keys]}"
        self._decoded = preload_samples(self.files, ids, decode, sizes, request, form)
        return None

    def load(self, ids: np.ndarray) -> list[Any]:
        if (decoded := self._decoded) is None:
            return super().load(ids)
        self._require_intact_indexes(ids)

        # torch would let a subclass write to what is mapped read-only, which ends the process.
        copies = overrides(self, CroppingDataset, ["transform"])

        def held(index: int) -> Any:
            if (array := unwrap(decoded(index))) is None:  # It is excluded, and asked for anyway.
                return FileDataset.load(self, np.array([index]))[0]
            return self._from_array(index, array.copy() if copies else array)

        return self.each_file(ids, held)

    def transform(self, loaded: list[Any] | Crops, draw: Draw) -> dict[str, Any]:
        return self.stack(self.rows_of(loaded, draw), draw) | self.targets(draw.ids)

    def rows_of(self, loaded: list[Any] | Crops, draw: Draw) -> Any:
        return loaded[draw.pass_key] if isinstance(loaded, Crops) else self._crop(loaded, draw)

    def stack(self, rows: Any, draw: Draw) -> dict[str, Any]:
        return self._field.stack(rows, draw)

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> list[Any] | Crops:
        load = self._load_to_reuse if echo_keys else self._load_to_crop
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

    def _load_to_crop(self, draw: Draw) -> list[Any]:
        return self.load(draw.ids)

    def _load_to_reuse(self, draw: Draw) -> list[Any]:
        return self._load_to_crop(draw)

    def _loaded_bytes(self, ids: np.ndarray, echoes: bool) -> list[int]:
        files = None if self.files.has_segments else self.files.sizes
        sizes = self._source_bytes(ids, echoes)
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


class CorpusTask(BlendingTask):
    def _dataset_arguments(self, cfg: Any, split: str) -> tuple[Any, str]:
        """The config to load with, completed from the run's, and the data's name for the split."""
        if (masks := cfg.precompute_mask_config) is not None:
            masks = complete_from_model(masks, self.context.model, str(self.modality))
        return self.context.own_split(replace(cfg, precompute_mask_config=masks), split)
