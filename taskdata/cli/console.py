"""How commands talk: log lines on standard error, and short errors with an exit code."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Callable

from taskdata.errors import TaskdataError, exit_code_for


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_command(command: Callable[[], None], debug: bool) -> int:
    logger = logging.getLogger("taskdata")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers[:] = [handler]
    logger.propagate = False
    # Every rank would say the same.
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    try:
        command()
    except (TaskdataError, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exc()
        print(f"error: {error}" if str(error) else "Interrupted.", file=sys.stderr)
        return exit_code_for(error)
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}"
