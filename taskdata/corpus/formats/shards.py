"""The base of formats whose files hold their samples' bytes.

Each shard is scanned once, so a new or changed one costs only itself.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from taskdata.addresses import common_folders
from taskdata.corpus.arrays import NumbersWriter
from taskdata.corpus.columns import (
    Contents,
    Strings,
    ValueColumn,
    ValuesWriter,
    contents_of,
    prefixed,
)
from taskdata.corpus.file_cells import pack_files, widened
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import BaseFormat, Query
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.table import LABEL, SampleTable
from taskdata.errors import reading
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.memory import pieces
from taskdata.system.parallel import thread_map
from taskdata.system.progress import progress_bar

_SCANS_AT_ONCE = 16
_SPLIT_FOLDERS = ("train", "valid", "val", "validation", "test")


class _Scanned(NamedTuple):
    """What joining must know beforehand. The index is not kept: a process has only so many maps."""

    folder: Path
    rows: int
    header_width: int
    #: The first and the last of its paths, in their sorted order.
    extremes: list[str]


class ShardFormat(BaseFormat, ABC):
    #: It knows how to get a sample out of its shard.
    column_class: ClassVar[type[FileColumn]]

    @abstractmethod
    def scan(self, store: Store, shard: Entry, query: Query) -> tuple[Contents, Contents]:
        """What a `FilesWriter` and a `ValuesWriter` pack of a shard's samples and their labels.

        The first may have more facts, and the second the `class_names` of its numbers.
        """

    @abstractmethod
    def join_facts(self, shards: Sequence[Contents]) -> Contents:
        """The table's facts, from those of each shard's samples and whether it `has_bytes`."""

    def table(self, store: Store, shards: Sequence[Entry], query: Query) -> SampleTable:
        """All samples, in the order of their shards. A path leaves out the column's `folder`."""
        name, kind = query.sample.role, query.file_kind

        def identity(shard: Entry) -> list[object]:
            wanted = query.sample, query.label, *kind.identity(), *self.identity()
            return [store.identity(shard.name), store.version(shard), *wanted]

        def scanned(shard: Entry) -> _Scanned:
            def build(draft: Path) -> Contents:
                with reading(shard.name):
                    files, labels = self.scan(store, shard, query)
                extremes = [pick(Strings(files), default="") for pick in (min, max)]
                return {**pack_files(name, files), **prefixed(LABEL, labels), "extremes": extremes}

            index = cached_index("shard", identity(shard), build)
            rows, width = contents_of(index, name)["headers"].shape
            return _Scanned(index.folder, rows, width, index.facts["extremes"])

        def build(draft: Path) -> Contents:
            scanning = thread_map(scanned, shards, min(_SCANS_AT_ONCE, len(shards)))
            scans = list(progress_bar(f"indexing {kind.name}", len(shards), "shard", scanning))
            files, labels = _JoinedFiles(scans), _JoinedLabels()
            for scan in scans:
                index = Index(scan.folder)
                files.add(contents_of(index, name))
                labels.add(contents_of(index, LABEL))
            return {
                **pack_files(name, files.pack() | self.join_facts(files.facts)),
                **labels.pack(),
                "made_from": [str(scan.folder) for scan in scans],
            }

        index = cached_index(kind.name, [part for s in shards for part in identity(s)], build)
        column, address = self.column_class(store, store.root, index, name, shards), shards[0].name
        class_names = index.facts["class_names"]
        labels = ValueColumn.stored(index, LABEL, address, column.address, class_names)
        values = {LABEL: labels} if any(labels.texts) else {}
        return SampleTable(address, str(self), column, values)


def renamed(labels: Iterable[Any], stated: Sequence[str], usual: Sequence[str]) -> Iterable[Any]:
    """Labels by name, if they are numbers for other class names than the `usual` ones."""
    names = {str(number): name for number, name in enumerate(stated)} if stated != usual else {}
    return (names.get(label, label) for label in labels) if names else labels


class _JoinedFiles:
    """The shards' columns of files as one. They are added in the order of their `scans`."""

    def __init__(self, scans: Sequence[_Scanned]) -> None:
        self._firsts = list(itertools.accumulate((scan.rows for scan in scans), initial=0))
        self._width = max(scan.header_width for scan in scans)
        self._wrapper = _wrapper([path for scan in scans if scan.rows for path in scan.extremes])
        self.facts: list[Contents] = []
        self._writers: dict[str, NumbersWriter] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def add(self, shard: Contents) -> None:
        arrays = {name: value for name, value in shard.items() if isinstance(value, np.ndarray)}
        number, count = len(self.facts), len(shard["bytes"])
        facts = {name: value for name, value in shard.items() if name not in arrays}
        self.facts.append(facts | {"has_bytes": any(map(np.any, pieces(shard["bytes"])))})
        arrays["container"] = np.broadcast_to(np.int64(number), count)
        if not self._firsts[number]:  # A shard without rows may lack some arrays.
            self._writers = {k: NumbersWriter(value.dtype.char) for k, value in arrays.items()}
            self._shapes = {k: value.shape[1:] for k, value in arrays.items() if k != "text"}
            self._shapes["headers"] = (self._width,)
        text_start = len(self._writers["text"])
        skipped = self._wrapper.encode(errors="surrogatepass")
        changed = {
            "headers": widened(shard["headers"], self._width),
            "starts": (piece + text_start + len(skipped) for piece in pieces(shard["starts"])),
            "ends": (piece + text_start for piece in pieces(shard["ends"])),
        }
        for name, writer in self._writers.items() if count else ():
            for piece in changed.get(name) or [arrays[name]]:
                writer.extend(piece)

    def pack(self) -> Contents:
        joined = {name: writer.pack() for name, writer in self._writers.items()}
        rows = {k: joined[k].reshape(self._firsts[-1], *shape) for k, shape in self._shapes.items()}
        return {**joined, **rows, "folder": self._wrapper}


def _wrapper(paths: Sequence[str]) -> str:
    """The folders that all files are in, as when a folder is packed by its name."""
    folders = common_folders(paths or [""])
    kept = itertools.takewhile(lambda name: name not in _SPLIT_FOLDERS, folders)
    return "".join(f"{name}/" for name in kept)


class _JoinedLabels:
    """The shards' labels as one column, with the class names of the first that has rows."""

    def __init__(self) -> None:
        self._texts, self._codes = ValuesWriter(), NumbersWriter("i")
        self._usual: Sequence[str] | None = None

    def add(self, shard: Contents) -> None:
        stated = shard.get("class_names", [])
        if self._usual is None or (len(shard["codes"]) and not len(self._codes)):
            self._usual = stated
        names = renamed(Strings(shard), stated, self._usual)
        codes = np.fromiter(map(self._texts.code_of, names), np.int32)
        for piece in pieces(shard["codes"]):
            self._codes.extend(codes[piece])

    def pack(self) -> Contents:
        labels = self._texts.pack() | {"codes": self._codes.pack()}
        return {**prefixed(LABEL, labels), "class_names": self._usual}
