"""The files of an export, and how they are written and checked."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from taskdata.errors import StateError, require_version, summarise
from taskdata.runs.preprocessing_files import INPUT_FILES, PREPROCESSING_FILE
from taskdata.system.files import sha256_of

FORMAT_VERSION = 1
RECORD, CONFIG, WEIGHTS = "export.json", "config.json", "model.safetensors"
FILES = (RECORD, CONFIG, WEIGHTS, *INPUT_FILES)


def find_export(path: str | os.PathLike[str]) -> Path | None:
    """The export that `path` is, or is one of the files of."""
    path = Path(path).expanduser()
    folder = path.parent if path.name in FILES and os.path.isfile(path) else path
    return folder if os.path.isfile(folder / RECORD) else None


def write_export(
    folder: Path,
    facts: Mapping[str, Any],
    config: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    inputs: Mapping[str, bytes],
) -> None:
    (folder / CONFIG).write_text(json.dumps(config, indent=1))
    for name, content in inputs.items():
        (folder / name).write_bytes(content)
    _write_weights(tensors, folder / WEIGHTS)
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors lets only the owner read it.
    checksums = {name: sha256_of(folder / name) for name in (CONFIG, WEIGHTS, *inputs)}
    record = {"version": FORMAT_VERSION, **facts, "sha256": checksums}
    (folder / RECORD).write_text(json.dumps(record, indent=1))


def read_record(folder: Path, with_weights: bool = True) -> dict[str, Any]:
    """`export.json` with the model's config as `model`, once the checksums hold."""
    name = RECORD
    try:
        record = json.loads((folder / RECORD).read_bytes())
        require_version(folder, record["version"], FORMAT_VERSION)
        update, checksums = int(record["update"]), dict(record["sha256"])
        listed = {CONFIG, WEIGHTS, PREPROCESSING_FILE, *(checksums.keys() & INPUT_FILES)}
        for name in sorted(listed if with_weights else listed - {WEIGHTS}):
            if sha256_of(folder / name) != checksums[name]:
                raise StateError(f"{folder / name} fails its checksum. Copy or export it again.")
        return {**record, "update": update, "model": json.loads((folder / CONFIG).read_bytes())}
    except StateError:
        raise
    except OSError as error:
        raise StateError(f"{folder / name}: {summarise(error)}. Copy the whole export.") from None
    except (KeyError, TypeError, ValueError):
        raise StateError(f"{folder / RECORD} is damaged. Copy or export it again.") from None


def recorded_checksums(folder: Path) -> dict[str, list[str]]:
    """Those of an export's files, by name. Empty if the folder holds no export."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        checksums = {name: [own] for name, own in record["sha256"].items()}
        is_ours = "taskdata" in record
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return {}
    return {**checksums, RECORD: [sha256_of(folder / RECORD)]} if is_ours else {}


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The model's whole state dict."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = json.loads(file.metadata()["aliases"])
        return {**tensors, **{name: tensors[kept] for name, kept in dict(aliases).items()}}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"{folder / WEIGHTS} is not an export's: {summarise(error)}.") from None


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
