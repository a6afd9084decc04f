"""Decides which dictionary some text gets: one that is given, its own, or one counted from it."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from taskdata.addresses import child, is_absolute, public
from taskdata.corpus.config import TextCorpusConfig, VocabularyConfig
from taskdata.corpus.formats.text import DICTIONARY_FILE, is_binarised
from taskdata.corpus.locations import stat
from taskdata.corpus.text_corpus import Binarised, TextCorpus, raw_tables
from taskdata.errors import ConfigError, DataError, reading
from taskdata.modalities.text.dictionary import Dictionary, parse_dictionary
from taskdata.modalities.text.foreign_ids import found_dictionary, shared_key
from taskdata.modalities.text.numbered import NUMBERS_FILE, NumberedDictionary, parse_numbered
from taskdata.modalities.text.raw import count_dictionary
from taskdata.modalities.text.tokenizer import TOKENIZER_FILE, fetch_tokenizer, parse_tokenizer
from taskdata.storage.store import Store, open_storage
from taskdata.system.compression import unpacked
from taskdata.system.text import read_lines, read_text

_LONGEST_DICTIONARY_LINE = 1 << 20
_MOST_KEPT, _MOST_KEPT_BYTES = 4, 1 << 26
#: The latest ones, by their files' contents. A thousand corpora may each have a copy of one.
_kept: dict[object, Dictionary] = {}


def given_dictionary(corpus: TextCorpus) -> Dictionary | None:
    """The one that the config names, or else the `dict.txt` in the data's folders."""
    cfg = corpus.cfg
    chosen, origin = named_dictionary(cfg), public(cfg.dictionary or cfg.tokenizer or "")
    for store, address, is_of_binarised in () if cfg.vocab_size else own_dictionaries(corpus):
        if chosen is None:
            chosen, origin = read_dictionary(store, address), address
        elif is_of_binarised:
            beside = read_dictionary(store, address)
            # RoBERTa's dict.txt spells its tokens as numbers, so only the sizes can be compared.
            if len(beside) != len(chosen) if cfg.tokenizer else beside.symbols != chosen.symbols:
                raise DataError(
                    f"{address.rpartition('/')[0]} was binarised with its own {DICTIONARY_FILE} "
                    f"({len(beside):,} tokens), which differs from {origin} ({len(chosen):,}). "
                    'Binarise it with that one: "taskdata prepare text" takes it.'
                )
    if chosen is None and any(
        isinstance(table, Binarised) and not table.foreign
        for table in corpus.open(cfg.train_split).tables
    ):
        raise DataError(
            f"{corpus.address} has binarised text but no {DICTIONARY_FILE}. Copy in the one that "
            "it was made with, or set dictionary to its path."
        )
    if chosen is not None:
        refuse_max_words(cfg)
    return chosen


def named_dictionary(cfg: TextCorpusConfig) -> Dictionary | None:
    if cfg.dictionary or cfg.tokenizer:
        refuse_max_words(cfg)
    if cfg.dictionary:
        store, address = dictionary_file(cfg, cfg.dictionary)
        is_lacking = address != store.root and not store.look_for(address)
        if is_lacking and store.look_for(numbers := child(store.root, NUMBERS_FILE)):
            return read_dictionary(store, numbers, NUMBERS_FILE)
        return read_dictionary(store, address)
    if cfg.tokenizer:
        return load_tokenizer(cfg, cfg.tokenizer)
    if cfg.vocab_size and cfg.eos_id is not None:
        return _once(
            numbered := (cfg.vocab_size, cfg.eos_id), partial(NumberedDictionary, *numbered)
        )
    return None


def counted_dictionary(corpora: Sequence[TextCorpus]) -> Dictionary:
    """Of the words in all their train splits, or of the ids in their foreign tokens."""
    if found := found_dictionary(corpora):
        for corpus in corpora:
            refuse_max_words(corpus.cfg)
        return found
    max_words = shared_key(corpora, "max_words")
    sources = [
        source for corpus in corpora for source in raw_tables(corpus.open(corpus.cfg.train_split))
    ]
    return count_dictionary(sources, max_words)


def refuse_max_words(cfg: VocabularyConfig) -> None:
    if cfg.max_words is not None:
        raise ConfigError("max_words is set, but there is a dictionary already. Remove max_words.")


def own_dictionaries(corpus: TextCorpus) -> Iterator[tuple[Store, str, bool]]:
    """Each `dict.txt` at the top or beside the text, and whether binarised text is beside it."""
    for listing in corpus.listings:
        location, texts, others = listing.location, listing.claims, set(listing.unclaimed())
        folders = {path[: path.rfind("/") + 1] for path in texts}
        fairseqs = (
            p for p in texts if is_binarised(p) and location.address(p) not in corpus.foreign
        )
        binarised = {path[: path.rfind("/") + 1] for path in fairseqs}
        for folder in sorted({"", *folders}):
            address = location.address(folder + DICTIONARY_FILE)
            is_listed = folder + DICTIONARY_FILE in others and location.matched is None
            if is_listed or (folder in binarised and location.store.look_for(address)):
                yield location.store, address, folder in binarised


def dictionary_file(cfg: TextCorpusConfig, path: str) -> tuple[Store, str]:
    """`path` is the file's, or its folder's."""
    store = open_storage(path, cfg.storage)
    entry = stat(store, store.root)
    return store, child(store.root, DICTIONARY_FILE) if entry and entry.is_folder else store.root


def load_tokenizer(cfg: TextCorpusConfig, name: str) -> Dictionary:
    entry = stat(store := open_storage(name, cfg.storage), store.root)
    is_path = is_absolute(name) or name.startswith((".", "~")) or name.endswith(".json")
    if entry is None and not is_path:
        return _once(name, partial(fetch_tokenizer, name))
    address = child(store.root, TOKENIZER_FILE) if entry and entry.is_folder else store.root
    return read_dictionary(store, address, TOKENIZER_FILE)


def parse_as(kind: str, file: BinaryIO, name: str) -> Dictionary:
    """`kind` is the usual name of such a file."""
    if kind == TOKENIZER_FILE:
        return parse_tokenizer("".join(read_text(file, name)), name)
    if kind == NUMBERS_FILE:
        return parse_numbered(file.read(_LONGEST_DICTIONARY_LINE), name)
    return parse_dictionary(read_lines(file, name, _LONGEST_DICTIONARY_LINE), name)


def read_dictionary(store: Store, address: str, kind: str = DICTIONARY_FILE) -> Dictionary:
    with reading(address, "Check the path"):
        with store.open(address) as file:
            if len(data := file.read(_MOST_KEPT_BYTES + 1)) > _MOST_KEPT_BYTES:
                file.seek(0)
                return parse_as(kind, unpacked(file, address), address)
        key = kind, hashlib.sha256(data).digest()
        return _once(key, lambda: parse_as(kind, unpacked(io.BytesIO(data), address), address))


def _once(key: object, make: Callable[[], Dictionary]) -> Dictionary:
    known = _kept.pop(key, None)
    dictionary = _kept[key] = known or make()
    for oldest in list(_kept)[:-_MOST_KEPT]:
        _kept.pop(oldest, None)
    return dictionary
