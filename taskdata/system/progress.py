"""How long work shows that it goes on: a bar on a terminal, and elsewhere lines of the log."""

from __future__ import annotations

import io
import logging
import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from taskdata.system.wording import plural

logger = logging.getLogger(__name__)

_SECONDS_TO_BAR, _SECONDS_TO_LINE, _SECONDS_BETWEEN_LINES = 1, 10, 30


def progress_bar(
    label: str,
    total: int | None,
    unit: str,
    items: Iterable[Any] | None = None,
    at_once: bool = False,
    hidden: bool = False,
) -> tqdm[Any]:
    """Iterate over it, or call its `update`. Unless `at_once`, short work shows nothing."""
    options: dict[str, Any] = {"unit": unit, "unit_scale": unit == "B", "leave": False}
    if sys.stderr is not None and sys.stderr.isatty():
        delay = _SECONDS_TO_BAR
    else:
        delay, done = _SECONDS_TO_LINE, "{n_fmt} of {total_fmt}" if total else "{n_fmt}"
        left = ", {remaining} to go" if total else ""
        line = f"{{desc}}: {done} {'bytes' if unit == 'B' else plural(unit)} in {{elapsed}}{left}"
        options.update(file=_LogLines(), bar_format=line, position=0)
    return tqdm(items, label, total, delay=0 if at_once else delay, disable=hidden, **options)


class _LogLines(io.TextIOBase):
    """Logs a few of the lines that tqdm would draw over each other."""

    _due = 0.0

    def write(self, text: str) -> int:
        if text.strip() and time.monotonic() >= self._due:
            logger.info("%s", text.strip().removesuffix(", ? to go"))
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
        return len(text)
