"""What a checkpoint holds of a run, and how a run goes on from one."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from taskdata.config.groups import CheckpointConfig
from taskdata.config.saved import as_saved, saved_component
from taskdata.corpus import digests
from taskdata.criteria.attached import attach, criteria_of, restored, saved_criteria
from taskdata.criteria.objective import build_criteria, fitting_head
from taskdata.errors import StateError, blame
from taskdata.evaluation.dump import plain_value
from taskdata.evaluation.scoring import Figures
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.base import CRITERIA_NAME, Model
from taskdata.registry import MODELS
from taskdata.runs import checkpoints
from taskdata.runs.checkpoint_writer import CheckpointWriter
from taskdata.runs.checkpoints import peek_newest, read_state
from taskdata.runs.preprocessing import with_kept_inputs
from taskdata.runs.restore import prefixed, providers_of, saved_components, shapes_of
from taskdata.runs.saved_run import criteria_at
from taskdata.runs.tensor_files import load_tensors, saved_shapes
from taskdata.system.ranks import Ranks
from taskdata.tasks.base import Task
from taskdata.training.best import BestMetric, numbers_in
from taskdata.training.finetuning import config_changes, start_from
from taskdata.training.optimizer import RESET_ADVICE, ModelOptimizer

logger = logging.getLogger(__name__)

_RESETS = ("reset_dataloader", "reset_optimizer")


@dataclass
class Progress:
    """All of a run's state that is not a tensor, as of the end of an update."""

    update: int = 0
    epoch: int = 1
    iterator: dict[str, Any] | None = None
    #: Sums over the updates that are not logged yet, by sub-task.
    unlogged: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics_bytes: int = 0
    #: This update's validation is still to be done.
    validation_due: bool = False
    best_update: int | None = None
    #: Its mean over sub-tasks, which holds whatever the evaluator is.
    best_loss: float | None = None
    #: All of that update's figures, by sub-task, so that it can be ranked by another.
    best_figures: Figures = field(default_factory=dict)
    #: A digest of the evaluator that gave them.
    best_scored_by: str | None = None
    #: A fingerprint of the validation batches that they were measured on.
    best_measured_on: str | None = None
    #: What else is known of that data, by sub-task.
    best_digests: dict[str, str] = field(default_factory=dict)
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    #: The first and last of each range that `optimization.skip_updates` has left out, in order.
    stepped_over: list[list[int]] = field(default_factory=list)

    def warn_if_trained_on(self, to_skip: range) -> None:
        update = to_skip.start
        for first, last in self.stepped_over:
            update = last + 1 if first <= update <= last else update
        if update in to_skip and update <= self.update:
            logger.warning(
                "optimization.skip_updates: update %d has already been trained on. To undo that, "
                "move the checkpoints from there on out of the run's folder",
                update,
            )

    @property
    def best(self) -> Figures:
        """All that is known of the best update's validation."""
        return self.best_figures or {"": {"loss": self.best_loss}}

    def validate_on(self, fingerprint: str, now: Mapping[str, str], evaluator: str) -> None:
        """Forgets what was not measured on data with these digests, or by this evaluator."""
        is_same = self.best_measured_on == fingerprint and all(
            digests.agree(self.best_digests.get(name, ""), now[name]) for name in now
        )
        if evaluator != self.best_scored_by:
            self.best_figures, self.best_scored_by = {}, evaluator
        self.best_measured_on, self.best_digests = fingerprint, dict(now)
        if not is_same:
            self._forget_best(
                "The validation data has changed, so its losses cannot be compared with earlier "
                "ones"
            )

    def rank_by(self, metric: BestMetric) -> None:
        if math.isnan(metric.value(self.best)):
            self._forget_best(f"The best now has {metric}, which earlier validations cannot tell")

    def keep_if_best(self, figures: Figures, metric: BestMetric) -> None:
        if metric.prefers(figures, self.best):
            self.best_update, self.best_figures = self.update, numbers_in(figures)
            self.best_loss = plain_value(BestMetric().value(figures))

    def _forget_best(self, reason: str) -> None:
        if self.best_update is not None:
            logger.warning(
                "%s. The checkpoint of update %s no longer counts as the best",
                *(reason, self.best_update),
            )
        self.best_update, self.best_loss, self.best_figures = None, None, {}


@dataclass
class Checkpointer:
    """Saves and restores the parts of a run together."""

    cfg: CheckpointConfig
    run_dir: Path
    model: Model
    optimizer: ModelOptimizer
    batches: GroupedEpochBatchIterator
    ranks: Ranks
    writer: CheckpointWriter
    #: The dictionary and the preprocessing settings, as texts by file name.
    input_files: Mapping[str, str]

    def save(self, progress: Progress, is_last: bool) -> None:
        """The last of a launch has no training to go on meanwhile."""
        target = self._path(progress.update)
        state = {
            "progress": asdict(progress),
            "model": as_saved(self.model.cfg),
            "criteria": saved_criteria(self.model),
            "providers": providers_of(self.model.cfg, criteria_of(self.model).values()),
            "optimizer": self.optimizer.name,
            "resets": self._resets(),
        }
        wait = is_last or not self.cfg.write_checkpoints_asynchronously
        self.writer.save(
            target, self._tensors(), state, self.input_files, self._best(progress), wait
        )

    def is_saved(self, update: int) -> bool:
        self.writer.wait()
        return self.ranks.on_first(self._path(update).exists)

    def amend(self, progress: Progress) -> None:
        """Add to this update's checkpoint what its validation changed."""
        changes = {"progress": asdict(progress)}
        self.writer.amend(self._path(progress.update), changes, self._best(progress))
        if not self.cfg.write_checkpoints_asynchronously:
            self.writer.wait()

    def restore(self) -> Progress:
        """Go on from the folder's newest whole checkpoint. A refusal leaves the folder as it is."""
        checkpoint, damaged = checkpoints.newest_whole(self.run_dir, self.ranks)
        if checkpoint is None:
            if self.cfg.finetune_from_model:
                start_from(self.cfg.finetune_from_model, self.model, self._dictionary(), self.ranks)
            return Progress()
        state = read_state(checkpoint)
        progress = Progress(**state["progress"])
        # A reset that the checkpoint's own run made is done: a requeued job must not repeat it.
        resets = set(self._resets()) - set(state["resets"])
        saved = saved_shapes(checkpoint)
        self._refuse_another_model(checkpoint, state["model"], saved)
        if "reset_dataloader" in resets or not self._restore_iterator(checkpoint, progress):
            self.batches.count_updates_from(progress.update)
            logger.warning("checkpoint.reset_dataloader: the data starts again from epoch 1")
        keeps_optimizer = self._keeps_optimizer(checkpoint, state.get("optimizer", "adam"), resets)
        self.model.num_updates = progress.update
        self._load_tensors(checkpoint, saved, keeps_optimizer)
        self.input_files = with_kept_inputs(self.input_files, checkpoint, criteria_of(self.model))
        for path in damaged:
            self.ranks.on_first(partial(checkpoints.set_aside, path))
        logger.info("Resuming from %s, after update %d", checkpoint, progress.update)
        if self.cfg.finetune_from_model:
            logger.info("checkpoint.finetune_from_model is not read again: the run has begun")
        return progress

    def _path(self, update: int) -> Path:
        return checkpoints.checkpoint_path(self.run_dir, update)

    def _resets(self) -> list[str]:
        return [name for name in _RESETS if getattr(self.cfg, name)]

    def _tensors(self, with_optimizer: bool = True) -> dict[str, torch.Tensor]:
        moments = self.optimizer.tensors() if with_optimizer else {}
        return {**prefixed("model", self.model.state_dict()), **prefixed("optimizer", moments)}

    def _best(self, progress: Progress) -> Path | None:
        return self._path(progress.best_update) if progress.best_update else None

    def _keeps_optimizer(self, checkpoint: Path, name: str, resets: Collection[str]) -> bool:
        is_same = name == self.optimizer.name
        if not is_same and not self.cfg.reset_optimizer:
            raise StateError(
                f'{checkpoint} was made with the optimizer "{name}", and optimizer._name is now '
                f'"{self.optimizer.name}". {RESET_ADVICE}'
            )
        if is_same and "reset_optimizer" not in resets:
            return True
        logger.warning("checkpoint.reset_optimizer: the optimizer's state starts afresh")
        return False

    def _load_tensors(self, checkpoint: Path, saved: Collection[str], with_optimizer: bool) -> None:
        prefix = "optimizer."
        names = {n.removeprefix(prefix) for n in saved if with_optimizer and n.startswith(prefix)}
        with blame(str(checkpoint)), self.optimizer.loading(names) as state:
            tensors = {**self._tensors(with_optimizer=False), **prefixed("optimizer", state)}
            # It lacks a new sub-task's encoder and head.
            load_tensors({name: tensors[name] for name in tensors if name in saved}, checkpoint)

    def _restore_iterator(self, checkpoint: Path, progress: Progress) -> bool:
        try:
            self.batches.load_state_dict(progress.iterator or {}, progress.update)
        except StateError as error:
            if self.cfg.reset_dataloader:
                return False
            raise StateError(
                f"{checkpoint}: {error} checkpoint.reset_dataloader=true does that and keeps the "
                "model. For a new run, choose another checkpoint.save_dir. The checkpoint still "
                "serves taskdata evaluate, taskdata export and checkpoint.finetune_from_model. "
                "CHANGELOG.md says which data a newer release reads otherwise."
            ) from None
        return True

    def _refuse_another_model(
        self, checkpoint: Path, saved_cfg: Mapping[str, Any], all_saved: Mapping[str, Any]
    ) -> None:
        cfg, added = self.model.cfg, set()
        changes = config_changes(saved_cfg, as_saved(cfg))
        saved = {name: s for name, s in all_saved.items() if name.startswith("model.")}
        if self.model.encoder_per_mode and saved_cfg["_name"] == cfg._name:
            added = cfg.modalities.keys() - saved_cfg["modalities"].keys()
        heads = tuple(f"model.{CRITERIA_NAME}.{name}." for name in criteria_of(self.model))
        shapes = {
            name: shape
            for name, shape in shapes_of(self._tensors(with_optimizer=False)).items()
            if name in saved or (added.isdisjoint(name.split(".")) and not name.startswith(heads))
        }
        fixed = self.model.architecture_keys | {"_name"}
        if saved != shapes or any(key.rpartition(".")[2] in fixed for key in changes):
            reshaped = sorted(name for name, _ in saved.items() ^ shapes.items())
            raise StateError(
                f"{checkpoint} holds another model: {'; '.join(changes.values() or reshaped[:3])}. "
                "Undo that to go on. For a new run, choose another checkpoint.save_dir, with "
                f"checkpoint.finetune_from_model={self.run_dir} to keep the weights that fit."
            )
        changes.pop("model.supported_modalities", None)
        for mode in sorted(added):
            logger.warning('The model gains an encoder for "%s", with untrained weights', mode)
        for change in changes.values():
            logger.warning("Changed since the checkpoint: %s", change)

    def _dictionary(self) -> Dictionary | None:
        """Text sub-tasks share one."""
        datasets = self.batches.datasets.values()
        inputs = (each for first in datasets for each in (first, *first.other_inputs().values()))
        found = (each.input_field().dictionary for each in inputs)
        return next((each for each in found if isinstance(each, Dictionary)), None)


def add_criteria(
    model: Model, task: Task, cfg: CheckpointConfig, run_dir: Path, ranks: Ranks
) -> None:
    """A run keeps every head that it has had, as it does its encoders."""
    state = _newest_state(run_dir, ranks)
    if not state:
        start = ranks.on_first(lambda: criteria_at(cfg.finetune_from_model))
        return attach(model, build_criteria(task, model, start))
    saved = state.get("criteria", {})
    criteria, names = build_criteria(task, model, saved), task.subtask_names()
    for name in criteria.keys() - saved.keys():
        logger.warning('"%s" gains a criterion, with untrained weights', name)
    for name, entry in saved.items():
        if name not in names:
            with blame(f'The run in {run_dir} keeps the head of "{name}"'), saved_components(state):
                criteria[name] = restored(entry)
        elif name not in criteria or fitting_head(saved, name, criteria[name]) != name:
            raise StateError(
                f'{run_dir} has trained "{name}" with the criterion {entry["config"]["_name"]}, '
                "and its criterion, fields, classes or letters have changed. Undo that to go on. "
                "For a new run, choose another checkpoint.save_dir, with "
                f"checkpoint.finetune_from_model={run_dir}."
            )
    return attach(model, criteria)


def with_kept_encoders(cls: type[Model], cfg: Any, given: Any, run_dir: Path, ranks: Ranks) -> Any:
    """A run keeps every encoder that it has had, so that dropping a sub-task loses no weights.

    `cfg` is what the task has made of the user's model config, `given`.
    """
    if not cls.encoder_per_mode:
        return cfg
    state = _newest_state(run_dir, ranks)
    if not state or state["model"]["_name"] != cfg._name:
        return cfg
    encoders = dict(cfg.modalities)
    for mode, saved in state["model"]["modalities"].items():
        if mode in encoders:
            encoders[mode] = _with_saved_maxima(encoders[mode], given.modalities.get(mode), saved)
            continue
        with blame(f'The run in {run_dir} keeps its encoder for "{mode}"'), saved_components(state):
            encoders[mode] = saved_component(MODELS, state["model"], "model").modalities[mode]
        logger.info('No sub-task has the mode "%s". Its encoder is kept, and not trained', mode)
    return cls.with_encoders(cfg, dict(sorted(encoders.items())))


def _newest_state(run_dir: Path, ranks: Ranks) -> dict[str, Any] | None:
    return ranks.on_first(lambda: read_state(last) if (last := peek_newest(run_dir)) else None)


def _with_saved_maxima(encoder: Any, given: Any, saved: Mapping[str, Any]) -> Any:
    """The sub-task with the longest samples may be gone, but its positions have weights."""
    maxima = {
        key: max(value, saved[key])
        for key, value in vars(encoder).items()
        if key.startswith("max_") and getattr(given, key, None) is None
        if isinstance(value, int) and isinstance(saved.get(key), int)
    }
    return replace(encoder, **maxima)
