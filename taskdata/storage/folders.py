"""Finds the files below a folder, and keeps an index of what their headers say."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from taskdata import keys
from taskdata.errors import DataError, SampleError, summarise
from taskdata.storage.base import Entry, Storage, child
from taskdata.storage.file_list import FileList, pack_names, source_at
from taskdata.storage.index_cache import Index, cached_index

# Up to this many files, each start compares every file with the index. Above, only the folders.
MAX_FILES_COMPARED = 50_000
_FINGERPRINT_BYTES = 16_384
_PROBE_THREADS = 4
_PROBE_CHUNK = 1024

Probe = Callable[[str | BinaryIO], Sequence[int]]
_Result = TypeVar("_Result")


class Listing(NamedTuple):
    """Entries named by their paths below a root. Files are in order of those paths."""

    files: list[Entry]
    folders: list[Entry]
    other_files: list[str]

    def signature(self) -> str:
        return keys.digest("\0".join(f"{f.name}\0{f.size}\0{f.version}" for f in self.files))


def list_folder(storage: Storage, root: str, extensions: Collection[str]) -> Listing:
    """Follows links, except those that loop, and passes over hidden files and folders."""
    listing = Listing([], [], [])
    waiting: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    while waiting:
        prefix, ancestors = waiting.pop()
        folder = child(root, prefix)
        identity = storage.identity(folder)
        if identity in ancestors:
            continue
        try:
            own = storage.stat(folder)  # Before the listing, so that a change during it shows.
            entries = list(storage.list(folder))
        except OSError as error:
            raise DataError(f"{folder}: {summarise(error)}. Make the folder readable.") from error
        listing.folders.append(Entry(prefix, True, version=own.version if own else ""))
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_folder:
                waiting.append((f"{prefix}{entry.name}/", ancestors | {identity}))
            elif extension_of(entry.name) in extensions:
                listing.files.append(entry._replace(name=prefix + entry.name))
            else:
                listing.other_files.append(prefix + entry.name)
    listing.files.sort()
    return listing


def extension_of(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot else ""


def require_files(listing: Listing, root: str, kind: str, extensions: Collection[str]) -> None:
    if not listing.files:
        found = f"only others, such as {min(listing.other_files)}" if listing.other_files else ""
        raise DataError(
            f"{root} holds no {kind} files ({', '.join(sorted(extensions))})"
            f"{f', {found}' if found else ': it is empty'}. Point data at a folder that does."
        )


def index_folder(
    storage: Storage, root: str, kind: str, extensions: Collection[str], probe: Probe
) -> FileList:
    """The `kind` files below `root`. The index's `headers` has what `probe` says of each."""

    @functools.cache
    def current_signature() -> str:
        return list_folder(storage, root, extensions).signature()

    def is_current(index: Index) -> bool:
        if len(index["name_ends"]) <= MAX_FILES_COMPARED:
            return index.facts["signature"] == current_signature()
        entries = ((storage.stat(child(root, name)), was) for name, was in index.facts["folders"])
        return all(entry and was and entry.version == was for entry, was in entries)

    def inspect(name: str) -> Sequence[int]:
        address = child(root, name)
        try:
            checksum = zlib.crc32(storage.read(address, 0, _FINGERPRINT_BYTES))
            return checksum, *probe(source_at(storage, address))
        except Exception as error:
            raise unreadable(address, error) from error

    def build(draft: Path) -> dict[str, Any]:
        listing = list_folder(storage, root, extensions)
        require_files(listing, root, kind, extensions)
        names = [file.name for file in listing.files]
        columns = np.array(list(in_threads(inspect, names, f"indexing {kind}")), np.int64)
        sizes = np.array([file.size for file in listing.files], np.int64)
        return {
            **pack_names(names),
            "bytes": sizes,
            "headers": columns[:, 1:],
            "fingerprint": keys.digest("\0".join(names), sizes, columns[:, 0]),
            "signature": listing.signature(),
            "folders": [(folder.name, folder.version) for folder in listing.folders],
            "other_files": [len(listing.other_files), min(listing.other_files, default="")],
        }

    identity = [storage.identity(root), *sorted(extensions)]
    return FileList(storage, root, cached_index(kind, identity, build, is_current))


def unreadable(address: str, error: BaseException) -> SampleError:
    return SampleError(f"{address}: {summarise(error).rstrip('.')}. Mend the file or remove it.")


def in_threads(
    function: Callable[[Any], _Result], items: Sequence[Any], label: str
) -> Iterator[_Result]:
    """`map`, with a progress bar when it takes long. Chunks keep an error or Ctrl-C prompt."""
    with (
        ThreadPoolExecutor(_PROBE_THREADS) as pool,
        tqdm(desc=label, total=len(items), unit="file", delay=2, disable=None, leave=False) as bar,
    ):
        for start in range(0, len(items), _PROBE_CHUNK):
            chunk = items[start : start + _PROBE_CHUNK]
            yield from pool.map(function, chunk)
            bar.update(len(chunk))
