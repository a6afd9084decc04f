"""One column of JSON Lines or CSV."""

from __future__ import annotations

import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from taskdata.corpus.delimited import (
    BYTE_ORDER_MARK,
    MAX_RECORD_CHARACTERS,
    NO_DELIMITER,
    read_rows,
    without_repeats,
)
from taskdata.errors import DataError, suggest
from taskdata.system.text import csv, read_lines

logger = logging.getLogger(__name__)

#: The config keys that name a column.
TEXT_KEY, LABEL_KEY = "text_column", "label_column"
_HEADER_WITHIN = 20  # Lines.
_LONGEST_HEADER = 1 << 16
_DELIMITERS = ",\t;|"
# JSON can spell these, and scraped text has them, but UTF-8 text files cannot hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MAY_SPELL_THOSE = re.compile(r"\\u(?:0000|[dD])")


def read_json_lines(
    file: BinaryIO, name: str, column: str, key: str = TEXT_KEY
) -> Iterator[str | None]:
    """None stands for a null."""
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1):
        if not (line := line.removeprefix(BYTE_ORDER_MARK).strip()):
            continue
        if line.startswith("["):
            raise DataError(
                f"{name}:{number}: this is a JSON array, which is not read. Put one object on "
                """each line, as "jq -c '.[]'" does."""
            )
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
        if text is None or (isinstance(text, float) and math.isnan(text)):
            yield None
            continue
        if key == LABEL_KEY and isinstance(text, int | float):
            text = str(text)
        if not isinstance(text, str):
            raise DataError(
                f'{name}:{number}: "{column}" is {type(text).__name__}, not text. '
                f"Set {key} to a column of text."
            )
        yield _NOT_TEXT.sub("\ufffd", text) if _MAY_SPELL_THOSE.search(line) else text


def read_csv(file: BinaryIO, name: str, column: str, key: str = TEXT_KEY) -> Iterator[str]:
    """`column` is a name in the header, or a number from 1 for a table with no header."""
    lines = enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1)
    opening = list(itertools.islice(((n, line) for n, line in lines if line.strip()), 1))
    if not opening:
        return
    opening += itertools.islice(lines, _HEADER_WITHIN - 1)
    if re.fullmatch(r"[1-9][0-9]{0,5}", column):
        place = int(column) - 1
        delimiter, width = _layout_of([line[:_LONGEST_HEADER] for _, line in opening])
        width = max(width, place + 1)
        rows = read_rows(itertools.chain(opening, lines), name, delimiter, width)
    else:
        above, delimiter, place, header = _find_header(opening, name, column, key)
        width, below = len(header), itertools.chain(opening[above + 1 :], lines)
        rows = without_repeats(header, read_rows(below, name, delimiter, width))
    for number, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise DataError(
                f"{name}:{number}: expected {width} columns, found {len(cells)}. Put double quotes "
                "around a text that holds the delimiter or a line break."
            )
        yield cells[place]


def _find_header(
    opening: list[tuple[int, str]], name: str, column: str, key: str
) -> tuple[int, str, int, list[str]]:
    """How many lines are above the header, its delimiter, the column's place, and its cells."""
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
                delimiter = delimiter if delimiter in line else NO_DELIMITER
                return above, delimiter, places[0], cells
    number, first = opening[0]
    names = _cells(first, max(_DELIMITERS, key=first.count))
    raise _no_column(f"{name}:{number}", column, names, key)


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line by itself, without the empty cells that spreadsheets put at its end."""
    line = line[:_LONGEST_HEADER].rstrip(f"{delimiter} \t")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _layout_of(lines: list[str]) -> tuple[str, int]:
    """The delimiter that gives every row as many cells, and how many. Prose has commas: last."""
    filled = list(filter(str.strip, lines)) or [""]
    for delimiter in "\t;|,":
        quoted = csv.reader(filled, delimiter=delimiter, skipinitialspace=True)
        widths = [len(row) for row in quoted]
        bare = [line.count(delimiter) + 1 for line in filled]
        # The last row may be cut off, and a lone quote may have swallowed all the others.
        for own in (widths[:-1], bare, widths):
            if len(set(own)) == 1 and own[0] > 1:
                return delimiter, own[0]
    # Rows of several widths are then refused by line, and not taken whole for texts.
    return (
        ("\t", filled[0].count("\t") + 1)
        if all("\t" in line for line in filled)
        else (NO_DELIMITER, 1)
    )


def _no_column(place: str, column: str, names: Iterable[str], key: str) -> DataError:
    shown = [name[:40] for name in itertools.islice(names, 30)]
    return DataError(f'{place}: there is no column "{column}". Set {key}. {suggest(column, shown)}')
