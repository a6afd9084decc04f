"""What a launch writes in a run's folder, beside checkpoints, and what it leaves alone there."""

from __future__ import annotations

import os
from pathlib import Path

from taskdata.runs import checkpoints
from taskdata.runs.run_folder import (
    CONFIG_FILE,
    FINISHED_FILE,
    LOCK_FILE,
    SKIPPED_FILE,
    writing_to,
)
from taskdata.runs.starts import STARTS, Start, add_start, config_path, own_records
from taskdata.system.files import head_of, in_the_way, is_replaceable, keep_aside, write_atomically
from taskdata.training.metrics import LINE_START, METRICS_FILE

_NO_CONTENT = rb"\Z"
#: How the files of a run start. A kill can cut a first line short, and a power cut leave zeros.
_STARTS = {
    METRICS_FILE: rb"\0|[^\n]*\Z|" + LINE_START,
    SKIPPED_FILE: rb'\0|[^\n]*\Z|\{"subtask": ',
    FINISHED_FILE: _NO_CONTENT,
}


def refuse_users_files(run_dir: Path) -> None:
    """Before anything is written. A folder may hold any files but those with a run's names."""
    if not run_dir.is_dir() or not os.access(run_dir, os.R_OK | os.X_OK):
        return  # Claiming it says what is wrong.
    saved = checkpoints.list_checkpoints(run_dir)
    if own_records(run_dir) or any(map(checkpoints.own_files, saved)):
        taken = [run_dir / n for n, own in _STARTS.items() if not is_replaceable(run_dir / n, own)]
    else:
        paths = (run_dir / name for name in (CONFIG_FILE, *_STARTS))
        taken = [path for path in paths if not is_replaceable(path, _NO_CONTENT)]
        taken += [*filter(os.path.lexists, [run_dir / checkpoints.BEST_LINK])]
        taken += [*filter(head_of, [run_dir / LOCK_FILE]), *run_dir.glob(f"{STARTS}/[0-9]*.json")]
    for path in taken:
        raise in_the_way(path, "checkpoint.save_dir")


def record_launch(run_dir: Path, start: Start | None, config_yaml: str) -> None:
    """A launch that has no update to make has no `start`, and leaves the run's config as it is."""
    path = run_dir / CONFIG_FILE
    if start is None and os.path.lexists(path):
        return
    if start is not None:
        # First, so that wherever a kill comes, there is a copy to know the config by.
        add_start(run_dir, start, config_yaml)
    with writing_to(path):
        if os.path.lexists(path) and not _is_as_launched(path):
            keep_aside(path)
        write_atomically(path, config_yaml)
        if start is not None:
            (run_dir / FINISHED_FILE).unlink(missing_ok=True)


def _is_as_launched(config: Path) -> bool:
    if not config.is_file():
        return False
    text, copies = config.read_bytes(), map(config_path, own_records(config.parent))
    return not text or any(own.is_file() and own.read_bytes() == text for own in copies)
