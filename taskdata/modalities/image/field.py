"""From an image file to a row of a batch."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import Image

from taskdata.config.schema import ComponentConfig, setting
from taskdata.corpus.config import Data, FileConfig
from taskdata.errors import ConfigError
from taskdata.loading.byte_images import byte_images
from taskdata.loading.dataset import Draw
from taskdata.loading.field import Field, Inspection, Transform, content_digest
from taskdata.modalities.image import decoding
from taskdata.modalities.image.pictures import (
    Jpeg,
    Picture,
    Pixels,
    as_pil,
    as_stored,
    centre_boxes,
    in_full,
    least_side,
    random_boxes,
    shrunk,
    squared,
    write_crops,
)
from taskdata.modalities.in_memory import as_image_file
from taskdata.modalities.masking import MaskSettings, draw_masks
from taskdata.modalities.user_transforms import as_one_array, require_alike, unfit_result
from taskdata.planning.samplers.image_size import MAX_SIDE

_USUAL_CROP_PCT = 224 / 256  # The convention for ImageNet validation.


@dataclass
class ImageMaskSettings(MaskSettings):
    patch_size: int | None = setting(None, "The side of a patch, in pixels.", at_least=1)


@dataclass
class ImageFieldConfig(ComponentConfig):
    input_size: int = setting(
        224, "The side of the square crops, in pixels.", at_least=1, at_most=MAX_SIDE
    )
    min_crop_scale: float = setting(
        0.2, "The least share of an image's area in a training crop.", above=0, at_most=1
    )
    crop_pct: float | None = setting(
        None,
        "The share of the shorter side in validation's crop. By default 0.875, or that of "
        "training's smallest crop if it is larger.",
        above=0,
        at_most=1,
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
    dtype: Literal["float32", "uint8"] = setting(
        "float32", "With uint8, batches hold bytes, which are normalised on the model's device."
    )
    max_side: int | None = setting(
        None,
        "Shrink each image first, so that its longer side is at most this. It spares memory under "
        "preload: decoded.",
        at_least=1,
    )
    transform: str | None = setting(
        None, "Your own module:function, from a PIL image to images or tensors, instead of crops."
    )
    train_transform: str | None = setting(None, "Another, which runs after it, in training only.")
    precompute_mask_config: ImageMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )

    def __post_init__(self) -> None:
        # A closer crop than any in training would show things larger than the model knows them.
        self.crop_pct = self.crop_pct or max(_USUAL_CROP_PCT**2, self.min_crop_scale) ** 0.5


@dataclass
class ImageConfig(ImageFieldConfig, FileConfig):
    data: Data = setting(
        None, "A folder, archives or Parquet, a glob, or a list of them. Sub-folders are classes."
    )


class ImageField(Field):
    saved_keys = ("input_size", "crop_pct", "mean", "std", "max_side", "transform")

    def preprocess(self, inputs: list[Any], transform: Transform) -> dict[str, np.ndarray]:
        def row_of(data: bytes) -> np.ndarray:
            picture = self.decode(io.BytesIO(data), decoding.probe(io.BytesIO(data)))
            picture = shrunk(picture, self.cfg.max_side)
            if transform is not None:
                row = self.from_transform(transform(as_pil(picture)))
            else:
                (row,) = self.crops([picture], Draw(np.arange(1), 0, training=False))
            return self.normalised(row) if row.dtype == np.uint8 else row

        return {"source": _stacked(self.each_input(map(as_image_file, inputs), row_of))}

    def decode(self, source: str | BinaryIO, header: Sequence[int], size: int = 0) -> Picture:
        """`header` is what `probe` said, and `size` the bytes that a path is expected to have."""
        width, height, orientation = header
        if not orientation:
            return Pixels(decoding.decode(source))
        data = _read(source, size) if isinstance(source, str) else source.read()
        return Jpeg(data, (width, height), orientation)

    def decoded_for(self, picture: Picture, draw: Draw) -> Pixels:
        """At the scale that the smallest of its crops could need. A user's transform needs all."""
        if self.cfg.transform or (self.cfg.train_transform and draw.training):
            return in_full(picture)
        size, side = squared(picture.size, as_stored(self.shape(draw), picture.orientation))
        return picture.decoded(least_side(size, self.cfg.min_crop_scale), side)

    def shape(self, draw: Draw) -> tuple[int, int]:
        return draw.shape or (self.cfg.input_size, self.cfg.input_size)

    def crops(
        self, pictures: Sequence[Picture], draw: Draw, run: Callable[[Iterator[None]], Any] = list
    ) -> np.ndarray:
        """Bytes of (count, 3, height, width). `run` takes a step for each, and may blame it."""
        cfg, shape = self.cfg, self.shape(draw)
        sizes = np.array([picture.size for picture in pictures])
        aspects: Any = 1.0
        if shape[0] != shape[1]:
            stored = np.array([as_stored(shape, picture.orientation) for picture in pictures])
            aspects = stored[:, 1:] / stored[:, :1]
        if draw.training:
            boxes = random_boxes(sizes, cfg.min_crop_scale, draw, aspects)
            flips = draw.uniform(1, "flip")[:, 0] < cfg.flip_prob
        else:
            boxes, flips = centre_boxes(sizes, cfg.crop_pct, aspects), np.zeros(len(pictures), bool)
        crops = np.empty((len(pictures), 3, *shape), np.uint8)
        rows = zip(crops.transpose(0, 2, 3, 1), flips.tolist(), strict=True)
        targets = [row[:, ::-1] if flip else row for row, flip in rows]
        run(write_crops(pictures, boxes.tolist(), targets))
        return crops

    def from_transform(self, value: Any) -> np.ndarray:
        """What the user's transform gave. An image is to be normalised, and a tensor is not.

        Several crops are stacked on a new first axis. Only under `dtype: uint8` are they bytes.
        """
        shape = 3, self.cfg.input_size, self.cfg.input_size
        wanted = f"an image or a tensor of {shape}, as input_size asks, or a list of such crops"

        def as_array(crop: Any) -> np.ndarray:
            if isinstance(crop, Image.Image):
                pixels = np.asarray(crop.convert("RGB")).transpose(2, 0, 1)
                return pixels if self.cfg.dtype == "uint8" else self.normalised(pixels)
            array = as_one_array(crop, 3, wanted)
            if self.cfg.dtype == "uint8":
                raise ConfigError(
                    "transform returned a tensor, which is never normalised, and dtype=uint8 is "
                    "for bytes that are. Return a PIL image, or remove dtype."
                )
            return array

        if isinstance(value, (list, tuple)) and not any(isinstance(v, list) for v in value):
            crops = list(map(as_array, value))
            if {crop.shape for crop in crops} != {shape}:
                raise unfit_result(value, wanted)
            return np.stack(crops)
        row = as_array(value)
        if row.shape[-3:] != shape or row.ndim > 4 or not row.size:
            raise ConfigError(
                f"transform gave the shape {row.shape}, and input_size asks for {shape}. "
                "Change one of them."
            )
        return row

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = (np.array(v, np.float32)[:, None, None] for v in (self.cfg.mean, self.cfg.std))
        source = np.multiply(pixels, 1 / (255 * std), dtype=np.float32)
        source -= mean / std
        return source

    def model_input(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        if crops.dtype != np.uint8:  # What the user's transforms gave is finished.
            return {"source": crops}
        if self.cfg.dtype == "uint8":
            return byte_images(crops, self.cfg.mean, self.cfg.std)
        return {"source": self.normalised(crops)}

    def stack(self, crops: Any, draw: Draw) -> dict[str, Any]:
        crops = crops if isinstance(crops, np.ndarray) else _stacked(crops)
        net_input = self.model_input(crops)
        if masks := self.cfg.precompute_mask_config:
            if crops.ndim > 4:
                raise ConfigError(
                    "precompute_mask_config is for one crop of an image, and transform gave "
                    "several. Remove it, and draw masks in the model."
                )
            (height, width), patch = self.shape(draw), masks.patch_size
            if height % patch or width % patch:
                raise ConfigError(
                    f"A batch of {height} by {width} is no whole number of patches. "
                    f"Set sampler.multiple={patch}."
                )
            grid = height // patch, width // patch
            lengths = np.full(len(crops), patches := grid[0] * grid[1])
            net_input["precomputed_mask"] = draw_masks(draw.keys, lengths, patches, masks, grid)
        return {"net_input": net_input}

    def inspect(self, picture: Picture) -> Inspection:
        whole = in_full(picture)
        return Inspection(content_digest([whole.pixels, whole.orientation]))


def _read(path: str, size: int) -> bytes:
    """In three system calls where `open` makes six, each of which hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if len(data := os.read(descriptor, size + 1)) == size:
            return data
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return data + file.read()
    finally:
        os.close(descriptor)


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    require_alike((row.shape for row in rows), "crops of the shape")
    return np.ascontiguousarray(np.stack(rows))
