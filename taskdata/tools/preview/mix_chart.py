"""Lays out the forecast's bins as bands of shares in a unit square, the first sub-task on top."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

#: Consecutive bins with one mix, each as a dict of the fields of `Bin`.
Phase = Sequence[dict[str, Any]]

# In fewer, whose turn it happens to be would show as a change of shares.
_FEWEST_UPDATES, _FEWEST_BINS = 500, 4
_LABEL_WIDTH, _LABEL_HEIGHT = 0.06, 0.14


def phases_of(bins: Phase, changes: Sequence[int]) -> list[Phase]:
    grouped = itertools.groupby(bins, lambda own: bisect.bisect(changes, own["first"]))
    return [list(phase) for _, phase in grouped]


def bands(phases: Sequence[Phase]) -> dict[str, str]:
    """An SVG path for each sub-task."""
    steps = [step for phase in phases for step in _steps(phase)]
    ends = np.array([0, *(step[-1]["last"] for step in steps)])
    across = ends.repeat(2)[1:-1] / ends[-1]
    borders = np.array([_borders(step) for step in steps]).repeat(2, axis=0).T
    paths = {}
    for name, (top, bottom) in zip(
        steps[0][0]["updates"], itertools.pairwise(borders), strict=True
    ):
        corners = zip([*across, *across[::-1]], [*top, *bottom[::-1]], strict=True)
        paths[name] = "M" + " ".join(f"{x:.4f},{y:.3f}" for x, y in corners) + "z"
    return paths


def labels(phases: Sequence[Phase]) -> Iterator[tuple[float, float, float]]:
    """The middle and the share of each band in each phase, where there is room to write it."""
    for phase in phases:
        start, end = np.array([phase[0]["first"] - 1, phase[-1]["last"]]) / phases[-1][-1]["last"]
        for top, bottom in itertools.pairwise(_borders(phase)):
            if end - start >= _LABEL_WIDTH and bottom - top >= _LABEL_HEIGHT:
                yield (start + end) / 2, (top + bottom) / 2, bottom - top


def _steps(phase: Phase) -> list[Phase]:
    updates = phase[-1]["last"] - phase[0]["first"] + 1
    count = max(min(updates // _FEWEST_UPDATES, len(phase) // _FEWEST_BINS), 1)
    bounds = (len(phase) * number // count for number in range(count + 1))
    return [phase[start:end] for start, end in itertools.pairwise(bounds)]


def _borders(bins: Phase) -> np.ndarray:
    counts = np.sum([list(own["updates"].values()) for own in bins], axis=0)
    return np.cumsum([0, *counts]) / counts.sum()
