"""Runs one contestant, and measures it whenever the driver asks.

python -m benchmarks.contestant MODULE FUNCTION JSON_ARGUMENTS

The function returns an endless iterator of each batch's amount of work, or a dict of figures.
"""

import importlib
import json
import os
import sys
import time

import psutil

LONGEST_PREFETCH = 30


def cpu_seconds():
    """Of this process and its workers."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def drain(amounts, seconds):
    started, total = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        total += next(amounts)
    return total, time.perf_counter() - started


def wait_until_idle():
    """A loader goes on until its buffer is full, on the cores of whoever has the next turn."""
    deadline = time.monotonic() + LONGEST_PREFETCH
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(0.1)
        if cpu_seconds() - before < 0.025:
            return
    sys.exit(f"It was still busy {LONGEST_PREFETCH} s after its turn.")


def measure(amounts, warm_up, window):
    drain(amounts, warm_up)  # This also uses up what was prefetched while others ran.
    cpu_before = cpu_seconds()
    total, seconds = drain(amounts, window)
    cpu = (cpu_seconds() - cpu_before) / total
    wait_until_idle()
    return {"rate": total / seconds, "cpu": cpu, **getattr(amounts, "figures", {})}


def start(module, function, arguments):
    """The argument `release` is the folder of another taskdata, to run in place of this one."""
    arguments = json.loads(arguments)
    sys.path[:0] = [arguments.pop("release")] if "release" in arguments else []
    contestants = importlib.import_module(f"benchmarks.contestants.{module}")
    return getattr(contestants, function)(**arguments)


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints is no answer.
    result = start(*sys.argv[1:])
    if not isinstance(result, dict):
        next(result)
        wait_until_idle()
    print(json.dumps(result if isinstance(result, dict) else {}), file=answers)
    for request in sys.stdin:
        print(json.dumps(measure(result, **json.loads(request))), file=answers)
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)  # Some peers' pipelines never shut down by themselves.


if __name__ == "__main__":
    main()
