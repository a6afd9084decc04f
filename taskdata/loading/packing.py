"""Lays a batch's samples end to end in rows, with what keeps them apart in attention."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from taskdata.corpus.classes import NO_CLASS
from taskdata.errors import ConfigError
from taskdata.loading.arrays import axis_count, is_tensor
from taskdata.loading.collators import mask_key, padding_mask
from taskdata.planning.samplers.packing import row_bounds

_PAD_VALUES = {"target": NO_CLASS, "labels": NO_CLASS}


class Rows:
    """Where samples of these lengths go in rows of this width, or of the longest one's.

    It works on each sample with a slice, which is several times faster than any index of all
    positions.
    """

    def __init__(self, lengths: list[int], width: int, packs: bool = True) -> None:
        self._lengths, self._ends = lengths, list(itertools.accumulate(lengths, initial=0))
        bounds = row_bounds(self._ends, width) if packs else range(len(lengths) + 1)
        self._shape = len(bounds) - 1, (width := max(width, *lengths))
        #: In the rows end to end: each sample's place, and the padding.
        self._places: list[slice] = []
        self._gaps: list[slice] = []
        for row, (first, last) in enumerate(itertools.pairwise(bounds)):
            shift = row * width - self._ends[first]
            edges = [end + shift for end in self._ends[first : last + 1]]
            self._places += map(slice, edges, edges[1:])
            if edges[-1] < (row + 1) * width:
                self._gaps.append(slice(edges[-1], (row + 1) * width))

    def of(self, samples: Sequence[Any], pad: float, dtype: Any = None) -> Any:
        first = samples[0]
        shape = self._shape[0] * self._shape[1], *first.shape[1:]
        flat = first.new_empty(shape) if is_tensor(first) else np.empty(shape, dtype or first.dtype)
        for place, sample in zip(self._places, samples, strict=True):
            flat[place] = sample
        return self._padded(flat, pad)

    def shifted(self, rows: np.ndarray, lasts: Sequence[int], pad: int) -> np.ndarray:
        """Each value's next in what `of` gave, where a sample's last has one of `lasts`."""
        flat = np.empty(rows.size, rows.dtype)
        flat[:-1] = rows.reshape(-1)[1:]
        for place, last in zip(self._places, lasts, strict=True):
            if place.stop > place.start:
                flat[place.stop - 1] = last
        return self._padded(flat, pad)

    def padded_batch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """With these `inputs`, which are in rows already."""
        padding = self._padded(np.zeros(self._shape[0] * self._shape[1], bool), True)
        return {"net_input": {**inputs, "padding_mask": padding}, "ntokens": self._ends[-1]}

    def packed_batch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        batch, positions = self.padded_batch(inputs), np.arange(longest := max(self._lengths))
        batch["net_input"]["position_ids"] = self.of([positions[:n] for n in self._lengths], 0)
        batch["net_input"]["cu_seqlens"] = np.array(self._ends, np.int32)
        return batch | {"max_seqlen": longest}

    def _padded(self, flat: Any, pad: float) -> Any:
        for gap in self._gaps:
            flat[gap] = pad
        return flat.reshape(*self._shape, *flat.shape[1:])


def packed(batch: dict[str, Any], row_size: int, pad_values: Mapping[str, float]) -> dict[str, Any]:
    """A padded batch with its `source` packed, and whatever else has an entry for each position."""
    inputs = batch["net_input"]
    if len(shape := tuple(getattr(inputs.get("source"), "shape", ()))) < 2:
        raise ConfigError(
            'The sampler "pack" joins samples along the first axis of their "source", and these '
            "have none. Give each sample a sequence under that key."
        )
    padding = inputs.get("padding_mask")
    is_kept = np.ones(shape[:2], bool) if padding is None else ~np.asarray(padding, bool)
    rows = Rows(np.count_nonzero(is_kept, axis=1).tolist(), row_size)
    done: dict[int, Any] = {}

    def has_positions(key: str, value: Any) -> bool:
        if not axis_count(value) or value.shape[:2] != shape[:2]:
            return False
        # Several labels are a float for each class, of which there may happen to be as many.
        is_of_classes = key == "target" and value.ndim == 2 and "float" in str(value.dtype)
        return not is_of_classes or mask_key(key) in batch

    def moved(values: Mapping[str, Any]) -> dict[str, Any]:
        for key, value in values.items():
            if id(value) not in done and has_positions(key, value):
                samples = [row[kept] for row, kept in zip(value, is_kept, strict=True)]
                done[id(value)] = rows.of(samples, _pad_of(key, pad_values))
        return {key: done.get(id(value), value) for key, value in values.items()}

    return moved(batch) | rows.packed_batch(moved(inputs))


def unpacked(batch: dict[str, Any], pad_values: Mapping[str, float]) -> dict[str, Any]:
    """A batch of tensors with a row of `net_input` for each sample, whether or not it is packed."""
    inputs = dict(batch["net_input"])
    if (ends := inputs.pop("cu_seqlens", None)) is None:
        return batch
    is_kept, is_filled = ~inputs["padding_mask"], ~padding_mask(ends.diff().numpy())
    del inputs["position_ids"]
    for key, value in inputs.items():
        if is_tensor(value) and value.shape[:2] == is_kept.shape:
            shape = *is_filled.shape, *value.shape[2:]
            inputs[key] = value.new_full(shape, _pad_of(key, pad_values))
            inputs[key][is_filled] = value[is_kept]
    return {**batch, "net_input": inputs}


def _pad_of(key: str, pad_values: Mapping[str, float]) -> float:
    return key.endswith("padding_mask") or pad_values.get(key, _PAD_VALUES.get(key, 0))
