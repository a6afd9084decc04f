"""Files and folders over HTTP. No answer is taken for whole unless it shows that it is."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Iterable
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from taskdata.addresses import child, extension_of, without_secret
from taskdata.registry import register_storage
from taskdata.storage.base import CUT_SHORT, Entry, Pin, Span, UnsureAnswerError, total_size
from taskdata.storage.file_systems import AsyncStorage
from taskdata.storage.web_client import CHUNK_BYTES, WebClient

logger = logging.getLogger(__name__)

_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
# Servers close all of these, so one that is open shows that the page broke off.
_CLOSED = ("html", "pre", "ul", "ol", "table", "a")


@register_storage("http")
class WebStorage(AsyncStorage):
    """A folder is a page of links, as web servers make of one."""

    checks_answers = _notices_stalls = True
    _has_warned = False

    def stat(self, address: str) -> Entry | None:
        return self._ask(address, self._stat)  # With no deadline, as it may have to count a file.

    def list(self, address: str) -> Iterable[Entry]:
        folder, secret = without_secret(address)
        folder, client = child(folder, ""), self._connected(address).client
        retried = partial(self._retried, address)
        links = partial(_linked_names, client, secret.added_to(folder))
        names = sorted(self._map(address, retried, [links], 1)[0])
        files = [secret.added_to(child(folder, name)) for name in names if name[-1] != "/"]
        stats = [partial(self._stat, client, file) for file in files]
        found = zip(files, self._map(address, retried, stats, self.cfg.concurrency), strict=True)
        return [
            *(Entry(name[:-1], True) for name in names if name[-1] == "/"),
            *(entry or Entry(_name_of(file), False) for file, entry in found),
        ]

    def _new_client(self, address: str) -> WebClient:
        return WebClient(self._options(), self.cfg.timeout)

    async def _stat(self, client: WebClient, address: str, may_wait: bool = True) -> Entry | None:
        name = _name_of(address)
        try:
            # Not HEAD: a signed link is good for GET alone.
            async with client.get(address, "bytes=0-0") as answer:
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
            size = await _counted_size(client, address)
        if version and version == answer.headers.get("Date"):
            if not may_wait:
                return Entry(name, False, size or 0)
            # Dates count seconds, so this one says nothing until its second is over.
            await asyncio.sleep(1)
            return await self._stat(client, address, may_wait=False)
        return Entry(name, False, size or 0, version)

    async def _read(self, client: WebClient, span: Span) -> bytes:
        start, length = span.start, span.length
        # The answer to a range states the file's size, which is worth having where it is unknown.
        is_known_whole = not start and length is None and span.expected is not None
        async with client.get(span.address, "" if is_known_whole else span.http_range) as answer:
            if answer.status == 416:
                return b""
            size, version = _whole_size(answer), _version(answer)
            span.require_fit(size, version)
            if answer.status != 206:
                data = await self._cut_from_whole(answer, span)
                if span.expected is None and len(data) != length:
                    raise UnsureAnswerError(CUT_SHORT, data)
                return data
            data, sent = await answer.read(), _RANGE.match(answer.headers.get("Content-Range", ""))
        if sent is None or int(sent[1]) != start or int(sent[2]) + 1 - start != len(data):
            raise ConnectionError(
                "the server sent another range than it announced or was asked for"
            )
        end = start + len(data)
        if data and end < min(size or 0, span.end or 2**63):  # A server may send less.
            pin = Pin.of(Entry("", False, size or 0, version))
            rest = Span(span.address, end, length and length - len(data), None, span.pin or pin)
            return data + await self._read(client, rest._replace(expected=pin.size - end))
        if size is None and span.expected is None and len(data) != length:
            raise UnsureAnswerError(CUT_SHORT, data)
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
        parts, place, end = [], 0, span.end or 2**63
        async for chunk in answer.content.iter_chunked(CHUNK_BYTES):
            parts.append(chunk[max(span.start - place, 0) : end - place])
            if (place := place + len(chunk)) >= end:
                break
        return b"".join(parts)


class LinkPage(HTMLParser):
    """A web server's page of links to what is in a folder."""

    def __init__(self, text: str, folder: str) -> None:
        super().__init__()
        #: Of the files and folders directly in `folder`. A folder's ends with a slash.
        self.names: set[str] = set()
        self._folder, self._open = folder, dict.fromkeys(_CLOSED, 0)
        self.has_its_end = bool(re.search(r"(?i)</html\s*>", text[-4096:]))
        self.feed(text.replace("<![", "<!"))  # The parser fails on such a section of unknown kind.
        ends_in_a_tag = text.rfind("<") > text.rfind(">")
        self.looks_cut_off = not text or ends_in_a_tag or max(self._open.values()) > 0

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        if tag in self._open:
            self._open[tag] += 1
        if tag != "a":
            return
        try:
            link = urlsplit(urljoin(self._folder, dict(attributes).get("href") or ""))
        except ValueError:
            return
        folder = urlsplit(self._folder)
        name = unquote(link.path).removeprefix(unquote(folder.path))
        if link.netloc == folder.netloc and name and "/" not in name[:-1] + name[0]:
            self.names.add(name)

    def handle_endtag(self, tag: str) -> None:
        if tag in self._open:
            self._open[tag] -= 1


async def _linked_names(client: WebClient, folder: str) -> set[str]:
    """A page may break off unannounced. One that cannot show its end is asked for twice."""

    async def page() -> tuple[LinkPage, bool]:
        async with client.get(folder) as answer:
            text = (await answer.read()).decode(errors="replace")
            return LinkPage(text, without_secret(folder)[0]), _is_framed(answer)

    first, is_framed = await page()
    if first.has_its_end or (is_framed and not first.looks_cut_off):
        return first.names
    if (first.looks_cut_off and not is_framed) or first.names != (await page())[0].names:
        raise ConnectionError("its page of links was cut short")
    return first.names


async def _counted_size(client: WebClient, address: str) -> int:
    """Where only the connection's end marks the file's, two counts must agree."""
    counts = []
    for _ in range(2):
        async with client.get(address) as answer:
            if (size := _whole_size(answer)) is not None:
                return size
            counts.append(sum([len(chunk) async for chunk in answer.content.iter_any()]))
            if _is_framed(answer):
                return counts[-1]
    if counts[0] != counts[1]:
        raise ConnectionError(CUT_SHORT)
    return counts[0]


def _is_framed(answer: Any) -> bool:
    """Whether the client can tell the end of the body from a connection that broke."""
    headers = answer.headers
    return "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "").lower()


def _whole_size(answer: Any) -> int | None:
    if answer.status in (206, 416):
        return total_size(answer.headers.get("Content-Range", ""))
    size = answer.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _version(answer: Any) -> str:
    headers = answer.headers
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")


def _name_of(address: str) -> str:
    return unquote(urlsplit(address).path.rstrip("/").rpartition("/")[2])
