"""Draws the page: arrays as SVG paths and `data:` addresses, and then the templates.

The templates escape every value, and the page may neither run nor fetch anything.
"""

from __future__ import annotations

import base64
import bisect
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
import soundfile
from PIL import Image

from taskdata.addresses import redact_text
from taskdata.errors import printable

#: Consecutive bins of the forecast with one mix, each as a dict of the fields of `Bin`.
_Phase = Sequence[dict[str, Any]]

_COLOURS = 8  # As in page.css.
#: The coordinates of a trace run from 0 to these.
_TRACE_WIDTH, _TRACE_HEIGHT = 800, 100
_LARGEST_SIDE = 512
# In fewer, whose turn it happens to be would show as a change of shares.
_FEWEST_UPDATES, _FEWEST_BINS = 500, 4
_LABEL_WIDTH, _LABEL_HEIGHT = 0.06, 0.14


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_fit_to_show,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.globals.update(ticks=_ticks, trace_box=(_TRACE_WIDTH, _TRACE_HEIGHT))
    environment.filters["percent"] = "{:.1%}".format
    colours = {name: f"colour{n % _COLOURS}" for n, name in enumerate(report["subtasks"])}
    changes = [mix["update"] for mix in report["mix"]]
    grouped = itertools.groupby(report["bins"], lambda each: bisect.bisect(changes, each["first"]))
    phases = [list(phase) for _, phase in grouped]
    chart = {"bands": _bands(phases), "labels": list(_labels(phases))}
    return environment.get_template("page.html").render(report, colours=colours, **chart)


def _fit_to_show(value: Any) -> Any:
    """Every value passes through here, so that no template can forget to."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return printable(redact_text(value))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _ticks(end: float, most: int, are_whole: bool = False) -> list[float]:
    step = max(round_step(end / most), are_whole)
    return [step * number for number in range(int(end / step + 1e-9) + 1)]


def round_step(least: float) -> float:
    """The first of 1, 2 and 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(least or 1))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _bands(phases: Sequence[_Phase]) -> dict[str, str]:
    """Each sub-task's share as an SVG path in a unit square, the first on top."""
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


def _labels(phases: Sequence[_Phase]) -> Iterator[tuple[float, float, float]]:
    """The middle and the share of each band in each phase, where there is room to write it."""
    for phase in phases:
        start, end = np.array([phase[0]["first"] - 1, phase[-1]["last"]]) / phases[-1][-1]["last"]
        for top, bottom in itertools.pairwise(_borders(phase)):
            if end - start >= _LABEL_WIDTH and bottom - top >= _LABEL_HEIGHT:
                yield (start + end) / 2, (top + bottom) / 2, bottom - top


def _steps(phase: _Phase) -> list[_Phase]:
    updates = phase[-1]["last"] - phase[0]["first"] + 1
    count = max(min(updates // _FEWEST_UPDATES, len(phase) // _FEWEST_BINS), 1)
    bounds = (len(phase) * number // count for number in range(count + 1))
    return [phase[start:end] for start, end in itertools.pairwise(bounds)]


def _borders(bins: _Phase) -> np.ndarray:
    counts = np.sum([list(each["updates"].values()) for each in bins], axis=0)
    return np.cumsum([0, *counts]) / counts.sum()


def cells_path(grid: np.ndarray) -> str:
    """Covers the true cells of a grid, each one unit square."""
    edges = np.argwhere(np.diff(grid.astype(np.int8), prepend=0, append=0)).reshape(-1, 4).tolist()
    return "".join(f"M{start} {row}h{end - start}v1h{start - end}z" for row, start, _, end in edges)


def trace_path(values: np.ndarray, width: int, low: float, high: float) -> str:
    """A line through values that take up the first of `width` places, or their outline if many."""
    heights = (high - values) / ((high - low) or 1) * (_TRACE_HEIGHT - 4) + 2
    across: np.ndarray
    if width <= _TRACE_WIDTH:
        across = (np.arange(len(values)) + 0.5) * _TRACE_WIDTH / width
    else:
        starts = np.arange(0, len(values), width / _TRACE_WIDTH).astype(int)
        tops, bottoms = np.minimum.reduceat(heights, starts), np.maximum.reduceat(heights, starts)
        across = np.arange(len(starts)).repeat(2) + 0.5
        heights = np.stack([tops, bottoms], axis=1).ravel()
    return "M" + " ".join(f"{x:.1f},{y:.0f}" for x, y in zip(across, heights, strict=True))


def png_address(pixels: np.ndarray) -> str:
    """`pixels` are bytes of (height, width), or of (height, width, 3)."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    # Each side by itself, for a long spectrogram's sake. The page gives pictures their shape back.
    image = image.resize((min(image.width, _LARGEST_SIDE), min(image.height, _LARGEST_SIDE)))
    image.save(file, "PNG")
    return _address("image/png", file)


def wav_address(waveform: np.ndarray, rate: int) -> str:
    """A normalised waveform goes far over full scale, so it is turned down until it fits."""
    file = io.BytesIO()
    soundfile.write(file, waveform / max(np.abs(waveform).max(), 1), rate, "PCM_16", format="WAV")
    return _address("audio/wav", file)


def stretched(values: np.ndarray) -> np.ndarray:
    """As bytes, with the lowest value at 0 and the highest at 255."""
    return np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)


def _address(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
