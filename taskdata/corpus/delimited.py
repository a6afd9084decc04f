"""The one reader of tables in text files: CSV with any delimiter, JSON, and plain lists.

A file is a heading, which may be empty, and then rows. A heading has titles and perhaps a header,
and joined files repeat it. A format says only where its rows start: by a column that the header
names (`TableReader.find_header`), or by what a row looks like (`TableReader.opening`). Most need
only `CorpusFile.records`.
"""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from taskdata.corpus.json_records import JsonRecords, Record
from taskdata.corpus.quoting import (
    BYTE_ORDER_MARK,
    MAX_RECORD_CHARACTERS,
    NO_DELIMITER,
    NumberedCells,
    NumberedLine,
    RowSplitter,
    split_leniently,
    split_rows,
)
from taskdata.errors import DataError, excerpt, suggest
from taskdata.system.text import INVALID, BrokenLine, OnBroken, read_text

logger = logging.getLogger(__name__)

DELIMITERS = "\t;,|"
#: What spreadsheets fill up a short or empty row with.
PADDING = " \t,;"
OPENING_LINES = 20
_MOST_BLANKS_KEPT = 10_000
_LONGEST_HEADER = 1 << 16
_JSON = re.compile(r"""\s*(?:\{\s*(?:["'}]|$)|\[\s*(?:\{|$))""")
_JSON_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_LOOSE_CELL = re.compile(rf'[^{DELIMITERS}"{{}}]+')


class Header(NamedTuple):
    """A table's columns. For a table that has no header, a format may state them."""

    names: Sequence[str]
    delimiter: str
    #: The rows are below this line.
    line: int = 0

    def places(self, column: str) -> list[int]:
        """Of the columns with this name or, if there is none, with it in another case."""
        exact = [n for n, name in enumerate(self.names) if name == column]
        return exact or [n for n, name in enumerate(self.names) if name.lower() == column.lower()]


def table_reader(file: BinaryIO, name: str, on_broken: OnBroken | None = None) -> TableReader:
    """Of a file that is unpacked already."""
    lines = numbered_lines(file, name, MAX_RECORD_CHARACTERS, marks_invalid=bool(on_broken))
    return TableReader(lines, name, on_broken=on_broken)


def starts_an_array(text: str) -> bool:
    return bool(_JSON_ARRAY.match(text))


def numbered_lines(
    file: BinaryIO, name: str, longest: int, marks_invalid: bool = False
) -> Iterator[NumberedLine]:
    """A JSON array's long line comes in parts, which all have its number."""
    number, rest = 1, ""
    for text in read_text(file, name, longest, marks_invalid, may_cut_if=_JSON_ARRAY):
        *lines, rest = (rest + text).split("\n")
        yield from enumerate(lines, number)
        number += len(lines)
        if len(rest) > _LONGEST_HEADER:
            cut = rest.rfind(",") + 1 or len(rest)  # So that `loose_cells` finds each cell whole.
            yield number, rest[:cut]
            rest = rest[cut:]
    if rest:
        yield number, rest


class TableReader:
    """A file's `opening`, to look at, and its rows, which one method may then read, once."""

    def __init__(
        self,
        lines: Iterator[NumberedLine],
        name: str,
        longest: int = MAX_RECORD_CHARACTERS,
        on_broken: OnBroken | None = None,
    ) -> None:
        """`longest` is the limit on a record of JSON, which need not be a line."""
        self.name, self._longest, self._on_broken = name, longest, on_broken or BrokenLine.refuse
        #: That of the rows that are being read, unless they are JSON.
        self.header: Header | None = None
        self._reader: JsonRecords | RowSplitter | None = None
        self._is_reordered = False
        #: The first lines that are not blank.
        self.opening: list[NumberedLine] = []
        seen: list[NumberedLine] = []
        while len(self.opening) < OPENING_LINES and (line := next(lines, None)):
            text = line[1].removeprefix(BYTE_ORDER_MARK)
            if is_filled := text.strip().strip(PADDING):
                self.opening.append((line[0], text))
            if is_filled or len(seen) < _MOST_BLANKS_KEPT:  # A quoted cell may hold blank lines.
                seen.append(line)
        self._lines = itertools.chain(seen, lines)
        filled = [(n, text[:_LONGEST_HEADER]) for n, text in seen if text.strip()]
        # Where a header is looked for. A row of empty cells shows the table's width too.
        self._top = [line for line in filled if line[0] < filled[0][0] + OPENING_LINES]

    def is_json(self) -> bool:
        texts = [text for _, text in self.opening]
        return any(map(_JSON.match, texts)) or any(map(starts_an_array, texts[:1]))

    def find_header(self, column: str) -> Header | None:
        """The first line that names `column`, if those above it can be titles."""
        for index, (number, text) in enumerate(self._top):
            for delimiter in sorted(DELIMITERS, key=text.count, reverse=True):
                names = _names(text, delimiter)
                header = Header(names, delimiter if delimiter in text else NO_DELIMITER, number)
                if not (places := header.places(column)):
                    continue
                if len(places) > 1:
                    raise DataError(
                        f'{self.name}:{number}: two columns are named "{column}". Rename one.'
                    )
                # A line as full as this one is a row of data, and then this one is too.
                fullest = max((len(_names(t, delimiter)) for _, t in self._top[:index]), default=0)
                if fullest < len(names) or fullest == 1:
                    log_titles(self.name, [line for line in self.opening if line[0] < number][-1:])
                    return header
        return None

    def require_header(self, column: str, key: str) -> Header:
        header = self.find_header(column)
        for number, text in self.opening:
            if INVALID in text and number == (header.line if header else self.opening[0][0]):
                BrokenLine(f"{self.name}:{number}").refuse()  # No row can do without it.
            if INVALID in text and header and number < header.line:
                self._on_broken(BrokenLine(f"{self.name}:{number}"))
        if header:
            return header
        number, text = self.opening[0]
        names = _names(text, max(DELIMITERS, key=text.count))
        raise missing_column(f"{self.name}:{number}", column, names, key)

    def header_at(self, index: int) -> Header | None:
        """This line of the opening as a header, if it shares a delimiter with the next."""
        lines = self.opening[index : index + 2]
        counts = {mark: min(text.count(mark) for _, text in lines) for mark in DELIMITERS}
        delimiter = max(counts, key=counts.__getitem__)
        if not counts[delimiter]:
            return None
        ((_, names),) = split_rows(iter(lines[:1]), self.name, delimiter, 1)
        return Header([name.strip() for name in names], delimiter, lines[0][0])

    def numbered_header(self, least_width: int) -> Header:
        """For a table with no header: its columns are "1", "2" and so on."""
        delimiter, width = _even_layout([text for _, text in self._top])
        return Header([str(n + 1) for n in range(max(width, least_width))], delimiter)

    def rows(
        self, header: Header, fill: bool = False, cut: bool = False
    ) -> Iterator[NumberedCells]:
        """A row with too few cells is refused unless `fill`, and one with too many unless `cut`.

        The cells that are cut off stay in the last, as the rest of its sentence.
        """
        width = len(header.names)
        below = itertools.dropwhile(lambda line: line[0] <= header.line, self._lines)
        self.header, self._reader = header, RowSplitter(below, header.delimiter, width)
        rows = self._reader.rows(self.name)
        for number, cells in self._without_repeats(header.names, rows) if header.line else rows:
            if not (text := "".join(cells)).strip():
                continue
            if INVALID in text:
                self._on_broken(BrokenLine(f"{self.name}:{number}"))
                continue
            if len(cells) != width:
                is_long = any(map(str.strip, cells[width:]))
                if (len(cells) < width and not fill) or (is_long and not cut):
                    raise DataError(
                        f"{self.name}:{number}: expected {width} columns, found {len(cells)}. Put "
                        "double quotes around a text that holds the delimiter or a line break."
                    )
                if is_long:
                    cells[width - 1] = f"{header.delimiter} ".join(cells[width - 1 :])
                cells = cells[:width] + [""] * (width - len(cells))
            yield number, cells

    def records(self, header: Header, fill: bool = False, cut: bool = False) -> Iterator[Record]:
        """`rows` by their columns' names, without white space around a cell."""
        for number, cells in self.rows(header, fill, cut):
            yield number, dict(zip(header.names, map(str.strip, cells), strict=True))

    def json_records(self) -> Iterator[Record]:
        self._reader = JsonRecords(self._lines, self.name, self._longest, self._on_broken)
        return iter(self._reader)

    def is_between_lines(self) -> bool:
        """Whether the lines after the last record would be read as the first ones were."""
        if isinstance(self._reader, JsonRecords):
            return self._reader.has_whole_lines
        return not self._is_reordered

    def takes_quotes_for_text(self) -> bool:
        return isinstance(self._reader, RowSplitter) and self._reader.takes_quotes_for_text

    def lines(self, heading: Iterable[NumberedLine]) -> Iterator[NumberedLine]:
        """For a list with no columns: its filled lines but for `heading`, without padding."""
        left_out = {"", *(text.strip().rstrip(PADDING) for _, text in heading)}
        for number, text in self._lines:
            if (text := text.removeprefix(BYTE_ORDER_MARK).strip().rstrip(PADDING)) not in left_out:
                yield number, text

    def _without_repeats(
        self, header: Sequence[str], rows: Iterable[NumberedCells]
    ) -> Iterator[NumberedCells]:
        """Joined tables repeat their header. Cells come in the first one's order of columns."""
        names = [name.lower() for name in header]
        known, places = {*names, ""}, None
        for number, cells in rows:
            if cells[0].strip().lower() in known:
                found = [cell.strip().lower() for cell in cells]
                if sorted(filter(None, found)) == sorted(filter(None, names)):
                    places = (
                        None if found == names else [found.index(n) for n in names if n in found]
                    )
                    self._is_reordered = places is not None
                    continue
            if places and len(places) == len(names) <= len(cells):
                cells = [cells[place] for place in places] + cells[len(names) :]
            yield number, cells


def without_heading(
    lines: Iterable[NumberedLine], heading: Iterable[NumberedLine] = ()
) -> Iterator[NumberedLine]:
    """Leaves out blank lines, and those of `heading` wherever they stand."""
    left_out = {"", *(text.rstrip(PADDING) for _, text in heading)}
    for line in lines:
        if line[1].removeprefix(BYTE_ORDER_MARK).rstrip(PADDING) not in left_out:
            yield line


def loose_cells(text: str) -> list[str]:
    """The filled cells of a line of any table or of JSON, whatever parts them."""
    return list(filter(None, map(str.strip, _LOOSE_CELL.findall(text))))


def log_titles(name: str, titles: Iterable[NumberedLine]) -> None:
    for number, text in titles:
        logger.info("%s:%d: passed over the title %s", name, number, shown(text))


def shown(text: str) -> str:
    """A line, for a message."""
    return repr(excerpt(text))


def missing_column(place: str, column: str, names: Iterable[str], key: str) -> DataError:
    some = [name[:40] for name in itertools.islice(names, 30)]
    advice = f"Set {key}. {suggest(column, some)}" if key else suggest(column, some)
    return DataError(f'{place}: there is no column "{column}". {advice}')


def _names(text: str, delimiter: str) -> list[str]:
    """The cells of one line, without the empty ones that spreadsheets put at its end."""
    text = text[:_LONGEST_HEADER].removeprefix(BYTE_ORDER_MARK).rstrip(f"{delimiter} \t")
    (cells,) = split_leniently([text], delimiter)
    return [cell.strip() for cell in cells]


def _even_layout(lines: list[str]) -> tuple[str, int]:
    """The delimiter that gives every row as many cells, and how many. Prose has commas: last."""
    for delimiter in "\t;|,":
        quoted = list(map(len, split_leniently(lines, delimiter)))
        bare = [line.count(delimiter) + 1 for line in lines]
        # The last row may be cut off, and a lone quote may have swallowed all the others.
        for widths in (quoted[:-1], bare, quoted):
            if len(set(widths)) == 1 and widths[0] > 1:
                return delimiter, widths[0]
    # Rows of several widths are then refused by line, and not taken whole for texts.
    if lines and all("\t" in line for line in lines):
        return "\t", lines[0].count("\t") + 1
    return NO_DELIMITER, 1
