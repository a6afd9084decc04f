"""BERT's masking, for a whole batch at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.loading.collators import padding_mask
from taskdata.modalities.masking import lowest, random_scores
from taskdata.modalities.text.words import Words


@dataclass(frozen=True)
class BertMasking:
    mask_prob: float
    leave_unmasked_prob: float
    random_token_prob: float
    mask_index: int
    pad_index: int
    #: The ids that a random token is one of.
    ordinary_ids: np.ndarray
    #: If given, a word's tokens are chosen together, and share their fate.
    words: Words | None

    def __call__(
        self, tokens: np.ndarray, lengths: np.ndarray, padding: np.ndarray, sample_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Corrupts the tokens in place. The target is `<pad>` except at the chosen positions."""
        scores = random_scores(sample_keys, tokens.shape[1], "positions")
        if self.words is None:
            chosen = np.flatnonzero(self._choose(scores, lengths, padding.copy(), sample_keys))
            fate_keys = position_keys = keys.derive_each(0, scores.ravel()[chosen])
        else:
            numbers, counts = self.words.number(tokens, lengths)
            words = self._choose(scores, counts, padding_mask(counts, tokens.shape[1]), sample_keys)
            chosen = np.flatnonzero(np.take_along_axis(words, numbers, 1) & ~padding)
            fate_keys = keys.derive_each(0, np.take_along_axis(scores, numbers, 1).ravel()[chosen])
            piece_scores = random_scores(sample_keys, tokens.shape[1], "pieces")
            position_keys = keys.derive_each(0, piece_scores.ravel()[chosen])

        target = np.full(tokens.shape, self.pad_index, tokens.dtype)
        originals = target.ravel()[chosen] = tokens.ravel()[chosen]
        # A key's two halves are two random numbers.
        fate = (fate_keys >> np.uint64(32)).view(np.int64) * 2.0**-32
        picks = (position_keys & np.uint64(2**32 - 1)).view(np.int64) * len(self.ordinary_ids) >> 32
        replaced = np.where(
            fate >= 1 - self.random_token_prob, self.ordinary_ids[picks], self.mask_index
        )
        tokens.put(chosen, np.where(fate < self.leave_unmasked_prob, originals, replaced))
        return tokens, target

    def _choose(
        self, scores: np.ndarray, lengths: np.ndarray, barred: np.ndarray, sample_keys: np.ndarray
    ) -> np.ndarray:
        barred[:, 0] = True  # <s> is the same in every sample.
        # Rounding by chance keeps the expected share exact in short samples too.
        counts = (lengths - 1) * self.mask_prob + keys.uniform(sample_keys, 1, "count")[:, 0]
        return lowest(scores, counts.astype(np.int64), barred)
