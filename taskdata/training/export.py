"""From a checkpoint to the files of an export."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import importlib_metadata

from taskdata.config.saved import as_saved
from taskdata.errors import blame
from taskdata.exporting.folder import write_export
from taskdata.exporting.inputs import files_of_mode, read_input_files, subtasks_in
from taskdata.exporting.selection import select
from taskdata.training.providers import providers_of
from taskdata.training.restore import checkpoint_model, load_model
from taskdata.urls import public_setting

logger = logging.getLogger(__name__)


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
