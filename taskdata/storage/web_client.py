"""One GET, as a URL spells it, with its login, its proxy and its redirects.

The session is fsspec's. Its own requests take a server's 503 for a missing file, and a whole file
for the range that was asked for. aiohttp would tidy a redirect, which breaks its signature, and
looks for proxies only at the price of two threads for each request.
"""

from __future__ import annotations

import base64
import errno
import re
import string
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from http.client import responses
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin

from taskdata.addresses import WEB, with_login_quoted, without_secret
from taskdata.errors import import_extra

CHUNK_BYTES = 1 << 20
_URL_MARKS = "%/:?&=@!$'()*+,;~[]"
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_PRIVATE_HEADER = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)


class WebClient:
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        aiohttp = import_extra("aiohttp", "http", "http://")
        from fsspec.implementations.http import HTTPFileSystem

        async def new_session(**arguments: Any) -> Any:
            defaults = {
                "connector": aiohttp.TCPConnector(limit=0),
                "timeout": aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
                "auto_decompress": False,
                "read_bufsize": CHUNK_BYTES,  # Or reading pauses within each sample.
            }
            return aiohttp.ClientSession(**{**defaults, **arguments})

        self._files = HTTPFileSystem(get_client=new_session, skip_instance_cache=True, **options)
        self.loop = self._files.loop
        self._proxies: dict[tuple[str, str], str | None] = {}

    @asynccontextmanager
    async def get(self, address: str, http_range: str = "") -> AsyncIterator[Any]:
        """aiohttp's response. The status of a failure is raised as an `OSError`."""
        from yarl import URL

        session = await self._files.set_session()
        options = {**self._files.kwargs, "allow_redirects": False}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if http_range:
            headers["Range"] = http_range
        url, login = _parsed(address)
        if login:
            headers["Authorization"] = f"Basic {_encoded(login)}"
        for _ in range(_MOST_REDIRECTS + 1):
            arguments = {"proxy": self._proxy_for(url), **options, "headers": headers}
            async with session.get(url, **arguments) as answer:
                if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                    _refuse_failure(answer.status)
                    yield answer
                    return
                target = answer.headers["Location"].partition("#")[0]
                target = quote(target, string.punctuation, errors="surrogateescape")
            before, url = url, URL(urljoin(str(url), target), encoded=True)
            if url.scheme not in WEB:
                raise ConnectionError("it redirects to no web address")
            options.pop("params", None)
            if not _is_same_server(before, url):
                options.pop("auth", None)
                options.pop("cookies", None)
                headers = {k: v for k, v in headers.items() if not _PRIVATE_HEADER.search(k)}
        raise ConnectionError(f"it redirects more than {_MOST_REDIRECTS} times")

    def _proxy_for(self, url: Any) -> str | None:
        """By `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`."""
        key = url.scheme, url.raw_authority
        if key not in self._proxies:
            proxies = urllib.request.getproxies()
            proxy = proxies.get(url.scheme) or proxies.get("all")
            if proxy and "://" not in proxy:
                proxy = f"http://{proxy}"
            is_usable = proxy and proxy.partition(":")[0].lower() in WEB
            is_direct = not is_usable or urllib.request.proxy_bypass(url.raw_authority)
            self._proxies[key] = None if is_direct else with_login_quoted(str(proxy)) or proxy
        return self._proxies[key]


@lru_cache(maxsize=1024)  # A shard is asked for once for each of its samples.
def _parsed(address: str) -> tuple[Any, str]:
    from yarl import URL

    plain, (_, login, query) = without_secret(address)
    return URL(quote(f"{plain}?{query}" if query else plain, _URL_MARKS), encoded=True), login


def _encoded(login: str) -> str:
    return base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()


def _is_same_server(before: Any, after: Any) -> bool:
    is_upgrade = (before.port, after.port, after.scheme) == (80, 443, "https")
    is_same = (before.scheme, before.port) == (after.scheme, after.port)
    return before.raw_host == after.raw_host and (is_same or is_upgrade)


def _refuse_failure(status: int) -> None:
    if status < 300 or status == 416:
        return
    cause = f"HTTP {status} {responses.get(status, '')}".strip()  # A server's own may echo the URL.
    if status in (404, 410):
        raise FileNotFoundError(errno.ENOENT, cause)
    if status >= 500 or status in (408, 425, 429):
        raise ConnectionError(cause)
    raise PermissionError(errno.EACCES, cause)
