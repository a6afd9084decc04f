"""Puts a set of files into a folder, so that no reader finds a part of the set.

A ledger says which files taskdata wrote there. It is kept in the cache, so that the folder holds
just what fairseq's tools would write. A lost ledger loses no file: those that it would have vouched
for are kept aside instead of deleted.
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from taskdata import keys
from taskdata.errors import ConfigError, DataError, summarise
from taskdata.system.cache_folder import cache_folder, close_files, make_private
from taskdata.system.files import in_the_way, keep_aside, sha256_of, sync, write_atomically
from taskdata.system.locks import claim

_DRAFT = ".taskdata-draft"
_LEDGER_VERSION = 1
#: By a file's name, the SHA-256s that it may have if it is ours. None if only its form says so.
Checksums = Mapping[str, Collection[str] | None]


class FileSet(NamedTuple):
    """What one command writes."""

    #: A pattern for the names that a reader takes for part of the set.
    names: str
    #: Without this file the others are of no use, so it is the first to go and the last to come.
    keystone: str
    #: The set's files in a folder whose ledger does not have them.
    recognise: Callable[[Path], Checksums]
    #: A pattern for the names under which a user's own file may stay beside the set.
    may_be_users: str = ""


class ExistingFiles(NamedTuple):
    """The files of a set that are in a folder already."""

    ours: Checksums
    users: list[str]


def find_existing(folder: Path, files: FileSet) -> ExistingFiles:
    names = os.listdir(folder) if folder.is_dir() else []
    names = sorted(name for name in names if re.fullmatch(files.names, name))

    def as_in(known: Checksums) -> Checksums:
        paths = (folder / name for name in names if name in known and (folder / name).is_file())
        return {
            path.name: checksums
            for path in paths
            if (checksums := known[path.name]) is None or sha256_of(path) in checksums
        }

    ours = as_in(_read_ledger(folder))
    if names and files.keystone not in ours:
        ours = {**as_in(files.recognise(folder)), **ours}
    return ExistingFiles(ours, [name for name in names if name not in ours])


@contextmanager
def staging_folder(folder: Path, files: FileSet, force: bool) -> Iterator[Path]:
    """A folder to write in. Its files then replace those of the set that taskdata wrote before."""
    is_new, draft = not folder.exists(), folder / _DRAFT
    lock = folder / f"{_DRAFT}.lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with claim(lock, 0):
            try:
                _replaceable(folder, files, force)
                shutil.rmtree(draft, ignore_errors=True)  # Of a run that was killed.
                draft.mkdir()
                yield draft
                # Asked again, since the work may have taken hours.
                _publish(draft, files, _replaceable(folder, files, force))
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


def _replaceable(folder: Path, files: FileSet, force: bool) -> ExistingFiles:
    existing = find_existing(folder, files)
    for name in existing.users:
        if not re.fullmatch(files.may_be_users, name):
            raise in_the_way(folder / name, "--out")
    if existing.ours and not force:
        raise ConfigError(
            f"{folder / min(existing.ours)} exists. Pass --force to replace it, or choose another "
            "--out."
        )
    return existing


def _publish(draft: Path, files: FileSet, existing: ExistingFiles) -> None:
    folder, new = draft.parent, {}
    for path in sorted(draft.iterdir(), key=lambda path: path.name == files.keystone):
        if path.name not in existing.users:
            sync(path)
            new[path.name] = [sha256_of(path)]
        elif not _is_same(path, folder / path.name):
            raise in_the_way(folder / path.name, "--out")
    ledger = _read_ledger(folder)
    others = {name: sums for name, sums in ledger.items() if not re.fullmatch(files.names, name)}
    # Wherever a kill comes, the ledger knows each file that is there, be it old or new.
    both: dict[str, Collection[str] | None] = {**new}
    for name, checksums in existing.ours.items():
        both[name] = None if checksums is None else [*checksums, *new.get(name, ())]
    _write_ledger(folder, {**others, **both})
    for name in sorted(existing.ours, key=lambda name: name != files.keystone):
        if existing.ours[name] is None and not _is_same(draft / name, folder / name):
            keep_aside(folder / name)
        else:
            (folder / name).unlink()
    for name in new:
        (draft / name).rename(folder / name)
    _write_ledger(folder, {**others, **new})


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _read_ledger(folder: Path) -> Checksums:
    with suppress(AttributeError, OSError, TypeError, ValueError):
        listed = json.loads(_ledger_path(folder).read_bytes())
        return {name: None if sums is None else list(sums) for name, sums in listed.items()}
    return {}


def _write_ledger(folder: Path, checksums: Checksums) -> None:
    with suppress(OSError):
        path = _ledger_path(folder)
        make_private(cache_folder())
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, json.dumps(checksums))
        close_files(path.parent)


def _ledger_path(folder: Path) -> Path:
    digest = keys.digest(str(os.geteuid()), os.fsencode(folder.resolve()))
    return cache_folder() / f"ledger-v{_LEDGER_VERSION}-{digest}" / "sha256.json"
