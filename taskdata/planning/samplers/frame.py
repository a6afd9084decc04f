"""The sampler for recordings by several cameras: every k-th frame of a range."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, suggest
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Batches, Limits
from taskdata.registry import register_sampler

logger = logging.getLogger(__name__)


@dataclass
class FrameSamplerConfig(ComponentConfig):
    start: int = setting(0, "The first frame.", at_least=0)
    stop: int | None = setting(None, "The first frame left out at the end.", at_least=1)
    step: int = setting(1, "Take every this many frames, counted from start.", at_least=1)
    cameras: list[str] | None = setting(None, "The cameras' names or numbers. By default all.")
    cameras_per_frame: int | None = setting(
        None, "For a dataset with no cameras: each this many samples are one frame.", at_least=1
    )
    shuffle: bool = setting(False, "Shuffle each training pass.")

    def check(self) -> None:
        if self.stop is not None and self.stop <= self.start:
            raise ConfigError(f"stop ({self.stop}) must be above start ({self.start}).")
        if self.cameras == []:
            raise ConfigError("cameras is empty. Name some, or leave it out for all.")


@register_sampler("frame", dataclass=FrameSamplerConfig)
class FrameSampler(Sampler):
    """Every k-th frame of a range, from chosen cameras. Validation sees the same selection.

    A sample's camera is in the dataset's `cameras`, or else is its class, as with a folder for
    each camera. Its frame is in `frames`, or else is its place among its camera's samples.
    """

    def __init__(self, cfg: FrameSamplerConfig, samples: Samples, limits: Limits) -> None:
        super().__init__(cfg, samples.only(_select(cfg, samples)), limits)
        self.keeps_order = not cfg.shuffle
        logger.info("The sampler frame takes %d of %d samples", self.samples.count, samples.count)

    def order(self, random: np.random.RandomState) -> np.ndarray:
        return self.samples.ids if self.keeps_order else random.permutation(self.samples.ids)

    def evaluation_batches(self) -> Batches:
        return self._in_order(self.samples.ids)

    def fingerprint(self, training: bool) -> str:
        return f"frame,{self.cfg.shuffle},{keys.digest(self.samples.ids.astype('<u4'))}"


def _select(cfg: FrameSamplerConfig, samples: Samples) -> np.ndarray:
    ids = samples.ids.astype(np.int64)
    # Frames are counted over the samples that another split or a size limit has taken, too.
    names, cameras = _cameras(cfg, samples, np.arange(ids[-1] + 1))
    frames = samples.column("frames", ids)
    if frames is None:
        frames = _places(cameras)[ids]
    elif frames.ndim != 1 or frames.dtype.kind not in "iu":
        raise DataError(
            f"{samples.dataset_name}.frames must hold each sample's frame number. "
            "If it is something else, rename it."
        )
    frames = frames.astype(np.int64)
    keep = (frames >= cfg.start) & ((frames - cfg.start) % cfg.step == 0)
    if cfg.stop is not None:
        keep &= frames < cfg.stop
    if cfg.cameras is not None:
        for name in sorted(set(map(str, cfg.cameras)) - set(names)):
            raise ConfigError(f'sampler.cameras: there is no "{name}". {suggest(name, names)}')
        keep &= np.isin(cameras[ids], [names.index(str(name)) for name in cfg.cameras])
    if not keep.any():
        raise ConfigError(
            f'The sampler "frame" selects nothing: the frames are {frames.min()} to '
            f"{frames.max()}. Check its start, stop, step and cameras."
        )
    return ids[keep]


def _cameras(cfg: FrameSamplerConfig, samples: Samples, ids: np.ndarray) -> tuple[list[str], Any]:
    """The cameras' names, and each sample's place in that list."""
    cameras, classes = samples.column("cameras", ids), None
    if cfg.cameras_per_frame and cameras is not None:
        raise ConfigError("sampler.cameras_per_frame: the dataset has its own cameras. Remove it.")
    if cfg.cameras_per_frame:
        cameras = ids % cfg.cameras_per_frame
    elif cameras is None and (classes := samples.classes):
        cameras = samples.labels(ids)
    if cameras is None:
        cameras, classes = np.zeros(len(ids), int), None
    if cameras.ndim != 1 or cameras.dtype.kind not in "iuUO":
        raise DataError(
            f"{samples.dataset_name}.cameras must hold each sample's camera, as a name or a "
            "number. If it is something else, rename it."
        )
    distinct, numbers = np.unique(cameras, return_inverse=True)
    return [str(classes[value] if classes else value) for value in distinct.tolist()], numbers


def _places(cameras: np.ndarray) -> np.ndarray:
    """How many earlier samples each one's camera has."""
    counts = np.bincount(cameras)
    places = np.empty(len(cameras), np.int64)
    firsts = np.repeat(counts.cumsum() - counts, counts)
    places[np.argsort(cameras, kind="stable")] = np.arange(len(cameras)) - firsts
    return places
