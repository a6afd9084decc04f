"""`map` in processes, for work in pure Python."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from taskdata.errors import DataError
from taskdata.system.threads import started_ahead

_AHEAD_PER_PROCESS = 2
_function: Callable[[Any], Any]


def in_processes(function: Callable[[Any], Any], items: Iterable[Any], count: int) -> Iterator[Any]:
    """Each process gets `function` once, and only a few items are in memory at a time."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start, (function,))
    futures = (pool.submit(_call, item) for item in items)
    try:
        for future in started_ahead(futures, count * _AHEAD_PER_PROCESS):
            yield future.result()
    except BrokenExecutor:
        raise DataError("A worker process died. If memory ran out, lower --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
