"""The mapping between tokens and ids, numbered as fairseq numbers it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from taskdata import keys
from taskdata.errors import DataError

BOS, PAD, EOS, UNK = range(4)
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
MASK_SYMBOL = "<mask>"
_SIZE_MULTIPLE = 8
_ENTRY = re.compile(r"(.*)[ \t](-?\d+)( #fairseq:overwrite)?", re.DOTALL)


class Dictionary:
    """`<s>`, `<pad>`, `</s>` and `<unk>`, then the words, then `<mask>` unless it is among them."""

    def __init__(self, words: Iterable[str]) -> None:
        self.symbols = [*SPECIALS, *words]
        if MASK_SYMBOL not in self.symbols:
            self.symbols.append(MASK_SYMBOL)
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def from_lines(cls, lines: Iterable[str], name: str) -> Dictionary:
        """Reads a `dict.txt`: lines of a token, a space and a count."""
        words, seen = [], set(SPECIALS)
        for number, line in enumerate(lines, 1):
            if not line.strip(" \t"):
                continue
            entry = _ENTRY.fullmatch(line.rstrip(" \t"))
            if entry is None:
                raise DataError(
                    f'{name}:{number}: expected "token count", found {line[:80]!r}. Mend the line.'
                )
            word = entry[1].strip(" \t")
            if word in seen and not entry[3]:
                raise DataError(
                    f'{name}:{number}: "{word}" already has an id. Remove the line, or end it '
                    'with " #fairseq:overwrite" to give the token a new one.'
                )
            seen.add(word)
            words.append(word)
        if not words:
            raise DataError(f'{name} lists no tokens. Write one "token count" on each line.')
        return cls(words)

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, index: int) -> str:
        return self.symbols[index]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self.indices

    def index(self, symbol: str) -> int:
        return self.indices.get(symbol, UNK)

    def string(self, ids: Iterable[int]) -> str:
        """The tokens with these ids, special ones too, joined by spaces."""
        return " ".join(self.symbols[int(index)] for index in ids)

    def bos(self) -> int:
        return BOS

    def pad(self) -> int:
        return PAD

    def eos(self) -> int:
        return EOS

    def unk(self) -> int:
        return UNK

    def mask(self) -> int:
        return self.indices[MASK_SYMBOL]

    @cached_property
    def fingerprint(self) -> str:
        return keys.digest("\n".join(self.symbols))


def dictionary_lines(counts: Mapping[str, int], max_words: int | None) -> list[str]:
    """A `dict.txt`: by falling count, ties in code-point order, filled up to a multiple of 8."""
    words = sorted(counts.keys() - SPECIALS, key=lambda word: (-counts[word], word))[:max_words]
    spare = -(len(SPECIALS) + len(words)) % _SIZE_MULTIPLE
    made_up = (f"madeupword{number:04d}" for number in itertools.count())
    filling = itertools.islice((word for word in made_up if word not in counts), spare)
    return [f"{word} {counts.get(word, 0)}" for word in (*words, *filling)]
