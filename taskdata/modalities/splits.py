"""Finds a split in the data, and holds out a validation share where there is none."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, MissingSplitError, summarise
from taskdata.storage.base import Storage, absolute, child, storage_for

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

    @property
    def train_split(self) -> str:
        return self.train_subset or "train"


@dataclass(frozen=True)
class Split:
    """A file or folder, and which side of `valid_fraction` is wanted from it."""

    storage: Storage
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


def find_split(cfg: CorpusConfig, split: str, suffixes: Sequence[str]) -> Split:
    """`SPLIT` plus one of `suffixes`, or the folder `SPLIT`, in `data`; else `data` is `train`."""
    if not cfg.data:
        raise ConfigError("data is not set. Point it at the files.")
    data = absolute(cfg.data)
    storage = storage_for(data)
    try:
        if storage.stat(data) is None:
            raise DataError(f"{data} does not exist. Check the path in data.")
        return _find(cfg, split, storage, data, partial(_named, storage, data, suffixes))
    except MissingSplitError:
        raise
    except OSError as error:
        raise DataError(f"{data}: {summarise(error)}. Check the path in data.") from error


def _find(
    cfg: CorpusConfig, split: str, storage: Storage, data: str, named: Callable[[str], str | None]
) -> Split:
    train_name, valid_name = cfg.train_split, cfg.valid_subset or "valid"
    train = None if train_name == _WHOLE_FOLDER else named(train_name)
    if cfg.valid_fraction and train and (valid := named(valid_name)):
        raise ConfigError(f"valid_fraction is set, but there is {valid}. Remove one of the two.")
    if split == train_name or (split == valid_name and cfg.valid_fraction):
        if not train and train_name not in ("train", _WHOLE_FOLDER):
            raise DataError(f'{data} has no "{train_name}" split. Check train_subset.')
        address = train or data
        notes = _doubts(storage, data, train, named) if train_name == "train" else ()
        is_folder = storage.is_folder(address)
        return Split(storage, address, is_folder, cfg.valid_fraction, split != train_name, notes)
    # Without a train split, all of the folder is trained on. Only an index can then be left over.
    found = named(split)
    is_trained_on = not train and split in (*_OTHER_SPLITS, valid_name)
    if found and (not is_trained_on or found.endswith((".tsv", ".idx"))):
        return Split(storage, found, storage.is_folder(found))
    advice = "Set valid_fraction to hold out a share." if split == valid_name else "Check its name."
    raise MissingSplitError(f'{data} has no "{split}" split. {advice}')


def _named(storage: Storage, data: str, suffixes: Sequence[str], name: str) -> str | None:
    if not storage.is_folder(data):
        return None
    stems = [child(data, spelling) for spelling in _SPELLINGS.get(name, [name])]
    files = filter(storage.is_file, (stem + suffix for suffix in suffixes for stem in stems))
    return next(files, None) or next(filter(storage.is_folder, stems), None)


def _doubts(
    storage: Storage, data: str, train: str | None, named: Callable[[str], str | None]
) -> tuple[str, ...]:
    """Where the layout may not mean what it seems to."""
    if train is None:
        others = sorted(set(filter(None, map(named, _OTHER_SPLITS))))
        return tuple(
            f'{data} has no "train" split, so {other} is trained on too' for other in others
        )
    folders = (entry.name for entry in storage.list(data) if entry.is_folder)
    unused = sorted(
        name for name in folders if name not in ("train", *_OTHER_SPLITS) and name[0] not in "._"
    )
    if not unused or not storage.is_folder(train):
        return ()
    return (
        f"{data}: only train/ is trained on, and not {len(unused)} other folders, such as "
        f'{unused[0]}/. If "train" is a class like those, set train_subset=. for this data',
    )
