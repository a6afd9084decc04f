"""Cuts a stream of lines into samples, in fairseq's four `sample_break_mode`s."""

from __future__ import annotations

import numpy as np

from taskdata.corpus.config import BreakMode
from taskdata.corpus.index import Index, cached_index
from taskdata.modalities.text.binarised import TokenFile


class Blocks:
    """One file's blocks. Even ones are worked out, and others are mapped from an index."""

    def __init__(self, file: TokenFile, size: int, mode: BreakMode) -> None:
        self.file = file
        self._size = size
        self._index: Index | None = None
        if mode != "none":
            identity = [*file.identity(), size, mode]
            self._index = cached_index(
                "blocks",
                identity,
                lambda draft: {"spans": _whole_lines(file.line_lengths, size, mode)},
            )

    def __len__(self) -> int:
        return len(self._index["spans"]) if self._index else -(-len(self.file) // self._size)

    def lengths(self) -> np.ndarray:
        if self._index:
            return np.diff(self._index["spans"])[:, 0]
        lengths = np.full(len(self), self._size, np.uint32)
        lengths[-1:] = (len(self.file) - 1) % self._size + 1
        return lengths

    def span(self, number: int) -> tuple[int, int]:
        """Where a block starts and ends, in tokens."""
        if self._index:
            return tuple(self._index["spans"][number].tolist())
        return number * self._size, min((number + 1) * self._size, len(self.file))

    def gather(self, numbers: np.ndarray) -> np.ndarray | None:
        """The blocks as rows, in one step. None unless all of them are even and whole."""
        try:
            return None if self._index else self.file.rows(numbers, self._size)
        except IndexError:  # The last block is a short one.
            return None

    def require_unchanged(self) -> None:
        if self._index:
            self._index.require_unchanged()
        self.file.require_unchanged()


def _whole_lines(line_lengths: np.ndarray, size: int, mode: BreakMode) -> np.ndarray:
    """The (start, end) of each block, in tokens."""
    offsets = np.concatenate([[0], np.cumsum(line_lengths, dtype=np.int64)])
    if mode == "eos":
        return np.column_stack([offsets[:-1], offsets[1:]])

    # For a block that starts at each line: the line after its last.
    lines = np.arange(len(line_lengths))
    ends = offsets.searchsorted(offsets[:-1] + size, "right") - 1
    is_blank = (line_lengths == 1) & (mode == "complete_doc")
    next_blank = np.minimum.accumulate(np.where(is_blank, lines, len(lines))[::-1])[::-1]
    ends = np.maximum(np.minimum(ends, next_blank), lines + 1)
    firsts, line = [], 0
    while line < len(lines):
        firsts.append(line)
        line = int(ends[line])
    kept = np.array(firsts, np.int64)
    kept = kept[~is_blank[kept] & (offsets[kept] < offsets[ends[kept]])]
    return np.column_stack([offsets[kept], offsets[ends[kept]]])
