"""A batch's `ntokens`, for a dataset that has no sizes and does not count them itself."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from taskdata.loading.arrays import is_numeric_array, is_tensor
from taskdata.loading.collators import as_keys, mask_key

_USUAL_KEYS = ("source", "input_ids", "src_tokens")


def count_tokens(batch: Mapping[str, Any], rows: int, samples: Sequence[Any] | None = None) -> int:
    """The length of `source`, or of the first array, without padding. An image counts as one.

    `samples` are those of a `__getitem__`, whose first axis is a length, or empty if the batch is
    known not to pad them. In the batch of a `Dataset`, for which they are None, only a mask or a
    row of whole numbers shows that it holds sequences.
    """
    if "net_input" in batch and isinstance(inputs := batch["net_input"], (dict, Mapping)):
        batch = {**inputs, **batch, **inputs}  # Its keys come first, and its values win.
    name = "source" if "source" in batch else _lead_key(batch)
    if (key := mask_key(name)) in batch and _axes(batch[key]):
        return int((batch[key] == 0).sum())
    if "attention_mask" in batch and _axes(batch["attention_mask"]) == 2:
        return int((batch["attention_mask"] != 0).sum())
    lead: Any = batch.get(name)
    if isinstance(lead, (list, tuple)):
        return sum(len(row) if _is_sequence(row) else 1 for row in lead)
    if (axes := _axes(lead)) not in (2, 3):
        return rows
    area = lead.shape[0] * lead.shape[1]
    if samples is None:
        return area if axes == 2 and _holds_integers(lead) else rows
    return min(_total_length(samples) or area, area) if len(lead) == len(samples) else area


def _lead_key(batch: Mapping[str, Any]) -> str:
    """That of the model's main input."""
    usual = (name for name in _USUAL_KEYS if name in batch)
    return next(usual, "") or next((key for key in batch if _has_rows(batch[key])), "")


def _total_length(samples: Sequence[Any]) -> int | None:
    """Of the samples' main input. The first shows where that is, as a search of each is slow."""
    first = samples[0]
    place: Any = 0
    if dataclasses.is_dataclass(first):
        return _total_length(list(map(as_keys, samples)))
    if isinstance(first, (dict, Mapping)):
        usual = (key for key in ("net_input", *_USUAL_KEYS) if key in first)
        place = next(usual, None) or next((key for key in first if _is_sequence(first[key])), None)
    try:
        if _is_sequence(first):
            return sum(map(len, samples))
        if isinstance(first, (dict, tuple, list, Mapping)):
            return _total_length(list(map(itemgetter(place), samples)))
    except (LookupError, TypeError):  # A collate function may take samples of any kind.
        pass
    return None


def _is_sequence(row: Any) -> bool:
    if isinstance(row, list):
        return not row or isinstance(row[0], (int, numbers.Number))
    return _axes(row) in (1, 2)


def _has_rows(value: Any) -> bool:
    return bool(value) and _is_sequence(value[0]) if isinstance(value, list) else _axes(value) > 1


def _axes(value: Any) -> int:
    return value.ndim if is_numeric_array(value) or is_tensor(value) else 0


def _holds_integers(array: Any) -> bool:
    kind = getattr(array.dtype, "kind", None)  # NumPy is slow to spell out a dtype.
    return kind in "iu" if kind else "int" in str(array.dtype)
