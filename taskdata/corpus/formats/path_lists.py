"""The key `manifest`: a list of paths for each split, or one with a column that says the split."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from taskdata.addresses import below, public
from taskdata.corpus.cells import CellsWriter, IndexedCells
from taskdata.corpus.columns import Contents
from taskdata.corpus.config import FileConfig
from taskdata.corpus.formats.archive_members import is_archive
from taskdata.corpus.formats.base import CorpusFile, Query, Split
from taskdata.corpus.formats.listed import INDEXED_COLUMN, listed_table
from taskdata.corpus.formats.listed_rows import ListedBlock, WantedColumn
from taskdata.corpus.formats.path_finding import LooseFiles
from taskdata.corpus.formats.path_list_file import PathList
from taskdata.corpus.formats.record_columns import RecordColumns
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location, file_at
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.lists import values_of
from taskdata.corpus.splits.names import SPELLINGS, SPLIT_OF_WORD, TEST, TRAIN, split_of
from taskdata.corpus.splits.subsets import EVERYTHING, SplitContext, Subsets, names_in
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import SampleTable
from taskdata.errors import DataError
from taskdata.storage.store import Store

NAME = "a manifest"
SPLIT_MARK = "{split}"


def read_path_lists(
    cfg: FileConfig, location: Location, query: Query, shards: Callable[[], SampleTable | None]
) -> Split[SampleTable]:
    """`shards` gives the table to pick the files from, unless they are loose."""
    manifests, summary = _find_rows(cfg, location, query.subsets, query.file_kind)
    split, whole = Split[SampleTable]([], summary), shards() if manifests else None
    for manifest in manifests:
        split.add(path_list_table(manifest, location.store, location.root, query, whole), NAME)
    return split


@dataclass(frozen=True, kw_only=True)
class _ListColumns(RecordColumns):
    blocks: Callable[[WantedColumn], Iterable[ListedBlock]]
    #: That of the list, which may have one column already.
    index: Index

    def values(self, name: str) -> IndexedCells:
        def build(draft: Path) -> Contents:
            deque(self.blocks(column := WantedColumn(name, CellsWriter())), 0)
            return column.writer.pack(self.count)

        if self.index.facts.get(INDEXED_COLUMN) == name:
            return IndexedCells(self.index)
        return IndexedCells(cached_index("cells", [*self.identity, name], build))


def path_list_table(
    manifest: PathList, store: Store, root: str, query: Query, packed: SampleTable | None
) -> SampleTable:
    table, index = listed_table(manifest, NAME, store, root, query, packed)
    is_file = LooseFiles(store, root, query.file_kind).has if packed is None else None
    records, identity = partial(_records, manifest, is_file), [table.samples.index.folder]
    rows = manifest.file, identity, len(table), records, store, root, table.samples
    own = _ListColumns(*rows, blocks=partial(manifest.blocks, is_file), index=index)
    return replace(table, columns=[own, *table.columns])


def _records(
    manifest: PathList, is_file: Callable[[str], bool] | None, wanted: str
) -> Iterator[Mapping[str, Any]]:
    return (row.cells for row in manifest.rows(is_file))


def _find_rows(
    cfg: FileConfig, location: Location, subsets: Subsets, kind: FileKind
) -> tuple[list[PathList], Summary]:
    pattern, train_names = str(cfg.manifest), names_in(cfg.train_split)

    def manifests(subset: str) -> dict[str, list[PathList]]:
        if SPLIT_MARK not in pattern:
            lists = list(_at(location, pattern, cfg, kind))
            return {TRAIN: lists} if lists and subset == cfg.train_split else {}
        found = {
            name: [
                path_list
                for spelling in _spellings(name)
                for path_list in _at(location, pattern.replace(SPLIT_MARK, spelling), cfg, kind)
            ]
            for name in names_in(subset)
        }
        return {name: lists for name, lists in found.items() if lists}

    train = manifests(cfg.train_split)
    trained_on = {path_list.address: path_list for found in train.values() for path_list in found}
    if not trained_on:
        path = pattern.replace(SPLIT_MARK, (train_names or [TRAIN])[0])
        for store in _places(location, path):
            store.look_up(store.root)  # If it is refused, that is the cause.
        root = location.store.root
        advice = "If it is in that archive, unpack it" if is_archive(root) else "Check manifest"
        raise DataError(f"There is no {public(path)}, here or in {root}. {advice}.")

    def others(subset: str) -> dict[str, list[PathList]]:
        found = manifests(subset).items()
        apart = ((name, [m for m in lists if m.address not in trained_on]) for name, lists in found)
        return {name: lists for name, lists in apart if lists}

    rows, summary = [], Summary(formats=[NAME])
    if not subsets.is_train:
        is_held_out = subsets.is_valid or subsets.wanted == TEST
        by_name = others(subsets.wanted) if is_held_out else manifests(subsets.wanted)
        rows, summary.found = [m for found in by_name.values() for m in found], list(by_name)
        summary.parts = list(map(_name, rows))
    else:
        summary.valid, summary.test = (
            [_name(m) for found in others(name).values() for m in found]
            for name in (subsets.valid, TEST)
        )
    # With {split}, the train subset's name has picked the manifest, and does not pick rows too.
    inner = subsets
    if SPLIT_MARK in pattern and EVERYTHING not in train_names:
        inner = Subsets(TRAIN if subsets.is_train else subsets.wanted, TRAIN, subsets.valid)
    for manifest in trained_on.values():
        splits, found = _by_column(manifest, inner, is_asked_for=SPLIT_MARK in pattern)
        rows += [replace(manifest, splits=splits)] if found.found else []
        found.found = list(train) if inner is not subsets and subsets.is_train else found.found
        summary.add(found)
    return rows, summary


def _by_column(
    manifest: PathList, subsets: Subsets, is_asked_for: bool
) -> tuple[list[str] | None, Summary]:
    def build(draft: Path) -> Contents:
        return {
            "splits": sorted({cell for block in manifest.blocks() for cell in block.splits.texts})
        }

    values = cached_index("split_names", manifest.identity(), build).facts["splits"]
    if not any(split_of(f"{value}/") for value in values):
        found = subsets.names if subsets.is_train else []
        return None, Summary(found, parts=[_name(manifest)] if found else [])
    return values_of(values, subsets, SplitContext(manifest.address, is_asked_for=is_asked_for))


def _spellings(name: str) -> list[str]:
    return list(SPLIT_OF_WORD if name == EVERYTHING else SPELLINGS.get(name, [name]))


def _places(location: Location, path: str) -> Iterator[Store]:
    """A relative path starts from the working folder, or else from `data`."""
    store = location.store
    return map(store.at, dict.fromkeys([path, below(store.root, path)]))


def _at(location: Location, path: str, cfg: FileConfig, kind: FileKind) -> Iterator[PathList]:
    """At most one."""
    for store in _places(location, path):
        if entry := file_at(store, store.root):
            version = store.identity(store.root), store.version(entry)
            yield PathList(CorpusFile.of(store, entry), version, kind.extensions, cfg.columns)
            return


def _name(manifest: PathList) -> str:
    return manifest.address.rpartition("/")[2]
