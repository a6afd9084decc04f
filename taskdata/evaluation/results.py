"""Reads merged results, one sub-task at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.errors import StateError, require_version, summarise
from taskdata.evaluation import files

_MERGE_AGAIN = 'Merge again, as "taskdata evaluate --rescore" does.'
_DESCRIBED = {"samples", "bytes", "feature_width", "classes", "skipped"}


class Results:
    """One sub-task's results. A loop reads each sample's line as a dict, in the data's order."""

    def __init__(self, folder: Path, subtask: str, described: Mapping[str, Any]) -> None:
        self.subtask = subtask
        #: The names of the classes, in the order of their labels. Empty if they have none.
        self.classes: list[str] = described["classes"]
        #: The same sub-task's results on the evaluator's `fit_split`, if it has one.
        self.fit: Results | None = None
        self._folder, self._described = folder, described

    def __len__(self) -> int:
        return self._described["samples"]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        path = self._folder / files.RESULTS
        try:
            with open(path, "rb") as file:
                file.seek(self._described["bytes"][0])
                for _ in range(len(self)):
                    yield json.loads(file.readline())
        except (OSError, ValueError) as error:
            raise StateError(f"{path} is damaged: {summarise(error)}. {_MERGE_AGAIN}") from error

    @property
    def features(self) -> np.ndarray:
        """Mapped from its file, with a row for each sample. No columns if none were dumped."""
        shape = len(self), self._described["feature_width"]
        if not shape[1]:
            return np.empty(shape, np.float32)
        path = files.features_file(self._folder, self.subtask)
        try:
            features = np.load(path, mmap_mode="r", allow_pickle=False)
        except (EOFError, OSError, ValueError) as error:
            raise StateError(f"{path} is damaged: {summarise(error)}. {_MERGE_AGAIN}") from error
        if features.shape != shape:
            raise StateError(f"{path} has the shape {features.shape}, not {shape}. {_MERGE_AGAIN}")
        return features


def read_contents(folder: Path) -> dict[str, Any]:
    """What the merge wrote last, to say that all its other files are whole."""
    path = folder / files.CONTENTS
    try:
        contents = json.loads(path.read_bytes())
        require_version(path, contents["version"], files.FORMAT_VERSION)
        described = contents["subtasks"].values()
        if isinstance(contents["about"], dict) and all(
            own.keys() >= _DESCRIBED for own in described
        ):
            return contents
    except FileNotFoundError:
        raise StateError(
            f"{folder} holds no merged results: it has no {files.CONTENTS}. Dump and merge first."
        ) from None
    except StateError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        pass
    raise StateError(f"{path} is damaged. {_MERGE_AGAIN}")
