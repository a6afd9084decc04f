"""What a format must do."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec

from taskdata.config.load import load_config
from taskdata.registry import FORMATS
from taskdata.tasks.setup import setup_task
from taskdata.testing.checks import ALONE, check_task
from taskdata.testing.trial import (
    BatchRecord,
    failing_as,
    global_generators_at,
    read,
    require,
    require_same,
)

_ELSEWHERE = (
    "Read only through the file that rows is given, give paths from its folder, and use no chance."
)


def check_format(
    name: str, folder: str | os.PathLike[str], task: str, overrides: Iterable[str] = ()
) -> None:
    """Checks that a format keeps the guarantees.

    It must give the same samples and labels after the corpus has moved, from another kind of store,
    and when no key names the format. The task must then pass all of `check_task`.

    Args:
        name: The format's registered name.
        folder: A local folder with a small corpus in that format.
        task: The task to read it with, such as `audio_pretraining`.
        overrides: Strings of the form `KEY=VALUE`, as for `load_config`.

    Raises:
        AssertionError: The format fails a check.
    """
    subject = f'The format "{name}"'
    with failing_as(f"{subject} cannot be made"):
        FORMATS.buildable(name)
    keys = [f"task._name={task}", *([overrides] if isinstance(overrides, str) else overrides)]
    named = [*keys, f"task.format._name={name}"]
    with _copies(Path(folder)) as (first, moved, remote):
        expected = _epoch(first, named, 1, f"{subject} cannot read {folder}")
        trials = [
            (moved, named, "after the corpus has moved", _ELSEWHERE),
            (remote, named, "in another store", _ELSEWHERE),
        ]
        if not any(key.startswith("task.format.") for key in keys):
            advice = "Let recognises take only its own files, and list all that they should."
            trials.append((first, keys, "when no key names it", advice))
        for data, own, when, advice in trials:
            found = _epoch(data, own, 2, f"{subject} fails {when}")
            require_same(expected, found, f"{subject} gives other samples {when}", advice)
        check_task(task, [*named, f"task.data={json.dumps(first)}"])


@contextmanager
def _copies(folder: Path) -> Iterator[tuple[str, str, str]]:
    """At new addresses, of which no index is cached."""
    require(folder.is_dir(), f"{folder} is no folder. Give one that holds a small corpus.")
    memory, remote = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}/corpus"
    with tempfile.TemporaryDirectory() as scratch:
        first, moved = (str(shutil.copytree(folder, Path(scratch, n, "corpus"))) for n in "ab")
        for path in filter(Path.is_file, folder.rglob("*")):
            memory.pipe_file(f"{remote}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        try:
            yield first, moved, remote
        finally:
            memory.rm(remote.removesuffix("/corpus"), recursive=True)


def _epoch(data: str, keys: list[str], seed: int, failure: str) -> list[BatchRecord]:
    with global_generators_at(seed), failing_as(failure):
        cfg = load_config(None, [*keys, f"task.data={json.dumps(data)}"])
        task = setup_task(cfg)
        task.load_dataset(split := cfg.dataset.train_subset)
        with task.get_batch_iterator(task.dataset(split), **ALONE) as batches:
            return read(batches)
