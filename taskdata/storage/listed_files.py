"""The files that a manifest names, in a folder or in archives."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from taskdata.errors import DataError, hide_secrets
from taskdata.storage.addresses import below, is_absolute, scheme_of
from taskdata.storage.base import Entry
from taskdata.storage.file_index import FileKind, described
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import (
    MAX_FILES_COMPARED,
    broken_signature,
    inspect_files,
    signature,
)
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.path_lists import PathList
from taskdata.storage.shards import ShardedList
from taskdata.storage.store import Store

MAX_REMOTE_FILES_COMPARED = 2000


def index_listed(store: Store, listed: PathList, kind: FileKind) -> FileList:
    """The files that a manifest names, from `store`'s root."""
    root = store.root
    compared: list[Index] = []

    def entries(names: Iterable[str]) -> list[Entry]:
        def look_up(name: str) -> Entry:
            return (store.look_up(below(root, name)) or Entry(name, False))._replace(name=name)

        return list(store.each(look_up, names))

    def is_file(name: str) -> bool:
        entry = store.look_up(below(root, name))
        return entry is not None and not entry.is_folder

    def is_current(index: Index) -> bool:
        files = FileList(store, root, index)
        if len(files) > (MAX_REMOTE_FILES_COMPARED if store.is_remote else MAX_FILES_COMPARED):
            return index.facts.get("broken") == broken_signature(store, files.broken_addresses())
        compared.append(index)
        return index.facts["signature"] == signature(entries(files.names()))

    def build(draft: Path) -> dict[str, Any]:
        rows = listed.read(is_file)
        names, labels = rows.paths, rows.labels
        for url in (name for name in names if "://" in name):
            if is_absolute(url) and scheme_of(url) != scheme_of(root):
                raise DataError(
                    f"{listed.address} lists {hide_secrets(url)}, but data is {root}. "
                    "Point data at that URL's server."
                )
        files = entries(names)
        if not any(file.size for file in files):
            raise DataError(
                f"None of the files in {listed.address} exists, such as {below(root, names[0])}. "
                "Point data at the folder that its paths start from."
            )
        columns = inspect_files(store, root, files, kind)
        listed.require_whole_files(rows, columns["headers"])
        broken = itertools.compress(names, columns["is_broken"])
        return {
            **described(names, columns, labels or []),
            "signature": signature(files),
            "broken": broken_signature(store, (below(root, name) for name in broken)),
            "has_versions": all(file.version for file in files),
        }

    identity = [store.identity(root), *listed.identity(), *kind.identity()]
    index = cached_index(kind.name, identity, build, is_current)
    return FileList(
        store,
        root,
        index,
        any(index is other for other in compared) and index.facts["has_versions"],
    )


def pick_listed(files: ShardedList, listed: PathList) -> ShardedList:
    """The files that a manifest names, from archives."""

    def pick() -> tuple[list[int], Sequence[str]]:
        rows = {name: row for row, name in enumerate(files.names())}
        own = listed.read()
        names = [path.removeprefix(files.index.facts["folder"]) for path in own.paths]
        if missing := [name for name in names if name not in rows]:
            raise DataError(
                f"{listed.address} lists {len(missing):,} files that are not in {files.root}, "
                f"such as {missing[0]}. Its paths look like {files.name(0)}."
            )
        picked = [rows[name] for name in names]
        listed.require_whole_files(own, files.index["headers"][picked])
        return picked, own.labels or []

    return files.picked(listed.identity(), pick)
