"""The fields `audio` and `image`: the pretraining tasks' datasets, on one column."""

from __future__ import annotations

import io
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any, BinaryIO, TypeVar

import numpy as np

from taskdata.config.schema import setting
from taskdata.corpus.file_corpus import FileSplit
from taskdata.corpus.formats.base import BaseFormat
from taskdata.corpus.formats.fairseq_manifests import FairseqManifests
from taskdata.corpus.probing import FileKind
from taskdata.loading.dataset import Draw
from taskdata.loading.field import FieldConfig
from taskdata.loading.file_dataset import file_kind
from taskdata.loading.paired.views import Column
from taskdata.modalities.audio import decoding as sounds
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.audio.field import AudioConfig, AudioField, AudioFieldConfig
from taskdata.modalities.image import decoding as images
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.image.field import ImageConfig, ImageField, ImageFieldConfig
from taskdata.modalities.image.pictures import Pixels, shrunk
from taskdata.registry import register_field

_Config = TypeVar("_Config")


@dataclass
class AudioColumnConfig(AudioFieldConfig, FieldConfig):
    root: str | None = setting(None, "Where the paths of fairseq's .tsv start, if not as it says.")
    enable_padding: bool | None = setting(
        True, "False crops a batch to its shortest, after which its transcripts no longer match."
    )


@register_field("audio", dataclass=AudioColumnConfig)
class Audio(AudioField):
    """Waveforms, padded."""

    extensions = sounds.EXTENSIONS

    def file_kind(self) -> FileKind:
        return file_kind(AudioDataset)

    def own_formats(self) -> list[BaseFormat]:
        return [FairseqManifests(root=self.cfg.root, default_rate=self.cfg.sample_rate)]

    def load(self, cell: str | BinaryIO | bytes) -> np.ndarray:
        """The whole sound as mono float32 at `sample_rate`, not normalised."""
        waveform, rate, _ = sounds.decode(_as_source(cell))
        return sounds.resample(waveform, rate, self.cfg.sample_rate)

    def transform(self, loaded: list[Any], draw: Draw) -> dict[str, Any]:
        return self.stack(self.crop(loaded, draw, copies=False), draw)["net_input"]

    def open(self, column: Column) -> AudioDataset:
        cfg = _joined(AudioConfig, column, self.cfg)
        return _AudioView(cfg, column.split, _files(column, self.file_kind()))


class _AudioView(AudioDataset):
    def sharing_key(self) -> Hashable:
        return self.mode, self.files.index.folder, self.cfg.sample_rate

    def load_shared(self, views: Sequence[Any], draw: Draw) -> Any:
        return self.load(draw.ids)


@dataclass
class ImageColumnConfig(ImageFieldConfig, FieldConfig):
    pass


@register_field("image", dataclass=ImageColumnConfig)
class Image(ImageField):
    """Crops of images."""

    extensions = images.EXTENSIONS

    def file_kind(self) -> FileKind:
        return file_kind(ImageDataset)

    def load(self, cell: str | BinaryIO | bytes) -> np.ndarray:
        """The whole image, upright, as bytes of (height, width, 3)."""
        return images.decode(_as_source(cell))

    def transform(self, loaded: list[Any], draw: Draw) -> dict[str, Any]:
        crops = self.crops([shrunk(Pixels(each), self.cfg.max_side) for each in loaded], draw)
        return self.model_input(crops)

    def open(self, column: Column) -> ImageDataset:
        cfg = _joined(ImageConfig, column, self.cfg)
        return _ImageView(cfg, column.split, _files(column, self.file_kind()))


class _ImageView(ImageDataset):
    def sharing_key(self) -> Hashable:
        return self.mode, self.files.index.folder, self.cfg.max_side

    def load_shared(self, views: Sequence[_ImageView], draw: Draw) -> Any:
        """At the scale that the most demanding view needs."""

        def detail(view: _ImageView) -> tuple[bool, float]:
            takes_all = view._user_transforms.run_in(draw.training)
            return takes_all, view.cfg.input_size / view.cfg.min_crop_scale**0.5

        return max(views, key=detail)._load_to_reuse(draw)


def _files(column: Column, kind: FileKind) -> FileSplit:
    return column.columns.files(column.request, kind)


def _joined(config_class: type[_Config], column: Column, own: Any) -> _Config:
    """A pretraining task's config, from the corpus's keys and the field's."""
    keys = {key.name: getattr(cfg, key.name) for cfg in (own, column.corpus) for key in fields(cfg)}
    return config_class(**keys)


def _as_source(cell: Any) -> str | BinaryIO:
    if isinstance(cell, bytes):
        return io.BytesIO(cell)
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
