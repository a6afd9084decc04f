"""A Hugging Face tokenizer, as a dictionary."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.errors import ConfigError, DataError, import_extra, summarise
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.words import FEWEST_CHARACTERS, split_before_spaces
from taskdata.planning.samplers.batching import ranges

TOKENIZER_FILE = "tokenizer.json"
_REQUIREMENT = "'tokenizers>=0.20,<0.24'"  # As in setup.cfg. Version 1 has another interface.
# A tokenizer.json does not say which token has which role. One that lacks a token gets the first.
_USUAL_NAMES = {
    "bos": ("<s>", "[CLS]", "<bos>", "<cls>", "<|startoftext|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "eos": ("</s>", "[SEP]", "<eos>", "<sep>", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("<unk>", "[UNK]"),
    "mask": ("<mask>", "[MASK]", "<|mask|>"),
}
# By the pre-tokenizers that start a word at such a space as `split_before_spaces` cuts at.
# GPT-2's keeps white space, so its normalizer may not make any, or bring any together.
_HARMLESS_NORMALIZERS = {
    "ByteLevel": ("NoneType", "NFC"),
    **dict.fromkeys(
        ("BertPreTokenizer", "Whitespace", "WhitespaceSplit"),
        ("NoneType", "NFC", "BertNormalizer", "Lowercase"),
    ),
}
_MOST_DISTINCT = 0.5  # A word on its own costs the library about twice as much.


class TokenizerDictionary(Dictionary):
    """Its ids are the tokenizer's. Special tokens that the tokenizer lacks come after those."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer, self._name = tokenizer, name
        self._padding = tokenizer.padding
        stated_pad = (tokenizer.padding or {}).get("pad_token")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None  # It draws from a generator that we cannot key.
        self.splits_words = type(tokenizer.model).__name__ != "WordLevel"

        self.indices = tokenizer.get_vocab()
        size = max(self.indices.values(), default=0) + 1
        if size > 2 * len(self.indices) + 1000:
            raise DataError(
                f"{name} has {len(self.indices):,} tokens, but ids up to {size - 1:,}. "
                "Number them without such gaps."
            )
        self.own_size, self.symbols = size, [""] * size
        for symbol, index in self.indices.items():
            self.symbols[index] = symbol
        added = tokenizer.get_added_tokens_decoder().items()
        self._marked_special = [index for index, token in added if token.special]

        first, last = self._template_ends()
        self._bos, self._eos = self._special("bos", first), self._special("eos", last)
        self._unk = self._special("unk", getattr(tokenizer.model, "unk_token", None))
        self._mask = self._special("mask", None)
        # Padding marks "no target", so it cannot be a token that the text has too.
        is_shared = self.indices.get(stated_pad) in (self._bos, self._eos, self._unk)
        self._pad = self._special("pad", None if is_shared else stated_pad)

    def string(self, ids: Iterable[int]) -> str:
        """The text with these ids, special tokens too."""
        tokens = [self.symbols[int(index)] for index in ids]
        decoder = self._tokenizer.decoder
        return decoder.decode(tokens) if decoder else " ".join(tokens)

    def special_ids(self) -> list[int]:
        return [*super().special_ids(), *self._marked_special]

    def _control_ids(self) -> list[int]:
        return [*super()._control_ids(), *(n for n in self._marked_special if n != self._unk)]

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids, counts = self._encoded(self._tokenizer, texts)
        if not len(places := np.flatnonzero(np.isin(ids, controls := self._control_ids()))):
            return ids, counts
        firsts = counts.cumsum() - counts
        marked = np.unique(firsts.searchsorted(places, "right") - 1)
        again, counts[marked] = self._encoded(self._without_controls, [texts[n] for n in marked])
        again[np.isin(again, controls)] = self._unk
        firsts[marked] = len(ids) + counts[marked].cumsum() - counts[marked]
        return np.append(ids, again).take(ranges(firsts, counts)), counts

    def _encoded(self, tokenizer: Any, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Most words are repeats, so where that gives the same ids, it sees each only once."""
        if sum(map(len, texts)) < FEWEST_CHARACTERS or not self._takes_words_apart:
            return self._each_encoded(tokenizer, texts)
        words, places, counts = split_before_spaces(texts)
        if len(words) > _MOST_DISTINCT * len(places):
            return self._each_encoded(tokenizer, texts)
        ids, sizes = self._each_encoded(tokenizer, words)
        firsts, sizes = (sizes.cumsum() - sizes).take(places), sizes.take(places)
        ends = np.append(0, sizes.cumsum()).take(counts.cumsum())
        return ids.take(ranges(firsts, sizes)), np.diff(ends, prepend=0)

    def _each_encoded(self, tokenizer: Any, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        try:
            results = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # The library has no error class of its own.
            raise DataError(f"{self._name} cannot encode the text ({error}). Mend it.") from None
        counts = np.fromiter(map(len, results), np.int64, len(results))
        ids = itertools.chain.from_iterable(result.ids for result in results)
        return np.fromiter(ids, np.int64, counts.sum()), counts

    @cached_property
    def _takes_words_apart(self) -> bool:
        """Whether no step of it can see across the cuts of `split_before_spaces`."""
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        harmless = _HARMLESS_NORMALIZERS.get(type(splitter).__name__, ())
        if type(normalizer).__name__ not in harmless or not getattr(splitter, "use_regex", True):
            return False
        for token in self._tokenizer.get_added_tokens_decoder().values():
            normalised = normalizer.normalize_str(token.content) if normalizer else ""
            if token.rstrip or any(map(str.isspace, token.content + normalised)):
                return False
        return True

    @cached_property
    def _without_controls(self) -> Any:
        """A copy with the same ids, whose control tokens have names that no text holds.

        The library's `encode_special_tokens` would split `<unk>` too, and leaves the model's own.
        """
        hidden = {self.symbols[index]: f"\0{index}\0" for index in self._control_ids()}
        description = json.loads(self._tokenizer.to_str())
        description["post_processor"] = None
        for token in description["added_tokens"]:
            if token["content"] in hidden:
                token.update(content=hidden[token["content"]], normalized=False)
        model = description["model"]
        if isinstance(vocabulary := model["vocab"], list):
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in vocabulary]
        else:
            model["vocab"] = {hidden.get(piece, piece): n for piece, n in vocabulary.items()}
        if unknown := model.get("unk_token"):
            model["unk_token"] = hidden.get(unknown, unknown)
            if not self.splits_words:  # It may have had no word to be unknown so far.
                model["vocab"].setdefault(model["unk_token"], self._unk)
        if "merges" in model:
            prefix = model.get("continuing_subword_prefix") or ""
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if hidden.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
            ]
        return _library().Tokenizer.from_str(json.dumps(description))

    @cached_property
    def encoding_identity(self) -> str:
        description = json.dumps(json.loads(self._tokenizer.to_str()), sort_keys=True)
        return keys.digest(description, str(self._eos))

    def to_json(self) -> str:
        """A `tokenizer.json` that gives the same ids."""
        copy = _library().Tokenizer.from_str(self._tokenizer.to_str())
        if self._padding:  # It names the padding token.
            copy.enable_padding(**self._padding)
        return copy.to_str()

    def _template_ends(self) -> tuple[str | None, str | None]:
        """The tokens that the tokenizer itself puts before and after a text."""
        marker = _library().Encoding.merge([])
        marker.pad(1, pad_id=len(self.symbols), pad_token="")
        ids = self._tokenizer.post_process(marker).ids
        place = ids.index(len(self.symbols))
        before, after = ids[:place], ids[place + 1 :]
        first, last = (
            self._tokenizer.id_to_token(end[0]) if end else None for end in (before, after)
        )
        return first, last

    def _special(self, role: str, stated: str | None) -> int:
        names = _USUAL_NAMES[role]
        known = (self.indices[name] for name in (stated, *names) if name in self.indices)
        if (index := next(known, None)) is None:
            index = self.indices[names[0]] = len(self.symbols)
            self.symbols.append(names[0])
        return index


def parse_tokenizer(text: str, name: str) -> TokenizerDictionary:
    library = _library()
    try:
        tokenizer = library.Tokenizer.from_str(text)
    except Exception as error:
        raise DataError(
            f"{name} is not a {TOKENIZER_FILE} ({str(error)[:200]}). "
            'A tokenizer of transformers writes one with "save_pretrained".'
        ) from None
    return TokenizerDictionary(tokenizer, name)


def fetch_tokenizer(name: str) -> TokenizerDictionary:
    library = _library()
    try:
        tokenizer = library.Tokenizer.from_pretrained(name)
    except Exception as error:
        raise DataError(
            f'The tokenizer "{name}" is no file here, and Hugging Face gives no {TOKENIZER_FILE} '
            f"for it ({summarise(error).splitlines()[0][:200]}). Check the name, or set tokenizer "
            "to the path of a copy."
        ) from None
    return TokenizerDictionary(tokenizer, name)


def _library() -> Any:
    library = import_extra("tokenizers", "tokenizers", "The key tokenizer", _REQUIREMENT)
    if not library.__version__.startswith("0."):
        raise ConfigError(
            f"The key tokenizer cannot use tokenizers {library.__version__}: "
            f'"pip install {_REQUIREMENT}".'
        )
    return library
