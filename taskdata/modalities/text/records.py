"""One column of JSON Lines or CSV."""

from __future__ import annotations

import itertools
import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from taskdata.encodings import csv, read_lines
from taskdata.errors import DataError, suggest

logger = logging.getLogger(__name__)

#: The config keys that name a column.
TEXT_KEY, LABEL_KEY = "text_column", "label_column"
MAX_RECORD_CHARACTERS = 1 << 25
_HEADER_WITHIN = 20  # Lines.
_LONGEST_HEADER = 1 << 16
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\uffff"
# JSON can spell these, and scraped text has them, but UTF-8 text files cannot hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MAY_SPELL_THOSE = re.compile(r"\\u(?:0000|[dD])")


def read_json_lines(file: BinaryIO, name: str, column: str, key: str = TEXT_KEY) -> Iterator[str]:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1):
        if not (line := line.strip().removeprefix("\ufeff")):  # Joined files keep their marks.
            continue
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or a huge number")
            raise DataError(
                f"{name}:{number}: broken JSON ({cause}). Put one whole object on each line."
            ) from None
        if not isinstance(record, dict):
            raise DataError(
                f'{name}:{number}: expected one object on each line, such as {{"{column}": "..."}}.'
            )
        if column not in record:
            raise _no_column(f"{name}:{number}", column, record, key)
        text = record[column]
        if key == LABEL_KEY and isinstance(text, int | float):
            text = str(text)
        if not isinstance(text, str | None):
            raise DataError(
                f'{name}:{number}: "{column}" is {type(text).__name__}, not text. '
                f"Set {key} to a column of text."
            )
        text = text or ""
        yield _NOT_TEXT.sub("\ufffd", text) if _MAY_SPELL_THOSE.search(line) else text


def read_csv(file: BinaryIO, name: str, column: str, key: str = TEXT_KEY) -> Iterator[str]:
    """`column` is a name in the header, or a number from 1 for a table with no header."""
    lines = enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1)
    opening = list(itertools.islice(((n, line) for n, line in lines if line.strip()), 1))
    if not opening:
        return
    opening += itertools.islice(lines, _HEADER_WITHIN - 1)
    if re.fullmatch(r"[1-9][0-9]{0,5}", column):
        place, width = int(column) - 1, None
        delimiter = _delimiter_of([line[:_LONGEST_HEADER] for _, line in opening])
    else:
        above, delimiter, place, width = _find_header(opening, name, column, key)
        del opening[: above + 1]
    for number, cells in _rows(itertools.chain(opening, lines), name, delimiter):
        if not any(map(str.strip, cells)):
            continue
        width = width or max(len(cells), place + 1)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise DataError(
                f"{name}:{number}: expected {width} columns, found {len(cells)}. Put double quotes "
                "around a text that holds the delimiter or a line break."
            )
        yield cells[place]


def _find_header(
    opening: list[tuple[int, str]], name: str, column: str, key: str
) -> tuple[int, str, int, int]:
    """How many lines are above the header, its delimiter, the column's place, and its width."""
    for above, (number, line) in enumerate(opening):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = _cells(line, delimiter)
            places = [n for n, cell in enumerate(cells) if cell == column]
            places = places or [n for n, cell in enumerate(cells) if cell.lower() == column.lower()]
            if len(places) > 1:
                raise DataError(f'{name}:{number}: two columns are named "{column}". Rename one.')
            # A line as full as this one is a row of data, and then this one is too.
            fullest = max(
                (len(_cells(title, delimiter)) for _, title in opening[:above]), default=0
            )
            if places and (fullest < len(cells) or fullest == 1):
                if above:
                    logger.info("%s: passed over the lines above the header, line %d", name, number)
                delimiter = delimiter if delimiter in line else _NO_DELIMITER
                return above, delimiter, places[0], len(cells)
    number, first = opening[0]
    names = _cells(first, max(_DELIMITERS, key=first.count))
    raise _no_column(f"{name}:{number}", column, names, key)


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line by itself, without the empty cells that spreadsheets put at its end."""
    line = line[:_LONGEST_HEADER].rstrip(f"{delimiter} \t")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _delimiter_of(lines: list[str]) -> str:
    """The one that gives every row the same number of cells. Prose has commas, so they go last."""
    for delimiter in "\t;|,":
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        widths = [len(row) for row in rows if row]
        if widths and widths[0] > 1 and len(set(widths[:-1])) <= 1:  # The last may be cut off.
            return delimiter
    return _NO_DELIMITER


def _rows(
    lines: Iterator[tuple[int, str]], name: str, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of its first line."""
    taken: list[tuple[int, str]] = []
    put_back: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while entry := put_back.popleft() if put_back else next(lines, None):
            size = (size if taken else 0) + len(entry[1]) + 32  # Each line costs memory too.
            taken.append(entry)
            if size > MAX_RECORD_CHARACTERS + 32:
                raise DataError(
                    f"{name}:{taken[0][0]}: a row may have {MAX_RECORD_CHARACTERS:,} characters. "
                    "Look for a quote that is not closed."
                )
            yield entry[1].rstrip(" \t".replace(delimiter, "")) + "\n"

    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield taken[0][0], row
                taken.clear()
            return
        except csv.Error:
            (number, line), *others = taken
            if delimiter not in ("\t", _NO_DELIMITER):
                raise DataError(
                    f"{name}:{number}: a quote in this row is not closed, or text follows it. "
                    'Inside a quoted text, write a quote as "".'
                ) from None
            # Most writers of such files never quote, so this quote is part of the text.
            put_back.extendleft(reversed(others))
            taken.clear()
            yield number, line.split(delimiter)


def _no_column(place: str, column: str, names: Iterable[str], key: str) -> DataError:
    shown = [name[:40] for name in itertools.islice(names, 30)]
    return DataError(f'{place}: there is no column "{column}". Set {key}. {suggest(column, shown)}')
