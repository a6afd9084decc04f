"""The files that a manifest names, in a folder or in archives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.corpus.file_index import FileKind, described, pack_labels
from taskdata.corpus.file_list import FileList
from taskdata.corpus.folders import (
    MAX_FILES_COMPARED,
    MAX_REMOTE_FILES_COMPARED,
    broken_signature,
    inspect_files,
    is_sample_current,
    signature,
)
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.manifests import Rows
from taskdata.corpus.shards import ShardedList
from taskdata.errors import DataError
from taskdata.storage.addresses import below, is_absolute, scheme_of
from taskdata.storage.base import Entry
from taskdata.storage.store import Store


def index_listed(store: Store, root: str, rows: Rows, kind: FileKind) -> FileList:
    """The files that a manifest names, from `root`."""
    manifest = rows.manifest
    store = store.with_rows(manifest.signed_rows())
    compared: list[Index] = []

    def entries(names: Iterable[str]) -> list[Entry]:
        def look_up(name: str) -> Entry:
            return (store.look_up(below(root, name)) or Entry(name, False))._replace(name=name)

        return list(store.each(look_up, names))

    def is_file(name: str) -> bool:
        entry = store.look_for(below(root, name))
        return entry is not None and not entry.is_folder

    def is_current(index: Index) -> bool:
        files = FileList(store, root, index)
        if len(files) > (MAX_REMOTE_FILES_COMPARED if store.is_remote else MAX_FILES_COMPARED):
            return is_sample_current(files)
        compared.append(index)
        return index.facts["signature"] == signature(entries(files.names()))

    def build(draft: Path) -> dict[str, Any]:
        listed = rows.read(is_file)
        for url in (name for name in listed.paths if "://" in name):
            if is_absolute(url) and scheme_of(url) != scheme_of(root):
                raise DataError(
                    f"{manifest.address} lists {url}, but data is {root}. "
                    "Point data at that URL's server."
                )
        names = _with_extensions(listed.paths, kind, is_file)
        files = entries(names)
        if not any(file.size for file in files):
            raise DataError(
                f"None of the files in {manifest.address} exists, such as {below(root, names[0])}. "
                "Point data at the folder that its paths start from."
            )
        columns = inspect_files(store, root, files, kind)
        manifest.require_whole_files(listed, columns["headers"])
        broken = itertools.compress(names, columns["is_broken"])
        return {
            **described(names, columns, listed.labels or []),
            "lines": np.array(listed.lines, np.int64),
            "signature": signature(files),
            "broken": broken_signature(store, (below(root, name) for name in broken)),
            "has_versions": all(file.version for file in files),
        }

    identity = [store.identity(root), *rows.identity(), *kind.identity()]
    index = cached_index(kind.name, identity, build, is_current)
    was_compared = any(index is other for other in compared)
    return FileList(store, root, index, was_compared and index.facts["has_versions"])


def pick_listed(files: ShardedList, rows: Rows, kind: FileKind) -> ShardedList:
    """The files that a manifest names, from archives."""

    def pick() -> tuple[list[int], dict[str, Any]]:
        numbers = {name: number for number, name in enumerate(files.names())}
        listed = rows.read()
        paths = [path.removeprefix(files.index.facts["folder"]) for path in listed.paths]
        names = _with_extensions(paths, kind, numbers.__contains__)
        if missing := [name for name in names if name not in numbers]:
            raise DataError(
                f"{rows.manifest.address} lists {len(missing):,} files that are not in "
                f"{files.root}, such as {missing[0]}. Its paths look like {files.name(0)}."
            )
        picked = [numbers[name] for name in names]
        rows.manifest.require_whole_files(listed, files.index["headers"][picked])
        lines = np.array(listed.lines, np.int64)
        return picked, {**pack_labels(listed.labels or ()), "lines": lines}

    return files.picked(rows.identity(), pick)


def _with_extensions(
    names: Sequence[str], kind: FileKind, is_file: Callable[[str], bool]
) -> Sequence[str]:
    """Lists such as VOC's and Food-101's leave out the extension that all their files have."""
    if any(map(kind.has_extension, names)) or is_file(names[0]):
        return names
    endings = (spelt for own in sorted(kind.extensions) for spelt in (own, own.upper()))
    ending = next((own for own in endings if is_file(names[0] + own)), "")
    return [name + ending for name in names]
