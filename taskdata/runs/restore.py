"""Opens a saved model, with no data present."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from taskdata.config.saved import saved_component
from taskdata.config.schema import build_component
from taskdata.errors import StateError, blame
from taskdata.from_fairseq.checkpoint import is_fairseqs, read_checkpoint
from taskdata.models.base import Model
from taskdata.registry import MODELS
from taskdata.runs.checkpoints import MANIFEST, find_damage, newest_whole, read_state
from taskdata.runs.export_folder import RECORD, find_export, read_record, read_weights
from taskdata.runs.preprocessing_files import read_input_files
from taskdata.runs.preprocessor import Preprocessor
from taskdata.runs.providers import saved_components
from taskdata.runs.ranks import Ranks
from taskdata.runs.tensor_files import load_tensors

_ALONE = Ranks(0, 1, torch.device("cpu"))


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model of a run, a checkpoint, an export or a fairseq file, on the CPU in eval mode."""
    if export := find_export(path):
        return _exported_model(export)
    if is_fairseqs(path):
        return read_checkpoint(path).model().eval()
    return checkpoint_model(find_checkpoint(path))


def load_preprocessor(path: str | os.PathLike[str]) -> Callable[..., dict[str, Any]]:
    """`preprocess(inputs, mode, transform=None)` for a run, a checkpoint or an export.

    It makes the arguments of `extract_features` from files or sentences, as validation did.
    """
    if folder := find_export(path):
        read_record(folder, with_weights=False)
    else:
        folder = find_checkpoint(path)
    with blame(str(folder)):
        return Preprocessor(read_input_files(folder))


def checkpoint_model(checkpoint: Path) -> Model:
    state = read_state(checkpoint)
    model = _built(state, checkpoint)
    load_tensors(model_tensors(model), checkpoint)
    model.num_updates = state["progress"]["update"]
    return model.eval()


def _exported_model(export: Path) -> Model:
    record = read_record(export)
    model, tensors = _built(record, export), read_weights(export)
    own, saved = ({(k, t.shape) for k, t in each.items()} for each in (model.state_dict(), tensors))
    if misfits := own ^ saved:
        raise StateError(
            f"{export}: its weights do not fit the model that its config builds, as with "
            f"{min(misfits)[0]}. Install the versions that {RECORD} lists."
        )
    model.load_state_dict(tensors)
    model.num_updates = record["update"]
    return model.eval()


def _built(state: Mapping[str, Any], folder: Path) -> Model:
    with blame(str(folder)), saved_components(state), torch.random.fork_rng(devices=[]):
        return build_component(MODELS, saved_component(MODELS, state["model"], "model"))


def find_checkpoint(path: str | os.PathLike[str], ranks: Ranks = _ALONE) -> Path:
    folder = Path(path).expanduser()
    if find_export(folder):
        raise StateError(f"{folder} is an export. Give a run's folder, or a checkpoint in one.")
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise StateError(f"{folder} {found}. Give a run's folder, or a checkpoint in one.")
    if (folder / MANIFEST).exists():
        if damage := find_damage(folder, ranks):
            raise StateError(f"{folder} is damaged: {damage}. Use another checkpoint.")
        return folder
    checkpoint, _ = newest_whole(folder, ranks)
    if checkpoint is None:
        raise StateError(
            f"{folder} holds no checkpoint and no {RECORD}. Give the checkpoint.save_dir of a run."
        )
    return checkpoint


def model_tensors(model: Model) -> dict[str, torch.Tensor]:
    return prefixed("model", model.state_dict())


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
