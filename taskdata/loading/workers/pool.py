"""Runs loading jobs ahead of the caller, in threads or in processes."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cache, partial

import numpy as np

from taskdata.config.groups import WorkerType
from taskdata.loading.fetcher import EchoCache, Fetched, Fetcher, FetchRequest
from taskdata.loading.workers.process import CannotCross, WorkerProcess, pack_feed
from taskdata.system.threads import Pool

logger = logging.getLogger(__name__)

# Such threads mostly wait. They decode in turns, or they would fight for the cores.
REMOTE_THREADS_PER_WORKER = 8

_THREAD_NAME = "taskdata-loader"
# What it costs to start processes, and to get a batch from one.
_START_SECONDS, _HANDOVER_SECONDS = 2.0, 0.001
_REUSED_BYTES = 12 << 20

Job = Callable[[], Fetched]


class Workers:
    """A pool of threads. A thread makes a batch itself, or hands the job to a process and waits."""

    def __init__(self, fetchers: Mapping[str, Fetcher], count: int, kind: WorkerType) -> None:
        self._fetchers = fetchers
        self._count = count
        self._kind = kind
        sizes = (count, count * REMOTE_THREADS_PER_WORKER) if count else ()
        self._pools = [Pool(size, _THREAD_NAME, cores=count) for size in sizes]
        if count:
            _have_memory_reused()
        self._processes: list[WorkerProcess] = []
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._packed: dict[str, bytes] = {}  # The fetchers that load in processes.
        self._cannot_cross: set[str] = set()
        self._seconds_lost: dict[str, float] = dict.fromkeys(fetchers, 0.0)
        if count and kind == "process":
            self._packed = {name: pack_feed(name, fetcher) for name, fetcher in fetchers.items()}
            self._start_processes()

    def start(self, name: str, order: FetchRequest, held: EchoCache | None) -> Job:
        """Begin loading a batch. The result waits for it."""
        fetcher, is_auto = self._fetchers[name], self._kind == "auto"
        job = partial(fetcher.make_batch, order, held)
        if not self._pools or self.is_instant(name):
            return job
        if name in self._packed:
            future = self._pools[0].submit(self._in_process, name, self._packed[name], order, held)
            return partial(self._fall_back, name, future, job) if is_auto else future.result
        if fetcher.dataset.uses_global_generators:
            # In another thread, it would race with the caller's dropout for those generators.
            return partial(self._load_here_until_slow, name, job) if is_auto else job
        needs_reading = held is None or not order.echo
        return self._pools[needs_reading and self.waits_for(name)].submit(job).result

    def waits_for(self, subtask: str) -> bool:
        """Whether many of its batches load at once, each in a thread that waits for a network."""
        dataset = self._fetchers[subtask].dataset
        return dataset.is_remote and self._kind != "process" and not dataset.uses_global_generators

    def is_instant(self, subtask: str) -> bool:
        """Whether its batches are made only when they are asked for, at next to no cost."""
        return self._kind == "auto" and self._fetchers[subtask].dataset.is_instant

    def close(self) -> None:
        for pool in self._pools:
            pool.call_off(wait=False)
        for process in self._processes:
            process.kill()
        # The garbage collector may call this from one of our own threads, which cannot wait.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            threading.Thread(target=self.close).start()
            return
        for pool in self._pools:
            pool.call_off()
        for process in self._processes:
            process.close()

    def _load_here_until_slow(self, name: str, job: Job) -> Fetched:
        """Moves to processes once loading here has lost as much time as starting them takes."""
        started = time.perf_counter()
        batch = job()
        lost = self._seconds_lost[name] + time.perf_counter() - started - _HANDOVER_SECONDS
        self._seconds_lost[name] = max(lost, 0)
        if lost > _START_SECONDS and name not in self._packed and name not in self._cannot_cross:
            try:
                self._packed[name] = pack_feed(name, self._fetchers[name])
            except CannotCross as error:
                self._stay_here(name, error)
            else:
                self._start_processes()
        return batch

    def _fall_back(self, name: str, future: Future[Fetched], job: Job) -> Fetched:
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
            self._processes.append(WorkerProcess(self._fetchers))
            self._idle.put(self._processes[-1])

    def _in_process(
        self, name: str, packed: bytes, order: FetchRequest, held: EchoCache | None
    ) -> Fetched:
        """What is held for echoes stays here, so that any process can make the next one."""

        def ask(loaded: Fetched | None) -> tuple[Fetched, Fetched | None]:
            process = self._idle.get()
            try:
                return process.load(name, packed, order, loaded)
            finally:
                self._idle.put(process)

        if held is None:
            return ask(None)[0]
        with held.lock:
            if held.loaded is None:
                made, held.loaded = ask(None)
                return made
        return ask(held.loaded)[0]


@cache
def _have_memory_reused() -> None:
    """glibc keeps free memory up to twice the largest block that it has ever mapped and freed.

    Without this one, it would give each batch of speech back, and the next would fault it in.
    """
    np.empty(_REUSED_BYTES, np.uint8)
