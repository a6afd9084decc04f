"""Images under `dtype: uint8`: bytes, beside what they are to be normalised with on a device.

A batch so says itself what its bytes mean, and no model or checkpoint has to know the key.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

_MEAN, _STD = "pixel_mean", "pixel_std"


def byte_images(
    source: np.ndarray, mean: Sequence[float], std: Sequence[float]
) -> dict[str, np.ndarray]:
    """The other two have a row for each image, so that they stay right when a batch is split."""
    both = np.empty((2, len(source), *[1] * (source.ndim - 4), 3, 1, 1), np.float32)
    both[0, ..., 0, 0], both[1, ..., 0, 0] = mean, std
    return {"source": source, _MEAN: both[0], _STD: both[1]}


def normalise(
    source: torch.Tensor, mean: torch.Tensor | None, std: torch.Tensor | None
) -> torch.Tensor:
    """The very floats that the loader would have made. Any other source stays as it is."""
    if mean is None or std is None:
        return source
    mean, std = mean.to(source.device), std.to(source.device)
    return (source * (1 / (255 * std))).sub_(mean / std)


def normalised_input(inputs: Any, source: torch.Tensor | None = None) -> Any:
    """A `net_input` or a field, as under `dtype: float32`. `source` is that, if it is known."""
    if not _holds_bytes(inputs):
        return inputs
    source = normalise(inputs["source"], inputs[_MEAN], inputs[_STD]) if source is None else source
    return {k: v for k, v in inputs.items() if k not in (_MEAN, _STD)} | {"source": source}


def normalised_batch(batch: dict[str, Any]) -> dict[str, Any]:
    """The same, for its `net_input` and all its fields."""
    given, fields = batch.get("net_input", {}), batch.get("fields")
    if _holds_bytes(given):
        batch = batch | {"net_input": normalised_input(given)}
    if not isinstance(fields, dict) or not any(map(_holds_bytes, fields.values())):
        return batch

    def finished(field: Any) -> Any:
        """The first field is the model's input again, and is not worked on twice."""
        is_input = _holds_bytes(given) and _holds_bytes(field)
        is_input = is_input and field["source"].data_ptr() == given["source"].data_ptr()
        return normalised_input(field, batch["net_input"]["source"] if is_input else None)

    return batch | {"fields": {name: finished(field) for name, field in fields.items()}}


def _holds_bytes(inputs: Any) -> bool:
    if not isinstance(inputs, Mapping) or _MEAN not in inputs or _STD not in inputs:
        return False
    return str(getattr(inputs.get("source"), "dtype", "")) == "torch.uint8"
