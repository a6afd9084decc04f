"""A row of token ids as text that can be read, with each token's fate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from taskdata.modalities.text.dictionary import Dictionary

_LONGEST_CHARACTER = 4  # In bytes of UTF-8, each of which may be a token.


class Piece(NamedTuple):
    """A token, or the few that share one character."""

    space: str
    text: str
    #: "masked", or with BERT's masks also "kept" or "swapped". Empty for a visible token.
    fate: str
    is_special: bool
    #: What the model gets in place of a swapped one.
    instead: str


def pieces_of(
    dictionary: Dictionary, given: np.ndarray, mask: np.ndarray | None, target: np.ndarray | None
) -> list[Piece]:
    """The text before any masking. `target` is given with BERT's masks, which change the ids."""
    chosen = np.zeros(len(given), bool) if mask is None else mask[: len(given)]
    ids = given if target is None else np.where(chosen, target[: len(given)], given)
    special, pieces = set(dictionary.special_ids()), []
    for start, end, text in _decoded(dictionary, ids.tolist()):
        fate, instead, own = "", "", given[start:end]
        if chosen[start:end].any():
            fate = "masked"
            if target is not None and dictionary.mask() not in own:
                fate = "kept" if (own == ids[start:end]).all() else "swapped"
                instead = dictionary.string(own).strip() if fate == "swapped" else ""
        # A token of nothing but white space keeps it, so that it can be seen to be masked.
        word = text.lstrip(" ") or text
        pieces.append(Piece(text.removesuffix(word), word, fate, ids[start] in special, instead))
    return pieces


def _decoded(dictionary: Dictionary, ids: list[int]) -> Iterator[tuple[int, int, str]]:
    """Each piece is decoded after the one before it, since the space between depends on both."""
    before = start = 0
    while start < len(ids):
        context = dictionary.string(ids[before:start])
        ends = range(start + 1, min(start + _LONGEST_CHARACTER, len(ids)) + 1)
        whole = (n for n in ends if not dictionary.string(ids[start:n]).endswith("\ufffd"))
        end = next(whole, start + 1)
        both = dictionary.string(ids[before:end])
        text = both[len(context) :] if both.startswith(context) else None
        yield start, end, dictionary.string(ids[start:end]) if text is None else text
        before, start = start, end
