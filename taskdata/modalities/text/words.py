"""Which tokens make up a word, for masks that take whole words."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata.errors import ConfigError
from taskdata.modalities.text.dictionary import Dictionary

_LEAST_MARKED_SHARE = 0.01
_BYTE_LEVEL_SPACES = ("Ġ", "Ċ", "ĉ")  # GPT-2's space, line feed and tab.


@dataclass(frozen=True)
class Words:
    """By id: whether a token always starts a word, and whether it always ends one."""

    starts: np.ndarray
    ends: np.ndarray

    def number(self, tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's word, from 0 in each row, and each row's number of words."""
        is_first = self.starts[tokens]
        is_first[:, 1:] |= self.ends[tokens[:, :-1]]
        numbers = is_first.cumsum(axis=1) - 1
        return numbers, numbers[np.arange(len(tokens)), lengths - 1] + 1


def find_words(dictionary: Dictionary) -> Words:
    """From the mark that the dictionary's pieces of words carry most often."""
    symbols = dictionary.symbols

    def having(prefix: str | tuple[str, ...] = "", suffix: str = "") -> np.ndarray:
        return np.array([s.startswith(prefix) and s.endswith(suffix) for s in symbols])

    never = np.zeros(len(symbols), bool)
    byte_level, sentence_piece, word_piece = having(_BYTE_LEVEL_SPACES), having("▁"), having("##")
    continued, closed = having(suffix="@@"), having(suffix="</w>")
    marked, starts, ends = max(
        (byte_level, byte_level, never),
        (sentence_piece, sentence_piece, never),
        (word_piece, ~word_piece, never),
        (continued, never, ~continued),
        (closed, never, closed),
        key=lambda convention: convention[0].sum(),
    )
    if marked.mean() < _LEAST_MARKED_SHARE:
        _require_plain_words(dictionary)
        starts = ~never
    special = np.isin(np.arange(len(symbols)), dictionary.special_ids())
    return Words(starts | special, ends | special)


def _require_plain_words(dictionary: Dictionary) -> None:
    if dictionary.splits_words:
        raise ConfigError(
            "mask_whole_words is set, but the tokenizer's pieces do not show where words start, "
            "as with Ġ, ▁ or ##. Use a tokenizer whose pieces do, or turn it off."
        )
    if sum(map(str.isdigit, dictionary.symbols)) > 0.9 * len(dictionary):
        raise ConfigError(
            "mask_whole_words is set, but the dictionary's tokens are numbers, which do not show "
            "where words start. For RoBERTa's dict.txt, set tokenizer=FacebookAI/roberta-base."
        )
