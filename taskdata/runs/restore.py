"""Opens a saved model with no data present: a run's, a checkpoint's, an export's or fairseq's."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from taskdata.config.saved import saved_component
from taskdata.config.schema import build_component, keys_of
from taskdata.criteria.attached import attach, restored
from taskdata.criteria.base import Criterion
from taskdata.errors import PluginError, StateError, blame, require_version, summarise
from taskdata.from_fairseq.checkpoint import is_fairseq_file, read_checkpoint
from taskdata.models.base import Model
from taskdata.registry import CRITERIA, MODELS, REGISTRIES, Registry, stored_names
from taskdata.runs.checkpoints import MANIFEST, find_damage, newest_whole, read_state
from taskdata.runs.preprocessing import (
    INPUT_FILES,
    PREPROCESSING_FILE,
    Preprocessor,
    read_input_files,
)
from taskdata.runs.tensor_files import load_tensors
from taskdata.system.files import sha256_of
from taskdata.system.ranks import Ranks

FORMAT_VERSION = 2
RECORD, CONFIG, WEIGHTS = "export.json", "config.json", "model.safetensors"
#: An export has it only if its model has criteria.
HEADS = "criteria.json"
FILES = (RECORD, CONFIG, WEIGHTS, HEADS, *INPUT_FILES)
_DISTRIBUTION = re.compile(r"[A-Za-z0-9][\w.-]*")
_ALONE = Ranks(0, 1, torch.device("cpu"))


def find_export(path: str | os.PathLike[str]) -> Path | None:
    """The export that `path` is, or is one of the files of."""
    path = Path(path).expanduser()
    folder = path.parent if path.name in FILES and os.path.isfile(path) else path
    return folder if os.path.isfile(folder / RECORD) else None


def read_record(folder: Path, with_weights: bool = True) -> dict[str, Any]:
    """`export.json` with `model` and `criteria` as in a checkpoint, once the checksums hold."""
    name = RECORD
    try:
        record = json.loads((folder / RECORD).read_bytes())
        require_version(folder, record["version"], FORMAT_VERSION)
        update, checksums = int(record["update"]), dict(record["sha256"])
        listed = {CONFIG, WEIGHTS, PREPROCESSING_FILE, *(checksums.keys() & {HEADS, *INPUT_FILES})}
        for name in sorted(listed if with_weights else listed - {WEIGHTS}):
            if sha256_of(folder / name) != checksums[name]:
                raise StateError(f"{folder / name} fails its checksum. Copy or export it again.")
        model = json.loads((folder / CONFIG).read_bytes())
        criteria = json.loads((folder / HEADS).read_bytes()) if HEADS in listed else {}
        return {**record, "update": update, "model": model, "criteria": criteria}
    except StateError:
        raise
    except OSError as error:
        raise StateError(f"{folder / name}: {summarise(error)}. Copy the whole export.") from None
    except (KeyError, TypeError, ValueError):
        raise StateError(f"{folder / RECORD} is damaged. Copy or export it again.") from None


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The model's whole state dict."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = json.loads(file.metadata()["aliases"])
        return {**tensors, **{name: tensors[kept] for name, kept in dict(aliases).items()}}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"{folder / WEIGHTS} is not an export's: {summarise(error)}.") from None


def load_model(path: str | os.PathLike[str]) -> Model:
    """Loads a trained model, with any heads that it has. It needs none of the training data.

    Args:
        path: A run's `save_dir`, one of its checkpoints, an export, or a fairseq checkpoint file.
            Of a run, the newest whole checkpoint is taken.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        ConfigError: The model needs a plugin that is not installed or imported.
        TaskdataError: Nothing is saved at `path`, or it is damaged or from a later release.

    Example:
        >>> model = taskdata.load_model("pretrained")
        >>> preprocess = taskdata.load_preprocessor("pretrained")
        >>> features = model.extract_features(**preprocess("speech.wav", "audio"))["x"]
        >>> features.ndim  # (rows, positions, width)
        3
    """
    if export := find_export(path):
        return _exported_model(export)
    if is_fairseq_file(path):
        return read_checkpoint(path).model().eval()
    return checkpoint_model(find_checkpoint(path))


def load_preprocessor(path: str | os.PathLike[str]) -> Callable[..., dict[str, Any]]:
    """Loads the function that prepares inputs for a trained model, just as validation did.

    Call it as `preprocess(inputs, mode, transform=None)`. `inputs` is one input or a list of them,
    each a sentence, a file's path or bytes, an array, `(array, rate)` or a PIL image. `mode` is a
    modality, a kind of field or a sub-task's name. If the run had a `transform`, pass that
    function, since a saved file never imports code.

    Args:
        path: A run's `save_dir`, one of its checkpoints, or an export.

    Returns:
        That function. It returns a dict of arguments for the model's `extract_features`, and raises
        `ConfigError` for an unknown mode and `DataError` for a broken input.

    Raises:
        TaskdataError: Nothing is saved at `path`, or it is damaged or from a later release.

    Example:
        >>> preprocess = taskdata.load_preprocessor("pretrained")
        >>> inputs = preprocess(["a longer sentence", "short"], "text")
        >>> inputs["padding_mask"].sum(dim=1), inputs["mode"]
        (tensor([0, 2]), 'text')
    """
    return saved_preprocessor(path)


def saved_preprocessor(path: str | os.PathLike[str]) -> Preprocessor:
    if folder := find_export(path):
        read_record(folder, with_weights=False)
    else:
        folder = find_checkpoint(path)
    with blame(str(folder)):
        return Preprocessor(read_input_files(folder))


def checkpoint_model(checkpoint: Path) -> Model:
    state = read_state(checkpoint)
    model = _build_model(state, checkpoint)
    load_tensors(prefixed("model", model.state_dict()), checkpoint)
    model.num_updates = state["progress"]["update"]
    return model.eval()


def _exported_model(export: Path) -> Model:
    record = read_record(export)
    model, tensors = _build_model(record, export), read_weights(export)
    if misfits := shapes_of(model.state_dict()).items() ^ shapes_of(tensors).items():
        raise StateError(
            f"{export}: its weights do not fit the model that its config builds, as with "
            f"{min(misfits)[0]}. Install the versions that {RECORD} lists."
        )
    model.load_state_dict(tensors)
    model.num_updates = record["update"]
    return model.eval()


def _build_model(state: Mapping[str, Any], folder: Path) -> Model:
    with blame(str(folder)), saved_components(state), torch.random.fork_rng(devices=[]):
        model = build_component(MODELS, saved_component(MODELS, state["model"], "model"))
        attach(model, {name: restored(each) for name, each in state.get("criteria", {}).items()})
        return model


def find_checkpoint(path: str | os.PathLike[str], ranks: Ranks = _ALONE) -> Path:
    folder = Path(path).expanduser()
    if find_export(folder):
        raise StateError(f"{folder} is an export. Give a run's folder, or a checkpoint in one.")
    require_folder(folder)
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


def require_folder(path: Path) -> None:
    if not path.is_dir():
        found = "is a file" if path.exists() else "does not exist"
        raise StateError(f"{path} {found}. Give a run's folder, or a checkpoint in one.")


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Under the names that they have in a checkpoint, as its `model` or its `optimizer`."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def providers_of(model_cfg: Any, criteria: Iterable[Criterion]) -> list[dict[str, str]]:
    """A record of each component in a model and its criteria, to be saved beside them."""
    parts = [(model_cfg, MODELS), *((criterion.cfg, CRITERIA) for criterion in criteria)]
    return [
        {"kind": registry.kind, "name": name, "provider": by.name, "version": by.version}
        for part in parts
        for registry, name in _components(*part)
        for by in [registry.get(name).provider]
    ]


@contextmanager
def saved_components(state: Mapping[str, Any]) -> Iterator[None]:
    """Build a saved model in this. It imports installed plugins, and nothing that a file names."""
    try:
        records = {
            (str(each["kind"]), str(each["name"])): (str(each["provider"]), str(each["version"]))
            for each in state.get("providers", [])
        }
    except (KeyError, TypeError):
        raise StateError("its list of providers is damaged. Use another checkpoint.") from None
    for registry in REGISTRIES:
        for (kind, name), (provider, version) in records.items():
            if kind == registry.kind and ":" not in name and not registry.has(name):
                raise PluginError(f'it needs the {kind} "{name}" {_how_to_get(provider, version)}')
    with stored_names({key: provider for key, (provider, _) in records.items()}):
        yield


def _components(value: Any, registry: Registry | None) -> Iterator[tuple[Registry, str]]:
    if isinstance(value, Mapping):
        for entry in value.values():
            yield from _components(entry, registry)
    elif dataclasses.is_dataclass(value):
        if registry and (name := getattr(value, "_name", None)):
            yield registry, name
        for name, key in keys_of(type(value)).items():
            yield from _components(getattr(value, name), key.registry)


def _how_to_get(provider: str, version: str) -> str:
    if version and _DISTRIBUTION.fullmatch(provider):
        # No command to paste: on an index, the name of a private package may be a stranger's.
        return f"from {provider} {version}. Install that package."
    if provider == "__main__":
        return "that the training script registered. Register it here too."
    return f"from the module {provider}. Import that first, or pass its file as --user-dir."
