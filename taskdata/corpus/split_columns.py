"""Any columns of one split, row for row, for samples that have several fields."""

from __future__ import annotations

import bisect
import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskdata import keys
from taskdata.addresses import scheme_of
from taskdata.corpus.arrays import NumbersWriter
from taskdata.corpus.broken_lines import require_few
from taskdata.corpus.cells import IndexedCells
from taskdata.corpus.classes import NO_CLASS, Classes, find_classes, number_labels
from taskdata.corpus.columns import Contents, ValueColumn, ValuesWriter, prefixed
from taskdata.corpus.config import CorpusConfig, FileConfig, TextCorpusConfig
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.file_corpus import FileCorpus, FileSplit
from taskdata.corpus.formats.annotations import AnnotatedColumns
from taskdata.corpus.formats.base import TEXT, BaseFormat, ColumnRequest
from taskdata.corpus.formats.partners import PartnerColumns
from taskdata.corpus.index import cached_index
from taskdata.corpus.probing import FileKind
from taskdata.corpus.split_files import SplitFiles
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import LABEL, SampleTable
from taskdata.corpus.table_columns import TableColumns
from taskdata.corpus.text_corpus import TextCorpus, TextTable, raw_tables, row_in
from taskdata.errors import ConfigError, DataError
from taskdata.storage.store import Store
from taskdata.system.text import BrokenLine

#: The roles by which formats know their files, under whatever name a table has them.
MEDIA = ("audio", "image")
_NAMES_SHOWN = 30
_ITEM = r"""-?\d+|'[^']*'|"[^"]*\""""
#: As JSON spells a list of numbers, and pandas any list in a CSV file.
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})(?:[,\s]+(?:{_ITEM}))*\s*)?\]")


class SplitValues:
    """One column of values, by a sample's id. It is mapped, and pickled as its indexes' paths.

    Numbers are spelt out, and a list of numbers is one value, in JSON.
    """

    def __init__(self, parts: Sequence[IndexedCells]) -> None:
        self._parts = parts
        self._firsts = list(itertools.accumulate(map(len, parts), initial=0))
        #: Changes when a value does, but not when the corpus moves.
        self.fingerprint = keys.digest(*(part.index.facts["fingerprint"] for part in parts))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> tuple[str, ...]:
        """A row's values: none if its cell is missing or null, and several for five captions."""
        place = bisect.bisect(self._firsts, index) - 1
        return self._parts[place][index - self._firsts[place]]

    def missing_ids(self) -> np.ndarray:
        """The rows that have no value."""
        starts = zip(self._firsts, self._parts, strict=False)
        return np.concatenate([first + part.missing_rows() for first, part in starts])


class SplitLabels(NamedTuple):
    #: Each row's, as `number_labels` gives them.
    numbers: np.ndarray
    classes: Classes
    #: Where some rows have several labels: a row's go from its bound to the next.
    bounds: np.ndarray | None = None


class _Part(NamedTuple):
    """One of a split's tables."""

    address: str
    rows: int
    sources: Sequence[TableColumns]
    place_of: Callable[[int], str]
    skipped: Sequence[BrokenLine] = ()

    def values(self, name: str) -> tuple[IndexedCells, TableColumns]:
        """From the first source that has any."""
        for source in self.sources:
            if not (cells := source.values(name)).is_blank:
                break
        return cells, source

    def files(self, name: str, kind: FileKind) -> FileColumn | None:
        found = (source.files(name, kind) for source in self.sources)
        return next((files for files in found if files is not None), None)

    def labels(self, name: str, separator: str | None) -> tuple[ValueColumn, np.ndarray]:
        """All rows' end to end, and where each row's end. A row with none is in no class."""
        cells, source = self.values(name)

        def build(draft: Path) -> Contents:
            labels, ends, count = ValuesWriter(), NumbersWriter("q"), 0
            for row in map(cells.__getitem__, range(self.rows)):
                texts = [text for value in row for text in _labels_in(value, separator)]
                for text in texts or [str(NO_CLASS)]:
                    labels.append(text)
                    count += 1
                ends.append(count)
            return {**prefixed(LABEL, labels.pack()), "ends": ends.pack()}

        index = cached_index("labels", [cells.index.folder, separator], build)

        def place_of(label: int) -> str:
            return self.place_of(int(np.searchsorted(index["ends"], label, "right")))

        stated = source.class_names(name)
        return ValueColumn.stored(index, LABEL, self.address, place_of, stated), index["ends"]


class SplitColumns:
    """The column `anchor` says what the rows are. It has files of `kind`, or else text."""

    address: str
    summary: Summary
    #: The lines of a table of text that were left out, and so have no id.
    skipped: Sequence[BrokenLine] = ()

    def __init__(
        self,
        cfg: FileConfig,
        split: str,
        anchor: ColumnRequest,
        kind: FileKind | None,
        own_formats: Sequence[BaseFormat] = (),
        other_files: Sequence[str] = (),
        max_broken_lines: int | None = None,
    ) -> None:
        """`other_files` are the columns of other fields, whose files of `kind` are no rows."""
        self._max_broken_lines = max_broken_lines
        is_usual = anchor.name in (None, anchor.role)
        kind = kind and _in_role(kind, anchor)
        self._cfg, self._kind = cfg, kind
        self._chosen = cfg.column if is_usual else anchor.name
        self._anchor = self._chosen or anchor.role
        self._corpus: FileCorpus | None = None
        if kind:
            partners = [name for name in other_files if name not in (self._anchor, kind.name)]
            cfg = replace(cfg, column=self._chosen)
            self._corpus = FileCorpus(cfg, split, kind, own_formats, partners, TEXT)
            train, found = self._corpus.splits()
            self._train, self._parts = (list(map(_of_files, s.tables)) for s in (train, found))
            self._samples = SplitFiles([table.samples for table in found.tables])
            self.address, self.summary = self._corpus.address, found.summary
        else:
            self._open_text(split)
        self._firsts = list(itertools.accumulate((part.rows for part in self._parts), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def files(self, column: ColumnRequest, kind: FileKind) -> FileSplit:
        """It has no labels. A row that lacks its file is a broken one."""
        name, kind = column.name or column.role, _in_role(kind, column)
        tables = []
        for part, files in zip(self._parts, self._files(name, kind), strict=True):
            if files is None:
                raise self._no_column(f'{kind.name} files in a column "{name}"', name, [part])
            tables.append(SampleTable(part.address, "", files))
        joined = SplitFiles([table.samples for table in tables])
        return FileSplit(tables, joined, None, Classes(), self.summary, self.address)

    def has_files(self, column: ColumnRequest, kind: FileKind) -> bool:
        """Whether its cells are such files, and not values: arrays may be either."""
        return any(files is not None for files in self._files(column.name or column.role, kind))

    def values(self, column: ColumnRequest) -> SplitValues:
        name = column.name or column.role
        parts = self._readable(name)
        if all(cells.is_blank for cells in parts):
            raise self._no_column(f'column "{name}"', name, self._parts)
        return SplitValues(parts)

    def labels(self, column: ColumnRequest, separator: str | None = None) -> SplitLabels:
        """A class has its number in the train split."""
        name = column.name or column.role
        if name == LABEL and self._corpus and not separator and not self._has_lists(name):
            opened = self._corpus.open(has_class_folders=True)
            if opened.classes:
                numbers = opened.labels
                unlabelled = np.broadcast_to(np.int64(NO_CLASS), len(self))
                return SplitLabels(unlabelled if numbers is None else numbers, opened.classes)
        name = (name == LABEL and self._cfg.label_column) or name
        self._readable(name)
        # Data that is only evaluated need not have a train split.
        basis = [part.labels(name, separator)[0] for part in self._train or self._parts]
        if not (classes := find_classes(basis, self._cfg.exact_labels, is_chosen=True)):
            raise self._no_column(f'column "{name}"', name, self._train or self._parts)
        own, ends = zip(*(part.labels(name, separator) for part in self._parts), strict=True)
        numbers = number_labels(own, classes, is_train=False)
        counts = np.concatenate([np.diff(each, prepend=0) for each in ends])
        bounds = np.concatenate([[0], np.cumsum(counts)])
        numbers = np.full(bounds[-1], NO_CLASS) if numbers is None else numbers
        has_lists = separator or self._has_lists(name)
        return (
            SplitLabels(numbers, classes, bounds)
            if has_lists
            else SplitLabels(numbers[bounds[:-1]], classes)
        )

    def _has_lists(self, name: str) -> bool:
        """Whether a row of the train split has several labels."""
        ends = (part.labels(name, None)[1] for part in self._train or self._parts)
        return any(each[-1] > len(each) for each in ends if len(each))

    def side_keys(self) -> np.ndarray:
        """For `valid_fraction`. A text's follows from its words, so its copies are on one side."""
        if self._kind:
            return self._samples.side_keys()
        texts = self.values(ColumnRequest(TEXT, self._anchor))

        def build(draft: Path) -> Contents:
            words = (" ".join(" ".join(texts[row]).split()).encode() for row in range(len(self)))
            return {"keys": np.fromiter(map(zlib.crc32, words), np.uint64, len(self))}

        return cached_index("sides", [texts.fingerprint], build)["keys"]

    def place_of(self, index: int) -> str:
        """Where a person would find a row."""
        place = bisect.bisect(self._firsts, index) - 1
        return self._parts[place].place_of(index - self._firsts[place])

    def _open_text(self, split: str) -> None:
        shared = {key.name: getattr(self._cfg, key.name) for key in fields(CorpusConfig)}
        cfg = TextCorpusConfig(**shared, text_column=self._chosen)
        if self._cfg.manifest:
            raise ConfigError("manifest lists files, but no field has any. Give it as data.")
        corpus = TextCorpus(cfg, self._max_broken_lines, takes_binarised=False)
        found, train = corpus.open(split), corpus.find(cfg.subsets_for(cfg.train_split))
        stores = [location.store for location in corpus.locations]
        self._train, self._parts = (
            [_of_text(table, stores) for table in raw_tables(own)] for own in (train, found)
        )
        self.skipped = [line for part in self._parts for line in part.skipped]
        self.address, self.summary = corpus.address, found.summary

    def _readable(self, name: str) -> list[IndexedCells]:
        """Where errors are skipped, a row whose cell cannot be read is one that lacks it."""
        found = [part.values(name) for part in self._parts]
        parts, others = [cells for cells, _ in found], self.summary.other_files
        if others and any(isinstance(own, AnnotatedColumns | PartnerColumns) for _, own in found):
            self.summary = replace(self.summary, other_files=[], beside=others)  # Not left out.
        if self._max_broken_lines is None:
            require_few([line for cells in parts for line in cells.broken_lines], None)
        return parts

    def _files(self, name: str, kind: FileKind) -> Sequence[FileColumn | None]:
        own = self._kind  # Another field's probe gives other headers for the same files.
        if own and (kind.name, kind.identity(), name) == (own.name, own.identity(), self._anchor):
            return self._samples.columns
        return [part.files(name, kind) for part in self._parts]

    def _no_column(self, what: str, name: str, parts: Sequence[_Part]) -> DataError:
        """Reading a column is what finds the others."""
        indexes = (source.values(name).index for part in parts for source in part.sources)
        names = dict.fromkeys(own[:40] for index in indexes for own in index.facts["names"])
        # The samples' own extension is no column to choose.
        kind = self._kind
        others = [n for n in names if n != name and not (kind and kind.has_extension(f"a.{n}"))]
        if name in names and "files" in what:
            advice = "If a table has their paths, point data at that table."
        elif others:
            advice = f"Set column to one that it has: {', '.join(others[:_NAMES_SHOWN])}."
        else:
            advice = "Point data at a folder that has both the files and what describes them."
        return DataError(f"{self.address} has no {what}. {advice}")


def _in_role(kind: FileKind, column: ColumnRequest) -> FileKind:
    return kind._replace(name=column.role) if column.role in MEDIA else kind


def _labels_in(value: str, separator: str | None) -> list[str]:
    if _WRITTEN_LIST.fullmatch(value := value.strip()):
        return [item.strip("'\"") for item in re.findall(_ITEM, value)]
    return list(filter(None, map(str.strip, value.split(separator) if separator else [value])))


def _of_files(table: SampleTable) -> _Part:
    return _Part(table.address, len(table), table.columns, table.samples.address)


def _of_text(table: TextTable, stores: Sequence[Store]) -> _Part:
    store = next((own for own in stores if scheme_of(own.root) == scheme_of(table.address)), None)
    count, columns, skipped = table.columns(store or stores[0])
    return _Part(table.address, count, [columns], partial(row_in, table.address), skipped)
