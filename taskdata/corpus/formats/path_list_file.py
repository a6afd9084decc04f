"""A manifest of paths and labels: `path label` lines, CSV or JSON Lines."""

from __future__ import annotations

import itertools
import logging
import math
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from taskdata.addresses import extension_of, is_absolute
from taskdata.corpus import delimited, segments
from taskdata.corpus.delimited import DELIMITERS, Record, TableReader, shown
from taskdata.corpus.quoting import unquoted
from taskdata.errors import DataError, suggest, summarise
from taskdata.storage.secrets import SignedRows, redacted_row
from taskdata.storage.store import Store
from taskdata.system.text import MAX_MANIFEST_LINE_CHARACTERS

logger = logging.getLogger(__name__)

_PATH_COLUMNS = ("path", "file_name", "filename", "file_path", "filepath", "file")
_LABEL_COLUMNS = ("label", "class", "category", "target", "labels")
_SPLIT_COLUMNS = ("split", "subset", "set", "partition", "data set", "dataset", "usage")
_SENTENCE_COLUMNS = ("sentence", "text", "transcript", "transcription", "caption")
_SPLIT_WORD = re.compile(r"(?<![a-z])(?:train(?:ing)?|val(?:id(?:ation)?)?|dev|test|eval)(?![a-z])")
_LONGEST_PATH, _MOST_CELLS = 1024, 20
_ROOT = re.compile(r"\.|(?:\w:)?[/\\~][^\t,;]*|\w+://\S+")
# No title or header starts with a file's name, or has a number for its last cell.
_LIKE_A_ROW = re.compile(r"""^[^\s#,;]*\.[a-zA-Z]\w{1,4}["']?(?:[\s,;|]|$)|^[^#].*[\t,;|]-?\d+$""")
_TWO_NUMBERS = re.compile(r"-?[\d.]+[\s,;|]+-?[\d.]+(?:[\s,;|]|$)")
_DELIMITER = re.compile(f"[{DELIMITERS}]")
_FIRST_WORD = re.compile(r"[^\s,;]+")
_NO_VALUE = "NaN"  # As pandas and JSON write it. In lower case it is a language, and a bread.


class PathRows(NamedTuple):
    """A manifest's rows. A column that it lacks is None."""

    paths: list[str]
    #: Empty only in a split that has no labels at all.
    labels: list[str] | None
    splits: list[str] | None
    lines: list[int]
    #: Each row's `StatedTimes`, for sound and video.
    stretches: np.ndarray | None


class _Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str = ""
    stretch: segments.StatedTimes | None = None


class _Columns(NamedTuple):
    path: str
    label: str | None
    split: str | None
    times: dict[str, str]


class PathList(NamedTuple):
    store: Store
    address: str
    extensions: Collection[str]
    #: Those of the paths and of the labels, if they are chosen.
    columns: tuple[str | None, ...]

    def identity(self) -> list[object]:
        entry = self.store.stat(self.address)
        return [self.store.identity(self.address), self.store.version(entry), *self.columns]

    def read(self, is_file: Callable[[str], bool] | None = None) -> PathRows:
        """`is_file` tells a title from a first row whose path has no extension."""
        rows = list(self._read_rows(is_file))
        if not rows:
            raise DataError(
                f'{self.address} lists no files. Write "path label" on each line, or for images '
                'run "taskdata prepare image".'
            )
        splits = [row.split for row in rows]
        has_splits = any(_SPLIT_WORD.search(split.lower()) for split in set(splits))
        splits = splits if has_splits else [""] * len(rows)
        labels = ["" if row.label == _NO_VALUE else row.label for row in rows]
        labelled = set(itertools.compress(splits, labels))
        for row, split, label in zip(rows, splits, labels, strict=True):
            if not row.path or (split in labelled and not label):
                lacking = "a label, though other rows have one" if row.path else "a path"
                raise DataError(f"{self.address}:{row.line}: this row lacks {lacking}. Mend it.")
        paths = [redacted_row(_normal_path(row.path)) for row in rows]
        numbers, stretches = [row.line for row in rows], None
        if any(row.stretch for row in rows):
            stretches = np.array([row.stretch or (math.nan, math.nan) for row in rows])
            segments.refuse_shared_files(self.address, paths, numbers, stretches)
        return PathRows(
            paths, labels if labelled else None, splits if has_splits else None, numbers, stretches
        )

    def require_whole_files(self, listed: PathRows, headers: np.ndarray) -> None:
        """Compares the rows' times with the files. `headers` has what indexing found for each."""
        if listed.stretches is not None and ".wav" in self.extensions and headers.shape[1] == 2:
            segments.refuse_parts_of_files(
                self.address, listed.paths, listed.lines, listed.stretches, headers
            )

    def signed_rows(self) -> SignedRows:
        """What gives back the secrets that `read` parts from the paths."""
        return SignedRows(self.address, self.identity(), self._written_paths)

    def _written_paths(self) -> Iterator[str]:
        return (_normal_path(row.path) for row in self._read_rows(None))

    def _read_rows(self, is_file: Callable[[str], bool] | None) -> Iterator[_Row]:
        try:
            with self.store.open(self.address) as file:
                lines = delimited.lines_of(file, self.address, MAX_MANIFEST_LINE_CHARACTERS)
                table = TableReader(delimited.without_heading(lines), self.address)
                yield from self._rows(table, is_file) if table.opening else ()
        except OSError as error:
            raise DataError(f"{self.address}: {summarise(error)}. Check manifest.") from None

    def _rows(self, table: TableReader, is_file: Callable[[str], bool] | None) -> Iterator[_Row]:
        segments.refuse_kaldi_list(self.address, table.opening)
        if table.is_json():
            return self._named_rows(table.json_records())
        endings = "|".join(map(re.escape, self.extensions))
        up_to_extension = re.compile(
            rf""".*(?:{endings})(?:\?[^\s,;"'?]*)?["']?(?=[\s,;|]|$)""", re.IGNORECASE
        )
        opening = [line.strip() for _, line in table.opening]
        first = self._first_row(opening, up_to_extension, is_file)
        heading = table.opening[:first]
        if first == 1 and _ROOT.fullmatch(opening[0]):
            raise DataError(
                f"{self.address}:{heading[0][0]}: this is a root folder, as in fairseq's audio "
                "manifests. Point data at such a file, and leave manifest out."
            )
        header = table.header_at(first - 1) if first else None
        has_header = header or (first and self._is_header(heading[-1][1]))
        delimited.log_titles(self.address, heading[-2:-1] if has_header else heading[-1:])
        if header:
            last = header.names[-1]
            # Further cells are the rest of a sentence that holds the delimiter.
            cut = last.lower() in _SENTENCE_COLUMNS and last not in self.columns
            rows = self._named_rows(table.records(header, fill=True, cut=cut), header.line)
            return (r._replace(path=unquoted(r.path)) if r.path[:1] == '"' else r for r in rows)
        if self.columns[1] or (self.columns[0] and not has_header):
            raise DataError(f"{self.address} has no header to pick a column from. Add one.")
        return (self._plain_row(*line, up_to_extension) for line in table.lines(heading))

    def _first_row(
        self,
        opening: list[str],
        up_to_extension: re.Pattern[str],
        is_file: Callable[[str], bool] | None,
    ) -> int:
        """How many lines are titles and a header. A row must never be taken for one of those."""
        known = next((n for n, line in enumerate(opening) if up_to_extension.match(line)), None)
        above = list(enumerate(opening[: 1 if known is None else known]))
        folder = posixpath.dirname(opening[known].split()[0]) if known else ""

        def names_a_file(line: str) -> bool:
            if folder.strip("/") and line.startswith(f"{folder}/") and line != f"{folder}/":
                return True
            if is_file is None:
                return bool(re.fullmatch(r"[^\s#]+\s+-?\d+", line))
            return any(map(is_file, _possible_paths(line)))

        end = next((n for n, line in above if names_a_file(line)), None)
        if headers := [n for n, line in above[:end] if self._is_header(line)]:
            return headers[-1] + 1
        rows = (n for n, line in above if n == end or _LIKE_A_ROW.search(line))
        return next(rows, known or 0)

    def _plain_row(self, number: int, line: str, up_to_extension: re.Pattern[str]) -> _Row:
        first_cell, tab, _ = line.partition("\t")
        found = up_to_extension.match(first_cell) or up_to_extension.match(line)
        word = found or (None if tab else _FIRST_WORD.match(line))
        path = word[0] if word else first_cell.rstrip() if tab else ""
        label = line[len(path) :].lstrip(" \t,;|\xa0")
        gap = line[len(path) : len(line) - len(label)]
        is_unclear = " " in label and not found and not tab
        if "\t" in path or is_unclear or _has_columns(label, gap):
            advice = 'For more columns, add a header that names "path" and "label".'
            if self._has_time() and _TWO_NUMBERS.match(label):
                advice = segments.NOT_READ_YET
            raise DataError(
                f'{self.address}:{number}: expected "path label", found {shown(line)}. {advice}'
            )
        return _Row(number, unquoted(path), unquoted(label))

    def _named_rows(self, records: Iterator[Record], header_line: int = 0) -> Iterator[_Row]:
        first: _Columns | None = None
        by_keys: dict[tuple[str, ...], _Columns] = {}
        for number, record in records:
            first = first or self._pick_columns(header_line or number, record)
            # JSON's writers leave out a key that has no value, so the first row may lack any.
            if (columns := by_keys.get(keys := tuple(record))) is None:
                columns = by_keys[keys] = self._columns_with(first.path, first.label, record)
            path, label = record.get(columns.path, ""), record.get(columns.label)
            if not isinstance(path, str) or isinstance(label, (list, dict)):
                raise DataError(f"{self.address}:{number}: expected one path and one label.")
            stretch = segments.stretch_of(record, columns.times) if columns.times else None
            yield _Row(number, _text(path), _text(label), _text(record.get(columns.split)), stretch)

    def _pick_columns(self, number: int, record: dict[str, Any]) -> _Columns:
        for key, chosen in zip(("column", "label_column"), self.columns, strict=True):
            if chosen and chosen not in record:
                raise delimited.missing_column(f"{self.address}:{number}", chosen, record, key)
        with_files = [n for n, cell in record.items() if extension_of(str(cell)) in self.extensions]
        named = self.columns[0] or _first_named(_PATH_COLUMNS, record)
        paths = [named] if named else with_files
        if len(paths) != 1:
            raise DataError(
                f"{self.address}:{number}: which column has the paths? Set column. "
                f"{suggest('', with_files or record)}"
            )
        columns = self._columns_with(paths[0], self.columns[1], record)
        used = {"", columns.path, columns.split, *columns.times.values()}
        if columns.label is None and (others := [name for name in record if name not in used]):
            logger.info(
                "%s has no column of labels. If one of these is, set label_column: %s",
                *(self.address, ", ".join(others)[:200]),
            )
        return columns

    def _columns_with(self, path: str, label: str | None, names: Collection[str]) -> _Columns:
        label = label or _first_named(_LABEL_COLUMNS, names)
        times = segments.time_columns(names) if self._has_time() else {}
        return _Columns(path, label, _first_named(_SPLIT_COLUMNS, names), times)

    def _has_time(self) -> bool:
        return ".wav" in self.extensions or ".mp4" in self.extensions

    def _is_header(self, line: str) -> bool:
        """Whether it names a column of paths. A title may have such a word among others."""
        cells = _DELIMITER.split(line.strip().lower())
        cells = cells if len(cells) > 1 else cells[0].rsplit(None, 1)
        cells = [cell.strip(" \"'") for cell in cells]
        names = (*_PATH_COLUMNS, (self.columns[0] or "path").lower())
        return any(name in cells for name in names) and not _LIKE_A_ROW.search(line)


def _first_named(usual: Collection[str], names: Collection[str]) -> str | None:
    lower = {name.lower(): name for name in names}
    return next((lower[name] for name in usual if name in lower), None)


def _normal_path(path: str) -> str:
    path = path.replace("\\", "/")
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path if is_absolute(path) else posixpath.normpath(path)


def _text(cell: object) -> str:
    is_null = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_null or not (text := str(cell)).strip() else text


def _possible_paths(line: str) -> set[str]:
    """Its cells, its first word, and all but its last."""
    line = line[:_LONGEST_PATH]
    cells = _DELIMITER.split(line)[:_MOST_CELLS]
    parts = [line, *cells, *line.split()[:1], *line.rsplit(None, 1)[:1]]
    paths = {_normal_path(unquoted(part.strip())) for part in parts if part.strip()}
    return {path for path in paths if "://" not in path}


def _has_columns(label: str, gap: str) -> bool:
    """Whether what follows a path and `gap` is further columns. A sentence has commas too."""
    if unquoted(label) != label and label[0] not in label[1:-1].replace(label[0] * 2, ""):
        return False
    if "\t" in label or (_TWO_NUMBERS.match(label) and not re.match(r"\d+(?:,\d{3})+ \D", label)):
        return True
    if delimiter := gap.strip()[:1].strip("|"):
        in_prose = re.escape(delimiter) + r"""["']? """
        return delimiter in (label if gap != delimiter else re.sub(in_prose, "", label))
    return gap == " " * len(gap) and " " not in label and bool(re.search("[,;]", label))
