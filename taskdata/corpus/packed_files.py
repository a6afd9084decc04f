"""A split's samples in archives and Parquet. An archive may have splits and classes inside."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata.corpus.archive_files import read_member, require_seekable
from taskdata.corpus.file_index import pack_labels
from taskdata.corpus.formats.archives import ArchiveList
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location, stat
from taskdata.corpus.splits.layout import SplitPart
from taskdata.corpus.splits.lists import Lists, lists_among, split_by_lists
from taskdata.corpus.splits.names import SPELLINGS, SPLIT_OF_WORD, TRAIN, VALID
from taskdata.corpus.splits.subsets import EVERYTHING, Selection, Setting, Subsets, select
from taskdata.corpus.summary import Summary
from taskdata.errors import DataError
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry


class Packed(NamedTuple):
    """A file of many samples, in a split."""

    path: str
    class_path: str
    #: For an archive that may hold any split, where it stands. Empty if all of it is wanted.
    place: str = ""
    entry: Entry | None = None

    def located(self, location: Location) -> Entry:
        """Its entry as it is now, named by its address."""
        address = location.address(self.path)
        require_seekable(address)
        if (entry := self.entry or stat(location.store, address)) is None:
            raise DataError(f"{address} has gone. Put it back, or remove its link.")
        return entry._replace(name=address)


def is_archive(path: str) -> bool:
    return extension_of(path) in (".zip", ".tar")


def packed_parts(selection: Selection, subsets: Subsets, paths: Iterable[str]) -> list[Packed]:
    """Those of `paths` that are wanted, and the archives that have to be looked into."""
    chosen, trained_on = selection.files(), {}
    is_by_rule = [name in SPLIT_OF_WORD for name in subsets.names]
    by_rule = {
        file
        for name in itertools.compress(subsets.names, is_by_rule)
        for part in selection.chosen.get(name, ())
        for file in part.files
    }
    wants_more = any(is_by_rule) or selection.chosen.keys() != {*subsets.names}
    for part in selection.parts if wants_more else ():
        trained_on.update(dict.fromkeys(part.files if part.split == TRAIN else (), part))
    found, wants_train = [], TRAIN in map(SPLIT_OF_WORD.get, subsets.names)
    for path in paths:
        is_passed_over = wants_train and path not in chosen
        is_open = path in trained_on and is_archive(path) and not is_passed_over
        if is_open and (path in by_rule or path not in chosen):
            part = trained_on[path]
            place = "in_train" if part.is_named else "top"
            found.append(Packed(path, part.class_path(path), place))
        elif path in chosen:
            found.append(Packed(path, chosen[path].class_path(path)))
    return found


def unopened(packed: Iterable[Packed]) -> set[str]:
    return {own.path for own in packed if own.place}


def split_folder(selection: Selection, subsets: Subsets, wrapper: str = "") -> str:
    """The wanted split's folder, if it is at the top under just that name."""
    names = SPELLINGS[VALID] if subsets.wanted == VALID else [subsets.wanted.rstrip("/")]
    paths = {part.path for parts in selection.chosen.values() for part in parts if part.is_named}
    return next((f"{name}/" for name in names if f"{wrapper}{name}/" in paths), "")


@dataclass(frozen=True)
class Inside:
    """Which files of some archives are in a split. The labels of `index` are their class paths."""

    index: Index

    @property
    def rows(self) -> np.ndarray:
        return self.index["rows"]

    @property
    def summary(self) -> Summary:
        return Summary(**self.index.facts["summary"])


def look_inside(
    location: Location,
    files: ArchiveList,
    packed: Sequence[Packed],
    subsets: Subsets,
    sort: Callable[[list[str]], list[str]] | None = None,
    sorted_by: str = "",
    lists: Lists | None = None,
) -> Inside:
    """Each file is a sample, unless `sort` picks those that hold many. `lists` stand beside."""
    place, lists = packed[0].place, lists or {}
    setting = location.setting._replace(name="", split=None)
    if len(packed) == 1:
        setting = setting._replace(address=files.shards[0].name)
    if place == "in_train":
        setting = setting._replace(place="in_train", is_asked_for=True)
    elif not place:
        # All of it is wanted, but for what it holds out itself from training.
        is_whole = not subsets.is_train or EVERYTHING in subsets.names
        subsets = Subsets(EVERYTHING, EVERYTHING) if is_whole else Subsets(TRAIN, TRAIN)
        setting = Setting(setting.address, "in_train", is_asked_for=True)

    def build(draft: Path) -> dict[str, Any]:
        wrapper = files.index.facts["folder"]
        names = [wrapper + name for name in files.names()]
        paths = list(dict.fromkeys(sort(names) if sort else names))
        kind = {extension_of(path) for path in paths}

        def is_sample(path: str) -> bool:
            return sort is None and extension_of(path) in kind

        every_list = {**lists, **_lists_inside(files, names)}
        refine = partial(
            split_by_lists, lists=every_list, is_sample=is_sample, address=setting.address
        )
        selection = select(paths, subsets, setting, is_sample, refine)
        chosen = selection.files()
        rows = [row for row, name in enumerate(names) if name in chosen]
        shards = files.index["shard"][rows].tolist()
        class_paths = (
            _class_path(packed[shard], chosen[names[row]], names[row])
            for row, shard in zip(rows, shards, strict=True)
        )
        others = sorted({*names} - {*paths}) if rows else []
        summary = Summary.of(selection, packed[0].path if len(packed) == 1 else "", (), others)
        summary.found = summary.found if place else []
        summary.parts = [] if len(rows) == len(names) else summary.parts
        if rows and files.index.facts["other_files"][0]:
            summary.other_files.append(files.index.facts["other_files"])
        return {
            **pack_labels(class_paths),
            "rows": np.array(rows, np.int64),
            "split_folder": split_folder(selection, subsets, wrapper) if place == "top" else "",
            "summary": asdict(summary),
        }

    store = location.store
    versions = [store.version(stat(store, location.address(path))) for path in lists]
    about = [own[:2] for own in packed], setting._replace(address=""), subsets, *lists, *versions
    return Inside(cached_index("inside", [files.index.folder, place, sorted_by, *about], build))


def groups_of(packed: Sequence[Packed], key: Callable[[str], object]) -> Iterator[list[Packed]]:
    """Those that can share an index: with one `key` for their paths, and in one place."""
    groups: dict[object, list[Packed]] = {}
    for own in packed:
        groups.setdefault((key(own.path), own.place), []).append(own)
    return iter(groups.values())


def _lists_inside(files: ArchiveList, samples: Sequence[str]) -> Lists:
    def opened(shard: int, name: str) -> io.BytesIO:
        return io.BytesIO(read_member(files.store, files.shards[shard], name))

    shards = {name: shard for shard, name in files.index.facts["lone_files"]}
    return {name: partial(opened, shards[name], name) for name in lists_among(shards, samples)}


def _class_path(archive: Packed, part: SplitPart, name: str) -> str:
    """The folders around the archive go on with those in it."""
    above, below = archive.class_path.split("//", 1)
    inner_above, inner_below = part.class_path(name).split("//", 1)
    if part.is_named:
        return f"{'/'.join(filter(None, [above, below.strip('/'), inner_above]))}//{inner_below}"
    # ImageNet has a tar for each class, whose files are named after it.
    stem = archive.path.rpartition("/")[2].rpartition(".")[0]
    is_class = "/" not in name and not stem.isdigit() and re.match(rf"{re.escape(stem)}[\W_]", name)
    return f"{above}//{below}{f'{stem}/' if is_class else inner_below}"
