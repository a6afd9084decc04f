"""Batches of waveforms from a folder or a manifest, and the task that pretrains on them."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from taskdata.corpus.file_corpus import FileSplit
from taskdata.corpus.formats.base import BaseFormat
from taskdata.corpus.formats.fairseq_manifests import FairseqManifests
from taskdata.corpus.segments import HUNDREDTH, lasts_as_stated
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.dataset import Draw, Lengths, SuspectIds, overrides, pickled_state
from taskdata.loading.field import Inspection
from taskdata.modalities import Modality
from taskdata.modalities.audio import decoding, segments, waveforms
from taskdata.modalities.audio.field import (
    AudioConfig,
    AudioField,
    Excerpt,
    crop_starts,
)
from taskdata.modalities.audio.waveforms import Part
from taskdata.modalities.base import FLOAT_BYTES, CorpusTask, CroppingDataset, Crops
from taskdata.planning.samplers.batching import Limits
from taskdata.registry import register_dataset, register_task
from taskdata.system.memory import ROWS_AT_ONCE
from taskdata.tasks.blending import BlendConfig
from taskdata.tasks.config import TaskConfig

logger = logging.getLogger(__name__)


_STEPS = ("load", "load_for", "decode", "transform", "rows_of", "stack")
#: Seeking to a crop pays once it spares this many frames, and half of all.
_FRAMES_WORTH_SEEKING = 1 << 19


@register_dataset("audio", dataclass=AudioConfig)
class AudioDataset(CroppingDataset):
    mode = Modality.AUDIO
    default_limits = Limits(max_tokens=1_000_000)
    too_long_advice = "crop them with {key}.max_sample_size"
    extensions = decoding.EXTENSIONS
    field_class = AudioField
    probe = staticmethod(decoding.probe)
    _reads_segments = _takes_durations = True
    _decoding_keys = ("sample_rate",)
    #: By the index, these cannot be resampled or lie outside their files. Reading one says why.
    _past_limits = np.empty(0, np.int64)

    def __init__(self, cfg: AudioConfig, split: str, opened: FileSplit | None = None) -> None:
        # Even cuts and a subclass need true headers, and 0.1.0 planned a `manifest` by those.
        is_changed = overrides(self, AudioDataset, ["probe", "decode"])
        self._takes_durations = not (cfg.segment_size or cfg.manifest or is_changed)
        super().__init__(cfg, split, opened)
        self._configure(cfg)
        if cfg.root and not (self.manifest_of(0) or self.manifest_of(len(self.files) - 1)):
            raise ConfigError("root is for a .tsv file, and data has none. Remove root.")
        lengths, is_broken = self._indexed_lengths()
        self._past_limits = np.flatnonzero(is_broken)
        if len(unreadable := self._in_split(self._past_limits)) == len(self):
            self.load(unreadable[:1])
        is_broken |= self.files.is_broken & (lengths == 0)
        if is_broken.any():
            # They keep a place in the plan, so that they are reported when their turn comes.
            lengths[is_broken] = np.sort(lengths[~is_broken])[(~is_broken).sum() // 2]
        self.sizes = self._field.cropped(self._with_slack(lengths))
        #: The audio samples in all of this split's files, before any is left out or cropped.
        self._total_length = int((lengths if self.ids is None else lengths[self.ids]).sum())
        self._keep(self._long_enough(lengths))
        self._warn_of_ruinous_cropping(lengths if self.ids is None else lengths[self.ids])

    @property
    def _field(self) -> AudioField:
        return AudioField(self.cfg)

    def _indexed_lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's, and whether it is past the limits. Pieces stay in the CPU's cache."""
        lengths, is_broken = np.empty(len(self.files), np.int64), np.empty(len(self.files), bool)
        for first in range(0, len(lengths), ROWS_AT_ONCE):
            ids = slice(first, first + ROWS_AT_ONCE)
            bounds, rates = self._bounds(ids), self.headers[ids, 1]
            lengths[ids] = own = self._resampled(bounds.counts, rates)
            # One whose header could not be read has the rate 0.
            is_broken[ids] = ~waveforms.can_resample(own, rates, self.cfg.sample_rate)
            is_broken[ids] |= bounds.is_outside
        return lengths, is_broken

    def _with_slack(self, lengths: np.ndarray) -> np.ndarray:
        """A whole file is planned at the most that its rounded duration may stand for."""
        planned, first = lengths, 0
        for column in self.files.columns:
            if slack := math.ceil(column.contents.get("slack", 0) * self.cfg.sample_rate):
                planned = lengths.copy() if planned is lengths else planned
                seconds, own = column.contents.get("seconds"), planned[first : first + len(column)]
                np.add(own, slack, out=own, where=True if seconds is None else seconds[:, 0] == 0)
            first += len(column)
        return planned

    def decode(self, index: int, source: str | BinaryIO) -> np.ndarray:
        return waveforms.as_floats(self._decode_compactly(index, source))

    def _load_to_crop(self, draw: Draw) -> list[Any]:
        """Unless a user's code sees them, samples of 16 bits become floats only in the batch."""
        is_seen = self._user_transforms.run_in(draw.training) or overrides(
            self, AudioDataset, _STEPS
        )
        if is_seen or self._decoded:
            return self.load(draw.ids)
        return self._decode_each(draw.ids, self._decode_compactly, self.files.has_segments)

    def _decode_compactly(self, index: int, source: str | BinaryIO) -> np.ndarray:
        waveform, rate, other_frames = self._decode_at_own_rate(index, source)
        if other_frames is None:
            return decoding.resample(waveform, rate, self.cfg.sample_rate)
        if stated_by := self._durations_of(index):
            found, stated = other_frames / rate, np.divide(*self.headers[index])
            raise SampleError(
                f"{self.address(index)} lasts {found:.3f}s, but {stated_by} says {stated:.3f}s. "
                "Mend the file or its duration."
            )
        raise SampleError(
            f"{self.address(index)} has {other_frames} frames, but {self.manifest_of(index)} "
            f"says {self.headers[index, 0]}. Mend the manifest, which counts frames at the "
            'file\'s own rate. "taskdata prepare audio" writes one.'
        )

    def _decode_at_own_rate(
        self, index: int, source: str | BinaryIO
    ) -> tuple[np.ndarray, int, int | None]:
        """The waveform, its rate, and the file's frames if a manifest has misstated them."""
        column, _ = self.files.locate(index)
        if column.has_segments:
            frames, rate = self._header(index, source)
            part = self._part(index, frames, rate)
            if not part.frames and (frames or column.durations_stated_by):
                raise SampleError(f"{self.address(index)} holds no sound. Mend its times.")
            if part != Part(range(frames), frames):
                if self.manifest_of(index) and (header := decoding.probe(source))[0] != frames:
                    return np.empty(0, np.float32), header[1], header[0]
                return *decoding.decode_part(source, part), None
        elif column.durations_stated_by:
            waveform, rate, _ = decoding.decode_compactly(source)
            is_right = self._lasts_as_stated(index, len(waveform), rate)
            return waveform, rate, None if is_right else len(waveform)
        else:
            frames = self.headers.item(index, 0)
        waveform, rate, stated = decoding.decode_compactly(source)
        if frames in (stated, len(waveform)):
            return waveform, rate, None
        if not self.manifest_of(index):
            raise self.changed(index)
        return waveform, rate, len(waveform)

    def _header(self, index: int, source: str | BinaryIO) -> Sequence[int]:
        """The file's own, where the index has only an estimate."""
        return decoding.probe(source) if self._durations_of(index) else self.headers[index].tolist()

    def _lasts_as_stated(self, index: int, frames: int, rate: int) -> bool:
        column, _ = self.files.locate(index)
        if not column.durations_stated_by or column.has_segments:
            return True
        stated, slack = np.divide(*self.headers[index]), column.contents["slack"]
        return bool(frames and lasts_as_stated(frames / rate, stated, slack))

    def _part(self, index: int, frames: int, rate: int) -> Part:
        column, row = self.files.locate(index)
        seconds = (
            column.contents["seconds"][row : row + 1] if "seconds" in column.contents else None
        )
        bounds = segments.bounds_of(np.array([[frames, rate]]), seconds)
        first, count, is_outside = (each.item() for each in bounds)
        if is_outside:
            raise SampleError(
                f"{self.address(index)}: these times are outside the recording, which lasts "
                f"{frames / rate:.3f}s. Mend them, or remove the row."
            )
        # Only the file shows that a row from its start, with a rounded duration, is all of it.
        if column.durations_stated_by and seconds is not None and not seconds[0, 0]:
            is_all = frames / rate - seconds[0, 1] < max(column.contents["slack"], HUNDREDTH)
            count = frames if is_all else count
        return Part(range(first, first + count), frames, column.cell(row).channels)

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> list[Any] | Crops:
        """Of a long recording, it reads only the crops, where that gives the very same samples."""
        draws = [replace(draw, pass_key=key) for key in echo_keys] or [draw]
        if not (sought := self._seek_crops(draws)):
            return super().load_for(draw, echo_keys)
        others = draw.ids[~np.isin(draw.ids, list(sought))]
        loaded = super().load_for(replace(draw, ids=others), echo_keys) if len(others) else []
        crops = Crops()
        for echo, each in enumerate(draws):
            rest = iter(self.rows_of(loaded, replace(each, ids=others)))
            ids = draw.ids.tolist()
            crops[each.pass_key] = [sought[n][echo] if n in sought else next(rest) for n in ids]
        return crops

    def _seek_crops(self, draws: list[Draw]) -> dict[int, list[Excerpt]]:
        """By id, a crop for each draw. Any other sample is to be loaded whole."""
        size, ids = self.cfg.max_sample_size, draws[0].ids
        if size is None or self._decoded or self._user_transforms.run_in(draws[0].training):
            return {}
        frames, needed = self._frames(ids), size * len(draws)
        least = needed + max(needed, _FRAMES_WORTH_SEEKING)
        if max(frames.tolist(), default=0) < least or overrides(self, AudioDataset):
            return {}
        ids = ids[(frames >= least) & (self.headers[ids, 1] == self.cfg.sample_rate)]
        if not len(ids):
            return {}
        ids = ids[np.fromiter(map(self.files.can_seek, ids.tolist()), bool, len(ids))]

        def seek(index: int, source: str | BinaryIO) -> list[Excerpt] | None:
            return self._excerpts(index, source, draws, size)

        found = zip(ids.tolist(), self._decode_each(ids, seek, seeks=True), strict=True)
        return {index: excerpts for index, excerpts in found if excerpts}

    def _excerpts(
        self, index: int, source: str | BinaryIO, draws: list[Draw], size: int
    ) -> list[Excerpt] | None:
        frames, rate = header = tuple(self._header(index, source))
        part = self._part(index, frames, rate)
        if not decoding.has_exact_parts(source, part.channels):
            return None
        if self.manifest_of(index) and decoding.probe(source) != header:
            return None
        spare, is_right = len(part.frames) - size, self._lasts_as_stated(index, frames, rate)
        if spare < 0 or rate != self.cfg.sample_rate or not is_right:
            return None
        starts = [crop_starts(np.array([spare]), draw.only(index)).item() for draw in draws]

        def read(frames: range) -> np.ndarray:
            return decoding.decode_part(source, part._replace(frames=frames))[0]

        read(part.frames[-1:])  # Only decoding shows that a FLAC is cut off in its last block.
        return [Excerpt(read(part.frames[at : at + size]), at, len(part.frames)) for at in starts]

    def crop_bounds(self, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The start and length at `sample_rate` of what `transform` keeps of each sample.

        It holds only where the user's transforms leave lengths as they are.
        """

        def length(index: int, source: str | BinaryIO) -> int:
            frames, rate = decoding.probe(source)
            count = len(self._part(index, frames, rate).frames)
            return decoding.resampled_length(count, rate, self.cfg.sample_rate)

        if self._decoded:
            whole = np.array([*map(len, self.load(draw.ids))])
        else:
            whole = self._whole_lengths(draw.ids)
            is_estimate = np.array([bool(self._durations_of(n)) for n in draw.ids.tolist()], bool)
            whole[is_estimate] = self._decode_each(draw.ids[is_estimate], length, seeks=True)
        starts, lengths = self._field.crop_bounds(whole.tolist(), draw)
        return np.array(starts), np.array(lengths)

    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        frames = self._frames(ids)
        return FLOAT_BYTES * np.maximum(frames, self._resampled(frames, self.headers[ids, 1]))

    def _decoded_bytes(self, ids: np.ndarray) -> np.ndarray:
        return FLOAT_BYTES * self._whole_lengths(ids)

    def _batch_bytes(self, draw: Draw) -> int:
        return FLOAT_BYTES * int(self._field.cropped(self._whole_lengths(draw.ids)).sum())

    def _crop(self, loaded: list[np.ndarray], draw: Draw, copies: bool = False) -> list[Excerpt]:
        if self._user_transforms.run_in(draw.training):
            changed = self._user_transforms.apply(map(np.array, loaded), draw, self.address)
            loaded = list(map(self._field.from_transform, changed))
        return self._field.crop(loaded, draw, copies)

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        """Decodes for itself: `load` hides a file's own rate, and stops at a wrong length."""
        if overrides(self, AudioDataset):
            return super().inspect_samples(draw)

        def inspect_chunk(ids: np.ndarray) -> list[Inspection]:
            return self._decode_each(ids, partial(self._inspect, draw), self.files.has_segments)

        return [found for ids in self._chunks(draw.ids) for found in inspect_chunk(ids)]

    def _inspect(self, draw: Draw, index: int, source: str | BinaryIO) -> Inspection:
        waveform, rate, other_frames = self._decode_at_own_rate(index, source)
        waveform = waveforms.as_floats(waveform)
        found = self._field.inspect(waveform, rate)
        if other_frames is not None and self._durations_of(index):
            stated = np.divide(*self.headers[index])
            cause = f"it lasts {other_frames / rate:.3f}s, and the manifest says {stated:.3f}s"
            return found._replace(fault=("wrong_length", cause))
        if other_frames is not None:
            cause = f"it has {other_frames} frames, and the manifest says {self.headers[index, 0]}"
            return found._replace(fault=("wrong_length", cause))
        if self._user_transforms.run_in(draw.training) and not found.fault:
            resampled = decoding.resample(waveform, rate, self.cfg.sample_rate)
            self._transform_singly([resampled], draw.only(index))
        return found

    def describe_lengths(self) -> Lengths:
        def seconds(ids: np.ndarray) -> np.ndarray:
            frames, rates = self._frames(ids), self.headers[ids, 1]
            return frames[rates > 0] / rates[rates > 0]

        def crop(ids: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            assert self.sizes is not None
            whole = np.maximum(self._whole_lengths(ids), self.sizes[ids])  # A guess, if broken.
            return whole, crop_sizes(whole, bounds)

        crop_sizes = self._field.batch_lengths
        rate, most = self.cfg.sample_rate, self.cfg.max_sample_size
        limit = ("max_sample_size", most / rate) if most else None
        counts = self._total_length, self._too_short
        return Lengths("seconds", seconds, limit, rate, crop, *counts, crop_sizes)

    def manifest_of(self, index: int) -> str | None:
        """The address of the .tsv file that lists this sample, if one does."""
        return self.files.locate(index)[0].headers_stated_by

    def _durations_of(self, index: int) -> str | None:
        """The address of the list that this sample's header is estimated from, if it is."""
        return self.files.locate(index)[0].durations_stated_by

    def _bounds(self, ids: np.ndarray | slice) -> segments.Bounds:
        seconds = self.files.seconds
        return segments.bounds_of(self.headers[ids], None if seconds is None else seconds[ids])

    def _frames(self, ids: np.ndarray | slice) -> np.ndarray:
        """Of each sample, at its file's own rate."""
        return self.headers[ids, 0] if self.files.seconds is None else self._bounds(ids).counts

    def _whole_lengths(self, ids: np.ndarray | slice) -> np.ndarray:
        """By the index, at `sample_rate`."""
        return self._resampled(self._frames(ids), self.headers[ids, 1])

    def _resampled(self, frames: np.ndarray, rates: np.ndarray) -> np.ndarray:
        if (rates == self.cfg.sample_rate).all():
            return frames.copy()
        return decoding.resampled_length(frames, np.maximum(rates, 1), self.cfg.sample_rate)

    def suspect_ids(self) -> SuspectIds:
        unreadable, missing = super().suspect_ids()
        return SuspectIds(np.union1d(unreadable, self._in_split(self._past_limits)), missing)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "sizes", "_given_labels")

    def with_settings(self, saved: Mapping[str, Any]) -> AudioDataset:
        pads = saved.get("enable_padding", False)  # The default of the states that do not say.
        if self.cfg.enable_padding is not None or pads is None:
            return self
        dataset = copy.copy(self)
        dataset._configure(replace(self.cfg, enable_padding=bool(pads)))
        return dataset

    def _configure(self, cfg: AudioConfig) -> None:
        self.cfg = cfg
        lasting = {"enable_padding": cfg.enable_padding}
        self.load_traits = replace(self.load_traits, lasting_settings=lasting)

    def _as_samples(self, opened: FileSplit) -> FileSplit:
        size = self.cfg.segment_size
        return opened if size is None else segments.cut_evenly(opened, size, self.cfg.sample_rate)

    def _own_formats(self) -> list[BaseFormat]:
        return [FairseqManifests(root=self.cfg.root, default_rate=self.cfg.sample_rate)]

    def _left_out(self) -> list[str]:
        return [f"{self._too_short:,} under min_sample_size"] if self._too_short else []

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
        self._too_short = before - int(kept.sum())
        if self._too_short:
            logger.warning(
                "%s: filtered %d of %d files under min_sample_size (%d)",
                *(address, self._too_short, before, least),
            )
        return kept


@dataclass
class AudioPretrainingConfig(BlendConfig, AudioConfig, TaskConfig):
    pass


@register_task("audio_pretraining", dataclass=AudioPretrainingConfig)
class AudioPretrainingTask(CorpusTask):
    """Waveforms of like length. Without limits, a batch holds 1,000,000 audio samples."""

    modality = Modality.AUDIO

    def open_dataset(self, cfg: Any, split: str) -> AudioDataset:
        return AudioDataset(*self._dataset_arguments(cfg, split))
