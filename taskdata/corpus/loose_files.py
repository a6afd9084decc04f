"""The index of a split's loose files in one location. It also keeps what else the split has there.

A large folder is so listed once, and later starts only ask whether its folders have changed.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from taskdata import keys
from taskdata.corpus import folders
from taskdata.corpus.file_contents import FileContents, openers, require_samples
from taskdata.corpus.file_index import FileKind, described
from taskdata.corpus.file_list import FileList, names_in
from taskdata.corpus.folders import broken_signature, inspect_files, is_sample_current, signature
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.packed_files import Packed, packed_parts, split_folder, unopened
from taskdata.corpus.splits.lists import split_by_lists
from taskdata.corpus.splits.subsets import Subsets, select
from taskdata.corpus.summary import Summary
from taskdata.storage.base import Entry

_METADATA = ("metadata.csv", "metadata.jsonl")


class Survey(NamedTuple):
    """A split in one location. The labels of `files` are their class paths."""

    files: FileList
    packed: list[Packed]
    #: The paths of lists that may give splits or labels, and of Hugging Face's metadata files.
    lists: list[str]
    metadata: list[str]
    summary: Summary


class _Listed(NamedTuple):
    files: list[Entry]
    class_paths: list[str]
    facts: dict[str, Any]


def survey(
    location: Location, subsets: Subsets, kind: FileKind, contents: Callable[[], FileContents]
) -> Survey:
    store, root = location.store, location.root
    listed = cache(lambda: _list(contents(), subsets, kind))

    def is_current(index: Index) -> bool:
        if not _is_unchanged(location, index):
            return index.facts["signatures"] == _signatures(listed())
        if len(index["bytes"]) > folders.MAX_FILES_COMPARED:
            return is_sample_current(FileList(store, root, index))
        entries = (store.look_up(location.address(name)) for name in names_in(index))
        files = [
            (entry or Entry(name, False))._replace(name=name)
            for name, entry in zip(names_in(index), entries, strict=True)
        ]
        return index.facts["signatures"][0] == signature(files)

    def build(draft: Path) -> dict[str, Any]:
        files, class_paths, facts = listed()
        names, columns = [file.name for file in files], inspect_files(store, root, files, kind)
        broken = itertools.compress(names, columns["is_broken"])
        return {
            **described(names, columns, class_paths),
            "signatures": _signatures(listed()),
            "broken": broken_signature(store, map(location.address, broken)),
            "has_versions": all(file.version for file in files),
            "survey": facts,
            "watched": _watched(contents()),
        }

    setting = location.setting._replace(address="")
    identity = [store.identity(store.root), setting, subsets, *kind.identity()]
    index = cached_index(kind.name, identity, build, is_current)
    was_listed = listed.cache_info().currsize > 0
    facts = listed().facts if was_listed else index.facts["survey"]
    was_compared = was_listed or len(index["bytes"]) <= folders.MAX_FILES_COMPARED
    files = FileList(store, root, index, was_compared and index.facts["has_versions"])
    files.split_folder = facts["split_folder"]
    entries = contents().containers if was_listed else {}
    packed = [Packed(*own)._replace(entry=entries.get(own[0])) for own in facts["packed"]]
    return Survey(files, packed, facts["lists"], facts["metadata"], Summary(**facts["summary"]))


def _list(contents: FileContents, subsets: Subsets, kind: FileKind) -> _Listed:
    require_samples(contents, kind)
    location, samples, lists = contents.location, contents.samples, list(contents.lists())

    def is_sample(path: str) -> bool:
        return path in samples or kind.has_extension(path) or path in loose_names

    loose_names = {path.rpartition("/")[2] for path in samples if not kind.has_extension(path)}
    refine = partial(
        split_by_lists,
        lists=openers(location, lists),
        is_sample=is_sample,
        address=location.setting.address,
    )
    selection = select(contents.paths, subsets, location.setting, is_sample, refine)
    chosen = selection.files()
    files = [entry for path, entry in samples.items() if path in chosen]
    packed = packed_parts(selection, subsets, contents.containers)
    others = selection.others_near(contents.others, subsets)
    summary = Summary.of(selection, location.label, unopened(packed), others)
    folders_of_files = {file.name[: file.name.rfind("/") + 1] for file in files}
    metadata = [
        path
        for path in contents.others
        if path.rpartition("/")[2] in _METADATA
        and any(own.startswith(path[: path.rfind("/") + 1]) for own in folders_of_files)
    ]
    facts = {
        "packed": [list(own) for own in packed],
        "lists": lists,
        "metadata": metadata,
        "split_folder": split_folder(selection, subsets),
        "summary": asdict(summary),
    }
    return _Listed(files, [chosen[file.name].class_path(file.name) for file in files], facts)


def _signatures(listed: _Listed) -> list[str]:
    return [signature(listed.files), keys.digest(json.dumps(listed.class_paths))]


def _watched(contents: FileContents) -> list[tuple[str, str]]:
    """What says whether a large folder has changed. A small one is listed at each start."""
    if len(contents.samples) + len(contents.others) <= folders.MAX_FILES_COMPARED:
        return []
    entries = [*contents.folders, *contents.lists().values()] if contents.folders else []
    return [(entry.name, entry.version) for entry in entries]


def _is_unchanged(location: Location, index: Index) -> bool:
    watched = index.facts["watched"]
    if not watched or not all(version for _, version in watched):
        return False
    entries = ((location.store.look_up(location.address(path)), was) for path, was in watched)
    return all(entry and entry.version == was for entry, was in entries)
