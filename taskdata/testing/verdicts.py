"""How a check compares values, and how it fails. `assert` would vanish under `python -O`."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.errors import summarise

#: A digest of each part of a value, by its path.
Snapshot = dict[str, str]
_DEEPEST = 8


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Any error inside fails the check, and stays attached as the cause."""
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"{what}: {summarise(error)}") from error


def snapshot(value: Any) -> Snapshot:
    return {path: _digest(leaf) for path, leaf in leaves(value)}


def difference(first: Snapshot, second: Snapshot) -> str | None:
    """The first part in which two values differ, as a phrase."""
    for path in {**first, **second}:
        if first.get(path) != second.get(path):
            return f'"{path}"' if path else "the value"
    return None


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each part of a value that has no parts of its own. Tensors and pictures come as arrays."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        try:
            value = tensor.numpy()
        except TypeError:  # NumPy lacks bfloat16, for one.
            value = tensor.float().numpy()
    elif hasattr(value, "__array_interface__") and not isinstance(value, type):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, (list, tuple)):
        parts = list(enumerate(value))
    else:
        is_whole = isinstance(value, (np.ndarray, str, type))
        parts = [] if is_whole else list(getattr(value, "__dict__", {}).items())
    if not parts:
        yield path, value
    for name, part in parts if depth < _DEEPEST else []:
        yield from leaves(part, f"{path}.{name}".removeprefix("."), depth + 1)


def _digest(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):
        return keys.digest(f"{leaf.dtype}{leaf.shape}", leaf.tobytes())
    if isinstance(leaf, (set, frozenset)):
        return keys.digest(*sorted(map(repr, leaf)))
    with suppress(Exception):
        return keys.digest(pickle.dumps(leaf))
    return type(leaf).__name__
