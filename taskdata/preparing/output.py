"""Puts a set of files into a folder, so that no reader finds a part of the set."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from taskdata.errors import ConfigError, DataError, summarise
from taskdata.storage.locks import claim

_DRAFT = ".taskdata-draft"


@contextmanager
def drafting(folder: Path, own_files: str, keystone: str, force: bool) -> Iterator[Path]:
    """A folder to write in. Its files then replace all in `folder` that match `own_files`.

    Without `keystone` the others are of no use, so it is the first to go and the last to come.
    """
    is_new, draft = not folder.exists(), folder / _DRAFT
    lock = folder / f"{_DRAFT}.lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with claim(lock, 0):
            try:
                old = sorted(
                    path for path in folder.iterdir() if re.fullmatch(own_files, path.name)
                )
                if old and not force:
                    raise ConfigError(
                        f"{old[0]} exists. Pass --force to replace it, or choose another --out."
                    )
                shutil.rmtree(draft, ignore_errors=True)  # Of a run that was killed.
                draft.mkdir()
                yield draft
                _publish(draft, old, keystone)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                lock.unlink(missing_ok=True)
    except Timeout:
        raise ConfigError(f"Another command is writing to {folder}. Wait for it.") from None
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder}: {summarise(error)}. Choose another --out."
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # Only if nothing came of it.


def _publish(draft: Path, old: list[Path], keystone: str) -> None:
    new = sorted(draft.iterdir(), key=lambda path: path.name == keystone)
    for path in new:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    for path in sorted(old, key=lambda path: path.name != keystone):
        path.unlink()
    for path in new:
        path.rename(draft.parent / path.name)
