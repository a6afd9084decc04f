"""Reads and writes a `dict.txt`: lines of a token and its count."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from taskdata.corpus.delimited import PADDING, log_titles, without_heading
from taskdata.corpus.quoting import Line, unquoted
from taskdata.errors import DataError
from taskdata.modalities.text.dictionary import SPECIALS, Dictionary

DICTIONARY_FILE = "dict.txt"
_OVERWRITE = "#fairseq:overwrite"
_BLANKS = " \t"  # Other white space, such as U+0085, is part of tokens.
_COUNT = re.compile(r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
# Two words or more, the last with no digit: so neither an entry, nor one that has lost its count.
_HEADING = re.compile(r"[^ \t,;][ \t,;]+[^ \t,;\d]+[,;]*$")
_LONGEST_HEADING = 200
_HEADING_WORD = re.compile(
    r"n|num|number|\w*(?:counts?|freq(?:s|uency|uencies)?)|occurrences|total|cnt"
    r"|dict(?:ionary)?|vocab(?:ulary)?|tokens|words|list|export",
    re.IGNORECASE,
)
_LOST_COUNT = re.compile(
    r"[ \t,;]\"?(?:nan|n/?a|<na>|null|none|-?inf|#\S+|[-?]+)[\",;]*$", re.IGNORECASE
)


def parse_dictionary(lines: Iterable[str], name: str) -> Dictionary:
    rows = [(n, line.rstrip(_BLANKS)) for n, line in enumerate(lines, 1) if line.strip(PADDING)]
    if heading := _heading(rows):
        log_titles(name, heading[-1:])
        rows = list(without_heading(rows, heading))
    if not rows:
        raise DataError(f'{name} lists no tokens. Write one "token count" on each line.')
    # In fairseq's form a token may end in a comma, so a table is one only if every line says so.
    tables = (mark for mark in ",;" if all(_table_token(line, mark) for _, line in rows))
    delimiter = next(tables, None)
    tokens = [_table_token(line, delimiter) if delimiter else _token(line) for _, line in rows]
    words, seen = [], set(SPECIALS)
    tokens = _unquoted(tokens, delimiter) if delimiter else tokens
    for (number, line), word in zip(rows, tokens, strict=True):
        if word is None:
            raise DataError(
                f'{name}:{number}: expected "token count", found {line[:80]!r}. Mend the line.'
            )
        if word in seen and not line.endswith(_OVERWRITE):
            raise DataError(
                f'{name}:{number}: "{word[:80]}" already has an id. Remove the line, or end it '
                f'with " {_OVERWRITE}" to give the token a new one.'
            )
        seen.add(word)
        words.append(word)
    return Dictionary(words)


def format_dictionary(dictionary: Dictionary) -> str:
    """A `dict.txt` that gives the same ids. A dictionary keeps no counts, so each is 1."""
    words, lines, seen = dictionary.symbols[len(SPECIALS) :], [], set(SPECIALS)
    # Only a table can quote a token that has blanks at an end.
    is_table = any(_token(f"{word} 1") != word for word in words)
    for word in words:
        line = '"{}",1'.format(word.replace('"', '""')) if is_table else f"{word} 1"
        lines.append(f"{line} {_OVERWRITE}\n" if word in seen else f"{line}\n")
        seen.add(word)
    return "".join(lines)


def _heading(rows: list[Line]) -> list[Line]:
    """Passing over a damaged entry would shift every id, so a heading must look like one."""

    def is_no_entry(row: Line) -> bool:
        return _token(row[1]) is None and not any(_table_token(row[1], mark) for mark in ",;")

    heading = list(itertools.takewhile(is_no_entry, rows))
    if not 0 < len(heading) < len(rows) or any(_LOST_COUNT.search(line) for _, line in heading):
        return []
    number, last = heading[-1]
    if len(last) > _LONGEST_HEADING or not _HEADING.search(last):
        return []
    *others, last_word = re.split(f"[{PADDING}]+", last.strip(PADDING))
    is_set_apart = rows[len(heading)][0] > number + 1
    is_named = _HEADING_WORD.fullmatch(last_word.strip("\"':"))
    return heading if is_named or is_set_apart or len(others) > 1 else []


def _token(line: str) -> str | None:
    line = line.removesuffix(_OVERWRITE).rstrip(_BLANKS)
    gap = max(map(line.rfind, _BLANKS))
    if gap < 0 or not _COUNT.fullmatch(line, gap + 1):
        return None
    return line[:gap].strip(_BLANKS) or line[:gap]  # Dictionaries of characters list the space.


def _table_token(line: str, delimiter: str) -> str | None:
    line = line.removesuffix(_OVERWRITE).rstrip(_BLANKS + delimiter)
    token, _, count = line.rpartition(delimiter)
    if not _COUNT.fullmatch(count.strip(' \t"')):
        return None
    return token.strip(_BLANKS) or None


def _unquoted(cells: list[str | None], delimiter: str) -> list[str | None]:
    """A quote that a writer would have doubled shows that all are parts of their tokens."""
    with_quotes = {cell for cell in cells if cell and '"' in cell}
    tokens = {cell: unquoted(cell) for cell in with_quotes if len(cell) > 2 and cell[0] == '"'}
    quoted = {cell for cell, token in tokens.items() if token != cell}
    if quoted != with_quotes and not any(delimiter in cell for cell in quoted):
        return cells
    return [cell and tokens.get(cell, cell) for cell in cells]
