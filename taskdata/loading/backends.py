"""Takes a script's own storage backends to its worker processes.

Every other component is built before it crosses. A backend is looked up wherever a dataset first
opens an address, and a worker runs neither the user's script nor `--user-dir`.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

from taskdata.registry import STORAGE


class RegisteredBackends:
    """Unpickling one makes them known. Each is itself unpickled only if it is asked for."""

    def __reduce__(self) -> tuple[Any, ...]:
        packed = {}
        for name, provider in STORAGE.providers():
            if not provider.version:
                with suppress(Exception):  # It must not stop datasets that do not use it.
                    packed[name] = cloudpickle.dumps(STORAGE.get(name))
        return _inherit, (packed,)


def _inherit(packed: dict[str, bytes]) -> None:
    STORAGE.inherited.update({name: partial(pickle.loads, data) for name, data in packed.items()})
