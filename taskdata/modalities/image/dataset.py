"""Batches of cropped, normalised images, and the task that pretrains on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, BinaryIO

import numpy as np

from taskdata.corpus.file_corpus import FileSplit
from taskdata.errors import ConfigError
from taskdata.loading.dataset import Draw, Lengths, overrides
from taskdata.loading.field import Inspection
from taskdata.loading.joining import Joined, Parts
from taskdata.modalities import Modality
from taskdata.modalities.base import FLOAT_BYTES, CorpusTask, CroppingDataset, Crops
from taskdata.modalities.image import decoding
from taskdata.modalities.image.field import ImageConfig, ImageField
from taskdata.modalities.image.pictures import (
    Jpeg,
    Picture,
    Pixels,
    as_pil,
    in_full,
    shrunk,
    shrunk_sizes,
)
from taskdata.registry import register_dataset, register_task
from taskdata.tasks.blending import BlendConfig
from taskdata.tasks.config import TaskConfig

MAX_BATCH_VALUES = 1 << 31


@register_dataset("image", dataclass=ImageConfig)
class ImageDataset(CroppingDataset):
    mode = Modality.IMAGE
    extensions = decoding.EXTENSIONS
    field_class = ImageField
    _decoding_keys = ("max_side",)
    probe = staticmethod(decoding.probe)

    def __init__(self, cfg: ImageConfig, split: str, opened: FileSplit | None = None) -> None:
        if (masks := cfg.precompute_mask_config) and masks.patch_size:
            patch_grid(cfg.input_size, masks.patch_size)
        super().__init__(cfg, split, opened)

    @cached_property
    def _field(self) -> ImageField:
        return ImageField(self.cfg)

    def encoder_settings(self) -> dict[str, Any]:
        return {"input_size": self.cfg.input_size}

    @property
    def input_size(self) -> int:
        return self.cfg.input_size

    def image_sizes(self, ids: np.ndarray) -> np.ndarray:
        """Each (height, width), upright."""
        if self._user_transforms.run_in(training=True):
            raise ConfigError("transform and the sampler both decide the size. Remove one of them.")
        sizes = self._stored_sizes(ids)
        return np.where(self.headers[ids, 2:] > 4, sizes, sizes[:, ::-1])

    def _stored_sizes(self, ids: np.ndarray) -> np.ndarray:
        return shrunk_sizes(self.headers[ids, :2], self.cfg.max_side)

    def decode(self, index: int, source: str | BinaryIO) -> Picture:
        header, size = self.headers[index].tolist(), self.files.size(index)
        picture = self._field.decode(source, header, size or 0)
        if isinstance(picture, Jpeg):
            is_same = len(picture.data) == size
        else:
            is_same = sorted(picture.size) == sorted(header[:2])
        if not is_same:
            raise self.changed(index)
        picture = shrunk(picture, self.cfg.max_side)
        # The user's transforms run one at a time, so decoding is not left for then.
        return in_full(picture) if self.cfg.transform else picture

    def _as_array(self, loaded: Picture) -> np.ndarray:
        return in_full(loaded).pixels

    def _from_array(self, index: int, array: np.ndarray) -> Pixels:
        return Pixels(array, orientation=self.headers.item(index, 2) or 1)

    def _decoded_bytes(self, ids: np.ndarray) -> np.ndarray:
        return 3 * self._stored_sizes(ids).prod(axis=1)

    def joined(self, parts: Parts) -> Joined:
        return _JoinedImages(parts)

    def describe_lengths(self) -> Lengths:
        def shorter_sides(ids: np.ndarray) -> np.ndarray:
            sides = self._stored_sizes(ids).min(axis=1)
            return sides[sides > 0]

        return Lengths("pixels on the shorter side", shorter_sides, ("input_size", self.input_size))

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        if overrides(self, ImageDataset):
            return super().inspect_samples(draw)

        def inspect_chunk(ids: np.ndarray) -> list[Inspection]:
            loaded = self.load(ids)
            if self._user_transforms.run_in(draw.training):
                self._transform_singly(loaded, replace(draw, ids=ids))
            return self._blaming(ids, map(self._field.inspect, loaded))

        # Decoded images are large. Only where a network is waited for is it worth holding many.
        chunks = self._chunks(draw.ids) if self.load_traits.is_remote else draw.ids[:, None]
        return [found for ids in chunks for found in inspect_chunk(ids)]

    def _load_to_reuse(self, draw: Draw) -> list[Picture]:
        """Decodes each JPEG now, and not once for each echo."""
        decoded = (self._field.decoded_for(picture, draw) for picture in self.load(draw.ids))
        return self._blaming(draw.ids, decoded)

    def _blaming(self, ids: np.ndarray, results: Iterator[Any]) -> list[Any]:
        """One lazy result for each id, whose file is blamed if it fails."""
        return self.each_file(ids, lambda index: next(results))

    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        headers = self.headers[ids]
        is_decoded = echoes or bool(self.cfg.transform) or headers[:, 2] == 0
        if self.cfg.max_side:
            is_decoded |= headers[:, :2].max(axis=1) > self.cfg.max_side
        return self._decoded_bytes(ids) * is_decoded

    def _batch_bytes(self, draw: Draw) -> int:
        height, width = self._field.shape(draw)
        if (values := len(draw.ids) * 3 * height * width) > MAX_BATCH_VALUES:
            raise ConfigError(
                f"A batch of {len(draw.ids):,} images of {height:,} by {width:,} has {values:,} "
                f"values, and may have {MAX_BATCH_VALUES:,}. Lower batch_size or input_size."
            )
        return FLOAT_BYTES * values

    def _crop(self, loaded: list[Any], draw: Draw, copies: bool = False) -> Any:
        self._batch_bytes(draw)  # It refuses a batch that is too large.
        if self._user_transforms.run_in(draw.training):
            values = self._user_transforms.apply(map(as_pil, loaded), draw, self.address)
            return list(map(self._field.from_transform, values))
        return self._field.crops(loaded, draw, partial(self._blaming, draw.ids))


class _JoinedImages(Joined):
    """Draws the boxes of a whole batch at once, which costs as much as those of one corpus."""

    def _rows(self, loaded: list[Any], draw: Draw) -> Any:
        first: ImageDataset = self.parts[0]
        if first._user_transforms.run_in(draw.training) or any(
            isinstance(c, Crops) for c in loaded
        ):
            return super()._rows(loaded, draw)
        first._batch_bytes(draw)  # It refuses a batch that is too large.

        def with_owners(part: Any, pictures: list[Picture], own: Draw) -> Iterator[Any]:
            return zip(pictures, itertools.repeat(part), own.ids[:, None])

        pictures, owners, ids = zip(*self._in_order(loaded, draw, with_owners), strict=True)

        def blaming(steps: Iterator[None]) -> None:
            for owner, own_id in zip(owners, ids, strict=True):
                owner._blaming(own_id, steps)

        return first._field.crops(pictures, draw, blaming)


def patch_grid(input_size: int, patch_size: int) -> tuple[int, int]:
    if input_size % patch_size or input_size < 2 * patch_size:
        raise ConfigError(
            f"input_size ({input_size}) must be a multiple of patch_size ({patch_size}), and at "
            "least twice it. Change it, or model.modalities.image.patch_size."
        )
    return input_size // patch_size, input_size // patch_size


@dataclass
class MaeImagePretrainingConfig(BlendConfig, ImageConfig, TaskConfig):
    pass


@register_task("mae_image_pretraining", dataclass=MaeImagePretrainingConfig)
class MaeImagePretrainingTask(CorpusTask):
    """Random crops of images, labelled by their folders. Without limits, a batch holds 16."""

    modality = Modality.IMAGE

    def open_dataset(self, cfg: Any, split: str) -> ImageDataset:
        return ImageDataset(*self._dataset_arguments(cfg, split))
