"""The samples that each rank gets in one update, of a new run or of one that has been made."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskdata.addresses import public
from taskdata.config.groups import OptimizationConfig, RunConfig
from taskdata.config.load import config_from
from taskdata.config.saved import read_saved_config
from taskdata.config.sources import Tree, merge
from taskdata.errors import DataError, StateError
from taskdata.loading.dataset import Dataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.planning.samplers.blend import ID_BITS
from taskdata.planning.updates import Delivery
from taskdata.runs.run_folder import Start, config_path, read_starts
from taskdata.runs.saved_run import with_learned_dictionary
from taskdata.system.progress import progress_bar
from taskdata.tasks.multimodal import BUILT_IN_TASKS
from taskdata.tasks.setup import setup_task
from taskdata.tools.plan.forecast import open_plan

logger = logging.getLogger(__name__)

_MIX_KEYS = frozenset({"mix", "update_freq", "ratio", "audio_ratio", "image_ratio", "text_ratio"})
_BLEND_KEYS = frozenset({"weight", "blend_temperature"})


@dataclass(frozen=True)
class PlannedBatch:
    """`step`, `pass_number` and `echo` count from 1."""

    rank: int
    step: int
    pass_number: int
    echo: int
    filler: bool
    ids: list[int]
    addresses: list[str]
    #: In a blend, each sample's corpus, and which pass of that it is in.
    corpora: list[str]
    passes: list[int]


@dataclass(frozen=True)
class PlannedUpdate:
    update: int
    epoch: int
    subtask: str
    world_size: int
    #: Whether `optimization.skip_updates` steps over it.
    skipped: bool
    #: By rank, and then by step.
    batches: list[PlannedBatch]


def update_of_new_run(cfg: RunConfig, world_size: int, update: int) -> PlannedUpdate:
    batches = open_plan(setup_task(cfg), world_size)
    _warn_if_past(batches.last_update(cfg.optimization, 0), update)
    return _planned(batches, 0, update, cfg.optimization)


def update_of_run(run_dir: Path, given: Tree, update: int) -> PlannedUpdate:
    """`given` is laid over the run's config, to say where its data is now."""
    # A launch makes again whatever came after its checkpoint, so the latest one counts.
    earlier = [entry for entry in read_starts(run_dir).items() if entry[1].update < update]
    if not earlier:
        raise StateError(f"{run_dir} has no record of a start before update {update}.")
    path, start = earlier[-1]
    logger.info("Replaying %s, from update %d", path, start.update + 1)
    _warn_if_past(start.last_update, update)
    cfg = config_from(_for_replay(read_saved_config(config_path(path)), given))
    batches = _resumed(with_learned_dictionary(cfg, run_dir), start, path)
    return _planned(batches, start.update, update, cfg.optimization)


def _warn_if_past(last: int, update: int) -> None:
    if update > last:
        logger.warning("The run ends at update %d. This is what a longer one would get", last)


def _for_replay(saved: Tree, given: Tree) -> Tree:
    """`given` may be the whole command of a later launch, with another mix and layout."""
    of_data = {group: given[group] for group in ("task", "storage") if given.get(group)}
    return merge(_without_transforms(saved), _of_the_data(of_data, saved))


def _of_the_data(given: Tree, saved: Tree, path: tuple[str, ...] = ()) -> Tree:
    kept = {}
    for name, value in given.items():
        recorded, is_in_task = saved.get(name), path[:1] == ("task",)
        is_subtask = path == ("task", "extra") or (path == ("task",) and name in BUILT_IN_TASKS)
        is_part = is_subtask or path[-1:] == ("corpora",)
        if (is_in_task and name in _MIX_KEYS | _BLEND_KEYS) or (
            is_part and not (recorded and value)
        ):
            continue
        if isinstance(value, dict) and isinstance(recorded, dict):
            value = _of_the_data(value, recorded, (*path, name))
        kept[name] = value
    return kept


def _without_transforms(tree: Any) -> Any:
    """They name code, and no sample is read."""
    if not isinstance(tree, dict):
        return tree
    return {k: None if k == "transform" else _without_transforms(v) for k, v in tree.items()}


def _resumed(cfg: RunConfig, start: Start, path: Path) -> GroupedEpochBatchIterator:
    try:
        batches = open_plan(setup_task(cfg), start.world_size)
    except DataError as error:
        elsewhere = start.working_directory != os.getcwd()
        where = f"The run started in {start.working_directory}. " * elsewhere
        raise DataError(f"{error} {where}If its data has moved, give the new keys.") from error
    try:
        batches.load_state_dict(start.state, start.update)
    except StateError as error:
        cause = str(error).rpartition(". ")[0]
        raise StateError(f"{path}: {cause}. A replay needs the data as the run had it.") from None
    return batches


def _planned(
    batches: GroupedEpochBatchIterator, done: int, number: int, optimization: OptimizationConfig
) -> PlannedUpdate:
    schedule, position, left = batches.schedule, batches.position, number - 1 - done
    with progress_bar("planning the run", left, "update") as bar:
        for turns, after in schedule.legs(position, left):
            position = after
            bar.update(sum(turns.values()))
    update = next(schedule.endless(position))
    dataset = batches.datasets[update.subtask]
    planned = [
        _batch(dataset, batch, rank, step)
        for rank in range(schedule.world_size)
        for step, batch in enumerate(schedule.deliveries([update], rank), 1)
    ]
    skipped = any(number in span for span in optimization.skipped_ranges)
    epoch = update.before.epoch
    return PlannedUpdate(number, epoch, update.subtask, schedule.world_size, skipped, planned)


def _batch(dataset: Dataset, batch: Delivery, rank: int, step: int) -> PlannedBatch:
    named = dataset.identify(batch.ids)
    return PlannedBatch(
        rank=rank,
        step=step,
        pass_number=batch.cursor.pass_number + 1,
        echo=batch.echo + 1,
        filler=batch.filler,
        ids=named["id"].tolist(),
        addresses=[public(dataset.address(index)) for index in batch.ids.tolist()],
        corpora=named.get("corpus", []),
        passes=((batch.ids >> ID_BITS) + 1).tolist() if "corpus" in named else [],
    )
