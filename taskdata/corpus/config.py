"""The keys that say where a corpus is, and which parts of it to take."""

from __future__ import annotations

from dataclasses import dataclass

from taskdata.config.groups import StorageConfig
from taskdata.config.schema import ComponentConfig, setting
from taskdata.corpus.splits.names import TRAIN, VALID
from taskdata.corpus.splits.subsets import Subsets

Data = str | list[str] | None


class DefaultName(str):
    """A split's name that the user has not given. Only a given one settles an unclear layout."""


@dataclass
class CorpusConfig(ComponentConfig):
    data: Data = setting(None, "Where the data is: a path, a URL, a glob, or a list of them.")
    valid_fraction: float = setting(
        0.0, "For data with no validation split: the share to hold out.", at_least=0, below=1
    )
    train_subset: str | None = setting(
        None, 'Overrides dataset.train_subset for this data. "a,b" is both, and "." everything.'
    )
    valid_subset: str | None = setting(None, "Overrides dataset.valid_subset for this data.")
    exact_labels: bool = setting(
        False, "Each label is a class as it is spelt, even NaN, a sentence, or Cat beside cat."
    )
    storage: StorageConfig | None = setting(None, "Replaces the storage group for this data.")

    @property
    def train_split(self) -> str:
        return self.train_subset or TRAIN

    @property
    def valid_split(self) -> str:
        return self.valid_subset or VALID

    def subsets_for(self, split: str) -> Subsets:
        """With `valid_fraction`, validation is a share of the train split."""
        is_share = split == self.valid_split and self.valid_fraction
        given = None if isinstance(self.train_subset, DefaultName) else self.train_subset
        return Subsets(self.train_split if is_share else split, given, self.valid_split)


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
