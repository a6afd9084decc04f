"""A worker process: a fresh interpreter that makes batches for its parent over a socket.

`multiprocessing`'s own processes would run the user's script again, could not take a dataset
defined in a notebook, and would leave a helper process behind after `close`.
"""

from __future__ import annotations

import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import cloudpickle
import numpy as np

from taskdata.errors import ConfigError, SampleError, summarise
from taskdata.loading import tracing
from taskdata.loading.feed import Batch, Feed

# A scheduler signals every process of a job, and a parent needs its workers to finish its update.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STARTING = -2
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from taskdata.loading.processes import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the error that its parent raises."""


def pack_feeds(feeds: Mapping[str, Feed]) -> dict[str, bytes]:
    packed = {}
    for name, feed in feeds.items():
        try:
            packed[name] = cloudpickle.dumps(feed)
        except Exception as error:
            raise ConfigError(
                f'The dataset of "{name}" cannot be copied to a worker process: '
                f"{summarise(error)}. Open files and clients on first use, or set "
                "dataset.worker_type=thread."
            ) from error
    return packed


class WorkerProcess:
    def __init__(self, feeds: Mapping[str, Feed], packed: Mapping[str, bytes]) -> None:
        self._feeds = feeds
        self._unsent = dict(packed)
        self._death: SampleError | None = None
        self._connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile(buffering=0) as cell, _signals_held_back():
            cell.write(_STARTING.to_bytes(8, sys.byteorder, signed=True))
            self._current_sample = mmap.mmap(cell.fileno(), 8)
            descriptors = theirs.fileno(), cell.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, [*descriptors, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )

    def load(self, subtask: str, ids: np.ndarray, sample_key: int) -> Batch:
        if self._death:
            raise self._death
        try:
            self._connection.send((subtask, self._unsent.pop(subtask, None), ids, sample_key))
            batch, message, trace = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._death = self._explain_death(self._feeds[subtask], ids)
            raise self._death from None
        if batch is None:
            raise SampleError(message) from WorkerTraceback(trace)
        return batch

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.wait()
        self._connection.close()
        self._current_sample.close()

    def _explain_death(self, feed: Feed, ids: np.ndarray) -> SampleError:
        code = self._process.wait()
        how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with code {code}"
        current = int.from_bytes(self._current_sample[:], sys.byteorder, signed=True)
        addresses = tracing.name_batch([current] if current in ids else ids, feed.dataset.address)
        doing = "starting, before it read" if current == _STARTING else "reading"
        return SampleError(
            f"A loading worker died {how} while {doing} {addresses}. If memory ran out, lower "
            "dataset.num_workers. Otherwise set it to 0 to see the crash."
        )


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """A child inherits this, which protects it until it gets as far as ignoring them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def serve(socket_descriptor: int, cell_descriptor: int) -> None:
    """The worker's side. It ends when its parent closes the socket, or dies."""
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    os.set_inheritable(socket_descriptor, False)
    connection, cell = Connection(socket_descriptor), mmap.mmap(cell_descriptor, 8)
    tracing.publish_current_sample(cell)
    packed_feeds: dict[str, bytes] = {}
    feeds: dict[str, Feed] = {}

    def answer(subtask: str, packed: bytes | None, ids: np.ndarray, sample_key: int) -> bytes:
        if packed is not None:
            packed_feeds[subtask] = packed
        try:
            if subtask not in feeds:
                feeds[subtask] = pickle.loads(packed_feeds[subtask])
                del packed_feeds[subtask]
            cell[:] = tracing.NO_SAMPLE.to_bytes(8, sys.byteorder, signed=True)
            return cloudpickle.dumps((feeds[subtask].make_batch(ids, sample_key), "", ""))
        except Exception as error:
            message = summarise(error)
            if not isinstance(error, SampleError):
                message = f"{message}, in a worker process. Try dataset.worker_type=thread."
            return pickle.dumps((None, message, traceback.format_exc()))

    try:
        while True:
            connection.send_bytes(answer(*connection.recv()))
    except (EOFError, ConnectionError):
        pass
