"""Puts an iterator together from a task's datasets, its config and the caller's arguments."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.config.groups import DatasetConfig
from taskdata.config.schema import build_component, check_values
from taskdata.errors import ConfigError, DataError, SampleError, blame, suggest
from taskdata.loading.dataset import Dataset
from taskdata.loading.fetcher import Fetcher
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.loading.shards import find_shard
from taskdata.loading.skipping import Skipped
from taskdata.loading.workers.prefetch import Prefetch
from taskdata.planning.passes import EvaluationPasses, Passes
from taskdata.planning.samplers.base import Sampler, Samples
from taskdata.planning.samplers.batching import Limits
from taskdata.planning.schedule import Schedule, Stream
from taskdata.planning.shares import ShareSchedule
from taskdata.registry import SAMPLERS
from taskdata.tasks.config import BatchingConfig
from taskdata.tasks.mix import MixConfig
from taskdata.tasks.subtask_split import SubtaskSplit, as_dataset, excluded_from

logger = logging.getLogger(__name__)

# Sizes and ids are sorted together as two halves of a 64-bit number.
MAX_SIZE = MAX_SAMPLES = 2**32 - 1


@dataclass(frozen=True)
class IteratorOptions:
    """The arguments of `get_batch_iterator`, with the configs that they fall back on."""

    asked: BatchingConfig
    task: BatchingConfig
    defaults: DatasetConfig
    max_positions: int | Sequence[int] | Mapping[str, int] | None
    ignore_invalid: bool
    seed: int
    num_shards: int | None
    shard_id: int | None
    mesh: Any
    num_workers: int
    buffer_size: int
    epoch: int
    update_freq: Sequence[int]
    skip_remainder: bool
    mix: MixConfig | None
    evaluation: bool
    plans_only: bool
    split: str

    def batching(self, part: SubtaskSplit, key: str) -> Any:
        own = None if part.cfg is self.task else part.cfg
        layers = (own, self.asked, self.task, self.defaults)
        return first_given(*(getattr(layer, key, None) for layer in layers))


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def assemble_iterator(
    parts: Sequence[SubtaskSplit], request: IteratorOptions
) -> GroupedEpochBatchIterator:
    _check_arguments(parts, request)
    shard = find_shard(request.num_shards, request.shard_id, request.mesh)
    fetchers, streams, fingerprints, former = {}, {}, {}, {}
    for part in parts:
        dataset = as_dataset(part)
        if not request.plans_only and shard.rank == 0:
            logger.info("%s %s: %s", part.name, _list_split(request), dataset.describe())
        limits = _limits(part, dataset, request)
        excluded = np.array(sorted(excluded_from(part, dataset, _list_split(request))), np.int64)
        subset = _usable_ids(part, dataset, excluded, limits, request)
        count = len(dataset if subset is None else subset)
        samples = Samples(count, dataset.sizes, subset, part.dataset)
        chosen = part.cfg.sampler or ("random" if samples.sizes is None else "length")
        sampler = build_component(SAMPLERS, chosen, samples, limits)
        fetchers[part.name] = _fetcher(part, dataset, excluded, sampler, request)
        streams[part.name] = _stream(part, sampler, limits, request)
        fingerprints[part.name] = _fingerprint(dataset.fingerprint(), samples)
        former[part.name] = partial(_is_former_fingerprint, dataset, samples)
    schedule = _schedule(streams, shard.world_size, request)
    if schedule.skip_remainder:
        for epoch in range(request.epoch, max(request.epoch, len(request.update_freq)) + 1):
            schedule.refuse_to_drop_a_subtask(schedule.start_of(epoch))
    for_evaluation = partial(assemble_iterator, parts, replace(request, evaluation=True))
    return GroupedEpochBatchIterator(
        fetchers,
        fingerprints,
        former,
        schedule,
        shard,
        request.epoch,
        Prefetch(request.num_workers, request.defaults.worker_type, request.buffer_size),
        Skipped(request.defaults.max_errors),
        None if request.evaluation else for_evaluation,
    )


def _schedule(streams: Mapping[str, Stream], world_size: int, request: IteratorOptions) -> Schedule:
    if request.evaluation:
        return Schedule(streams, world_size)
    grouping = (
        tuple(request.update_freq),
        request.skip_remainder,
        request.defaults.updates_per_epoch,
    )
    if request.mix is None:
        return Schedule(streams, world_size, *grouping)
    return ShareSchedule(streams, world_size, *grouping, phases=request.mix.phases(streams))


def _check_arguments(parts: Sequence[SubtaskSplit], request: IteratorOptions) -> None:
    check_values(request.asked, "get_batch_iterator")
    check_values(request.epoch, "epoch", {"at_least": 1})
    check_values(request.num_workers, "num_workers", {"at_least": 0})
    check_values(request.buffer_size, "data_buffer_size", {"at_least": 0})
    if not any(part.ratio for part in parts):
        raise ConfigError("task.ratio is 0, which leaves nothing to load. Make it positive.")
    if isinstance(request.max_positions, Mapping):
        names = [part.name for part in parts]
        for name in request.max_positions.keys() - names:
            raise ConfigError(f'max_positions: no sub-task is "{name}". {suggest(name, names)}')


def _list_split(request: IteratorOptions) -> str:
    """A dataset that was not loaded as a split is taken for the one that it is used as."""
    usual = request.defaults.valid_subset if request.evaluation else request.defaults.train_subset
    splits = request.split.split(", ")
    return usual if usual in splits or not request.split else splits[0]


def _fetcher(
    part: SubtaskSplit,
    dataset: Dataset,
    excluded: np.ndarray,
    sampler: Sampler,
    request: IteratorOptions,
) -> Fetcher:
    training, skips = not request.evaluation, request.defaults.on_error == "skip"
    echoes = part.cfg.echo if training and part.cfg.echo > 1 else 0
    fetcher = Fetcher(dataset, part.mode, training, sampler.batch_shape, echoes, skips, excluded)
    if request.plans_only:
        return fetcher
    with blame(part.key):
        if not skips:
            try:
                fetcher.load_singly(fetcher.without_excluded(dataset.unreadable_ids())[:1])
            except SampleError as error:
                error.args = (f'{error} "taskdata check" lists all such files, for exclude.',)
                raise
        if part.cfg.preload:
            dataset.preload(f"{part.name} {request.split}".strip(), skips or bool(len(excluded)))
    dataset.expect_runs(sampler.run_length)
    return fetcher


def _limits(part: SubtaskSplit, dataset: Dataset, request: IteratorOptions) -> Limits:
    max_tokens = request.batching(part, "max_tokens")
    batch_size = request.batching(part, "batch_size")
    if dataset.sizes is None and max_tokens is not None:
        if part.cfg.max_tokens is not None:
            raise ConfigError(
                f"{part.key}.max_tokens: these samples have no sizes to count. "
                f"Set {part.key}.batch_size instead."
            )
        if batch_size is None:
            logger.warning(
                "%s: max_tokens does not apply to samples without sizes; using batch_size=%s",
                *(part.name, dataset.default_limits.batch_size),
            )
        max_tokens = None
    if max_tokens is None and batch_size is None:
        max_tokens, batch_size = (
            dataset.default_limits.max_tokens,
            dataset.default_limits.batch_size,
        )
    return Limits(max_tokens, batch_size, request.batching(part, "required_batch_size_multiple"))


def _usable_ids(
    part: SubtaskSplit,
    dataset: Dataset,
    excluded: np.ndarray,
    limits: Limits,
    request: IteratorOptions,
) -> np.ndarray | None:
    """None where all of 0 to len - 1 are."""
    if not 0 < len(dataset) <= MAX_SAMPLES:
        raise DataError(
            f"{part.key} has {len(dataset):,} samples, and needs from 1 to {MAX_SAMPLES:,}. "
            "Check its data."
        )
    subset = dataset.ids
    if len(excluded):
        subset = np.arange(len(dataset), dtype=np.uint32) if subset is None else subset
        if not len(subset := subset[~np.isin(subset, excluded)]):
            raise DataError(f"{part.key}.exclude leaves out every sample. Shorten the list.")
    if dataset.sizes is None:
        return subset
    sizes = dataset.sizes if subset is None else dataset.sizes[subset]
    if sizes.dtype.kind not in "iu" or sizes.min() < 0:
        raise DataError(f"{part.key}: the dataset's sizes must be integers of at least 0.")
    most, limit_name = min(
        (limits.max_tokens or MAX_SIZE + 1, "max_tokens"),
        (_max_positions(part, request) or MAX_SIZE + 1, "max_positions"),
        (MAX_SIZE, "the largest size supported"),
    )
    if sizes.max() <= most:
        return subset
    ids = np.arange(len(dataset), dtype=np.uint32) if subset is None else subset
    fits = sizes <= most
    too_long, longest = len(ids) - int(fits.sum()), int(sizes.argmax())
    if not request.ignore_invalid or too_long == len(ids):
        own = f"{part.key}.max_tokens" if limit_name == "max_tokens" else limit_name
        ways = [f"Raise {own} to {sizes[longest]}", dataset.too_long_advice.format(key=part.key)]
        if too_long < len(ids):
            ways.append("set dataset.ignore_invalid_inputs=true to leave them out")
        raise DataError(
            f"{dataset.address(int(ids[longest]))} has size {sizes[longest]}, over {limit_name} "
            f"({most}). Samples that are too long: {too_long} of {len(ids)}. "
            f"{', or '.join(filter(None, ways))}."
        )
    logger.warning(
        "%s: filtered %d of %d samples over %s (%d)",
        part.name,
        too_long,
        len(ids),
        limit_name,
        most,
    )
    return ids[fits]


def _max_positions(part: SubtaskSplit, request: IteratorOptions) -> int | None:
    limit = request.max_positions
    if isinstance(limit, Mapping):
        return limit.get(part.name)
    return limit[0] if isinstance(limit, Sequence) else limit


def _stream(
    part: SubtaskSplit, sampler: Sampler, limits: Limits, request: IteratorOptions
) -> Stream:
    key = keys.derive(request.seed, part.name)
    rebuild = first_given(request.batching(part, "rebuild_batches"), True)
    settings: dict[str, Any] = {
        "evaluation": request.evaluation,
        "seed": int(request.seed),
        "sampler": sampler.fingerprint(not request.evaluation),
        "max_tokens": limits.max_tokens and int(limits.max_tokens),
        "batch_size": limits.batch_size and int(limits.batch_size),
        "required_batch_size_multiple": int(limits.multiple),
    }
    if request.evaluation:
        return Stream(EvaluationPasses(sampler, key), settings=settings)
    settings["rebuild_batches"] = rebuild
    if part.cfg.echo > 1:
        settings["echo"] = part.cfg.echo
    if request.defaults.updates_per_epoch:
        settings["updates_per_epoch"] = request.defaults.updates_per_epoch
    return Stream(Passes(sampler, key, rebuild), part.ratio, part.cfg.echo, settings)


def _is_former_fingerprint(dataset: Dataset, samples: Samples, saved: str) -> bool:
    return any(_fingerprint(own, samples) == saved for own in dataset._former_fingerprints())


def _fingerprint(of_dataset: str, samples: Samples) -> str:
    arrays = (
        b"" if array is None else array.astype("<u4", copy=False)
        for array in (samples.subset, samples.sizes)
    )
    return keys.digest(of_dataset, str(samples.count), *arrays)
