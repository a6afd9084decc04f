"""Opens a dataset with the `datasets` library, and picks a split of it."""

from __future__ import annotations

import glob
import re
from pathlib import Path
from typing import Any

import datasets

import taskdata
from taskdata_hf.config import HfConfig

_SPELLINGS = {"valid": ("valid", "validation", "val")}


def open_split(cfg: HfConfig, split: str) -> datasets.Dataset:
    place = cfg.data or cfg.repo
    try:
        splits = _open(cfg)
    except taskdata.TaskdataError:
        raise
    except Exception as error:
        # The library's messages may go on with a list of hundreds of file extensions.
        cause = re.split(r"\n| \['\.", str(error.__cause__ or error).strip())[0].rstrip(".")
        raise taskdata.DataError(f"{place} cannot be loaded: {cause}. Check it.") from error
    for name in _SPELLINGS.get(split, [split]):
        if name in splits:
            return splits[name]
    raise taskdata.MissingSplitError(
        f'{place} has no "{split}" split, only {", ".join(splits)}. '
        "Name one as the dataset's train_subset or valid_subset."
    )


def _open(cfg: HfConfig) -> Any:
    files = dict(cfg.data_files) or None
    if cfg.repo:
        return _load(cfg, cfg.repo, data_files=files, revision=cfg.revision)
    # Checked here, since the library would look for a mistyped path on the Hub.
    path = Path(str(cfg.data)).expanduser().absolute()
    if not path.exists():
        raise taskdata.DataError(
            f"{cfg.data} is not on this machine. Check data, or for the Hub, set repo instead."
        )
    is_saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    moot = ["name", "data_files"] if is_saved or path.is_file() else []
    for key in [*moot, "options"] if is_saved else moot:
        if getattr(cfg, key):
            raise taskdata.ConfigError(
                f"{cfg.data} is not a folder of data files, so {key} does not apply. Remove it."
            )
    if is_saved:
        saved = datasets.load_from_disk(str(path))
        return {"train": saved} if isinstance(saved, datasets.Dataset) else saved
    if path.is_file():
        path, files = path.parent, {"train": [glob.escape(path.name)]}
    return _load(cfg, str(path), data_files=files)


def _load(cfg: HfConfig, path: str, **arguments: Any) -> Any:
    return datasets.load_dataset(path, cfg.name, **arguments, **cfg.options)
