"""Runs loading jobs ahead of the caller, in threads or in processes."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from taskdata.loading.feed import Batch, Feed
from taskdata.loading.processes import WorkerProcess, pack_feeds
from taskdata.planning.schedule import Delivery

_THREAD_NAME = "taskdata-loader"


class Workers:
    """A pool of threads. With `use_processes`, each thread hands its job to a process and waits."""

    def __init__(self, feeds: Mapping[str, Feed], count: int, use_processes: bool) -> None:
        self._feeds = feeds
        self._threads = ThreadPoolExecutor(count, _THREAD_NAME) if count else None
        self._processes: list[WorkerProcess] = []
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        if count and use_processes:
            packed = pack_feeds(feeds)
            for _ in range(count):
                self._processes.append(WorkerProcess(feeds, packed))
                self._idle.put(self._processes[-1])

    def start(self, delivery: Delivery) -> Callable[[], Batch]:
        """Begin loading a batch. The result waits for it."""
        feed = self._feeds[delivery.subtask]
        job = partial(feed.make_batch, delivery.ids, delivery.sample_key)
        if self._processes:
            job = partial(self._load_in_process, delivery)
        elif feed.dataset.uses_global_generators:
            # In another thread, it would race with the caller's dropout for those generators.
            return job
        return self._threads.submit(job).result if self._threads else job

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

    def _load_in_process(self, delivery: Delivery) -> Batch:
        process = self._idle.get()
        try:
            return process.load(delivery.subtask, delivery.ids, delivery.sample_key)
        finally:
            self._idle.put(process)
