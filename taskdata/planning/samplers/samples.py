"""What a sampler draws from, and what a dataset tells it of each sample without loading any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taskdata.errors import DataError, PluginError


@dataclass(frozen=True)
class Samples:
    """What a sampler draws from: `count` rising `ids`, and `sizes` indexed by id, if any."""

    count: int
    sizes: np.ndarray | None = None
    #: The ids, unless they are all of 0 to `count` - 1, which would be a waste of memory.
    subset: np.ndarray | None = None
    dataset: Any = None

    @property
    def ids(self) -> np.ndarray:
        """A new array each time, free to be shuffled."""
        return self.ids_between(0, self.count)

    @property
    def columns(self) -> Columns:
        return Columns(self.dataset)

    def ids_between(self, start: int, end: int) -> np.ndarray:
        if self.subset is None:
            return np.arange(start, min(end, self.count), dtype=np.uint32)
        return self.subset[start:end].copy()

    def only(self, ids: Any) -> Samples:
        """Those among `ids`. A sampler that selects keeps this, and validation then agrees."""
        all_ids = self.ids
        kept = all_ids[np.isin(all_ids, ids)]
        if not len(kept):
            raise PluginError("The sampler selects none of the samples. Check its keys.")
        return replace(self, count=len(kept), subset=kept)


class Columns:
    """The attributes by which any dataset serves the built-in samplers. It may lack each.

    A column is an array with an entry for each sample, or a method that takes an array of ids.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.owner = type(dataset).__name__

    @property
    def classes(self) -> Sequence[Any] | None:
        return getattr(self._dataset, "classes", None)

    @property
    def input_size(self) -> int:
        return getattr(self._dataset, "input_size", 224)

    def weights(self, ids: np.ndarray) -> np.ndarray | None:
        return self._read("weights", ids)

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """Each sample's class. torchvision calls them `targets`."""
        labels = self._read("labels", ids)
        return self._read("targets", ids) if labels is None else labels

    def frames(self, ids: np.ndarray) -> np.ndarray | None:
        return self._read("frames", ids)

    def cameras(self, ids: np.ndarray) -> np.ndarray | None:
        return self._read("cameras", ids)

    def image_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Each sample's (height, width)."""
        return self._read("image_sizes", ids)

    def by_id(self, values: Any, ids: np.ndarray, name: str) -> np.ndarray:
        """From a column that is called `name`, in the dataset or in a config."""
        array, samples = np.asarray(values), len(self._dataset)
        count = len(array) if array.ndim else 0
        # A split that is held out of a folder keeps the ids of the whole folder.
        is_part = getattr(self._dataset, "ids", None) is not None
        if count <= ids.max() or (count != samples and not is_part):
            raise DataError(
                f"{name} has {count:,} entries for {samples:,} samples. Give one for each sample."
            )
        return array[ids]

    def _read(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        dataset = self._dataset
        if callable(column := getattr(dataset, name, None)):
            return None if (values := column(ids)) is None else np.asarray(values)
        if column is not None:
            return self.by_id(column, ids, f"{self.owner}.{name}")
        if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset.
            return Columns(dataset.dataset)._read(name, np.asarray(dataset.indices)[ids])
        return None
