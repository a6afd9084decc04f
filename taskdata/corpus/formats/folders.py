"""Loose files, one for each sample. Their index also keeps what else the split has in the folder.

A large folder is so listed once, and later starts only ask whether its folders have changed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from taskdata.corpus import file_column
from taskdata.corpus.classes import Classes
from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.corpus import ChosenFiles, choose
from taskdata.corpus.file_cells import Reference, pack_files
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import BaseFormat, Listing, Query, ShardFile
from taskdata.corpus.formats.label_lists import METADATA, LabelLists
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import filter_alike, has_no_extension, probe_span
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import FOLDER, LABEL, SampleTable, probe_files
from taskdata.registry import register_format
from taskdata.storage.base import Span


@register_format("files")
class Folders(BaseFormat):
    """Loose files, one for each sample."""

    title = "files"
    turn = 1
    file_type = "sample"

    def serves(self, query: Query) -> bool:
        return query.kind is not None

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """Files without an extension are judged by their headers."""
        kind, location, paths = query.file_kind, listing.location, listing.unclaimed()

        def is_of_kind(path: str) -> bool:
            span, size = Span(location.address(path)), listing.files[path].size
            return bool(size) and probe_span(kind, location.store, span, size).header is not None

        found = list(filter(kind.has_extension, paths))
        if kind.probe_tells_kind and not location.is_one_file and len(found) < len(paths):
            unknown = [path for path in paths if has_no_extension(path.rpartition("/")[2])]
            found += filter_alike(unknown, is_of_kind, location.store.each)
        return found


class FolderSurvey(NamedTuple):
    """A subset in one location: the table of its loose files, and the rest of its `ChosenFiles`."""

    table: SampleTable
    shards: list[ShardFile]
    lists: list[str]
    summary: Summary


def index_loose_files(
    location: Location, query: Query, formats: Iterable[BaseFormat], listing: Callable[[], Listing]
) -> FolderSurvey:
    store, root, name, kind = location.store, location.root, query.sample.role, query.file_kind
    choice = cache(lambda: choose(listing(), query))

    def signature() -> str:
        files, hasher = listing().files, hashlib.sha256()
        for path, class_path in choice().samples.items():
            _, _, size, version = files[path]
            hasher.update(
                f"{path}\0{size}\0{version}\0{class_path}\0".encode(errors="surrogatepass")
            )
        return hasher.hexdigest()

    def is_current(index: Index) -> bool:
        if has_same_folders(location, index.facts["watched"]):
            return FileColumn(store, root, index, name).is_current()
        return index.facts["signature"] == signature()

    def build(draft: Path) -> Contents:
        samples = choice().samples
        files = probe_files(
            store, root, map(Reference, samples), kind, len(samples), listing().files
        )
        return {
            **pack_files(name, files),
            **prefixed(FOLDER, pack_values(samples.values())),
            **_facts(listing(), choice(), query),
            "signature": signature(),
            "watched": _watched(listing(), choice()),
        }

    context, names = location.context._replace(address=""), [f.identity() for f in formats]
    identity = [store.identity(store.root), context, query.subsets, names, *kind.identity()]
    index = cached_index(kind.name, identity, build, is_current)
    was_listed = choice.cache_info().currsize > 0
    facts = _facts(listing(), choice(), query) if was_listed else index.facts
    files, lists = FileColumn(store, root, index, name), facts["lists"]
    files.was_compared, files.split_folder = was_listed or files.compares_all, facts["split_folder"]
    values = {FOLDER: ValueColumn.stored(index, FOLDER)}
    if labels := LabelLists.beside(location, files, query, facts["metadata"]).from_metadata():
        values[LABEL] = labels

    def find_labels(classes: Classes) -> ValueColumn | None:
        return LabelLists.beside(location, files, query, lists).find(classes)

    table = SampleTable(root, Folders.title, files, values, None, find_labels)
    shards = choice().shards if was_listed else [ShardFile(*shard) for shard in facts["shards"]]
    return FolderSurvey(table, shards, lists, Summary(**facts["summary"]))


def _facts(listing: Listing, choice: ChosenFiles, query: Query) -> Contents:
    def folder_of(path: str) -> str:
        return path[: path.rfind("/") + 1]

    metadata = [path for path in listing.unclaimed() if path.rpartition("/")[2] in METADATA]
    folders = set(map(folder_of, choice.samples)) if metadata else ()
    return {
        "shards": [shard[:-1] for shard in choice.shards],
        "lists": choice.lists,
        "metadata": [p for p in metadata if any(f.startswith(folder_of(p)) for f in folders)],
        "split_folder": choice.selection.split_folder(query.subsets),
        "summary": asdict(choice.summary),
    }


def _watched(listing: Listing, choice: ChosenFiles) -> list[tuple[str, str]]:
    """What says whether a large folder has changed. A small one is listed at each start."""
    shards = sum(format_.file_type != "sample" for format_ in listing.claims.values())
    if len(listing.files) - shards <= file_column.MAX_FILES_COMPARED or not listing.folders:
        return []
    entries = [
        *listing.folders,
        *listing.descriptions,
        *map(listing.files.__getitem__, choice.lists),
    ]
    return [(entry.name, entry.version) for entry in entries]


def has_same_folders(location: Location, watched: list[tuple[str, str]]) -> bool:
    if not watched or not all(version for _, version in watched):
        return False
    entries = ((location.store.look_up(location.address(path)), was) for path, was in watched)
    return all(entry and entry.version == was for entry, was in entries)
