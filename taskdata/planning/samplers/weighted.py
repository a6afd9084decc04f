"""The sampler that takes some samples more often than others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError
from taskdata.planning.samplers.base import Sampler
from taskdata.registry import register_sampler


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
