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
_TIME_LEFT = ", {remaining} to go"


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
    options.update(iterable=items, desc=label, total=total, disable=hidden)
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(delay=0 if at_once else _SECONDS_TO_BAR, **options)
    done = "{n_fmt} of {total_fmt}" if total else "{n_fmt}"
    line = f"{{desc}}: {done} {'bytes' if unit == 'B' else plural(unit)} in {{elapsed}}"
    line += _TIME_LEFT if total else ""
    return _LoggedBar(bar_format=line, delay=0 if at_once else _SECONDS_TO_LINE, **options)


class _LoggedBar(tqdm):
    """Work that has shown in the log also says where it ended."""

    def __init__(self, **options: Any) -> None:
        self._lines = _LogLines()
        super().__init__(file=self._lines, position=0, **options)

    def close(self) -> None:
        if not self.disable and self._lines.due:
            self.bar_format = str(self.bar_format).removesuffix(_TIME_LEFT)
            logger.info("%s%s", str(self), ", done" if self.total and self.n >= self.total else "")
        super().close()


class _LogLines(io.TextIOBase):
    """Logs a few of the lines that tqdm would draw over each other."""

    due = 0.0

    def write(self, text: str) -> int:
        if text.strip() and time.monotonic() >= self.due:
            logger.info("%s", text.strip().removesuffix(", ? to go"))
            self.due = time.monotonic() + _SECONDS_BETWEEN_LINES
        return len(text)
