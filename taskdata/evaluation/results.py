"""The files in a folder of results, and how merged ones are read, one sub-task at a time."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from filelock import Timeout

from taskdata.errors import ConfigError, StateError, require_version, summarise
from taskdata.system.files import (
    DRAFT,
    in_the_way,
    is_replaceable,
    leftover_drafts,
    write_atomically,
)
from taskdata.system.locks import claim

FORMAT_VERSION = 1
RESULTS, CONTENTS, METRICS = "results.jsonl", "contents.json", "metrics.json"
#: The folder, within a folder of results, of those that an evaluator is fitted on.
FIT = "fit"
_SUMMARY_START = rb'\{\n "version": \d+,\n "about": '
_RANK_FILE_START = rb'\{"version": \d+, "rank": '
_STARTS = {
    RESULTS: rb'\{"subtask": "(?:[^"\\]|\\.)*", "id": \d+, "address": ',
    CONTENTS: _SUMMARY_START,
    METRICS: _SUMMARY_START,
}
_MERGE_AGAIN = 'Merge again, as "taskdata evaluate --rescore" does.'
_DESCRIBED = {"samples", "bytes", "feature_width", "classes", "skipped"}


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank:05d}.dump"


def features_file(folder: Path, subtask: str) -> Path:
    return folder / f"features.{quote(subtask, safe='')}.npy"


def clear_ranks(folder: Path) -> None:
    """Removes what earlier launches left. No rank may be writing."""
    with writing_in(folder):
        dumps = filter(is_ours, folder.glob("ranks/[0-9]*.dump"))
        for path in [
            *dumps,
            *leftover_drafts(folder / "ranks", DRAFT),
            *leftover_drafts(folder, DRAFT),
        ]:
            path.unlink()


def is_ours(path: Path) -> bool:
    """Whether it may be replaced. For any file of results but the features."""
    return is_replaceable(path, _STARTS.get(path.name, _RANK_FILE_START))


def require_ours(*paths: Path) -> None:
    for path in paths:
        if not is_ours(path):
            raise in_the_way(path, "folder for the results")


def json_line(record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def write_summary(path: Path, record: Mapping[str, Any]) -> None:
    with writing_in(path.parent):
        write_atomically(path, json.dumps({"version": FORMAT_VERSION, **record}, indent=1) + "\n")


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"Could not write results in {folder}: {summarise(error)}. Make room, or choose a "
            "writable folder."
        ) from error


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    with writing_in(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = claim(out / ".evaluating", 1)
        except Timeout:
            raise ConfigError(
                f"Another evaluation writes to {out}. Choose another --out."
            ) from None
    with lock:
        yield


class Results:
    """One sub-task's results, for all the samples of a split.

    Attributes:
        subtask: The sub-task's name.
    """

    def __init__(self, folder: Path, subtask: str, described: Mapping[str, Any]) -> None:
        self.subtask = subtask
        #: The names of the classes, in the order of their labels. Empty if they have none.
        self.classes: list[str] = described["classes"]
        #: The same sub-task's results on the evaluator's `fit_split`, if it has one.
        self.fit: Results | None = None
        self._folder, self._described = folder, described
        #: Where it is one corpus's, which of the sub-task's lines it has.
        self._part: Mapping[str, int] | None = None

    def __len__(self) -> int:
        """Returns the number of samples."""
        return (self._part or self._described)["samples"]

    def by_corpus(self) -> dict[str, Results]:
        """Those of each corpus of a blend. They are fitted on the same."""
        found = {}
        for name, part in self._described.get("corpora", {}).items():
            found[name] = copy.copy(self)
            found[name]._part = part
        return found

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Reads the results from their file, in the data's order. It may be called repeatedly.

        Yields:
            A dict for each sample, with its `subtask`, `id` and `address`, any `label`, and the
            keys that were dumped.
        """
        path = self._folder / RESULTS
        try:
            with open(path, "rb") as file:
                file.seek(self._part["byte"] if self._part else self._described["bytes"][0])
                for _ in range(len(self)):
                    yield json.loads(file.readline())
        except (OSError, ValueError) as error:
            raise StateError(f"{path} is damaged: {summarise(error)}. {_MERGE_AGAIN}") from error

    @property
    def features(self) -> np.ndarray:
        """A memory-mapped row of features for each sample, with no columns if none were dumped."""
        shape = self._described["samples"], self._described["feature_width"]
        if not shape[1]:
            return np.empty((len(self), 0), np.float32)
        path = features_file(self._folder, self.subtask)
        try:
            features = np.load(path, mmap_mode="r", allow_pickle=False)
        except (EOFError, OSError, ValueError) as error:
            raise StateError(f"{path} is damaged: {summarise(error)}. {_MERGE_AGAIN}") from error
        if features.shape != shape:
            raise StateError(f"{path} has the shape {features.shape}, not {shape}. {_MERGE_AGAIN}")
        return features[self._part["first"] :][: len(self)] if self._part else features


def read_contents(folder: Path) -> dict[str, Any]:
    """What the merge wrote last, to say that all its other files are whole."""
    path = folder / CONTENTS
    try:
        contents = json.loads(path.read_bytes())
        require_version(path, contents["version"], FORMAT_VERSION)
        is_described = all(each.keys() >= _DESCRIBED for each in contents["subtasks"].values())
        if isinstance(contents["about"], dict) and is_described:
            return contents
    except FileNotFoundError:
        raise StateError(
            f"{folder} holds no merged results: it has no {CONTENTS}. Dump and merge first."
        ) from None
    except StateError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        pass
    raise StateError(f"{path} is damaged. {_MERGE_AGAIN}")
