"""Megatron Energon's datasets: WebDataset's shards, whose splits are in `.nv-meta/split.yaml`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from taskdata.addresses import child, name_below
from taskdata.corpus.formats.base import BaseFormat, CorpusFile, Listing, Query, Stated
from taskdata.corpus.listing import expand_braces
from taskdata.corpus.locations import file_at
from taskdata.corpus.splits.names import TRAIN, split_of
from taskdata.errors import DataError, RefusedError, summarise
from taskdata.registry import register_format
from taskdata.storage.base import Entry

_FOLDERS_ABOVE = 3
_SPLIT_FILES = (".nv-meta/split.yaml", ".nv-meta/split.json")


@register_format("energon")
class Energon(BaseFormat):
    """Tar files that "energon prepare" has put into splits."""

    turn = 8
    builds_on = ("archive",)

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        location, store = listing.location, listing.location.store
        shards = {location.address(path): path for path in listing.claims if path.endswith(".tar")}
        # `data` may name the shards' own folder, which is below the dataset's.
        depth = len(location.root.rstrip("/").split("/"))
        depth = max(depth - _FOLDERS_ABOVE, min(depth, 3 if "://" in location.root else 1))
        inner = {tuple(address.split("/")[:-1]) for address in shards}
        folders = {"/".join(own[:n]) for own in inner for n in range(depth, len(own) + 1)}
        addresses = [f"{folder}/{name}" for folder in sorted(folders) for name in _SPLIT_FILES]
        addresses = [] if location.is_one_file else addresses

        def look_for(address: str) -> Entry | None:
            with suppress(RefusedError):
                return file_at(store, address)
            return None

        for entry in filter(None, store.each(look_for, addresses)):
            name = posixpath.relpath(entry.name, location.root)
            listing.descriptions.append(entry._replace(name=name))
            _state_splits(listing, shards, CorpusFile.of(store, entry))
        return ()


def _state_splits(listing: Listing, shards: dict[str, str], file: CorpusFile) -> None:
    """`shards` has their paths by their addresses."""
    (parts, excluded), folder = _read(file), file.address.rpartition("/.nv-meta/")[0]
    location = listing.location
    is_inside = f"{folder}/".startswith(f"{location.root.rstrip('/')}/")
    is_whole = is_inside and location.matched is None
    keys: dict[str, list[str]] = {}
    for shard, _, key in (name.partition(".tar/") for name in sorted(excluded)):
        keys.setdefault(f"{shard}.tar", []).append(key)
    split_of_shard: dict[str, str] = {}
    for split, names in parts.items():
        for name in (name for name in names if name not in excluded):
            first = split_of_shard.setdefault(name, split)
            if first != split and TRAIN in (split_of(f"{first}/"), split_of(f"{split}/")):
                raise DataError(f"{file.address} has {name} in {first} and in {split}. Keep one.")
            if is_whole and name_below(location.root, child(folder, name)) not in listing.files:
                raise DataError(
                    f"{file.address} lists {name}, which is not there. Put it back, or name the "
                    "shards to read with a pattern in data."
                )
    above = name_below(location.root, f"{folder}/") if is_inside else ""
    for number, (address, path) in enumerate(shards.items()):
        if split := split_of_shard.get(name := name_below(folder, address), ""):
            listing.stated[path] = Stated(f"{above}{split}/{number}.tar", keys.get(name, ()))
        elif address.startswith(f"{folder}/") and (is_whole or name in excluded):
            listing.claims.pop(path, None)


def _read(file: CorpusFile) -> tuple[dict[str, list[str]], set[str]]:
    """The shards of each split, and the shards and samples that are excluded."""

    def names(patterns: Any) -> Iterator[str]:
        return (name for pattern in patterns or () for name in expand_braces(pattern))

    try:
        stated = yaml.load("\n".join(file.lines()), yaml.BaseLoader)
        parts = {split: [*names(own)] for split, own in stated["split_parts"].items()}
        return parts, {*names(stated.get("exclude"))}
    except (yaml.YAMLError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise DataError(
            f"{file.address} gives no lists of shards under split_parts "
            f'({summarise(error).splitlines()[0]}). Run "energon prepare" again.'
        ) from None
