"""How a sample is shown. The shape of its `source` decides, so that plugins need do nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from taskdata.loading.fetcher import Batch
from taskdata.modalities import Modality
from taskdata.modalities.audio.dataset import AudioConfig
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.tools.preview import drawing
from taskdata.tools.preview.masks import Masks
from taskdata.tools.preview.tokens import pieces_of
from taskdata.urls import foreign

View = dict[str, Any]

_LONGEST_SOUND = 30  # Seconds.
_MOST_TOKENS, _MOST_TRACES, _MOST_FRAMES, _MOST_CHARACTERS = 1024, 6, 8, 300
_NOT_THE_SAMPLES = ("id", "padding_mask", "precomputed_mask", "net_input")


@dataclass
class Viewer:
    """Shows the samples of one batch. Each method gives what its macro in samples.html takes."""

    batch: Batch
    masks: Masks
    #: The dataset's config, which may say how its values were scaled.
    cfg: Any
    dictionary: Dictionary | None

    @cached_property
    def kind(self) -> str:
        source = self._source
        if source.ndim < 2 or not source.numel() or source.is_complex():
            return "fields"
        shape = source.shape[1:]
        if len(shape) == 1 and self.dictionary is not None and not source.is_floating_point():
            is_known = source.min() >= 0 and source.max() < len(self.dictionary)
            return "text" if is_known else "series"
        if len(shape) == 1 and self.batch["net_input"]["mode"] == Modality.AUDIO:
            return "sound"
        if len(shape) <= 2:
            return "series"
        if len(shape) <= 4 and {shape[-3], shape[-1]} & {1, 3}:
            return "picture" if len(shape) == 3 else "clip"
        return "fields"

    def view(self, row: int) -> View:
        show: Callable[[int], View] = getattr(self, f"_{self.kind}")
        view = show(row)
        frames = view.get("frames", [view])
        is_marked = any(frame.get("mask") for frame in frames) or view.get("is_marked")
        if self.masks.rows is not None and not is_marked:
            masked = f"{self.masks.rows[row, 0].sum():,} of {self.masks.rows.shape[2]:,} positions"
            view["remark"] = f"{masked} are masked. Where they lie cannot be told from the shapes."
        if self.kind != "fields" and not self._source[row].isfinite().all():
            view["remark"] = "It holds NaN or infinite values, which are shown as 0."
        return view

    def _length(self, row: int) -> int:
        """Along the second axis of `source`, without padding."""
        padding = self.batch["net_input"].get("padding_mask")
        if isinstance(padding, torch.Tensor) and padding.shape == self._source.shape[:2]:
            visible = np.flatnonzero(~padding[row].bool().numpy())
            return int(visible[-1]) + 1 if len(visible) else 1
        return self._source.shape[1]

    @cached_property
    def _source(self) -> torch.Tensor:
        """If a plugin calls its input something else, it is taken to be the largest tensor."""
        fields = {k: v for k, v in self._columns.items() if isinstance(v, torch.Tensor)}
        return fields.get("source", max(fields.values(), key=torch.numel, default=torch.empty(0)))

    @cached_property
    def _columns(self) -> dict[str, Any]:
        """What the batch has one of for each sample."""
        return {
            str(key): value
            for key, value in {**self.batch, **self.batch["net_input"]}.items()
            if key not in _NOT_THE_SAMPLES
            and (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0)
            and len(value) == self.batch["nsentences"]
        }

    def _values(self, row: int) -> np.ndarray:
        values = self._source[row, : self._length(row)].detach().double().numpy()
        return np.nan_to_num(values, posinf=0, neginf=0)

    def _sound(self, row: int) -> View:
        rate = int(getattr(self.cfg, "sample_rate", None) or AudioConfig.sample_rate)
        waveform, longest = self._values(row), _LONGEST_SOUND * rate
        peak = np.abs(waveform).max() or 1
        note = f"{len(waveform) / rate:.2f} s"
        if len(waveform) > longest:
            note += f", of which the first {_LONGEST_SOUND} play"
        if not hasattr(self.cfg, "sample_rate"):
            note += f" if it is at {rate:,} Hz"
        return {
            **self._timeline(row, note),
            "traces": [drawing.trace_path(waveform, self._source.shape[1], -peak, peak)],
            "sound": drawing.wav_address(waveform[:longest], rate),
        }

    def _series(self, row: int) -> View:
        values = self._values(row).reshape(self._length(row), -1)
        low, high = values.min(), values.max()
        view = self._timeline(row, f"{len(values):,} steps, from {low:.3g} to {high:.3g}")
        if values.shape[1] > _MOST_TRACES:
            return {**view, "heat": drawing.png_address(drawing.stretched(values.T[::-1]))}
        width = self._source.shape[1]
        return {**view, "traces": [drawing.trace_path(own, width, low, high) for own in values.T]}

    def _timeline(self, row: int, note: str) -> View:
        """The mask's positions are spread evenly over the batch's width."""
        mask, filled = self.masks.first_of(row), self._length(row) / self._source.shape[1]
        return {"note": note, "filled": filled, "mask": None if mask is None else _over(mask[None])}

    def _picture(self, row: int) -> View:
        (pixels,) = self._pixels(self._values(row)[None])
        return {"frames": [_frame(pixels, *self._grids(row, 1, *pixels.shape[:2]))]}

    def _clip(self, row: int) -> View:
        clip = self._pixels(self._values(row))
        masks = self._grids(row, self._source.shape[1], *clip.shape[1:3])
        shown = np.linspace(0, len(clip) - 1, min(len(clip), _MOST_FRAMES)).round().astype(int)
        return {"note": f"{len(clip)} frames", "frames": [_frame(clip[n], masks[n]) for n in shown]}

    def _grids(self, row: int, frames: int, height: int, width: int) -> Sequence[Any]:
        """Each frame's mask, or None. A patch is square, and spans as few frames as will fit."""
        if (mask := self.masks.first_of(row)) is not None:
            for span in range(1, frames + 1):
                steps = -(-frames // span)
                side = math.isqrt(height * width * steps // max(len(mask), 1))
                if side and steps * (height // side) * (width // side) == len(mask):
                    return list(mask.reshape(steps, height // side, -1).repeat(span, axis=0))
        return [None] * frames

    def _pixels(self, frames: np.ndarray) -> np.ndarray:
        """Bytes of (frames, height, width, 3), in their own colours if those can be told."""
        frames = np.moveaxis(frames, 1, -1) if frames.shape[1] in (1, 3) else frames
        frames = np.broadcast_to(frames, (*frames.shape[:3], 3))
        mean, std = (getattr(self.cfg, key, ()) for key in ("mean", "std"))
        readings = [frames * 255, frames]
        if np.shape(mean) == np.shape(std) == (3,):
            readings.insert(0, (frames * std + mean) * 255)
        for levels in readings:
            pixels = np.clip(np.rint(levels), 0, 255)
            if np.abs(levels - pixels).max() < 0.01:
                return pixels.astype(np.uint8)
        return drawing.stretched(frames)

    def _text(self, row: int) -> View:
        assert self.dictionary is not None
        length, inputs = self._length(row), self.batch["net_input"]
        has_target = self.masks.drawn_by == "loader" and "precomputed_mask" not in inputs
        mask = self.masks.first_of(row)
        mask = mask if mask is not None and len(mask) == self._source.shape[1] else None
        pieces = pieces_of(
            self.dictionary,
            self._source[row, : min(length, _MOST_TOKENS)].numpy(),
            mask,
            inputs["target"][row].numpy() if has_target else None,
        )
        note = f"{length:,} tokens"
        if length > _MOST_TOKENS:
            note += f", of which the first {_MOST_TOKENS:,} are shown"
        if padding := self._source.shape[1] - length:
            note += f", then {padding:,} of padding"
        return {"note": note, "pieces": pieces, "is_marked": mask is not None}

    def _fields(self, row: int) -> View:
        return {"fields": {key: _in_short(value[row]) for key, value in self._columns.items()}}


def shapes_of(batch: Mapping[str, Any]) -> dict[str, str]:
    """The type and shape of each tensor that the model gets, and of the target."""
    inputs = {**batch["net_input"], "target": batch.get("target")}
    return {
        str(key): f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
        for key, value in inputs.items()
        if isinstance(value, torch.Tensor)
    }


def _frame(pixels: np.ndarray, mask: np.ndarray | None) -> View:
    return {
        "image": drawing.png_address(pixels),
        "aspect": pixels.shape[1] / pixels.shape[0],
        "mask": None if mask is None else _over(mask),
    }


def _over(grid: np.ndarray) -> View:
    return {"rows": grid.shape[0], "columns": grid.shape[1], "path": drawing.cells_path(grid)}


def _in_short(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.ndim == 0 else value.detach()
    text = foreign(str(value))  # Before it is cut, which could make a URL unrecognisable.
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
