"""The samplers that choose which samples come, and how often: by frame, or by weight."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, suggest
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Batches, Limits, ranges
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
    names = dict(enumerate(classes or ()))  # A sample in no class has a label that is not here.
    return [str(names.get(value, value)) for value in distinct.tolist()], numbers


def _places(cameras: np.ndarray) -> np.ndarray:
    """How many earlier samples each one's camera has."""
    counts = np.bincount(cameras)
    places = np.empty(len(cameras), np.int64)
    places[np.argsort(cameras, kind="stable")] = ranges(np.zeros_like(counts), counts)
    return places


@dataclass
class WeightedSamplerConfig(ComponentConfig):
    weights: list[float] | None = setting(
        None, "One for each sample. By default the dataset's weights.", at_least=0
    )
    balance_classes: bool = setting(False, "Instead of weights, take each class equally often.")
    labels: list[str] | None = setting(
        None, "Each sample's class. By default the dataset's labels or targets."
    )
    num_samples: int | None = setting(
        None, "Samples in a pass. By default, as many as there are.", at_least=1, below=2**32
    )

    def check(self) -> None:
        if self.balance_classes and self.weights is not None:
            raise ConfigError("weights and balance_classes are both given. Keep one.")
        if self.labels is not None and not self.balance_classes:
            raise ConfigError("labels are only for balancing. Set balance_classes=true.")


@register_sampler("weighted", dataclass=WeightedSamplerConfig)
class WeightedSampler(Sampler):
    """Samples in proportion to their weights, or balanced classes. Validation has each once.

    A sample comes as often in a pass as its weight asks, rounded up or down by chance. So one that
    is due at least once never goes missing, as it would with independent draws.
    """

    def order(self, random: np.random.RandomState) -> np.ndarray:
        weights, classes = self._weights
        places = random.permutation(len(weights))
        if classes is not None:  # Side by side, the roundings within a class cancel out.
            places = places[np.argsort(classes[places], kind="stable")]
        edges = weights[places].cumsum()
        edges = np.minimum(edges * (self._count / edges[-1]), self._count)
        edges[edges == edges[-1]] = self._count
        # Multiples of 2^-16 add to whole edges with no rounding.
        ends = (edges + random.randint(2**16) / 2**16).astype(np.int64)
        ids = np.repeat(self.samples.ids[places], np.diff(ends, prepend=0))
        random.shuffle(ids)
        return ids

    def fixed_count(self) -> int | None:
        return self._count_in_any_order(self._count)

    def fingerprint(self, training: bool) -> str:
        if not training:  # The weights may be those of another split.
            return "weighted"
        given = (array.astype("<f8") for array in self._weights if array is not None)
        return f"weighted,{self._count},{keys.digest(*given)}"

    @property
    def _count(self) -> int:
        return self.cfg.num_samples or self.samples.count

    @cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each sample's weight, of at most 1, and when balancing, its class."""
        if not self.cfg.balance_classes:
            weights = self._given_weights()
            return weights / weights.max(), None
        _, classes, counts = np.unique(self._labels(), return_inverse=True, return_counts=True)
        # NumPy sorts small integers in linear time.
        return counts.min() / counts[classes], classes.astype(np.min_scalar_type(len(counts)))

    def _given_weights(self) -> np.ndarray:
        samples, ids = self.samples, self.samples.ids
        if self.cfg.weights is None:
            weights = samples.column("weights", ids)
        else:
            weights = samples.by_id(self.cfg.weights, ids, "sampler.weights")
        if weights is None:
            raise ConfigError(
                f'The sampler "weighted" has no weights, and nor has {samples.dataset_name}. '
                "Set its weights, or balance_classes=true."
            )
        is_row = weights.ndim == 1 and weights.dtype.kind in "biuf"
        if not (is_row and np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise DataError(
                'The sampler "weighted" needs a finite weight of at least 0 for each sample, and '
                "one above 0. Check the weights."
            )
        return weights.astype(np.float64)

    def _labels(self) -> np.ndarray:
        samples, ids = self.samples, self.samples.ids
        if self.cfg.labels is not None:
            return samples.by_id(self.cfg.labels, ids, "sampler.labels")
        labels = samples.labels(ids)
        if labels is None or labels.ndim != 1:
            raise ConfigError(
                f"balance_classes needs one class for each sample, and {samples.dataset_name} "
                "has no such labels or targets. Give it those, or set the sampler's labels."
            )
        return labels
