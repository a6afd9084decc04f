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
from http.client import responses
from typing import Any
from urllib.parse import unquote, urlsplit

from taskdata.errors import import_extra
from taskdata.registry import register_storage
from taskdata.storage.addresses import child, extension_of
from taskdata.storage.base import Entry, Pin, Span, UnsureAnswerError
from taskdata.storage.link_pages import LinkPage
from taskdata.storage.remote import RemoteStorage
from taskdata.storage.web_requests import Requests
from taskdata.urls import without_secret

logger = logging.getLogger(__name__)

_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_CHUNK_BYTES = 1 << 20


@register_storage("http")
class WebStorage(RemoteStorage):
    """A folder is a page of links, as web servers make of one."""

    _checks_answers = True
    _has_warned = False

    def stat(self, address: str) -> Entry | None:
        return self._one(address, partial(self._stat, address), None)

    def list(self, address: str) -> Iterable[Entry]:
        folder, secret = without_secret(address)
        folder = child(folder, "")
        (linked,) = self._all_retried(address, [partial(self._linked, secret.added_to(folder))])
        names = sorted(linked)
        files = [secret.added_to(child(folder, name)) for name in names if name[-1] != "/"]
        found = self._all_retried(address, [partial(self._stat, file) for file in files])
        return [
            *(Entry(name[:-1], True) for name in names if name[-1] == "/"),
            *(own or Entry(_name_of(file), False) for file, own in zip(files, found, strict=True)),
        ]

    def _is_async(self, address: str) -> bool:
        return True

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

        files = HTTPFileSystem(get_client=get_client, skip_instance_cache=True, **self._options())
        files.requests = Requests(files.kwargs)
        return files

    @asynccontextmanager
    async def _request(self, address: str, span: str = "") -> AsyncIterator[Any]:
        files = self._connected(address).files
        async with files.requests.get(await files.set_session(), address, span) as answer:
            _refuse_failure(answer.status)
            yield answer

    async def _linked(self, folder: str) -> set[str]:
        """A page may break off unannounced. One that cannot show its end is asked for twice."""

        async def page() -> tuple[LinkPage, bool]:
            async with self._request(folder) as answer:
                text = (await answer.read()).decode(errors="replace")
                return LinkPage(text, without_secret(folder)[0]), _is_framed(answer)

        first, is_framed = await page()
        if first.has_its_end or (is_framed and not first.looks_cut_off):
            return first.names
        if (first.looks_cut_off and not is_framed) or first.names != (await page())[0].names:
            raise ConnectionError("its page of links was cut short")
        return first.names

    async def _stat(self, address: str, may_wait: bool = True) -> Entry | None:
        name = _name_of(address)
        try:
            # Not HEAD: a signed link is good for GET alone.
            async with self._request(address, "0-0") as answer:
                if answer.status == 206:
                    await answer.read()  # Or the connection could not be used again.
        except FileNotFoundError:
            return None
        if answer.content_type == "text/html" and extension_of(name) not in (".htm", ".html"):
            return Entry(name, answer.status != 416)
        size, version = _whole_size(answer), _version(answer)
        if answer.status == 200 and size not in (0, 1):
            self.has_ranges = False
        if size is None and answer.status != 416:
            size = await self._counted_size(address)
        if version and version == answer.headers.get("Date"):
            if not may_wait:
                return Entry(name, False, size or 0)
            # Dates count seconds, so this one says nothing until its second is over.
            await asyncio.sleep(1)
            return await self._stat(address, may_wait=False)
        return Entry(name, False, size or 0, version)

    async def _counted_size(self, address: str) -> int:
        """Where only the connection's end marks the file's, two counts must agree."""
        counts = []
        for _ in range(2):
            async with self._request(address) as answer:
                if (size := _whole_size(answer)) is not None:
                    return size
                counts.append(sum([len(chunk) async for chunk in answer.content.iter_any()]))
                if _is_framed(answer):
                    return counts[-1]
        if counts[0] != counts[1]:
            raise ConnectionError("the answer was cut short")
        return counts[0]

    async def _get(self, files: Any, span: Span) -> bytes:
        start, length = span.start, span.length
        if length == 0:
            return b""
        wanted = f"{start}-{'' if length is None else start + length - 1}"
        # The answer to a range states the file's size, which is worth having where it is unknown.
        is_known_whole = wanted == "0-" and span.expected is not None
        async with self._request(span.address, "" if is_known_whole else wanted) as answer:
            if answer.status == 416:
                return b""
            size, version = _whole_size(answer), _version(answer)
            if not span.fits(size, version):
                raise UnsureAnswerError("it answered with another version of the file")
            if answer.status != 206:
                data = await self._cut_from_whole(answer, span)
                if span.expected is None and len(data) != length:
                    raise UnsureAnswerError("the answer was cut short", data)
                return data
            data, sent = await answer.read(), _RANGE.match(answer.headers.get("Content-Range", ""))
        if sent is None or int(sent[1]) != start or int(sent[2]) + 1 - start != len(data):
            raise ConnectionError(
                "the server sent another range than it announced or was asked for"
            )
        end = start + len(data)
        if data and end < min(size or 0, start + (length or 2**63)):  # A server may send less.
            pin = Pin.of(Entry("", False, size or 0, version))
            rest = Span(span.address, end, length and length - len(data), None, span.pin or pin)
            return data + await self._get(files, rest._replace(expected=pin.size - end))
        if size is None and span.expected is None and len(data) != length:
            raise UnsureAnswerError("the answer was cut short", data)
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


def _refuse_failure(status: int) -> None:
    if status < 300 or status == 416:
        return
    cause = f"HTTP {status} {responses.get(status, '')}".strip()  # A server's own may echo the URL.
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, cause)
    if status >= 500 or status in (408, 425, 429):
        raise ConnectionError(cause)
    raise PermissionError(errno.EACCES, cause)


def _is_framed(answer: Any) -> bool:
    """Whether the client can tell the end of the body from a connection that broke."""
    headers = answer.headers
    return "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "").lower()


def _whole_size(answer: Any) -> int | None:
    if answer.status in (206, 416):
        size = answer.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = answer.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _version(answer: Any) -> str:
    headers = answer.headers
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")


def _name_of(address: str) -> str:
    return unquote(urlsplit(address).path.rstrip("/").rpartition("/")[2])
