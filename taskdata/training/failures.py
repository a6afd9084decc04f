"""Ends all ranks when one fails, with that rank's message.

The others are usually inside a collective, where they would wait for its time-out.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from taskdata.errors import exit_code_for, summarise
from taskdata.training.ranks import Ranks

_KEY = "failure"
_POLL_SECONDS = 0.5
_exiting = threading.Lock()


@contextmanager
def shared_failures(ranks: Ranks, heartbeat_timeout: float, debug: bool) -> Iterator[None]:
    if ranks.store is None:
        yield
        return
    # Connections of their own: the group's may be held by a call that waits.
    reporting, watching = (ranks.store.clone() for _ in range(2))  # type: ignore[attr-defined]
    done = threading.Event()
    arguments = watching, ranks, heartbeat_timeout, done
    watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        _report(reporting, ranks.rank, error, debug)
    done.set()
    watcher.join()


def _report(store: dist.Store, rank: int, error: BaseException, debug: bool) -> NoReturn:
    own = json.dumps([f"rank {rank}: {summarise(error)}", exit_code_for(error)])
    first = own
    with suppress(RuntimeError):  # The first failure wins: later ones are mostly its effects.
        first = store.compare_set(_KEY, "", own).decode()
    is_bug = exit_code_for(error) == 1
    trace = "".join(traceback.format_exception(error)) if first == own and (debug or is_bug) else ""
    message, code = json.loads(first)
    _exit(message, code, trace)


def _watch(store: dist.Store, ranks: Ranks, timeout: float, done: threading.Event) -> None:
    """A rank that is killed reports nothing, so each also listens for its neighbour's heartbeat."""
    neighbour = (ranks.rank + 1) % ranks.world_size
    beats, silent_polls = 0, 0
    while not done.wait(_POLL_SECONDS):
        try:
            store.add(f"heartbeat/{ranks.rank}", 1)
            before, beats = beats, store.add(f"heartbeat/{neighbour}", 0)
            # Polls, not the clock: a job that was suspended as a whole has lost no rank.
            silent_polls = silent_polls + 1 if beats == before else 0
            if silent_polls * _POLL_SECONDS > timeout:
                lost = f"rank {neighbour} has shown no sign of life for {timeout:g} seconds."
                store.compare_set(_KEY, "", json.dumps([lost, 1]))
            failure = store.get(_KEY) if store.check([_KEY]) else None
        except RuntimeError:
            _exit("Lost torchrun or rank 0. Run the same command to go on.", 1)
        if failure:
            time.sleep(_POLL_SECONDS / 2)  # If it is our own, the main thread has more to say.
            _exit(*json.loads(failure))


def _exit(message: str, code: int, trace: str = "") -> NoReturn:
    with _exiting:
        try:
            sys.stdout.flush()
            sys.stderr.write(f"{trace}error: {message}\n")
            sys.stderr.flush()
            time.sleep(2 * _POLL_SECONDS)  # The store may live in this process: let all read it.
        finally:
            os._exit(code)  # An orderly exit would wait for collectives that never finish.
