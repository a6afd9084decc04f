"""Finds the archives that an address names: one, a folder of them, a glob or a range in braces."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from taskdata.errors import ConfigError, DataError, summarise
from taskdata.storage.addresses import child, extension_of
from taskdata.storage.base import Entry
from taskdata.storage.folders import is_litter
from taskdata.storage.store import Store

MAX_SHARDS = 1_000_000
SHARD_EXTENSIONS = (".zip", ".tar", ".parquet")
_UNPACKERS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}
_COMPRESSED_TAR = re.compile(r"\.t(?:ar\.)?(gz|bz2|xz|zst)$", re.IGNORECASE)
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def find_shards(store: Store, address: str, loose: Collection[str]) -> list[Entry]:
    """Named by their addresses. None for a folder that has sub-folders, or `loose` extensions."""
    try:
        return _find(store, address, loose)
    except OSError as error:
        raise DataError(f"{address}: {summarise(error)}. Check the path in data.") from None


def _find(store: Store, address: str, loose: Collection[str]) -> list[Entry]:
    is_pattern = is_shard(address) and (_BRACES.search(address) or _WILDCARD.search(address))
    # A path may really hold brackets. A server is not asked: it may refuse such a request.
    if is_pattern and (store.is_remote or store.stat(address) is None):
        return _checked(_matching(store, address))
    entry = store.stat(address)
    if entry is not None and entry.is_folder:
        return _in_folder(store, address, loose)
    return _checked([entry._replace(name=address)]) if entry and is_shard(address) else []


def refuse_compressed(address: str, suffix: str) -> DataError:
    name = address.rpartition("/")[2] if "://" in address else address
    plain = _COMPRESSED_TAR.sub(".tar", name)
    plain = plain if plain != name else f"{name.removesuffix('.tar')}-plain.tar"
    return DataError(
        f"{address} is compressed, so its files cannot be read one by one. Point data at the "
        f"result of: {_UNPACKERS[suffix]} -dc < {shlex.quote(name)} > {shlex.quote(plain)}"
    )


def is_shard(name: str) -> bool:
    return extension_of(name) in SHARD_EXTENSIONS or bool(_COMPRESSED_TAR.search(name))


def _in_folder(store: Store, folder: str, loose: Collection[str]) -> list[Entry]:
    shards, has_data_folder = [], False
    with suppress(OSError):  # Whoever reads the folder next says what is wrong with it.
        for entry in store.list(folder):
            if is_litter(entry.name):
                continue
            if entry.is_folder and entry.name == "data":  # As on the Hugging Face hub.
                has_data_folder = True
            elif entry.is_folder or extension_of(entry.name) in loose:
                return []
            elif is_shard(entry.name):
                shards.append(entry._replace(name=child(folder, entry.name)))
    if has_data_folder:
        return [] if shards else _in_folder(store, child(folder, "data"), loose)
    names = {shard.name for shard in shards}
    # An unpacked copy stands for its compressed original.
    plain = [
        shard
        for shard in shards
        if (unpacked := _COMPRESSED_TAR.sub(".tar", shard.name)) == shard.name
        or unpacked not in names
    ]
    return _checked(sorted(plain))


def _checked(shards: list[Entry]) -> list[Entry]:
    for shard in shards:
        if compressed := _COMPRESSED_TAR.search(shard.name):
            raise refuse_compressed(shard.name, compressed[1].lower())
        if extension_of(shard.name) != extension_of(shards[0].name):
            raise DataError(
                f"{shards[0].name} and {shard.name} are of two formats. Pick one with a pattern, "
                f"such as *{extension_of(shard.name)}."
            )
    return shards


def _matching(store: Store, pattern: str) -> list[Entry]:
    def look_up(address: str) -> list[Entry]:
        if not (found := sorted(_glob(store, address))):
            fault = "matches nothing" if "*" in address else "does not exist"
            raise DataError(f"{address} {fault}. Check the pattern in data.")
        return found

    found = itertools.chain.from_iterable(store.each(look_up, _expand(pattern)))
    return list({shard.name: shard for shard in found}.values())


def _expand(pattern: str) -> Iterator[str]:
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


def _glob(store: Store, pattern: str, wants_folders: bool = False) -> Iterator[Entry]:
    origin = re.match(r"(\w+://[^/]*)?", pattern)
    assert origin is not None
    if not _WILDCARD.search(pattern, origin.end()):
        entry = store.stat(pattern or "/")
        yield from [entry._replace(name=pattern or "/")] if entry else []
        return
    parent, _, last = pattern.rpartition("/")
    for folder in _glob(store, parent, wants_folders=True):
        for entry in store.list(folder.name) if folder.is_folder else ():
            fits = fnmatch.fnmatchcase(entry.name, last) and entry.is_folder == wants_folders
            if fits and not is_litter(entry.name):
                yield entry._replace(name=child(folder.name, entry.name))
