"""Finds a text split's tokens and its dictionary, whether the text is raw or binarised."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from taskdata.config.schema import setting
from taskdata.encodings import read_lines, read_text
from taskdata.errors import ConfigError, DataError, MissingSplitError, summarise
from taskdata.modalities.splits import CorpusConfig, Split, find_split
from taskdata.modalities.text.binarised import TokenFile
from taskdata.modalities.text.blocks import BreakMode
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE, parse_dictionary
from taskdata.modalities.text.packed import PackedSplit, PackedText, find_packed, packed
from taskdata.modalities.text.raw import binarise, count_dictionary
from taskdata.modalities.text.records import LABEL_KEY
from taskdata.modalities.text.shards import split_shards
from taskdata.modalities.text.sources import (
    EXTENSIONS,
    TextFiles,
    TextReader,
    TextSource,
    no_labels_in,
)
from taskdata.modalities.text.tokenizer import TOKENIZER_FILE, fetch_tokenizer, parse_tokenizer
from taskdata.storage.addresses import child, is_absolute
from taskdata.storage.base import Entry
from taskdata.storage.local_copy import local_copy
from taskdata.storage.patterns import is_shard
from taskdata.storage.store import Store, open_storage

RAW_SUFFIXES = tuple(extension + packed for extension in EXTENSIONS for packed in ("", ".gz"))
_SUFFIXES = (".idx", *RAW_SUFFIXES)
_LONGEST_DICTIONARY_LINE = 1 << 20


@dataclass
class TextCorpusConfig(CorpusConfig):
    data: str | None = setting(
        None, "A .txt, .jsonl or .csv file, a folder of them or with train.idx, or several as a:b."
    )
    text_column: str | None = setting(
        None, 'The column of JSON Lines, CSV or Parquet, if not "text". Or its number.'
    )
    label_column: str | None = setting(
        None, "The column of the labels, or its number. Each row is then one sample."
    )
    tokenizer: str | None = setting(
        None, "A tokenizer.json or a Hugging Face name. By default text is split at white space."
    )
    dictionary: str | None = setting(
        None, "A dict.txt or its folder. By default the data's own, or counted from the raw text."
    )
    max_words: int | None = setting(
        None, "When counting a dictionary, keep this many of the commonest words.", at_least=1
    )
    sample_break_mode: BreakMode = setting(
        "none", "Cut anywhere, pack whole lines, pack them up to blank lines, or take each alone."
    )

    def check(self) -> None:
        if self.tokenizer and self.dictionary:
            raise ConfigError("tokenizer and dictionary are both set. Keep one.")
        if self.label_column and self.sample_break_mode.startswith("complete"):
            raise ConfigError(
                f"sample_break_mode={self.sample_break_mode} joins rows, but label_column gives "
                "each row a label. Remove one of the two."
            )


def find_text(
    cfg: TextCorpusConfig, split: str, suffixes: Sequence[str] = _SUFFIXES
) -> list[Split]:
    """The split in each of `a:b:c` that has it."""
    found, missing = [], []
    for shard in _shards(cfg):
        try:
            found.append(
                find_packed(cfg, split, shard) or packed(find_split(cfg, split, suffixes, shard))
            )
        except MissingSplitError as error:
            missing.append(error)
    if not found:
        raise missing[0]
    return found


def open_tokens(
    cfg: TextCorpusConfig, split: str, places: list[Split], dictionary: Dictionary
) -> list[tuple[str, TokenFile]]:
    """The split's tokens, each with where they came from."""
    sources = [None if _is_binarised(where) else text_source(cfg, where) for where in places]
    has_columns = any(source.has_columns for source in sources if source)
    if cfg.text_column and split == cfg.train_split and not has_columns:
        raise ConfigError(f"text_column is set, but {cfg.data} has no columns. Remove text_column.")
    files = []
    for where, source in zip(places, sources, strict=True):
        files += [(where.address, binarise(source, dictionary))] if source else _mapped(where)
    return files


def choose_dictionary(cfg: TextCorpusConfig, shared: Dictionary | None = None) -> Dictionary:
    """The given dictionary, or else the `shared` one, or else one counted from the train split."""
    dictionary = _given_dictionary(cfg)
    if dictionary is None:
        train = find_text(cfg, cfg.train_split)
        if any(map(_is_binarised, train)):
            raise DataError(
                f"{cfg.data} has binarised text but no {DICTIONARY_FILE}. Copy in the one that it "
                "was made with, or set dictionary to its path."
            )
        dictionary = shared
        if dictionary is None:
            return count_dictionary([text_source(cfg, where) for where in train], cfg.max_words)
    if cfg.max_words is not None:
        raise ConfigError("max_words is set, but there is a dictionary already. Remove max_words.")
    return dictionary


def text_source(cfg: TextCorpusConfig, where: Split) -> TextSource:
    return _read_with(TextReader(cfg.text_column, cfg.sample_break_mode == "complete_doc"), where)


def label_source(cfg: TextCorpusConfig, where: Split) -> TextSource:
    if _is_binarised(where):
        raise no_labels_in(where.address)
    return _read_with(TextReader(cfg.label_column, False, LABEL_KEY), where)


def _read_with(reader: TextReader, where: Split) -> TextSource:
    return PackedText(where, reader) if isinstance(where, PackedSplit) else TextFiles(where, reader)


def _is_binarised(where: Split) -> bool:
    return where.address.endswith(".idx")


def _mapped(where: Split) -> list[tuple[str, TokenFile]]:
    """`train1.idx` and so on continue `train.idx`."""
    store, stem = where.storage, where.address.removesuffix(".idx")
    numbered = (f"{stem}{number or ''}" for number in itertools.count())
    return [
        (f"{part}.bin", TokenFile(local_copy(store, part, [".bin", ".idx"])))
        for part in itertools.takewhile(lambda part: store.is_file(f"{part}.idx"), numbered)
    ]


def _shards(cfg: TextCorpusConfig) -> list[Store]:
    shards = split_shards(cfg.data or "", lambda path: _stat(_open(cfg, path)) is not None)
    if not shards:
        raise ConfigError("data is not set. Point it at the files.")
    return [_open(cfg, shard) for shard in shards]


def _given_dictionary(cfg: TextCorpusConfig) -> Dictionary | None:
    """The one that the config names, or else the `dict.txt` in the data's folders."""
    chosen, origin = None, cfg.dictionary or cfg.tokenizer
    if cfg.dictionary:
        entry = _stat(store := _open(cfg, cfg.dictionary))
        if not (entry and entry.is_folder):
            return _read(store, _dictionary_in)
        chosen = _read(store, _dictionary_in, DICTIONARY_FILE)
    elif cfg.tokenizer:
        chosen = load_tokenizer(cfg, cfg.tokenizer)
    for shard in filter(has_dictionary, _shards(cfg)):
        if chosen is None:
            chosen, origin = (
                _read(shard, _dictionary_in, DICTIONARY_FILE),
                child(shard.root, DICTIONARY_FILE),
            )
        elif _stat(shard, f"{cfg.train_split}.idx"):
            own = _read(shard, _dictionary_in, DICTIONARY_FILE)
            # RoBERTa's dict.txt spells its tokens as numbers, so only the sizes can be compared.
            if len(own) != len(chosen) if cfg.tokenizer else own.symbols != chosen.symbols:
                raise DataError(
                    f"{shard.root} was binarised with its own {DICTIONARY_FILE} ({len(own):,} "
                    f"tokens), which differs from {origin} ({len(chosen):,}). Binarise it with "
                    'that one: "taskdata prepare text" takes it.'
                )
    return chosen


def has_dictionary(store: Store) -> bool:
    """Whether `store` is at a folder with a `dict.txt`, which a web server need not list."""
    if is_shard(store.root) or ((entry := _stat(store)) and not entry.is_folder):
        return False
    return _stat(store, DICTIONARY_FILE) is not None


def load_tokenizer(cfg: TextCorpusConfig, name: str) -> Dictionary:
    entry = _stat(store := _open(cfg, name))
    is_path = is_absolute(name) or name.startswith((".", "~")) or name.endswith(".json")
    if entry is None and not is_path:
        return fetch_tokenizer(name)
    return _read(store, _tokenizer_in, TOKENIZER_FILE if entry and entry.is_folder else "")


def _dictionary_in(file: BinaryIO, name: str) -> Dictionary:
    return parse_dictionary(read_lines(file, name, _LONGEST_DICTIONARY_LINE), name)


def _tokenizer_in(file: BinaryIO, name: str) -> Dictionary:
    return parse_tokenizer("".join(read_text(file, name)), name)


def _read(store: Store, parse: Callable[[BinaryIO, str], Dictionary], name: str = "") -> Dictionary:
    address = child(store.root, name) if name else store.root
    try:
        with store.open(address) as file:
            return parse(file, address)
    except OSError as error:
        raise DataError(f"{address}: {summarise(error)}. Check the path.") from error


def _stat(store: Store, name: str = "") -> Entry | None:
    address = child(store.root, name) if name else store.root
    try:
        return store.stat(address)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # Many shards, tried as one name.
            return None
        raise DataError(f"{address}: {summarise(error)}. Check the path.") from error


def _open(cfg: TextCorpusConfig, address: str) -> Store:
    return open_storage(address, cfg.storage)
