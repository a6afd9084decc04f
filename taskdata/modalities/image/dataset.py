"""Batches of cropped, normalised images from a folder."""

from __future__ import annotations

import bisect
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.config.schema import setting
from taskdata.errors import ConfigError, DataError
from taskdata.loading.dataset import Draw
from taskdata.modalities import Modality
from taskdata.modalities.file_dataset import FileDataset
from taskdata.modalities.image import decoding
from taskdata.modalities.image.crops import centre_boxes, random_boxes
from taskdata.modalities.image.pictures import Jpeg, Picture, Pixels
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.splits import CorpusConfig, Split, find_split, labels_of
from taskdata.registry import register_dataset
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import index_folder

logger = logging.getLogger(__name__)


@dataclass
class ImageMaskSettings(MaskSettings):
    patch_size: int | None = setting(None, "The side of a patch, in pixels.", at_least=1)


@dataclass
class ImageConfig(CorpusConfig):
    data: str | None = setting(
        None, "A folder with train/, or a plain folder. Its sub-folders are the classes."
    )
    input_size: int = setting(224, "The side of the square crops, in pixels.", at_least=1)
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
    precompute_mask_config: ImageMaskSettings | None = setting(
        None, "Draw masks in the loader. Keys left out, or all with {}, are the model's."
    )


@register_dataset("image", dataclass=ImageConfig)
class ImageDataset(FileDataset):
    mode = Modality.IMAGE

    def __init__(self, cfg: ImageConfig, split: str) -> None:
        require_complete(cfg.precompute_mask_config)
        self.cfg = cfg
        if (masks := cfg.precompute_mask_config) and masks.patch_size:
            self._grid = patch_grid(cfg.input_size, masks.patch_size)
        where = find_split(cfg, split, [])
        where.voice_doubts()
        files = _index(where)
        super().__init__(files, where.select(lambda: labels_of(files.names())))

        # Classes are numbered as in the train split, even if this one lacks some.
        train = find_split(cfg, cfg.train_split, [])
        own = _class_starts(files)
        known = own if train.address == where.address else _class_starts(_index(train))
        #: The names of the classes, in the order of their labels.
        self.classes = sorted(known) + sorted(own.keys() - known.keys()) if own else []
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._starts = np.array(list(own.values()))
        self._labels = np.array([numbers[name] for name in own], np.int64)

    def encoder_settings(self) -> dict[str, Any]:
        return {"input_size": self.cfg.input_size}

    def decode(self, index: int) -> Picture:
        width, height, orientation = self.files.index["headers"][index].tolist()
        if orientation:
            data = self.files.storage.read(self.address(index))
            if len(data) != self.files.index["bytes"][index]:
                raise self.changed(index)
            return Jpeg(data, (width, height), orientation)
        picture = Pixels(decoding.decode(self.files.source(index)))
        if sorted(picture.size) != sorted((width, height)):
            raise self.changed(index)
        return picture

    def transform(self, loaded: list[Picture], draw: Draw) -> dict[str, Any]:
        cfg, count = self.cfg, len(loaded)
        sizes = np.array([picture.size for picture in loaded])
        if draw.training:
            boxes = random_boxes(sizes, cfg.min_crop_scale, draw)
            flips = draw.uniform(1, "flip")[:, 0] < cfg.flip_prob
        else:
            boxes, flips = centre_boxes(sizes), np.zeros(count, bool)
        crops = np.empty((count, 3, cfg.input_size, cfg.input_size), np.uint8)
        rows = zip(crops, loaded, boxes.tolist(), flips, strict=True)

        def fill_next_row(index: int) -> None:
            row, picture, box, flip = next(rows)
            crop = picture.crop(box, cfg.input_size)
            row[:] = (crop[:, ::-1] if flip else crop).transpose(2, 0, 1)

        self.each_file(draw.ids, fill_next_row)
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (cfg.mean, cfg.std))
        source = np.multiply(crops, 1 / (255 * std), dtype=np.float32)
        source -= mean / std
        batch: dict[str, Any] = {"net_input": {"source": source}}
        if masks := cfg.precompute_mask_config:
            patches = self._grid[0] * self._grid[1]
            drawn = draw_masks(draw.keys, np.full(count, patches), patches, masks, self._grid)
            batch["net_input"]["precomputed_mask"] = drawn
        if self.classes:
            batch["target"] = self._labels[self._starts.searchsorted(draw.ids, "right") - 1]
        return batch


def patch_grid(input_size: int, patch_size: int) -> tuple[int, int]:
    if input_size % patch_size or input_size < 2 * patch_size:
        raise ConfigError(
            f"input_size ({input_size}) must be a multiple of patch_size ({patch_size}), and at "
            "least twice it. Change it, or model.modalities.image.patch_size."
        )
    return input_size // patch_size, input_size // patch_size


def _index(where: Split) -> FileList:
    if not where.is_folder:
        raise DataError(f"{where.address} is a file. Point data at a folder of images.")
    return index_folder(where.storage, where.address, "image", decoding.EXTENSIONS, decoding.probe)


def _class_starts(files: FileList) -> dict[str, int]:
    """The first id in each class folder, or nothing unless every file is in one."""
    starts, start = {}, 0
    while start < len(files):
        folder, slash, _ = files.name(start).partition("/")
        if not slash:
            if len(files.index.facts["folders"]) > 1:
                logger.warning(
                    "%s is in no class folder, so there are no labels", files.address(start)
                )
            return {}
        starts[folder] = start
        # Files are in order of path, so each folder is one run. "0" comes right after "/".
        start = bisect.bisect_left(range(len(files)), f"{folder}0", start, key=files.name)
    return starts
