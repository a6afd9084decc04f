"""Pairs foreign tokens with a vocabulary: the one that is given, or one found from their ids."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from taskdata.corpus.formats.text import DICTIONARY_FILE, is_binarised
from taskdata.corpus.formats.token_headers import MAX_VOCABULARY
from taskdata.corpus.splits.names import TEST
from taskdata.corpus.text_corpus import Binarised, TextCorpus, raw_tables
from taskdata.errors import ConfigError, DataError
from taskdata.modalities.text.binarised import fetched
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.foreign import FlatFile, ForeignFile, MegatronFile, Reading
from taskdata.modalities.text.numbered import NumberedDictionary

logger = logging.getLogger(__name__)

#: The tokenizers of GPT-2, OLMo, OLMo 2 and Llama 3 number these after all that text gives.
_ENDS_THAT_COME_LAST = (50_256, 50_279, 100_257, 128_000)
_TOKENS_TRIED = 1 << 16


def open_foreign(part: Binarised, dictionary: Dictionary) -> list[tuple[str, ForeignFile]]:
    """Each file, after the address of its tokens."""
    cfg, size = part.foreign, dictionary.own_size
    assert cfg is not None
    if size is None:
        raise DataError(
            f"{part.address} has no index of fairseq's, so a {DICTIONARY_FILE} or counted "
            "words would give its ids other meanings. Set tokenizer, or else vocab_size."
        )
    if cfg.vocab_size not in (None, size):
        raise ConfigError(
            f"vocab_size is {cfg.vocab_size}, but the tokenizer or the saved model has {size} ids. "
            "Remove vocab_size."
        )
    _require_among(cfg.eos_id, size)
    # llm.c parts Llama's documents with the token that begins a text.
    usual = dict.fromkeys(index for index in (dictionary.eos(), dictionary.bos()) if index < size)
    files = list(_files(part, size, tuple(usual) if cfg.eos_id is None else (cfg.eos_id,)))
    for _, file in files:
        file.read(0, _TOKENS_TRIED)  # Another tokenizer's ids are refused now, and not by a worker.
    return files


def found_dictionary(corpora: Sequence[TextCorpus]) -> NumberedDictionary | None:
    """Of the ids in all their splits. None unless they have foreign tokens."""
    parts = [part for corpus in corpora for part in _foreign_parts(corpus)]
    if not parts:
        return None
    for corpus in corpora:
        for table in raw_tables(corpus.open(corpus.cfg.train_split)):
            raise ConfigError(
                f"{table.address} is raw text, and {parts[0].address} holds token ids. Set "
                "tokenizer to the one that those were made with."
            )
    size, eos_id = (shared_key(corpora, key) for key in ("vocab_size", "eos_id"))
    files = {address: file for part in parts for address, file in _files(part, size, ())}
    if size is None:
        highest, address = max((file.highest_id(), address) for address, file in files.items())
        if highest >= MAX_VOCABULARY:
            raise DataError(
                f"{address} has the id {highest}, which is too high for a token. Point data at "
                "the files of tokens alone."
            )
        size = max(highest, eos_id or 0) + 1
    else:
        highest = max(int(f.read(0, _TOKENS_TRIED).max(initial=0)) for f in files.values())
    if eos_id is None:
        eos_id = _found_end(list(files.values()), highest, size)
    _require_among(eos_id, size)
    shown = "null" if eos_id is None else eos_id
    logger.info("No tokenizer is set, so tokens are numbers: vocab_size=%d eos_id=%s", size, shown)
    dictionary = NumberedDictionary(size, eos_id)
    dictionary.is_counted = True
    return dictionary


def _foreign_parts(corpus: TextCorpus) -> list[Binarised]:
    """Held-out text may have an id that the train split lacks."""
    cfg = corpus.cfg

    def of(split: str) -> list[Binarised]:
        tables = corpus.find(cfg.subsets_for(split)).tables
        return [table for table in tables if isinstance(table, Binarised) and table.foreign]

    train = of(cfg.train_split)
    return train and [*train, *of(cfg.valid_split), *of(TEST)]


def shared_key(corpora: Sequence[TextCorpus], key: str) -> int | None:
    if len(values := {getattr(corpus.cfg, key) for corpus in corpora} - {None}) > 1:
        raise ConfigError(f"Text sub-tasks share one dictionary, so give them the same {key}.")
    return values.pop() if values else None


def _require_among(eos_id: int | None, size: int) -> None:
    if eos_id is not None and eos_id >= size:
        raise ConfigError(f"eos_id is {eos_id}, but there are only {size} ids. Check it.")


def _found_end(files: Sequence[ForeignFile], highest: int, size: int) -> int | None:
    stated = {file.end_id() for file in files if isinstance(file, MegatronFile)} - {None}
    if not stated:
        return highest if highest in _ENDS_THAT_COME_LAST else None
    end = stated.pop()
    return end if not stated and end in range(size) else None


def _files(
    part: Binarised, vocabulary_size: int | None, end_ids: tuple[int, ...]
) -> Iterator[tuple[str, ForeignFile]]:
    assert part.foreign is not None
    for address in part.addresses:
        is_pair = is_binarised(address)
        name = address.removesuffix(".idx") + ".bin" if is_pair else address
        reading = Reading(name, part.foreign.token_dtype, vocabulary_size, end_ids)
        path, index = part.store.local_path(name), None
        if not path:
            sources = {".bin": name, ".idx": address} if is_pair else {".bin": name}
            index = fetched(part.store, name, sources)
            path = str(index.folder / "copy.bin")
        yield name, (MegatronFile if is_pair else FlatFile)(path, index, reading)
