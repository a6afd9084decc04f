"""Finds the files below a folder, and reads their headers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from taskdata import keys
from taskdata.corpus.file_index import (
    HEAD_BYTES,
    FileKind,
    Inspected,
    inspect,
    inspection_columns,
    with_progress,
)
from taskdata.corpus.file_list import FileList, sampled_rows
from taskdata.errors import DataError, summarise
from taskdata.storage.addresses import below, child
from taskdata.storage.base import Entry, version_number
from taskdata.storage.local import times_of
from taskdata.storage.store import Store
from taskdata.system.threads import in_threads

# Up to this many files, each start compares every file with the index. Above, only a sample.
MAX_FILES_COMPARED, MAX_REMOTE_FILES_COMPARED = 50_000, 2000
_BROKEN_FILES_COMPARED = 1000
# A local header takes little longer to read than to hand to a thread, so each gets a run of them.
_LOCAL_THREADS, _LOCAL_RUN = 4, 16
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


def signature(files: Sequence[Entry]) -> str:
    return keys.digest("\0".join(f"{file.name}\0{file.size}\0{file.version}" for file in files))


def broken_signature(store: Store, addresses: Iterable[str]) -> str:
    """Where not all files are compared with the index, the broken ones are: users mend those."""
    entries = store.each(store.look_up, itertools.islice(addresses, _BROKEN_FILES_COMPARED))
    return signature([entry or Entry("", False) for entry in entries])


def is_sample_current(files: FileList, numbers: Sequence[int] | None = None) -> bool:
    """Compares the broken files with the index, and `numbers` or else a sample of the others."""
    broken = broken_signature(files.store, files.broken_addresses())
    numbers = sampled_rows(len(files)) if numbers is None else numbers
    return files.index.facts["broken"] == broken and files.have_indexed_versions(numbers)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER or name == "RECYCLER"


def list_folder(
    store: Store, root: str, enters: Callable[[list[Entry]], list[Entry]] = list
) -> Listing:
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

    listing = Listing([], [])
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


def inspect_files(
    store: Store, root: str, files: Sequence[Entry], kind: FileKind
) -> dict[str, np.ndarray]:
    def inspect_one(file: Entry) -> Inspected:
        address = below(root, file.name)
        opener = functools.partial(store.open_sized, address, file.size, HEAD_BYTES)
        return inspect(kind, address, file.size, opener, store.local_path(address))

    def inspect_run(start: int) -> list[Inspected]:
        return [inspect_one(file) for file in files[start : start + run]]

    threads, run = (store.cfg.concurrency, 1) if store.is_remote else (_LOCAL_THREADS, _LOCAL_RUN)
    runs = in_threads(inspect_run, range(0, len(files), run), threads)
    inspected = itertools.chain.from_iterable(runs)
    versions = [version_number(store.version(file)) for file in files]
    times = itertools.chain.from_iterable(times_of(store, file) for file in files)
    return {
        **inspection_columns(with_progress(inspected, len(files), f"indexing {kind.name}", "file")),
        "versions": np.array(versions, np.uint64),
        "times": np.fromiter(times, np.uint64).reshape(-1, 2),
    }
