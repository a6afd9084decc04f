"""An HTTP server on loopback that serves a folder, notes what it sends, and misbehaves on cue."""

import base64
import html
import re
import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

_HTML = {"Content-Type": "text/html"}


class Request(NamedTuple):
    path: str
    query: str
    range: str | None
    #: As it was spelt on the wire.
    target: str
    login: str


class WebServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: From a request to None, a status, a URL to redirect to, "stall", "stall midway", "reset",
        #: "truncate", "truncate quietly" or "slow".
        self.fault = lambda request: None
        self.has_ranges = self.has_etags = self.has_listings = True
        #: What stands around a folder's links.
        self.page = "{}"
        self.requests, self.sent = [], []
        self.closing = threading.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self._thread.join()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # Clients hang up when they have what they want.

    def forget(self):
        self.requests.clear()
        self.sent.clear()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        kind, _, login = self.headers.get("Authorization", "").partition(" ")
        login = base64.b64decode(login).decode() if kind == "Basic" else login
        request = Request(unquote(url.path), url.query, self.headers["Range"], self.path, login)
        server.requests.append(request)
        path, fault = server.folder / request.path.lstrip("/"), server.fault(request)
        if fault == "stall":
            server.closing.wait(600)
        if fault in ("stall", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            self.connection.close()
        elif isinstance(fault, int):
            self.answer(fault, b"no")
        elif fault and "://" in fault:
            self.answer(302, b"", {"Location": fault})
        elif path.is_dir() and server.has_listings:
            names = (entry.name + "/" * entry.is_dir() for entry in path.iterdir())
            links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names]
            page = '<a href="../">up</a><a href="?C=N">sort</a>' + "".join(links)
            self.answer(200, self.server.page.format(page).encode(), _HTML, fault)
        elif path.is_file():
            self.send_file(path, request.range if server.has_ranges else None, fault)
        else:
            self.answer(404, b"")

    def send_file(self, path, wanted, fault):
        status = path.stat()
        headers = {"Last-Modified": self.date_time_string(status.st_mtime)}
        if self.server.has_etags:
            headers["ETag"] = f'"{status.st_mtime_ns}"'
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted or "bytes=0-").groups()
        start, end = int(first), min(int(last or 2**62) + 1, status.st_size)
        if wanted and start >= end:
            return self.answer(416, b"")
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(end - start)
        self.server.sent.append(len(body))
        return self.answer(206 if wanted else 200, body, headers, fault)

    def answer(self, status, body, headers=None, fault=None):
        self.send_response(status)
        length = {} if fault == "truncate quietly" else {"Content-Length": len(body)}
        for name, value in {**length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = bool(fault)
        with suppress(OSError):
            if fault != "slow":
                self.wfile.write(body[: len(body) // 2] if fault else body)
            for start in range(0, len(body), 1 << 16) if fault == "slow" else ():
                self.server.closing.wait(0.05)
                self.wfile.write(body[start : start + (1 << 16)])
        if fault == "stall midway":
            self.server.closing.wait(600)
