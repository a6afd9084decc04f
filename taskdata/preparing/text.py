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
    has_dictionary,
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
from taskdata.storage.addresses import child
from taskdata.storage.store import Store, open_storage

# Less text is done before processes have started.
LEAST_BYTES_FOR_PROCESSES = 1 << 23
_OWN_FILES = r"(train|valid|test)[0-9]*\.(bin|idx)|dict\.txt"


def prepare_text(
    cfg: TextCorpusConfig, valid: str | None, workers: int, out: Path, force: bool
) -> dict[str, Any]:
    if cfg.label_column:
        raise ConfigError(
            f"label_column is set, but binarised text holds no labels. Train on {cfg.data} as it "
            "is, or remove label_column."
        )
    with drafting(out, _OWN_FILES, "train.idx", force) as draft:
        places = _places(cfg, valid)
        sources = {split: text_source(cfg, where) for split, where in places.items()}
        if cfg.text_column and not any(source.has_columns for source in sources.values()):
            raise ConfigError(f"{cfg.data} has no columns. Remove --text-column.")

        def mapper(source: TextSource) -> Mapper:
            # A tokenizer has threads of its own.
            is_worth_it = source.size >= LEAST_BYTES_FOR_PROCESSES and not cfg.tokenizer
            return partial(in_processes, count=workers) if is_worth_it and workers > 1 else map

        if cfg.tokenizer:
            dictionary = load_tokenizer(cfg, cfg.tokenizer)
        elif cfg.dictionary:
            dictionary = _copy_dictionary(cfg, open_storage(cfg.dictionary, cfg.storage), draft)
        elif not cfg.max_words and _has_own_dictionary(places["train"].storage, out):
            dictionary = _copy_dictionary(cfg, places["train"].storage, draft)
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


def _has_own_dictionary(data: Store, out: Path) -> bool:
    """Training on the raw text would take it. One in `out` is of an earlier result."""
    path = data.local_path(data.root)
    is_out = path is not None and Path(path).resolve() == out.resolve()
    return not is_out and has_dictionary(data)


def _copy_dictionary(cfg: TextCorpusConfig, store: Store, draft: Path) -> Dictionary:
    """`store` is at the file, or at its folder."""
    dictionary = choose_dictionary(cfg)
    address = child(store.root, DICTIONARY_FILE) if has_dictionary(store) else store.root
    with store.open(address) as file, open(draft / DICTIONARY_FILE, "wb") as copy:
        copy.writelines(text.encode() for text in read_text(file, address))
    return dictionary
