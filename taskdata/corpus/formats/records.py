"""One column of JSON Lines or CSV, as texts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import BinaryIO

from taskdata.corpus.delimited import Table, missing_column
from taskdata.corpus.quoting import MAX_RECORD_CHARACTERS
from taskdata.errors import DataError
from taskdata.system.text import read_lines

#: The config keys that name a column.
TEXT_KEY, LABEL_KEY = "text_column", "label_column"


def read_json_lines(
    file: BinaryIO, name: str, column: str, key: str = TEXT_KEY
) -> Iterator[str | None]:
    """None stands for a null."""
    for number, record in _table(file, name).json_records():
        if column not in record:
            raise missing_column(f"{name}:{number}", column, record, key)
        cell = record[column]
        if isinstance(cell, str):
            yield _encodable(cell)
        elif cell is None or (isinstance(cell, float) and math.isnan(cell)):
            yield None
        elif key == LABEL_KEY and isinstance(cell, int | float):
            yield str(cell)
        else:
            raise DataError(
                f'{name}:{number}: "{column}" is {type(cell).__name__}, not text. '
                f"Set {key} to a column of text."
            )


def read_csv(file: BinaryIO, name: str, column: str, key: str = TEXT_KEY) -> Iterator[str]:
    """`column` is a name in the header, or a number from 1 for a table with no header."""
    table = _table(file, name)
    if table.opening:
        is_number = re.fullmatch(r"[1-9][0-9]{0,5}", column)
        header = (
            table.numbered_header(int(column)) if is_number else table.require_header(column, key)
        )
        (place,) = header.places(column)
        for _, cells in table.rows(header):
            yield cells[place]


def _table(file: BinaryIO, name: str) -> Table:
    """Of a file that is unpacked already."""
    return Table(enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1), name)


def _encodable(text: str) -> str:
    """JSON can spell zeros and halves of characters, and scraped text has them. A file cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text.replace("\0", "\ufffd")
