"""The table of a list whose rows name files: a manifest, or what a `Format` gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from taskdata.addresses import below, parent
from taskdata.corpus import segments, unopened
from taskdata.corpus.arrays import NumbersWriter, each_number, taken
from taskdata.corpus.cells import CellsWriter
from taskdata.corpus.columns import Contents, Strings, StringsWriter, ValueColumn
from taskdata.corpus.file_cells import Reference, Stamp, pack_files
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import SPLIT, CorpusFile, Query
from taskdata.corpus.formats.listed_rows import (
    CHANNELS,
    LINE,
    RANGES,
    TIMES,
    ListedBlock,
    ListedRow,
    ListWriter,
    WantedColumn,
    in_blocks,
)
from taskdata.corpus.formats.path_finding import (
    ROWS_TRIED,
    Completion,
    LooseFiles,
    PackedFiles,
    are_as_written,
    is_elsewhere,
)
from taskdata.corpus.index import Index, ReadByRow, cached_index
from taskdata.corpus.probing import FileKind
from taskdata.corpus.refusals import refusal_in
from taskdata.corpus.splits.names import TRAIN, split_of
from taskdata.corpus.table import LABEL, SampleTable, index_files, probe_files
from taskdata.corpus.table_columns import TableColumns
from taskdata.errors import DataError
from taskdata.storage.secrets import SignedRows, redacted_row
from taskdata.storage.store import Store

#: The name of the column whose cells a list's index holds too, if there is one.
INDEXED_COLUMN = "indexed_column"


class FileList(ABC):
    """It is pickled for workers, which read its rows' secrets from it."""

    file: CorpusFile
    #: Whether its times are known to be those of segments, and not to describe whole files.
    has_segments: ClassVar[bool] = False
    #: Whether `blocks` fills the column that it is given.
    has_cells: ClassVar[bool] = False

    @property
    def address(self) -> str:
        return self.file.address

    @property
    def folder(self) -> str:
        return parent(self.address)

    def keeps_archive_order(self) -> bool:
        """Whether files that are in shards come in their order there, and not in the list's."""
        return False

    @abstractmethod
    def identity(self) -> list[object]:
        """Changes when its rows may."""

    @abstractmethod
    def rows(self, is_file: Callable[[str], bool] | None = None) -> Iterator[ListedRow]:
        """`is_file` tells a title from a first row whose path has no extension."""

    def blocks(
        self, is_file: Callable[[str], bool] | None = None, column: WantedColumn | None = None
    ) -> Iterator[ListedBlock]:
        """The same rows. A list that can give them faster in this way does."""
        return in_blocks(self.rows(is_file))

    def place_of(self, line: int) -> str:
        return f"{self.address}:{line}"

    def written_paths(self) -> Iterator[str]:
        return (row.file.path for row in self.rows())


def listed_table(
    listed: FileList, title: str, store: Store, root: str, query: Query, packed: SampleTable | None
) -> tuple[SampleTable, Index]:
    """With the index of its cells. Its files are below `root`, or among those `packed`."""
    columns: Sequence[TableColumns] = ()
    if packed is None:
        files = _index(listed, store, root, query)
        index = files.index
    else:
        build = partial(_pick, listed, packed.samples, query.file_kind)
        index = cached_index("picked", [packed.samples.index.folder, *listed.identity()], build)
        picked = replace(packed, values={}).take([index.folder], index["rows"])
        files, columns = picked.samples, picked.columns
    place_of = partial(_place_of, listed, index)

    def times(draft: Path) -> Contents:
        is_sound = ".wav" in query.file_kind.extensions
        seconds = segments.seconds_of(
            index[TIMES], files, is_sound, listed.address, listed.has_segments
        )
        return {} if seconds is None else {"seconds": seconds}

    if TIMES in index and "seconds" in (found := cached_index("times", [index.folder], times)):
        files = files.with_times([found.folder], found["seconds"], index.arrays.get(CHANNELS))
    given = (name for name in (LABEL, SPLIT) if f"{name}.codes" in index)
    values = {name: ValueColumn.stored(index, name, listed.address, place_of) for name in given}
    table = SampleTable(listed.address, title, files, values, columns=columns)
    return table, index


def _index(listed: FileList, store: Store, root: str, query: Query) -> FileColumn:
    name, kind = query.sample.role, query.file_kind
    store = store.with_rows(SignedRows(listed.address, listed.identity(), listed.written_paths))

    def build() -> Contents:
        packed, cells = _read(listed, store, root, query)
        paths, ranges = Strings(packed), cells.pop(RANGES, None)
        cells[LINE] = ReadByRow(cells[LINE])

        def probe(rows: np.ndarray | None = None) -> Contents:
            chosen = iter(paths) if rows is None else paths.at(rows)
            files = map(Reference, chosen) if ranges is None else _in_ranges(chosen, ranges)
            count = len(paths if rows is None else rows)
            return probe_files(store, root, files, kind, count, may_repeat=TIMES in cells)

        if kind.takes_durations and TIMES in cells and ranges is None:
            said = cells[TIMES], cells.get(CHANNELS), listed.has_segments
            if stated := unopened.from_durations(listed.address, paths, *said, probe):
                rest = {key: own for key, own in cells.items() if key not in (TIMES, CHANNELS)}
                return pack_files(name, packed | stated) | rest
        _require_a_file(listed, store, root, paths)
        return pack_files(name, probe()) | cells

    files = index_files(store, root, [*listed.identity(), kind.takes_durations], kind, build)
    files.durations_stated_by = listed.address if "slack" in files.contents else None
    return files


def _read(listed: FileList, store: Store, root: str, query: Query) -> tuple[Contents, Contents]:
    """Its files' whole paths as the store spells them, and its other cells."""
    loose, paths, cells = LooseFiles(store, root, query.file_kind), StringsWriter(), ListWriter()
    column = (
        WantedColumn(query.expected, CellsWriter()) if query.expected and listed.has_cells else None
    )

    def found(line: int, path: str) -> str:
        if is_elsewhere(path, root):
            raise DataError(
                f"{listed.place_of(line)} lists {path}, but data is {root}. Point data at that "
                "URL's server."
            )
        return path

    for block, completions in _with_completions(listed.blocks(loose.has, column), listed, loose):
        cells.add(block)
        if all(are_as_written(block.paths, own, root) for own in set(completions.values())):
            paths.extend(block.paths)
            continue
        whole = list(map(found, block.lines.tolist(), _completed(block, completions)))
        odd = [path for path in whole if not path.isascii()]
        spelt = dict(zip(odd, store.each(loose.spelt, odd), strict=True))
        paths.extend(Strings.of(map(spelt.get, whole, whole)))
    packed = paths.pack()
    also = (
        {INDEXED_COLUMN: column.name, **column.writer.pack(len(packed["ends"]))} if column else {}
    )
    return packed, cells.pack() | also


def _in_ranges(paths: Iterator[str], ranges: np.ndarray) -> Iterator[Reference]:
    for path, (start, length) in zip(paths, each_number(ranges), strict=True):
        yield Reference(path, start, None if length < 0 else length)


def _require_a_file(listed: FileList, store: Store, root: str, paths: Strings) -> None:
    def has_bytes(path: str) -> bool:
        return Stamp.of(store, store.look_up(below(root, path))).size > 0

    if paths and not has_bytes(paths[0]) and not any(store.each(has_bytes, paths)):
        raise refusal_in(paths[0]) or DataError(
            f"None of the files in {listed.address} exists, such as {below(root, paths[0])}. "
            "Point data at the folder that its paths start from."
        )


def _pick(listed: FileList, files: FileColumn, kind: FileKind, draft: Path) -> Contents:
    packed, cells, picked = PackedFiles(files, kind), ListWriter(), NumbersWriter("q")
    missing, example = 0, ""
    for block, completions in _with_completions(listed.blocks(), listed, packed):
        cells.add(block)
        places = _completed(block, completions), block.splits.each(), block.shards.each()
        for path, split, shard in zip(*places, strict=True):
            if (found := packed.row_of(path, _split_named(split, listed.address), shard)) is None:
                missing, example = missing + 1, example or path
            else:
                picked.append(found)
    if missing:
        usual = f" Its paths look like {files.paths[0]}." if len(files) else ""
        raise DataError(
            f"{listed.address} lists {missing:,} files that are not in {files.root}, such as "
            f"{example}.{usual}"
        )
    rows, contents = picked.pack(), cells.pack()
    if listed.keeps_archive_order():
        order = rows.argsort(kind="stable")
        by_row = (f"{LABEL}.codes", f"{SPLIT}.codes", LINE, TIMES, CHANNELS)
        rows = rows[order]
        contents |= {name: taken(contents[name], order) for name in by_row if name in contents}
    return {"rows": rows, **contents}


def _with_completions(
    blocks: Iterable[ListedBlock], listed: FileList, files: LooseFiles | PackedFiles
) -> Iterator[tuple[ListedBlock, dict[int, Completion]]]:
    """By the code of each of a block's splits. A split's first rows say what its paths lack."""
    known: dict[str, Completion] = {}
    for block in blocks:
        splits = [_split_named(cell, listed.address) for cell in block.splits.texts]
        used = np.flatnonzero(np.bincount(block.splits.codes)).tolist()
        for split in (splits[code] for code in used if splits[code] not in known):
            rows = np.flatnonzero((np.array(splits) == split)[block.splits.codes])[:ROWS_TRIED]
            paths = [redacted_row(block.paths[row]) for row in rows]
            known[split] = files.completion(paths, split, listed.address)
        yield block, {code: known[splits[code]] for code in used}


def _completed(block: ListedBlock, completions: Mapping[int, Completion]) -> Iterator[str]:
    """Each row's whole path, which has no secret."""
    for path, code in zip(block.paths, block.splits.codes.tolist(), strict=True):
        yield completions[code].of(redacted_row(path))


@lru_cache(256)
def _split_named(cell: str, address: str) -> str:
    """By a row's cell, or else by the name of its list or of that one's folder."""
    folder, name = address.split("/")[-2:]
    return split_of(f"{cell}/") or split_of(name) or split_of(f"{folder}/") or TRAIN


def _place_of(listed: FileList, index: Index, row: int) -> str:
    return listed.place_of(index[LINE].item(row))
