"""From a checkpoint to the files of an export: the weights of the student or the teacher."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import importlib_metadata
import torch

from taskdata.config.saved import as_saved
from taskdata.errors import ConfigError, blame, suggest
from taskdata.models.base import Model
from taskdata.models.data2vec import Data2VecMultiModel
from taskdata.runs.export_folder import write_export
from taskdata.runs.preprocessing_files import files_of_mode, read_input_files, subtasks_in
from taskdata.runs.providers import providers_of
from taskdata.runs.restore import checkpoint_model, load_model
from taskdata.urls import public_setting

logger = logging.getLogger(__name__)


def select(
    model: Model, modes: list[str], teacher: bool, mode: str | None
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The config and the state dict to export, of a model that was trained on `modes`."""
    if mode is not None and mode not in modes:
        raise ConfigError(f'--modality: the run has no "{mode}". {suggest(mode, modes)}')
    others = set() if mode is None else set(modes) - {mode}
    if isinstance(model, Data2VecMultiModel):
        return _of_data2vec(model, teacher, others)
    if teacher:
        raise ConfigError(
            f'--teacher is for data2vec_multi, and this model is "{model.cfg._name}". '
            "Leave it out to export all of its weights."
        )
    if others:
        raise ConfigError(
            f'Only data2vec_multi can be cut down to one modality, and this model is "'
            f'{model.cfg._name}". Leave --modality out.'
        )
    return model.cfg, model.state_dict()


def _of_data2vec(
    model: Data2VecMultiModel, teacher: bool, dropped: set[str]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The chosen weights stand for both the student and the teacher, and so are stored once."""
    tensors = model.state_dict()
    students = {"teacher.blocks.": "blocks."}
    for mode in model.encoders:
        students[f"teacher.contexts.{mode}."] = f"encoders.{mode}.context."
        students[f"teacher.frontends.{mode}."] = f"encoders.{mode}.frontend."
    for prefix, students_prefix in students.items():
        for name in [name for name in tensors if name.startswith(prefix)]:
            twin = students_prefix + name.removeprefix(prefix)
            tensors[name] = tensors[twin] = tensors[name if teacher else twin]

    owners = ("encoders", "teacher.contexts", "teacher.frontends")
    unwanted = tuple(f"{owner}.{mode}." for owner in owners for mode in dropped)
    kept = [mode for mode in model.cfg.supported_modalities if mode not in dropped]
    encoders = {mode: model.cfg.modalities[mode] for mode in kept}
    return (
        replace(model.cfg, supported_modalities=kept, modalities=encoders),
        {name: tensor for name, tensor in tensors.items() if not name.startswith(unwanted)},
    )


def export(checkpoint: Path, folder: Path, teacher: bool, mode: str | None) -> dict[str, Any]:
    """Fills the empty `folder`, and says what it holds."""
    with blame(str(checkpoint)):
        inputs = read_input_files(checkpoint)
        subtasks = subtasks_in(inputs)
    model = checkpoint_model(checkpoint)
    modes = sorted({subtask.mode for subtask in subtasks.values()})
    cfg, tensors = select(model, modes, teacher, mode)
    if mode is not None:
        modes, inputs = [mode], files_of_mode(inputs, mode)
    for name, subtask in subtasks.items():
        if subtask.mode in modes and subtask.dataset is None:
            logger.warning(
                '"%s" has a dataset of its own, whose preprocessing is not exported', name
            )
    facts = {
        "taskdata": importlib_metadata.version("taskdata"),
        "update": model.num_updates,
        "teacher": teacher,
        "modalities": modes,
        "providers": providers_of(cfg),
    }
    write_export(folder, facts, _without_secrets(as_saved(cfg)), tensors, inputs)
    del model, tensors
    load_model(folder)  # What cannot be opened again is not published.
    return facts


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_secrets(entry) for entry in value]
    return public_setting(value) if isinstance(value, str) else value
