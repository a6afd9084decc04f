"""Indexes of data, built once however many ranks ask, and memory-mapped by all of them."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from taskdata import keys
from taskdata.errors import DataError, summarise

FORMAT_VERSION = 2
_UNUSED_SECONDS = 30 * 24 * 3600
_CONTENTS, _DISCARDED = "index.json", "discarded"


def cache_folder() -> Path:
    if chosen := os.environ.get("TASKDATA_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "taskdata"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "taskdata"


class Index:
    """A folder of arrays, with facts about them. Pickled as its path, so workers share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        contents = json.loads((folder / _CONTENTS).read_text())
        self.facts: dict[str, Any] = contents["facts"]
        if contents["files"] != _file_sizes(folder):
            raise ValueError(f"{folder} is incomplete")
        self._arrays: dict[str, np.ndarray] = {
            path.stem: np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
            for path in folder.glob("*.npy")
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.folder,)

    def discard(self) -> None:
        """Have the next run build this index again."""
        for folder in [self.folder, *map(Path, self.facts.get("made_from", []))]:
            with suppress(OSError):
                (folder / _DISCARDED).touch()  # It stays whole: this run's workers may yet open it.


def cached_index(
    kind: str,
    identity: Sequence[object],
    build: Callable[[Path], dict[str, Any]],
    is_current: Callable[[Index], bool] = lambda index: True,
) -> Index:
    """The index for `identity`. `build` returns its arrays and facts, and may write more files."""
    home = cache_folder() / f"{kind}-v{FORMAT_VERSION}-{keys.digest(*map(str, identity))}"
    if found := _find(home, is_current):
        return found
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            return _find(home, is_current) or _build(home, build)
    except OSError as error:
        raise DataError(
            f"Cannot build an index in {home.parent}: {summarise(error)}"
            f"{f' ({error.filename})' if error.filename else ''}. "
            "Set TASKDATA_CACHE to a writable folder with free space."
        ) from error


def mapped(values: np.ndarray) -> Index:
    """An index that has them as "values", so that workers share them."""
    return cached_index("values", [keys.digest(values), values.dtype], lambda _: {"values": values})


def _find(home: Path, is_current: Callable[[Index], bool]) -> Index | None:
    # There can be several: nodes that share a cache may each have their own copy of the data.
    for folder in sorted(home.glob("built-*"), reverse=True):
        try:
            index = Index(folder)
        except (OSError, ValueError, KeyError, TypeError):
            continue
        if not (folder / _DISCARDED).exists() and is_current(index):
            with suppress(OSError):
                folder.touch()
            return index
    return None


def _build(home: Path, build: Callable[[Path], dict[str, Any]]) -> Index:
    for old in home.glob("built-*"):
        if time.time() - old.stat().st_mtime > _UNUSED_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    draft = home / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        facts = {}
        for name, value in build(draft).items():
            if isinstance(value, np.ndarray):
                np.save(draft / f"{name}.npy", value, allow_pickle=False)
            else:
                facts[name] = value
        (draft / _CONTENTS).write_text(json.dumps({"facts": facts, "files": _file_sizes(draft)}))
        return Index(draft.rename(home / f"built-{time.time_ns()}-{uuid.uuid4().hex[:8]}"))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.iterdir() if path.name not in (_CONTENTS, _DISCARDED))
    return {path.name: path.stat().st_size for path in files}
