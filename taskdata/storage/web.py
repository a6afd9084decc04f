"""HTTP, through fsspec's client.

The requests are our own: fsspec's take a server's 503 for a missing file, and take a whole file
for the range that was asked for.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from taskdata.errors import import_extra
from taskdata.registry import register_storage
from taskdata.storage.addresses import child, extension_of, without_secret
from taskdata.storage.base import Entry, Span
from taskdata.storage.remote import RemoteStorage

logger = logging.getLogger(__name__)

_URL_MARKS = "%/:?&=@!$'()*+,;~[]"
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_CHUNK_BYTES = 1 << 20


@register_storage("http")
class WebStorage(RemoteStorage):
    """A folder is a page of links, as web servers make of one."""

    _has_warned = False

    def stat(self, address: str) -> Entry | None:
        return self._one(address, partial(self._stat, address), None)

    def list(self, address: str) -> Iterable[Entry]:
        folder, secret = without_secret(address)
        folder = child(folder, "")
        page = self.read(secret.added_to(folder)).decode(errors="replace")
        names = sorted(_names_linked(page, folder))
        files = [secret.added_to(child(folder, name)) for name in names if name[-1] != "/"]
        entries = [Entry(name[:-1], True) for name in names if name[-1] == "/"]
        requests = [(partial(self._stat, file), None) for file in files]
        for file, entry in zip(files, self._gather(address, requests), strict=True):
            if isinstance(entry, Exception):
                raise entry
            entries.append(entry or Entry(_name_of(file), False))
        return entries

    def _connect(self, address: str) -> Any:
        aiohttp = import_extra("aiohttp", "http", "http://")
        from fsspec.implementations.http import HTTPFileSystem

        async def get_client(**arguments: Any) -> Any:
            seconds = self.cfg.timeout
            own = {
                "connector": aiohttp.TCPConnector(limit=0),
                "timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds),
                "auto_decompress": False,
                "read_bufsize": _CHUNK_BYTES,  # Or reading pauses within each sample.
            }
            return aiohttp.ClientSession(**{**own, **arguments})

        return HTTPFileSystem(get_client=get_client, skip_instance_cache=True, **self._options())

    @asynccontextmanager
    async def _request(self, method: str, address: str, span: str = "") -> AsyncIterator[Any]:
        from yarl import URL

        files = self._connected(address).files
        headers = {**files.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        # A signature covers the URL as it is spelled, so the client must not tidy it.
        url = URL(quote(address, _URL_MARKS), encoded=True)
        session = await files.set_session()
        async with session.request(method, url, **{**files.kwargs, "headers": headers}) as answer:
            yield answer

    async def _stat(self, address: str, may_wait: bool = True) -> Entry | None:
        # Not HEAD: a signed link is good for GET alone.
        async with self._request("GET", address, "0-0") as answer:
            if answer.status in (404, 410):
                return None
            _refuse_failure(answer)
            name, headers = _name_of(address), answer.headers
            if answer.status == 206:
                await answer.read()  # Or the connection could not be used again.
                size = headers.get("Content-Range", "").rpartition("/")[2]
            else:
                size = "0" if answer.status == 416 else headers.get("Content-Length", "")
            if answer.content_type == "text/html" and extension_of(name) not in (".htm", ".html"):
                return Entry(name, True)
            if answer.status == 200 and size not in ("0", "1"):
                self.has_ranges = False
            if not size.isdigit():
                size = sum([len(chunk) async for chunk in answer.content.iter_any()])
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        if version and version == headers.get("Date"):
            if not may_wait:
                return Entry(name, False, int(size))
            # Dates count seconds, so this one says nothing until its second is over.
            await asyncio.sleep(1)
            return await self._stat(address, may_wait=False)
        return Entry(name, False, int(size), version)

    async def _get(self, files: Any, span: Span) -> bytes:
        address, start, length, _ = span
        if length == 0:
            return b""
        wanted = f"{start}-{'' if length is None else start + length - 1}"
        async with self._request("GET", address, "" if wanted == "0-" else wanted) as answer:
            _refuse_failure(answer)
            if answer.status == 416:
                return b""
            if answer.status != 206:
                return await self._cut_from_whole(answer, span)
            data, sent = await answer.read(), _RANGE.match(answer.headers.get("Content-Range", ""))
        if sent is None or int(sent[1]) != start or int(sent[2]) + 1 - start != len(data):
            raise ConnectionError(
                "the server sent another range than it announced or was asked for"
            )
        end = start + len(data)
        if end < min(int(sent[3]) if sent[3] != "*" else 0, start + (length or 2**63)):
            rest = Span(address, end, length and length - len(data))  # A server may send less.
            return data + await self._get(files, rest)
        return data[:length]

    async def _cut_from_whole(self, answer: Any, span: Span) -> bytes:
        if span.start and not self._has_warned:
            self.has_ranges, self._has_warned = False, True
            logger.warning(
                "%s ignores Range, so each read costs a whole file. storage.disk_cache helps",
                urlsplit(span.address).hostname,
            )
        if not span.start and span.length is None:
            return await answer.read()
        parts, place = [], 0
        end = 2**63 if span.length is None else span.start + span.length
        async for chunk in answer.content.iter_chunked(_CHUNK_BYTES):
            parts.append(chunk[max(span.start - place, 0) : end - place])
            if (place := place + len(chunk)) >= end:
                break
        return b"".join(parts)


def _refuse_failure(answer: Any) -> None:
    status, cause = answer.status, f"HTTP {answer.status} {answer.reason}"
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, cause)
    if status >= 500 or status in (408, 425, 429):
        raise ConnectionError(cause)
    if status >= 300 and status != 416:
        raise PermissionError(errno.EACCES, cause)


def _name_of(address: str) -> str:
    return unquote(urlsplit(address).path.rstrip("/").rpartition("/")[2])


def _names_linked(page: str, folder: str) -> set[str]:
    """Of the files and folders directly in `folder`. A folder's ends with a slash."""
    names = set()

    class Links(HTMLParser):
        def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
            try:
                link = urlsplit(urljoin(folder, dict(attributes).get("href") or ""))
            except ValueError:
                return
            own = urlsplit(folder)
            name = unquote(link.path).removeprefix(unquote(own.path))
            if tag == "a" and link.netloc == own.netloc and name and "/" not in name[:-1] + name[0]:
                names.add(name)

    Links().feed(page.replace("<![", "<!"))  # The parser fails on such a section of unknown kind.
    return names
