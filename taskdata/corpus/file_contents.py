"""Sorts a location's files: samples, files that hold many, and the others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from taskdata.corpus.archive_files import is_shard, refuse_unread, spent_archives
from taskdata.corpus.file_index import HEAD_BYTES, FileKind, inspect
from taskdata.corpus.formats.parquet import has_files
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.sniffing import has_no_extension, passing
from taskdata.corpus.splits.layout import parts_called
from taskdata.corpus.splits.lists import Lists, lists_among, rows_of
from taskdata.corpus.splits.names import SPLIT_OF_WORD, TRAIN, split_of
from taskdata.corpus.splits.subsets import EVERYTHING, Subsets, names_in
from taskdata.errors import DataError
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry
from taskdata.system.compression import SUFFIXES, without_suffix

_MANIFEST = ".tsv"


@dataclass
class FileContents:
    """Entries by their paths, in the order of their samples."""

    location: Location
    samples: dict[str, Entry]
    #: Archives, Parquet and fairseq's manifests.
    containers: dict[str, Entry]
    others: dict[str, Entry]
    folders: list[Entry]
    #: Of the samples and the containers.
    paths: list[str]

    def lists(self) -> dict[str, Entry]:
        paths = lists_among([*self.others, *filter(is_manifest, self.containers)], self.samples)
        return {path: self.others.get(path) or self.containers[path] for path in paths}


def is_manifest(path: str) -> bool:
    return extension_of(without_suffix(path)) == _MANIFEST


def openers(location: Location, paths: list[str]) -> Lists:
    return {path: partial(location.store.open, location.address(path)) for path in paths}


def file_contents(
    location: Location, kind: FileKind, subsets: Subsets, reads_manifests: bool
) -> FileContents:
    """With `reads_manifests`, fairseq's manifests stand for the files that they list."""
    manifests: set[str] = set()

    def enters(top: list[Entry]) -> list[Entry]:
        if reads_manifests:
            manifests.update(
                _manifests(location, [e.name for e in top if not e.is_folder], subsets)
            )
        return _beside_manifests(top, manifests, subsets)

    usual = _usual_manifests(subsets) if reads_manifests else ()
    entries, folders = location.listing(usual, enters)
    files = {entry.name: entry for entry in entries}
    samples = {path for path in files if extension_of(path) in kind.extensions}
    samples.update(_recognised(location, kind, files))
    shards = {path for path in files if is_shard(path) and path not in samples}
    shards -= spent_archives(
        location, files, lambda p: extension_of(p) in kind.extensions or p in samples
    )
    if samples or any(extension_of(path) != ".parquet" for path in shards):
        shards -= _describing_tables(location, files, shards)
    if reads_manifests and location.is_one_file and not shards:
        manifests = files.keys() - samples
    elif reads_manifests and not (samples or shards or manifests):
        manifests = set(_manifests(location, list(files), subsets, location.matched is not None))
    containers = shards | manifests
    if not manifests:
        refuse_unread(location, files, samples | shards)
    return FileContents(
        location,
        {path: entry for path, entry in files.items() if path in samples},
        {path: entry for path, entry in files.items() if path in containers},
        {p: entry for p, entry in files.items() if p not in samples and p not in containers},
        folders,
        [path for path in files if path in samples or path in containers],
    )


def _usual_manifests(subsets: Subsets) -> set[str]:
    names = {*SPLIT_OF_WORD, *subsets.names, *names_in(f"{subsets.train or ''},{subsets.valid}")}
    return {name + _MANIFEST + end for name in names - {EVERYTHING} for end in ("", SUFFIXES[0])}


def _manifests(
    location: Location, paths: list[str], subsets: Subsets, takes_any: bool = False
) -> list[str]:
    """Those that are named for a split. One with a header, as Common Voice's, is only a list."""
    tables = [path for path in paths if is_manifest(path)]
    tables = [p for p in tables if p == without_suffix(p) or without_suffix(p) not in tables]
    asked = names_in(f"{subsets.wanted},{subsets.train or ''},{subsets.valid}")
    called = (parts_called(name, tables, lambda path: False) for name in asked)
    named = {file for parts in called for part in parts for file in part.files}
    named.update(path for path in tables if takes_any or split_of(path.rpartition("/")[2]))

    def starts_with_a_root(path: str) -> bool:
        store, address = location.store, location.address(path)

        def build(draft: Path) -> dict[str, Any]:
            return {"cells": len(next(rows_of(address, partial(store.open, address)), ()))}

        identity = [store.identity(address), store.version(store.look_up(address))]
        return cached_index("heading", identity, build).facts["cells"] < 3

    return [path for path in tables if path in named and starts_with_a_root(path)]


def _beside_manifests(top: list[Entry], manifests: set[str], subsets: Subsets) -> list[Entry]:
    """Where a manifest is the train split, the files that it lists need not be looked for."""
    names = sorted(manifests)
    train = names_in(subsets.train or TRAIN)
    if train == [EVERYTHING]:
        manifests.clear()
    splits = set(map(split_of, manifests))
    has_train = any(
        SPLIT_OF_WORD[name] in splits
        if name in SPLIT_OF_WORD
        else parts_called(name, names, lambda path: False)
        for name in train
        if manifests
    )
    if not has_train:
        return top
    asked = {*subsets.names, *train, *names_in(subsets.valid)} - {
        n.partition(".")[0] for n in names
    }

    def is_another_split(name: str) -> bool:
        return name in asked - SPLIT_OF_WORD.keys() or split_of(f"{name}/") not in {None, *splits}

    return [e for e in top if (is_another_split(e.name) if e.is_folder else e.name in manifests)]


def _recognised(location: Location, kind: FileKind, files: dict[str, Entry]) -> Sequence[str]:
    """The files without an extension whose headers are of this kind."""
    store = location.store

    def is_of_kind(path: str) -> bool:
        address, size = location.address(path), files[path].size
        opener = partial(store.open_sized, address, size, HEAD_BYTES)
        return bool(size) and inspect(kind, address, size, opener).header is not None

    if not kind.probe_tells_kind or location.is_one_file:
        return []
    unknown = [path for path in files if has_no_extension(path.rpartition("/")[2])]
    return passing(unknown, is_of_kind, store.each)


def _describing_tables(location: Location, files: dict[str, Entry], shards: set[str]) -> set[str]:
    """Parquet that holds no files, as img2dataset writes beside its tars."""
    series: dict[str, list[str]] = {}
    for path in sorted(path for path in shards if extension_of(path) == ".parquet"):
        series.setdefault(re.sub(r"\d+", "0", path), []).append(path)

    def holds_files(path: str) -> bool:
        return has_files(location.store, files[path]._replace(name=location.address(path)))

    return {path for own in series.values() if not holds_files(own[0]) for path in own}


def require_samples(contents: FileContents, kind: FileKind) -> None:
    if not contents.paths:
        raise no_samples(contents.location.setting.address, kind, min(contents.others, default=""))


def no_samples(address: str, kind: FileKind, other: str) -> DataError:
    extensions = ", ".join(sorted(kind.extensions))
    found = f", only others, such as {other}" if other else ": it is empty"
    return DataError(
        f"{address} holds no {kind.name} files ({extensions}){found}. Point data at a folder that "
        "does."
    )
