"""Lends the global random generators to users' code, seeded from a sample's key."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

_in_use = threading.RLock()


def seed_generators(key: int) -> None:
    import torch

    random.seed(key)
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)


@contextmanager
def generators_borrowed(lock: AbstractContextManager[Any] = _in_use) -> Iterator[None]:
    import torch

    with lock:
        saved: Any = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(_with_list(saved[1]))
            torch.default_generator.set_state(saved[2])


def _with_list(state: Any) -> Any:
    """NumPy reads the Mersenne twister's words one by one, and much faster from a list."""
    return (state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state
