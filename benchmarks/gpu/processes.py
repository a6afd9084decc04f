"""Runs a step's modules, each in a process of its own and within a time limit."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.race import Failed


def run(module, seconds, kill_when=None, output=None):
    """`python -m MODULE` to its end, or until `kill_when()`, which must then come first."""
    deadline, command = time.monotonic() + seconds, [sys.executable, "-m", *map(str, module)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            while process.poll() is None:
                if kill_when and kill_when():
                    return
                if time.monotonic() > deadline:
                    raise Failed(f"{module[0]} ran out of time.")
                time.sleep(0.01)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS, for an ended group.
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode or kill_when:
        raise Failed(f"{module[0]} exited with {process.returncode}.")
