"""The base of all tasks."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from taskdata.config.parsing import as_dataclasses
from taskdata.config.schema import check_values
from taskdata.errors import ConfigError, PluginError, suggest
from taskdata.loading.dataset import Dataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.loading.shards import find_shard
from taskdata.planning.passes import Stream
from taskdata.planning.schedule import Schedule
from taskdata.registry import TASKS, short_name
from taskdata.tasks.assembly import IteratorBuilder, first_given
from taskdata.tasks.config import BatchingConfig, TaskConfig, TaskContext, criterion_in
from taskdata.tasks.fairseq_hooks import refuse_task_hooks
from taskdata.tasks.subtask_split import SubtaskSplit

_Task = TypeVar("_Task", bound="Task")


class Task:
    """Says which data a run loads. A subclass needs only `load_dataset`.

    To get the task of a run, call `taskdata.setup_task`. The methods have fairseq's names.

    Args:
        cfg: The task's own config, which derives from `TaskConfig`. It is kept as `self.cfg`.

    Raises:
        ConfigError: The config is wrong, or the class has one of fairseq's hooks that would never
            be called, such as `train_step`.

    Attributes:
        context: The settings that it inherits from the run, as a `TaskContext`.
        datasets: The splits that have been loaded, by name.

    Example:
        >>> @taskdata.register_task("ramps")
        ... class Ramps(taskdata.Task):
        ...     def load_dataset(self, split):
        ...         if split != "train":
        ...             raise FileNotFoundError(split)
        ...         self.datasets[split] = [{"source": torch.arange(8.0) * n} for n in range(6)]
        >>> task = taskdata.setup_task(taskdata.load_config(None, ["task._name=ramps"]))
        >>> task.load_dataset("train")
        >>> batch = next(iter(task.get_batch_iterator(task.dataset("train"))))
        >>> batch["net_input"]["source"].shape, batch["net_input"]["mode"]
        (torch.Size([6, 8]), 'ramps')
    """

    #: The config of a subclass that is registered without one of its own.
    config_class: ClassVar[type] = TaskConfig
    #: The model trained when the config names none.
    default_model: ClassVar[str] = "data2vec_multi"
    #: The `mode` of its batches, which picks the model's encoder. By default, the task's name.
    modality: str | None = None

    def __init__(self, cfg: Any) -> None:
        refuse_task_hooks(type(self))
        cfg = as_dataclasses(cfg, "task")
        if not isinstance(cfg, BatchingConfig):
            raise PluginError(
                f"{type(self).__name__} got a {type(cfg).__name__} as its config. Derive that from "
                "taskdata.TaskConfig, or pass a run's whole config to taskdata.setup_task."
            )
        check_values(cfg, "task")
        self.cfg: Any = cfg
        self.context = TaskContext()
        self.datasets: dict[str, Any] = {}

    @classmethod
    def setup_task(cls: type[_Task], cfg: Any, **kwargs: Any) -> _Task:
        """Builds the task. Override it to do work first, such as loading a dictionary.

        Args:
            cfg: The task's own config, and not the whole run's.
            **kwargs: Accepted as in fairseq, and ignored.

        Returns:
            The task, with no split loaded.
        """
        return cls(cfg)

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        """Loads a split and stores it as `self.datasets[split]`. Every task must implement it.

        The dataset is a `Dataset`, or anything with `__len__` and `__getitem__`. This runs on every
        rank and at every start, and must give the same samples each time. Your version may take
        `split` alone.

        Args:
            split: The split's name, such as `train` or `valid`.
            task_cfg: A config to read instead of `self.cfg`.
            **kwargs: Accepted as in fairseq, and ignored.

        Raises:
            FileNotFoundError: The data has no such split. Built-in tasks raise `MissingSplitError`.
            DataError: The data is missing or malformed.
        """
        raise PluginError(f"{type(self).__name__} needs a method load_dataset(self, split).")

    def dataset(self, split: str) -> Any:
        """Looks up a split that has been loaded.

        Args:
            split: The name that was given to `load_dataset`.

        Returns:
            The dataset, to pass to `get_batch_iterator`.

        Raises:
            ConfigError: The split has not been loaded.
        """
        if split not in self.datasets:
            raise ConfigError(f'The split "{split}" is not loaded. Call load_dataset("{split}").')
        return self.datasets[split]

    @property
    def name(self) -> str:
        """The name under which it was registered."""
        return short_name(self.cfg._name or TASKS.name_of(type(self)) or "task")

    @property
    def supported_modalities(self) -> list[str]:
        """The modes that its batches may have. The model gets an encoder for each."""
        return [self.modality or self.name]

    @property
    def source_dictionary(self) -> Any:
        """The `Dictionary` of the text that the model reads, or None if there is no text."""
        return None

    @property
    def target_dictionary(self) -> Any:
        """The `Dictionary` of the text that the model predicts, or None if there is none."""
        return None

    def max_positions(self) -> Any:
        """Reports the largest sample that the task delivers, as fairseq's method does.

        Returns:
            The size that samples are cut to. The base class cuts none, and returns `sys.maxsize`
            twice, for source and target.
        """
        return sys.maxsize, sys.maxsize

    def encoder_settings(self) -> dict[str, dict[str, Any]]:
        """Collects what the model must know of the loaded data, such as a vocabulary's size.

        Returns:
            A dict from each mode to the `encoder_settings` of its datasets.

        Raises:
            ConfigError: Two datasets of one mode disagree, though they share an encoder.
        """
        settings: dict[str, dict[str, Any]] = {mode: {} for mode in self.supported_modalities}
        for dataset in self.datasets.values():
            for subtask in (p for own in self.subtask_splits(dataset) for p in own.parts()):
                if isinstance(subtask.dataset, Dataset):
                    others = subtask.dataset.other_inputs().values()
                    for mode, each in [
                        (subtask.mode, subtask.dataset),
                        *((o.mode, o) for o in others),
                    ]:
                        _join_settings(settings.setdefault(str(mode), {}), subtask, each, str(mode))
        return settings

    def sample_results(
        self, model: Any, batch: Mapping[str, Any], results: dict[str, Any]
    ) -> Mapping[str, Any]:
        """Chooses what an evaluation keeps of a batch. Override it to add keys for an evaluator.

        Args:
            model: The model that is being evaluated.
            batch: The batch, whose `net_input` is ready to pass to `model`.
            results: What would be kept otherwise, such as `loss`.

        Returns:
            A dict in which each value has an entry for each sample. By default it is `results`.
        """
        return results

    def get_batch_iterator(
        self,
        dataset: Any,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        max_positions: int | Sequence[int] | Mapping[str, int] | None = None,
        ignore_invalid_inputs: bool | None = None,
        required_batch_size_multiple: int | None = None,
        seed: int | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        num_workers: int | None = None,
        epoch: int = 1,
        data_buffer_size: int | None = None,
        disable_iterator_cache: bool = False,
        skip_remainder_batch: bool | None = None,
        grouped_shuffling: bool = False,
        update_epoch_batch_itr: bool = False,
        *,
        evaluation: bool | None = None,
        mesh: Any = None,
    ) -> GroupedEpochBatchIterator:
        """Makes the iterator over this rank's batches of a split.

        The arguments are fairseq's. One that is left as None comes from the config.

        Args:
            dataset: A split of this task, from `task.dataset(split)`.
            max_tokens: The most that a batch's sample count times its largest size may be. It
                stands for `task.max_tokens`, so a sub-task's own limit still wins.
            max_sentences: The most samples in a batch. It stands for `task.batch_size`.
            max_positions: The largest size that a sample may have, or a dict of those by sub-task.
                Of a tuple, the first entry counts.
            ignore_invalid_inputs: Whether a sample over `max_tokens` or `max_positions` is left out
                and counted. Otherwise it is an error.
            required_batch_size_multiple: Rounds larger batches down to a multiple of this.
            seed: Decides the order and all random augmentation.
            num_shards: The number of ranks. By default that of `torch.distributed`, whose group may
                start at any time before the first batch.
            shard_id: This process's rank. By default that of `torch.distributed`.
            num_workers: How many threads or processes load. The batches do not depend on it.
            epoch: The epoch to start in, counted from 1.
            data_buffer_size: How many batches may be loaded ahead.
            disable_iterator_cache: Ignored, since each call makes a new iterator.
            skip_remainder_batch: Whether to drop an incomplete last update instead of completing it
                with fillers.
            grouped_shuffling: Ignored, since batches are always grouped into updates.
            update_epoch_batch_itr: Ignored, since the key `rebuild_batches` decides that.
            evaluation: Whether each sample comes once, with the same crops and masks in every loop.
                It is the default for every split but `dataset.train_subset`.
            mesh: A `DeviceMesh` whose data-parallel dimensions give `num_shards` and `shard_id`, so
                that tensor- and context-parallel peers get the same batch.

        Returns:
            The iterator. Each loop over it is one epoch.

        Raises:
            ConfigError: An argument is wrong.
            DataError: The split is empty, or a sample fits in no batch.
        """
        subtasks, cfg = self.subtask_splits(dataset), self.context.dataset
        splits = [split for split, loaded in self.datasets.items() if loaded is dataset]
        asked = BatchingConfig(None, max_tokens, max_sentences, required_batch_size_multiple)
        epoch = operator.index(epoch) or 1  # fairseq's multimodal task passes 0 for the first.
        cfg = _with_given(
            cfg,
            ignore_invalid_inputs=ignore_invalid_inputs,
            num_workers=num_workers,
            data_buffer_size=data_buffer_size,
        )
        check_values(asked, "get_batch_iterator")
        check_values(epoch, "epoch", {"at_least": 1})
        check_values(cfg.num_workers, "num_workers", {"at_least": 0})
        check_values(cfg.data_buffer_size, "data_buffer_size", {"at_least": 0})
        if not any(subtask.ratio for subtask in subtasks):
            raise ConfigError("task.ratio is 0, which leaves nothing to load. Make it positive.")
        context = _with_given(
            self.context, dataset=cfg, seed=seed, skip_remainder_batch=skip_remainder_batch
        )
        return IteratorBuilder(
            subtasks,
            splits,
            context,
            (asked, self.cfg),
            _by_subtask(max_positions, [subtask.name for subtask in subtasks]),
            partial(self.build_schedule, context),
            find_shard(num_shards, shard_id, mesh),
            epoch,
            first_given(evaluation, bool(splits) and cfg.train_subset not in splits),
        ).build()

    # What a task that is made of sub-tasks overrides. It is no part of the public surface.

    def build_schedule(self, context: TaskContext, streams: Mapping[str, Stream]) -> Schedule:
        """How training takes turns among these sub-tasks. `context` has the caller's arguments."""
        length = context.dataset.updates_per_epoch
        return Schedule(streams, context.update_freq, context.skip_remainder_batch, length)

    def tasks_by_name(self) -> Mapping[str, Task]:
        """The task behind each `subtask` of its batches."""
        return {self.name: self}

    def subtask_names(self) -> list[str]:
        return list(self.tasks_by_name())

    def keep_subtasks(self, names: Collection[str]) -> None:
        """Turns the others off, so that no later split loads them."""

    def subtask_splits(self, dataset: Any) -> list[SubtaskSplit]:
        """What each sub-task has of one of this task's `datasets`."""
        mode = (isinstance(dataset, Dataset) and dataset.mode) or self.supported_modalities[0]
        ratio = first_given(self.cfg.ratio, 1)
        known = self.name, dataset, str(mode), ratio, self.cfg, self.context
        return [SubtaskSplit(*known, self._split_aside)]

    def _split_aside(self, split: str) -> Any:
        """Any split, without its being added to `datasets`."""
        if split in self.datasets:
            return self.datasets[split]
        aside = copy.copy(self)
        aside.datasets = dict(self.datasets)
        aside.load_dataset(split)
        return aside.dataset(split)


def build_task(cfg: Any, context: TaskContext, default_name: str | None = None) -> Task:
    """The task that a task's config names."""
    name = cfg._name or TASKS.name_of(type(cfg)) or default_name
    if name is None:
        raise ConfigError(f"{context.key}._name is missing: say which task this is.")
    task = TASKS.buildable(name).setup_task(cfg)
    refuse_task_hooks(type(task))  # Its __init__ may not have called ours.
    task.context = context
    return task


def _with_given(cfg: Any, **arguments: Any) -> Any:
    return replace(cfg, **{key: value for key, value in arguments.items() if value is not None})


def _by_subtask(max_positions: Any, names: list[str]) -> Mapping[str, int | None]:
    if not isinstance(max_positions, Mapping):
        limit = max_positions[0] if isinstance(max_positions, Sequence) else max_positions
        return dict.fromkeys(names, limit)
    for name in max_positions.keys() - names:
        raise ConfigError(f'max_positions: no sub-task is "{name}". {suggest(name, names)}')
    return max_positions


def _join_settings(
    settings: dict[str, Any], subtask: SubtaskSplit, dataset: Dataset, mode: str
) -> None:
    """All data of one modality goes through one encoder, so it must agree, maxima aside."""
    for key, value in dataset.encoder_settings().items():
        if key == "skip_masking" and value and criterion_in(subtask.cfg):
            continue  # Only the model's own loss asks for masks.
        if key.startswith("max_"):
            settings[key] = max(value, settings.get(key, value))
        elif settings.setdefault(key, value) != value:
            raise ConfigError(
                f"{subtask.key} has {key} {value}, but other {mode} data has "
                f"{settings[key]}. They share an encoder, so give them the same."
            )
