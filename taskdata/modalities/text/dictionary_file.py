"""Reads and writes a `dict.txt`: lines of a token and its count."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterable

from taskdata.errors import DataError
from taskdata.modalities.text.dictionary import SPECIALS, Dictionary

logger = logging.getLogger(__name__)

DICTIONARY_FILE = "dict.txt"
_OVERWRITE = "#fairseq:overwrite"
_BLANKS = " \t"  # Other white space, such as U+0085, is part of tokens.
_COUNT = re.compile(r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
# Two words or more, the last with no digit: so neither an entry, nor one that has lost its count.
_HEADING = re.compile(r"[^ \t,;][ \t,;]+[^ \t,;\d]+[,;]*$")
_LONGEST_HEADING = 200


def parse_dictionary(lines: Iterable[str], name: str) -> Dictionary:
    numbered = [(number, line.rstrip(_BLANKS)) for number, line in enumerate(lines, 1)]
    rows = [(number, line) for number, line in numbered if line.strip(" \t,;")]
    rows = _below_heading(rows, name)
    if not rows:
        raise DataError(f'{name} lists no tokens. Write one "token count" on each line.')
    # In fairseq's form a token may end in a comma, so a table is one only if every line says so.
    tables = (mark for mark in ",;" if all(_table_token(line, mark) for _, line in rows))
    delimiter = next(tables, None)
    words, seen = [], set(SPECIALS)
    for number, line in rows:
        word = _table_token(line, delimiter) if delimiter else _token(line)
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


def _below_heading(rows: list[tuple[int, str]], name: str) -> list[tuple[int, str]]:
    """Passing over a damaged entry would shift every id, so a heading must look like one."""

    def is_no_entry(row: tuple[int, str]) -> bool:
        return _token(row[1]) is None and not any(_table_token(row[1], mark) for mark in ",;")

    heading = list(itertools.takewhile(is_no_entry, rows))
    if not heading or len(heading) == len(rows):
        return rows
    number, last = heading[-1]
    if len(last) > _LONGEST_HEADING or not _HEADING.search(last):
        return rows
    logger.warning("%s:%d: taking %r for a heading. Tokens start below it", name, number, last)
    return rows[len(heading) :]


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
    token = token.strip(_BLANKS)
    is_quoted = len(token) > 2 and token[0] == token[-1] == '"'
    return token[1:-1].replace('""', '"') if is_quoted else token or None
