"""The folders that Hugging Face's `datasets` writes, with `save_to_disk` or as its own cache.

`map` and `filter` leave their results among the data, so the JSON there has to say which is which.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from taskdata.corpus.formats.base import CorpusFile, Listing, Stated
from taskdata.corpus.locations import file_at
from taskdata.corpus.splits.names import splits_in
from taskdata.errors import DataError, summarise
from taskdata.storage.store import Store
from taskdata.system.git_lfs import refuse_pointer

_INFO, _STATE, _SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"
#: These describe a dataset, and are no part of its text.
DESCRIPTIONS = (_INFO, _STATE, _SPLITS, "dataset_infos.json")
SAVED_SHARD = re.compile(r"data-\d{5,}-of-\d{5,}\.arrow")
_CACHED_SHARD = re.compile(r"(?P<name>.+?)-(?P<split>[\w.]+)(?:-\d{5,}-of-\d{5,})?\.arrow")
_MOST_JSON_BYTES = 1 << 26


class DatasetInfos:
    """What each folder's dataset_info.json says."""

    def __init__(self) -> None:
        self._infos: dict[str, dict[str, Any]] = {}
        self.versions: list[str] = []

    def read(self, store: Store, shards: Iterable[str]) -> None:
        addresses = [a for a in dict.fromkeys(map(_info_of, shards)) if a not in self._infos]
        entries = store.each(partial(file_at, store), addresses)
        for address, entry in zip(addresses, entries, strict=True):
            self._infos[address] = _read(CorpusFile.of(store, entry)) if entry else {}
            self.versions += [store.version(entry)] if entry else []

    def beside(self, shard: str) -> dict[str, Any]:
        return self._infos.get(_info_of(shard), {})


def data_files(listing: Listing, paths: Sequence[str], infos: DatasetInfos) -> list[str]:
    """Those of the Arrow files that are the data."""
    address, folders = listing.location.address, dict[str, list[str]]()
    for path in paths:
        folders.setdefault(posixpath.dirname(path), []).append(path)
    for folder in _stale(listing, folders):
        del folders[folder]
    infos.read(listing.location.store, (address(own[0]) for own in folders.values()))
    return [
        path
        for folder, own in folders.items()
        for path in _saved(listing, folder)
        or _cached(listing, own, infos.beside(address(own[0])))
        or [path for path in own if not posixpath.basename(path).startswith("cache-")]
        or own
    ]


def _stale(listing: Listing, folders: Iterable[str]) -> list[str]:
    """Those of a download that did not finish, and splits of what was saved there before."""
    lists = (path for path in listing.files if posixpath.basename(path) == _SPLITS)
    splits = {posixpath.dirname(path): _read(listing.file(path)).get("splits") for path in lists}

    def is_stale(folder: str) -> bool:
        parent, name = posixpath.split(folder)
        stated = splits.get(parent) if name else None
        return name.endswith(".incomplete") or (isinstance(stated, list) and name not in stated)

    return list(filter(is_stale, folders))


def _saved(listing: Listing, folder: str) -> list[str]:
    if (state := posixpath.join(folder, _STATE)) not in listing.files:
        return []
    file = listing.file(state)
    try:
        shards = _read(file).get("_data_files", ())
        paths = [posixpath.join(folder, shard["filename"]) for shard in shards]
    except (KeyError, TypeError):
        raise DataError(f'{file.address} has damaged "_data_files". Copy it again.') from None
    if missing := [path for path in paths if path not in listing.files]:
        raise DataError(
            f"{file.address} lists {posixpath.basename(missing[0])}, which is not there. Copy it, "
            "or name the shards that you have with a pattern, such as data-*.arrow."
        )
    return paths


def _cached(listing: Listing, paths: Sequence[str], info: dict[str, Any]) -> list[str]:
    """Each is called NAME-SPLIT. A word in the dataset's name must not pass for its split."""
    splits, found = info.get("splits"), []
    for path in paths if isinstance(splits, dict) else ():
        folder, name = posixpath.split(path)
        if (match := _CACHED_SHARD.fullmatch(name)) and match["split"] in info["splits"]:
            found.append(path)
            if splits_in(f"{match['name']}/"):
                listing.stated[path] = Stated(posixpath.join(folder, name[match.start("split") :]))
    return found


def _info_of(shard: str) -> str:
    return f"{shard.rpartition('/')[0]}/{_INFO}"


def _read(file: CorpusFile) -> dict[str, Any]:
    try:
        with file.open() as opened:
            refuse_pointer(data := opened.read(min(file.size, _MOST_JSON_BYTES)), file.address)
        stated = json.loads(data)
    except (OSError, RecursionError, ValueError) as error:
        raise DataError(f"{file.address}: {summarise(error)}. Copy it again.") from None
    return stated if isinstance(stated, dict) else {}
