"""The mapping between tokens and ids, numbered as fairseq numbers it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from taskdata import keys

BOS, PAD, EOS, UNK = range(4)
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
MASK_SYMBOL = "<mask>"
_SIZE_MULTIPLE = 8


class Dictionary:
    """`<s>`, `<pad>`, `</s>` and `<unk>`, then the words, then `<mask>` unless it is among them."""

    #: Whether `encode` cuts words into pieces.
    splits_words = False
    #: Whether its ids follow from the text at hand, and from no file that the user chose.
    _is_counted = False

    def __init__(self, words: Iterable[str]) -> None:
        self.symbols = [*SPECIALS, *words]
        if MASK_SYMBOL not in self.symbols:
            self.symbols.append(MASK_SYMBOL)
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        self._bos, self._pad, self._eos, self._unk = BOS, PAD, EOS, UNK
        self._mask = self.indices[MASK_SYMBOL]

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, index: int) -> str:
        return self.symbols[index]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self.indices

    def index(self, symbol: str) -> int:
        return self.indices.get(symbol, self._unk)

    def string(self, ids: Iterable[int]) -> str:
        """The tokens with these ids, special ones too, joined by spaces."""
        return " ".join(self.symbols[int(index)] for index in ids)

    def bos(self) -> int:
        return self._bos

    def pad(self) -> int:
        return self._pad

    def eos(self) -> int:
        return self._eos

    def unk(self) -> int:
        return self._unk

    def mask(self) -> int:
        return self._mask

    def special_ids(self) -> list[int]:
        return [self._bos, self._pad, self._eos, self._unk, self._mask]

    def _control_ids(self) -> list[int]:
        return [self._bos, self._pad, self._eos, self._mask]

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids end to end, and how many each has. No text gives a control token."""
        split = [text.split() for text in texts]
        words = itertools.chain.from_iterable(split)
        ids = np.fromiter(map(self.indices.get, words, itertools.repeat(UNK)), np.int64)
        ids[np.isin(ids, self._control_ids())] = UNK
        return ids, np.fromiter(map(len, split), np.int64, len(split))

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an id's meaning does."""
        return keys.digest("\n".join(self.symbols))

    def encoding_identity(self) -> str:
        """Changes when `encode` may."""
        return self.fingerprint


def dictionary_lines(counts: Mapping[str, int], max_words: int | None) -> list[str]:
    """A `dict.txt`: by falling count, ties in code-point order, filled up to a multiple of 8."""
    ordinary = counts.keys() - {*SPECIALS, MASK_SYMBOL}
    words = sorted(ordinary, key=lambda word: (-counts[word], word))[:max_words]
    spare = -(len(SPECIALS) + len(words)) % _SIZE_MULTIPLE
    made_up = (f"madeupword{number:04d}" for number in itertools.count())
    filling = itertools.islice((word for word in made_up if word not in counts), spare)
    return [f"{word} {counts.get(word, 0)}" for word in (*words, *filling)]
