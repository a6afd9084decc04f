"""Converts the arrays of a batch, at any depth of its dicts, lists and tuples."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

NUMERIC_KINDS = "biufc"
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


def as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """With tensors for its arrays, where possible without copying them."""
    from_numpy, batch = _torch().from_numpy, batch.copy()
    for key, value in batch.items():
        # Every batch comes this way, so what is usual takes no further call.
        if (kind := type(value)) in _SCALARS:
            continue
        if kind is np.ndarray and value.dtype.kind in NUMERIC_KINDS and value.flags.carray:
            batch[key] = from_numpy(value)
        else:
            batch[key] = as_tensors(value) if kind is dict else _converted(value, _as_tensor)
    return batch


def as_arrays(value: Any) -> Any:
    """The reverse, for crossing between processes, which arrays do without being pickled."""
    return _converted(value, _as_array)


def with_own_arrays(value: Any) -> Any:
    """So that work on a batch, in place, cannot reach an array that its dataset keeps."""
    return _converted(value, _copy)


def nested(values: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """Dicts within dicts, from the path of keys to each value."""
    root: dict[str, Any] = {}
    for (*above, key), value in values.items():
        group = root
        for name in above:
            group = group.setdefault(name, {})
        group[key] = value
    return root


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS


def axis_count(value: Any) -> int:
    """Of an array or a tensor. Anything else has none."""
    return value.ndim if is_numeric_array(value) or is_tensor(value) else 0


def filled_for(arrays: Sequence[Any], shape: Sequence[int], value: float) -> Any:
    """To pad these arrays or tensors into, with the type that stacking them would give."""
    if len(dtypes := {array.dtype for array in arrays}) > 1:
        dtypes = {array.dtype for array in arrays if 0 not in array.shape} or dtypes  # [] has none.
    if isinstance(arrays[0], np.ndarray):
        return np.full(shape, value, np.result_type(*dtypes))
    return arrays[0].new_full(shape, value, dtype=reduce(_torch().promote_types, dtypes))


def has_rate(value: Any) -> bool:
    """Whether it is `(samples, rate)`, as soundfile and torchaudio give them."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], int | np.integer)


def is_tensor(value: Any) -> bool:
    # Nothing is a tensor unless torch is imported, which would slow a worker's start.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """No container is changed: it may be one that a dataset keeps."""
    if isinstance(value, np.ndarray):
        return convert(value)
    if type(value) is dict:
        return {k: v if type(v) in _SCALARS else _converted(v, convert) for k, v in value.items()}
    if isinstance(value, MutableMapping):
        changes = {}
        for key, entry in value.items():
            if type(entry) not in _SCALARS and (new := _converted(entry, convert)) is not entry:
                changes[key] = new
        if changes:
            can_copy = isinstance(value, dict) or hasattr(value, "__copy__")
            value = copy.copy(value) if can_copy else dict(value)
            value.update(changes)
        return value
    if not isinstance(value, (list, tuple)):
        return convert(value)
    if _SCALARS.issuperset(map(type, value)):
        return value
    entries = [_converted(entry, convert) for entry in value]
    if all(map(operator.is_, entries, value)):
        return value
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(entries)


def _as_tensor(value: Any) -> Any:
    if not is_numeric_array(value):
        return value
    return _torch().from_numpy(value if value.flags.carray else value.copy())


def _as_array(value: Any) -> Any:
    try:
        return value.numpy() if type(value).__name__ == "Tensor" else value
    except (RuntimeError, TypeError):  # NumPy lacks bfloat16, for one.
        return value


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


@cache
def _torch() -> Any:
    import torch

    return torch
