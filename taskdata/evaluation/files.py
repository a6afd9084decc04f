"""The files in a folder of results."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from taskdata.errors import StateError, summarise
from taskdata.storage.whole_file import DRAFT, write_durably

FORMAT_VERSION = 1
RESULTS, CONTENTS, METRICS = "results.jsonl", "contents.json", "metrics.json"
#: The folder, within a folder of results, of those that an evaluator is fitted on.
FIT = "fit"


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank:05d}.dump"


def features_file(folder: Path, subtask: str) -> Path:
    return folder / f"features.{quote(subtask, safe='')}.npy"


def clear_ranks(folder: Path) -> None:
    """Removes what earlier launches left. No rank may be writing."""
    with writing_in(folder):
        for pattern in ("ranks/[0-9]*.dump", f"ranks/{DRAFT}*", f"{DRAFT}*"):
            for path in folder.glob(pattern):
                path.unlink()


def json_line(record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def write_json(path: Path, record: Any) -> None:
    with writing_in(path.parent):
        write_durably(path, json.dumps(record, indent=1) + "\n")


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"Could not write results in {folder}: {summarise(error)}. Make room, or choose a "
            "writable folder."
        ) from error
