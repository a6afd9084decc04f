"""Finds files: below a folder, by a glob or a range in braces, and in fairseq's `a:b:c`."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from taskdata.addresses import SCHEME, WEB, child, host_start, parent
from taskdata.errors import ConfigError, DataError, reading
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

# What systems and file servers add: thumbnails, deleted files and snapshots.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"}
    | {"@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "~snapshot", "found.000"}
    | {"@recycle", "@recently-snapshot", "@__thumb", "network trash folder", "temporary items"}
)
_URL_START = re.compile(rf"((?:\w+::)*){SCHEME}")
# A URL has colons of its own, so it ends only where another address clearly starts.
_URL_END = re.compile(rf"(?<!:):(?:{SCHEME}|/(?!/)|~|\.\.?/)|\||:?$")
_FIXED_PART = re.compile(r"[^:|*{]+(?:(?=[:|]|$)|/(?=[^/:|]*[*{]))")
_MOST_COLONS = 16  # In one path. Trying every join of a thousand shards would take minutes.
MAX_SHARDS = 1_000_000
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_ORIGIN = re.compile(r"(?:\w+://[^/]*)?")


class FolderTree(NamedTuple):
    """Entries named by their paths below a root. Files are in order of those paths."""

    files: list[Entry]
    folders: list[Entry]


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER or name == "RECYCLER"


def list_folder(
    store: Store, root: str, enters: Callable[[list[Entry]], list[Entry]] = list
) -> FolderTree:
    """Follows links, except those that loop. `enters` picks among the entries at the top."""

    def look_into(waiting: tuple[str, frozenset[str]]) -> tuple[str, list[Entry], frozenset[str]]:
        prefix, ancestors = waiting
        folder = child(root, prefix)
        if (identity := store.identity(folder)) in ancestors:
            return "", [], ancestors
        with reading(folder, "Make the folder readable"):
            # Before the listing, so that a change during it shows. Remote folders have no versions.
            itself = None if store.is_remote else store.stat(folder)
            entries = list(store.list(folder))
        return itself.version if itself else "", entries, ancestors | {identity}

    listing = FolderTree([], [])
    waiting: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    while waiting:
        level, waiting = waiting, []
        for (prefix, _), found in zip(level, store.each(look_into, level), strict=True):
            version, entries, ancestors = found
            if entries or version:
                listing.folders.append(Entry(prefix, True, version=version))
            entries = [entry for entry in entries if not is_litter(entry.name)]
            for entry in entries if prefix else enters(entries):
                if entry.is_folder:
                    waiting.append((f"{prefix}{entry.name}/", ancestors))
                else:
                    listing.files.append(
                        Entry(prefix + entry.name, False, entry.size, entry.version)
                    )
    listing.files.sort(key=attrgetter("name"))
    return listing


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


def is_pattern(store: Store, address: str) -> bool:
    """A path may really hold such marks."""
    if _first_mark(address) is None:
        return False
    if store.is_remote and ("*" in address or _BRACES.search(address)):
        return True  # A server may refuse to be asked about such a name.
    with suppress(OSError):
        return store.stat(address) is None
    return True


def fixed_folder(pattern: str) -> str:
    """The folder that all matches are below."""
    return parent(pattern[: _first_mark(pattern)])


def matches(store: Store, pattern: str) -> list[Entry]:
    """Named by their addresses, in the order of the braces and then of their paths."""

    def look_up(address: str) -> list[Entry]:
        if not (found := sorted(_glob(store, address.rstrip("/")), key=_path)):
            fault = "matches nothing" if "*" in address else "does not exist"
            raise DataError(f"{address} {fault}. Check the pattern in data.")
        return [entry for entry in found if entry.is_folder or not address.endswith("/")]

    with reading(pattern, "Check the path in data"):
        found = itertools.chain.from_iterable(store.each(look_up, expand_braces(pattern)))
        return list({entry.name: entry for entry in found}.values())


def _path(entry: Entry) -> str:
    return entry.name + "/" * entry.is_folder


def _first_mark(address: str) -> int | None:
    origin = _ORIGIN.match(address)
    marks = (kind.search(address, origin.end() if origin else 0) for kind in (_BRACES, _WILDCARD))
    return min((mark.start() for mark in marks if mark), default=None)


def expand_braces(pattern: str) -> Iterator[str]:
    def choices(inside: str) -> Sequence[object]:
        if "," in inside:
            return inside.split(",")
        first, last = map(int, inside.split(".."))
        return range(first, last + 1) if first <= last else range(first, last - 1, -1)

    parts = _BRACES.split(pattern)
    ranges = [choices(inside) for inside in parts[1::2]]
    widths = [
        len(inside.split("..")[0]) if re.match(r"0\d+\.\.", inside) else 0 for inside in parts[1::2]
    ]
    if math.prod(map(len, ranges)) > MAX_SHARDS:
        raise ConfigError(f"{pattern} names over {MAX_SHARDS:,} shards. Check its braces.")
    for picked in itertools.product(*ranges):
        parts[1::2] = [str(pick).zfill(width) for pick, width in zip(picked, widths, strict=True)]
        yield "".join(parts)


def _glob(store: Store, pattern: str) -> Iterator[Entry]:
    if _first_mark(pattern) is None:
        entry = store.stat(pattern or "/")
        yield from [entry._replace(name=pattern or "/")] if entry else []
        return
    parent, _, last = pattern.rpartition("/")
    folders = [entry for entry in _glob(store, parent) if entry.is_folder]
    while folders:
        folder = folders.pop()
        listed = [entry for entry in store.list(folder.name) if not is_litter(entry.name)]
        # A name with brackets means itself, where there is one.
        matching = [entry for entry in listed if entry.name == last]
        matching = matching or [entry for entry in listed if fnmatch.fnmatchcase(entry.name, last)]
        found = [entry._replace(name=child(folder.name, entry.name)) for entry in matching]
        if last != "**":
            yield from found
            continue
        yield folder
        above = store.identity(folder.name) + "/"
        # A link that leads back up would never end.
        folders += (
            e for e in found if e.is_folder and not above.startswith(store.identity(e.name) + "/")
        )
