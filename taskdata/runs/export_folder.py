"""The files of an export, and how they are checked and read."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors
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


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The model's whole state dict."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = json.loads(file.metadata()["aliases"])
        return {**tensors, **{name: tensors[kept] for name, kept in dict(aliases).items()}}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"{folder / WEIGHTS} is not an export's: {summarise(error)}.") from None
