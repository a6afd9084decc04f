"""One index over many shards. Each is scanned once, so a new or changed one costs only itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from taskdata.errors import DataError, OutageError, summarise
from taskdata.storage.addresses import common_folders
from taskdata.storage.base import Entry
from taskdata.storage.file_index import FileKind, described, pack_names, with_progress
from taskdata.storage.file_list import FileList
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.store import Store
from taskdata.storage.threads import in_threads

_SCANS_AT_ONCE = 16
_SPLIT_FOLDERS = ("train", "valid", "val", "validation", "test")
_Pick = Callable[[], tuple[list[int], Sequence[str] | None]]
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
                return {**pack_names(names), **arrays, **own, "columns": list(arrays)}

            return cached_index("shard", identity(shard), build).folder

        def build(draft: Path) -> dict[str, Any]:
            folders = in_threads(scanned, shards, min(_SCANS_AT_ONCE, len(shards)))
            label = f"indexing {kind.name}"
            return _joined(list(with_progress(folders, len(shards), label, "shard")), store, kind)

        identities = [part for shard in shards for part in identity(shard)]
        return cls(store, shards, cached_index(kind.name, identities, build))

    def shard_of(self, number: int) -> Entry:
        return self.shards[self.index["shard"][number]]

    def local_path(self, number: int) -> None:
        return None

    def lost_shard(self, number: int, error: BaseException) -> OutageError:
        return OutageError(
            f"{self.shard_of(number).name}: {summarise(error)}. It was there when the run began. "
            "Put it back, and run again."
        )

    def below_folder(self: _List, folder: str) -> _List:
        """The samples in one of the index's `top_folders`."""

        def pick() -> tuple[list[int], None]:
            return [n for n, name in enumerate(self.names()) if name.startswith(f"{folder}/")], None

        return self.picked([folder], pick, f"{folder}/")

    def picked(self: _List, identity: Sequence[object], pick: _Pick, folder: str = "") -> _List:
        """The rows that `pick` gives, in its order, with the labels that it gives, if any."""
        facts = self.index.facts

        def build(draft: Path) -> dict[str, Any]:
            rows, labels = pick()
            if labels is None and facts["labels_are_given"]:
                labels = [facts["label_texts"][code] for code in self.index["label_codes"][rows]]
            names = [self.name(row)[len(folder) :] for row in rows]
            return {
                **facts,
                **described(names, {c: self.index[c][rows] for c in facts["columns"]}, labels),
                "folder": facts["folder"] + folder,
                "made_from": [str(self.index.folder), *facts["made_from"]],
            }

        index = cached_index("part", [self.index.folder, *identity], build)
        return type(self)(self.store, self.shards, index)


def _joined(folders: Sequence[Path], store: Store, kind: FileKind) -> dict[str, Any]:
    names: list[str] = []
    shared: dict[str, Any] = {}
    labels, others, parts = [], [], []
    for number, index in enumerate(map(Index, folders)):
        others.append(index.facts["other_files"])
        if own := list(FileList(store, "", index).names()):
            names += own
            labels += index.facts["labels"]
            shared = shared or index.facts["shared"]
            part = {name: np.array(index[name]) for name in index.facts["columns"]}
            parts.append({**part, "shard": np.full(len(own), number)})
    example = min((example for count, example in others if count), default="")
    if not names:
        raise DataError(
            f"{store.root} holds no {kind.name} files ({', '.join(sorted(kind.extensions))})"
            f"{f', only others, such as {example}' if example else ''}. Check data."
        )
    if None in labels and any(labels):
        raise DataError(
            f"{store.root}: {names[labels.index(None)]} has no label, but other samples have. "
            "Give one to all or to none."
        )
    width = max(part["headers"].shape[1] for part in parts)
    for part in parts:
        if part["is_broken"].all():
            part["headers"] = np.zeros((len(part["shard"]), width), np.int64)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    folder = _wrapper(names)
    names = [name[len(folder) :] for name in names]
    return {
        **shared,
        **described(names, columns, labels if any(labels) else None),
        "columns": list(columns),
        "folder": folder,
        "top_folders": sorted({name.partition("/")[0] for name in names if "/" in name}),
        "other_files": [sum(count for count, _ in others), example],
        "made_from": list(map(str, folders)),
    }


def _wrapper(names: Sequence[str]) -> str:
    """The folders that all files are in, as when a folder is packed by its name."""
    folders = common_folders(names)
    kept = next((n for n, name in enumerate(folders) if name in _SPLIT_FOLDERS), len(folders))
    return "".join(f"{name}/" for name in folders[:kept])
