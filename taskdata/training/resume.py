"""What a checkpoint holds of a run, and how a run goes on from one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from taskdata.config.groups import CheckpointConfig
from taskdata.config.saved import as_saved
from taskdata.config.sources import leaves
from taskdata.corpus import digests
from taskdata.errors import StateError
from taskdata.from_fairseq.checkpoint import FairseqCheckpoint, is_fairseqs, read_checkpoint
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.base import Model
from taskdata.models.encoders.text import with_positions
from taskdata.runs import checkpoints
from taskdata.runs.export_folder import find_export, read_record, read_weights
from taskdata.runs.kept_encoders import added_modes
from taskdata.runs.preprocessing_files import with_kept_inputs
from taskdata.runs.providers import providers_of
from taskdata.runs.ranks import Ranks
from taskdata.runs.restore import find_checkpoint, model_tensors, prefixed
from taskdata.runs.tensor_files import copy_tensors, load_tensors, saved_shapes
from taskdata.training.optimizer import Optimizer
from taskdata.training.token_weights import for_other_tokens

logger = logging.getLogger(__name__)

_RESETS = ("reset_dataloader", "reset_optimizer")
_TRANSFORMER_KEYS = (".embed_dim", ".depth", ".prenet_depth", ".num_heads", ".mlp_ratio")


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
    best_loss: float | None = None
    #: A fingerprint of the validation batches that `best_loss` was measured on.
    best_measured_on: str | None = None
    #: What else is known of that data, by sub-task.
    best_digests: dict[str, str] = field(default_factory=dict)
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    #: The first and last of each range that `optimization.skip_updates` has left out, in order.
    stepped_over: list[list[int]] = field(default_factory=list)

    def warn_if_made(self, to_skip: range) -> None:
        update = to_skip.start
        for first, last in self.stepped_over:
            update = last + 1 if first <= update <= last else update
        if update in to_skip and update <= self.update:
            logger.warning(
                "optimization.skip_updates: update %d has already been trained on. To undo that, "
                "move the checkpoints from there on out of the run's folder",
                update,
            )

    def validate_on(self, fingerprint: str) -> None:
        if self.best_measured_on != fingerprint:
            self._forget_best()
        self.best_measured_on = fingerprint

    def compare_digests(self, now: Mapping[str, str]) -> None:
        if not all(digests.agree(self.best_digests.get(name, ""), now[name]) for name in now):
            self._forget_best()
        self.best_digests = dict(now)

    def _forget_best(self) -> None:
        if self.best_loss is not None:
            logger.warning(
                "The validation data has changed, so its losses cannot be compared with earlier "
                "ones. The checkpoint of update %s no longer counts as the best",
                self.best_update,
            )
            self.best_update = self.best_loss = None


@dataclass
class RunState:
    """Saves and restores the parts of a run together."""

    cfg: CheckpointConfig
    run_dir: Path
    model: Model
    optimizer: Optimizer
    batches: GroupedEpochBatchIterator
    ranks: Ranks
    #: The dictionary and the preprocessing settings, as texts by file name.
    input_files: Mapping[str, str]

    def save(self, progress: Progress) -> None:
        target = checkpoints.checkpoint_path(self.run_dir, progress.update)
        state = {
            "progress": asdict(progress),
            "model": as_saved(self.model.cfg),
            "providers": providers_of(self.model.cfg),
            "resets": [name for name in _RESETS if getattr(self.cfg, name)],
        }
        tensors = {**model_tensors(self.model), **self._optimizer_tensors()}
        checkpoints.save_checkpoint(target, tensors, state, self.input_files, self.ranks)
        logger.info("Saved %s", target)
        self._prune(progress)

    def is_saved(self, progress: Progress) -> bool:
        return self.ranks.on_first(
            checkpoints.checkpoint_path(self.run_dir, progress.update).exists
        )

    def amend(self, progress: Progress) -> None:
        """Add to this update's checkpoint what its validation changed."""
        target = checkpoints.checkpoint_path(self.run_dir, progress.update)
        self.ranks.on_first(lambda: checkpoints.amend_state(target, {"progress": asdict(progress)}))
        self._prune(progress)

    def _prune(self, progress: Progress) -> None:
        best = progress.best_update and checkpoints.checkpoint_path(
            self.run_dir, progress.best_update
        )
        keep = self.cfg.keep_interval_updates
        self.ranks.on_first(lambda: checkpoints.prune(self.run_dir, keep, best or None))

    def restore(self) -> Progress:
        """Go on from the folder's newest whole checkpoint. A refusal leaves the folder as it is."""
        checkpoint, damaged = checkpoints.newest_whole(self.run_dir, self.ranks)
        if checkpoint is None:
            if self.cfg.finetune_from_model:
                self._start_from(self.cfg.finetune_from_model)
            return Progress()
        state = checkpoints.read_state(checkpoint)
        progress = Progress(**state["progress"])
        # A reset that the checkpoint's own run made is done: a requeued job must not repeat it.
        resets = {name for name in _RESETS if getattr(self.cfg, name)} - set(state["resets"])
        saved = saved_shapes(checkpoint)
        self._refuse_another_model(checkpoint, state["model"], saved)
        if "reset_dataloader" in resets or not self._restore_iterator(checkpoint, progress):
            self.batches.count_updates_from(progress.update)
            logger.warning("checkpoint.reset_dataloader: the data starts again from epoch 1")
        # The encoder of a mode that has just been added keeps the weights that it was made with.
        tensors = {k: t for k, t in model_tensors(self.model).items() if k in saved}
        if "reset_optimizer" in resets:
            logger.warning("checkpoint.reset_optimizer: Adam's moments start again from zero")
        else:
            # A weight that was frozen until now has no moments yet.
            tensors.update({k: t for k, t in self._optimizer_tensors().items() if k in saved})
        self.model.num_updates = progress.update
        load_tensors(tensors, checkpoint)
        self.input_files = with_kept_inputs(self.input_files, checkpoint)
        for path in damaged:
            self.ranks.on_first(partial(checkpoints.set_aside, path))
        logger.info("Resuming from %s, after update %d", checkpoint, progress.update)
        if self.cfg.finetune_from_model:
            logger.info("checkpoint.finetune_from_model is not read again: the run has begun")
        return progress

    def _optimizer_tensors(self) -> dict[str, torch.Tensor]:
        return prefixed("optimizer", self.optimizer.tensors())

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
        changes = _changes(saved_cfg, as_saved(self.model.cfg))
        saved = {name: s for name, s in all_saved.items() if name.startswith("model.")}
        added = added_modes(self.model.cfg, saved_cfg)
        shapes = {
            name: tuple(tensor.shape)
            for name, tensor in model_tensors(self.model).items()
            if name in saved or added.isdisjoint(name.split("."))
        }
        fixed = self.model.architecture_keys | {"_name"}
        if saved != shapes or any(key.rpartition(".")[2] in fixed for key in changes):
            reshaped = sorted(name for name, _ in set(saved.items()) ^ set(shapes.items()))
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
        found = (getattr(own, "dictionary", None) for own in self.batches.datasets.values())
        return next((own for own in found if isinstance(own, Dictionary)), None)

    def _start_from(self, path: str) -> None:
        tensors, cfg = model_tensors(self.model), as_saved(self.model.cfg)
        origin: Path | FairseqCheckpoint
        fill: Callable[[Mapping[str, torch.Tensor]], None]
        if source := find_export(path):
            origin, saved_cfg = source, read_record(source)["model"]
            whole = prefixed("model", read_weights(source))
            saved = {name: tuple(tensor.shape) for name, tensor in whole.items()}
            fill = partial(copy_tensors, whole=whole)
        elif is_fairseqs(path):
            origin = theirs = read_checkpoint(path)
            source, saved_cfg = theirs.path, theirs.config
            _refuse_another_transformer(source, _changes(saved_cfg, cfg))
            whole = prefixed("model", theirs.tensors())
            saved = {name: tuple(tensor.shape) for name, tensor in whole.items()}
            fill = partial(copy_tensors, whole=whole)
        else:
            origin = source = find_checkpoint(path, self.ranks)
            saved_cfg = checkpoints.read_state(source)["model"]
            saved, fill = saved_shapes(source), partial(load_tensors, folder=source)
        changes = _changes(saved_cfg, cfg)
        names = for_other_tokens(self.model, self._dictionary(), origin, saved_cfg)
        if others := sorted({f"model.{name}" for name in names} & saved.keys()):
            logger.warning(
                "%s was trained with another dictionary, so these start untrained: %s",
                *(source, ", ".join(others)),
            )
            saved = {name: shape for name, shape in saved.items() if name not in others}
        fitting = {name: t for name, t in tensors.items() if saved.get(name) == tuple(t.shape)}
        differences = "; ".join(changes.values()) or "no key differs"
        if not fitting:
            raise StateError(
                f"checkpoint.finetune_from_model: no weight of {source} fits this model "
                f"({differences}). Undo that, or remove the key."
            )
        fill(fitting)
        for name in tensors.keys() & saved.keys() - fitting.keys():
            own = tensors[name]
            if name.endswith("frontend.positions") and saved[name][1:] == own.shape[1:]:
                fill({name: (table := torch.empty(saved[name]))})
                copy_tensors({name: own}, {name: with_positions(table, len(own))})
                fitting[name] = own
        logger.log(
            logging.WARNING if changes else logging.INFO,
            "Starting from %s, which fits %d of this model's %d tensors (%s)",
            *(source, len(fitting), len(tensors), differences),
        )


def _refuse_another_transformer(source: Path, changes: Mapping[str, str]) -> None:
    """Released models split their blocks between prenet and trunk otherwise than their recipes."""
    if fatal := [change for key, change in changes.items() if key.endswith(_TRANSFORMER_KEYS)]:
        raise StateError(
            f"checkpoint.finetune_from_model: {source} holds another transformer: "
            f"{'; '.join(fatal)}. Set those keys to the file's values."
        )


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key that both model configs have, with different values."""
    was, current = dict(leaves(saved, "model.")), dict(leaves(now, "model."))
    return {
        key: f"{key} was {was[key]} and is now {value}"
        for key, value in current.items()
        if key in was and was[key] != value
    }
