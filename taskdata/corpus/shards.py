"""One index over many shards. Each is scanned once, so a new or changed one costs only itself."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from taskdata.corpus.file_index import (
    FileKind,
    described,
    of_one_width,
    pack_labels,
    pack_names,
    with_progress,
)
from taskdata.corpus.file_list import FileList, names_in
from taskdata.corpus.index import Index, cached_index
from taskdata.errors import DataError, OutageError, summarise
from taskdata.storage.addresses import common_folders
from taskdata.storage.base import Entry, Pin
from taskdata.storage.local import times_of
from taskdata.storage.store import Store
from taskdata.system.threads import in_threads

_SCANS_AT_ONCE = 16
_SPLIT_FOLDERS = ("train", "valid", "val", "validation", "test")
_MOST_LISTS = 1000
_Pick = Callable[[], tuple[Sequence[int], dict[str, Any] | None]]
_List = TypeVar("_List", bound="ShardedList")


class Scan(NamedTuple):
    """The samples of one shard."""

    names: list[str]
    columns: dict[str, np.ndarray]
    labels: Sequence[str | None]
    other_files: Sequence[str] = ()
    facts: dict[str, Any] | None = None


class ShardedList(FileList, ABC):
    """Samples in the order of their shards. A sample's name leaves out the index's `folder`."""

    def __init__(self, store: Store, shards: Sequence[Entry], index: Index) -> None:
        super().__init__(store, store.root, index)
        self.shards = shards

    @staticmethod
    @abstractmethod
    def scan(store: Store, shard: Entry, kind: FileKind, columns: tuple[str | None, ...]) -> Scan:
        """Reads through a shard. `columns` are those of the samples and labels, if chosen."""

    @classmethod
    def of(
        cls: type[_List],
        store: Store,
        shards: Sequence[Entry],
        kind: FileKind,
        columns: tuple[str | None, ...],
    ) -> _List:
        def identity(shard: Entry) -> list[object]:
            return [store.identity(shard.name), store.version(shard), *columns, *kind.identity()]

        def scanned(shard: Entry) -> Path:
            def build(draft: Path) -> dict[str, Any]:
                try:
                    names, arrays, labels, others, facts = cls.scan(store, shard, kind, columns)
                except OSError as error:
                    raise DataError(
                        f"{shard.name}: {summarise(error)}. Make it readable."
                    ) from None
                other_files = [len(others), min(others, default="")]
                own = {"labels": labels, "other_files": other_files, "shared": facts or {}}
                own["lone_files"] = _without_samples(others, names)[:_MOST_LISTS]
                return {**pack_names(names), **arrays, **own, "columns": list(arrays)}

            return cached_index("shard", identity(shard), build).folder

        def build(draft: Path) -> dict[str, Any]:
            folders = in_threads(scanned, shards, min(_SCANS_AT_ONCE, len(shards)))
            label = f"indexing {kind.name}"
            return _joined(list(with_progress(folders, len(shards), label, "shard")))

        identities = [part for shard in shards for part in identity(shard)]
        return cls(store, shards, cached_index(kind.name, identities, build))

    def shard_of(self, number: int) -> Entry:
        return self.shards[self.index["shard"][number]]

    def local_path(self, number: int) -> None:
        return None

    def _pin(self, number: int) -> Pin | None:
        return Pin.of(self.shard_of(number)) if self.store.is_remote else None

    def _file_of(self, number: int) -> str:
        return self.shard_of(number).name

    def _has_indexed_version(self, number: int, entry: Entry) -> bool:
        shard = self.shard_of(number)
        return (entry.size, entry.version) == (shard.size, shard.version)

    def _indexed_times(self, number: int) -> Sequence[int]:
        return times_of(self.store, self.shard_of(number))

    def _is_whole_as_indexed(self, number: int, data: bytes) -> bool:
        checksums = self.index["crc" if "crc" in self.index else "content"]
        return zlib.crc32(data) == checksums.item(number)

    def lost_shard(self, number: int, error: BaseException) -> OutageError:
        if isinstance(error, OutageError):
            return error
        return OutageError(
            f"{self.shard_of(number).name}: {summarise(error)}. It was there when the run began. "
            "Put it back, and run again."
        )

    def picked(self: _List, identity: Sequence[object], pick: _Pick) -> _List:
        """The rows that `pick` gives, in its order, with what it gives for their own labels."""
        facts = self.index.facts

        def build(draft: Path) -> dict[str, Any]:
            rows, labels = pick()
            if labels is None:
                codes = self.index["label_codes"][rows] if facts["label_texts"] else ()
                labels = pack_labels(facts["label_texts"][code] for code in codes)
            columns = {name: self.index[name][rows] for name in facts["columns"]}
            return {
                **facts,
                **described([self.name(row) for row in rows], columns),
                **labels,
                "made_from": [str(self.index.folder), *facts["made_from"]],
            }

        index = cached_index("part", [self.index.folder, *identity], build)
        return type(self)(self.store, self.shards, index)


def _joined(folders: Sequence[Path]) -> dict[str, Any]:
    names: list[str] = []
    shared: dict[str, Any] = {}
    labels: list[str] = []
    others, lone_files, parts = [], [], []
    for number, index in enumerate(map(Index, folders)):
        others.append(index.facts["other_files"])
        lone_files += [(number, name) for name in index.facts["lone_files"]]
        own = list(names_in(index))
        shared = shared or (index.facts["shared"] if own else {})
        theirs = index.facts["shared"].get("class_names", [])
        labels += renamed(index.facts["labels"], theirs, shared.get("class_names", []))
        names += own
        part = {name: np.array(index[name]) for name in index.facts["columns"]}
        parts.append({**part, "shard": np.full(len(own), number)})
    headers = of_one_width([part["headers"] for part in parts])
    parts = [{**part, "headers": own} for part, own in zip(parts, headers, strict=True)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    folder = _wrapper(names) if names else ""
    example = min((example for count, example in others if count), default="")
    return {
        **shared,
        **described([n[len(folder) :] for n in names], columns, labels if any(labels) else ()),
        "columns": list(columns),
        "folder": folder,
        "other_files": [sum(count for count, _ in others), example],
        "lone_files": lone_files[:_MOST_LISTS],
        "made_from": list(map(str, folders)),
    }


def renamed(labels: Iterable[str | None], own: Sequence[str], usual: Sequence[str]) -> list[str]:
    """Labels by name, if they are numbers for other class names than the `usual` ones."""
    names = {str(number): name for number, name in enumerate(own)} if own != usual else {}
    return [names.get(label or "", label or "") for label in labels]


def _without_samples(others: Sequence[str], samples: Sequence[str]) -> list[str]:
    """Those that are not one sample's caption or annotation."""
    keys = {name.rpartition("/")[2].partition(".")[0] for name in samples}
    return [name for name in others if name.rpartition("/")[2].partition(".")[0] not in keys]


def _wrapper(names: Sequence[str]) -> str:
    """The folders that all files are in, as when a folder is packed by its name."""
    folders = common_folders(names)
    kept = next((n for n, name in enumerate(folders) if name in _SPLIT_FOLDERS), len(folders))
    return "".join(f"{name}/" for name in folders[:kept])
