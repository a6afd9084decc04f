"""A corpus with one file for each sample: loose, in archives or Parquet, or by a manifest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from taskdata.corpus.archive_files import is_shard
from taskdata.corpus.config import FileConfig
from taskdata.corpus.file_contents import FileContents, file_contents, no_samples, openers
from taskdata.corpus.file_index import FileKind
from taskdata.corpus.file_list import FileList
from taskdata.corpus.folders import is_litter
from taskdata.corpus.formats.archives import ArchiveList
from taskdata.corpus.formats.parquet import ParquetList
from taskdata.corpus.index import Index
from taskdata.corpus.joined_files import JoinedList
from taskdata.corpus.labels import lists as label_lists
from taskdata.corpus.labels.classes import Classes, Labels, find_classes, number_labels
from taskdata.corpus.listed_files import index_listed, pick_listed
from taskdata.corpus.locations import Location, locate
from taskdata.corpus.loose_files import Survey, survey
from taskdata.corpus.manifests import SPLIT_MARK, find_rows
from taskdata.corpus.packed_files import Packed, groups_of, is_archive, look_inside
from taskdata.corpus.shards import ShardedList
from taskdata.corpus.splits.columns import SplitRows, split_rows
from taskdata.corpus.splits.subsets import Setting, Subsets
from taskdata.corpus.summary import Summary
from taskdata.errors import ConfigError, DataError, MissingSplitError, RefusedError
from taskdata.storage.addresses import common_folders, extension_of
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

#: Gives the files that one of fairseq's manifests lists.
ManifestReader = Callable[[Store, str], FileList]


class _Source(NamedTuple):
    files: FileList
    labels: Labels
    #: Where a held-out split has no class folders, its labels from lists.
    listed_labels: Callable[[Classes], Labels | None] = lambda classes: None


@dataclass
class _Found:
    sources: list[_Source] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)

    def add(self, source: _Source, format_name: str) -> None:
        if len(source.files):
            self.sources.append(source)
            self.summary.add(Summary(formats=[format_name]))


class FileSplit(NamedTuple):
    files: FileList
    #: Each file's label, unless none is in a class.
    labels: np.ndarray | None
    classes: Classes
    summary: Summary
    #: Whether the index of `files` has labels that the data gives, be they classes or not.
    has_given_labels: bool


class FileCorpus:
    def __init__(
        self, cfg: FileConfig, kind: FileKind, read_manifest: ManifestReader | None = None
    ) -> None:
        self._cfg, self._kind, self._read_manifest = cfg, kind, read_manifest
        self._locations = locate(cfg.data, cfg.storage)
        self.address = ", ".join(own.store.root for own in self._locations)

    @property
    def root(self) -> str:
        """The folder that all its files are below."""
        roots = [f"{own.root.rstrip('/')}/" for own in self._locations]
        return "/".join(common_folders(roots)) or "/"

    def open(self, subsets: Subsets, has_class_folders: bool) -> FileSplit:
        """All of a subset. `valid_fraction` is the caller's to apply."""
        contents = [cache(partial(self._contents, own, subsets)) for own in self._locations]
        for_training = subsets._replace(wanted=self._cfg.train_split)
        whole = self._find(for_training, contents)
        found = train = self._with_rows(whole, for_training, _Found([], replace(whole.summary)))
        if not subsets.is_train:
            found = self._with_rows(whole, subsets, self._find(subsets, contents))
        self._require(found, subsets)

        def labels_of(sources: Sequence[_Source]) -> list[Labels]:
            return [
                own.labels if own.labels.source or has_class_folders else _no_labels(own.files)
                for own in sources
            ]

        cfg, own = self._cfg, labels_of(found.sources)
        # Data that is only evaluated need not have a train split.
        is_first = subsets.is_train or not train.sources
        basis = own if is_first else labels_of(train.sources)
        classes = find_classes(basis, cfg.exact_labels, bool(cfg.label_column))
        labels = number_labels(own, classes, is_first)
        if labels is None and classes and not is_first:
            pairs = zip(found.sources, own, strict=True)
            listed = [source.listed_labels(classes) or labels for source, labels in pairs]
            labels = number_labels(listed, classes, is_train=False)
        lists = [source.files for source in found.sources]
        files = JoinedList(lists) if lists[1:] else lists[0]
        has_given = len(lists) == 1 and own[0].source is not None
        return FileSplit(files, labels, classes, found.summary, has_given)

    def _contents(self, location: Location, subsets: Subsets) -> FileContents:
        address, kind = location.store.root, self._kind
        is_container = is_shard(address) or (
            self._read_manifest and not kind.has_extension(address)
        )
        if location.is_one_file and not is_container and len(self._locations) == 1:
            raise DataError(
                f"{address} is one file. Point data at a folder of {kind.name} files, or at zip, "
                "tar or Parquet files. A list of paths goes in manifest."
            )
        return file_contents(location, kind, subsets, bool(self._read_manifest))

    def _require(self, found: _Found, subsets: Subsets) -> None:
        try:
            found.summary.require(self._cfg, subsets, self.address)
        except MissingSplitError as error:
            if self._cfg.manifest and SPLIT_MARK not in self._cfg.manifest:
                error.args = (f"{error} Or put {SPLIT_MARK} in manifest, with a file for it.",)
            raise
        if not found.sources:
            other = min((example for _, example in found.summary.other_files), default="")
            raise no_samples(self.address, self._kind, other)
        from_tables = {"Parquet", "a manifest"} & {*found.summary.formats}
        from_metadata = any(
            own.labels.source for own in found.sources if type(own.files) is FileList
        )
        has_columns = from_tables or from_metadata or self._label_field()[1]
        if any(self._cfg.columns) and subsets.is_train and not has_columns:
            raise ConfigError(f"{self.address} has no columns. Remove column and label_column.")

    def _find(self, subsets: Subsets, contents: Sequence[Callable[[], FileContents]]) -> _Found:
        found = _Found()
        for location, own in zip(self._locations, contents, strict=True):
            if self._cfg.manifest:
                self._add_listed(found, location, subsets, own)
            else:
                self._add_surveyed(found, location, subsets, own)
        return found

    def _with_rows(self, train: _Found, subsets: Subsets, found: _Found) -> _Found:
        """Adds to `found` what it has in `train`, whose tables may have a column of splits."""
        is_asked_for = any(own.setting.is_asked_for for own in self._locations)
        for source in train.sources:
            table, rows = source.files, None
            if isinstance(table, ParquetList) and not self._cfg.manifest:
                setting = Setting(table.shards[0].name, is_asked_for=is_asked_for)
                rows = split_rows([table.index.folder], table.cells_of, subsets, setting)
            if rows is None or not isinstance(table, ParquetList):
                found.sources += [source] if subsets.is_train else []
                continue
            found.summary.add(rows.summary)
            found.add(_some_rows(table, source.labels, rows), "Parquet")
        if train.sources and not found.sources and subsets.is_train:
            found.summary.found = []
        return found

    def _add_surveyed(
        self,
        found: _Found,
        location: Location,
        subsets: Subsets,
        contents: Callable[[], FileContents],
    ) -> None:
        surveyed = survey(location, subsets, self._kind, contents)
        found.summary.add(surveyed.summary)
        if len(surveyed.files):
            found.add(self._loose(location, surveyed), "files")
        for group in groups_of(surveyed.packed, _format_of):
            entries = [own.located(location) for own in group]
            if is_archive(group[0].path):
                files = ArchiveList.of(location.store, entries, self._kind, self._label_field())
                found.add(*self._archived(found, location, files, group, subsets, surveyed.lists))
            elif _format_of(group[0].path) == "Parquet":
                table = ParquetList.of(location.store, entries, self._kind, self._cfg.columns)
                by_folder = Labels([own.class_path for own in group], table.index["shard"])
                found.add(_Source(table, _given_labels(table) or by_folder), "Parquet")
            else:
                assert self._read_manifest
                for entry in entries:
                    listed = self._read_manifest(location.store, entry.name)
                    found.add(_Source(listed, _no_labels(listed)), "fairseq's manifest")

    def _label_field(self) -> tuple[None, str | None]:
        """An archive has no columns, but `label_column` may pick among its `.cls` files."""
        name = self._cfg.label_column
        return None, name if name and extension_of(name) == ".cls" else None

    def _loose(self, location: Location, surveyed: Survey) -> _Source:
        files, kind = surveyed.files, self._kind
        column = self._cfg.label_column
        given = label_lists.from_metadata(location, files, surveyed.metadata, kind, column)
        listed = partial(label_lists.from_held_out_lists, location, files, surveyed.lists, kind)
        return _Source(files, given or _class_paths(files.index), listed)

    def _archived(
        self,
        found: _Found,
        location: Location,
        files: ArchiveList,
        group: Sequence[Packed],
        subsets: Subsets,
        lists: list[str],
    ) -> tuple[_Source, str]:
        inside = look_inside(location, files, group, subsets, lists=openers(location, lists))
        found.summary.add(inside.summary)
        if not len(files) and subsets.is_train:  # So that the error is that they hold no samples.
            others = [files.index.facts["other_files"]]
            found.summary.add(Summary(subsets.names, other_files=others))
        if len(inside.rows) < len(files):
            files = files.picked([inside.index.folder], lambda: (inside.rows.tolist(), None))
        files.split_folder = inside.index.facts["split_folder"]
        source = _Source(files, _given_labels(files) or _class_paths(inside.index))
        return source, extension_of(group[0].path)[1:]

    def _add_listed(
        self,
        found: _Found,
        location: Location,
        subsets: Subsets,
        contents: Callable[[], FileContents],
    ) -> None:
        rows, summary = find_rows(self._cfg, location, subsets, self._kind)
        found.summary.add(summary)
        store = location.store
        shards = self._only_shards(location, contents) if rows else []
        for own in rows:
            if shards:
                cls = ArchiveList if is_archive(shards[0].name) else ParquetList
                files: FileList = pick_listed(
                    cls.of(store, shards, self._kind, (None, None)), own, self._kind
                )
            else:
                files = index_listed(store, location.root, own, self._kind)
            facts, address = files.index.facts, own.manifest.address
            labels = _no_labels(files)
            if facts["label_texts"]:
                place_of = partial(_line_of, address, files.index)
                labels = Labels(facts["label_texts"], files.index["label_codes"], address, place_of)
            found.add(_Source(files, labels), "a manifest")

    def _only_shards(self, location: Location, contents: Callable[[], FileContents]) -> list[Entry]:
        """The archives or tables that a manifest picks from, if the data is nothing else."""
        if location.matched is None and not _has_only_shards(location, self._kind):
            return []
        own = contents()
        shards = [path for path in own.containers if is_shard(path) and not own.samples]
        if len(set(map(_format_of, shards))) > 1:
            raise DataError(
                f"{self.address} has shards of two formats. For a manifest, pick one with a "
                f"pattern, such as *{extension_of(shards[0])}."
            )
        return [Packed(path, "", "", own.containers[path]).located(location) for path in shards]


def _has_only_shards(location: Location, kind: FileKind) -> bool:
    """It stops at the first loose sample or folder, so that a large folder costs nothing."""
    has_shards = False
    try:
        for entry in location.store.list(location.root) if location.is_listed else ():
            if is_litter(entry.name):
                continue
            if entry.is_folder and entry.name == "data":  # As on the Hugging Face hub.
                return _has_only_shards(replace(location, root=location.address("data")), kind)
            if entry.is_folder or kind.has_extension(entry.name):
                return False
            has_shards |= is_shard(entry.name)
    except (OSError, RefusedError):  # A manifest needs no listing.
        return False
    return has_shards


def _format_of(path: str) -> str:
    if not is_shard(path):
        return "manifest"
    return "Parquet" if extension_of(path) == ".parquet" else "archive"


def _line_of(address: str, index: Index, row: int) -> str:
    return f"{address}:{index['lines'][row]}"


def _some_rows(table: ParquetList, labels: Labels, rows: SplitRows) -> _Source:
    numbers = np.flatnonzero(rows.mask())
    files = table.picked(rows.identity, lambda: (numbers.tolist(), None))
    return _Source(files, labels._replace(codes=labels.codes[numbers], place_of=files.address))


def _class_paths(index: Index) -> Labels:
    return Labels(index.facts["label_texts"], index["label_codes"])


def _given_labels(files: ShardedList) -> Labels | None:
    facts = files.index.facts
    if not any(facts["label_texts"]):
        return None
    codes, names = files.index["label_codes"], facts.get("class_names", ())
    return Labels(facts["label_texts"], codes, files.shards[0].name, files.address, names)


def _no_labels(files: FileList) -> Labels:
    return Labels(["//"], np.broadcast_to(np.int32(0), len(files)))
