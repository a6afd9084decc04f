"""The key `manifest`: a list of paths for each split, or one with a column that says the split."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskdata.addresses import below, public
from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.config import FileConfig
from taskdata.corpus.file_column import FileColumn, Stamp
from taskdata.corpus.formats.base import Query, Split
from taskdata.corpus.formats.path_list_file import PathList, PathRows
from taskdata.corpus.formats.rows import require_same_store
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.lists import values_of
from taskdata.corpus.splits.names import SPELLINGS, SPLIT_OF_WORD, TEST, TRAIN, split_of
from taskdata.corpus.splits.subsets import EVERYTHING, SplitContext, Subsets, names_in
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import LABEL, SampleTable, index_rows, pack_rows
from taskdata.errors import DataError
from taskdata.storage.store import Store

NAME = "a manifest"
SPLIT_MARK = "{split}"
_LINE = "line"


class _Rows(NamedTuple):
    """A manifest's rows that have one of these in their column of splits, or with None all."""

    manifest: PathList
    splits: list[str] | None = None

    def identity(self) -> list[object]:
        return [*self.manifest.identity(), self.splits]

    def read(self, is_file: Callable[[str], bool] | None = None) -> PathRows:
        listed = self.manifest.read(is_file)
        if self.splits is None or listed.splits is None:
            return listed
        kept = np.isin(listed.splits, self.splits)
        return PathRows(
            list(itertools.compress(listed.paths, kept)),
            list(itertools.compress(listed.labels or (), kept)) or None,
            None,
            list(itertools.compress(listed.lines, kept)),
            None if listed.stretches is None else listed.stretches[kept],
        )


def read_path_lists(
    cfg: FileConfig, location: Location, query: Query, shards: Callable[[], SampleTable | None]
) -> Split[SampleTable]:
    """`shards` gives the table to pick the files from, unless they are loose."""
    manifests, summary = _find_rows(cfg, location, query.subsets, query.file_kind)
    split, whole = Split[SampleTable]([], summary), shards() if manifests else None
    for rows in manifests:
        files, index = (
            _pick(whole, rows, query) if whole is not None else _index(location, rows, query)
        )
        address = rows.manifest.address
        labels = ValueColumn.stored(index, LABEL, address, partial(_line_of, address, index))
        values = {LABEL: labels} if labels.texts else {}
        split.add(SampleTable(address, NAME, {query.sample.role: files}, values), NAME)
    return split


def _index(location: Location, rows: _Rows, query: Query) -> tuple[FileColumn, Index]:
    manifest, root, name, kind = rows.manifest, location.root, query.sample.role, query.file_kind
    store = location.store.with_rows(manifest.signed_rows())

    def is_file(path: str) -> bool:
        entry = store.look_for(below(root, path))
        return entry is not None and not entry.is_folder

    def has_bytes(path: str) -> bool:
        return Stamp.of(store, store.look_up(below(root, path))).size > 0

    def build() -> Contents:
        listed = rows.read(is_file)
        for url in (path for path in listed.paths if "://" in path):
            require_same_store(manifest.address, url, root)
        paths = _with_extensions(listed.paths, kind, is_file)
        if not has_bytes(paths[0]) and not any(store.each(has_bytes, paths)):
            raise DataError(
                f"None of the files in {manifest.address} exists, such as {below(root, paths[0])}. "
                "Point data at the folder that its paths start from."
            )
        packed = pack_rows(store, root, ({name: p} for p in paths), {name: kind}, [], len(paths))
        manifest.require_whole_files(listed, packed[f"{name}.headers"])
        return packed | _labels_and_lines(listed)

    files = index_rows(store, root, rows.identity(), {name: kind}, build)[name]
    return files, files.index


def _pick(whole: SampleTable, rows: _Rows, query: Query) -> tuple[FileColumn, Index]:
    files = whole.samples

    def build(draft: Path) -> Contents:
        numbers, listed = {path: row for row, path in enumerate(files.paths)}, rows.read()
        paths = [path.removeprefix(files.contents["folder"]) for path in listed.paths]
        names = _with_extensions(paths, query.file_kind, numbers.__contains__)
        if missing := [name for name in names if name not in numbers]:
            raise DataError(
                f"{rows.manifest.address} lists {len(missing):,} files that are not in "
                f"{files.root}, such as {missing[0]}. Its paths look like {files.paths[0]}."
            )
        picked = np.array([numbers[name] for name in names], np.int64)
        rows.manifest.require_whole_files(listed, files.contents["headers"][picked])
        return {"rows": picked, **_labels_and_lines(listed)}

    index = cached_index("picked", [files.index.folder, *rows.identity()], build)
    return files.take([index.folder], index["rows"]), index


def _labels_and_lines(listed: PathRows) -> Contents:
    labels = prefixed(LABEL, pack_values(listed.labels or ()))
    return {**labels, _LINE: np.array(listed.lines, np.int64)}


def _line_of(address: str, index: Index, row: int) -> str:
    return f"{address}:{index[_LINE][row]}"


def _with_extensions(
    names: Sequence[str], kind: FileKind, is_file: Callable[[str], bool]
) -> Sequence[str]:
    """Lists such as VOC's and Food-101's leave out the extension that all their files have."""
    if any(map(kind.has_extension, names)) or is_file(names[0]):
        return names
    endings = (form for lower in sorted(kind.extensions) for form in (lower, lower.upper()))
    ending = next((form for form in endings if is_file(names[0] + form)), "")
    return [name + ending for name in names]


def _find_rows(
    cfg: FileConfig, location: Location, subsets: Subsets, kind: FileKind
) -> tuple[list[_Rows], Summary]:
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
        raise DataError(
            f"There is no {public(path)}, here or in {location.store.root}. Check manifest."
        )

    def others(subset: str) -> dict[str, list[PathList]]:
        found = manifests(subset).items()
        apart = ((name, [m for m in lists if m.address not in trained_on]) for name, lists in found)
        return {name: lists for name, lists in apart if lists}

    rows, summary = [], Summary(formats=[NAME])
    if not subsets.is_train:
        is_held_out = subsets.wanted in (subsets.valid, TEST)
        by_name = others(subsets.wanted) if is_held_out else manifests(subsets.wanted)
        rows, summary.found = [_Rows(m) for found in by_name.values() for m in found], list(by_name)
        summary.parts = [_name(picked.manifest) for picked in rows]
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
        rows += [_Rows(manifest, splits)] if found.found else []
        found.found = list(train) if inner is not subsets and subsets.is_train else found.found
        summary.add(found)
    return rows, summary


def _by_column(
    manifest: PathList, subsets: Subsets, is_asked_for: bool
) -> tuple[list[str] | None, Summary]:
    def build(draft: Path) -> Contents:
        return {"splits": sorted(set(manifest.read().splits or ()))}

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
        if (entry := store.look_for(store.root)) and not entry.is_folder:
            yield PathList(store, store.root, kind.extensions, cfg.columns)
            return


def _name(manifest: PathList) -> str:
    return manifest.address.rpartition("/")[2]
