"""The task whose sub-tasks take turns, one for each update, by their ratios or by shares."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from taskdata.config.groups import MAX_UPDATE_FREQ
from taskdata.config.parsing import as_dataclasses
from taskdata.config.schema import component, setting
from taskdata.errors import ConfigError, DataError, MissingSplitError, blame, suggest
from taskdata.planning.mix import weights_for
from taskdata.planning.passes import Stream
from taskdata.planning.schedule import MAX_RATIO, Schedule
from taskdata.planning.shares import Phase, ShareSchedule
from taskdata.registry import TASKS, register_task
from taskdata.tasks.assembly import first_given
from taskdata.tasks.base import Task, build_task
from taskdata.tasks.config import BatchingConfig, TaskConfig, TaskContext
from taskdata.tasks.subtask_split import SubtaskSplit

logger = logging.getLogger(__name__)

#: The task of each built-in sub-task, whose name is also that of its dataset.
BUILT_IN_TASKS = {
    "audio": "audio_pretraining",
    "image": "mae_image_pretraining",
    "text": "masked_lm",
}


@dataclass
class SharesConfig:
    weights: dict[str, float] = setting(
        {}, "Each sub-task's share of the updates, as NAME: WEIGHT, with any sum.", at_least=0
    )
    temperature: float | None = setting(
        None, "Or shares in proportion to (batches in a pass) ** (1 / this).", above=0
    )

    def check(self) -> None:
        if self.weights and self.temperature is not None:
            raise ConfigError("weights and temperature are both given. Keep one.")
        if self.weights and not any(self.weights.values()):
            raise ConfigError("all weights are zero. Make one positive.")

    def weights_of(self, streams: Mapping[str, Stream]) -> dict[str, float]:
        # An echo takes an update too, so at temperature 1 all sub-tasks make passes at one pace.
        sizes = {name: stream.passes.count(0) * stream.echo for name, stream in streams.items()}
        return weights_for(sizes, self.weights, self.temperature)


@dataclass
class MixChangeConfig(SharesConfig):
    update: int = setting(0, "The first update with these shares.", at_least=0)

    def check(self) -> None:
        super().check()
        if not self.update or not (self.weights or self.temperature):
            raise ConfigError(
                "each entry needs an update, counted from 1, and weights or a temperature, as in "
                "{update: 9000, temperature: 2}."
            )


@dataclass
class MixConfig(SharesConfig):
    schedule: list[MixChangeConfig] = setting(
        [], "Later shares, as [{update: N, weights: {...}}, {update: M, temperature: T}]."
    )

    def check(self) -> None:
        super().check()
        updates = [change.update for change in self.schedule]
        if updates != sorted(set(updates)):
            raise ConfigError(f"the updates of schedule are {updates}. Make each above the last.")
        if updates[:1] == [1] and (self.weights or self.temperature):
            raise ConfigError(
                "schedule starts at update 1, so the shares beside it would never hold. Keep one."
            )

    @property
    def is_given(self) -> bool:
        return bool(self.weights or self.temperature or self.schedule)

    def check_names(self, names: Collection[str]) -> None:
        """`names` are those of all sub-tasks."""
        for after, shares in self._stages().items():
            key = "mix.weights" if shares is self else f"mix.schedule, at update {after + 1},"
            for name, weight in shares.weights.items():
                if weight and name not in names:
                    raise ConfigError(
                        f'{key} has "{name}", which is no sub-task. {suggest(name, names)}'
                    )
            for name in names if shares.weights else ():
                if name not in shares.weights:
                    raise ConfigError(f'{key} leaves out "{name}". Give it a weight, or 0.')

    def ever_has(self, name: str) -> bool:
        return any(shares.weights.get(name, 1) for shares in self._stages().values())

    def phases(self, streams: Mapping[str, Stream]) -> list[Phase]:
        phases: list[Phase] = []
        for after, shares in self._stages().items():
            if not any((weights := shares.weights_of(streams)).values()):
                raise ConfigError(
                    f"task.mix has no weight for any of {', '.join(streams)} at update "
                    f"{after + 1}, and no other sub-task has this split."
                )
            phase = Phase.of(after, weights)
            if not phases or phase.weights != phases[-1].weights:
                phases.append(phase)
        return phases

    def _stages(self) -> dict[int, SharesConfig]:
        """By the number of updates that come before each."""
        return {0: self, **{change.update - 1: change for change in self.schedule}}


def _subtask(name: str) -> Any:
    return component(
        TASKS, None, f"The {name} sub-task. Setting its data adds it.", BUILT_IN_TASKS[name]
    )


def _ratio(name: str) -> Any:
    return setting(None, f"The same as task.{name}.ratio.", at_least=0, at_most=MAX_RATIO)


@dataclass
class MultimodalPretrainingConfig(BatchingConfig):
    update_freq: list[int] | None = setting(
        None,
        "For your own loop. By default optimization.update_freq.",
        at_least=1,
        at_most=MAX_UPDATE_FREQ,
    )
    audio_ratio: float | None = _ratio("audio")
    image_ratio: float | None = _ratio("image")
    text_ratio: float | None = _ratio("text")
    mix: MixConfig = setting(MixConfig, "Shares of the updates, in place of ratios.")
    audio: TaskConfig | None = _subtask("audio")
    image: TaskConfig | None = _subtask("image")
    text: TaskConfig | None = _subtask("text")
    extra: dict[str, TaskConfig] = component(
        TASKS, {}, "More sub-tasks, as NAME: {_name: TASK, data: ..., ratio: ...}."
    )

    def subtasks(self) -> Iterator[tuple[str, str, TaskConfig, float]]:
        """The name, key, config and ratio of each sub-task, on or off."""
        for name, key, cfg, ratio in self._as_given():
            yield name, key, cfg, first_given(ratio, int(self.mix.ever_has(name)))

    def _as_given(self) -> Iterator[tuple[str, str, TaskConfig, float | None]]:
        for name in BUILT_IN_TASKS:
            if (cfg := getattr(self, name)) is not None:
                yield name, name, cfg, first_given(getattr(self, f"{name}_ratio"), cfg.ratio)
        for name, cfg in self.extra.items():
            yield name, f"extra.{name}", cfg, cfg.ratio

    def check(self) -> None:
        for name, cfg in [*((n, getattr(self, n)) for n in BUILT_IN_TASKS), *self.extra.items()]:
            if cfg is not None and not isinstance(cfg, TaskConfig):
                raise ConfigError(
                    f'"{name}" cannot be a sub-task: its config does not derive from '
                    "taskdata.TaskConfig. List its own sub-tasks under extra instead."
                )
        if self.mix.is_given:
            self._check_mix()
        ratios = [ratio for *_, ratio in self.subtasks()]
        if ratios and not any(ratios):
            raise ConfigError("all ratios are zero, so every sub-task is off. Make one positive.")
        if self.update_freq == []:
            raise ConfigError("update_freq is empty. Give at least one entry, such as [1].")
        for name in BUILT_IN_TASKS:
            cfg, ratio = getattr(self, name), getattr(self, f"{name}_ratio")
            if cfg is not None and ratio is not None and cfg.ratio is not None:
                raise ConfigError(f"{name}_ratio and {name}.ratio are both given. Keep one.")
            if cfg is not None and name in self.extra:
                raise ConfigError(f"extra.{name} has the name of task.{name}. Rename the former.")
            if cfg is None and ratio and ratios:
                raise ConfigError(
                    f"{name}_ratio is given, but no {name} data. "
                    f"Set task.{name}.data, or remove the ratio."
                )

    def _check_mix(self) -> None:
        for name, _, _, ratio in self._as_given():
            if ratio is not None:
                raise ConfigError(
                    f'mix and a ratio for "{name}" are both given. Shares take the place of '
                    "ratios: remove every ratio, or set it to null."
                )
        if names := [name for name, *_ in self._as_given()]:
            self.mix.check_names(names)


@dataclass(frozen=True)
class MultimodalDataset:
    """One split of each sub-task that has it, by the sub-task's name."""

    datasets: Mapping[str, Any]

    def __len__(self) -> int:
        return sum(map(len, self.datasets.values()))


@register_task("multimodal_pretraining", dataclass=MultimodalPretrainingConfig)
class MultimodalPretrainingTask(Task):
    """Trains on audio, images, text and any other tasks, with one of them in each update."""

    cfg: MultimodalPretrainingConfig

    @cached_property
    def subtasks(self) -> dict[str, Task]:
        """The sub-tasks that are on."""
        tasks: dict[str, Task] = {}
        for name, key, cfg, ratio in self.cfg.subtasks():
            if ratio:
                context = replace(self.context, key=f"task.{key}", subtasks=tasks)
                tasks[name] = build_task(cfg, context, BUILT_IN_TASKS.get(key))
        if not tasks:
            raise ConfigError(
                "There is no sub-task. Set task.audio.data, task.image.data or task.text.data."
            )
        return tasks

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        task_cfg = as_dataclasses(task_cfg, self.context.key)
        others = {name: cfg for name, _, cfg, _ in task_cfg.subtasks()} if task_cfg else None
        datasets, missing = {}, {}
        for name, task in self.subtasks.items():
            if others is not None and name not in others:
                continue
            try:
                with blame(task.context.key):
                    # A plugin's load_dataset may take the split alone.
                    task.load_dataset(split, **({"task_cfg": others[name]} if others else {}))
            except FileNotFoundError as error:
                if split == self.context.dataset.train_subset:
                    raise _missing_data(task, error) from error
                missing[name] = error
            else:
                datasets[name] = task.dataset(split)
        if not datasets:
            causes = "".join(f"\n  {error}" for error in missing.values())
            raise MissingSplitError(f'No sub-task has the split "{split}".{causes}')
        for name, cause in missing.items():
            logger.warning('%s is left out of "%s". %s', name, split, cause)
        self.datasets[split] = MultimodalDataset(datasets)

    @property
    def supported_modalities(self) -> list[str]:
        modes = (mode for task in self.subtasks.values() for mode in task.supported_modalities)
        return list(dict.fromkeys(modes))

    @property
    def source_dictionary(self) -> Any:
        return first_given(*(task.source_dictionary for task in self.subtasks.values()))

    @property
    def target_dictionary(self) -> Any:
        return first_given(*(task.target_dictionary for task in self.subtasks.values()))

    def sample_results(
        self, model: Any, batch: Mapping[str, Any], results: dict[str, Any]
    ) -> Mapping[str, Any]:
        return self.subtasks[batch["subtask"]].sample_results(model, batch, results)

    def build_schedule(self, context: TaskContext, streams: Mapping[str, Stream]) -> Schedule:
        update_freq = tuple(self.cfg.update_freq or context.update_freq)
        grouping = update_freq, context.skip_remainder_batch, context.dataset.updates_per_epoch
        if self.cfg.mix.is_given:
            return ShareSchedule(streams, *grouping, phases=self.cfg.mix.phases(streams))
        return Schedule(streams, *grouping)

    def tasks_by_name(self) -> Mapping[str, Task]:
        return self.subtasks

    def keep_subtasks(self, names: Collection[str]) -> None:
        for name in self.subtasks.keys() - names:
            del self.subtasks[name]

    def subtask_splits(self, dataset: Any) -> list[SubtaskSplit]:
        if not isinstance(dataset, MultimodalDataset):
            raise ConfigError('Pass one of this task\'s own datasets, as task.dataset("train").')
        return [
            replace(split, name=name, ratio=ratio)
            for name, _, _, ratio in self.cfg.subtasks()
            if name in dataset.datasets
            for split in self.subtasks[name].subtask_splits(dataset.datasets[name])
        ]


def _missing_data(task: Task, error: FileNotFoundError) -> DataError:
    if isinstance(error, DataError):
        return MissingSplitError(str(error))
    return MissingSplitError(f"{task.context.key}: {error}. Check {task.context.key}.data.")
