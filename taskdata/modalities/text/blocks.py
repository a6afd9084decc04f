"""Cuts a stream of lines into samples, in fairseq's four `sample_break_mode`s."""

from __future__ import annotations

from typing import Literal

import numpy as np

BreakMode = Literal["none", "complete", "complete_doc", "eos"]


def cut_blocks(line_lengths: np.ndarray, size: int, mode: BreakMode) -> np.ndarray:
    """The (start, end) of each block, in tokens. Only `none` ever cuts a line."""
    if mode == "none":
        total = int(line_lengths.sum(dtype=np.int64))
        starts = np.arange(0, total, size)
        return np.column_stack([starts, np.minimum(starts + size, total)])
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
    kept = kept[~is_blank[kept]]
    return np.column_stack([offsets[kept], offsets[ends[kept]]])
