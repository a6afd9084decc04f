"""Bounded maps in threads, which end promptly even while they wait for a store."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

_POLL_SECONDS = 0.1
_AHEAD_PER_THREAD = 4
_Result = TypeVar("_Result")
#: `map`, or one that works in threads.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
# Work is judged a stretch at a time. Items so heavy that only a few fit in one are mostly the work
# of a decoder, which lets go of the GIL.
_STRETCH_SECONDS, _HEAVY_ITEMS = 0.005, 4
_LONGEST_RUN, _MOST_RUNS_UNJUDGED = 32, 4096


class Cancelled(BaseException):
    """Nobody wants this thread's result any more. No handler of errors may take it for one."""


class _ThreadState(threading.local):
    cancelled = threading.Event()
    cores: threading.Semaphore | None = None
    has_core = False


_thread = _ThreadState()


class Pool(ThreadPoolExecutor):
    """Once it is called off, `pause` and `result_of` raise in its threads.

    With `cores`, only that many of its jobs are past their `claim_core` at any time.
    """

    def __init__(self, count: int, name: str = "taskdata-reader", cores: int = 0) -> None:
        super().__init__(count, name)
        self._cancelled = threading.Event()
        self._cores = threading.Semaphore(cores) if cores else None

    def submit(self, job: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        return super().submit(_run, partial(job, *args, **kwargs), self._cancelled, self._cores)

    def cancel(self, wait: bool = True) -> None:
        self._cancelled.set()
        self.shutdown(wait, cancel_futures=True)


def _run(
    job: Callable[[], _Result], cancelled: threading.Event, cores: threading.Semaphore | None
) -> _Result:
    _thread.cancelled, _thread.cores, _thread.has_core = cancelled, cores, False
    try:
        return job()
    finally:
        if cores and _thread.has_core:
            cores.release()


def claim_core() -> None:
    """This job has done its waiting, and computes from here to its end."""
    if _thread.cores and not _thread.has_core:
        _thread.has_core = _thread.cores.acquire()
        pause(0)


def pause(seconds: float) -> None:
    if _thread.cancelled.wait(seconds):
        raise Cancelled


@contextmanager
def holding(lock: threading.Lock | threading.Semaphore) -> Iterator[None]:
    """`with lock`, but a thread that is called off stops waiting for it."""
    while not lock.acquire(timeout=_POLL_SECONDS):
        pause(0)
    try:
        yield
    finally:
        lock.release()


def result_of(future: Future[_Result], seconds: float = math.inf) -> _Result:
    deadline = time.monotonic() + seconds
    try:
        while not wait([future], _POLL_SECONDS).done:
            pause(0)
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {seconds:.3g} s")
        return future.result()
    finally:
        future.cancel()


def started_ahead(jobs: Iterable[_Result], count: int) -> Iterator[_Result]:
    """The bound of a parallel map. `jobs` starts a job for each item that it gives, such as a
    future, and is kept `count` items ahead of the caller, who waits for each in turn."""
    jobs = iter(jobs)
    running = deque(itertools.islice(jobs, count))
    while running:
        yield running.popleft()
        running.extend(itertools.islice(jobs, 1))


def thread_map(
    function: Callable[[Any], _Result], items: Iterable[Any], count: int
) -> Iterator[_Result]:
    """`map`. The first error in any thread, or Ctrl-C, ends it at once and leaves no thread."""
    if count == 1:
        yield from map(function, items)
        return
    pool = Pool(count)
    failure: Future[_Result] = Future()
    failing = threading.Lock()

    def run(item: Any) -> _Result:
        try:
            return function(item)
        except Exception as error:
            if failing.acquire(blocking=False):
                failure.set_exception(error)
            raise

    try:
        futures = (pool.submit(run, item) for item in items)
        for future in started_ahead(futures, count * _AHEAD_PER_THREAD):
            while not wait([future, failure], _POLL_SECONDS, FIRST_COMPLETED).done:
                pause(0)
            yield (failure if failure.done() else future).result()
    finally:
        pool.cancel()


def thread_map_if_slow(
    function: Callable[[Any], _Result], items: Iterable[Any], count: int
) -> Iterator[_Result]:
    """`map`, which takes to threads while the items are waited for, or are heavy.

    Files in the page cache are read several times faster by one thread than by a few, which pass
    the GIL at each system call. Only trying tells them from files on a disk or a network.
    """
    waiting, runs = iter(items), 0
    while True:
        results, used, began = [], time.thread_time(), time.perf_counter()
        for item in waiting:
            results.append(function(item))
            if (seconds := time.perf_counter() - began) > _STRETCH_SECONDS:
                break
        else:
            yield from results
            return
        is_slow = len(results) <= _HEAVY_ITEMS or seconds > 2 * (time.thread_time() - used)
        yield from results
        if is_slow and runs:  # One slow stretch alone may be another process's doing.
            some = itertools.islice(in_lists(waiting, min(len(results), _LONGEST_RUN)), runs)
            for run in thread_map(lambda run: [*map(function, run)], some, count):
                yield from run
        runs = min(max(4 * runs, 4 * count), _MOST_RUNS_UNJUDGED) if is_slow else 0


def in_lists(items: Iterator[_Result], length: int) -> Iterator[list[_Result]]:
    return iter(lambda: list(itertools.islice(items, length)), [])
