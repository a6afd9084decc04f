"""The keys that say where a corpus is, and which parts of it to take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from taskdata.config.groups import StorageConfig
from taskdata.config.schema import ComponentConfig, component, setting
from taskdata.corpus.formats.token_headers import MAX_VOCABULARY
from taskdata.corpus.splits.names import TRAIN, VALID
from taskdata.corpus.splits.subsets import Subsets
from taskdata.errors import ConfigError
from taskdata.registry import FORMATS

Data = str | list[str] | None
TokenType = Literal["uint8", "uint16", "uint32", "uint64"]
BreakMode = Literal["none", "complete", "complete_doc", "eos"]


class DefaultName(str):
    """A split's name that the user has not given. Only a given one settles an unclear layout."""


@dataclass
class CorpusConfig(ComponentConfig):
    data: Data = setting(None, "Where the data is: a path, a URL, a glob, or a list of them.")
    format: ComponentConfig | None = component(
        FORMATS, None, "The one format to read the data with. By default the files tell."
    )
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
class ListedConfig(CorpusConfig):
    manifest: str | None = setting(
        None, "A list of paths from data, with labels. {split} in it stands for the split's name."
    )


@dataclass
class FileConfig(ListedConfig):
    """The keys of a `FileDataset`. Derive your dataset's config from it."""

    column: str | None = setting(None, "The column of the samples, in a table or the manifest.")
    label_column: str | None = setting(None, 'The column of the labels, if not "label".')

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.column, self.label_column


@dataclass
class VocabularyConfig(ComponentConfig):
    tokenizer: str | None = setting(
        None, "A tokenizer.json or a Hugging Face name. By default text is split at white space."
    )
    dictionary: str | None = setting(
        None, "A dict.txt or its folder. By default the data's own, or counted from the raw text."
    )
    max_words: int | None = setting(
        None, "When counting a dictionary, keep this many of the commonest words.", at_least=1
    )

    def check(self) -> None:
        if self.tokenizer and self.dictionary:
            raise ConfigError("tokenizer and dictionary are both set. Keep one.")


@dataclass
class TextCorpusConfig(VocabularyConfig, CorpusConfig):
    data: Data = setting(
        None, "Text, tables or files of tokens: a file, a folder, a glob, or a list of them."
    )
    text_column: str | None = setting(
        None, 'The column of JSON, CSV, Parquet or Arrow, if not "text". Or its number.'
    )
    label_column: str | None = setting(
        None, "The column of the labels, or its number. Each row is then one sample."
    )
    sample_break_mode: BreakMode = setting(
        "none", "Cut anywhere, pack whole lines, pack them up to blank lines, or take each alone."
    )
    vocab_size: int | None = setting(
        None,
        "For Megatron's or flat tokens with no tokenizer: how many ids. By default they are read.",
        at_least=1,
        at_most=MAX_VOCABULARY,
    )
    eos_id: int | None = setting(
        None,
        "The id that ends a document in such tokens. By default the tokenizer's, or they tell.",
        at_least=0,
        at_most=MAX_VOCABULARY - 1,
    )
    token_dtype: TokenType | None = setting(
        None, "The type of the ids in flat files with no header. By default they tell."
    )

    def check(self) -> None:
        super().check()
        if self.vocab_size and (self.eos_id or 0) >= self.vocab_size:
            raise ConfigError("eos_id is one of the ids, so it must be less than vocab_size.")
        if self.label_column and self.sample_break_mode.startswith("complete"):
            raise ConfigError(
                f"sample_break_mode={self.sample_break_mode} joins rows, but label_column gives "
                "each row a label. Remove one of the two."
            )

    @property
    def break_mode(self) -> BreakMode:
        return "eos" if self.label_column else self.sample_break_mode
