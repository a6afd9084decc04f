"""The places that one `data` names: folders, files and patterns."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from taskdata.addresses import child, common_folders, name_below, parent
from taskdata.config.groups import StorageConfig
from taskdata.corpus.listing import (
    FolderTree,
    fixed_folder,
    is_pattern,
    list_folder,
    matches,
    split_at_colons,
)
from taskdata.corpus.splits.names import (
    HELD_OUT,
    TRAIN,
    named_splits,
    plain_split_of,
    split_of,
    splits_along,
)
from taskdata.corpus.splits.subsets import SplitContext
from taskdata.errors import ConfigError, DataError, RefusedError, summarise
from taskdata.storage.base import Entry
from taskdata.storage.store import Store, open_storage


@dataclass(frozen=True)
class Location:
    """One entry of `data`. Its files have their paths from `root`."""

    store: Store
    root: str
    context: SplitContext
    #: What a pattern matches, or the one file. None for a folder.
    matched: Sequence[Entry] | None = None
    #: False for a folder that a web server does not list. It may still have its files.
    is_listed: bool = True

    @property
    def is_one_file(self) -> bool:
        return self.matched is not None and not is_pattern(self.store, self.store.root)

    @property
    def label(self) -> str:
        """What stands before its paths, to tell them from those of other entries."""
        return self.context.name if self.matched is None else ""

    def address(self, path: str) -> str:
        return child(self.root, path.rstrip("/")) if path else self.store.root

    def openers(self, paths: Iterable[str]) -> dict[str, Callable[[], BinaryIO]]:
        return {path: partial(self.store.open, self.address(path)) for path in paths}

    def tree(
        self, usual_names: Iterable[str], enters: Callable[[list[Entry]], list[Entry]] = list
    ) -> FolderTree:
        """`usual_names` are asked for where nothing is listed. `enters` picks from the top."""
        store = self.store
        if self.matched is not None:
            return FolderTree(
                [file for entry in self.matched for file in self._files_of(entry)], []
            )
        found = list_folder(store, self.root, enters) if self.is_listed else FolderTree([], [])
        if found.files or not store.is_remote:
            return found
        names = sorted(usual_names)
        entries = store.each(partial(file_at, store), map(self.address, names))
        files = [e._replace(name=name) for name, e in zip(names, entries, strict=True) if e]
        if not files and not self.is_listed:
            stat(store, self.root)  # If it is refused, that is the cause.
            raise _absent(self.root)
        return FolderTree(files, [])

    def _files_of(self, entry: Entry) -> list[Entry]:
        if not entry.is_folder:
            return [entry]
        below = list_folder(self.store, self.address(entry.name)).files
        return [file._replace(name=f"{entry.name}/{file.name}") for file in below]


def locate(
    data: str | Sequence[str] | None, storage: StorageConfig | None, ending: str = ""
) -> list[Location]:
    """An entry that does not exist may be a file's address without its `ending`."""

    def exists(path: str) -> bool:
        return stat(store := open_storage(path, storage), store.root) is not None

    entries = split_at_colons(data, exists) if isinstance(data, str) else list(data or ())
    if not entries or not all(entries):
        raise ConfigError("data is not set. Point it at the files.")
    locations = [_located(open_storage(os.fspath(entry), storage), ending) for entry in entries]
    return _with_splits(locations) if len(locations) > 1 else locations


def stat(store: Store, address: str) -> Entry | None:
    try:
        return store.stat(address)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # Many entries, tried as one name.
            return None
        raise DataError(f"{address}: {summarise(error)}. Check the path.") from error


def file_at(store: Store, address: str) -> Entry | None:
    """Named by its address. It may well not be there."""
    entry = store.look_for(address)
    return entry._replace(name=address) if entry and not entry.is_folder else None


def _located(store: Store, ending: str) -> Location:
    address = store.root
    name = name_below(address.rstrip("/").rpartition("/")[0], address.rstrip("/"))
    if is_pattern(store, address):
        root = fixed_folder(address)
        found = [
            match._replace(name=name_below(root, match.name)) for match in matches(store, address)
        ]
        spelt = set(splits_along(name_below(root, address)))
        return Location(
            store, root, SplitContext(address, is_asked_for=bool(spelt & {*HELD_OUT})), found
        )
    try:
        entry = stat(store, address)
    except RefusedError:  # Its files may be open to us all the same, and a manifest name them.
        entry = None
    # With an ending, the name of a host or a bucket would be another's.
    is_top = store.is_remote and "/" not in address.partition("://")[2].rstrip("/")
    if entry is None and ending and not is_top:
        with suppress(RefusedError):
            if (whole := store.look_up(address + ending)) and not whole.is_folder:
                entry, name = whole, name + ending
    if entry is None and not store.is_remote:
        raise _absent(address)
    if entry is not None and not entry.is_folder:
        context = SplitContext(address, is_asked_for=split_of(name) in HELD_OUT)
        return Location(store, parent(address), context, [entry._replace(name=name)])
    split = plain_split_of(f"{name}/")
    context = SplitContext(address, "deep" if split == TRAIN else "top", None, split in HELD_OUT)
    return Location(store, address, context, is_listed=entry is not None)


def _with_splits(locations: list[Location]) -> list[Location]:
    """Entries of a list stand beside each other as names in a folder do, but none is left out."""
    addresses = [
        place.store.root.rstrip("/") + "/" * (place.matched is None) for place in locations
    ]
    shared = len(common_folders([address.rstrip("/") for address in addresses]))
    names = []
    for address in addresses:
        *folders, last = address.rstrip("/").split("/")[shared:]
        steps = [last + "/" * address.endswith("/"), *(f"{name}/" for name in folders[::-1])]
        names.append(next((step for step in steps[1:] if plain_split_of(step)), steps[0]))
        names[-1] = steps[0] if split_of(steps[0]) else names[-1]
    splits = named_splits(set(names), trusts_any=True)
    if all(splits.get(name) in HELD_OUT for name in names):
        splits = {}  # Then they are what was asked for.

    def placed(location: Location, name: str) -> Location:
        split = splits[name] if splits.get(name) in HELD_OUT else None
        stem = name.rstrip("/") if name.endswith("/") else name.partition(".")[0]
        return replace(location, context=location.context._replace(split=split, name=stem))

    return list(map(placed, locations, names))


def _absent(address: str) -> DataError:
    return DataError(f"{address} does not exist. Check the path in data.")
