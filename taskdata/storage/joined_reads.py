"""Fetches neighbouring parts of a file in one request, and holds each until it is read.

Only parts that are asked for, or expected, are fetched. So ranks with other samples of the same
shards fetch one copy between them.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import NamedTuple

from taskdata.storage.base import Pin, Span
from taskdata.storage.caches import Fetch
from taskdata.system.memory import free_bytes
from taskdata.system.parallel import holding, result_of

MOST_HELD_BYTES = 1 << 30
_STRETCH_BYTES = 1 << 21
# A gap may be a tar's header and padding, and a quarter of a part for its label and caption.
_HEADER_BYTES, _GAP_SHARE = 2048, 4
# Open requests share the link, so a narrow one may bring single parts in time and no joined ones.
_SECONDS_UNJOINED_AFTER_TIMEOUT = 600
#: Its start and its end.
_Part = tuple[int, int]
#: None if the request failed, so that whoever waits for it makes their own.
_Answer = Future[bytes | None]


class _Stretch:
    """The parts that start in one stretch of a file. No request joins those of two."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.expected: set[_Part] = set()
        #: Fetched with a neighbour, or on their way. A part is good only for a span of its pin.
        self.held: dict[_Part, tuple[Pin | None, _Answer]] = {}
        self.held_bytes = 0


class _Request(NamedTuple):
    span: Span
    #: For the caller, each with its place among the spans.
    own: list[tuple[int, _Part]]
    early: dict[_Part, _Answer]


# Taken by `holding`: the garbage collector may have its holder close a loop, and wait for threads.
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock.release)
_holders: weakref.WeakSet[_Stretch] = weakref.WeakSet()


class JoinedReads:
    """A joined request has one try. After that each part asks by itself, with all of its tries."""

    def __init__(self, fetch: Fetch, fetch_once: Fetch) -> None:
        self._fetch, self._fetch_once = fetch, fetch_once
        self._unjoined_until = 0.0
        self._stretches: weakref.WeakValueDictionary[object, _Stretch] = (
            weakref.WeakValueDictionary()
        )

    def expect(self, spans: Iterable[Span]) -> object:
        """These will soon be fetched, each once. Memory is freed when the result is dropped."""
        ranged = [span for span in spans if span.length]
        with holding(_lock):
            stretches = list(map(self._stretch_of, ranged))
            for stretch, span in zip(stretches, ranged, strict=True):
                stretch.expected.add(_part(span))
        return stretches

    def fetch(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        """As `Store.fetch`."""
        if not all(span.length for span in spans):
            return self._fetch(spans)
        requests: list[_Request] = []
        try:
            with holding(_lock):
                held = self._take_held(spans)
                wanted = {place: span for place, span in enumerate(spans) if place not in held}
                if time.monotonic() >= self._unjoined_until:
                    self._plan(wanted, requests)
            found = self._send(requests)
        finally:
            for answer in (answer for request in requests for answer in request.early.values()):
                if not answer.done():
                    answer.set_result(None)
        found |= self._singly(spans, wanted.keys() - found.keys())
        for place, answer in held.items():
            if (data := answer.result() if answer.done() else result_of(answer)) is not None:
                found[place] = data
        found |= self._singly(spans, held.keys() - found.keys())
        return [found[place] for place in range(len(spans))]

    def _singly(self, spans: Sequence[Span], places: set[int]) -> dict[int, bytes | Exception]:
        own = {place: spans[place] for place in sorted(places)}
        return dict(zip(own, self._fetch([*own.values()]), strict=True)) if own else {}

    def _stretch_of(self, span: Span) -> _Stretch:
        # A forked process must not wait for its parent's requests.
        key = os.getpid(), span.address, span.start // _STRETCH_BYTES
        return self._stretches.get(key) or self._stretches.setdefault(key, _Stretch(span.address))

    def _take_held(self, spans: Sequence[Span]) -> dict[int, _Answer]:
        answers = {}
        for place, span in enumerate(spans):
            stretch, part = self._stretch_of(span), _part(span)
            if part not in stretch.held:
                stretch.expected.discard(part)
                continue
            pin, answer = stretch.held.pop(part)
            stretch.held_bytes -= _size([part])
            if pin == span.pin:
                answers[place] = answer
        return answers

    def _plan(self, spans: dict[int, Span], requests: list[_Request]) -> None:
        """Adds each request before others can wait for it, so that Ctrl-C leaves none open."""
        needed: dict[tuple[_Stretch, Pin | None], list[tuple[int, _Part]]] = defaultdict(list)
        for place, span in spans.items():
            needed[self._stretch_of(span), span.pin].append((place, _part(span)))
        room = _room() if any(stretch.expected for stretch, _ in needed) else 0
        for (stretch, pin), wanted in needed.items():
            own = {part for _, part in wanted}
            others = stretch.expected.difference(stretch.held)
            for run in _runs_with(own, others if _size(others) <= room else set()):
                start, length = run[0][0], max(end for _, end in run) - run[0][0]
                early = {part: _new_answer() for part in run if part not in own}
                span = Span(stretch.address, start, length, length, pin)
                requests.append(_Request(span, [each for each in wanted if each[1] in run], early))
                if early:
                    stretch.expected.difference_update(early)
                    stretch.held.update({part: (pin, answer) for part, answer in early.items()})
                    stretch.held_bytes += (size := _size(early))
                    room -= size
                    _holders.add(stretch)

    def _send(self, requests: Sequence[_Request]) -> dict[int, bytes | Exception]:
        """What has come, by place. If none is joined, that is left to the caller."""
        found: dict[int, bytes | Exception] = {}
        if not any(early or len(own) > 1 for _, own, early in requests):
            return found
        answers = self._fetch_once([request.span for request in requests])
        for (span, own, early), data in zip(requests, answers, strict=True):
            if isinstance(data, TimeoutError):
                self._unjoined_until = time.monotonic() + _SECONDS_UNJOINED_AFTER_TIMEOUT
            if isinstance(data, Exception):
                continue
            for place, (start, end) in own:
                found[place] = data[start - span.start : end - span.start]
            for (start, end), answer in early.items():
                answer.set_result(data[start - span.start : end - span.start])
        return found


def _part(span: Span) -> _Part:
    return span.start, span.end or span.start


def _size(parts: Iterable[_Part]) -> int:
    return sum(end - start for start, end in parts)


def _new_answer() -> _Answer:
    answer: _Answer = Future()
    answer.set_running_or_notify_cancel()  # Or one who stops waiting would cancel it.
    return answer


def _runs_with(own: set[_Part], others: set[_Part]) -> list[list[_Part]]:
    """The runs of neighbours that have any of `own`."""
    runs: list[list[_Part]] = []
    for part in sorted(own | others):
        if not runs or not _are_near(runs[-1][-1], part):
            runs.append([])
        runs[-1].append(part)
    return [run for run in runs if not own.isdisjoint(run)]


def _are_near(first: _Part, second: _Part) -> bool:
    smaller = min(first[1] - first[0], second[1] - second[0])
    return second[0] - first[1] <= _HEADER_BYTES + smaller // _GAP_SHARE


def _room() -> int:
    """All datasets of a process share it."""
    return max(min(MOST_HELD_BYTES, _spare_bytes()) - sum(s.held_bytes for s in _holders), 0)


@cache
def _spare_bytes() -> int:
    return free_bytes() // 4
