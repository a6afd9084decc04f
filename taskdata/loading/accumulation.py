"""Notices a training loop whose accumulation is not the iterator's `update_freq`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskdata.errors import ConfigError
from taskdata.planning.schedule import Position

# A gradient scaler or a non-finite loss skips a step now and then, but not in a steady rhythm.
_STEADY_STEPS = 3


class AccumulationCheck:
    """An optimizer's step hook. `look` gives the position, `update_freq` and updates delivered."""

    def __init__(self, look: Callable[[], tuple[Position, int, int]]) -> None:
        self._look = look
        self._updates_at_last_step = look()[2]
        self._gaps: list[int] = []

    def __call__(self, *hook_arguments: Any) -> None:
        position, update_freq, updates = self._look()
        gap, self._updates_at_last_step = updates - self._updates_at_last_step, updates
        self._gaps = [*self._gaps, gap][-_STEADY_STEPS:]
        if position.open_update is not None:
            fault = "in the middle of an update"
        elif gap > 1 and self._gaps == [gap] * _STEADY_STEPS:
            fault = f"only once in {gap} updates"
        else:
            return
        raise ConfigError(
            f"The optimizer steps {fault}, so its steps mix sub-tasks. The loop must accumulate "
            f"exactly optimization.update_freq ({update_freq}) batches: step when "
            'batch["ends_update"] is true.'
        )
