"""Keeps threads or processes ahead of the caller, and caches each batch until its last echo."""

from __future__ import annotations

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from taskdata.config.groups import DatasetConfig, WorkerType
from taskdata.loading.fetcher import EchoCache, Fetched, Fetcher, FetchRequest, Job
from taskdata.loading.workers.process import NotPicklable, WorkerProcess, pack_fetcher
from taskdata.planning.passes import Cursor
from taskdata.planning.updates import Delivery
from taskdata.system.parallel import Pool

logger = logging.getLogger(__name__)

# Such threads mostly wait. They decode in turns, or they would fight for the cores.
REMOTE_THREADS_PER_WORKER = 8

_BATCHES_PER_WORKER = 2
# Batches that need no reading take no room, or a run of them would leave the workers idle.
_MOST_PER_PLACE = 64
_THREAD_NAME = "taskdata-loader"
# What it costs to start processes, and to get a batch from one.
_START_SECONDS, _HANDOVER_SECONDS = 2.0, 0.001
_REUSED_BYTES = 12 << 20


@dataclass(slots=True)
class _Pending:
    delivery: Delivery
    cache: EchoCache | None
    #: How much of the buffer it takes.
    room: float
    job: Job | None = None


class Prefetcher:
    """Starts each batch as far ahead of its turn as the buffer has room for."""

    def __init__(self, fetchers: Mapping[str, Fetcher], cfg: DatasetConfig) -> None:
        self.workers = workers = Workers(fetchers, cfg.num_workers, cfg.worker_type)
        self._fetchers = fetchers
        remote = 1 if cfg.data_buffer_size else _BATCHES_PER_WORKER / REMOTE_THREADS_PER_WORKER
        self._rooms = {
            name: 0 if workers.is_instant(name) else remote if workers.waits_for(name) else 1
            for name in fetchers
        }
        depth = cfg.data_buffer_size or _BATCHES_PER_WORKER * cfg.num_workers
        self._depth = depth if cfg.num_workers and any(self._rooms.values()) else 0
        self._has_echoes = any(fetcher.echoes for fetcher in fetchers.values())
        self.pending: deque[_Pending] = deque()
        self._room_taken = 0.0
        self._echo_groups: dict[str, tuple[Cursor, dict[Cursor, EchoCache]]] = {}

    def take(self, deliveries: Iterator[Delivery]) -> tuple[Delivery, Job] | None:
        """The next of `deliveries`, and what waits for its batch."""
        if not self._depth and not self._has_echoes:
            delivery = next(deliveries, None)
            return delivery and (delivery, self.start(delivery))
        pending = self.pending
        entry = pending.popleft() if pending else self._enter(next(deliveries, None))
        if entry is None:
            return None
        self._room_taken -= entry.room
        job = entry.job or self.start(entry.delivery, entry.cache)
        while self._room_taken < self._depth and len(pending) < self._depth * _MOST_PER_PLACE:
            if (ahead := self._enter(next(deliveries, None))) is None:
                break
            pending.append(ahead)
            if ahead.room:
                ahead.job = self.start(ahead.delivery, ahead.cache)
        # An echo is made only shortly before its turn: each would fill memory with a batch.
        for near in itertools.islice(pending, self._depth) if self._has_echoes else ():
            near.job = near.job or self.start(near.delivery, near.cache)
        return entry.delivery, job

    def start(self, delivery: Delivery, cache: EchoCache | None = None) -> Job:
        request = FetchRequest(
            delivery.ids, delivery.sample_key, delivery.echo, delivery.cursor.pass_number
        )
        return self.workers.start(delivery.subtask, request, cache)

    def _enter(self, delivery: Delivery | None) -> _Pending | None:
        if delivery is None:
            return None
        name, cache, room = delivery.subtask, None, self._rooms[delivery.subtask]
        if self._fetchers[name].echoes:
            if self._echo_groups.get(name, (None,))[0] != delivery.group_start:
                self._echo_groups[name] = delivery.group_start, {}
            group = self._echo_groups[name][1]
            room = 0 if delivery.cursor in group else room
            cache = group.setdefault(delivery.cursor, EchoCache())
            if delivery.ends_update and delivery.echo == self._fetchers[name].echoes - 1:
                del self._echo_groups[name]  # Or each sub-task would keep its last group.
        self._room_taken += room
        return _Pending(delivery, cache, room)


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
        self._not_picklable: set[str] = set()
        self._seconds_lost: dict[str, float] = dict.fromkeys(fetchers, 0.0)
        if count and kind == "process":
            self._move_to_processes(fetchers)

    def start(self, name: str, request: FetchRequest, cache: EchoCache | None) -> Job:
        """Begin loading a batch. The result waits for it."""
        fetcher, is_auto = self._fetchers[name], self._kind == "auto"
        job = partial(fetcher.make_batch, request, cache)
        if not self._pools or self.is_instant(name):
            return job
        if name in self._packed:
            future = self._pools[0].submit(
                self._in_process, name, self._packed[name], request, cache
            )
            return partial(self._fall_back, name, future, job) if is_auto else future.result
        if fetcher.dataset.load_traits.uses_global_generators:
            # In another thread, it would race with the caller's dropout for those generators.
            return partial(self._load_here_until_slow, name, job) if is_auto else job
        needs_reading = cache is None or not request.echo
        return self._pools[needs_reading and self.waits_for(name)].submit(job).result

    def waits_for(self, subtask: str) -> bool:
        """Whether many of its batches load at once, each in a thread that waits for a network."""
        traits = self._fetchers[subtask].dataset.load_traits
        return traits.is_remote and self._kind != "process" and not traits.uses_global_generators

    def is_instant(self, subtask: str) -> bool:
        """Whether its batches are made only when they are asked for, at next to no cost."""
        return self._kind == "auto" and self._fetchers[subtask].dataset.load_traits.is_instant

    def close(self) -> None:
        for pool in self._pools:
            pool.cancel(wait=False)
        for process in self._processes:
            process.kill()
        # The garbage collector may call this from one of our own threads, which cannot wait.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            threading.Thread(target=self.close).start()
            return
        for pool in self._pools:
            pool.cancel()
        for process in self._processes:
            process.close()

    def _load_here_until_slow(self, name: str, job: Job) -> Fetched:
        """Moves to processes once loading here has lost as much time as starting them takes."""
        started = time.perf_counter()
        batch = job()
        lost = self._seconds_lost[name] + time.perf_counter() - started - _HANDOVER_SECONDS
        self._seconds_lost[name] = max(lost, 0)
        if lost > _START_SECONDS and name not in self._packed and name not in self._not_picklable:
            try:
                self._move_to_processes([name])
            except NotPicklable as error:
                self._stay_here(name, error)
        return batch

    def _fall_back(self, name: str, future: Future[Fetched], job: Job) -> Fetched:
        try:
            return future.result()
        except NotPicklable as error:
            self._stay_here(name, error)
            return job()

    def _stay_here(self, name: str, error: NotPicklable) -> None:
        if name not in self._not_picklable:
            logger.warning("%s Until then, it loads without workers", error)
        self._not_picklable.add(name)
        self._packed.pop(name, None)

    def _move_to_processes(self, names: Iterable[str]) -> None:
        self._packed.update({name: pack_fetcher(name, self._fetchers[name]) for name in names})
        while len(self._processes) < self._count:
            self._processes.append(WorkerProcess(self._fetchers))
            self._idle.put(self._processes[-1])

    def _in_process(
        self, name: str, packed: bytes, request: FetchRequest, cache: EchoCache | None
    ) -> Fetched:
        """What is cached for echoes stays here, so that any process can make the next one."""

        def ask(loaded: Fetched | None) -> tuple[Fetched, Fetched | None]:
            process = self._idle.get()
            try:
                return process.load(name, packed, request, loaded)
            finally:
                self._idle.put(process)

        if cache is None:
            return ask(None)[0]
        with cache.lock:
            if cache.loaded is None:
                fetched, cache.loaded = ask(None)
                return fetched
        return ask(cache.loaded)[0]


@lru_cache
def _have_memory_reused() -> None:
    """glibc keeps free memory up to twice the largest block that it has ever mapped and freed.

    Without this one, it would give each batch of speech back, and the next would fault it in.
    """
    np.empty(_REUSED_BYTES, np.uint8)
