"""A read-only S3 on loopback that misbehaves on cue, and keeps keys as Amazon does.

SeaweedFS tidies keys, and cannot be made to fail.
"""

import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

_STATUSES = {"SlowDown": 503, "AccessDenied": 403, "NoSuchKey": 404}


class Request(NamedTuple):
    #: Empty for a listing.
    key: str
    query: dict
    range: str | None


@contextmanager
def serving(objects, fault=lambda request: None, page_size=1000):
    """Gives the endpoint at which any bucket holds {key: bytes}.

    `fault` gives None, an error's code, "truncate", "truncate quietly" or "blank".
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.fault, server.page_size = objects, fault, page_size
        server.socket.listen(512)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def s3_keys(endpoint):
    return f"storage.options.s3={{endpoint_url: '{endpoint}', key: a, secret: b}}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        key, query = unquote(path[1:].partition("/")[2]), dict(parse_qsl(query))
        self.fault = self.server.fault(Request(key, query, self.headers["Range"]))
        data = self.server.objects.get(key)
        if self.fault in _STATUSES or (key and data is None):
            code = self.fault if self.fault in _STATUSES else "NoSuchKey"
            return self.answer(_STATUSES[code], f"<Error><Code>{code}</Code></Error>".encode())
        if not key:
            return self.answer(200, self.listing(query))
        headers = {"ETag": zlib.crc32(data)}
        if not self.headers["Range"]:
            return self.answer(200, data, headers)
        first, last = re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        part = data[int(first) : int(last) + 1 if last else None]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return self.answer(206, part, headers)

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
        start = int(query.get("continuation-token", 0))
        end = start + self.server.page_size
        page = "".join([*parts][start:end])
        if end < len(parts):
            page += f"<NextContinuationToken>{end}</NextContinuationToken>"
        page += f"<IsTruncated>{str(end < len(parts)).lower()}</IsTruncated>"
        return f"<ListBucketResult>{page}</ListBucketResult>".encode()

    def answer(self, status, body, headers=None):
        body = b"" if self.fault == "blank" else body
        self.send_response(status)
        length = {} if self.fault == "truncate quietly" else {"Content-Length": len(body)}
        for name, value in {**length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if "truncate" in (self.fault or "") else body)
