"""fairseq's `a:b:c`: several places in one `data`."""

from __future__ import annotations

import re
from collections.abc import Callable

from taskdata.urls import SCHEME, WEB, host_start

_URL_START = re.compile(rf"((?:\w+::)*){SCHEME}")
# A URL has colons of its own, so it ends only where another address clearly starts.
_URL_END = re.compile(rf"(?<!:):(?:{SCHEME}|/(?!/)|~|\.\.?/)|\||:?$")
_FIXED_PART = re.compile(r"[^:|*{]+(?:(?=[:|]|$)|/(?=[^/:|]*[*{]))")
_MOST_COLONS = 16  # In one path. Trying every join of a thousand shards would take minutes.


def split_at_colons(data: str, exists: Callable[[str], bool]) -> list[str]:
    """A local path keeps its colons if it `exists` with them. Beside URLs, `|` parts them too."""
    separators = ":|" if "://" in data else ":"
    shards = []
    while data := data.lstrip(separators):
        if start := _URL_START.match(data):
            shard = _first_url(data, start.end(1), exists)
        else:
            next_url = re.search(f"[:|]{SCHEME}", data)
            local = data[: next_url.start()] if next_url else data
            ends = [gap.start() for gap in re.finditer(f"[{separators}]", local)]
            longer = (local[:end] for end in reversed([*ends, len(local)][1:_MOST_COLONS]))
            shard = next(filter(exists, longer), local[: ends[0]] if ends else local)
        shards.append(shard)
        data = data[len(shard) :]
    return shards


def _first_url(data: str, start: int, exists: Callable[[str], bool]) -> str:
    """No piece of a secret may be taken for a path, since an error would name it."""
    host = start + host_start(data[start:])
    for end in _URL_END.finditer(data, host):
        url, rest = data[: end.start()], data[end.start() + 1 :]
        is_in_query = data[start:].lower().startswith(WEB) and "?" in data[host : end.start()]
        if not is_in_query or not rest or _URL_START.match(rest):
            return url
        if (path := _FIXED_PART.match(rest)) and exists(path[0]):
            return url
    return data
