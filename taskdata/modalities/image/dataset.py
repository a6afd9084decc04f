"""Batches of cropped, normalised images from a folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from taskdata.config.schema import setting
from taskdata.corpus.config import Data, FileConfig
from taskdata.errors import ConfigError
from taskdata.loading.dataset import Draw, LoadTraits
from taskdata.modalities import Modality
from taskdata.modalities.cropping import CroppingDataset
from taskdata.modalities.image import decoding
from taskdata.modalities.image.crops import centre_boxes, least_side, random_boxes
from taskdata.modalities.image.pictures import Jpeg, Picture, Pixels, as_stored, squared
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.own_transform import OwnTransform, as_one_array
from taskdata.planning.samplers.image_size import MAX_SIDE
from taskdata.registry import register_dataset

MAX_BATCH_VALUES = 1 << 31
_FLOAT_BYTES = 4


@dataclass
class ImageMaskSettings(MaskSettings):
    patch_size: int | None = setting(None, "The side of a patch, in pixels.", at_least=1)


@dataclass
class ImageConfig(FileConfig):
    data: Data = setting(
        None, "A folder, archives or Parquet, a glob, or a list of them. Sub-folders are classes."
    )
    input_size: int = setting(
        224, "The side of the square crops, in pixels.", at_least=1, at_most=MAX_SIDE
    )
    min_crop_scale: float = setting(
        0.2, "The least share of an image's area in a training crop.", above=0, at_most=1
    )
    flip_prob: float = setting(
        0.5, "The chance of a left-right flip in training.", at_least=0, at_most=1
    )
    mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "Taken from red, green and blue, on a scale of 0 to 1."
    )
    std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225), "What they are then divided by.", above=0
    )
    transform: str | None = setting(
        None, "Your own module:function, from a PIL image to one or to a tensor, instead of crops."
    )
    precompute_mask_config: ImageMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )


@register_dataset("image", dataclass=ImageConfig)
class ImageDataset(CroppingDataset):
    mode = Modality.IMAGE
    extensions = decoding.EXTENSIONS
    class_folders = True
    probe = staticmethod(decoding.probe)
    _probe_tells_kind = True

    def __init__(self, cfg: ImageConfig, split: str) -> None:
        require_complete(cfg.precompute_mask_config)
        if (masks := cfg.precompute_mask_config) and masks.patch_size:
            patch_grid(cfg.input_size, masks.patch_size)
        self._own_transform = cfg.transform and OwnTransform(cfg.transform)
        self.load_traits = LoadTraits(uses_global_generators=bool(cfg.transform))
        super().__init__(cfg, split)

    def encoder_settings(self) -> dict[str, Any]:
        return {"input_size": self.cfg.input_size}

    @property
    def input_size(self) -> int:
        return self.cfg.input_size

    def image_sizes(self, ids: np.ndarray) -> np.ndarray:
        """Each (height, width), upright."""
        if self._own_transform:
            raise ConfigError("transform and the sampler both decide the size. Remove one of them.")
        headers = self.headers[ids]
        return np.where(headers[:, 2:] > 4, headers[:, :2], headers[:, 1::-1])

    def decode(self, index: int, source: str | BinaryIO) -> Picture:
        width, height, orientation = self.headers[index].tolist()
        if orientation and not self._own_transform:
            with open(source, "rb", buffering=0) if isinstance(source, str) else source as file:
                data = file.read()
            if len(data) != self.files.size(index):
                raise self.changed(index)
            return Jpeg(data, (width, height), orientation)
        picture = Pixels(decoding.decode(source))
        if sorted(picture.size) != sorted((width, height)):
            raise self.changed(index)
        return picture

    def _load_to_reuse(self, draw: Draw) -> list[Picture]:
        """Decodes each JPEG now, at the scale that the smallest of its crops could need."""
        pictures, cfg = iter(self.load(draw.ids)), self.cfg

        def decode_next(index: int) -> Picture:
            picture = next(pictures)
            size, side = squared(picture.size, as_stored(self._shape(draw), picture.orientation))
            return picture.decoded(least_side(size, cfg.min_crop_scale), side)

        return self.each_file(draw.ids, decode_next)

    def _source_bytes(self, ids: np.ndarray, echoes: bool) -> np.ndarray:
        widths, heights, is_jpeg = self.headers[ids].T
        return 3 * widths * heights * (echoes or bool(self._own_transform) or is_jpeg == 0)

    def _batch_bytes(self, draw: Draw) -> int:
        return _FLOAT_BYTES * self._batch_values(draw)

    def _batch_values(self, draw: Draw) -> int:
        height, width = self._shape(draw)
        if (values := len(draw.ids) * 3 * height * width) > MAX_BATCH_VALUES:
            raise ConfigError(
                f"A batch of {len(draw.ids):,} images of {height:,} by {width:,} has {values:,} "
                f"values, and may have {MAX_BATCH_VALUES:,}. Lower batch_size or input_size."
            )
        return values

    def _crop(self, loaded: list[Picture], draw: Draw, copies: bool) -> np.ndarray:
        self._batch_values(draw)
        return self._own(loaded, draw) if self._own_transform else self._crops(loaded, draw)

    def _stack(self, crops: Any, draw: Draw) -> dict[str, Any]:
        source = np.asarray(crops)
        net_input = {"source": source if self._own_transform else normalised(source, self.cfg)}
        if masks := self.cfg.precompute_mask_config:
            grid = _grid(self._shape(draw), masks.patch_size)
            patches = grid[0] * grid[1]
            lengths = np.full(len(crops), patches)
            net_input["precomputed_mask"] = draw_masks(draw.keys, lengths, patches, masks, grid)
        return {"net_input": net_input, **self.targets(draw.ids)}

    def _shape(self, draw: Draw) -> tuple[int, int]:
        return draw.shape or (self.cfg.input_size, self.cfg.input_size)

    def _crops(self, loaded: list[Picture], draw: Draw) -> np.ndarray:
        cfg, count, shape = self.cfg, len(loaded), self._shape(draw)
        sizes = np.array([picture.size for picture in loaded])
        stored = np.array([as_stored(shape, picture.orientation) for picture in loaded])
        aspects = stored[:, 1:] / stored[:, :1]
        if draw.training:
            boxes = random_boxes(sizes, cfg.min_crop_scale, draw, aspects)
            flips = draw.uniform(1, "flip")[:, 0] < cfg.flip_prob
        else:
            boxes, flips = centre_boxes(sizes, aspects), np.zeros(count, bool)
        crops = np.empty((count, 3, *shape), np.uint8)
        rows = zip(crops, loaded, boxes.tolist(), flips, strict=True)

        def fill_next_row(index: int) -> None:
            row, picture, box, flip = next(rows)
            crop = picture.crop(box, shape)
            row[:] = (crop[:, ::-1] if flip else crop).transpose(2, 0, 1)

        self.each_file(draw.ids, fill_next_row)
        return crops

    def _own(self, loaded: list[Any], draw: Draw) -> np.ndarray:
        assert self._own_transform
        images = (Image.fromarray(picture.pixels) for picture in loaded)
        values = self._own_transform.apply(images, draw, self.address)
        return np.stack([from_transform(value, self.cfg) for value in values])


def from_transform(value: Any, cfg: ImageConfig) -> np.ndarray:
    """What the user's transform gave. An image is normalised, and a tensor is not."""
    if isinstance(value, Image.Image):
        value = normalised(np.asarray(value.convert("RGB")).transpose(2, 0, 1), cfg)
    row, shape = as_one_array(value, 3, "image or tensor"), (3, cfg.input_size, cfg.input_size)
    if row.shape != shape:
        raise ConfigError(
            f"transform gave the shape {row.shape}, and input_size asks for {shape}. "
            "Change one of them."
        )
    return row


def normalised(pixels: np.ndarray, cfg: ImageConfig) -> np.ndarray:
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (cfg.mean, cfg.std))
    source = np.multiply(pixels, 1 / (255 * std), dtype=np.float32)
    source -= mean / std
    return source


def _grid(shape: tuple[int, int], patch_size: int) -> tuple[int, int]:
    if shape[0] % patch_size or shape[1] % patch_size:
        raise ConfigError(
            f"A batch of {shape[0]} by {shape[1]} is no whole number of patches. "
            f"Set sampler.multiple={patch_size}."
        )
    return shape[0] // patch_size, shape[1] // patch_size


def patch_grid(input_size: int, patch_size: int) -> tuple[int, int]:
    if input_size % patch_size or input_size < 2 * patch_size:
        raise ConfigError(
            f"input_size ({input_size}) must be a multiple of patch_size ({patch_size}), and at "
            "least twice it. Change it, or model.modalities.image.patch_size."
        )
    return input_size // patch_size, input_size // patch_size
