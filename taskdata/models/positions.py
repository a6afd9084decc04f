"""Which positions are padding, masked or visible.

This is worked out in NumPy: asking a GPU for a shape would make the host wait for it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from taskdata.errors import DataError
from taskdata.loading.collators import padding_mask

ArrayLike = torch.Tensor | np.ndarray


class Visible(NamedTuple):
    """What the student sees of each row. Rows with fewer visible positions are padded."""

    positions: torch.Tensor  # (rows, most visible), rising.
    padding: torch.Tensor | None
    hidden: torch.Tensor  # (rows, width): masked, or padding of the input.


def on_host(values: ArrayLike) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else values


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def lengths_of(source: torch.Tensor, padding: ArrayLike | None) -> np.ndarray:
    """The length of each row along the second axis."""
    if padding is None:
        return np.full(len(source), source.shape[1])
    padding = on_host(padding).astype(bool, copy=False)
    lengths = (~padding).sum(axis=-1)
    if (
        padding.shape != source.shape[:2]
        or (padding != padding_mask(lengths, source.shape[1])).any()
    ):
        raise DataError("padding_mask must have the source's shape, and be true only at row ends.")
    return lengths


def padding_of(lengths: np.ndarray, width: int, device: torch.device) -> torch.Tensor | None:
    """None where nothing is padded, which lets attention take its fastest kernel."""
    return None if lengths.min() >= width else on_device(padding_mask(lengths, width), device)


def find_visible(hidden: np.ndarray, device: torch.device) -> Visible:
    counts = (~hidden).sum(axis=1)
    if not counts.all():
        raise DataError("precomputed_mask hides all of a row. Leave each a visible position.")
    positions = np.argsort(hidden, axis=1, kind="stable")[:, : counts.max()]
    return Visible(
        on_device(positions, device),
        padding_of(counts, positions.shape[1], device),
        on_device(hidden, device),
    )


def zero_at(x: torch.Tensor, where: torch.Tensor | None) -> torch.Tensor:
    """`x` of (rows, positions, channels), with zeros at some positions."""
    return x if where is None else x.masked_fill(where.unsqueeze(-1), 0)


def mean_over_positions(x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    if padding is None:
        return x.mean(dim=1, keepdim=True)
    return zero_at(x, padding).sum(dim=1, keepdim=True) / (~padding).sum(dim=1)[:, None, None]
