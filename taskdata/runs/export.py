"""From a checkpoint to the files of an export: the weights of the student or the teacher."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

from taskdata import __version__
from taskdata.addresses import public_setting
from taskdata.config.saved import as_saved
from taskdata.criteria.attached import attach, criteria_of, saved_criteria
from taskdata.errors import ConfigError, blame, suggest
from taskdata.models.base import Model
from taskdata.runs.preprocessing import files_of_mode, read_input_files, subtasks_in
from taskdata.runs.restore import (
    CONFIG,
    FORMAT_VERSION,
    HEADS,
    RECORD,
    WEIGHTS,
    checkpoint_model,
    load_model,
    providers_of,
)
from taskdata.system.files import sha256_of

logger = logging.getLogger(__name__)


def export(checkpoint: Path, folder: Path, teacher: bool, mode: str | None) -> dict[str, Any]:
    """Fills the empty `folder`, and says what it holds."""
    with blame(str(checkpoint)):
        inputs = read_input_files(checkpoint)
        subtasks = subtasks_in(inputs)
    model = checkpoint_model(checkpoint)
    modes = {subtask.mode for subtask in subtasks.values()}
    if mode is not None and mode not in modes:
        raise ConfigError(f'--modality: the run has no "{mode}". {suggest(mode, modes)}')
    dropped = set() if mode is None else modes - {mode}
    _keep_heads(model, teacher, dropped)
    cfg, tensors = _select(model, teacher, dropped)
    if mode is not None:
        inputs = files_of_mode(inputs, mode)
    for name, subtask in subtasks.items():
        if subtask.mode in dropped:
            continue
        if subtask.plugin_keys() is None:
            logger.warning(
                'The field "%s" has no saved_keys, which taskdata predict needs', subtask.kind
            )
        elif not subtask.has_field:
            logger.warning(
                '"%s" has a dataset of its own, whose preprocessing is not exported', name
            )
    facts = {
        "taskdata": __version__,
        "update": model.num_updates,
        "teacher": teacher,
        "modalities": sorted(modes - dropped),
        "providers": providers_of(cfg, criteria_of(model).values()),
    }
    without_secrets = tree_map_only(str, public_setting, as_saved(cfg))
    (folder / CONFIG).write_text(json.dumps(without_secrets, indent=1))
    if criteria := saved_criteria(model):
        for each in criteria.values():
            each["config"] = tree_map_only(str, public_setting, each["config"])
        inputs[HEADS] = json.dumps(criteria, indent=1).encode()
    for name, content in inputs.items():
        (folder / name).write_bytes(content)
    _write_weights(tensors, folder / WEIGHTS)
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors lets only the owner read it.
    checksums = {name: sha256_of(folder / name) for name in (CONFIG, WEIGHTS, *inputs)}
    record = {"version": FORMAT_VERSION, **facts, "sha256": checksums}
    (folder / RECORD).write_text(json.dumps(record, indent=1))
    del model, tensors
    load_model(folder)  # What cannot be opened again is not published.
    return facts


def recorded_checksums(folder: Path) -> dict[str, list[str]]:
    """Those of an export's files, by name. Empty if the folder holds no export."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        checksums = {name: [checksum] for name, checksum in record["sha256"].items()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return {}
    return {**checksums, RECORD: [sha256_of(folder / RECORD)]} if "taskdata" in record else {}


def _keep_heads(model: Model, teacher: bool, dropped: set[str]) -> None:
    """One that aligns two modes still embeds the one that is left."""
    criteria = criteria_of(model)
    if teacher and criteria:
        logger.warning("The heads were trained on the student, and are left out")
    kept = {n: each for n, each in criteria.items() if {*each.spec.modes.values()} - dropped}
    attach(model, {} if teacher else kept)


def _select(model: Model, teacher: bool, dropped: set[str]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The config and the state dict to export, without the encoders of the `dropped` modes."""
    cfg, tensors, students = model.cfg, model.state_dict(), model.teacher_names()
    if teacher and not students:
        raise ConfigError(
            "--teacher is for data2vec_multi and other models with a teacher, and this model is "
            f'"{cfg._name}". Leave it out to export all of its weights.'
        )
    if dropped and not model.encoder_per_mode:
        raise ConfigError(
            "Only a model with an encoder for each mode can be cut down to one modality, and this "
            f'model is "{cfg._name}". Leave --modality out.'
        )
    # The chosen weights stand for both the student and the teacher, and so are stored once.
    for name, student in students.items():
        tensors[name] = tensors[student] = tensors[name if teacher else student]
    if model.encoder_per_mode:
        kept = {mode: cfg.modalities[mode] for mode in model.encoders if mode not in dropped}
        cfg = model.with_encoders(cfg, kept)
    unwanted = tuple(f"encoders.{mode}." for mode in dropped)
    return cfg, {k: t for k, t in tensors.items() if not students.get(k, k).startswith(unwanted)}


def _write_weights(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """A tensor with several names is stored under the first."""
    stored, aliases = {}, {}
    first_names: dict[tuple[Any, ...], str] = {}
    for name, tensor in tensors.items():
        view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if (first := first_names.setdefault(view, name)) == name:
            # safetensors refuses tensors that are parts of one another.
            stored[name] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            aliases[name] = first
    try:
        safetensors.torch.save_file(stored, path, {"aliases": json.dumps(aliases)})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error
