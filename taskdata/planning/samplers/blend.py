"""The sampler of several corpora, which holds a sampler and a weight for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from taskdata.errors import ConfigError
from taskdata.planning.mix import FINEST_WEIGHT, Mix
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Batches

#: A planned id has its corpus's pass above this many bits, since a batch may have several.
ID_BITS = 32
ID_MASK = (1 << ID_BITS) - 1


class Identity(Protocol):
    """What tells a corpus's data from any other."""

    fingerprint: str

    @property
    def digests(self) -> str: ...
    def matches(self, fingerprint: str, digests: str) -> bool: ...


@dataclass(frozen=True)
class Corpus:
    name: str
    sampler: Sampler
    #: Ids count through all corpora, and this one's begin here.
    first_id: int
    identity: Identity

    @cached_property
    def size(self) -> int:
        """What shares count: its samples' sizes, or its samples where they have none."""
        if (sizes := self.sampler.samples.own_sizes) is None:
            return self.sampler.samples.count
        return int(sizes.sum(dtype=np.int64)) + int(np.count_nonzero(sizes == 0))


class Blend(Sampler):
    """Validation takes its corpora one after another. `BlendPasses` mixes them for training."""

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float], dataset: Any) -> None:
        first, parts = corpora[0].sampler, [corpus.sampler.samples for corpus in corpora]
        if first.batch_shape:
            raise ConfigError(
                f'corpora cannot be blended by the sampler "{first.cfg._name}", whose batches each '
                "have a shape of their own. Use another sampler, or make each corpus a sub-task."
            )
        self.corpora, self._weights = corpora, weights
        subset = None
        if any(part.subset is not None for part in parts):
            subset = np.concatenate([self._own(c, c.sampler.samples.ids) for c in corpora])
        samples = Samples(sum(part.count for part in parts), dataset.sizes, subset, dataset)
        super().__init__(first.cfg, samples, first.limits)
        self.batcher, self.row_size = first.batcher, first.row_size
        self.reach = sum(corpus.sampler.reach for corpus in corpora)

    @cached_property
    def mix(self) -> Mix:
        """Rounded, so that another machine's last digit of a power changes no plan."""
        largest = max(self._weights)
        weights = [max(weight / largest, float(FINEST_WEIGHT)) for weight in self._weights]
        whole = math.fsum(weights)
        shares = (float(f"{weight / whole:.9g}") for weight in weights)
        return Mix("blend", {c.name: share for c, share in zip(self.corpora, shares, strict=True)})

    def order(self, random: np.random.RandomState) -> np.ndarray:
        return np.concatenate([self._own(c, c.sampler.order(random)) for c in self.corpora])

    def evaluation_batches(self) -> Batches:
        ids, bounds = [], [np.zeros(1, np.int64)]
        for corpus in self.corpora:
            batches = corpus.sampler.evaluation_batches()
            own, edges = batches.gather(np.arange(len(batches)))
            ids.append(self._own(corpus, own))
            bounds.append(bounds[-1][-1] + edges[1:])
        return Batches(np.concatenate(ids), np.concatenate(bounds))

    def fingerprint(self, training: bool) -> str:
        """The same for any corpora, which have their own."""
        return f"{self.cfg._name},{self.row_size}"

    @staticmethod
    def _own(corpus: Corpus, ids: np.ndarray) -> np.ndarray:
        return ids.astype(np.uint32) + np.uint32(corpus.first_id)
