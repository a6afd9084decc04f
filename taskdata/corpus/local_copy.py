"""A copy on this machine, for files that have to be memory-mapped."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from taskdata.corpus.index import Index, cached_index
from taskdata.errors import DataError
from taskdata.storage.store import Store

_CHUNK_BYTES = 1 << 23


def local_copy(store: Store, stem: str, suffixes: Sequence[str]) -> tuple[str, Index | None]:
    """The path that stands for `stem`, and its index if the files were fetched into the cache."""
    if path := store.local_path(stem):
        return path, None
    entries = {suffix: store.stat(stem + suffix) for suffix in suffixes}

    def build(draft: Path) -> dict[str, Any]:
        for suffix, entry in entries.items():
            if entry is None:
                raise DataError(f"{stem}{suffix} does not exist. Put it beside the other files.")
            shown = {"desc": f"fetching {suffix}", "delay": 2, "disable": None, "leave": False}
            with (
                store.open_entry(entry._replace(name=stem + suffix)) as source,
                open(draft / f"copy{suffix}", "wb") as file,
                tqdm.wrapattr(file, "write", entry.size, **shown) as target,  # type: ignore[call-overload]
            ):
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
        return {}

    identity = [store.identity(stem), *map(store.version, entries.values())]
    index = cached_index("copy", identity, build)
    return str(index.folder / "copy"), index
