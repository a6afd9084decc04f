"""Antialiased bicubic, as Pillow's, in torch's vectorised kernel for channels-last bytes."""

from __future__ import annotations

from typing import Any

import numpy as np


class Resizer:
    """For one thread. It makes few tensors, since each holds the GIL and hands it over."""

    def __init__(self) -> None:
        import torch

        # What `interpolate` calls, which has no `out`.
        self._kernel: Any = torch._C._nn._upsample_bicubic2d_aa
        self._from_numpy = torch.from_numpy
        self._results: dict[tuple[int, ...], tuple[np.ndarray, torch.Tensor]] = {}

    def __call__(self, pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Bytes of (height, width, 3) at `shape`. The next call may overwrite them."""
        # NumPy makes the copy: torch would start a team of threads for it in each loader thread.
        # `[None]` in place of `reshape` gives strides that torch does not take for channels-last.
        batch = (pixels if pixels.flags.carray else pixels.copy()).reshape(1, *pixels.shape)
        image = self._from_numpy(batch.transpose(0, 3, 1, 2))
        result, out = self._results.get(shape) or self._new_result(shape)
        self._kernel(image, shape, False, None, None, out=out)
        return result

    def _new_result(self, shape: tuple[int, ...]) -> tuple[np.ndarray, Any]:
        batch = np.empty((1, *shape, 3), np.uint8)
        self._results[shape] = both = batch[0], self._from_numpy(batch.transpose(0, 3, 1, 2))
        return both
