"""A manifest of paths and labels: `path label` lines, CSV or JSON Lines."""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from taskdata.addresses import extension_of
from taskdata.corpus import delimited, segments
from taskdata.corpus.cells import cell_in, spellings
from taskdata.corpus.delimited import DELIMITERS, Record, TableReader, shown
from taskdata.corpus.file_cells import Reference
from taskdata.corpus.formats import path_list_blocks
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.formats.listed import FileList
from taskdata.corpus.formats.listed_rows import ListedBlock, ListedRow, WantedColumn, in_blocks
from taskdata.corpus.formats.path_list_blocks import Columns, label_in, normal_path, text_in
from taskdata.corpus.line_pieces import LinePieces
from taskdata.corpus.quoting import unquoted
from taskdata.errors import DataError, NotPlain, reading, suggest
from taskdata.system.text import MAX_MANIFEST_LINE_CHARACTERS

if TYPE_CHECKING:
    from taskdata.corpus.plain_blocks import PlainBlock

logger = logging.getLogger(__name__)

PATH_COLUMNS = ("path", "file_name", "filename", "file_path", "filepath", "file")
LABEL_COLUMNS = ("label", "class", "category", "target", "labels")
#: How NeMo marks a row that it has filtered out.
SKIP_ME = "_skipme"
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


@dataclass(frozen=True)
class PathList(FileList):
    file: CorpusFile
    #: Changes when the file does.
    version: Sequence[object]
    extensions: Collection[str]
    #: Those of the paths and of the labels, if they are chosen.
    columns: tuple[str | None, ...]
    #: Only the rows that have one of these in their column of splits are wanted.
    splits: Sequence[str] | None = None
    has_cells = True

    def identity(self) -> list[object]:
        return [*self.version, *self.columns, self.splits]

    def rows(self, is_file: Callable[[str], bool] | None = None) -> Iterator[ListedRow]:
        return self._checked(self._read(is_file, None))

    def unchecked_rows(self) -> Iterator[ListedRow]:
        return self._read(None, None)

    def blocks(
        self, is_file: Callable[[str], bool] | None = None, column: WantedColumn | None = None
    ) -> Iterator[ListedBlock]:
        items = self._checked(self._read(is_file, column.name if column else ""))
        return in_blocks(_filling(column, items) if column else items)

    def _checked(self, items: Iterator[Any]) -> Iterator[Any]:
        """Those of `splits`. A label may be empty only in a split that has none at all."""
        # By the cell in the column of splits, the first line with a label and the first without.
        labelled: dict[str, int] = {}
        unlabelled: dict[str, int] = {}
        for item in items:
            if isinstance(item, ListedBlock):
                for line, split, has_label in path_list_blocks.first_of_each_kind(item):
                    (labelled if has_label else unlabelled).setdefault(split, line)
                if self.splits is not None:
                    item = item.where(item.splits.is_one_of(self.splits.__contains__))
                yield from [item] if len(item.lines) else ()
                continue
            if not item.file.path:
                raise DataError(f"{self.address}:{item.line}: this row lacks a path. Mend it.")
            (labelled if item.label else unlabelled).setdefault(item.split, item.line)
            if self.splits is None or item.split in self.splits:
                yield item
        if not labelled and not unlabelled:
            raise DataError(
                f'{self.address} lists no files. Write "path label" on each line, or for images '
                'run "taskdata prepare image".'
            )
        has_splits = any(_SPLIT_WORD.search(split.lower()) for split in {*labelled, *unlabelled})
        for split, line in unlabelled.items():
            if split in labelled or (labelled and not has_splits):
                raise DataError(
                    f"{self.address}:{line}: this row lacks a label, though other rows have one. "
                    "Mend it."
                )

    def _read(self, is_file: Callable[[str], bool] | None, wanted: str | None) -> Iterator[Any]:
        """Rows. Unless `wanted` is None, also blocks, with the cells of that column."""
        with reading(self.address, "Check manifest"), self.file.open() as file:
            pieces = LinePieces[ListedBlock](file, self.address)
            lines = delimited.without_heading(pieces.lines())
            table = TableReader(lines, self.address, MAX_MANIFEST_LINE_CHARACTERS)
            named = partial(self._named_rows, pieces, table, wanted)
            yield from self._rows(table, is_file, named) if table.opening else ()

    def _rows(
        self,
        table: TableReader,
        is_file: Callable[[str], bool] | None,
        named_rows: Callable[..., Iterator[ListedRow | ListedBlock]],
    ) -> Iterator[ListedRow | ListedBlock]:
        refuse_kaldi_list(self.address, table.opening)
        if table.is_json():
            return named_rows(table.json_records())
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
            return named_rows(table.records(header, fill=True, cut=cut), header.line)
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

    def _plain_row(self, number: int, line: str, up_to_extension: re.Pattern[str]) -> ListedRow:
        first_cell, tab, _ = line.partition("\t")
        found = up_to_extension.match(first_cell) or up_to_extension.match(line)
        word = found or (None if tab else _FIRST_WORD.match(line))
        path = word[0] if word else first_cell.rstrip() if tab else ""
        label = line[len(path) :].lstrip(" \t,;|\xa0")
        gap = line[len(path) : len(line) - len(label)]
        is_unclear = " " in label and not found and not tab
        if "\t" in path or is_unclear or _has_columns(label, gap):
            advice = 'For more columns, add a header that names "path" and "label".'
            if segments.has_time(self.extensions) and _TWO_NUMBERS.match(label):
                advice = 'For segments, add a header that names "path", "start" and "end".'
            raise DataError(
                f'{self.address}:{number}: expected "path label", found {shown(line)}. {advice}'
            )
        path, label = unquoted(path), unquoted(label)
        return _row(
            number, path, label, {"path": path, "label": label or None, "text": label or None}
        )

    def _named_rows(
        self,
        pieces: LinePieces[ListedBlock],
        table: TableReader,
        wanted: str | None,
        records: Iterator[Record],
        header_line: int = 0,
    ) -> Iterator[ListedRow | ListedBlock]:
        first: Columns | None = None
        by_keys: dict[tuple[str, ...], Columns] = {}

        def listed_block(block: PlainBlock) -> ListedBlock:
            assert first
            columns_of = partial(self._columns_with, first.path, first.label)
            if SKIP_ME in block.names:
                raise NotPlain
            return path_list_blocks.listed_block(block, columns_of, wanted or "")

        items = records if wanted is None else pieces.with_blocks(table, records, listed_block)
        for number, record in items:
            if isinstance(record, ListedBlock):
                yield record._replace(lines=record.lines + number)
                continue
            if not header_line and record.get(SKIP_ME):
                continue
            first = first or self._pick_columns(header_line or number, record)
            # JSON's writers leave out a key that has no value, so the first row may lack any.
            if (columns := by_keys.get(keys := tuple(record))) is None:
                columns = by_keys[keys] = self._columns_with(first.path, first.label, record)
            path, label = record.get(columns.path, ""), record.get(columns.label)
            if isinstance(label, list) and not self.columns[1]:
                label = None  # Several are no class. The field `label` takes them.
            if not isinstance(path, str) or isinstance(label, (list, dict)):
                raise DataError(f"{self.address}:{number}: expected one path and one label.")
            stretch = segments.stated_times(record) if columns.times else None
            path = unquoted(path) if header_line and path[:1] == '"' else text_in(path)
            cells = {name: cell or None for name, cell in record.items()} if header_line else record
            yield _row(number, path, label, cells, text_in(record.get(columns.split)), stretch)

    def _pick_columns(self, number: int, record: dict[str, Any]) -> Columns:
        for key, chosen in zip(("column", "label_column"), self.columns, strict=True):
            if chosen and chosen not in record:
                raise delimited.missing_column(f"{self.address}:{number}", chosen, record, key)
        with_files = [n for n, cell in record.items() if extension_of(str(cell)) in self.extensions]
        named = self.columns[0] or _first_named(PATH_COLUMNS, record)
        named = named or _first_named((*spellings("audio"), *spellings("image")), with_files)
        paths = [named] if named else with_files
        if len(paths) != 1:
            raise DataError(
                f"{self.address}:{number}: which column has the paths? Set column. "
                f"{suggest('', with_files or record)}"
            )
        columns = self._columns_with(paths[0], self.columns[1], record)
        used = {"", columns.path, columns.split, *columns.times.values(), *_SENTENCE_COLUMNS}
        if columns.label is None and (others := [name for name in record if name not in used]):
            logger.info(
                "%s has no column of labels. If one of these is, set label_column: %s",
                *(self.address, ", ".join(others)[:200]),
            )
        return columns

    def _columns_with(self, path: str, label: str | None, names: Collection[str]) -> Columns:
        label = label or _first_named(LABEL_COLUMNS, names)
        times = segments.time_columns(tuple(names)) if segments.has_time(self.extensions) else {}
        return Columns(path, label, _first_named(_SPLIT_COLUMNS, names), times)

    def _is_header(self, line: str) -> bool:
        """Whether it names a column of paths. A title may have such a word among others."""
        cells = _DELIMITER.split(line.strip().lower())
        cells = cells if len(cells) > 1 else cells[0].rsplit(None, 1)
        cells = [cell.strip(" \"'") for cell in cells]
        names = (*PATH_COLUMNS, (self.columns[0] or "path").lower())
        return any(name in cells for name in names) and not _LIKE_A_ROW.search(line)


def refuse_kaldi_list(address: str, lines: Sequence[tuple[int, str]]) -> None:
    """A `wav.scp` has an id, and then a path or a shell command."""
    if re.search(r"\.scp(?:\.\w+)?$", address) and (
        any(line.rstrip().endswith("|") for _, line in lines)
        or all(re.match(r"[^\s/]+\s+\S*[/.]\D", line.strip()) for _, line in lines)
    ):
        raise DataError(
            f"{address} is a Kaldi list of recordings. Point data at its folder, where its name "
            "must be wav.scp, and leave manifest out."
        )


def _filling(
    column: WantedColumn, items: Iterator[ListedRow | ListedBlock]
) -> Iterator[ListedRow | ListedBlock]:
    (name, writer), row = column, 0
    for item in items:
        if isinstance(item, ListedBlock):
            names, cell, count = item.names, item.cells, len(item.lines)
        else:
            names, cell, count = list(item.cells), cell_in(item.cells, name), 1
        writer.names.add(names)
        writer.add(row, cell)
        row += count
        yield item


def _row(
    line: int,
    path: str,
    label: object,
    cells: Mapping[str, Any],
    split: str = "",
    times: segments.StatedTimes | None = None,
) -> ListedRow:
    file = Reference(path and normal_path(path))
    return ListedRow(line, file, label_in(label), split, times, "", cells)


def _first_named(usual: Collection[str], names: Collection[str]) -> str | None:
    lower = {name.lower(): name for name in names}
    return next((lower[name] for name in usual if name in lower), None)


def _possible_paths(line: str) -> set[str]:
    """Its cells, its first word, and all but its last."""
    line = line[:_LONGEST_PATH]
    cells = _DELIMITER.split(line)[:_MOST_CELLS]
    parts = [line, *cells, *line.split()[:1], *line.rsplit(None, 1)[:1]]
    paths = {normal_path(unquoted(part.strip())) for part in parts if part.strip()}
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
