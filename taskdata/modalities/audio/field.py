"""From a sound file to a row of a batch."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.corpus.config import Data, FileConfig
from taskdata.errors import ConfigError, DataError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import Draw
from taskdata.loading.field import Field, Inspection, Transform, content_digest
from taskdata.modalities.audio import decoding, waveforms
from taskdata.modalities.audio.frames import count_frames, parse_feature_encoder_spec
from taskdata.modalities.in_memory import as_sound_file
from taskdata.modalities.masking import MaskSettings, draw_masks
from taskdata.modalities.user_transforms import as_one_array, require_alike

_VARIANCE_FLOOR = 1e-5  # As in a layer norm. It keeps silence at zero.
#: A thousandth of full scale is -60 dB.
_SILENT_PEAK = 1e-3
_WANTED = "one row of samples, or features of (frames, bins)"
#: One or two rows that are longer are a waveform's channels, and not features.
_MOST_BINS = 2049


class Excerpt(NamedTuple):
    #: Float32, or int16 that is yet to be scaled.
    samples: np.ndarray
    start: int
    whole_length: int


@dataclass
class AudioMaskSettings(MaskSettings):
    feature_encoder_spec: str | None = setting(None, "The convolutions that make the frames.")

    def check(self) -> None:
        if self.feature_encoder_spec is not None:
            parse_feature_encoder_spec(self.feature_encoder_spec)


@dataclass
class AudioFieldConfig(ComponentConfig):
    sample_rate: int = setting(
        16_000, "Files are resampled to this rate.", at_least=1, at_most=waveforms.MAX_RATE
    )
    normalize: bool = setting(True, "Give each waveform mean 0 and variance 1, after cropping.")
    min_sample_size: int = setting(1, "Leave out shorter waveforms, in samples.", at_least=0)
    max_sample_size: int | None = setting(None, "Crop longer waveforms, in samples.", at_least=1)
    enable_padding: bool | None = setting(
        None,
        "True pads a batch to its longest, and false crops it to its shortest. By default it is "
        "cropped only in training, and only if no waveform loses over a tenth.",
    )
    transform: str | None = setting(
        None, "Your own module:function, from a float32 waveform to another, or to (frames, bins)."
    )
    train_transform: str | None = setting(None, "Another, which runs after it, in training only.")
    precompute_mask_config: AudioMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )

    def check(self) -> None:
        if self.max_sample_size is not None and self.min_sample_size > self.max_sample_size:
            raise ConfigError("min_sample_size is above max_sample_size. Swap or change them.")


@dataclass
class AudioConfig(AudioFieldConfig, FileConfig):
    data: Data = setting(
        None, "A folder, fairseq's .tsv, archives or Parquet, a glob, or a list of them."
    )
    root: str | None = setting(None, "Where a .tsv file's paths start, instead of its first line.")
    segment_size: int | None = setting(
        None, "Cut recordings evenly into samples of at most this many, at sample_rate.", at_least=1
    )

    def check(self) -> None:
        super().check()
        if self.segment_size is not None and self.min_sample_size > self.segment_size:
            raise ConfigError("min_sample_size is above segment_size. Swap or change them.")


class AudioField(Field):
    saved_keys = ("sample_rate", "normalize", "transform")
    fault_kinds = ("silent",)

    def preprocess(self, inputs: list[Any], transform: Transform) -> dict[str, np.ndarray]:
        """No key that crops is saved, so each sound stays whole."""

        def whole(data: bytes) -> Excerpt:
            waveform, rate, _ = decoding.decode(io.BytesIO(data))
            if not len(waveform := decoding.resample(waveform, rate, self.cfg.sample_rate)):
                raise DataError("it holds no sound")
            if transform is not None:
                waveform = self.from_transform(transform(np.array(waveform)))
            return Excerpt(waveform, 0, len(waveform))

        draw = Draw(np.arange(len(inputs)), 0, training=False)
        files = (as_sound_file(each, self.cfg.sample_rate) for each in inputs)
        return self.stack(self.each_input(files, whole), draw)["net_input"]

    def from_transform(self, value: Any) -> np.ndarray:
        """What the user's transforms gave: a waveform, or features of (frames, bins)."""
        array, cfg = as_one_array(value, 1, _WANTED), self.cfg
        is_channels_first = array.ndim == 2 and len(array) <= 2 and array.shape[1] > _MOST_BINS
        if array.ndim not in (1, 2) or not array.size or is_channels_first:
            raise ConfigError(f"transform gave the shape {array.shape}. Return {_WANTED}.")
        if array.ndim == 1:
            return array
        for key, is_set in [
            ("max_sample_size", cfg.max_sample_size is not None),
            ("enable_padding=false", cfg.enable_padding is False),
            ("precompute_mask_config", cfg.precompute_mask_config is not None),
        ]:
            if is_set:
                raise ConfigError(
                    f"{key} is for waveforms, and transform gave features, which are only padded. "
                    "Remove it. segment_size cuts long recordings."
                )
        return array

    def crop(self, waveforms: list[np.ndarray], draw: Draw, copies: bool) -> list[Excerpt]:
        """To `max_sample_size`. Any shorter crop that the batch then needs lies inside this one."""
        if not copies:
            return [Excerpt(waveform, 0, len(waveform)) for waveform in waveforms]
        available = np.array([len(waveform) for waveform in waveforms])
        lengths = self.cropped(available)
        crops = zip(
            waveforms, crop_starts(available - lengths, draw), lengths.tolist(), strict=True
        )
        return [Excerpt(whole[at : at + size].copy(), at, len(whole)) for whole, at, size in crops]

    def stack(self, crops: list[Excerpt], draw: Draw) -> dict[str, Any]:
        if max([crop.samples.ndim for crop in crops]) > 1:
            return _padded_features([crop.samples for crop in crops])
        starts, lengths = self.crop_bounds([crop.whole_length for crop in crops], draw)
        width = max(lengths)
        source = np.empty((len(crops), width), np.float32)
        write = _write_normalized if self.cfg.normalize else _write
        for row, crop, start, length in zip(source, crops, starts, lengths, strict=True):
            write(row[:length], crop.samples[start - crop.start : start - crop.start + length])
            if length < width:
                row[length:] = 0

        net_input = {"source": source}
        if self.cfg.enable_padding or min(lengths) < width:
            net_input["padding_mask"] = padding_mask(np.array(lengths), width)
        if (masks := self.cfg.precompute_mask_config) and masks.feature_encoder_spec:
            frames = count_frames(np.array(lengths), masks.feature_encoder_spec)
            most = max(frames.tolist())
            net_input["precomputed_mask"] = draw_masks(draw.keys, frames, most, masks)
        return {"net_input": net_input, "ntokens": sum(lengths)}

    def crop_bounds(self, whole: list[int], draw: Draw) -> tuple[list[int], list[int]]:
        """The start and length of what a batch holds of waveforms of these lengths.

        In lists, since a batch has few rows, and each call of NumPy holds the GIL for longer.
        """
        most = self.cfg.max_sample_size or max(whole)
        lengths = [length if length < most else most for length in whole]
        if self._crops_to_shortest(shortest := min(lengths), max(lengths), draw.training):
            lengths = [shortest] * len(lengths)
        if lengths == whole:
            return [0] * len(whole), lengths
        return crop_starts(np.subtract(whole, lengths), draw).tolist(), lengths

    def _crops_to_shortest(self, shortest: Any, longest: Any, training: bool) -> Any:
        """For numbers or arrays."""
        pads = self.cfg.enable_padding
        return (10 * shortest >= 9 * longest) & (pads is None and training) | (pads is False)

    def batch_lengths(self, whole: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """What training keeps of these lengths. Each batch goes from a bound to the next."""
        lengths = self.cropped(whole)
        shortest = np.minimum.reduceat(lengths, bounds[:-1])
        longest = np.maximum.reduceat(lengths, bounds[:-1])
        is_cropped = self._crops_to_shortest(shortest, longest, training=True)
        rows = np.diff(bounds)
        return np.where(is_cropped.repeat(rows), shortest.repeat(rows), lengths)

    def cropped(self, lengths: np.ndarray) -> np.ndarray:
        most = self.cfg.max_sample_size
        return lengths if most is None else np.minimum(lengths, most)

    def inspect(self, waveform: np.ndarray, rate: int) -> Inspection:
        """Of a file's samples at its own rate."""
        target = self.cfg.sample_rate
        length = decoding.resampled_length(len(waveform), rate, target)
        waveforms.require_resamplable(length, rate, target)
        is_silent = len(waveform) and np.ptp(waveform) < 2 * _SILENT_PEAK
        fault = ("silent", "it never reaches -60 dB") if is_silent else None
        return Inspection(content_digest([waveform, rate]), fault, rate)


def crop_starts(spare: np.ndarray, draw: Draw) -> np.ndarray:
    starts = (draw.uniform(1, "crop")[:, 0] * (spare + 1)) if draw.training else spare // 2
    return starts.astype(np.int64)


def _padded_features(features: list[np.ndarray]) -> dict[str, Any]:
    lengths = np.array([len(each) for each in features])
    require_alike((each.shape[1:] for each in features), "frames of the shape")
    source = np.zeros((len(features), lengths.max(), features[0].shape[1]), np.float32)
    for row, each in zip(source, features, strict=True):
        row[: len(each)] = each
    net_input = {"source": source, "padding_mask": padding_mask(lengths)}
    return {"net_input": net_input, "ntokens": lengths.sum()}


def _write(row: np.ndarray, waveform: np.ndarray) -> None:
    row[:] = waveforms.as_floats(waveform)


def _write_normalized(row: np.ndarray, waveform: np.ndarray) -> None:
    """A row at a time, which stays in the CPU's cache."""
    step, count = np.float32(1), len(row)
    if waveform.dtype == np.int16:
        row[:] = waveform
        waveform, step = row, waveforms.INT16_STEP
    np.subtract(waveform, np.einsum("i->", waveform) / np.float32(count), out=row)
    variance = np.einsum("i,i->", row, row) * step * step / count
    row *= np.float32((variance + _VARIANCE_FLOOR) ** -0.5) * step
