"""Binarised text and its dictionary, as `fairseq-preprocess --only-source` writes them."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskdata.corpus.config import TextCorpusConfig
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.corpus.splits.names import HELD_OUT, TRAIN, VALID
from taskdata.corpus.splits.subsets import EVERYTHING
from taskdata.corpus.text_corpus import TextCorpus, TextTable, raw_tables
from taskdata.errors import ConfigError, DataError
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import (
    dictionary_file,
    load_tokenizer,
    own_dictionaries,
    read_dictionary,
)
from taskdata.modalities.text.raw import Reading, counted, write_tokens
from taskdata.storage.store import Store
from taskdata.system.compression import unpacked
from taskdata.system.text import read_text
from taskdata.tools.output import find_existing, staging_folder
from taskdata.tools.prepare import file_sets
from taskdata.tools.prepare.file_sets import open_splits


def prepare_text(
    cfg: TextCorpusConfig,
    valid: str | None,
    workers: int,
    out: Path,
    force: bool,
    max_broken_lines: int | None,
) -> dict[str, Any]:
    if cfg.label_column:
        raise ConfigError(
            "label_column is set, but binarised text holds no labels. Train on the data as it "
            "is, or remove label_column."
        )
    with staging_folder(out, file_sets.TEXT, force) as draft, ExitStack() as stack:
        corpus = TextCorpus(replace(cfg, valid_fraction=0), max_broken_lines, takes_binarised=False)
        sources = _sources(corpus, valid)
        readings = {split: Reading(tables, workers) for split, tables in sources.items()}
        of_corpus = None if cfg.max_words else _own_dictionary(corpus, out)
        train = None
        if cfg.tokenizer:
            dictionary = load_tokenizer(cfg, cfg.tokenizer)
        elif given := dictionary_file(cfg, cfg.dictionary) if cfg.dictionary else of_corpus:
            dictionary = _copy_dictionary(*given, draft)
        else:
            counting = counted([readings[TRAIN]], cfg.max_words, draft)
            dictionary, (train,) = stack.enter_context(counting)
        figures, skipped = {}, dict[str, str]()
        for split, reading in readings.items():
            batches = train if train and split == TRAIN else reading.encoded(dictionary)
            written = write_tokens(batches, dictionary, draft / split)
            if not written["lines"]:
                address = reading.sources[0].address
                raise DataError(f"{address} holds no text: it is empty. Check the path.")
            figures[split] = {key: written[key] for key in ("lines", "tokens", "unknown")}
            skipped |= {line.address: line.cause for line in reading.skipped}
    left_out = [{"address": address, "why": why} for address, why in skipped.items()]
    keys = {"data": str(out), **({"tokenizer": cfg.tokenizer} if cfg.tokenizer else {})}
    return {"splits": figures, "left_out": left_out, "keys": keys}


def _sources(corpus: TextCorpus, valid: str | None) -> dict[str, list[TextTable]]:
    splits = open_splits(corpus.cfg, corpus.open)
    if valid and VALID in splits:
        raise ConfigError(f"There is {splits[VALID].tables[0].address} already. Remove --valid.")
    if valid:
        whole = replace(corpus.cfg, data=valid, train_subset=EVERYTHING, valid_subset=None)
        other = TextCorpus(whole, corpus.max_broken_lines, takes_binarised=False)
        splits[VALID] = other.open(EVERYTHING)
    return {name: raw_tables(splits[name]) for name in (TRAIN, *HELD_OUT) if name in splits}


def _own_dictionary(corpus: TextCorpus, out: Path) -> tuple[Store, str] | None:
    """Training on the raw text would take it. One that taskdata wrote in `out` is replaced."""
    for store, address, _ in own_dictionaries(corpus):
        path = store.local_path(address)
        is_in_out = path is not None and Path(path).parent.resolve() == out.resolve()
        if not is_in_out or DICTIONARY_FILE in find_existing(out, file_sets.TEXT).users:
            return store, address
    return None


def _copy_dictionary(store: Store, address: str, draft: Path) -> Dictionary:
    dictionary = read_dictionary(store, address)
    with store.open(address) as file, open(draft / DICTIONARY_FILE, "wb") as copy:
        copy.writelines(text.encode() for text in read_text(unpacked(file, address), address))
    return dictionary
