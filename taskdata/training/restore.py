"""Opens a saved model, with no data present."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from taskdata.config.sources import leaves
from taskdata.config.typed import checked_object, component_node
from taskdata.errors import StateError, blame
from taskdata.from_fairseq.checkpoint import is_fairseqs, read_checkpoint
from taskdata.models.base import Model, model_class
from taskdata.registry import MODELS
from taskdata.training.checkpoints import MANIFEST, find_damage, newest_whole, read_state
from taskdata.training.providers import saved_components
from taskdata.training.ranks import Ranks
from taskdata.training.tensor_files import load_tensors

_ALONE = Ranks(0, 1, torch.device("cpu"))


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model of a run, a checkpoint or a file of fairseq's, on the CPU in eval mode."""
    if is_fairseqs(path):
        return read_checkpoint(path).model().eval()
    checkpoint = find_checkpoint(path, _ALONE)
    state = read_state(checkpoint)
    with blame(str(checkpoint)), saved_components(state), torch.random.fork_rng(devices=[]):
        # A stored config is data: an interpolation in it could read the environment.
        if any("${" in str(value) for _, value in leaves(state["model"])):
            raise StateError("its model config holds an interpolation, which is never resolved.")
        cfg = checked_object(component_node(MODELS, state["model"], "model", None), "model")
        model = model_class(cfg._name)(cfg)
    load_tensors(model_tensors(model), checkpoint)
    model.num_updates = state["progress"]["update"]
    return model.eval()


def find_checkpoint(path: str | os.PathLike[str], ranks: Ranks) -> Path:
    folder = Path(path).expanduser()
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
            f"{folder} holds no checkpoint. Give the checkpoint.save_dir of a run, or a .pt file."
        )
    return checkpoint


def model_tensors(model: Model) -> dict[str, torch.Tensor]:
    return prefixed("model", model.state_dict())


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def plain(cfg: Any) -> Any:
    """A config as it comes back from JSON."""
    container = OmegaConf.to_container(OmegaConf.structured(cfg), enum_to_str=True)
    return json.loads(json.dumps(container, default=str))
