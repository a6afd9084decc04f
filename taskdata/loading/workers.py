"""Runs loading jobs ahead of the caller, in threads or in processes."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from taskdata.config.groups import WorkerType
from taskdata.loading.feed import Batch, Feed
from taskdata.loading.processes import CannotCross, WorkerProcess, pack_feed
from taskdata.planning.schedule import Delivery

logger = logging.getLogger(__name__)

_THREAD_NAME = "taskdata-loader"
# What it costs to start processes, and to get a batch from one.
_START_SECONDS, _HANDOVER_SECONDS = 2.0, 0.001

Job = Callable[[], Batch]


class Workers:
    """A pool of threads. A thread makes a batch itself, or hands the job to a process and waits."""

    def __init__(self, feeds: Mapping[str, Feed], count: int, kind: WorkerType) -> None:
        self._feeds = feeds
        self._count = count
        self._kind = kind
        self._threads = ThreadPoolExecutor(count, _THREAD_NAME) if count else None
        self._processes: list[WorkerProcess] = []
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._packed: dict[str, bytes] = {}  # The feeds that load in processes.
        self._cannot_cross: set[str] = set()
        self._seconds_lost: dict[str, float] = dict.fromkeys(feeds, 0.0)
        if count and kind == "process":
            self._packed = {name: pack_feed(name, feed) for name, feed in feeds.items()}
            self._start_processes()

    def start(self, delivery: Delivery) -> Job:
        """Begin loading a batch. The result waits for it."""
        name = delivery.subtask
        feed, is_auto = self._feeds[name], self._kind == "auto"
        job = partial(feed.make_batch, delivery.ids, delivery.sample_key)
        if self._threads is None:
            return job
        if name in self._packed:
            future = self._threads.submit(self._load_in_process, delivery, self._packed[name])
            return partial(self._fall_back, name, future, job) if is_auto else future.result
        if feed.dataset.uses_global_generators:
            # In another thread, it would race with the caller's dropout for those generators.
            return partial(self._load_here_until_slow, name, job) if is_auto else job
        return job if self.is_instant(name) else self._threads.submit(job).result

    def is_instant(self, subtask: str) -> bool:
        """Whether its batches are made only when they are asked for, at next to no cost."""
        return self._kind == "auto" and self._feeds[subtask].dataset.is_instant

    def close(self) -> None:
        if self._threads is None:
            return
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        # The garbage collector may call this from one of our own threads, which cannot wait.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            threading.Thread(target=self.close).start()
            return
        self._threads.shutdown(wait=True)
        for process in self._processes:
            process.close()

    def _load_here_until_slow(self, name: str, job: Job) -> Batch:
        """Moves to processes once loading here has lost as much time as starting them takes."""
        started = time.perf_counter()
        batch = job()
        lost = self._seconds_lost[name] + time.perf_counter() - started - _HANDOVER_SECONDS
        self._seconds_lost[name] = max(lost, 0)
        if lost > _START_SECONDS and name not in self._packed and name not in self._cannot_cross:
            try:
                self._packed[name] = pack_feed(name, self._feeds[name])
            except CannotCross as error:
                self._stay_here(name, error)
            else:
                self._start_processes()
        return batch

    def _fall_back(self, name: str, future: Future[Batch], job: Job) -> Batch:
        try:
            return future.result()
        except CannotCross as error:
            self._stay_here(name, error)
            return job()

    def _stay_here(self, name: str, error: CannotCross) -> None:
        if name not in self._cannot_cross:
            logger.warning("%s Until then, it loads without workers", error)
        self._cannot_cross.add(name)
        self._packed.pop(name, None)

    def _start_processes(self) -> None:
        while len(self._processes) < self._count:
            self._processes.append(WorkerProcess(self._feeds))
            self._idle.put(self._processes[-1])

    def _load_in_process(self, delivery: Delivery, packed: bytes) -> Batch:
        process = self._idle.get()
        try:
            return process.load(delivery.subtask, packed, delivery.ids, delivery.sample_key)
        finally:
            self._idle.put(process)
