"""A histogram of how long a sub-task's samples are. It reads only the index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from taskdata.loading.dataset import Dataset
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.text.dataset import TextDataset

_MOST_BINS = 32


def histogram(dataset: Dataset, ids: np.ndarray) -> dict[str, Any] | None:
    """Of the samples `ids`, before any crop. None if they have no lengths.

    `counts[n]` of them are at least `edges[n]` and below `edges[n + 1]`.
    """
    limit = None
    if isinstance(dataset, AudioDataset):
        frames, rates = dataset.headers[ids].T
        unit, lengths = "seconds", frames[rates > 0] / rates[rates > 0]
        if most := dataset.cfg.max_sample_size:
            limit = {"key": "max_sample_size", "at": most / dataset.cfg.sample_rate}
    elif isinstance(dataset, ImageDataset):
        sides = dataset.headers[ids, :2].min(axis=1)
        unit, lengths = "pixels on the shorter side", sides[sides > 0]
        limit = {"key": "input_size", "at": dataset.cfg.input_size}
    elif dataset.sizes is not None:
        unit, lengths = "tokens" if isinstance(dataset, TextDataset) else "size", dataset.sizes[ids]
    else:
        return None
    if not len(lengths):
        return None
    longest = lengths.max().item()
    step = round_step(longest / (_MOST_BINS - 2))
    step = step if lengths.dtype.kind == "f" else math.ceil(step)
    # From zero, so that the page shows how much the lengths differ, and not only that they do.
    counts = np.bincount((lengths / step + 1e-9).astype(np.int64))
    return {
        "unit": unit,
        "shortest": lengths.min().item(),
        "median": float(np.median(lengths)),
        "longest": longest,
        "edges": [round(step * number, 9) for number in range(len(counts) + 1)],
        "counts": counts.tolist(),
        "limit": limit,
    }


def round_step(least: float) -> float:
    """The first of 1, 2 and 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(least or 1))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
