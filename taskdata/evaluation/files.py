"""The files in a folder of results."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from taskdata.errors import StateError, summarise
from taskdata.system.files import DRAFT, in_the_way, is_replaceable, left_overs, write_atomically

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


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank:05d}.dump"


def features_file(folder: Path, subtask: str) -> Path:
    return folder / f"features.{quote(subtask, safe='')}.npy"


def clear_ranks(folder: Path) -> None:
    """Removes what earlier launches left. No rank may be writing."""
    with writing_in(folder):
        dumps = filter(is_ours, folder.glob("ranks/[0-9]*.dump"))
        for path in [*dumps, *left_overs(folder / "ranks", DRAFT), *left_overs(folder, DRAFT)]:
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


def write_json(path: Path, record: Any) -> None:
    with writing_in(path.parent):
        write_atomically(path, json.dumps(record, indent=1) + "\n")


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"Could not write results in {folder}: {summarise(error)}. Make room, or choose a "
            "writable folder."
        ) from error
