"""A run's folder, beside its checkpoints: its claim, its notes, and what each launch began with."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from filelock import Timeout

from taskdata.errors import ConfigError, StateError, TrainingError, require_version, summarise
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.system.files import head_of, keep_aside, write_atomically
from taskdata.system.locks import claim, locked

CONFIG_FILE = "config.yaml"
FINISHED_FILE = "finished"
METRICS_FILE = "metrics.jsonl"
SKIPPED_FILE = "skipped.jsonl"
LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 3  # A run that was just killed needs a moment to let go.
FORMAT_VERSION = 1
STARTS = "starts"
_RECORD = re.compile(r"(\d+)\.json")
_RECORD_START = re.compile(rb'\{\s*"version": \d+,\s*"update": ')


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


@dataclass(frozen=True)
class Start:
    """The launch's config is beside it, under the same number."""

    #: The updates made before it, and the one that it was to end with.
    update: int
    last_update: int
    world_size: int
    #: G at its first update.
    batches_per_update: int
    #: As in a forecast.
    mix: list[dict[str, Any]]
    #: The iterator's, with the launch's mix already applied.
    state: dict[str, Any]
    #: Where the config's relative paths start.
    working_directory: str


def start_at(batches: GroupedEpochBatchIterator, update: int, last_update: int) -> Start:
    schedule, position = batches.schedule, batches.position
    layout = schedule.world_size, schedule.width(position.epoch)
    mix = schedule.mixes_from(update)
    return Start(update, last_update, *layout, mix, batches.state_dict(), os.getcwd())


def record_launch(run_dir: Path, start: Start | None, config_yaml: str) -> None:
    """A launch that has no update to make has no `start`, and leaves the run's config as it is."""
    path = run_dir / CONFIG_FILE
    if start is not None:
        # First, so that wherever a kill comes, there is a copy to know the config by.
        _add_start(run_dir / STARTS, start, config_yaml)
    elif os.path.lexists(path):
        return
    with writing_to(path):
        if os.path.lexists(path) and not _is_as_launched(path):
            keep_aside(path)
        write_atomically(path, config_yaml)
        if start is not None:
            (run_dir / FINISHED_FILE).unlink(missing_ok=True)


def _add_start(folder: Path, start: Start, config_yaml: str) -> None:
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
        numbers = itertools.count(max(_numbered(folder), default=0) + 1)
        paths = (folder / f"{number:04d}.json" for number in numbers)
        path = next(path for path in paths if not os.path.lexists(config_path(path)))
        write_atomically(config_path(path), config_yaml)
        write_atomically(path, json.dumps({"version": FORMAT_VERSION, **asdict(start)}, indent=1))


def _is_as_launched(config: Path) -> bool:
    if not config.is_file():
        return False
    text, copies = config.read_bytes(), map(config_path, start_records(config.parent))
    return not text or any(copy.is_file() and copy.read_bytes() == text for copy in copies)


def config_path(record: Path) -> Path:
    return record.with_suffix(".yaml")


def start_records(run_dir: Path) -> list[Path]:
    """Those that a launch wrote."""
    with suppress(OSError):
        paths = _numbered(run_dir / STARTS).values()
        return [path for path in paths if _RECORD_START.match(head_of(path))]
    return []


def read_starts(run_dir: Path) -> dict[Path, Start]:
    """Oldest first, by the path of the record."""
    try:
        numbered = _numbered(run_dir / STARTS)
    except (FileNotFoundError, NotADirectoryError):
        numbered = {}
    except OSError as error:
        raise StateError(f"{run_dir / STARTS}: {summarise(error)}. Make it readable.") from None
    if not numbered:
        raise StateError(
            f"{run_dir} has no record in {STARTS}/. Give the checkpoint.save_dir of a run."
        )
    return {path: _read(path) for _, path in sorted(numbered.items())}


def _numbered(folder: Path) -> dict[int, Path]:
    names = filter(None, map(_RECORD.fullmatch, os.listdir(folder)))
    return {int(name[1]): folder / name[0] for name in names}


def _read(path: Path) -> Start:
    try:
        record = json.loads(path.read_bytes())
        require_version(path, record["version"], FORMAT_VERSION)
        return _checked(Start(**{key.name: record[key.name] for key in fields(Start)}))
    except StateError:
        raise
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else summarise(error)
        raise StateError(f"{path} is damaged: {cause}. Restore it from a copy.") from None


def _checked(start: Start) -> Start:
    counts = [start.update, start.last_update, start.world_size, start.batches_per_update]
    amounts = [a for mix in start.mix for a in (mix.get("shares") or mix["ratios"]).values()]
    counts += (mix["update"] for mix in start.mix)
    if any(type(count) is not int or count < 0 for count in counts) or not start.world_size:
        raise ValueError("one of its counts is impossible")
    if not amounts or any(type(amount) not in (int, float) for amount in amounts):
        raise ValueError("its mix is impossible")
    return start
