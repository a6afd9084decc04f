"""Columns from a publisher's files about the samples, joined to those by their files' names."""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

from taskdata.addresses import without_extension
from taskdata.corpus.cells import IndexedCells, Names, cell_in, spellings
from taskdata.corpus.formats.archive_members import key_of
from taskdata.corpus.formats.base import SPLIT, TEXT, BaseFormat, CorpusFile, Listing, Query
from taskdata.corpus.formats.label_lists import split_of_list
from taskdata.corpus.formats.surroundings import Surroundings
from taskdata.corpus.formats.transcripts import lines_in
from taskdata.corpus.probing import FileKind
from taskdata.corpus.segments import ROUNDING, StatedTimes, lasts_as_stated, stated_times
from taskdata.corpus.splits.lists import FileFinder, composed
from taskdata.corpus.splits.names import split_of
from taskdata.corpus.table_columns import TableColumns
from taskdata.errors import DataError
from taskdata.system.compression import without_suffix

#: A sample's path or name, with or without its extension, and its cells.
Annotation = tuple[str, Mapping[str, Any]]


class Annotations(BaseFormat):
    """Its samples are loose files or those in archives, to which it only adds columns."""

    turn = 10
    builds_on: ClassVar[Sequence[str]] = ("files", "archive")

    def serves(self, query: Query) -> bool:
        return query.kind is not None

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        for path in filter(self.annotates, listing.files if listing.location.is_one_file else ()):
            first = next(iter(self.annotations(listing.file(path), query.file_kind)), None)
            if first and self.only_describes(first[0], query.file_kind):
                raise DataError(
                    f"{listing.location.address(path)} does not say where its files are. Point "
                    "data at the folder that has both it and them."
                )
        return ()

    def only_describes(self, name: str, kind: FileKind) -> bool:
        """Whether a file that calls its first sample `name` is no list of paths by itself."""
        return False

    def annotates(self, path: str) -> bool:
        """Whether this may be one of its files."""
        return self.has_extension(path)

    def annotations(self, file: CorpusFile, kind: FileKind) -> Iterable[Annotation]:
        """None at all for a file that turns out not to be its own."""
        raise NotImplementedError


@dataclass(frozen=True)
class AnnotatedColumns(TableColumns):
    around: Surroundings
    kind: FileKind
    formats: Sequence[Annotations]
    #: The address of the table that the samples are from, whose own columns are known already.
    source: str

    def values(self, name: str) -> IndexedCells:
        identity = [name, *(format_.identity() for format_ in self.formats)]
        return self.around.cells(identity, partial(self._cells, name))

    def _cells(self, name: str, names: Names) -> Iterator[tuple[int, Any]]:
        """Tables repeat each other, as Common Voice's do, so a sample takes cells from only one."""
        join, done = _Join(self.around, self.kind), set[int]()
        for path, file in self._files(join):
            times: dict[int, object] = {}
            for sample, record in self._annotations(path, file):
                names.add(record)
                if (cell := cell_in(record, name)) is None:
                    continue
                stated = stated_times(record)
                for row in join.rows(path, sample, str(record.get(SPLIT) or "")):
                    if row in done:
                        continue
                    is_repeated = times.setdefault(row, repr(stated)) != repr(stated)
                    # A speaker or a class may hold for all of a clip, but not the words of a part.
                    if is_repeated or (name in spellings(TEXT) and self._is_part(row, stated)):
                        raise DataError(
                            f"{file.address} has a row for a part of {sample}. To make each part a "
                            "sample, point data at that table."
                        )
                    yield row, cell
            done.update(times)

    def _is_part(self, row: int, times: StatedTimes | None) -> bool:
        """A clip may give its times in the recording that it was cut from, and in any unit."""
        if not times or math.isnan(times.start) or ".wav" not in self.kind.extensions:
            return False
        frames, rate = [*self.around.samples.contents["headers"][row].tolist(), 0, 0][:2]
        if not rate:
            return False
        whole = frames / rate
        readings = [(times.start / unit, times.length / unit) for unit in (1, 1000, rate)]
        if any(lasts_as_stated(whole, length) for _, length in readings):
            return False
        if math.isnan(times.length):
            return 0 < times.start < whole
        return any(
            length >= ROUNDING / 2 and start + length <= whole + ROUNDING
            for start, length in readings
        )

    def _files(self, join: _Join) -> Iterator[tuple[str, CorpusFile]]:
        for path in filter(partial(self._may_annotate, join), self.around.loose):
            file = self.around.open(path)
            if file.address != self.source and not _is_fairseqs(file):
                yield path, file
        for shard in self.around.shards():
            for path in filter(partial(self._may_annotate, join), shard.members):
                yield path, shard.open(shard.members[path][-1])

    def _may_annotate(self, join: _Join, path: str) -> bool:
        return any(f.annotates(path) for f in self.formats) and key_of(path) not in join.keys

    def _annotations(self, path: str, file: CorpusFile) -> Iterator[Annotation]:
        """Those of the first format that finds any."""
        for format_ in (format_ for format_ in self.formats if format_.annotates(path)):
            if first := next(found := iter(format_.annotations(file, self.kind)), None):
                yield first
                yield from found
                return


def _is_fairseqs(file: CorpusFile) -> bool:
    """Below its root, it looks like a list of paths and labels."""
    if not without_suffix(file.address).endswith(".tsv"):
        return False
    lines = [line.text.strip() for line in itertools.islice(lines_in(file), 2)]
    return len(lines) == 2 and "\t" not in lines[0] and lines[1].rpartition("\t")[2].isdigit()


class _Join:
    def __init__(self, around: Surroundings, kind: FileKind) -> None:
        self._around, self._is_sample = around, kind.has_extension

    def rows(self, table: str, name: str, split: str) -> list[int]:
        """Those that `name` means in the file `table`. Two splits may have files of one name."""
        name = composed(name).removeprefix(f"{self._around.location.root.rstrip('/')}/")
        for folder in (posixpath.dirname(table), ""):
            if (path := posixpath.normpath(posixpath.join(folder, name))) in self._rows:
                return self._rows[path]
        own = split_of(f"{split}/") or split_of_list(table)
        found = [
            path
            for path in self._find([name])
            if not own or split_of_list(f"{posixpath.dirname(path)}/") in (None, own)
        ]
        is_clear = len({*map(without_extension, found)}) == 1
        return [row for path in found for row in self._rows[path]] if is_clear else []

    @cached_property
    def keys(self) -> set[str]:
        """A file that has one of these is a partner of one sample."""
        return set(map(key_of, self._rows))

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        """The files of the other splits have none."""
        around = self._around
        rows: dict[str, list[int]] = {composed(p): [] for p in around.loose if self._is_sample(p)}
        for row in range(len(around.samples)):
            rows.setdefault(composed(around.path_of(row)), []).append(row)
        return rows

    @cached_property
    def _find(self) -> Callable[[Sequence[str]], list[str]]:
        return FileFinder(self._rows, self._is_sample).find
