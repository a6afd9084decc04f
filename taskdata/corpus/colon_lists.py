"""fairseq's `a:b:c`: several places in one `data`."""

from __future__ import annotations

import re
from collections.abc import Callable

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+._-]*://"
# A URL has colons of its own, so it ends only where another address clearly starts.
_URL = re.compile(
    rf"(?:\w+::)*{_SCHEME}.*?(?=(?<!:):(?:{_SCHEME}|/(?!/)|~|\.\.?/)|\||:?$)", re.DOTALL
)
_MOST_COLONS = 16  # In one path. Trying every join of a thousand shards would take minutes.


def split_at_colons(data: str, exists: Callable[[str], bool]) -> list[str]:
    """A local path keeps its colons if it `exists` with them. Beside URLs, `|` parts them too."""
    separators = ":|" if "://" in data else ":"
    shards = []
    while data := data.lstrip(separators):
        if url := _URL.match(data):
            shard = url[0]
        else:
            next_url = re.search(f"[:|]{_SCHEME}", data)
            local = data[: next_url.start()] if next_url else data
            ends = [gap.start() for gap in re.finditer(f"[{separators}]", local)]
            longer = (local[:end] for end in reversed([*ends, len(local)][1:_MOST_COLONS]))
            shard = next(filter(exists, longer), local[: ends[0]] if ends else local)
        shards.append(shard)
        data = data[len(shard) :]
    return shards
