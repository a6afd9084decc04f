"""The files in a folder of results, and how each comes to be whole or absent."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from taskdata.errors import StateError, summarise

FORMAT_VERSION = 1
RESULTS, CONTENTS, METRICS = "results.jsonl", "contents.json", "metrics.json"
#: The folder, within a folder of results, of those that an evaluator is fitted on.
FIT = "fit"
_DRAFT = ".draft-"


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank:05d}.dump"


def features_file(folder: Path, subtask: str) -> Path:
    return folder / f"features.{quote(subtask, safe='')}.npy"


def clear_ranks(folder: Path) -> None:
    """Removes what earlier launches left. No rank may be writing."""
    with writing_in(folder):
        for pattern in ("ranks/[0-9]*.dump", f"ranks/{_DRAFT}*", f"{_DRAFT}*"):
            for path in folder.glob(pattern):
                path.unlink()


def check_version(record: Mapping[str, Any], path: Path) -> None:
    if record["version"] > FORMAT_VERSION:
        raise StateError(
            f"{path} has format version {record['version']}, and this taskdata reads up to "
            f"{FORMAT_VERSION}. Upgrade taskdata."
        )


def json_line(record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def write_json(path: Path, record: Any) -> None:
    with writing_in(path.parent), drafted(path) as file:
        file.write(json.dumps(record, indent=1).encode() + b"\n")


@contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on disk."""
    draft = path.with_name(f"{_DRAFT}{uuid.uuid4().hex}")
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(
            f"Could not write results in {folder}: {summarise(error)}. Make room, or choose a "
            "writable folder."
        ) from error
