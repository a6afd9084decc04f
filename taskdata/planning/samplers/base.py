"""Samplers decide which samples share a batch in one pass. They know nothing of ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import DataError, PluginError
from taskdata.planning.samplers.batching import (
    Batcher,
    Batches,
    Limits,
    ShuffledBatches,
    count_up_to,
    cut,
    cut_evenly,
    cut_sorted,
)
from taskdata.registry import register_sampler

# Samples whose sizes differ by at most this share may change places from pass to pass.
_LIKE_SIZE = 0.005
_CHUNK = 1 << 16  # Samples whose temporaries stay in the CPU's cache.
#: What any dataset may tell of each sample without loading it: an array by id, or a method of ids.
ColumnName = Literal["cameras", "frames", "image_sizes", "labels", "targets", "weights"]
_MOST_PER_SHARD, _LEAST_PER_SHARD, _LEAST_SHARDS = 1000, 8, 256


@dataclass(frozen=True)
class Samples:
    """The samples that a sampler draws from."""

    count: int
    #: Each sample's size, indexed by id, or None if the dataset has no sizes.
    sizes: np.ndarray | None = None
    #: The ids, unless they are all of 0 to `count` - 1, which would be a waste of memory.
    subset: np.ndarray | None = None
    #: The dataset itself, for anything else that a sampler needs to know, such as labels.
    dataset: Any = None

    @property
    def ids(self) -> np.ndarray:
        """Their ids in rising order, which may have gaps. Each access gives a new array."""
        return self.ids_between(0, self.count)

    @property
    def own_sizes(self) -> np.ndarray | None:
        """Those of `ids`, in their order."""
        return self.sizes if self.sizes is None or self.subset is None else self.sizes[self.subset]

    def ids_between(self, start: int, end: int) -> np.ndarray:
        if self.subset is None:
            return np.arange(start, min(end, self.count), dtype=np.uint32)
        return self.subset[start:end].copy()

    def only(self, ids: Any) -> Samples:
        """Selects some of the samples, for training and validation alike.

        Assign the result to `self.samples` in the sampler's `__init__`.

        Args:
            ids: The ids to keep. Any that are not among these samples are ignored.

        Returns:
            The selected samples.

        Raises:
            ConfigError: No sample is selected.
        """
        all_ids = self.ids
        if not len(kept := all_ids[np.isin(all_ids, ids)]):
            raise PluginError("The sampler selects none of the samples. Check its keys.")
        return replace(self, count=len(kept), subset=kept)

    # All that the built-in samplers ask of a dataset, which may be of any class.

    @property
    def dataset_name(self) -> str:
        return type(self.dataset).__name__

    @property
    def classes(self) -> Sequence[Any] | None:
        return getattr(self.dataset, "classes", None)

    @property
    def input_size(self) -> int | None:
        return getattr(self.dataset, "input_size", None)

    @property
    def row_size(self) -> int | None:
        return getattr(self.dataset, "row_size", None)

    def column(self, name: ColumnName, ids: np.ndarray) -> np.ndarray | None:
        dataset = self.dataset
        if callable(values := getattr(dataset, name, None)):
            return None if (values := values(ids)) is None else np.asarray(values)
        if values is not None:
            return self.by_id(values, ids, f"{self.dataset_name}.{name}")
        if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset.
            whole = replace(self, dataset=dataset.dataset)
            return whole.column(name, np.asarray(dataset.indices)[ids])
        return None

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """Each sample's class. torchvision calls them `targets`."""
        labels = self.column("labels", ids)
        return self.column("targets", ids) if labels is None else labels

    def by_id(self, values: Any, ids: np.ndarray, name: str) -> np.ndarray:
        """From an array that is called `name`, in the dataset or in a config."""
        array, needed = np.asarray(values), len(self.dataset)
        count = len(array) if array.ndim else 0
        # A split that is held out of a folder keeps the ids of the whole folder.
        is_part = getattr(self.dataset, "ids", None) is not None
        if count <= ids.max() or (count != needed and not is_part):
            raise DataError(
                f"{name} has {count:,} entries for {needed:,} samples. Give one for each sample."
            )
        return array[ids]


def address_in(dataset: Any, index: int) -> str:
    """`Dataset.address`, for a dataset of any class."""
    own = getattr(dataset, "address", None)
    return str(own(index)) if callable(own) else f"{type(dataset).__name__}[{index}]"


class Sampler(ABC):
    """Decides the order of the samples in a pass. `task.sampler` picks one.

    A subclass needs only `order`. Batching, sharding and resuming are done for it. Validation sees
    each sample once, whatever `order` repeats or leaves out.

    Args:
        cfg: Its config, which is kept as `self.cfg`.
        samples: What it draws from, which is kept as `self.samples`.
        limits: What one batch may hold, which is kept as `self.limits`.

    Example:
        >>> class Backwards(taskdata.Sampler):
        ...     keeps_order = True
        ...
        ...     def order(self, random):
        ...         return self.samples.ids[::-1]
        >>> batches = taskdata.build_loader(range(5), batch_size=2, sampler=Backwards)
        >>> [batch["id"].tolist() for batch in batches]
        [[4, 3], [2, 1], [0]]
    """

    #: Whether batches come in the order in which they were cut, instead of shuffled.
    keeps_order = False
    # Runs of this many consecutive ids are read close together in time, so they can be fetched so.
    run_length = 1
    # All of a run comes within about this many samples of a pass.
    reach = 0
    # From a batch's ids, its pass's key and whether it is for training, to its `Draw.shape`.
    batch_shape: Callable[[np.ndarray, int, bool], tuple[int, int]] | None = None
    # The length of a row, if several samples are to share one.
    row_size: int | None = None
    # Whether it gives a batch samples of like size.
    _sorts = False

    def __init__(self, cfg: Any, samples: Samples, limits: Limits) -> None:
        self.cfg = cfg
        self.samples = samples
        self.limits = limits

    @abstractmethod
    def order(self, random: np.random.RandomState) -> np.ndarray:
        """Orders one pass. It is cut into batches, which are shuffled unless `keeps_order` is set.

        Args:
            random: A generator that is seeded for this pass. All randomness must come from it.

        Returns:
            A non-empty row of ids from `self.samples.ids`. It may repeat some and leave some out.
        """

    def batches(self, key: int) -> Batches:
        return self._in_order(self._checked_order(key))

    def order_in_blend(self, key: int) -> np.ndarray:
        """A blend takes a few of these at a time, and `batcher` joins them to other corpora's."""
        return self._checked_order(key)

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.limits, self._sorts and self.samples.sizes is not None)

    def evaluation_batches(self) -> Batches:
        """Each sample once, whatever `order` would repeat or leave out."""
        if self.samples.sizes is None or self.keeps_order:
            return self._in_order(self.samples.ids)
        return LengthSampler(None, self.samples, self.limits).evaluation_batches()

    def fixed_count(self) -> int | None:
        """The number of batches, if all passes have the same: planning then builds fewer."""
        return None

    def fingerprint(self, training: bool) -> str:
        """Identifies the order, so that a resume can refuse another one.

        Override it if the order depends on anything but the sampler's config.

        Args:
            training: Whether the batches are for training or for validation.

        Returns:
            A short string that changes when the batches would. By default it lists the config's
            values.
        """
        return ",".join(f"{value}" for value in vars(self.cfg).values())

    def _checked_order(self, key: int) -> np.ndarray:
        ids = np.asarray(self.order(keys.generator(key)))
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise PluginError(f"{type(self).__name__}.order must return a non-empty row of ids.")
        return ids

    def _count_in_any_order(self, samples: int) -> int | None:
        """The batches that this many samples make, unless that depends on their order."""
        if self.samples.sizes is not None and self.limits.max_tokens is not None:
            return None
        return len(cut_evenly(samples, self.limits)) - 1

    def _in_order(self, ids: np.ndarray) -> Batches:
        if self.samples.sizes is None:
            return Batches(ids, cut_evenly(len(ids), self.limits))
        return Batches(ids, cut(self.samples.sizes[ids], self.limits))


@register_sampler("sequential")
class SequentialSampler(Sampler):
    """The data's own order."""

    keeps_order = True

    def order(self, random: np.random.RandomState) -> np.ndarray:
        return self.samples.ids

    def fixed_count(self) -> int:
        return len(self.evaluation_batches())


@register_sampler("random")
class RandomSampler(Sampler):
    """A new shuffle for each pass."""

    def order(self, random: np.random.RandomState) -> np.ndarray:
        ids = self.samples.ids
        random.shuffle(ids)
        return ids

    def fixed_count(self) -> int | None:
        return self._count_in_any_order(self.samples.count)


@register_sampler("length")
class LengthSampler(Sampler):
    """Batches of like size, so that little is padded or cropped.

    The samples are sorted and cut once. A pass then shuffles them within narrow buckets of size,
    chosen so that no batch can go over its budget. So every pass has the same number of batches,
    but other samples share them, even where no two sizes are equal.
    """

    _sorts = True

    def order_in_blend(self, key: int) -> np.ndarray:
        return keys.generator(key).permutation(self.samples.ids)

    def order(self, random: np.random.RandomState) -> np.ndarray:
        batches = self.batches(int(random.randint(2**63, dtype=np.int64)))
        return batches.gather(np.arange(len(batches)))[0]

    def batches(self, key: int) -> Batches:
        by_size, edges = self._layout
        return ShuffledBatches(by_size.ids, by_size.bounds, edges, key)

    def evaluation_batches(self) -> Batches:
        return self._layout[0]

    def fixed_count(self) -> int:
        return len(self._layout[0])

    @cached_property
    def _layout(self) -> tuple[Batches, np.ndarray]:
        if self.samples.sizes is None:
            raise PluginError('The sampler "length" needs a dataset with sizes. Use "random".')
        ids, sizes = sorted_by_size(self.samples)
        bounds = cut_sorted(sizes, self.limits)
        return Batches(ids, bounds), _bucket_edges(sizes, bounds, self.limits.max_tokens)


def sorted_by_size(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and their sizes."""
    sizes = samples.sizes
    assert sizes is not None
    # Sorting (size, id) as one 64-bit number, in place, is several times faster than argsort.
    packed = np.empty(samples.count, "<u8")
    for start in range(0, samples.count, _CHUNK):
        ids = samples.ids_between(start, start + _CHUNK)
        halves = packed[start : start + _CHUNK].view("<u4")
        halves[::2] = ids
        halves[1::2] = sizes[start : start + _CHUNK] if samples.subset is None else sizes[ids]
    packed.sort()
    return packed.view("<u4")[::2], packed.view("<u4")[1::2]


def _bucket_edges(sizes: np.ndarray, bounds: np.ndarray, max_tokens: int | None) -> np.ndarray:
    edges = [0]
    while (start := edges[-1]) < len(sizes):
        batch = int(bounds.searchsorted(bounds.dtype.type(start), "right")) - 1
        rows = int(bounds[batch + 1] - bounds[batch])
        # Reach at least into the middle of the next batch, or shuffling would change no batch.
        reach = int(bounds[batch + 1]) + (rows + 1) // 2
        end = max(count_up_to(sizes, int(sizes[start] * (1 + _LIKE_SIZE))), reach)
        if max_tokens is not None:
            # Later batches have no more rows than this one, so what fits here fits there.
            end = min(end, count_up_to(sizes, max_tokens // rows))
        edges.append(min(max(end, start + 1), len(sizes)))
    return np.array(edges)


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

    keeps_order = _sorts = True

    def __init__(self, cfg: BlockSamplerConfig, samples: Samples, limits: Limits) -> None:
        super().__init__(cfg, samples, limits)
        fitting = min(samples.count // _LEAST_SHARDS, _MOST_PER_SHARD)
        self.run_length = cfg.shard_size or (fitting if fitting >= _LEAST_PER_SHARD else 1)
        # Shards of one sample keep nothing together, so all of them may as well be mixed.
        self._window = cfg.window if self.run_length > 1 else 2 * samples.count
        self._pool = max(self._window * self.run_length // 2, 1)
        self.reach = (self._window + 1) * self.run_length + self._pool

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
