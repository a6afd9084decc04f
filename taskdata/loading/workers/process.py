"""A worker process: a fresh interpreter that makes batches for its parent over a socket."""

from __future__ import annotations

import gc
import io
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from taskdata.errors import ConfigError, SampleError, summarise
from taskdata.loading import tracing
from taskdata.loading.arrays import as_arrays
from taskdata.loading.dataset import is_packing_for_worker
from taskdata.loading.fetcher import EchoCache, Fetched, Fetcher, FetchRequest
from taskdata.registry import STORAGE

_Message = list[memoryview]
# A scheduler signals every process of a job, and a parent needs its workers to finish its update.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STARTING = -2
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from taskdata.loading.workers.process import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the error that its parent raises."""


class NotPicklable(ConfigError):
    @classmethod
    def of(cls, subtask: str, error: Exception) -> NotPicklable:
        return cls(
            f'The dataset of "{subtask}" cannot be copied to a worker process: {summarise(error)}. '
            "Have it open its files and clients on first use, from a module that can be imported."
        )


class _BoundedBuffer(io.BytesIO):
    def __init__(self, subtask: str, most_bytes: float) -> None:
        self._subtask, self._most_bytes = subtask, most_bytes

    def write(self, data: Any) -> int:
        self.require_room(memoryview(data).nbytes)
        return super().write(data)

    def require_room(self, size: int) -> None:
        if self.tell() + size > self._most_bytes:
            raise NotPicklable(
                f'The dataset of "{self._subtask}" holds over {self._most_bytes / 1e6:.0f} MB, '
                "which each worker process would copy. Have it open large files on first use or, "
                "if it draws nothing at random, give it uses_global_generators = False. "
                "dataset.worker_type=process allows the copies."
            )


class _WeighingPickler(cloudpickle.Pickler):
    """Pickling copies a tensor or a memory map before it writes any, which might not fit."""

    def __init__(self, buffer: _BoundedBuffer) -> None:
        super().__init__(buffer)
        self._buffer = buffer

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (np.ndarray, np.memmap):
            self._buffer.require_room(value.nbytes)
        elif torch and kind is torch.Tensor and value.layout == torch.strided:
            self._buffer.require_room(value.untyped_storage().nbytes())  # All of it, for a view.
        return super().reducer_override(value)


class _Backends(dict[str, Any]):
    """Unpickling it makes them known, before the dataset that follows may ask for one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (dict(self),)


def _inherit(backends: dict[str, Any]) -> None:
    STORAGE.inherited.update(backends)


def pack_fetcher(subtask: str, fetcher: Fetcher, most_bytes: float) -> bytes:
    """With the storage backends that this program has registered, each in a pickle of its own."""
    outer, backends = is_packing_for_worker.set(True), _Backends()
    try:
        for name, provider in STORAGE.providers():
            if not provider.version:
                with suppress(Exception):  # It must not stop datasets that do not use it.
                    backends[name] = partial(pickle.loads, cloudpickle.dumps(STORAGE.get(name)))
        _WeighingPickler(packed := _BoundedBuffer(subtask, most_bytes)).dump((backends, fetcher))
        return packed.getvalue()
    except NotPicklable:
        raise
    except Exception as error:
        raise NotPicklable.of(subtask, error) from error
    finally:
        is_packing_for_worker.reset(outer)


class WorkerProcess:
    def __init__(self, fetchers: Mapping[str, Fetcher]) -> None:
        self._fetchers = fetchers
        self._fetchers_sent: set[str] = set()
        self._death: SampleError | None = None
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # Whatever default time-out the user's program has set.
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

    def load(
        self, subtask: str, packed: bytes, request: FetchRequest, loaded: Fetched | None
    ) -> tuple[Fetched, Fetched | None]:
        """A batch, and what was loaded for it if it echoes and that was not given."""
        if self._death:
            raise self._death
        # As a buffer, neither side copies it.
        unsent = None if subtask in self._fetchers_sent else pickle.PickleBuffer(packed)
        try:
            _send(self._socket, _encode((subtask, unsent, request, loaded)))
            result, trace = _receive(self._socket)
        except (EOFError, OSError):
            self._death = self._explain_death(self._fetchers[subtask], request.ids)
            raise self._death from None
        if not isinstance(result, NotPicklable):
            self._fetchers_sent.add(subtask)
        if trace:
            raise result from WorkerTraceback(trace)
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.wait()
        self._socket.close()
        self._current_sample.close()

    def _explain_death(self, fetcher: Fetcher, ids: np.ndarray) -> SampleError:
        code = self._process.wait()
        how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with code {code}"
        current = int.from_bytes(self._current_sample[:], sys.byteorder, signed=True)
        addresses = tracing.name_batch(
            [current] if current in ids else ids, fetcher.dataset.address
        )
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
    parent, cell = socket.socket(fileno=socket_descriptor), mmap.mmap(cell_descriptor, 8)
    tracing.publish_current_sample(cell)
    fetchers: dict[str, Fetcher] = {}

    def answer(
        subtask: str, packed: memoryview | None, request: FetchRequest, loaded: Fetched | None
    ) -> _Message:
        try:
            if packed is not None:
                _, fetchers[subtask] = pickle.loads(packed)
            cell[:] = tracing.NO_SAMPLE.to_bytes(8, sys.byteorder, signed=True)
            fetched = fetchers[subtask].make_batch(request, cache := EchoCache(loaded))
            fetched = fetched._replace(value=as_arrays(fetched.value))
            return _encode(((fetched, None if loaded else cache.loaded), ""))
        except tracing.OUR_OWN as error:
            kind = next(kind for kind in tracing.OUR_OWN if isinstance(error, kind))
            return _encode((kind(str(error)), traceback.format_exc()))
        except Exception as error:
            return _encode((NotPicklable.of(subtask, error), traceback.format_exc()))

    with suppress(EOFError, ConnectionError):
        # Until the first batch it mostly imports, which the collector would only slow down.
        _send(parent, answer(*_receive(parent)))
        gc.freeze()
        gc.enable()
        while True:
            _send(parent, answer(*_receive(parent)))


def _encode(value: Any) -> _Message:
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [memoryview(pickled), *(buffer.raw() for buffer in buffers)]


def _send(channel: socket.socket, message: _Message) -> None:
    channel.sendall(np.array([len(message), *map(len, message)], np.int64).data)
    for part in filter(len, message):
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    (count,) = _read(channel, 8).view(np.int64)
    pickled, *buffers = (_read(channel, size) for size in _read(channel, 8 * count).view(np.int64))
    return pickle.loads(pickled.data, buffers=buffers)


def _read(channel: socket.socket, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        if not (received := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return data
