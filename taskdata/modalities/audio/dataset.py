"""Batches of waveforms from a folder or a manifest."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from taskdata.config.schema import setting
from taskdata.corpus.config import Data, FileConfig
from taskdata.corpus.file_corpus import ManifestReader
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import Draw, LoadTraits, SuspectIds, pickled_state
from taskdata.modalities import Modality
from taskdata.modalities.audio import decoding, limits
from taskdata.modalities.audio.frames import count_frames, parse_feature_encoder_spec
from taskdata.modalities.audio.manifest import ManifestList, index_manifest
from taskdata.modalities.cropping import CroppingDataset
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.own_transform import OwnTransform, as_one_array
from taskdata.planning.samplers.batching import Limits
from taskdata.registry import register_dataset

logger = logging.getLogger(__name__)

_VARIANCE_FLOOR = 1e-5  # As in a layer norm. It keeps silence at zero.
_FLOAT_BYTES = 4


class _Excerpt(NamedTuple):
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
class AudioConfig(FileConfig):
    data: Data = setting(
        None, "A folder, fairseq's .tsv, archives or Parquet, a glob, or a list of them."
    )
    root: str | None = setting(None, "Where a .tsv file's paths start, instead of its first line.")
    sample_rate: int = setting(
        16_000, "Files are resampled to this rate.", at_least=1, at_most=limits.MAX_RATE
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
        None, "Your own module:function, from a float32 waveform to another, before cropping."
    )
    precompute_mask_config: AudioMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )

    def check(self) -> None:
        if self.max_sample_size is not None and self.min_sample_size > self.max_sample_size:
            raise ConfigError("min_sample_size is above max_sample_size. Swap or change them.")


@register_dataset("audio", dataclass=AudioConfig)
class AudioDataset(CroppingDataset):
    mode = Modality.AUDIO
    default_limits = Limits(max_tokens=1_000_000)
    too_long_advice = "crop them with {key}.max_sample_size"
    extensions = decoding.EXTENSIONS
    class_folders = True
    probe = staticmethod(decoding.probe)
    _probe_tells_kind = True
    #: The files that cannot be resampled, by their headers. Reading one says why.
    _past_limits = np.empty(0, np.int64)

    def __init__(self, cfg: AudioConfig, split: str) -> None:
        require_complete(cfg.precompute_mask_config)
        self._own_transform = cfg.transform and OwnTransform(cfg.transform)
        self.load_traits = LoadTraits(
            bool(cfg.transform), lasting_settings={"enable_padding": cfg.enable_padding}
        )
        super().__init__(cfg, split)
        if cfg.root and not (self.manifest_of(0) or self.manifest_of(len(self.files) - 1)):
            raise ConfigError("root is for a .tsv file, and data has none. Remove root.")
        lengths = self.whole_lengths(slice(None))
        # One whose header could not be read has the rate 0.
        is_broken = ~limits.can_resample(lengths, self.headers[:, 1], cfg.sample_rate)
        self._past_limits = np.flatnonzero(is_broken)
        if len(unreadable := self._in_split(self._past_limits)) == len(self):
            self.load(unreadable[:1])
        is_broken |= self.files.index["is_broken"] & (lengths == 0)
        if is_broken.any():
            # They keep a place in the plan, so that they are reported when their turn comes.
            lengths[is_broken] = np.sort(lengths[~is_broken])[(~is_broken).sum() // 2]
        self.sizes = self._cropped(lengths)
        #: The audio samples in all of this split's files, before any is left out or cropped.
        self.total_length = int((lengths if self.ids is None else lengths[self.ids]).sum())
        self._keep(self._long_enough(lengths))
        self._warn_of_ruinous_cropping(lengths if self.ids is None else lengths[self.ids])

    def decode(self, index: int, source: str | BinaryIO) -> np.ndarray:
        waveform, rate, stated = decoding.decode(source)
        frames = int(self.headers[index, 0])
        if frames not in (len(waveform), stated):
            if not (manifest := self.manifest_of(index)):
                raise self.changed(index)
            raise SampleError(
                f"{self.address(index)} has {len(waveform)} frames, but {manifest} says "
                f"{frames}. Mend the manifest, which counts frames at the file's own rate. "
                '"taskdata prepare audio" writes one.'
            )
        return decoding.resample(waveform, rate, self.cfg.sample_rate)

    def explain(self, index: int, error: Exception) -> Exception:
        if not isinstance(error, FileNotFoundError) or not (manifest := self.manifest_of(index)):
            return super().explain(index, error)
        self.files.holder_of(
            index
        ).index.discard()  # It may hold a guess at the rate of missing files.
        return SampleError(
            f"{self.address(index)} does not exist, but {manifest} lists it. "
            "If the files have moved, set root to their folder."
        )

    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        return _FLOAT_BYTES * np.maximum(self.headers[ids, 0], self.whole_lengths(ids))

    def _batch_bytes(self, draw: Draw) -> int:
        return _FLOAT_BYTES * int(self._cropped(self.whole_lengths(draw.ids)).sum())

    def _crop(self, loaded: list[np.ndarray], draw: Draw, copies: bool) -> list[_Excerpt]:
        """To `max_sample_size`. Any shorter crop that the batch then needs lies inside this one."""
        if self._own_transform:
            changed = self._own_transform.apply(map(np.array, loaded), draw, self.address)
            loaded = list(map(as_waveform, changed))
        if not copies:
            return [_Excerpt(waveform, 0, len(waveform)) for waveform in loaded]
        available = np.array([len(waveform) for waveform in loaded])
        lengths = self._cropped(available)
        crops = zip(loaded, _starts(available - lengths, draw), lengths.tolist(), strict=True)
        return [_Excerpt(own[at : at + length].copy(), at, len(own)) for own, at, length in crops]

    def _stack(self, crops: list[_Excerpt], draw: Draw) -> dict[str, Any]:
        available = np.array([crop.whole_length for crop in crops])
        lengths = self.batch_lengths(available, np.array([0, len(crops)]), draw.training)
        source = np.empty((len(crops), lengths.max()), np.float32)
        rows = zip(source, crops, _starts(available - lengths, draw), lengths.tolist(), strict=True)
        write: Any = write_normalized if self.cfg.normalize else np.copyto
        for row, (samples, first, _), start, length in rows:
            write(row[:length], samples[start - first : start - first + length])
            row[length:] = 0

        net_input = {"source": source}
        if self.cfg.enable_padding or lengths.min() < lengths.max():
            net_input["padding_mask"] = padding_mask(lengths)
        if (masks := self.cfg.precompute_mask_config) and masks.feature_encoder_spec:
            frames = count_frames(lengths, masks.feature_encoder_spec)
            net_input["precomputed_mask"] = draw_masks(draw.keys, frames, frames.max(), masks)
        return {"net_input": net_input, "ntokens": lengths.sum(), **self.targets(draw.ids)}

    def manifest_of(self, index: int) -> str | None:
        """The address of the .tsv file that lists this sample, if one does."""
        holder = self.files.holder_of(index)
        return holder.manifest if isinstance(holder, ManifestList) else None

    def whole_lengths(self, ids: np.ndarray | slice) -> np.ndarray:
        """By the index, at `sample_rate`."""
        frames, rates = self.headers[ids].T
        if (rates == self.cfg.sample_rate).all():
            return frames.copy()
        return decoding.resampled_length(frames, np.maximum(rates, 1), self.cfg.sample_rate)

    def batch_lengths(self, whole: np.ndarray, bounds: np.ndarray, training: bool) -> np.ndarray:
        """What is kept of waveforms of these lengths. Each batch goes from a bound to the next."""
        lengths, pads = self._cropped(whole), self.cfg.enable_padding
        if pads or (pads is None and not training):
            return lengths
        shortest = np.minimum.reduceat(lengths, bounds[:-1])
        longest = np.maximum.reduceat(lengths, bounds[:-1])
        is_cropped = (10 * shortest >= 9 * longest) | (pads is False)
        rows = np.diff(bounds)
        return np.where(is_cropped.repeat(rows), shortest.repeat(rows), lengths)

    def unreadable_ids(self) -> np.ndarray:
        return np.union1d(super().unreadable_ids(), self._in_split(self._past_limits))

    def suspect_ids(self) -> SuspectIds:
        unreadable, missing = super().suspect_ids()
        return SuspectIds(np.union1d(unreadable, self._in_split(self._past_limits)), missing)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "sizes")

    def with_settings(self, saved: Mapping[str, Any]) -> AudioDataset:
        pads = saved.get("enable_padding", False)  # The default of the states that do not say.
        if self.cfg.enable_padding is not None or pads is None:
            return self
        dataset = copy.copy(self)
        dataset.cfg = replace(self.cfg, enable_padding=bool(pads))
        lasting = {"enable_padding": bool(pads)}
        dataset.load_traits = replace(self.load_traits, lasting_settings=lasting)
        return dataset

    def _manifest_reader(self) -> ManifestReader:
        return partial(index_manifest, root=self.cfg.root, default_rate=self.cfg.sample_rate)

    def _left_out(self) -> list[str]:
        return [f"{self.too_short:,} under min_sample_size"] if self.too_short else []

    def _cropped(self, lengths: np.ndarray) -> np.ndarray:
        most = self.cfg.max_sample_size
        return lengths if most is None else np.minimum(lengths, most)

    def _warn_of_ruinous_cropping(self, lengths: np.ndarray) -> None:
        place = int(lengths.argmin())
        is_blip = lengths[place] < min(self.cfg.sample_rate, lengths.mean()) / 10
        if is_blip and self.cfg.enable_padding is False:
            logger.warning(
                "%s has only %d samples, and its whole batch is cropped to that. "
                "Set min_sample_size, or remove enable_padding=false",
                *(self.address(place if self.ids is None else self.ids[place]), lengths[place]),
            )

    def _long_enough(self, lengths: np.ndarray) -> np.ndarray:
        least, address, before = max(self.cfg.min_sample_size, 1), self.files.root, len(self)
        kept = lengths >= least
        if self.ids is not None:
            kept &= np.isin(np.arange(len(kept)), self.ids, kind="table")
        if not kept.any():
            raise DataError(
                f"{address}: all {before} files are under min_sample_size ({least}). Lower it."
            )
        self.too_short = before - int(kept.sum())
        if self.too_short:
            logger.warning(
                "%s: filtered %d of %d files under min_sample_size (%d)",
                *(address, self.too_short, before, least),
            )
        return kept


def _starts(spare: np.ndarray, draw: Draw) -> list[int]:
    starts = (draw.uniform(1, "crop")[:, 0] * (spare + 1)) if draw.training else spare // 2
    return starts.astype(int).tolist()


def as_waveform(value: Any) -> np.ndarray:
    waveform = as_one_array(value, 1, "waveform")
    if waveform.ndim != 1 or not len(waveform):
        raise ConfigError(f"transform gave the shape {waveform.shape}. Return one row of samples.")
    return waveform


def write_normalized(row: np.ndarray, waveform: np.ndarray) -> None:
    """A row at a time, which stays in the CPU's cache."""
    np.subtract(waveform, np.einsum("i->", waveform) / np.float32(len(row)), out=row)
    row *= np.float32((np.einsum("i,i->", row, row) / len(row) + _VARIANCE_FLOOR) ** -0.5)
