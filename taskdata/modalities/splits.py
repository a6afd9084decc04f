"""Finds a split in the data, and holds out a validation share where there is none."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from taskdata import keys
from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, MissingSplitError, summarise
from taskdata.storage.base import Storage, absolute, child, storage_for

logger = logging.getLogger(__name__)

_SPELLINGS = {"valid": ("valid", "val", "validation")}
_OTHER_SPLITS = (*_SPELLINGS["valid"], "test")


@dataclass
class CorpusConfig(ComponentConfig):
    data: str | None = setting(None, "Where the data is.")
    valid_fraction: float = setting(
        0.0, "For data with no validation split: the share to hold out.", at_least=0, below=1
    )


@dataclass(frozen=True)
class Split:
    """A file or folder, and which side of `valid_fraction` is wanted from it."""

    storage: Storage
    address: str
    is_folder: bool
    valid_fraction: float = 0.0
    held_out: bool = False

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


def find_split(
    data: str | None, split: str, valid_fraction: float, suffixes: Sequence[str]
) -> Split:
    """`SPLIT` plus one of `suffixes`, or the folder `SPLIT`, in `data`; else `data` is `train`."""
    if not data:
        raise ConfigError("data is not set. Point it at the files.")
    data = absolute(data)
    storage = storage_for(data)
    try:
        entry = storage.stat(data)
        if entry is None:
            raise DataError(f"{data} does not exist. Check the path in data.")
        return _find(storage, data, entry.is_folder, split, valid_fraction, suffixes)
    except MissingSplitError:
        raise
    except OSError as error:
        raise DataError(f"{data}: {summarise(error)}. Check the path in data.") from error


def _find(
    storage: Storage,
    data: str,
    is_folder: bool,
    split: str,
    valid_fraction: float,
    suffixes: Sequence[str],
) -> Split:
    def listed(name: str) -> str | None:
        names = (
            f"{spelling}{end}" for end in suffixes for spelling in _SPELLINGS.get(name, [name])
        )
        return next((child(data, n) for n in names if storage.is_file(child(data, n))), None)

    def named(name: str) -> str | None:
        if not is_folder:
            return None
        folders = (child(data, spelling) for spelling in _SPELLINGS.get(name, [name]))
        return listed(name) or next(filter(storage.is_folder, folders), None)

    def found(address: str, fraction: float = 0.0) -> Split:
        return Split(storage, address, storage.is_folder(address), fraction, split == "valid")

    train = named("train")
    own_valid = named("valid") if train else None
    if valid_fraction and own_valid:
        raise ConfigError(
            f"valid_fraction is set, but there is {own_valid}. Remove one of the two."
        )
    if split == "train" or (split == "valid" and valid_fraction):
        if not train and split == "train":
            for other in set(filter(None, map(named, _OTHER_SPLITS))):
                logger.warning('%s has no "train" split, so %s is trained on too', data, other)
        return found(train or data, valid_fraction)
    # Without a train split, all of the folder is trained on. Only an index can then be left over.
    address = named(split)
    if address and (train or split not in _OTHER_SPLITS or address.endswith((".tsv", ".idx"))):
        return found(address)
    advice = "Set valid_fraction to hold out a share." if split == "valid" else "Check its name."
    raise MissingSplitError(f'{data} has no "{split}" split. {advice}')
