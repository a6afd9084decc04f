"""Objects over a socket between our own processes. Arrays go as they are, not inside the pickle.

Shared memory would save one copy, but containers often have only 64 MB of it.
"""

from __future__ import annotations

import pickle
import socket
from typing import Any

import cloudpickle
import numpy as np

Message = list[memoryview]


def encode(value: Any) -> Message:
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [memoryview(pickled), *(buffer.raw() for buffer in buffers)]


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(np.array([len(message), *map(len, message)], np.int64).data)
    for part in filter(len, message):
        channel.sendall(part)


def receive(channel: socket.socket) -> Any:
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
