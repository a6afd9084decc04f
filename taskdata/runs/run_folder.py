"""Claims a run's folder, and notes there how the run goes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from taskdata.errors import ConfigError, TrainingError, summarise
from taskdata.system.locks import claim, locked

CONFIG_FILE = "config.yaml"
FINISHED_FILE = "finished"
SKIPPED_FILE = "skipped.jsonl"
LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 3  # A run that was just killed needs a moment to let go.


@contextmanager
def claimed(run_dir: Path) -> Iterator[None]:
    """The claim ends with the process, however that ends."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = claim(run_dir / LOCK_FILE, _LOCK_WAIT_SECONDS)
    except Timeout:
        raise ConfigError(
            f"{run_dir} is in use by another run. Stop that one, or choose another "
            "checkpoint.save_dir."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"{run_dir}: {summarise(error)}. Set checkpoint.save_dir to a writable folder."
        ) from error
    with lock:
        yield


def record_finish(run_dir: Path) -> None:
    """Lets a job script tell a finished run from one that was asked to stop."""
    with writing_to(run_dir / FINISHED_FILE):
        if not (run_dir / FINISHED_FILE).exists():
            (run_dir / FINISHED_FILE).touch()


def record_skipped(run_dir: Path, rank: int, record: Mapping[str, Any]) -> None:
    """Any rank may call this. Appends can overwrite each other on a network file system."""
    path = run_dir / SKIPPED_FILE
    with writing_to(path), locked(run_dir / ".skipped.lock"), open(path, "ab") as file:
        file.write(json.dumps({**record, "rank": rank}).encode() + b"\n")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Could not write {path}: {summarise(error)}. Checkpoints are unharmed. "
            "Make room, then run the same command again."
        ) from error
