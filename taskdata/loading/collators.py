"""Collators join the samples of a `__getitem__` dataset into a batch, whose tokens are counted."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError
from taskdata.loading.arrays import (
    axis_count,
    filled_for,
    is_numeric_array,
    is_tensor,
    with_own_arrays,
)
from taskdata.planning.samplers.batching import Limits
from taskdata.registry import register_collator

_USUAL_KEYS = ("source", "input_ids", "src_tokens")


class Collator(ABC):
    """Joins the samples of a `__getitem__` dataset into a batch. `task.collator` picks one.

    Args:
        cfg: Its config, which is kept as `self.cfg`.

    Example:
        >>> class Longest(taskdata.Collator):
        ...     def __call__(self, samples):
        ...         rows = [sample["source"] for sample in samples]
        ...         return {"source": nn.utils.rnn.pad_sequence(rows, batch_first=True)}
        >>> batches = taskdata.build_loader([torch.ones(2), torch.ones(5)], collator=Longest)
        >>> next(iter(batches))["source"].shape
        torch.Size([2, 5])
    """

    #: The limits that hold when the config has none, if not the dataset's.
    default_limits: Limits | None = None

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Makes one batch. It may use the global random generators, which are seeded for it.

        Args:
            samples: A dict for each sample, which must not be changed. A tuple from the dataset
                arrives as `source`, `target`, `item_2` and so on, and a lone value as `source`.

        Returns:
            The batch's keys, whose arrays become tensors.
        """

    def join(self, samples: Sequence[Any]) -> dict[str, Any]:
        """The batch of whatever `__getitem__` returned."""
        return self([sample if type(sample) is dict else as_keys(sample) for sample in samples])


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
        require_same_keys(samples)
        batch: dict[str, Any] = {}
        for key, first in samples[0].items():
            values = [sample[key] for sample in samples]
            if is_numeric_array(first):
                batch.update(self._stack(key, values, np))
            elif isinstance(first, (int, float, numbers.Number, np.bool_)):
                batch[key] = np.array(values)
            elif isinstance(first, Mapping):
                batch[key] = self(values)
            elif is_tensor(first):
                batch.update(self._stack(key, values, sys.modules["torch"]))
            else:
                batch[key] = with_own_arrays(values)
        return batch

    def _stack(self, key: str, arrays: Sequence[Any], library: Any) -> dict[str, Any]:
        if len(shapes := {array.shape for array in arrays}) == 1:
            # For small rows, NumPy's `stack` takes three times as long.
            return {key: np.array(arrays) if library is np else library.stack(arrays)}
        shapes = set(map(tuple, shapes))
        if () in shapes or len({shape[1:] for shape in shapes}) > 1:
            raise DataError(
                f'"{key}" has shapes {min(shapes)} and {max(shapes)}, and only the first axis is '
                'padded. Put the length first, or use the collator "pad" with its axes.'
            )
        lengths = np.array([len(array) for array in arrays])
        padded = filled_for(arrays, (len(arrays), *max(shapes)), self.cfg.pad_value)
        for row, array in enumerate(arrays):
            padded[row, : len(array)] = array
        return {key: padded, mask_key(key): padding_mask(lengths)}


@register_collator("passthrough")
class PassthroughCollator(Collator):
    """For a dataset whose every sample is already a batch."""

    default_limits = Limits(batch_size=1)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if len(samples) != 1:
            raise ConfigError(
                f'The collator "passthrough" takes one sample as a batch, not {len(samples)}. '
                "Set batch_size=1, or leave the limits out."
            )
        return _copied(samples[0])


@dataclass
class FunctionCollatorConfig(ComponentConfig):
    function: Callable[[list[Any]], Any] = list


class FunctionCollator(Collator):
    """A `DataLoader`'s `collate_fn`, which expects the samples as `__getitem__` gave them."""

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        batch = self.cfg.function(list(samples))
        if batch is None:
            raise DataError("the collate function returned None. Drop no sample there.")
        return {"source": batch} if _is_by_sample(batch, samples) else dict(as_keys(batch))

    def join(self, samples: Sequence[Any]) -> dict[str, Any]:
        return self(samples)


def as_keys(sample: Any) -> Mapping[str, Any]:
    """A sample as a dict: (x, y) is `source` and `target`, and a lone value is `source`."""
    if isinstance(sample, Mapping):
        return sample
    if sample is None:
        raise DataError('a sample is None. Return (x, y), or a dict such as {"source": x}.')
    if dataclasses.is_dataclass(sample):
        return {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, tuple) and hasattr(sample, "_asdict"):
        return sample._asdict()
    if is_number_list(sample):
        return {"source": np.array(sample)}  # A row of tokens, not a pair.
    if isinstance(sample, (tuple, list)):
        names = ["source", "target", *(f"item_{place}" for place in range(2, len(sample)))]
        return dict(zip(names, sample, strict=False))
    return {"source": sample}


def is_number_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, numbers.Number) for item in value)


def _is_by_sample(batch: Any, samples: Sequence[Any]) -> bool:
    """Whether a function gave a list with an entry for each sample, and not [inputs, targets]."""
    if not isinstance(batch, list) or len(batch) != len(samples):
        return False
    if batch[0] is samples[0]:
        return True
    return not all(isinstance(part, Mapping) or _length(part) == len(samples) for part in batch)


def _length(value: Any) -> int | None:
    is_row = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return len(value) if is_row else None


def _copied(value: Any) -> Any:
    """So that work on a batch, in place, cannot reach what its dataset keeps."""
    if isinstance(value, Mapping):
        return {key: _copied(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, tuple):
        return with_own_arrays(value)
    return value.clone() if hasattr(value, "clone") else copy.copy(value)


def require_keys(batch: Any, maker: object, method: str = "") -> dict[str, Any]:
    """No sample is at fault for this, so none may be blamed or skipped."""
    if not isinstance(batch, (dict, Mapping)):
        kind = "None" if batch is None else f"a {type(batch).__name__}"
        raise ConfigError(
            f"{type(maker).__name__}{method} returned {kind}. "
            'Return one dict for the whole batch, as {"source": array}.'
        )
    return dict(batch)


def require_same_keys(samples: Sequence[Mapping[str, Any]]) -> None:
    names = samples[0].keys()
    if [sample for sample in samples if sample.keys() != names]:
        uneven = set().union(*samples) - set(samples[0]).intersection(*samples)
        raise DataError(f"only some samples have {sorted(uneven)}. Give all the same keys.")


def mask_key(key: str) -> str:
    return "padding_mask" if key == "source" else f"{key}_padding_mask"


def padding_mask(lengths: np.ndarray, width: int | None = None) -> np.ndarray:
    """True past the end of each row."""
    return np.arange(lengths.max() if width is None else width) >= lengths[:, None]


def count_tokens(batch: Mapping[str, Any], rows: int, samples: Sequence[Any] | None = None) -> int:
    """The length of `source`, or of the first array, without padding. An image counts as one.

    `samples` are those of a `__getitem__`, whose first axis is a length, or empty if the batch is
    known not to pad them. In the batch of a `Dataset`, for which they are None, only a mask or a
    row of whole numbers shows that it holds sequences.
    """
    if "net_input" in batch and isinstance(inputs := batch["net_input"], (dict, Mapping)):
        batch = {**inputs, **batch, **inputs}  # Its keys come first, and its values win.
    name = "source" if "source" in batch else _lead_key(batch)
    if (key := mask_key(name)) in batch and axis_count(batch[key]):
        return int((batch[key] == 0).sum())
    if "attention_mask" in batch and axis_count(batch["attention_mask"]) == 2:
        return int((batch["attention_mask"] != 0).sum())
    lead: Any = batch.get(name)
    if isinstance(lead, (list, tuple)):
        return sum(len(row) if _is_sequence(row) else 1 for row in lead)
    if (axes := axis_count(lead)) not in (2, 3):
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
    return axis_count(row) in (1, 2)


def _has_rows(value: Any) -> bool:
    return (
        bool(value) and _is_sequence(value[0]) if isinstance(value, list) else axis_count(value) > 1
    )


def _holds_integers(array: Any) -> bool:
    kind = getattr(array.dtype, "kind", None)  # NumPy is slow to spell out a dtype.
    return kind in "iu" if kind else "int" in str(array.dtype)
