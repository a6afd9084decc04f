"""Finds the files below a folder."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from taskdata.errors import DataError, summarise
from taskdata.storage.addresses import child
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

# What systems and file servers add: thumbnails, deleted files and snapshots.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"}
    | {"@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "~snapshot", "found.000"}
    | {"@recycle", "@recently-snapshot", "@__thumb", "network trash folder", "temporary items"}
)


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
        try:
            # Before the listing, so that a change during it shows. Remote folders have no versions.
            own = None if store.is_remote else store.stat(folder)
            return own.version if own else "", list(store.list(folder)), ancestors | {identity}
        except OSError as error:
            raise DataError(f"{folder}: {summarise(error)}. Make the folder readable.") from error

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
                    listing.files.append(entry._replace(name=prefix + entry.name))
    listing.files.sort()
    return listing
