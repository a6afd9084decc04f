"""The mapping between tokens and ids, numbered as fairseq numbers it, and its `dict.txt`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from taskdata import keys
from taskdata.corpus.delimited import PADDING, log_titles, without_heading
from taskdata.corpus.quoting import NumberedLine, unquoted
from taskdata.errors import DataError
from taskdata.modalities.text.words import split_texts

BOS, PAD, EOS, UNK = range(4)
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
MASK_SYMBOL = "<mask>"
_SIZE_MULTIPLE = 8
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


class Dictionary:
    """Maps between tokens and their ids, with the methods of fairseq's `Dictionary`.

    A tokenizer has the same methods, and keeps its own ids. Otherwise the order is `<s>`, `<pad>`,
    `</s>` and `<unk>`, then the words, and then `<mask>` unless it is among them.

    Attributes:
        symbols: The tokens, in the order of their ids.
    """

    #: Whether `encode` cuts words into pieces.
    splits_words = False
    #: Whether its ids follow from the text at hand, and from no file that the user chose.
    is_counted = False
    #: How many ids a tokenizer has, before the special ones that we add. None for fairseq's ids.
    own_size: int | None = None

    def __init__(self, words: Iterable[str]) -> None:
        self.symbols = [*SPECIALS, *words]
        if MASK_SYMBOL not in self.symbols:
            self.symbols.append(MASK_SYMBOL)
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        self._bos, self._pad, self._eos, self._unk = BOS, PAD, EOS, UNK
        self._mask = self.indices[MASK_SYMBOL]

    def __len__(self) -> int:
        """Counts the tokens.

        Returns:
            The number of ids, including the special ones. An embedding needs this many rows.
        """
        return len(self.symbols)

    def __getitem__(self, index: int) -> str:
        return self.symbols[index]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self.indices

    def index(self, symbol: str) -> int:
        """Looks up a token.

        Args:
            symbol: The token.

        Returns:
            Its id, or `unk()` if the dictionary lacks it.
        """
        return self.indices.get(symbol, self._unk)

    def string(self, ids: Iterable[int]) -> str:
        """Spells out ids for a person to read.

        Args:
            ids: The ids, as a list, an array or a tensor.

        Returns:
            Their tokens, including the special ones, joined by spaces or as a tokenizer decodes.
        """
        return " ".join(self.symbols[int(index)] for index in ids)

    def bos(self) -> int:
        """Returns the id of `<s>`, which begins a sample."""
        return self._bos

    def pad(self) -> int:
        """Returns the id of `<pad>`, which fills out short rows."""
        return self._pad

    def eos(self) -> int:
        """Returns the id of `</s>`, which ends a sentence or a document."""
        return self._eos

    def unk(self) -> int:
        """Returns the id of `<unk>`, which stands for any token that the dictionary lacks."""
        return self._unk

    def mask(self) -> int:
        """Returns the id of `<mask>`, which replaces a token that is to be predicted."""
        return self._mask

    def special_ids(self) -> list[int]:
        return [self._bos, self._pad, self._eos, self._unk, self._mask]

    def _control_ids(self) -> list[int]:
        return [self._bos, self._pad, self._eos, self._mask]

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids end to end, and how many each has. No text gives a control token."""
        words, places, counts = split_texts(texts)
        return self.ids_of(words).take(places), counts

    def ids_of(self, words: list[str]) -> np.ndarray:
        ids = np.fromiter(map(self.indices.get, words, itertools.repeat(UNK)), np.int64)
        ids[np.isin(ids, self._control_ids())] = UNK
        return ids

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an id's meaning does."""
        return keys.digest("\n".join(self.symbols))

    @cached_property
    def encoding_identity(self) -> str:
        """Changes when `encode` may."""
        return self.fingerprint


def dictionary_lines(counts: Mapping[str, int], max_words: int | None) -> list[str]:
    """A `dict.txt`: by falling count, ties in code-point order, filled up to a multiple of 8."""
    ordinary = counts.keys() - {*SPECIALS, MASK_SYMBOL}
    words = sorted(sorted(ordinary), key=counts.__getitem__, reverse=True)[:max_words]
    spare = -(len(SPECIALS) + len(words)) % _SIZE_MULTIPLE
    made_up = (f"madeupword{number:04d}" for number in itertools.count())
    filling = itertools.islice((word for word in made_up if word not in counts), spare)
    return [f"{word} {counts.get(word, 0)}" for word in (*words, *filling)]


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


def _heading(rows: list[NumberedLine]) -> list[NumberedLine]:
    """Passing over a damaged entry would shift every id, so a heading must look like one."""

    def is_no_entry(row: NumberedLine) -> bool:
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
