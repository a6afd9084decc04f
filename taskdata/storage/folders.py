"""Finds the files below a folder, and keeps an index of what their headers say."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.errors import DataError, summarise
from taskdata.storage.addresses import below, child, extension_of
from taskdata.storage.base import Entry
from taskdata.storage.file_index import (
    HEAD_BYTES,
    FileKind,
    Inspected,
    described,
    inspect,
    inspection_columns,
    with_progress,
)
from taskdata.storage.file_list import FileList, version_number
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.store import Store
from taskdata.storage.threads import in_threads

logger = logging.getLogger(__name__)

# Up to this many files, each start compares every file with the index. Above, only the folders.
MAX_FILES_COMPARED = 50_000
_BROKEN_FILES_COMPARED = 1000
_LOCAL_THREADS = 4
# What systems and file servers add: thumbnails, deleted files and snapshots.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"}
    | {"@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "~snapshot", "found.000"}
    | {"@recycle", "@recently-snapshot", "@__thumb", "network trash folder", "temporary items"}
)


class Listing(NamedTuple):
    """Entries named by their paths below a root. Files are in order of those paths."""

    files: list[Entry]
    folders: list[Entry]
    other_files: list[str]


def signature(files: Sequence[Entry]) -> str:
    return keys.digest("\0".join(f"{file.name}\0{file.size}\0{file.version}" for file in files))


def broken_signature(store: Store, addresses: Iterable[str]) -> str:
    """Where not all files are compared with the index, the broken ones are: users mend those."""
    entries = store.each(store.look_up, itertools.islice(addresses, _BROKEN_FILES_COMPARED))
    return signature([entry or Entry("", False) for entry in entries])


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER or name == "RECYCLER"


def list_folder(store: Store, root: str, extensions: Collection[str]) -> Listing:
    """Follows links, except those that loop, and passes over hidden files and folders."""

    def look_into(waiting: tuple[str, frozenset[str]]) -> tuple[str, list[Entry], frozenset[str]]:
        prefix, ancestors = waiting
        folder = child(root, prefix)
        if (identity := store.identity(folder)) in ancestors:
            return "", [], ancestors
        try:
            # Before the listing, so that a change during it shows. Remote folders have no versions.
            own = None if store.is_remote else store.stat(folder)
            return own.version if own else "", list(store.list(folder)), ancestors | {identity}
        except OSError as error:
            raise DataError(f"{folder}: {summarise(error)}. Make the folder readable.") from error

    listing = Listing([], [], [])
    waiting: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    while waiting:
        level, waiting = waiting, []
        for (prefix, _), found in zip(level, store.each(look_into, level), strict=True):
            version, entries, ancestors = found
            if entries or version:
                listing.folders.append(Entry(prefix, True, version=version))
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_folder:
                    waiting.append((f"{prefix}{entry.name}/", ancestors))
                elif extension_of(entry.name) in extensions:
                    listing.files.append(entry._replace(name=prefix + entry.name))
                else:
                    listing.other_files.append(prefix + entry.name)
    listing.files.sort()
    return listing


def require_files(listing: Listing, root: str, kind: str, extensions: Collection[str]) -> None:
    if not listing.files:
        found = f"only others, such as {min(listing.other_files)}" if listing.other_files else ""
        raise DataError(
            f"{root} holds no {kind} files ({', '.join(sorted(extensions))})"
            f"{f', {found}' if found else ': it is empty'}. Point data at a folder that does."
        )


def report_passed_over(root: str, count: int, example: str) -> None:
    if count:
        logger.info("%s: passed over %d other files, such as %s", root, count, example)


def index_folder(store: Store, root: str, kind: FileKind) -> FileList:
    @functools.cache
    def listing() -> Listing:
        return list_folder(store, root, kind.extensions)

    def is_current(index: Index) -> bool:
        folders = index.facts["folders"]
        if len(index["name_ends"]) <= MAX_FILES_COMPARED or not all(was for _, was in folders):
            return index.facts["signature"] == signature(listing().files)
        broken = FileList(store, root, index).broken_addresses()
        if index.facts.get("broken") != broken_signature(store, broken):
            return False
        entries = ((store.stat(child(root, name)), was) for name, was in folders)
        return all(entry and entry.version == was for entry, was in entries)

    def build(draft: Path) -> dict[str, Any]:
        files, folders, others = listing()
        require_files(listing(), root, kind.name, kind.extensions)
        names, columns = [file.name for file in files], inspect_files(store, root, files, kind)
        broken = itertools.compress(names, columns["is_broken"])
        return {
            **described(names, columns),
            "signature": signature(files),
            "broken": broken_signature(store, (below(root, name) for name in broken)),
            "has_versions": all(file.version for file in files),
            "folders": [(folder.name, folder.version) for folder in folders],
            "other_files": [len(others), min(others, default="")],
        }

    index = cached_index(kind.name, [store.identity(root), *kind.identity()], build, is_current)
    was_compared = listing.cache_info().currsize > 0
    return FileList(store, root, index, was_compared and index.facts["has_versions"])


def inspect_files(
    store: Store, root: str, files: Sequence[Entry], kind: FileKind
) -> dict[str, np.ndarray]:
    def inspect_one(file: Entry) -> Inspected:
        address = below(root, file.name)
        opener = functools.partial(store.open_sized, address, file.size, HEAD_BYTES)
        return inspect(kind, address, file.size, opener, store.local_path(address))

    threads = store.cfg.concurrency if store.is_remote else _LOCAL_THREADS
    inspected = in_threads(inspect_one, files, threads)
    versions = [version_number(store.version(file)) for file in files]
    return {
        **inspection_columns(with_progress(inspected, len(files), f"indexing {kind.name}", "file")),
        "versions": np.array(versions, np.uint64),
    }
