"""A read-only S3 on loopback that keeps keys as Amazon does. SeaweedFS tidies them."""

import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote


@contextmanager
def serving(objects):
    """Gives the endpoint at which any bucket holds {key: bytes}."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects = objects
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        key = unquote(path[1:].partition("/")[2])
        if not key:
            return self.answer(200, self.listing(dict(parse_qsl(query))))
        if (data := self.server.objects.get(key)) is None:
            return self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        start, end = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        return self.answer(200, data[int(start) : int(end) + 1 if end else None], zlib.crc32(data))

    do_HEAD = do_GET

    def listing(self, query):
        prefix, parts = query.get("prefix", ""), {}
        for key, data in sorted(self.server.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in query:
                parts[f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"] = None
            elif key.startswith(prefix):
                facts = f"<Key>{key}</Key><Size>{len(data)}</Size><ETag>{zlib.crc32(data)}</ETag>"
                parts[f"<Contents>{facts}</Contents>"] = None
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()

    def answer(self, status, body, tag=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", str(tag))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
