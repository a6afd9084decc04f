"""Keeps threads or processes ahead of the caller, and caches each batch until its last echo."""

from __future__ import annotations

import enum
import itertools
import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from taskdata.config.groups import DatasetConfig, WorkerType
from taskdata.loading.dataset import LoadTraits
from taskdata.loading.fetcher import EchoCache, Fetched, Fetcher, FetchRequest, Job
from taskdata.loading.workers.process import NotPicklable, WorkerProcess, pack_fetcher
from taskdata.planning.passes import Cursor
from taskdata.planning.updates import Delivery
from taskdata.system.cores import MOST_DEFAULT_WORKERS, local_ranks, usable_cores
from taskdata.system.memory import free_bytes, have_memory_reused
from taskdata.system.parallel import Pool

logger = logging.getLogger(__name__)

_BATCHES_PER_WORKER = 2
# Threads that wait for a network decode in turns, or they would fight for the cores.
_REMOTE_THREADS_PER_WORKER, _ENOUGH_REMOTE_THREADS = 8, 32
# Batches that need no reading take no room, or a run of them would leave the workers idle.
_MOST_PER_PLACE = 64
# Each process gets a copy of the dataset, so `auto` starts none for one that holds its data.
_MOST_COPIED_UNASKED = 512_000_000
# A process takes this much with torch. It also holds a pickle, and then the objects, which may be
# larger. Half of the free memory is left for batches, and for validation's processes.
_PROCESS_BYTES, _BYTES_PER_PICKLED_BYTE, _SHARE_OF_FREE_MEMORY = 200_000_000, 4, 0.5
_THREAD_NAME = "taskdata-loader"


class Runner(enum.Enum):
    """What makes a sub-task's batches."""

    CALLER = enum.auto()
    THREADS = enum.auto()
    REMOTE_THREADS = enum.auto()
    PROCESSES = enum.auto()


def choose_runner(traits: LoadTraits, kind: WorkerType) -> Runner:
    if kind == "process":
        return Runner.PROCESSES
    if kind == "auto" and traits.is_instant:
        return Runner.CALLER
    if traits.uses_global_generators:
        # In another thread, it would race with the caller's dropout for those generators.
        return Runner.PROCESSES if kind == "auto" else Runner.CALLER
    return Runner.REMOTE_THREADS if traits.is_remote else Runner.THREADS


def worker_count(cfg: DatasetConfig, world_size: int) -> int:
    if cfg.num_workers is None:
        return min(usable_cores(world_size), MOST_DEFAULT_WORKERS)
    return cfg.num_workers


@dataclass(slots=True)
class _Pending:
    delivery: Delivery
    cache: EchoCache | None
    #: How much of the buffer it takes.
    room: float
    job: Job | None = None


class Prefetcher:
    """Starts each batch as far ahead of its turn as the buffer has room for."""

    def __init__(
        self, fetchers: Mapping[str, Fetcher], cfg: DatasetConfig, world_size: int
    ) -> None:
        self.workers = Workers(fetchers, worker_count(cfg, world_size), cfg.worker_type, world_size)
        self._fetchers = fetchers
        ahead = {name: self.workers.batches_ahead(name) for name in fetchers}
        depth = cfg.data_buffer_size or _BATCHES_PER_WORKER * self.workers.count
        self._rooms = {
            name: count and (1 if cfg.data_buffer_size else depth / count)
            for name, count in ahead.items()
        }
        self._depth = depth if any(ahead.values()) else 0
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

    def __init__(
        self, fetchers: Mapping[str, Fetcher], count: int, kind: WorkerType, world_size: int = 1
    ) -> None:
        self.count, self._fetchers, self._is_auto = count, fetchers, kind == "auto"
        self._runners = {
            name: choose_runner(fetcher.load_traits, kind) if count else Runner.CALLER
            for name, fetcher in fetchers.items()
        }
        remote = min(count * _REMOTE_THREADS_PER_WORKER, _ENOUGH_REMOTE_THREADS)
        self._remote_count = max(remote, _BATCHES_PER_WORKER * count)
        # With no workers they get no job, and so start no thread.
        self._threads = Pool(count or 1, _THREAD_NAME, cores=count)
        self._remote_threads = Pool(self._remote_count or 1, _THREAD_NAME, cores=count)
        if count:
            have_memory_reused()
        self._packed: dict[str, bytes] = {}
        most_bytes = _MOST_COPIED_UNASKED if self._is_auto else math.inf
        for name in (name for name in fetchers if self._runners[name] is Runner.PROCESSES):
            try:
                self._packed[name] = pack_fetcher(name, fetchers[name], most_bytes)
            except NotPicklable as error:
                self._leave_to_caller(name, error)
        self._processes = [WorkerProcess(fetchers) for _ in range(self._process_count(world_size))]
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)

    def start(self, name: str, request: FetchRequest, cache: EchoCache | None) -> Job:
        """Begin loading a batch. The result waits for it."""
        job, runner = partial(self._fetchers[name].make_batch, request, cache), self._runners[name]
        if runner is Runner.CALLER:
            return job
        if runner is Runner.PROCESSES:
            future = self._threads.submit(self._in_process, name, request, cache)
            return partial(self._unless_unpicklable, name, future, job)
        if runner is Runner.REMOTE_THREADS and not request.echo:  # An echo reads nothing.
            return self._remote_threads.submit(job).result
        return self._threads.submit(job).result

    def batches_ahead(self, subtask: str) -> int:
        """How many keep its workers busy."""
        if (runner := self._runners[subtask]) is Runner.REMOTE_THREADS:
            return self._remote_count
        return 0 if runner is Runner.CALLER else _BATCHES_PER_WORKER * self.count

    def close(self) -> None:
        pools = self._threads, self._remote_threads
        for pool in pools:
            pool.cancel(wait=False)
        for process in self._processes:
            process.kill()
        # The garbage collector may call this from one of our own threads, which cannot wait.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            threading.Thread(target=self.close).start()
            return
        for pool in pools:
            pool.cancel()
        for process in self._processes:
            process.close()

    def _process_count(self, world_size: int) -> int:
        """A node's ranks start theirs at once, and so all see the same memory as free."""
        if not self._packed:
            return 0
        if not self._is_auto:
            return self.count
        each = _PROCESS_BYTES + _BYTES_PER_PICKLED_BYTE * sum(map(len, self._packed.values()))
        room = free_bytes() * _SHARE_OF_FREE_MEMORY / local_ranks(world_size)
        if (fitting := max(int(room / each), 1)) < self.count:
            logger.warning(
                "The free memory holds only %d of %d worker processes, of up to %.0f MB each. "
                "dataset.worker_type=process starts them all",
                *(fitting, self.count, each / 1e6),
            )
        return min(fitting, self.count)

    def _unless_unpicklable(self, name: str, future: Future[Fetched], job: Job) -> Fetched:
        """Only a process can tell whether it can read its copy."""
        try:
            return future.result()
        except NotPicklable as error:
            self._leave_to_caller(name, error)
            return job()

    def _leave_to_caller(self, name: str, error: NotPicklable) -> None:
        if not self._is_auto:
            raise error
        if self._runners[name] is not Runner.CALLER:
            logger.warning("%s Until then, it loads without workers", error)
        self._runners[name] = Runner.CALLER

    def _in_process(self, name: str, request: FetchRequest, cache: EchoCache | None) -> Fetched:
        """What is cached for echoes stays here, so that any process can make the next one."""

        def ask(loaded: Fetched | None) -> tuple[Fetched, Fetched | None]:
            process = self._idle.get()
            try:
                return process.load(name, self._packed[name], request, loaded)
            finally:
                self._idle.put(process)

        if cache is None:
            return ask(None)[0]
        with cache.lock:
            if cache.loaded is None:
                fetched, cache.loaded = ask(None)
                return fetched
        return ask(cache.loaded)[0]
