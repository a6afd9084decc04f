"""The rows of a Parquet or Arrow table that have only the paths of their files.

Beside loose files, such a table may be the list of the samples, or may merely describe some.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from taskdata.addresses import is_absolute
from taskdata.corpus.formats.base import (
    SPLIT,
    BaseFormat,
    ColumnRequest,
    CorpusFile,
    Listing,
    Query,
    ShardFile,
    ShardGroup,
)
from taskdata.corpus.formats.columnar.reader import ColumnarFile
from taskdata.corpus.formats.rows import Format
from taskdata.corpus.locations import Location
from taskdata.corpus.segments import time_columns
from taskdata.corpus.splits.layout import Layout
from taskdata.corpus.splits.lists import (
    SPLIT_COLUMNS,
    FileFinder,
    find_header,
    lists_among,
    rows_of,
)
from taskdata.corpus.splits.names import (
    HELD_OUT,
    TRAIN,
    first_plain_split,
    plain_split_of,
    split_of,
    splits_in,
)
from taskdata.corpus.table import LABEL, Row, SampleTable
from taskdata.errors import DataError


class PathTables(Format):
    """It works for the format that has claimed the tables, since a table may have both kinds."""

    def __init__(self, owner: BaseFormat, reader: type[ColumnarFile], query: Query) -> None:
        super().__init__(owner.cfg)
        self._owner, self._reader, self._query = owner, reader, query
        self._column = query.sample.name or query.sample.role
        self._lists: list[str] = []

    def __str__(self) -> str:
        return str(self._owner)

    def rows(self, file: CorpusFile) -> Iterator[Row]:
        folder, _, name = file.address.rpartition("/")
        with self._reader.open(file) as table:
            split = table.first_named(SPLIT_COLUMNS)
            keys = {self._query.label.name or LABEL: table.label_column(self._query.label)}
            times = {column: column for column in time_columns(tuple(table.names)).values()}
            others = {key: own for key, own in (times | keys | {SPLIT: split}).items() if own}
            is_shared = not split and not splits_in(name)
            for cell in table.files(table.file_column(self._query), [*others.values()]):
                if cell.is_only_path:
                    texts = (None if value is None else str(value) for value in cell.others)
                    row = dict(zip(others, texts, strict=True))
                    if is_shared:  # One table may serve the folders of all splits.
                        below = posixpath.dirname(cell.path.removeprefix(f"{folder}/"))
                        row[SPLIT] = _split_of_folder(below)
                    yield {**row, self._column: cell.path}

    def records(self, file: CorpusFile, anchor: ColumnRequest, wanted: str) -> Iterator[Row]:
        with self._reader.open(file) as table:
            are_own = (cell.is_only_path for cell in table.files(table.file_column(self._query)))
            yield from itertools.compress(self._owner.records(file, anchor, wanted), are_own)

    def lists_in(self, listing: Listing, query: Query) -> list[str]:
        return self._lists

    def table(self, location: Location, shard: ShardFile) -> SampleTable:
        """Of a shard that has such rows."""
        group = ShardGroup(location, [shard])
        (table,), (entry,) = self.tables(group, self._query).tables, group.entries()
        if not (labels := table.values.get(LABEL)):
            return table
        names = self._owner.class_names(CorpusFile.of(location.store, entry), self._query.label)
        return replace(table, values={**table.values, LABEL: labels._replace(class_names=names)})

    def claim_among(
        self, listing: Listing, tables: Sequence[str], linking: Callable[[], list[str]]
    ) -> list[str]:
        """Those of `tables`, whose paths are mere strings, that are lists of the samples.

        `linking` gives the tables that are claimed anyhow, and have a path in place of some bytes.
        """
        loose = [path for path, format_ in listing.claims.items() if format_.file_type == "sample"]
        if not loose:
            own = list(tables) if self._query.sample.name or not listing.claims else []
            # Their paths may lead into the archives beside them.
            self._lists = [*own, *linking()] if listing.claims else []
            self.claim(listing, self._query)
            return own
        tables = [
            t for t in tables if self._query.sample.name or not self._repeats_files(listing, t)
        ]
        if not (candidates := [*tables, *linking()]):
            return []
        layout = Layout("", lambda name: not self._owner.has_extension(name), is_settled=True)
        parts = [part for part in layout.parts([*loose, *candidates]) if part.is_named]
        splits = {path: part.split for part in parts for path in part.files}
        finder = FileFinder(loose, lambda name: True)
        named = {table: self._named(listing, table, finder, splits) for table in candidates}
        lists = {*candidates} - {*tables}
        lists.update(t for t in tables if self._gives_splits(listing, t, named[t], splits))
        taken = {path for table in lists for path in named[table]}
        labelling = [
            table
            for table in tables
            if taken.isdisjoint(named[table]) and self._labels(listing, table, named[table], splits)
        ]
        if labelling and not _has_held_out_list(listing, loose):
            is_whole = taken.union(*map(named.__getitem__, labelling)) >= {*loose}
            lists.update(t for t in labelling if is_whole or self._is_meant_as_list(t))
        listing.stand_for(path for table in lists for path in named[table])
        # What no list of its split names is no sample. Unclaimed, it is reported as left out.
        covered = {splits.get(table) for table in lists}
        for path in filter(listing.claims.__contains__, loose):
            if None in covered or (splits.get(path) or TRAIN) in covered:
                del listing.claims[path]
        return [table for table in tables if table in lists]

    def _repeats_files(self, listing: Listing, table: str) -> bool:
        """Its rows are then boxes or questions, unless they are stretches of time."""
        with self._reader.open(listing.file(table)) as opened:
            paths = filter(None, opened.cells(opened.file_column(self._query)))
            hashes = np.fromiter(map(hash, paths), np.int64)
            return len(np.unique(hashes)) < len(hashes) and not time_columns(tuple(opened.names))

    def _named(
        self, listing: Listing, table: str, finder: FileFinder, splits: Mapping[str, str | None]
    ) -> set[str]:
        """The loose files that it names."""
        named, folder = set[str](), posixpath.dirname(table)
        with self._reader.open(listing.file(table)) as opened:
            for cell in opened.files(opened.file_column(self._query)):
                if cell.is_only_path and cell.path.strip():
                    found = finder.find([posixpath.normpath(posixpath.join(folder, cell.path))])
                    # A bare name may be in the folder of each split.
                    named.update(
                        p for p in found if len(found) == 1 or splits.get(p) == splits.get(table)
                    )
        return named

    def _gives_splits(
        self, listing: Listing, table: str, named: Collection[str], splits: Mapping[str, str | None]
    ) -> bool:
        """Whether the user has asked for it, or held-out files would be trained on without it."""
        with self._reader.open(listing.file(table)) as opened:
            has_column = bool(opened.first_named(SPLIT_COLUMNS))
        split = splits.get(table)
        moves_files = any(has_column or (split and splits.get(p) != split) for p in named)
        return moves_files or bool(self._query.sample.name)

    def _labels(
        self, listing: Listing, table: str, named: Collection[str], splits: Mapping[str, str | None]
    ) -> bool:
        """Whether it has labels for loose files, and would keep them in their splits."""
        with self._reader.open(listing.file(table)) as opened:
            if not named or (self._query.label.name or LABEL) not in opened.names:
                return False
            first = next(filter(None, opened.cells(opened.file_column(self._query))))
        folder, root = posixpath.dirname(table), listing.location.root
        first = first.removeprefix(f"{root}/")
        is_found = posixpath.normpath(posixpath.join(folder, first)) in named
        # A split's paths may start from its folder.
        return bool(is_found or (splits.get(table) and not is_absolute(first))) and all(
            _split_of_folder(posixpath.dirname(path.removeprefix(f"{folder}/"))) == splits[path]
            for path in named
            if splits.get(path) in HELD_OUT and splits[path] != splits.get(table)
        )

    def _is_meant_as_list(self, table: str) -> bool:
        name = posixpath.basename(table)
        return bool(self._query.label.name or plain_split_of(name) or name.startswith("metadata."))


@lru_cache
def _split_of_folder(folder: str) -> str | None:
    """By its topmost step that is plainly named for one. /home/dev is not the corpus's to name."""
    return None if is_absolute(folder) else first_plain_split(folder.split("/"))


def _has_held_out_list(listing: Listing, loose: Collection[str]) -> bool:
    """Such a list holds out loose files only, and not the rows that stand for them."""
    others = (path for path in listing.unclaimed() if not path.endswith(".parquet"))
    for path, opener in listing.location.openers(lists_among(others, loose)).items():
        with suppress(DataError):  # It is no text, so it says nothing of splits.
            is_named = split_of(posixpath.basename(path)) in HELD_OUT
            if is_named or find_header(rows_of(path, opener), SPLIT_COLUMNS)[1]:
                return True
    return False
