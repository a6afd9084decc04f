"""From a run's config to its task."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import Any

from taskdata.config.groups import DatasetConfig
from taskdata.config.load import as_run_config
from taskdata.config.parsing import component_config
from taskdata.config.schema import build_component
from taskdata.corpus.splits.names import SPLIT_OF_WORD, TEST, VALID
from taskdata.corpus.splits.subsets import names_in
from taskdata.errors import DataError, summarise
from taskdata.loading.field import Field
from taskdata.registry import FIELDS
from taskdata.tasks.base import Task, build_task
from taskdata.tasks.blending import corpus_configs
from taskdata.tasks.config import TaskContext
from taskdata.tasks.generic import GenericConfig
from taskdata.tasks.multimodal import MultimodalPretrainingTask

logger = logging.getLogger(__name__)


def setup_task(cfg: Any) -> Task:
    """Builds the task that a run's config names. Its splits are loaded by `load_dataset`.

    Args:
        cfg: What `load_config` returned. The task keeps a copy, so later changes do not reach it.

    Returns:
        The task, with the run's seed, storage and loader settings.

    Raises:
        ConfigError: `cfg` is not from `load_config`, or has been changed into a wrong one.

    Example:
        >>> keys = ["task._name=mae_image_pretraining", "task.data=photos", "task.batch_size=4"]
        >>> task = taskdata.setup_task(taskdata.load_config(None, keys))
        >>> task.load_dataset("train")
        >>> with task.get_batch_iterator(task.dataset("train")) as batches:
        ...     next(iter(batches))["net_input"]["source"].shape
        torch.Size([4, 3, 224, 224])
    """
    run = as_run_config(cfg)
    context = TaskContext(
        seed=run.common.seed,
        dataset=run.dataset,
        storage=run.storage,
        update_freq=tuple(run.optimization.update_freq),
        skip_remainder_batch=run.optimization.skip_remainder_batch,
        model=run.model,
    )
    return build_task(run.task, context)


def load_split(task: Task, split: str) -> Any:
    """A split that the run cannot do without."""
    try:
        task.load_dataset(split)
    except FileNotFoundError as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{error.filename}: {summarise(error)}. Check task.data.") from error
    return task.dataset(split)


def validation_sets(task: Task) -> dict[str, list[str]]:
    """The splits that each sub-task is to be validated on. Its first picks the best checkpoint."""
    run, tasks = task.context.dataset, task.tasks_by_name().items()
    if run.disable_validation:
        return {}
    return {name: _sets_of(own.cfg, run.valid_subset) for name, own in tasks}


def _sets_of(cfg: Any, of_run: str) -> list[str]:
    """A sub-task's own `valid_subset` goes under the run's name, unless either lists several."""
    cfg = cfg.dataset if isinstance(cfg, GenericConfig) else cfg
    names = names_in(getattr(cfg, "valid_subset", None) or of_run)
    if max(len(names), len(names_in(of_run))) < 2:
        return [of_run]
    if getattr(cfg, "valid_fraction", 0):  # The share stands for all but the test data.
        return [VALID, *(name for name in names if SPLIT_OF_WORD.get(name) == TEST)]
    has_share = any(getattr(own, "valid_fraction", 0) for own in corpus_configs(cfg))
    return list(dict.fromkeys([VALID] * has_share + names)) or [VALID]


def load_validation(task: Task) -> str | None:
    """Loads the run's validation sets, if it wants any. Gives the reason if there are none."""
    wanted, reason = validation_sets(task), None
    splits = dict.fromkeys(name for names in wanted.values() for name in names)
    for split in (split for split in splits if split not in task.datasets):
        subtasks = [name for name in wanted if split in wanted[name]]
        try:
            _with_only(task, subtasks).load_dataset(split)
        except FileNotFoundError as error:
            is_default = split == task.context.dataset.valid_subset == DatasetConfig.valid_subset
            if not is_default or any(len(wanted[name]) > 1 for name in subtasks):
                is_runs = split in names_in(task.context.dataset.valid_subset)
                raise DataError(f"{'dataset.' * is_runs}valid_subset: {error}") from error
            if len(splits) > 1:
                logger.warning("Not validating %s. %s", ", ".join(subtasks), error)
            reason = str(error)
    return None if any(split in task.datasets for split in splits) else reason


def _with_only(task: Task, subtasks: Sequence[str]) -> Task:
    """It loads into the task's own `datasets`. To the others, that split may be training data."""
    if not isinstance(task, MultimodalPretrainingTask) or len(subtasks) == len(task.subtasks):
        return task
    part = copy.copy(task)
    part.subtasks = {name: task.subtasks[name] for name in subtasks}
    return part


def build_field(kind: str, **keys: Any) -> Field:
    """Builds a field by name, so that a dataset of your own can decode or tokenise with it.

    Args:
        kind: A registered field, such as `audio`, `image` or `text`.
        **keys: The keys that it would have under `task.fields`.

    Returns:
        The field. Its `load` turns a file or a string into one sample.

    Raises:
        ConfigError: There is no such field, or a key is wrong.

    Example:
        >>> waveform = taskdata.build_field("audio", sample_rate=8000).load("speech.wav")
        >>> waveform.shape, waveform.dtype
        ((8000,), dtype('float32'))
    """
    return build_component(FIELDS, component_config(FIELDS, {**keys, "_name": kind}, kind))
