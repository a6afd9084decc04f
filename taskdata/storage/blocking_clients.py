"""The clients of a synchronous file system, each of which can serve one request at a time."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from taskdata.system.threads import pause, result_of

# Each is a login, and servers allow one address only so many.
MOST_CLIENTS = 8
_POLL_SECONDS = 0.1
_Result = TypeVar("_Result")


class BlockingClients:
    def __init__(self, count: int) -> None:
        self._places = threading.Semaphore(min(count, MOST_CLIENTS))
        self._idle: dict[object, list[Any]] = defaultdict(list)

    def run(
        self,
        server: object,
        connect: Callable[[], Any],
        request: Callable[[Any], _Result],
        seconds: float,
    ) -> _Result:
        """Most clients have no time-out, so one that stalls is left behind, with its thread."""
        answer: Future[tuple[Any, _Result]] = Future()
        answer.set_running_or_notify_cancel()
        idle = self._idle[server]

        def ask(client: Any) -> tuple[Any, _Result]:
            try:
                return client, request(client)
            except FileNotFoundError:
                idle.append(client)  # After any other error, its state is unknown.
                raise

        def ask_any() -> tuple[Any, _Result]:
            try:
                client = idle.pop()
            except IndexError:
                client = connect()
            return ask(client)

        def work() -> None:
            try:
                answer.set_result(ask_any())
            except Exception as error:
                if not isinstance(error, FileNotFoundError):
                    idle.clear()  # A server that hung up on one has most likely done so on all.
                answer.set_exception(error)

        while not self._places.acquire(timeout=_POLL_SECONDS):
            pause(0)
        try:
            threading.Thread(target=work, name="blocking-request", daemon=True).start()
            client, result = result_of(answer, seconds)
            idle.append(client)
            return result
        finally:
            self._places.release()
