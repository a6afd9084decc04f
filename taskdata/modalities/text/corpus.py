"""Finds a text split's tokens and its dictionary, whether the text is raw or binarised."""

from __future__ import annotations

import itertools

from taskdata.encodings import read_lines
from taskdata.errors import ConfigError, DataError, summarise
from taskdata.modalities.splits import CorpusConfig, Split, find_split
from taskdata.modalities.text.binarised import TokenFile
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.raw import DICTIONARY_FILE, RawText
from taskdata.storage.base import absolute, child, storage_for

_SUFFIXES = (".idx", ".txt")


def find_text(cfg: CorpusConfig, split: str) -> Split:
    return find_split(cfg, split, _SUFFIXES)


def open_tokens(where: Split, dictionary: Dictionary) -> dict[str, TokenFile]:
    """The split's tokens, by where they came from. `train1.idx` and so on continue `train.idx`."""
    if not where.address.endswith(".idx"):
        return {where.address: RawText(where).tokens(dictionary)}
    prefix = where.storage.local_path(where.address.removesuffix(".idx"))
    if prefix is None:
        raise DataError(f"{where.address}: binarised text is memory-mapped. Copy it to a disk.")
    numbered = (f"{prefix}{number or ''}" for number in itertools.count())
    parts = itertools.takewhile(lambda part: where.storage.is_file(f"{part}.idx"), numbered)
    return {f"{part}.bin": TokenFile(part) for part in parts}


def given_dictionary(data: str | None, named: str | None) -> Dictionary | None:
    """The dictionary that the config names, or else the `dict.txt` of the data's folder."""
    if not named and not data:
        return None
    address = absolute(named) if named else child(absolute(str(data)), DICTIONARY_FILE)
    storage = storage_for(address)
    try:
        if not named and not storage.is_file(address):
            return None
        with storage.open(address) as file:
            return Dictionary.from_lines(read_lines(file, address), address)
    except OSError as error:
        raise DataError(f"{address}: {summarise(error)}. Check the dictionary's path.") from error


def choose_dictionary(
    cfg: CorpusConfig, named: str | None, max_words: int | None, shared: Dictionary | None = None
) -> Dictionary:
    """The given dictionary, or else the `shared` one, or else one counted from the train split."""
    dictionary = given_dictionary(cfg.data, named)
    if dictionary is None:
        train = find_text(cfg, cfg.train_split)
        if train.address.endswith(".idx"):
            raise DataError(
                f"{cfg.data} has binarised text but no {DICTIONARY_FILE}. Copy in the one that it "
                "was made with, or set dictionary to its path."
            )
        dictionary = shared
        if dictionary is None:
            return RawText(train).dictionary(max_words)
    if max_words is not None:
        raise ConfigError("max_words is set, but there is a dictionary already. Remove max_words.")
    return dictionary
