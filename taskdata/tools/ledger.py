"""Which files taskdata wrote in an `--out`.

It is kept in the cache, so that the folder holds just what fairseq's tools would write. A lost
ledger loses no file: those that it would have vouched for are kept aside instead of deleted.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from taskdata import keys
from taskdata.system.cache_folder import cache_folder, close_files, make_private
from taskdata.system.files import write_atomically

FORMAT_VERSION = 1
#: By a file's name, the SHA-256s that it may have if it is ours. None if only its form says so.
Checksums = Mapping[str, Collection[str] | None]


def read_ledger(folder: Path) -> Checksums:
    with suppress(AttributeError, OSError, TypeError, ValueError):
        listed = json.loads(_path(folder).read_bytes())
        return {name: None if own is None else list(own) for name, own in listed.items()}
    return {}


def write_ledger(folder: Path, checksums: Checksums) -> None:
    with suppress(OSError):
        path = _path(folder)
        make_private(cache_folder())
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, json.dumps(checksums))
        close_files(path.parent)


def _path(folder: Path) -> Path:
    digest = keys.digest(str(os.geteuid()), os.fsencode(folder.resolve()))
    return cache_folder() / f"ledger-v{FORMAT_VERSION}-{digest}" / "sha256.json"
