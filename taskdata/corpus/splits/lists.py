"""Splits that a table gives in a column, or that a publisher's lists give beside the samples.

Such lists come in every shape, so only the names of files are looked for in them.
"""

from __future__ import annotations

import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from taskdata.addresses import extension_of, without_extension
from taskdata.corpus.classes import plain
from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.delimited import OPENING_LINES, loose_cells, numbered_lines, table_reader
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.splits.layout import SplitPart
from taskdata.corpus.splits.names import (
    HELD_OUT,
    SPLIT_OF_WORD,
    TEST,
    TRAIN,
    VALID,
    split_of,
    splits_in,
)
from taskdata.corpus.splits.subsets import EVERYTHING, SplitContext, Subsets, names_in, select
from taskdata.corpus.summary import Summary
from taskdata.errors import ConfigError, DataError, OutageError, import_extra, reading, summarise
from taskdata.system.compression import unpacked, without_suffix
from taskdata.system.git_lfs import PointerError, refuse_pointer
from taskdata.system.text import MAX_LINE_CHARACTERS

SPLIT_COLUMNS = ("split", "subset", "partition", "set")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_EXTENSIONS = (".txt", ".lst", ".list", ".json", *_TABLES)
_MOST_TABLES = 20
_JSON_ESCAPES = re.compile(r"(?:\\[\\/]|\\u[0-9a-fA-F]{4})+")
_HEAD_BYTES = 1 << 16
_RECORDS = re.compile(rb"[^\[{]{0,9}(?:\[\s*\{|\{[^\n]*\}\s*\n\s*\{)")
_ONE_RECORD = re.compile(rb"[^\[{]{0,9}\{[^\n]*\}\s*")
_WAYS_OUT = "Give manifest a list for each {split}, or take every file with train_subset=."


@dataclass(frozen=True)
class SplitRows:
    """The rows of a table that have one of `values` in its column of splits."""

    column: Index
    values: list[str]
    summary: Summary

    @property
    def identity(self) -> list[object]:
        return [self.column.folder, *self.values]

    def mask(self) -> np.ndarray:
        return ValueColumn.stored(self.column, "split").is_one_of({*self.values}.__contains__)


def split_rows(
    identity: Sequence[object],
    cells_of: Callable[[str], Iterable[str]],
    subsets: Subsets,
    context: SplitContext,
) -> SplitRows | None:
    """Of a table that its name leaves in training. None if it holds out no row.

    `cells_of` raises `DataError` for a column that the table lacks.
    """

    def build(draft: Path) -> Contents:
        name = next((name for name in SPLIT_COLUMNS if _has_column(cells_of, name)), None)
        return prefixed("split", pack_values(map(str.strip, cells_of(name)) if name else ()))

    if EVERYTHING in names_in(subsets.train or TRAIN):
        return None
    column = cached_index("splits", identity, build)
    values = list(ValueColumn.stored(column, "split").texts)
    if not any(split_of(f"{value}/") in HELD_OUT for value in values):
        return None
    # The train subset's name has picked the table, and does not pick rows too.
    inner = subsets._replace(train=subsets.train and TRAIN)
    inner = inner._replace(wanted=TRAIN) if subsets.is_train else inner
    context = context._replace(is_asked_for=context.is_asked_for or subsets.train is not None)
    return SplitRows(column, *values_of(values, inner, context))


def values_of(
    values: Iterable[str], subsets: Subsets, context: SplitContext
) -> tuple[list[str], Summary]:
    """Those that the wanted subset means. They stand beside each other as folders would."""
    paths = {f"{value.replace('/', ' ') or 'none'}/rows": value for value in values}
    selection = select(list(paths), subsets, context, lambda path: True)
    summary = Summary.of(selection, context.address.rpartition("/")[2])
    return [paths[path] for path in selection.files()], summary


def _has_column(cells_of: Callable[[str], Iterable[str]], name: str) -> bool:
    try:
        return next(iter(cells_of(name)), None) is not None
    except (ConfigError, OutageError):
        raise
    except DataError:  # If the table itself is at fault, reading its samples says so.
        return False


#: How to open each list, by its path.
Lists = Mapping[str, Callable[[], BinaryIO]]


def lists_among(others: Iterable[str], samples: Iterable[str]) -> list[str]:
    """Those that are named for a split, and the topmost tables, which may have a column for it."""
    named, tables = [], []
    for path in others:
        name = path.rpartition("/")[2]
        extension = extension_of(without_suffix(name))
        if extension in _EXTENSIONS and splits_in(name):
            named.append(path)
        elif extension in (*_TABLES, ".json"):
            tables.append(path)
    stems = set(map(without_extension, samples)) if named or tables else set()
    # test_01.txt beside test_01.jpg is a caption.
    named, tables = (
        [p for p in kind if without_extension(p) not in stems] for kind in (named, tables)
    )
    tables.sort(key=lambda path: (path.endswith(".json"), path.count("/")))
    return named + tables[:_MOST_TABLES]


def that_may_give_splits(lists: Lists) -> Lists:
    def may(path: str) -> bool:
        name = path.rpartition("/")[2]
        return bool(splits_in(name) or next(_split_cells(path, lists[path]), None))

    return {path: lists[path] for path in lists if may(path)}


def split_by_lists(
    parts: list[SplitPart], lists: Lists, is_sample: Callable[[str], bool], address: str
) -> list[SplitPart]:
    """Takes out of the train split what lists hold out, unless names give that split already."""
    pool = [file for part in parts if part.split == TRAIN for file in part.files if is_sample(file)]
    named = {part.split for part in parts if part.is_named}
    if not pool or named >= {*HELD_OUT} or not (lists := that_may_give_splits(lists)):
        return parts
    finder = FileFinder(pool, is_sample)
    manifests = {part.path for part in parts} & lists.keys()
    sides: dict[str, tuple[str | None, str]] = {}
    for path, split, file in _listed(lists, finder, named, manifests, address):
        was, other = sides.setdefault(file, (split, path))
        if was != split and TRAIN in (was, split):
            raise DataError(f"{address}: both {other} and {path} list {file}. {_WAYS_OUT}")
        sides[file] = (split, path) if split == TEST else sides[file]
    if all(split == TRAIN for split, _ in sides.values()):
        unclear = (path for path in lists if len(splits_in(path.rpartition("/")[2])) > 1)
        if not named and (path := next(unclear, "")):
            raise DataError(f"{address}: {path} gives splits, in a way of its own. {_WAYS_OUT}")
        return parts
    return _regrouped(parts, sides, address)


def rows_of(path: str, opener: Callable[[], BinaryIO]) -> Iterator[list[str]]:
    """The cells of each line, whatever parts them."""
    is_json = _is_json(path)
    with reading(path), opener() as file:
        if path.endswith(".parquet"):
            yield from _parquet_rows(file, path)
            return
        for _, line in numbered_lines(unpacked(file, path), path, MAX_LINE_CHARACTERS):
            if cells := loose_cells(_JSON_ESCAPES.sub(_unescaped, line) if is_json else line):
                yield cells


def _parquet_rows(file: BinaryIO, path: str) -> Iterator[list[str]]:
    """Its header, and then its texts and whole numbers."""
    arrow, parquet = (
        import_extra(name, "parquet", path) for name in ("pyarrow", "pyarrow.parquet")
    )
    try:
        table = parquet.ParquetFile(file)
        plain = ("string", "large_string", "int", "uint", "dictionary")
        yield (
            names := [each.name for each in table.schema_arrow if str(each.type).startswith(plain)]
        )
        for batch in table.iter_batches(columns=names, use_threads=False) if names else ():
            for row in zip(*batch.to_pydict().values(), strict=True):
                if cells := [
                    text for cell in row if cell is not None and (text := str(cell).strip())
                ]:
                    yield cells
    except (arrow.ArrowException, ValueError) as error:
        raise DataError(f"{path} is no whole Parquet file: {summarise(error)}") from None


def _is_json(path: str) -> bool:
    return extension_of(without_suffix(path)) in (".json", ".jsonl")


def _has_json_records(path: str, opener: Callable[[], BinaryIO], takes_one: bool = False) -> bool:
    """One object that fills the file may be huge. With `takes_one`, a short line is a record."""
    with opener() as file:
        refuse_pointer(head := unpacked(file, path).read(_HEAD_BYTES), path)
    is_short, head = len(head) < _HEAD_BYTES, head.replace(b"\0", b"")
    return bool(_RECORDS.match(head) or (takes_one and is_short and _ONE_RECORD.fullmatch(head)))


def first_record(path: str, opener: Callable[[], BinaryIO]) -> Mapping[str, Any]:
    """Of a table in JSON. Empty for any other file."""
    try:
        if _is_json(path) and (".jsonl" in path.lower() or _has_json_records(path, opener, True)):
            with opener() as file:
                return next(table_reader(unpacked(file, path), path).json_records(), (0, {}))[1]
    except OutageError:
        raise
    except (DataError, OSError):
        pass
    return {}


def _unescaped(escapes: re.Match[str]) -> str:
    return str(json.loads(f'"{escapes[0]}"'))


def find_header(rows: Iterator[list[str]], columns: Sequence[str]) -> tuple[list[str], str]:
    """The first row with one of `columns`, which may be below a title, and that column's cell."""
    for row in itertools.islice(rows, OPENING_LINES):
        cells = {column_key(cell): cell for cell in row}
        if column := next((cells[name] for name in columns if name in cells), ""):
            return row, column
    return [], ""


def column_key(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def composed(path: str) -> str:
    """macOS writes an accent in a file's name apart from its letter, and lists do not."""
    return unicodedata.normalize("NFC", path)


class FileFinder:
    """Finds the files that a row names: by the end of their paths, with or without extension."""

    def __init__(self, files: Iterable[str], is_sample: Callable[[str], bool]) -> None:
        self._is_sample = is_sample
        self._whole: dict[str, list[str]] = {}
        self._ends: dict[str, list[str]] = {}
        for file in files:
            whole, *ends = _ends_of(composed(without_extension(file)))
            self._whole.setdefault(whole, []).append(file)
            for end in ends:
                self._ends.setdefault(end, []).append(file)

    def find(self, cells: Sequence[str]) -> list[str]:
        found = []
        for cell in cells:
            words = cell.split()
            # "a b.jpg 3" is a name with a space and a label, and "1 a.jpg b.jpg" two names.
            readings = [cell], [cell.rsplit(None, 1)[0]], words
            for names in readings if len(words) > 1 else readings[:1]:
                files = [
                    file
                    for name in names
                    if "." in name and self._is_sample(name)
                    for file in self._called(without_extension(name))
                    if extension_of(file) == extension_of(name)
                ]
                if files:
                    found += files
                    break
        first = cells[0]
        return found or self._called(first) or self._called(first.split()[0])

    def _called(self, stem: str) -> list[str]:
        whole, *ends = _ends_of(composed(stem).replace("\\", "/").removeprefix("./").lstrip("/"))
        found = self._whole.get(whole) or self._ends.get(whole)
        return found or next((self._whole[end] for end in ends if end in self._whole), [])


def _listed(
    lists: Lists, finder: FileFinder, named: set[str | None], manifests: set[str], address: str
) -> Iterator[tuple[str, str | None, str]]:
    """Each file that a list names, with the list and the split."""
    for path, opener in lists.items():
        name = path.rpartition("/")[2]
        split = split_of(name)
        if path in manifests:  # It is that split itself, so its files only leave this one.
            yield from ((path, None, f) for row in rows_of(path, opener) for f in finder.find(row))
        elif split and split not in named:
            for row in rows_of(path, opener):
                found = finder.find(row)
                if split != TRAIN and len({*found}) == 2 == len(row[0].split()) - 1:
                    raise DataError(f"{address}: {path} lists pairs, and no split. {_WAYS_OUT}")
                yield from ((path, split, file) for file in found)
        elif not splits_in(name):
            yield from _in_split_column(path, opener, finder, named)


def _split_cells(
    path: str, opener: Callable[[], BinaryIO]
) -> Iterator[tuple[list[str], list[str]]]:
    """Each row of a table that has a column of splits, with the cells that may be in it."""
    rows = rows_of(path, opener)
    try:
        if path.endswith(".json") and not _has_json_records(path, opener):
            return
        header, column = find_header(rows, SPLIT_COLUMNS)
    except PointerError:
        raise
    except (DataError, OSError):  # It is no text, so it says nothing of splits.
        return
    if header and _is_json(path):
        with opener() as file:
            for _, record in table_reader(unpacked(file, path), path).json_records():
                if row := [str(cell) for cell in record.values() if str(cell).strip()]:
                    yield row, [str(record.get(column))]
        return
    for row in rows if header else ():
        if len(row) == len(header):
            yield row, [row[header.index(column)]]
        else:  # A cell is empty, or holds a delimiter.
            yield row, [cell for cell in row if cell.lower() in SPLIT_OF_WORD]


def _in_split_column(
    path: str, opener: Callable[[], BinaryIO], finder: FileFinder, named: set[str | None]
) -> Iterator[tuple[str, str, str]]:
    for row, cells in _split_cells(path, opener):
        splits = {split_of(f"{plain(cell)}/") for cell in cells}
        split = next((name for name in (TEST, VALID, TRAIN) if name in splits), None)
        if split and split not in named:
            yield from ((path, split, file) for file in finder.find(row))


def _regrouped(
    parts: list[SplitPart], sides: Mapping[str, tuple[str | None, str]], address: str
) -> list[SplitPart]:
    has_train_list = any(split == TRAIN for split, _ in sides.values())
    found = [part for part in parts if part.split != TRAIN]
    for part in (part for part in parts if part.split == TRAIN):
        rest = (None, "what no list names") if has_train_list else (TRAIN, "")
        groups: dict[tuple[str | None, str], list[str]] = {}
        for file in part.files:
            groups.setdefault(sides.get(file, rest), []).append(file)
        found += (part._replace(split=s, files=files, by=by) for (s, by), files in groups.items())
    if not any(part.split == TRAIN for part in found):
        raise DataError(
            f"{address}: {next(iter(sides.values()))[1]} holds out every file. {_WAYS_OUT}"
        )
    return found


def _ends_of(path: str) -> list[str]:
    """The longest first."""
    steps = path.split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))]
