"""Binarised text and its dictionary, as `fairseq-preprocess --only-source` writes them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from taskdata.encodings import read_text
from taskdata.errors import ConfigError, DataError
from taskdata.modalities.splits import Split
from taskdata.modalities.text.corpus import (
    RAW_SUFFIXES,
    TextCorpusConfig,
    choose_dictionary,
    find_text,
    load_tokenizer,
    text_source,
)
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE
from taskdata.modalities.text.raw import Mapper, read_counted, write_dictionary, write_tokens
from taskdata.modalities.text.sources import TextSource
from taskdata.preparing.output import drafting
from taskdata.preparing.processes import in_processes
from taskdata.preparing.splits import find_splits
from taskdata.storage.store import open_storage

# Less text is done before processes have started.
LEAST_BYTES_FOR_PROCESSES = 1 << 23
_OWN_FILES = r"(train|valid|test)[0-9]*\.(bin|idx)|dict\.txt"


def prepare_text(
    cfg: TextCorpusConfig, valid: str | None, workers: int, out: Path, force: bool
) -> dict[str, Any]:
    with drafting(out, _OWN_FILES, "train.idx", force) as draft:
        sources = {split: text_source(cfg, where) for split, where in _places(cfg, valid).items()}
        if cfg.text_column and not any(source.has_columns for source in sources.values()):
            raise ConfigError(f"{cfg.data} has no columns. Remove --text-column.")

        def mapper(source: TextSource) -> Mapper:
            # A tokenizer has threads of its own.
            is_worth_it = source.size >= LEAST_BYTES_FOR_PROCESSES and not cfg.tokenizer
            return partial(in_processes, count=workers) if is_worth_it and workers > 1 else map

        if cfg.tokenizer or cfg.dictionary:
            dictionary = _given_dictionary(cfg, draft)
        else:
            train = sources["train"]
            write_dictionary([train], cfg.max_words, draft, mapper(train))
            dictionary = read_counted(draft)
        figures = {}
        for split, source in sources.items():
            written = write_tokens(source, dictionary, draft / split, mapper(source))
            if not written["lines"]:
                raise DataError(f"{source.address} holds no text: it is empty. Check the path.")
            figures[split] = {key: written[key] for key in ("lines", "tokens", "unknown")}
    keys = {"data": str(out), **({"tokenizer": cfg.tokenizer} if cfg.tokenizer else {})}
    return {"splits": figures, "left_out": [], "keys": keys}


def _places(cfg: TextCorpusConfig, valid: str | None) -> dict[str, Split]:
    places = find_splits(cfg, _find_raw)
    if valid and "valid" in places:
        raise ConfigError(f"There is {places['valid'].address} already. Remove --valid.")
    if valid:
        whole = replace(cfg, data=valid, train_subset=".", valid_fraction=0)
        places["valid"] = _find_raw(whole, whole.train_split)
    return places


def _find_raw(cfg: TextCorpusConfig, split: str) -> Split:
    where, *others = find_text(cfg, split, RAW_SUFFIXES)
    if others:
        raise ConfigError(
            f"{cfg.data} names several corpora. Prepare each alone, the later ones with the first "
            "one's dict.txt as --dictionary."
        )
    return where


def _given_dictionary(cfg: TextCorpusConfig, draft: Path) -> Dictionary:
    """A `dict.txt` goes with the tokens. A tokenizer is named in the config instead."""
    if cfg.tokenizer:
        return load_tokenizer(cfg, cfg.tokenizer)
    dictionary, store = choose_dictionary(cfg), open_storage(str(cfg.dictionary), cfg.storage)
    with store.open(store.root) as file, open(draft / DICTIONARY_FILE, "wb") as copy:
        copy.writelines(text.encode() for text in read_text(file, store.root))
    return dictionary
