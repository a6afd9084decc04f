"""The sampler for images that are not to be squeezed into squares."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Batches, Limits
from taskdata.registry import register_sampler

_DEFAULT_SIZE = 224
MAX_SIDE = 8192


@dataclass
class ImageSizeSamplerConfig(ComponentConfig):
    size: list[int] | None = setting(
        None,
        "The side of a square of a batch's area: by default the dataset's input_size, or 224. "
        "Of several, each training batch draws one, and validation takes the first.",
        at_least=1,
        at_most=MAX_SIDE,
    )
    multiple: int = setting(
        16, "Heights and widths are multiples of this.", at_least=1, at_most=MAX_SIDE
    )
    max_aspect: float = setting(2.0, "The most that one side exceeds the other by.", at_least=1)
    buckets: int = setting(7, "How many aspect ratios there are.", at_least=1, at_most=255)

    def check(self) -> None:
        if self.size == []:
            raise ConfigError("size is empty. Give a side in pixels, such as 224.")


@dataclass(frozen=True)
class BatchShapes:
    """Gives a batch its (height, width). It goes to the workers, unlike its sampler."""

    buckets: np.ndarray  # By id.
    shapes: np.ndarray  # By size, then by bucket.

    def __call__(self, ids: np.ndarray, pass_key: int, training: bool) -> tuple[int, int]:
        size = keys.derive(pass_key, "size", ids[0]) % len(self.shapes) if training else 0
        height, width = self.shapes[size, self.buckets[ids[0]]].tolist()
        return height, width


@register_sampler("image_size", dataclass=ImageSizeSamplerConfig)
class ImageSizeSampler(Sampler):
    """Batches of like aspect ratio, each at a size of its own, with about the same area.

    It needs each sample's (height, width) in the dataset's `image_sizes`.
    """

    def __init__(self, cfg: ImageSizeSamplerConfig, samples: Samples, limits: Limits) -> None:
        super().__init__(cfg, samples, limits)
        sides = cfg.size or [samples.input_size or _DEFAULT_SIZE]
        shapes = _shapes(sides, cfg)
        aspects = np.log(shapes[0, :, 1] / shapes[0, :, 0])
        # Rounding can give two buckets one shape.
        aspects, kept = np.unique(aspects, return_index=True)
        ids = samples.ids
        self._buckets = np.zeros(int(ids[-1]) + 1, np.uint8)
        self._buckets[ids] = ((aspects[1:] + aspects[:-1]) / 2).searchsorted(_aspects(samples))
        self._shapes = shapes[:, kept]
        self.batch_shape = BatchShapes(self._buckets, self._shapes)

    def order(self, random: np.random.RandomState) -> np.ndarray:
        return random.permutation(self.samples.ids)

    def batches(self, key: int) -> Batches:
        return self._by_bucket(self.order(keys.generator(key)))

    def evaluation_batches(self) -> Batches:
        return self._by_bucket(self.samples.ids)

    def fixed_count(self) -> int | None:
        if self.samples.sizes is not None and self.limits.max_tokens is not None:
            return None
        return len(self.evaluation_batches())

    def fingerprint(self, training: bool) -> str:
        return f"image_size,{keys.digest(self._buckets, self._shapes.astype('<u4'))}"

    def _by_bucket(self, ids: np.ndarray) -> Batches:
        buckets = self._buckets[ids]
        ids = ids[np.argsort(buckets, kind="stable")]
        bounds, start = [np.zeros(1, np.int64)], 0
        for count in filter(None, np.bincount(buckets).tolist()):
            bounds.append(start + self._in_order(ids[start : start + count]).bounds[1:])
            start += count
        return Batches(ids, np.concatenate(bounds))


def _shapes(sides: list[int], cfg: ImageSizeSamplerConfig) -> np.ndarray:
    """(height, width) by side and bucket, from tall to wide."""
    if min(sides) < cfg.multiple:
        raise ConfigError(
            f"sampler.size ({min(sides)}) is below sampler.multiple ({cfg.multiple}). Change one."
        )
    spread = np.linspace(-1, 1, cfg.buckets) if cfg.buckets > 1 else np.zeros(1)
    stretch = cfg.max_aspect ** (spread[:, None] * [-0.5, 0.5])
    steps = np.rint(np.array(sides)[:, None, None] * stretch / cfg.multiple)
    return np.maximum(steps, 1).astype(np.int64) * cfg.multiple


def _aspects(samples: Samples) -> np.ndarray:
    """The logarithm of each width over its height. An unreadable image, of 0 by 0, is square."""
    sizes = samples.column("image_sizes", samples.ids)
    if sizes is None or sizes.shape[1:] != (2,) or sizes.dtype.kind not in "iuf":
        raise DataError(
            f'The sampler "image_size" needs {samples.dataset_name}.image_sizes: a '
            "(height, width) for each sample. Add that, or pick another sampler."
        )
    heights, widths = np.maximum(sizes, 1).T
    return np.log(widths / heights)
