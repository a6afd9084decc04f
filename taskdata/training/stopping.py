"""How all ranks end together: in order when one is asked to stop, and at once when one fails."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil
import torch.distributed as dist

from taskdata.config.groups import DistributedTrainingConfig
from taskdata.errors import exit_code_for, summarise
from taskdata.system.ranks import Ranks, join_ranks

_KEY = "failure"
_POLL_SECONDS = 0.5
_exiting = threading.Lock()


class StopRequest:
    """Turns signals and the time limit into a wish to stop, which ranks act on together."""

    def __init__(self, hours: float) -> None:
        self._deadline = time.monotonic() + hours * 3600 if hours else float("inf")
        self._signal: int | None = None

    def catch_signals(self) -> None:
        """From now to the end of the process. Only a second Ctrl-C still interrupts it."""
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, self._note)

    @property
    def reason(self) -> str | None:
        """Why this rank wants to stop, if it does."""
        if self._signal is not None:
            return signal.Signals(self._signal).name
        return "optimization.stop_time_hours" if time.monotonic() > self._deadline else None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number


@contextmanager
def joined_ranks(
    cfg: DistributedTrainingConfig, force_cpu: bool, needs_group: bool, debug: bool
) -> Iterator[Ranks]:
    """This process among its ranks. By the end, the model must be out of reach."""
    patience = cfg.distributed_timeout + cfg.heartbeat_timeout
    with _ending_after(patience):
        ranks = join_ranks(force_cpu, needs_group, cfg.distributed_timeout)
    with _shared_failures(ranks, cfg.heartbeat_timeout, debug):
        yield ranks
        ranks.gather(None)  # Until here, a failure of any rank must still reach the others.
    with _ending_after(patience):
        ranks.leave()


@contextmanager
def _ending_after(seconds: float) -> Iterator[None]:
    """For calls to the store while no heartbeat is watched. Its own time-outs need it alive."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _store_is_lost, [seconds])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def _shared_failures(ranks: Ranks, heartbeat_timeout: float, debug: bool) -> Iterator[None]:
    """Ends all ranks with the message of one that fails, or they would wait in a collective."""
    if ranks.store is None:
        yield
        return
    done, answered = threading.Event(), threading.Event()
    with _ending_after(heartbeat_timeout):
        # Connections of their own: the group's may be held by a call that waits.
        reporting, watching = (ranks.store.clone() for _ in range(2))  # type: ignore[attr-defined]
    arguments = watching, ranks, heartbeat_timeout, done, answered
    watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
    watcher.start()
    guarded = watcher, answered, heartbeat_timeout
    threading.Thread(target=_watch_the_store, args=guarded, daemon=True).start()
    try:
        yield
    except BaseException as error:
        _report(reporting, ranks.rank, error, debug)
    done.set()
    watcher.join()


def _report(store: dist.Store, rank: int, error: BaseException, debug: bool) -> NoReturn:
    first = failure = json.dumps([f"rank {rank}: {summarise(error)}", exit_code_for(error)])
    with suppress(RuntimeError):  # The first failure wins: later ones are mostly its effects.
        first = store.compare_set(_KEY, "", failure).decode()
    is_traced = first == failure and (debug or exit_code_for(error) == 1)  # 1 means a bug.
    trace = "".join(traceback.format_exception(error)) if is_traced else ""
    message, code = json.loads(first)
    _exit(message, code, trace)


def _watch(
    store: dist.Store,
    ranks: Ranks,
    timeout: float,
    done: threading.Event,
    answered: threading.Event,
) -> None:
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
        answered.set()
        if failure:
            time.sleep(_POLL_SECONDS / 2)  # If it is our own, the main thread has more to say.
            _exit(*json.loads(failure))


def _watch_the_store(watcher: threading.Thread, answered: threading.Event, timeout: float) -> None:
    """A call to a store whose node is lost never returns, so the watcher cannot tell of that."""
    silent_polls = 0
    while watcher.is_alive():
        silent_polls = 0 if answered.is_set() else silent_polls + 1
        answered.clear()
        if silent_polls * _POLL_SECONDS > timeout:
            _store_is_lost(timeout)
        watcher.join(_POLL_SECONDS)


def _store_is_lost(seconds: float) -> NoReturn:
    message = (
        f"The node that hosts the rendezvous store has shown no sign of life for {seconds:g} "
        "seconds. Run the same command to go on."
    )
    _exit(message, 1, last_act=_end_torchrun)


def _end_torchrun() -> None:
    """It waits for the same store, deaf to SIGTERM, and would hold its node for ever."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words = {os.path.basename(word) for word in parent.cmdline()[:4]}
        is_torchrun = words & {"torchrun", "torch.distributed.run"}
        if is_torchrun and parent.status() != psutil.STATUS_STOPPED:  # As after Ctrl-Z.
            parent.kill()


def _exit(
    message: str, code: int, trace: str = "", last_act: Callable[[], None] = lambda: None
) -> NoReturn:
    with _exiting:
        try:
            sys.stdout.flush()
            sys.stderr.write(f"{trace}error: {message}\n")
            sys.stderr.flush()
            time.sleep(2 * _POLL_SECONDS)  # The store may live in this process: let all read it.
            last_act()
        finally:
            os._exit(code)  # An orderly exit would wait for collectives that never finish.
