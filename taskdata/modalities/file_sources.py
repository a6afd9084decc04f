"""Finds a split's files: in a folder, in archives or tables, or by a manifest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from taskdata.config.schema import setting
from taskdata.errors import ConfigError, DataError, MissingSplitError
from taskdata.modalities.splits import (
    CorpusConfig,
    Split,
    find_split,
    open_data,
    shards_of_split,
    spellings_of,
    split_among,
)
from taskdata.storage.addresses import absolute, below, extension_of
from taskdata.storage.archives import ArchiveList
from taskdata.storage.base import Entry
from taskdata.storage.file_index import FileKind
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import index_folder
from taskdata.storage.listed_files import index_listed, pick_listed
from taskdata.storage.parquet import ParquetList
from taskdata.storage.path_lists import PathList
from taskdata.storage.patterns import find_shards
from taskdata.storage.shards import ShardedList
from taskdata.storage.store import Store

_SPLIT = "{split}"


@dataclass
class FileConfig(CorpusConfig):
    """The keys of a dataset with one file for each sample."""

    manifest: str | None = setting(
        None, "A list of paths from data, with labels. {split} in it stands for the split's name."
    )
    column: str | None = setting(None, "The column of the samples in Parquet, or in the manifest.")
    label_column: str | None = setting(None, 'The column of the labels, if not "label".')

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.column, self.label_column


def find_files(
    cfg: FileConfig, split: str, kind: FileKind, indexers: Mapping[str, Callable[[Split], FileList]]
) -> tuple[FileList, Split]:
    """`indexers` read this kind's own lists of files, by their extension."""
    store, loose = open_data(cfg), {*kind.extensions, *indexers}
    shards = find_shards(store, store.root, kind.extensions if cfg.manifest else loose)
    if cfg.manifest:
        listed, where = _find_manifest(cfg, split, store, kind)
        if shards:
            return pick_listed(_index_shards(store, shards, kind, (None, None)), listed), where
        return index_listed(store, listed, kind), where
    if shards:
        return _split_of_shards(cfg, split, store, shards, kind)
    where = find_split(cfg, split, list(indexers), store)
    if where.address != store.root and (shards := find_shards(store, where.address, loose)):
        return _index_shards(store, shards, kind, cfg.columns), where
    if any(cfg.columns):
        raise ConfigError(f"{where.address} has no columns. Remove column and label_column.")
    if where.is_folder:
        return index_folder(store, where.address, kind), where
    if not indexers or extension_of(where.address) in kind.extensions:
        raise DataError(
            f"{where.address} is one file. Point data at a folder of {kind.name} files, or at zip, "
            "tar or Parquet files. A list of paths goes in manifest."
        )
    return indexers.get(extension_of(where.address), next(iter(indexers.values())))(where), where


def _index_shards(
    store: Store, shards: list[Entry], kind: FileKind, columns: tuple[str | None, ...]
) -> ShardedList:
    cls = ParquetList if extension_of(shards[0].name) == ".parquet" else ArchiveList
    return cls.of(store, shards, kind, columns)


def _split_of_shards(
    cfg: FileConfig, split: str, store: Store, shards: list[Entry], kind: FileKind
) -> tuple[FileList, Split]:
    """By the shards' names if one is named for the train split, or else by the folders in them."""
    if named := shards_of_split(cfg, split, store, shards):
        return _index_shards(store, named[0], kind, cfg.columns), named[1]
    files = _index_shards(store, shards, kind, cfg.columns)
    folder, where = split_among(cfg, split, store, files.index.facts["top_folders"])
    return files if folder is None else files.below_folder(folder), where


def _find_manifest(
    cfg: FileConfig, split: str, store: Store, kind: FileKind
) -> tuple[PathList, Split]:
    """A relative path starts from the working folder, or else from `data`."""
    pattern, found = str(cfg.manifest), {}
    wanted = {cfg.train_split, split, cfg.valid_split} if _SPLIT in pattern else {cfg.train_split}
    for name in (spelling for own in wanted for spelling in spellings_of(own)):
        path = pattern.replace(_SPLIT, name)
        for own in map(store.at, dict.fromkeys([absolute(path), below(store.root, path)])):
            if name not in found and (entry := own.look_up(own.root)) and not entry.is_folder:
                found[name] = PathList(own, own.root, kind.extensions, cfg.columns)
    if not found.keys() & spellings_of(cfg.train_split):
        path = pattern.replace(_SPLIT, cfg.train_split)
        raise DataError(f"There is no {path}, here or in {store.root}. Check manifest.")
    try:
        chosen, where = split_among(cfg, split, store, found)
    except MissingSplitError as error:
        raise MissingSplitError(
            f"{error} Or put {_SPLIT} in manifest, with a file for it."
        ) from None
    return found[chosen or cfg.train_split], where
