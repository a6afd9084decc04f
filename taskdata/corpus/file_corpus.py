"""A corpus whose samples are files, and the numbers of their classes."""

from __future__ import annotations

import copy
import itertools
import logging
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from taskdata.addresses import extension_of
from taskdata.corpus import segments
from taskdata.corpus.classes import Classes, find_classes, number_labels
from taskdata.corpus.columns import Contents, ValueColumn
from taskdata.corpus.config import FileConfig
from taskdata.corpus.corpus import Corpus, list_files, no_samples, refuse_unread
from taskdata.corpus.formats.annotations import AnnotatedColumns, Annotations
from taskdata.corpus.formats.archives import label_field
from taskdata.corpus.formats.base import (
    BaseFormat,
    ColumnRequest,
    Listing,
    Query,
    ShardFile,
    ShardGroup,
    Split,
)
from taskdata.corpus.formats.columnar.row_groups import RowGroupColumn
from taskdata.corpus.formats.folders import index_loose_files
from taskdata.corpus.formats.partners import PartnerColumns
from taskdata.corpus.formats.path_lists import SPLIT_MARK, read_path_lists
from taskdata.corpus.formats.shards import ShardFormat
from taskdata.corpus.formats.surroundings import Surroundings
from taskdata.corpus.index import cached_index
from taskdata.corpus.listing import FolderTree, is_litter
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import FileKind
from taskdata.corpus.split_files import SplitFiles
from taskdata.corpus.splits.names import TEST
from taskdata.corpus.splits.subsets import Subsets
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import FOLDER, LABEL, SampleTable
from taskdata.errors import ConfigError, DataError, MissingSplitError, OutageError, RefusedError

logger = logging.getLogger(__name__)


class FileSplit(NamedTuple):
    tables: list[SampleTable]
    files: SplitFiles
    #: Each file's label, unless none is in a class.
    labels: np.ndarray | None
    classes: Classes
    summary: Summary
    #: That of the corpus.
    address: str


class FileCorpus(Corpus[SampleTable]):
    """It is opened for one split. `valid_fraction` is the caller's to apply."""

    def __init__(
        self,
        cfg: FileConfig,
        split: str,
        kind: FileKind,
        own_formats: Sequence[BaseFormat] = (),
        partners: Sequence[str] = (),
        expected: str = "",
    ) -> None:
        """Files with the extensions `partners`, as "mask" is in a.mask.png, are no samples."""
        self._cfg, self._kind, self._partners = cfg, kind, partners
        sample, label = ColumnRequest(kind.name, cfg.column), ColumnRequest(LABEL, cfg.label_column)
        super().__init__(
            cfg, Query(cfg.subsets_for(split), sample, kind, label, expected), own_formats
        )
        self._listings: dict[int, Listing] = {}

    def splits(self) -> tuple[Split[SampleTable], Split[SampleTable]]:
        """The train split, which may be empty, and the one that is wanted."""
        cfg, subsets = self._cfg, self._query.subsets
        train = self.find(subsets._replace(wanted=cfg.train_split))
        found = train if subsets.is_train else self.find(subsets)
        self._require(found)
        return train, found

    def open(self, has_class_folders: bool) -> FileSplit:
        cfg, (train, found) = self._cfg, self.splits()

        def labels_of(table: SampleTable) -> ValueColumn:
            folders = table.values.get(FOLDER) if has_class_folders else None
            return table.values.get(LABEL) or folders or ValueColumn.constant("//", len(table))

        def from_lists(split: Split[SampleTable], classes: Classes) -> list[ValueColumn]:
            return [table.find_labels(classes) or labels_of(table) for table in split.tables]

        # Data that is only evaluated need not have a train split.
        first = train if train.tables else found
        basis = list(map(labels_of, first.tables))
        classes = find_classes(basis, cfg.exact_labels, bool(cfg.label_column))
        if not any(labels.source for labels in basis) and (cfg.label_column or not classes):
            listed = from_lists(first, Classes())
            basis, classes = self._listed_classes(listed) or (basis, classes)
        self._require_columns(first, basis)
        columns = basis if found is first else list(map(labels_of, found.tables))
        labels = number_labels(columns, classes, found is first)
        if classes and found is not first and (labels is None or self._needs_lists(columns)):
            labels = number_labels(from_lists(found, classes), classes, is_train=False)
        files = SplitFiles([table.samples for table in found.tables])
        return FileSplit(found.tables, files, labels, classes, found.summary, self.address)

    def _read(self, location: Location, subsets: Subsets, found: Split[SampleTable]) -> None:
        own = self._tables(location, self._query._replace(subsets=subsets))
        tables = (self._with_surroundings(table, location) for table in own.tables)
        found.extend(replace(own, tables=list(tables)))

    def _with_surroundings(self, table: SampleTable, location: Location) -> SampleTable:
        """Files that have names get columns from the files around them."""
        if isinstance(table.samples, RowGroupColumn):
            return table

        @cache
        def tree() -> FolderTree:
            if listing := self._listings.get(id(location)):
                return FolderTree(list(listing.files.values()), listing.folders)
            return location.tree(())

        around = Surroundings(table.samples, location, tree)
        formats = [format_ for format_ in self._formats if isinstance(format_, Annotations)]
        source = table.address if table.columns else ""
        joined = PartnerColumns(around), AnnotatedColumns(around, self._kind, formats, source)
        # What is said of a whole recording does not hold for each of its segments.
        is_whole = "seconds" not in table.samples.contents
        whole = replace(table, columns=[*table.columns, *(joined if is_whole else ())])
        if table.columns or not (self._cfg.column or self._partners):
            return whole
        return _with_extension(whole, self._cfg.column, self._partners)

    def _tables(self, location: Location, query: Query) -> Split[SampleTable]:
        if self._cfg.manifest:
            return read_path_lists(self._cfg, location, query, partial(self._only_shards, location))
        found = Split[SampleTable]()
        table, shards_, lists, summary = index_loose_files(
            location, query, self._formats, partial(self._samples_listing, location)
        )
        found.summary.add(summary)
        if len(table):
            found.add(table, table.format)
        for format_, group in self._groups(location, shards_, lists):
            found.extend(format_.tables(group, query))
        return found

    def _add_rows(self, found: Split[SampleTable], table: SampleTable, subsets: Subsets) -> bool:
        # A list may take its splits from the folders below `data`.
        identity, read = [table.samples.index.folder, self.address], table.read_column
        if not read or not (rows := self._split_rows(table.address, identity, read, subsets)):
            return False
        found.summary.add(rows.summary)
        if rows.values:
            found.add(table.take(rows.identity, np.flatnonzero(rows.mask())), table.format)
        return True

    def _may_be_read(self, name: str, is_alone: bool) -> bool:
        # Such formats only add columns, unless a list of their own cuts recordings.
        may_cut = is_alone and segments.has_time(self._kind.extensions)
        formats = (own for own in self._formats if may_cut or not isinstance(own, Annotations))
        return any(format_.has_extension(name) for format_ in formats)

    def _lost_by_packing(self, unpacked: Location, packed: Location | None) -> str | None:
        listing = list_files(unpacked, self._formats, self._query)
        paths = [path for path in listing.claimed() if listing.claims[path].file_type != "sample"]
        # A format may also only say where loose files belong, and put its own files aside.
        if not (paths := paths or sorted(listing.listed if listing.stated else ())):
            return None
        try:
            is_same = packed and all(map(operator.eq, *map(self._samples_at, (packed, unpacked))))
        except OutageError:
            raise
        except (ConfigError, DataError):
            is_same = False
        return None if is_same else paths[0]

    def _samples_at(self, location: Location) -> Iterator[object]:
        """What each split would have if `data` named that place, in no list's order."""
        other, subsets = copy.copy(self), self._query.subsets
        other.locations, other._by_names, other._listings = [location], {}, {}
        other._checks_members = False
        for name in (self._train_split, subsets.valid, TEST):
            other._query = self._query._replace(subsets=subsets._replace(wanted=name))
            try:
                split = other.open(has_class_folders=True)
            except MissingSplitError:
                yield None
                continue
            rows = ((table.samples, row) for table in split.tables for row in range(len(table)))
            names = (unquote(files.address(row)) + files.segment_name(row) for files, row in rows)
            labels = itertools.repeat(None) if split.labels is None else split.labels.tolist()
            yield split.classes.names, Counter(zip(names, labels, strict=False))

    def _listing(self, location: Location) -> Listing:
        if id(location) not in self._listings:
            formats = [f for f in self._formats if f.file_type != "list" or not self._cfg.manifest]
            listing = list_files(location, formats, self._query)
            has_shards = any(format_.file_type != "sample" for format_ in listing.claims.values())
            if location.is_one_file and not has_shards and len(self.locations) == 1:
                raise DataError(
                    f"{self.address} is one file. Point data at a folder of {self._kind.name} "
                    "files, or at zip, tar, Parquet, Arrow or a table. A list of paths goes in "
                    "manifest."
                )
            refuse_unread(listing)
            self._listings[id(location)] = listing
        return self._listings[id(location)]

    def _samples_listing(self, location: Location) -> Listing:
        if not (listing := self._listing(location)).claims:
            raise self._no_samples(location.context.address, min(listing.files, default=""))
        return listing

    def _require(self, found: Split[SampleTable]) -> None:
        cfg, subsets = self._cfg, self._query.subsets
        try:
            found.summary.require(cfg, subsets, self.address)
        except MissingSplitError as error:
            if cfg.manifest and SPLIT_MARK not in cfg.manifest:
                error.args = (f"{error} Or put {SPLIT_MARK} in manifest, with a file for it.",)
            raise
        if not found.tables:
            other = min((example for _, example in found.summary.other_files), default="")
            raise self._no_samples(self.address, other)

    def _require_columns(self, split: Split[SampleTable], labels: Sequence[ValueColumn]) -> None:
        cfg, tables = self._cfg, self._split_by_names(self._query.subsets).tables
        if not cfg.label_column or cfg.manifest or label_field(self._query):
            return
        is_listed = any(
            column.source and column.source != table.address
            for table, column in zip(split.tables, labels, strict=True)
        )
        if (
            self._query.subsets.is_train
            and not is_listed
            and not any(t.read_column for t in tables)
        ):
            raise ConfigError(f"{self.address} has no columns. Remove label_column.")

    def _listed_classes(
        self, labels: list[ValueColumn]
    ) -> tuple[list[ValueColumn], Classes] | None:
        """A list that no key has asked for must not stop a run."""
        if not any(column.source for column in labels):
            return None
        classes = find_classes(labels, self._cfg.exact_labels, bool(self._cfg.label_column))
        try:
            number_labels(labels, classes, is_train=True)
        except DataError as error:
            if self._cfg.label_column:
                raise
            logger.warning("The samples have no labels, because %s", error)
            return None
        return labels, classes

    def _needs_lists(self, labels: Sequence[ValueColumn]) -> bool:
        """A chosen column is not what folders are named by."""
        return bool(self._cfg.label_column) and not any(column.source for column in labels)

    def _no_samples(self, address: str, other: str) -> DataError:
        return no_samples(address, self._kind.name, self._kind.extensions, other)

    def _only_shards(self, location: Location) -> SampleTable | None:
        """The archives or Parquet that a manifest picks from, if the data is nothing else."""
        formats = [format_ for format_ in self._formats if isinstance(format_, ShardFormat)]

        def is_shard(name: str) -> bool:
            return any(format_.has_extension(name) for format_ in formats)

        if location.matched is None and not _has_only_shards(location, self._kind, is_shard):
            return None
        listing = self._listing(location)
        paths = [path for path in listing.claimed() if listing.claims[path] in formats]
        if not paths or any(format_.file_type == "sample" for format_ in listing.claims.values()):
            return None
        (format_, *others) = (each for each in formats if each in map(listing.claims.get, paths))
        if others:
            raise DataError(
                f"{self.address} has shards of two formats. For a manifest, pick one with a "
                f"pattern, such as *{extension_of(paths[0])}."
            )
        shards = [ShardFile(path, format_.name, "", entry=listing.files[path]) for path in paths]
        query = Query(self._query.subsets, ColumnRequest(self._kind.name), self._kind)
        return format_.table(location.store, ShardGroup(location, shards).entries(), query)


def _with_extension(table: SampleTable, name: str | None, partners: Sequence[str]) -> SampleTable:
    """Files have no columns but their extensions, such as "jpg", or "left" for a.left.png."""

    def having(extension: str) -> np.ndarray:
        end, paths = f".{extension.lower()}", map(str.lower, table.samples.paths)
        return np.fromiter(
            (p.endswith(end) or p.rpartition(".")[0].endswith(end) for p in paths), bool
        )

    def build(draft: Path) -> Contents:
        is_kept = having(name) if name else np.ones(len(table), bool)
        for partner in partners:
            if (others := is_kept & ~having(partner)).any():
                is_kept = others
        return {"rows": np.flatnonzero(is_kept)}

    index = cached_index("extension", [table.samples.index.folder, name, *partners], build)
    if not len(rows := index["rows"]):
        raise ConfigError(
            f"{table.address} has no columns but its files' extensions, and none of those is "
            f'"{name}". Set column to one, remove it, or point data at a table that has it.'
        )
    return table if len(rows) == len(table) else table.take([index.folder], rows)


def _has_only_shards(location: Location, kind: FileKind, is_shard: Callable[[str], bool]) -> bool:
    """It stops at the first loose sample or folder, so that a large folder costs nothing."""
    has_shards = False
    try:
        for entry in location.store.list(location.root) if location.is_listed else ():
            if is_litter(entry.name):
                continue
            if entry.is_folder and entry.name == "data":  # As on the Hugging Face hub.
                inner = replace(location, root=location.address("data"))
                return _has_only_shards(inner, kind, is_shard)
            if entry.is_folder or kind.has_extension(entry.name):
                return False
            has_shards |= is_shard(entry.name)
    except (OSError, RefusedError):  # A manifest needs no listing.
        return False
    return has_shards
