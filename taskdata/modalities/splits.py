"""Finds a split in the data, and holds out a validation share where there is none."""

from __future__ import annotations

import logging
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.config.groups import StorageConfig
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, MissingSplitError, summarise
from taskdata.storage.addresses import child, common_folders
from taskdata.storage.base import Entry
from taskdata.storage.store import Store, open_storage

logger = logging.getLogger(__name__)

_SPELLINGS = {"valid": ("valid", "val", "validation")}
_OTHER_SPLITS = (*_SPELLINGS["valid"], "test")
_WHOLE_FOLDER = "."


@dataclass
class CorpusConfig(ComponentConfig):
    data: str | None = setting(None, "Where the data is.")
    valid_fraction: float = setting(
        0.0, "For data with no validation split: the share to hold out.", at_least=0, below=1
    )
    train_subset: str | None = setting(
        None, 'Overrides dataset.train_subset for this data. "." is all of the folder.'
    )
    valid_subset: str | None = setting(None, "Overrides dataset.valid_subset for this data.")
    storage: StorageConfig | None = setting(None, "Replaces the storage group for this data.")

    @property
    def train_split(self) -> str:
        return self.train_subset or "train"

    @property
    def valid_split(self) -> str:
        return self.valid_subset or "valid"


@dataclass(frozen=True)
class Split:
    """A file or folder, and which side of `valid_fraction` is wanted from it."""

    storage: Store
    address: str
    is_folder: bool
    valid_fraction: float = 0.0
    held_out: bool = False
    doubts: tuple[str, ...] = ()

    def voice_doubts(self) -> None:
        for doubt in () if self.held_out else self.doubts:
            logger.warning("%s", doubt)

    def select(self, labels: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Which samples are in this split, or None for all.

        A sample's side follows from its label alone, not from the seed or the other samples.
        """
        if not self.valid_fraction:
            return None
        chances = keys.uniform(keys.derive_each(0, labels()), 1, "hold out")[:, 0]
        if len(chances) < 2:
            raise DataError(f"{self.address} has too few samples to share. Set valid_fraction=0.")
        held = chances < self.valid_fraction
        held[chances.argmin()], held[chances.argmax()] = True, False  # Neither side is empty.
        return held == self.held_out


def labels_of(names: Iterable[str]) -> np.ndarray:
    return np.fromiter((zlib.crc32(os.fsencode(name)) for name in names), np.uint64)


def spellings_of(split: str) -> Sequence[str]:
    return _SPELLINGS.get(split, [split])


def open_data(cfg: CorpusConfig) -> Store:
    if not cfg.data:
        raise ConfigError("data is not set. Point it at the files.")
    return open_storage(cfg.data, cfg.storage)


def find_split(
    cfg: CorpusConfig, split: str, suffixes: Sequence[str], store: Store | None = None
) -> Split:
    """`SPLIT` plus one of `suffixes`, or the folder `SPLIT`, in `data`; else `data` is `train`."""
    storage = store or open_data(cfg)
    data = storage.root

    def named(name: str) -> str | None:
        if entry is not None and not entry.is_folder:
            return None
        stems = [child(data, spelling) for spelling in spellings_of(name)]
        files = filter(storage.is_file, (stem + suffix for suffix in suffixes for stem in stems))
        return next(files, None) or next(filter(storage.is_folder, stems), None)

    def folders() -> list[str]:
        return [entry.name for entry in storage.list(data) if entry.is_folder]

    try:
        entry = storage.stat(data)
        # A web server may have the files of a folder that it does not list.
        if entry is None and not (storage.is_remote and named(cfg.train_split)):
            raise DataError(f"{data} does not exist. Check the path in data.")
        return _find(cfg, split, _Layout(storage, named, storage.is_folder, folders))
    except MissingSplitError:
        raise
    except OSError as error:
        raise DataError(f"{data}: {summarise(error)}. Check the path in data.") from error


def split_among(
    cfg: CorpusConfig, split: str, storage: Store, folders: Collection[str]
) -> tuple[str | None, Split]:
    """`find_split` for data whose parts have these names. None stands for all of the data."""
    addresses = {name: f"{storage.root}/{name}" for name in folders}

    def named(name: str) -> str | None:
        return next((addresses[own] for own in spellings_of(name) if own in addresses), None)

    where = _find(cfg, split, _Layout(storage, named, lambda address: True, lambda: folders))
    return next((name for name in folders if addresses[name] == where.address), None), where


def shards_of_split(
    cfg: CorpusConfig, split: str, storage: Store, shards: Sequence[Entry]
) -> tuple[list[Entry], Split] | None:
    """Those named as train-0001.tar is. None if their names do not tell the splits apart."""
    known = {cfg.train_split, split, cfg.valid_split, "train", *_OTHER_SPLITS}
    words = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    named = re.compile(rf"(?<![^\W_])({words})(?![^\W\d_])")
    common = len("/".join(common_folders([shard.name for shard in shards])))
    groups: dict[str, list[Entry]] = {}
    for shard in shards:
        found = named.search(shard.name[common:])
        groups.setdefault(found[1] if found else shard.name.rpartition("/")[2], []).append(shard)
    if not groups.keys() & spellings_of(cfg.train_split):
        others = [groups[name][0].name for name in _OTHER_SPLITS if name in groups]
        if others and len(groups) > 1 and split == cfg.train_split != _WHOLE_FOLDER:
            logger.warning('No shard is named "%s", so %s is trained on too', split, others[0])
        return None
    name, where = split_among(cfg, split, storage, groups)
    return groups[str(name)], where


@dataclass(frozen=True)
class _Layout:
    storage: Store
    #: The address of the part that has a split's name, if there is one.
    named: Callable[[str], str | None]
    is_folder: Callable[[str], bool]
    folders: Callable[[], Iterable[str]]


def _find(cfg: CorpusConfig, split: str, layout: _Layout) -> Split:
    storage, data, named = layout.storage, layout.storage.root, layout.named
    train_name, valid_name = cfg.train_split, cfg.valid_split
    train = None if train_name == _WHOLE_FOLDER else named(train_name)
    if cfg.valid_fraction and train and (valid := named(valid_name)):
        raise ConfigError(f"valid_fraction is set, but there is {valid}. Remove one of the two.")
    if split == train_name or (split == valid_name and cfg.valid_fraction):
        if not train and train_name not in ("train", _WHOLE_FOLDER):
            raise DataError(f'{data} has no "{train_name}" split. Check train_subset.')
        address = train or data
        notes = _doubts(layout, train) if train_name == "train" else ()
        is_folder = layout.is_folder(address)
        return Split(storage, address, is_folder, cfg.valid_fraction, split != train_name, notes)
    # Without a train split, all of the folder is trained on. Only an index can then be left over.
    found = named(split)
    is_trained_on = not train and split in (*_OTHER_SPLITS, valid_name)
    if found and (not is_trained_on or found.endswith((".tsv", ".idx"))):
        return Split(storage, found, layout.is_folder(found))
    advice = "Set valid_fraction to hold out a share." if split == valid_name else "Check its name."
    raise MissingSplitError(f'{data} has no "{split}" split. {advice}')


def _doubts(layout: _Layout, train: str | None) -> tuple[str, ...]:
    """Where the layout may not mean what it seems to."""
    data = layout.storage.root
    if train is None:
        others = sorted(set(filter(None, map(layout.named, _OTHER_SPLITS))))
        return tuple(
            f'{data} has no "train" split, so {other} is trained on too' for other in others
        )
    folders = layout.folders() if layout.is_folder(train) and layout.is_folder(data) else ()
    unused = sorted(
        name for name in folders if name not in ("train", *_OTHER_SPLITS) and name[0] not in "._"
    )
    if not unused:
        return ()
    return (
        f'{data}: only "train" is trained on, and not {len(unused)} others, such as {unused[0]}. '
        'If "train" is a class like those, set train_subset=. for this data',
    )
