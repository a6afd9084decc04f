"""Turns arrays into what a page can hold: SVG paths, and files as `data:` addresses."""

from __future__ import annotations

import base64
import io

import numpy as np
import soundfile
from PIL import Image

#: The coordinates of a trace run from 0 to these.
TRACE_WIDTH, TRACE_HEIGHT = 800, 100
_LARGEST_SIDE = 512


def runs_of(mask: np.ndarray) -> list[tuple[int, int]]:
    """The start and end of each stretch of true values."""
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def cells_path(grid: np.ndarray) -> str:
    """Covers the true cells of a grid, each one unit square."""
    return "".join(
        f"M{start} {row}h{end - start}v1h{start - end}z"
        for row, cells in enumerate(grid)
        for start, end in runs_of(cells)
    )


def trace_path(values: np.ndarray, width: int, low: float, high: float) -> str:
    """A line through values that take up the first of `width` places, or their outline if many."""
    heights = (high - values) / ((high - low) or 1) * (TRACE_HEIGHT - 4) + 2
    across: np.ndarray
    if width <= TRACE_WIDTH:
        across = (np.arange(len(values)) + 0.5) * TRACE_WIDTH / width
    else:
        starts = np.arange(0, len(values), width / TRACE_WIDTH).astype(int)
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
