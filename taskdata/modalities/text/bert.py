"""BERT's masking, for a whole batch at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.modalities.masking import lowest
from taskdata.modalities.text.dictionary import PAD, SPECIALS


@dataclass(frozen=True)
class BertMasking:
    mask_prob: float
    leave_unmasked_prob: float
    random_token_prob: float
    mask_index: int
    vocabulary_size: int

    def __call__(
        self, tokens: np.ndarray, padding: np.ndarray, sample_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corrupted tokens, and a target that is `<pad>` except at the chosen positions."""
        allowed = ~padding
        allowed[:, 0] = False  # <s> is the same in every sample.
        # Rounding by chance keeps the expected share exact in short samples too.
        counts = allowed.sum(axis=1) * self.mask_prob + keys.uniform(sample_keys, 1, "count")[:, 0]
        scores = keys.bits(sample_keys, tokens.shape[1], "positions")
        chosen = np.flatnonzero(lowest(scores, counts.astype(np.int64), allowed))

        source, target = tokens.copy(), np.full_like(tokens, PAD)
        originals = target.ravel()[chosen] = tokens.ravel()[chosen]
        fate, pick = keys.uniform(scores.ravel()[chosen], 2, "fate").T
        words = (pick * (self.vocabulary_size - len(SPECIALS) - 1)).astype(np.int64) + len(SPECIALS)
        words += words >= self.mask_index
        replaced = np.where(fate >= 1 - self.random_token_prob, words, self.mask_index)
        source.ravel()[chosen] = np.where(fate < self.leave_unmasked_prob, originals, replaced)
        return source, target
