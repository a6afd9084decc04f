"""Reads the rest of a state of version 1 from the checkpoint that `dcp.load` is loading.

That function asks an iterator for its keys, and reads no others. Version 1 has keys for each
sub-task, which version 2 cannot ask for: a checkpoint that lacks one is refused.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from taskdata.errors import StateError
from taskdata.planning.state import FIXED_KEYS


def is_partial(state: Any) -> bool:
    return isinstance(state, Mapping) and state.keys() == FIXED_KEYS and state["version"] == 1


def whole_state(part: Mapping[str, Any], fits: Callable[[Any], bool]) -> dict[str, Any]:
    """`fits` tells apart the states of several iterators that are at the same update."""
    reader, found = _reader_at_work(), []
    for state in _states_in(reader) if reader else ():
        if all(state.get(key) == value for key, value in part.items()) and state not in found:
            found.append(state)
    found = found if len(found) == 1 else list(filter(fits, found))
    if len(found) != 1:
        raise StateError(
            "This state is of taskdata 0.1.0, and dcp.load has read only a part of it. Give "
            'dcp.load the iterator itself, as {"data": batches}. Or convert the checkpoint with '
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and load it from there."
        )
    return found[0]


def _reader_at_work() -> Any:
    """`dcp.load` hands its reader to nobody but a planner, which is the caller's to choose."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict_loader":
            return frame.f_locals.get("storage_reader")
    return None


def _states_in(reader: Any) -> list[dict[str, Any]]:
    import torch.distributed.checkpoint as dcp

    paths = reader.read_metadata().planner_data or {}
    states = []
    for root in (path[:-1] for path in paths.values() if path[-1] == "updates_in_epoch"):
        own = {key: path[len(root) :] for key, path in paths.items() if path[: len(root)] == root}
        values = dict.fromkeys(own)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(values, storage_reader=reader, no_dist=True)
        state: dict[str, Any] = {}
        for key, (*above, last) in own.items():
            group = state
            for name in above:
                group = group.setdefault(name, {})
            group[last] = values[key]
        states.append(state)
    return states
