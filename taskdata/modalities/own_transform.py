"""A transform of the user's own, named in the config."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from taskdata.errors import ConfigError, summarise
from taskdata.loading.dataset import Draw
from taskdata.loading.generators import generators_borrowed, seed_generators
from taskdata.loading.tracing import each_sample


class OwnTransform:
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
