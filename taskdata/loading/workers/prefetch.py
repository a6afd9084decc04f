"""Keeps the workers ahead of the caller, and holds each loaded batch until its last echo."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from taskdata.config.groups import WorkerType
from taskdata.loading.fetcher import EchoCache, Fetcher, FetchRequest
from taskdata.loading.workers.pool import REMOTE_THREADS_PER_WORKER, Job, Workers
from taskdata.planning.passes import Cursor
from taskdata.planning.schedule import Delivery

_BATCHES_PER_WORKER = 2
# Batches that need no reading take no room, or a run of them would leave the workers idle.
_MOST_PER_PLACE = 64


@dataclass(frozen=True)
class Prefetch:
    num_workers: int
    worker_type: WorkerType
    #: The most batches loaded ahead, or 0 for as many as keep the workers busy.
    buffer_size: int


@dataclass(slots=True)
class _Entry:
    delivery: Delivery
    held: EchoCache | None
    room: float
    job: Job | None = None


class Lookahead:
    def __init__(self, fetchers: Mapping[str, Fetcher], prefetch: Prefetch) -> None:
        self.workers = workers = Workers(fetchers, prefetch.num_workers, prefetch.worker_type)
        self._fetchers = fetchers
        remote = 1 if prefetch.buffer_size else _BATCHES_PER_WORKER / REMOTE_THREADS_PER_WORKER
        self._rooms = {
            name: 0 if workers.is_instant(name) else remote if workers.waits_for(name) else 1
            for name in fetchers
        }
        is_useful = prefetch.num_workers and any(self._rooms.values())
        depth = prefetch.buffer_size or _BATCHES_PER_WORKER * prefetch.num_workers
        self._depth = depth if is_useful else 0
        self._has_echoes = any(fetcher.echoes for fetcher in fetchers.values())
        self._entries: deque[_Entry] = deque()
        self._room_taken = 0.0
        self._held: dict[str, tuple[Cursor, dict[Cursor, EchoCache]]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def take(self, deliveries: Iterator[Delivery]) -> tuple[Delivery, Job] | None:
        """The next of `deliveries`, and what waits for its batch."""
        if not self._depth and not self._has_echoes:
            delivery = next(deliveries, None)
            return delivery and (delivery, self.start(delivery))
        entries = self._entries
        entry = entries.popleft() if entries else self._enter(next(deliveries, None))
        if entry is None:
            return None
        self._room_taken -= entry.room
        job = entry.job or self.start(entry.delivery, entry.held)
        while self._room_taken < self._depth and len(entries) < self._depth * _MOST_PER_PLACE:
            if (ahead := self._enter(next(deliveries, None))) is None:
                break
            entries.append(ahead)
            if ahead.room:
                ahead.job = self.start(ahead.delivery, ahead.held)
        # An echo is made only shortly before its turn: each would fill memory with a batch.
        for near in itertools.islice(entries, self._depth) if self._has_echoes else ():
            near.job = near.job or self.start(near.delivery, near.held)
        return entry.delivery, job

    def start(self, delivery: Delivery, held: EchoCache | None = None) -> Job:
        order = FetchRequest(
            delivery.ids, delivery.sample_key, delivery.echo, delivery.cursor.pass_number
        )
        return self.workers.start(delivery.subtask, order, held)

    def _enter(self, delivery: Delivery | None) -> _Entry | None:
        if delivery is None:
            return None
        name, held, room = delivery.subtask, None, self._rooms[delivery.subtask]
        if self._fetchers[name].echoes:
            if self._held.get(name, (None,))[0] != delivery.group_start:
                self._held[name] = delivery.group_start, {}
            group = self._held[name][1]
            room = 0 if delivery.cursor in group else room
            held = group.setdefault(delivery.cursor, EchoCache())
            if delivery.ends_update and delivery.echo == self._fetchers[name].echoes - 1:
                del self._held[name]  # Or each sub-task would keep its last group.
        self._room_taken += room
        return _Entry(delivery, held, room)
