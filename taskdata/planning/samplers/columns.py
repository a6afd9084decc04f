"""What a dataset tells its sampler about each sample, without loading any."""

from __future__ import annotations

from typing import Any

import numpy as np

from taskdata.errors import DataError


def column(dataset: Any, name: str, ids: np.ndarray) -> np.ndarray | None:
    """The dataset's `name` for each of `ids`: an array indexed by id, or a method of the ids."""
    source = getattr(dataset, name, None)
    if callable(source):
        values = source(ids)
        return None if values is None else np.asarray(values)
    if source is not None:
        return by_id(source, dataset, ids, f"{type(dataset).__name__}.{name}")
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset.
        return column(dataset.dataset, name, np.asarray(dataset.indices)[ids])
    return None


def labels(dataset: Any, ids: np.ndarray) -> np.ndarray | None:
    """Each sample's class. torchvision calls them `targets`."""
    own = column(dataset, "labels", ids)
    return column(dataset, "targets", ids) if own is None else own


def by_id(values: Any, dataset: Any, ids: np.ndarray, name: str) -> np.ndarray:
    array = np.asarray(values)
    count = len(array) if array.ndim else 0
    # A split that is held out of a folder keeps the ids of the whole folder.
    is_part = getattr(dataset, "ids", None) is not None
    if count <= ids.max() or (count != len(dataset) and not is_part):
        raise DataError(
            f"{name} has {count:,} entries for {len(dataset):,} samples. Give one for each sample."
        )
    return array[ids]
