"""BERT's masking, for a whole batch at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.modalities.masking import lowest, random_scores
from taskdata.modalities.text.dictionary import PAD, SPECIALS


@dataclass(frozen=True)
class BertMasking:
    mask_prob: float
    leave_unmasked_prob: float
    random_token_prob: float
    mask_index: int
    vocabulary_size: int

    def __call__(
        self, tokens: np.ndarray, lengths: np.ndarray, padding: np.ndarray, sample_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corrupted tokens, and a target that is `<pad>` except at the chosen positions."""
        barred = padding.copy()
        barred[:, 0] = True  # <s> is the same in every sample.
        # Rounding by chance keeps the expected share exact in short samples too.
        counts = (lengths - 1) * self.mask_prob + keys.uniform(sample_keys, 1, "count")[:, 0]
        scores = random_scores(sample_keys, tokens.shape[1], "positions")
        chosen = np.flatnonzero(lowest(scores, counts.astype(np.int64), barred))

        source, target = tokens.copy(), np.full_like(tokens, PAD)
        originals = target.ravel()[chosen] = tokens.ravel()[chosen]
        position_keys = keys.derive_each(0, scores.ravel()[chosen])
        fate, pick = (keys.uniform(position_keys, 1, name)[:, 0] for name in ("fate", "word"))
        words = (pick * (self.vocabulary_size - len(SPECIALS) - 1)).astype(np.int64) + len(SPECIALS)
        words += words >= self.mask_index
        replaced = np.where(fate >= 1 - self.random_token_prob, words, self.mask_index)
        source.ravel()[chosen] = np.where(fate < self.leave_unmasked_prob, originals, replaced)
        return source, target
