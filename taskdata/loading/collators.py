"""Collators join the samples of a `__getitem__` dataset into one batch."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import DataError
from taskdata.registry import register_collator


class Collator(ABC):
    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The keys that these samples give to their batch."""


@dataclass
class DefaultCollatorConfig(ComponentConfig):
    pad_value: float = setting(0, "What shorter arrays are padded with.")


@register_collator("default", dataclass=DefaultCollatorConfig)
class DefaultCollator(Collator):
    """Stacks numbers and arrays, goes into dicts, and lists anything else.

    Arrays of unequal length are padded at the end of their first axis. `KEY_padding_mask`, or
    `padding_mask` for the key `source`, is then true at the padding.
    """

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        import torch

        if any(sample.keys() != samples[0].keys() for sample in samples):
            uneven = set().union(*samples) - set(samples[0]).intersection(*samples)
            raise DataError(f"only some samples have {sorted(uneven)}. Give all the same keys.")
        batch: dict[str, Any] = {}
        for key, first in samples[0].items():
            values = [sample[key] for sample in samples]
            if isinstance(first, Mapping):
                batch[key] = self(values)
            elif isinstance(first, (numbers.Number, np.bool_)):
                batch[key] = np.array(values)
            elif isinstance(first, torch.Tensor) or is_numeric_array(first):
                batch.update(self._stack(key, values, torch if torch.is_tensor(first) else np))
            else:
                batch[key] = values
        return batch

    def _stack(self, key: str, arrays: Sequence[Any], library: Any) -> dict[str, Any]:
        shapes = {tuple(array.shape) for array in arrays}
        if len(shapes) == 1:
            return {key: library.stack(arrays)}
        if () in shapes or len({shape[1:] for shape in shapes}) > 1:
            raise DataError(
                f'"{key}" has shapes {min(shapes)} and {max(shapes)}, and only the first axis is '
                "padded. Put the length first, or register a collator."
            )
        lengths = np.array([len(array) for array in arrays])
        shape = (len(arrays), *max(shapes))
        padded = library.full(shape, self.cfg.pad_value, dtype=arrays[0].dtype)
        for row, array in enumerate(arrays):
            padded[row, : len(array)] = array
        mask_key = "padding_mask" if key == "source" else f"{key}_padding_mask"
        return {key: padded, mask_key: padding_mask(lengths)}


def padding_mask(lengths: np.ndarray, width: int | None = None) -> np.ndarray:
    """True past the end of each row."""
    return np.arange(lengths.max() if width is None else width) >= lengths[:, None]


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
