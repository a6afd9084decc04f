"""Turns signals and the time limit into a wish to stop, which ranks act on together."""

from __future__ import annotations

import signal
import time
from types import FrameType


class StopRequest:
    def __init__(self, hours: float) -> None:
        self._deadline = time.monotonic() + hours * 3600 if hours else float("inf")
        self._signal: int | None = None

    def catch_signals(self) -> None:
        """From now to the end of the process. Only a second Ctrl-C still interrupts it."""
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, self._note)

    @property
    def reason(self) -> str | None:
        """Why this rank wants to stop, if it does."""
        if self._signal is not None:
            return signal.Signals(self._signal).name
        return "optimization.stop_time_hours" if time.monotonic() > self._deadline else None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
