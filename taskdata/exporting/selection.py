"""Which of a model's weights are exported: the student's or the teacher's, of all modes or one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from taskdata.errors import ConfigError, suggest
from taskdata.models.base import Model
from taskdata.models.data2vec import Data2VecMultiModel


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
