"""Puts an iterator together from a task's datasets, its config and the caller's arguments."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, DataError, blame
from taskdata.loading.blend import BlendedDataset
from taskdata.loading.dataset import Dataset, PreloadRequest, ids_of
from taskdata.loading.fetcher import Fetcher
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.loading.plain import PlainDataset
from taskdata.loading.shards import Shard
from taskdata.loading.state import BlendData, SubtaskData
from taskdata.planning.blend import BlendPasses
from taskdata.planning.mix import weights_for
from taskdata.planning.passes import EvaluationPasses, Passes, Stream
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Limits
from taskdata.planning.samplers.blend import Blend, Corpus
from taskdata.planning.schedule import Schedule
from taskdata.registry import CRITERIA, SAMPLERS
from taskdata.tasks.config import BatchingConfig, TaskContext, criterion_in
from taskdata.tasks.subtask_split import SubtaskSplit, as_dataset, excluded_from

logger = logging.getLogger(__name__)

# Sizes and ids are sorted together as two halves of a 64-bit number.
MAX_SIZE = MAX_SAMPLES = 2**32 - 1


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


@dataclass(frozen=True)
class IteratorBuilder:
    """One call of `get_batch_iterator`."""

    subtasks: Sequence[SubtaskSplit]
    #: The names under which the task has loaded this data.
    splits: Sequence[str]
    #: The task's, with the caller's arguments in place of its keys.
    context: TaskContext
    #: The caller's limits, and then the task's. Those of a sub-task win over both.
    limits: tuple[BatchingConfig, BatchingConfig]
    max_positions: Mapping[str, int | None]
    build_schedule: Callable[[Mapping[str, Stream]], Schedule]
    shard: Shard
    epoch: int
    evaluation: bool

    def build(self) -> GroupedEpochBatchIterator:
        data, streams = {}, {}
        for subtask in self.subtasks:
            data[subtask.name], streams[subtask.name] = self._open(subtask)
        schedule = Schedule(streams) if self.evaluation else self.build_schedule(streams)
        schedule = replace(schedule, world_size=self.shard.world_size)
        if schedule.skip_remainder:
            for epoch in range(self.epoch, max(self.epoch, len(schedule.update_freq)) + 1):
                schedule.refuse_to_drop_a_subtask(schedule.start_of(epoch))
        for_evaluation = None if self.evaluation else self._build_for_evaluation
        return GroupedEpochBatchIterator(
            data, schedule, self.shard, self.epoch, self.context.dataset, for_evaluation
        )

    def _build_for_evaluation(self) -> GroupedEpochBatchIterator:
        return replace(self, shard=self.shard.refreshed(), evaluation=True).build()

    def _open(self, subtask: SubtaskSplit) -> tuple[SubtaskData, Stream]:
        dataset, cfg = as_dataset(subtask), self.context.dataset
        # A dataset that was not loaded as a split is taken for the one that it is used as.
        usual = cfg.valid_subset if self.evaluation else cfg.train_subset
        split = usual if usual in self.splits or not self.splits else self.splits[0]
        if not self.context.plans_only and self.shard.rank == 0:
            logger.info("%s %s: %s", subtask.name, split, dataset.describe())
        limits = self._limits(subtask, dataset)
        if isinstance(dataset, BlendedDataset):
            data, sampler = self._blended(subtask, dataset, split, limits)
        else:
            chosen = _sampler_for(subtask, dataset)
            fetcher, samples, sampler = self._sampled(subtask, dataset, split, limits, chosen)
            data = SubtaskData(fetcher, samples)
        return data, self._stream(subtask, sampler, limits)

    def _sampled(
        self, subtask: SubtaskSplit, dataset: Dataset, split: str, limits: Limits, sampler_cfg: Any
    ) -> tuple[Fetcher, Samples, Sampler]:
        excluded = np.array(sorted(excluded_from(subtask, dataset, split)), np.int64)
        subset = _without(excluded, dataset, subtask.key)
        subset = self._short_enough(subtask, dataset, subset, limits)
        count = len(dataset if subset is None else subset)
        asked = dataset.samples if isinstance(dataset, PlainDataset) else dataset
        samples = Samples(count, dataset.sizes, subset, asked)
        sampler = build_component(SAMPLERS, sampler_cfg, samples, limits)
        fetcher = self._fetcher(subtask, dataset, excluded, sampler)
        label = f"{subtask.name} {', '.join(self.splits)}".strip()
        is_decoded = subtask.cfg.preload == "decoded"
        preload = PreloadRequest(label, fetcher.skips_errors, is_decoded, excluded)
        if not self.context.plans_only:
            with blame(subtask.key):
                fetcher.require_readable()
                dataset.expect_reads(sampler.run_length, preload if subtask.cfg.preload else None)
        return fetcher, samples, sampler

    def _blended(
        self, subtask: SubtaskSplit, dataset: BlendedDataset, split: str, limits: Limits
    ) -> tuple[SubtaskData, Sampler]:
        corpora, sampler_cfg = [], _sampler_for(subtask, dataset)
        excluded: list[Any] = []
        limit = self.max_positions.get(subtask.name)
        for (name, part), first in zip(
            subtask.by_corpus().items(), dataset.bounds.tolist(), strict=False
        ):
            builder = replace(self, max_positions={part.name: limit})
            fetcher, samples, sampler = builder._sampled(
                part, part.dataset, split, limits, sampler_cfg
            )
            data = SubtaskData(fetcher, samples, sampler.fingerprint(not self.evaluation))
            corpora.append(Corpus(name, sampler, first, data))
            excluded.append(fetcher.excluded)
        dataset.note_traits()
        cfg: Any = subtask.cfg
        given = {} if self.evaluation else cfg.weights
        # By name, so that the order of a config's keys changes no plan.
        corpora.sort(key=lambda corpus: corpus.name)
        weights = weights_for({c.name: c.size for c in corpora}, given, cfg.blend_temperature)
        blend = Blend(corpora, list(weights.values()), dataset)
        fetcher = self._fetcher(subtask, dataset, dataset.all_of(excluded), blend)
        return BlendData(fetcher, blend), blend

    def _setting(self, subtask: SubtaskSplit, key: str) -> Any:
        asked, task = self.limits
        layers = (None if subtask.cfg is task else subtask.cfg, asked, task, self.context.dataset)
        return first_given(*(getattr(layer, key, None) for layer in layers))

    def _limits(self, subtask: SubtaskSplit, dataset: Dataset) -> Limits:
        max_tokens, batch_size, multiple = (
            self._setting(subtask, key)
            for key in ("max_tokens", "batch_size", "required_batch_size_multiple")
        )
        if dataset.sizes is None and max_tokens is not None:
            if subtask.cfg.max_tokens is not None:
                raise ConfigError(
                    f"{subtask.key}.max_tokens: these samples have no sizes to count. "
                    f"Set {subtask.key}.batch_size instead."
                )
            if batch_size is None:
                logger.warning(
                    "%s: max_tokens does not apply to samples without sizes; using batch_size=%s",
                    *(subtask.name, dataset.default_limits.batch_size),
                )
            max_tokens = None
        if max_tokens is None and batch_size is None:
            return replace(dataset.default_limits, multiple=multiple)
        return Limits(max_tokens, batch_size, multiple)

    def _short_enough(
        self, subtask: SubtaskSplit, dataset: Dataset, subset: np.ndarray | None, limits: Limits
    ) -> np.ndarray | None:
        """Those of `subset` that fit a batch. None stands for all of 0 to len - 1."""
        if dataset.sizes is None:
            return subset
        key, sizes = subtask.key, dataset.sizes if subset is None else dataset.sizes[subset]
        if sizes.dtype.kind not in "iu" or sizes.min() < 0:
            raise DataError(f"{key}: the dataset's sizes must be integers of at least 0.")
        most, limit = min(
            (limits.max_tokens or MAX_SIZE + 1, "max_tokens"),
            (self.max_positions.get(subtask.name) or MAX_SIZE + 1, "max_positions"),
            (MAX_SIZE, "the largest size supported"),
        )
        if sizes.max() <= most:
            return subset
        ids = np.arange(len(dataset), dtype=np.uint32) if subset is None else subset
        fitting, longest = ids[sizes <= most], int(sizes.argmax())
        too_long = len(ids) - len(fitting)
        if self.context.dataset.ignore_invalid_inputs and len(fitting):
            logger.warning(
                "%s: filtered %d of %d samples over %s (%d)",
                *(subtask.name, too_long, len(ids), limit, most),
            )
            return fitting
        to_raise = f"{key}.max_tokens" if limit == "max_tokens" else limit
        ways = [f"Raise {to_raise} to {sizes[longest]}", dataset.too_long_advice.format(key=key)]
        if len(fitting):
            ways.append("set dataset.ignore_invalid_inputs=true to leave them out")
        raise DataError(
            f"{dataset.address(int(ids[longest]))} has size {sizes[longest]}, over {limit} "
            f"({most}). Samples that are too long: {too_long} of {len(ids)}. "
            f"{', or '.join(filter(None, ways))}."
        )

    def _fetcher(
        self, subtask: SubtaskSplit, dataset: Dataset, excluded: np.ndarray, sampler: Sampler
    ) -> Fetcher:
        training, skips = not self.evaluation, self.context.dataset.on_error == "skip"
        mode, echoes = subtask.mode, subtask.cfg.echo if training and subtask.cfg.echo > 1 else 0
        shape, row_size = sampler.batch_shape, sampler.row_size
        return Fetcher(dataset, mode, training, shape, echoes, skips, excluded, row_size)

    def _stream(self, subtask: SubtaskSplit, sampler: Sampler, limits: Limits) -> Stream:
        key, echo = keys.derive(self.context.seed, subtask.name), subtask.cfg.echo
        settings: dict[str, Any] = {
            "evaluation": self.evaluation,
            "seed": int(self.context.seed),
            "sampler": sampler.fingerprint(not self.evaluation),
            "max_tokens": limits.max_tokens and int(limits.max_tokens),
            "batch_size": limits.batch_size and int(limits.batch_size),
            "required_batch_size_multiple": int(limits.multiple),
        }
        if self.evaluation:
            return Stream(EvaluationPasses(sampler, key), settings=settings)
        rebuild = first_given(self._setting(subtask, "rebuild_batches"), True)
        settings["rebuild_batches"] = rebuild
        if echo > 1:
            settings["echo"] = echo
        if length := self.context.dataset.updates_per_epoch:
            settings["updates_per_epoch"] = length
        if not isinstance(sampler, Blend):
            return Stream(Passes(sampler, key, rebuild), subtask.ratio, echo, settings)
        if not rebuild:
            raise ConfigError(
                f"{subtask.key}: the batches of corpora are never the same twice. "
                "Remove rebuild_batches=false."
            )
        return Stream(BlendPasses(sampler, key), subtask.ratio, echo, settings)


def _sampler_for(subtask: SubtaskSplit, dataset: Dataset) -> Any:
    criterion = criterion_in(subtask.cfg)
    wanted = criterion and CRITERIA.buildable(criterion._name).default_sampler
    return subtask.cfg.sampler or wanted or ("random" if dataset.sizes is None else "length")


def _without(excluded: np.ndarray, dataset: Dataset, key: str) -> np.ndarray | None:
    """The split's other ids, or None where those are all of 0 to len - 1."""
    if not 0 < len(dataset) <= MAX_SAMPLES:
        raise DataError(
            f"{key} has {len(dataset):,} samples, and needs from 1 to {MAX_SAMPLES:,}. "
            "Check its data."
        )
    if not len(excluded):
        return dataset.ids
    ids = ids_of(dataset)
    if not len(ids := ids[~np.isin(ids, excluded)]):
        raise DataError(f"{key}.exclude leaves out every sample. Shorten the list.")
    return ids
