"""The chance that a batch may use."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from taskdata import keys

pass_number = ContextVar("pass_number", default=0)


def current_pass() -> int:
    """Tells a dataset which pass over its samples is being loaded, as for a curriculum.

    Call it in `__getitem__`, a collator or a transform. It is right in any kind of worker and after
    a resume. It takes the place of `set_epoch`, which cannot work when batches are made ahead and
    an epoch may span passes. A sample's size must not depend on it.

    Returns:
        The pass of the batch that is being made, counted from 0. In validation it is always 0.

    Example:
        >>> class Passes:
        ...     def __len__(self):
        ...         return 2
        ...
        ...     def __getitem__(self, index):
        ...         return taskdata.current_pass()
        >>> batches = taskdata.build_loader(Passes())
        >>> [batch["source"].tolist() for epoch in range(2) for batch in batches]
        [[0, 0], [1, 1]]
    """
    return pass_number.get()


@dataclass(frozen=True)
class Draw:
    """The source of all randomness in a `transform`, which is handed one for each batch.

    Each sample has a key that follows from the seed, the pass and its id. So its augmentation is
    the same on any rank, in any worker and after a resume. `Dataset` has an example.
    """

    #: The ids of the batch's samples, in order.
    ids: np.ndarray
    pass_key: int
    #: Whether the batch is for training. Augment only if it is.
    training: bool
    #: The (height, width) that the batch's images are to have, if the sampler decides that.
    shape: tuple[int, int] | None = None
    #: The length of a row, if the sampler packs several samples into each.
    row_size: int | None = None

    @property
    def keys(self) -> np.ndarray:
        """A uint64 for each sample, for `draw_masks` or to seed a generator of your own."""
        return keys.derive_each(self.pass_key, self.ids)

    def uniform(self, count: int, purpose: str) -> np.ndarray:
        """Draws random numbers for each sample.

        Args:
            count: How many numbers each sample gets.
            purpose: Any name, such as `"crop"`. The same purpose gives the same numbers, so use
                another for each independent choice.

        Returns:
            Floats in [0, 1), of the shape (samples, count).
        """
        return keys.uniform(self.keys, count, purpose)

    def only(self, index: int) -> Draw:
        return replace(self, ids=np.array([index]))
