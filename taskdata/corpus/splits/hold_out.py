"""`valid_fraction`: which samples are held out."""

from __future__ import annotations

import numpy as np

from taskdata import keys
from taskdata.errors import DataError


def held_out(side_keys: np.ndarray, fraction: float, address: str) -> np.ndarray:
    """A sample's side follows from its own key, not from the seed or the other samples."""
    chances = keys.uniform(keys.derive_each(0, side_keys), 1, "hold out")[:, 0]
    if not len(chances) or chances.min() == chances.max():
        raise DataError(f"{address} has too few distinct samples to share. Set valid_fraction=0.")
    # Neither side is empty.
    return ((chances < fraction) | (chances == chances.min())) & (chances < chances.max())
