"""A slow store on loopback: HTTP with a delay on every request and, if asked, a narrow link.

It shares the cores with the loader, so it does as little as a server can. To an S3 client it is
a bucket for each folder, which may be read but not listed. /counts has what it has sent so far.
"""

import asyncio
import json
import multiprocessing
import os
import re
import socket
import stat
from contextlib import contextmanager, suppress
from typing import NamedTuple

_RANGE = re.compile(r"bytes=(\d+)-(\d*)")


class _Answer(NamedTuple):
    data: bytes
    #: The part of a file that follows it.
    path: str = ""
    start: int = 0
    length: int = 0


@contextmanager
def serving(folder, delay, bytes_per_second=float("inf")):
    """Gives the folder's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(_serve(listener, folder, delay, bytes_per_second))
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


async def _serve(listener, folder, delay, bytes_per_second):
    loop, link_free_at = asyncio.get_running_loop(), 0.0
    counts = {"requests": 0, "bytes": 0}

    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.request = transport, b""
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def data_received(self, data):
            nonlocal link_free_at
            self.request += data
            if not self.request.endswith(b"\r\n\r\n"):
                return
            request, self.request = self.request.decode(), b""
            if request.startswith("GET /counts "):
                self.transport.write(_framed("200 OK", json.dumps(counts).encode()).data)
            else:
                answer = _answer(folder, request)
                counts["requests"] += 1
                counts["bytes"] += (size := len(answer.data) + answer.length)
                link_free_at = max(link_free_at, loop.time()) + size / bytes_per_second
                loop.call_at(link_free_at + delay, _send, self.transport, *answer)

    await (await loop.create_server(Connection, sock=listener, backlog=1024)).serve_forever()


def _send(transport, data, path, start, length):
    """The kernel sends as much of the file as the socket has room for, which saves a copy."""
    transport.write(data)
    if not length or transport.is_closing():
        return
    with open(path, "rb", buffering=0) as file:
        sent, out = 0, transport.get_extra_info("socket").fileno()
        if not transport.get_write_buffer_size():
            with suppress(OSError):
                sent = os.sendfile(out, file.fileno(), start, length)
        transport.write(os.pread(file.fileno(), length - sent, start + sent))


def _answer(folder, request):
    path = folder + request.split(" ", 2)[1]
    if "?" in path:
        return _framed("403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>")
    if ".." in path or not os.path.exists(path):
        return _framed("404 Not Found", b"")
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        links = (f'<a href="{entry.name}{"/" * entry.is_dir()}">' for entry in os.scandir(path))
        return _framed("200 OK", "".join(links).encode(), "Content-Type: text/html")
    wanted, tag = _RANGE.search(request), f'ETag: "{status.st_mtime_ns}"'
    if request.startswith("HEAD"):
        return _framed("200 OK", b"", tag, length=status.st_size)
    start, last = (int(wanted[1]), wanted[2]) if wanted else (0, "")
    length = max(min(int(last or status.st_size) + 1, status.st_size) - start, 0)
    sent = [f"Content-Range: bytes {start}-{start + length - 1}/{status.st_size}"] if wanted else []
    head = _framed("206 Partial Content" if wanted else "200 OK", b"", tag, *sent, length=length)
    return _Answer(head.data, path, start, length)


def _framed(status, body, *headers, length=0):
    lines = [f"HTTP/1.1 {status}", f"Content-Length: {length or len(body)}", *headers, "", ""]
    return _Answer("\r\n".join(lines).encode() + body)
