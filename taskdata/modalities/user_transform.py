"""A transform of the user's own, named in the config."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from taskdata.errors import ConfigError, summarise
from taskdata.loading.dataset import Draw
from taskdata.loading.generators import generators_borrowed, seed_generators
from taskdata.loading.tracing import each_sample


def as_one_array(value: Any, axes: int, wanted: str) -> np.ndarray:
    """What a transform gave, as floats. A list will do only if it spells out one such array."""
    with suppress(TypeError, ValueError):
        array = np.asarray(value, np.float32)
        if array.ndim == axes or hasattr(value, "shape"):
            return array
    kind = "None" if value is None else f"a {type(value).__name__}"
    count = f" of {len(value)}" if isinstance(value, (list, tuple)) else ""
    raise ConfigError(
        f"transform returned {kind}{count}. Return one {wanted}. For several views of a sample, "
        "write a dataset whose __getitem__ returns a dict of them."
    )


class UserTransform:
    """A function or any other callable. A class is called once, with no arguments, to get one."""

    def __init__(self, name: str) -> None:
        try:
            found = pkgutil.resolve_name(name)
            self._function = found() if isinstance(found, type) else found
        except Exception as error:
            raise ConfigError(
                f'transform "{name}" cannot be imported: {summarise(error)}. Write it as '
                "package.module:name, and pass --user-dir if it is not installed."
            ) from error
        if not callable(self._function):
            raise ConfigError(f'transform "{name}" is a {type(found).__name__}. Name a function.')

    def apply(self, values: Iterable[Any], draw: Draw, address: Callable[[int], str]) -> list[Any]:
        """It may use the global generators, as torchvision's transforms do."""
        waiting = zip(values, draw.keys.tolist(), strict=True)

        def apply_to_next(index: int) -> Any:
            value, key = next(waiting)
            seed_generators(key)
            return self._function(value)

        with generators_borrowed():
            return each_sample(draw.ids, apply_to_next, address)
