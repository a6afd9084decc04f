"""Peaks of memory, on Linux."""

from pathlib import Path


class Peak:
    """The most that this process has held, above what it holds at first.

    `ru_maxrss` will not do: it starts at the peak of the process that started this one.
    """

    def __init__(self):
        self._start = _status_mb("VmRSS:")

    def mb(self):
        return _status_mb("VmHWM:") - self._start


def _status_mb(name):
    return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0]) * 1024 / 1e6
