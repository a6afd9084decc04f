"""The sampler for data that is fetched in large pieces."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.planning.samplers.base import LengthSampler, Sampler, Samples
from taskdata.planning.samplers.batching import Batches, Limits
from taskdata.registry import register_sampler

_MOST_PER_SHARD, _LEAST_PER_SHARD, _LEAST_SHARDS = 1000, 8, 256


@dataclass
class BlockSamplerConfig(ComponentConfig):
    shard_size: int | None = setting(
        None, "Consecutive samples in a shard: by default 1,000, or a 256th of fewer.", at_least=1
    )
    window: int = setting(16, "Samples are mixed over this many shards at a time.", at_least=1)


@register_sampler("block", dataclass=BlockSamplerConfig)
class BlockSampler(Sampler):
    """Shuffles shards, and then their samples within a window that slides over them.

    A shard is a run of ids and not a file, so that batches do not depend on how data is packed.
    Since the window slides, shards are fetched one by one, and not a window's worth at once.
    """

    keeps_order = True

    def __init__(self, cfg: BlockSamplerConfig, samples: Samples, limits: Limits) -> None:
        super().__init__(cfg, samples, limits)
        fitting = min(samples.count // _LEAST_SHARDS, _MOST_PER_SHARD)
        self.run_length = cfg.shard_size or (fitting if fitting >= _LEAST_PER_SHARD else 1)
        # Shards of one sample keep nothing together, so all of them may as well be mixed.
        self._window = cfg.window if self.run_length > 1 else 2 * samples.count
        self._pool = max(self._window * self.run_length // 2, 1)

    def order(self, random: np.random.RandomState) -> np.ndarray:
        ids = self.samples.ids
        shards = ids // self.run_length
        turns = random.permutation(int(shards[-1]) + 1)[shards]
        return ids[(turns + self._window * random.rand(len(ids))).argsort(kind="stable")]

    def batches(self, key: int) -> Batches:
        random = keys.generator(key)
        ids = self.order(random)
        if (sizes := self.samples.sizes) is None:
            return self._in_order(ids)
        batches = self._sorted_in_pools(ids, sizes)
        # Within each pool, batches would otherwise come in order of length.
        turns = batches.bounds[:-1] // self._pool + random.rand(len(batches))
        return Batches(*batches.gather(turns.argsort(kind="stable")))

    def evaluation_batches(self) -> Batches:
        if self.samples.sizes is None:
            return self._in_order(self.samples.ids)
        if self.run_length == 1:
            return LengthSampler(None, self.samples, self.limits).evaluation_batches()
        return self._sorted_in_pools(self.samples.ids, self.samples.sizes)

    def fixed_count(self) -> int | None:
        return self._count_in_any_order(self.samples.count)

    def _sorted_in_pools(self, ids: np.ndarray, sizes: np.ndarray) -> Batches:
        """Up and down in turns, so that a batch across two pools has like sizes too."""
        for number, start in enumerate(range(0, len(ids), self._pool)):
            pool = ids[start : start + self._pool]
            pool[:] = pool[sizes[pool].argsort(kind="stable")][:: -1 if number % 2 else 1]
        return self._in_order(ids)
