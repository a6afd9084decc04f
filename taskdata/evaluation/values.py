"""Turns whatever a model gives into plain values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from taskdata.errors import PluginError


def plain_value(value: Any, keep_nan: bool = False) -> Any:
    """Numbers, text, lists and dicts. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense()
        # Not every narrow float has a tolist of its own.
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (float, np.floating)):
        return float(value) if keep_nan or math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, complex):
        value = value.real, value.imag
    if isinstance(value, (list, tuple)):
        return [plain_value(entry, keep_nan) for entry in value]
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(plain_value(key)): plain_value(own, keep_nan) for key, own in value.items()}
    raise PluginError(
        f"a {type(value).__name__} has no plain form. Give numbers, text, tensors or arrays, or "
        "lists and dicts of them."
    )


def rows_of(value: Any, count: int) -> list[Any]:
    """A plain value for each of a batch's samples. A dict is split key by key."""
    if isinstance(value, Mapping):
        columns = {str(key): rows_of(own, count) for key, own in value.items()}
        return [{key: own[row] for key, own in columns.items()} for row in range(count)]
    rows = plain_value(value)
    if not isinstance(rows, list) or len(rows) != count:
        found = f"{len(rows)} entries" if isinstance(rows, list) else "one value"
        raise PluginError(f"it has {found} for {count} samples. Give an entry for each sample.")
    return rows


def feature_rows(features: Any, count: int) -> np.ndarray:
    """Little-endian float32, of (count, width)."""
    if isinstance(features, (list, tuple)) and features and torch.is_tensor(features[0]):
        features = [row.detach().float().cpu().numpy() for row in features]
    elif isinstance(features, torch.Tensor):
        features = features.detach().float().cpu().numpy()
    try:
        rows = np.asarray(features, "<f4")
    except (TypeError, ValueError):
        raise PluginError("they are no array of numbers. Give each sample one vector.") from None
    if rows.ndim != 2 or len(rows) != count or not rows.shape[1]:
        raise PluginError(
            f"they have the shape {rows.shape}, for {count} samples. Give each sample one vector, "
            "such as its mean over positions."
        )
    return rows
