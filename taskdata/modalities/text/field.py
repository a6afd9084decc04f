"""From tokens, or a sentence, to a row of a batch."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from taskdata.config.schema import setting
from taskdata.corpus.config import BreakMode, TextCorpusConfig, VocabularyConfig
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.corpus.text_corpus import TextCorpus
from taskdata.errors import ConfigError, DataError, StateError, TaskdataError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import Draw, pickled_state
from taskdata.loading.field import FEWEST_TOKENS, Field, Inspection, Transform
from taskdata.modalities.masking import MaskSettings, draw_masks
from taskdata.modalities.text.bert import BertMasking, Words, find_words
from taskdata.modalities.text.dictionary import Dictionary, format_dictionary
from taskdata.modalities.text.dictionary_choice import given_dictionary, parse_as
from taskdata.modalities.text.numbered import NUMBERS_FILE, NumberedDictionary
from taskdata.modalities.text.tokenizer import TOKENIZER_FILE, TokenizerDictionary
from taskdata.planning.samplers.batching import Limits
from taskdata.planning.samplers.packing import PackSamplerConfig
from taskdata.tasks.blending import corpus_configs

_DEFAULT_MAX_TOKENS = 4096


@dataclass
class TokensConfig(VocabularyConfig):
    tokens_per_sample: int = setting(
        512, "The length of a block, with its <s>.", at_least=2, at_most=1 << 31
    )
    shorten_method: Literal["none", "truncate", "random_crop"] = setting(
        "none", "What to do with a whole line that is longer than tokens_per_sample."
    )

    def counts_dictionary(self) -> bool:
        return not (self.dictionary or self.tokenizer)

    def keys_for_dictionary(self, checkpoint: Path) -> dict[str, str | None]:
        has_dictionary, folder = (checkpoint / DICTIONARY_FILE).is_file(), checkpoint.absolute()
        has_dictionary |= (checkpoint / NUMBERS_FILE).is_file()
        unset = dict.fromkeys(("tokenizer", "dictionary", "max_words"))
        if (checkpoint / TOKENIZER_FILE).is_file() and (self.tokenizer or not has_dictionary):
            return {**unset, "tokenizer": str(folder)}
        return {**unset, "dictionary": str(folder)} if has_dictionary else {}


@dataclass
class TextFieldConfig(TokensConfig):
    skip_masking: bool | None = setting(
        None,
        "Leave masking to the model. By default true, unless masked_lm is task, model and loss.",
    )
    mask_prob: float = setting(0.15, "The share of tokens to predict.", above=0, at_most=1)
    leave_unmasked_prob: float = setting(
        0.1, "The share of those left as they are.", at_least=0, at_most=1
    )
    random_token_prob: float = setting(
        0.1, "The share of those replaced by a random word.", at_least=0, at_most=1
    )
    mask_whole_words: bool = setting(
        False, "Mask all of a word's tokens or none. The loader then draws data2vec's masks too."
    )
    precompute_mask_config: MaskSettings | None = setting(
        None, "Draw data2vec's masks in the loader. Keys left out, or all with {}, are the model's."
    )

    def check(self) -> None:
        super().check()
        if self.leave_unmasked_prob + self.random_token_prob > 1:
            raise ConfigError("leave_unmasked_prob and random_token_prob add up to over 1.")


@dataclass
class TokenCorpusConfig(TokensConfig, TextCorpusConfig):
    def check(self) -> None:
        super().check()
        if self.packs and self.sample_break_mode == "complete":
            raise ConfigError(
                'sample_break_mode=complete joins lines itself, and so does the sampler "pack". '
                "Remove one of the two."
            )

    @property
    def packs(self) -> bool:
        """Whether it is a task's, whose sampler packs whole documents."""
        return isinstance(getattr(self, "sampler", None), PackSamplerConfig)

    @property
    def break_mode(self) -> BreakMode:
        mode = super().break_mode
        return "eos" if self.packs and mode != "complete_doc" else mode

    def counts_dictionary(self) -> bool:
        if not super().counts_dictionary():
            return False
        with suppress(TaskdataError):  # Loading reports it, unless the sub-task is off.
            return not any(given_dictionary(TextCorpus(cfg)) for cfg in corpus_configs(self))
        return True


@dataclass
class TextConfig(TextFieldConfig, TokenCorpusConfig):
    pass


class TextField(Field):
    saved_keys: ClassVar[tuple[str, ...]] = ("tokens_per_sample", "shorten_method")
    fault_kinds: ClassVar[tuple[str, ...]] = ("unknown_tokens",)
    dictionary: Dictionary
    #: How many tokens a row has besides its block's.
    added_tokens = 1

    def __init__(self, cfg: TextFieldConfig, dictionary: Dictionary) -> None:
        self.cfg, self.dictionary = cfg, dictionary
        self._bos, self._eos, self._unk = dictionary.bos(), dictionary.eos(), dictionary.unk()
        self._words = find_words(dictionary) if cfg.mask_whole_words else None
        self._bert = _bert_masking(cfg, dictionary, self._words)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "dictionary")

    def dictionary_file(self) -> tuple[str, str]:
        if isinstance(self.dictionary, TokenizerDictionary):
            return TOKENIZER_FILE, self.dictionary.to_json()
        if isinstance(self.dictionary, NumberedDictionary):
            return NUMBERS_FILE, self.dictionary.to_json()
        return DICTIONARY_FILE, format_dictionary(self.dictionary)

    @classmethod
    def from_export(cls, cfg: TextConfig, dictionary_file: tuple[str, bytes] | None) -> TextField:
        if dictionary_file is None:
            raise StateError("Its preprocessing.json is damaged. Use another copy.")
        name, data = dictionary_file
        return cls(cfg, parse_as(name, io.BytesIO(data), name))

    def preprocess(self, inputs: list[Any], transform: Transform) -> dict[str, np.ndarray]:
        """Each as a line is with sample_break_mode=eos."""
        if transform is not None:
            raise ConfigError("transform is for audio and images. Change the text itself.")
        for text in inputs:
            if not isinstance(text, str):
                raise DataError(f"Give the text itself as a str, not a {type(text).__name__}.")
        ids, counts = self.encode(inputs)
        draw = Draw(np.arange(len(inputs)), 0, training=False)
        net_input = self.stack_lines(ids, counts, draw)["net_input"]
        # A plugin's model that never saw padding need not take the argument.
        return net_input if net_input["padding_mask"].any() else {"source": net_input["source"]}

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        return self.dictionary.encode([text.strip() for text in texts])

    def stack_lines(self, ids: np.ndarray, counts: np.ndarray, draw: Draw) -> dict[str, Any]:
        """`stack`, for texts as `encode` gives them."""
        padding = padding_mask(counts + 1)
        lines = np.full(padding.shape, self.dictionary.pad())
        lines[~padding] = np.insert(ids, np.cumsum(counts), self._eos)
        return self.stack(lines, counts + 1, draw)

    def default_limits(self) -> Limits:
        return Limits(max_tokens=max(_DEFAULT_MAX_TOKENS, self.cfg.tokens_per_sample))

    def encoder_settings(self, longest: int) -> dict[str, Any]:
        return self._embedding_keys(longest) | {"skip_masking": self.cfg.skip_masking is not False}

    def _embedding_keys(self, longest: int) -> dict[str, Any]:
        return {
            "vocab_size": len(self.dictionary),
            "dictionary_fingerprint": self.dictionary.fingerprint,
            "pad_index": self.dictionary.pad(),
            "max_source_positions": longest,
        }

    def stack(
        self,
        blocks: np.ndarray,
        block_lengths: np.ndarray | None,
        draw: Draw,
        labels: np.ndarray | None = None,
    ) -> dict[str, Any]:
        """The batch of these padded blocks, whose lengths are None if none is padded.

        `labels` are those of the whole split, by id.
        """
        tokens = np.empty((len(blocks), blocks.shape[1] + 1), np.int64)
        tokens[:, 0], tokens[:, 1:] = self._bos, blocks
        if block_lengths is None:
            lengths, count = np.empty(len(tokens), np.int64), tokens.size
            lengths.fill(tokens.shape[1])
            padding: np.ndarray = np.zeros(tokens.shape, bool)
        else:
            lengths = self.shortened(block_lengths + 1)
            padding, count = padding_mask(lengths), sum(lengths.tolist())
            if padding.shape != tokens.shape:
                crops = self.cfg.shorten_method == "random_crop" and draw.training
                starts = draw.uniform(1, "crop") * (block_lengths - lengths + 2)[:, None] * crops
                places = starts.astype(np.int64) + np.arange(padding.shape[1])
                places[:, 0] = 0
                tokens = np.take_along_axis(tokens, places, axis=1)

        net_input = {"source": tokens, "padding_mask": padding}
        batch = {"net_input": net_input, "ntokens": count}
        if labels is not None:
            batch["target"] = labels[draw.ids]
        if self._bert is not None:
            net_input["source"], target = self._bert(tokens, lengths, padding, draw.keys)
            batch["target"] = net_input["target"] = target
        elif masks := self.cfg.precompute_mask_config:
            net_input["precomputed_mask"] = self._draw_masks(tokens, lengths, draw, masks)
        return batch

    def _draw_masks(
        self, tokens: np.ndarray, lengths: np.ndarray, draw: Draw, masks: MaskSettings
    ) -> np.ndarray:
        if self._words is None:
            return draw_masks(draw.keys, lengths, tokens.shape[1], masks)
        numbers, counts = self._words.number(tokens, lengths)
        words = draw_masks(draw.keys, counts, tokens.shape[1], masks)
        # Each <pad> counts as a word past the row's last, and those are never masked.
        return np.take_along_axis(words, np.repeat(numbers, len(words) // len(tokens), 0), 1)

    def pad_values(self) -> Mapping[str, float]:
        return dict.fromkeys(("source", "target"), self.dictionary.pad())

    def shortened(self, lengths: np.ndarray) -> np.ndarray:
        if self.cfg.shorten_method == "none":
            return lengths
        return np.minimum(lengths, self.cfg.tokens_per_sample)

    def masked_positions(self, net_input: Mapping[str, Any]) -> np.ndarray | None:
        """BERT's `target` has <pad> wherever nothing is masked."""
        if getattr(net_input.get("target"), "shape", None) != net_input["source"].shape:
            return None
        return np.asarray(net_input["target"]) != self.dictionary.pad()

    def inspect(self, tokens: np.ndarray) -> Inspection:
        count, unknown = len(tokens), int(np.count_nonzero(tokens == self._unk))
        if count < FEWEST_TOKENS:
            return Inspection(tokens=count, unknown=unknown)
        ends = np.flatnonzero(tokens == self._eos).tolist()
        lines = b"".join(
            hashlib.blake2b(tokens[before + 1 : end].data, digest_size=8).digest()
            for before, end in zip([-1, *ends], ends, strict=False)
            if end - before > FEWEST_TOKENS
        )
        fault = None
        if 2 * unknown > count:
            fault = "unknown_tokens", f"{unknown} of its {count} tokens are not in the dictionary"
        digest = hashlib.sha256(tokens.data).digest()
        return Inspection(digest, fault, tokens=count, unknown=unknown, lines=lines)


def _bert_masking(
    cfg: TextFieldConfig, dictionary: Dictionary, words: Words | None
) -> BertMasking | None:
    probabilities = cfg.mask_prob, cfg.leave_unmasked_prob, cfg.random_token_prob
    if cfg.skip_masking is False and cfg.precompute_mask_config is not None:
        raise ConfigError("precompute_mask_config replaces BERT's masks. Set skip_masking=true.")
    if cfg.skip_masking is False:
        ordinary = np.delete(np.arange(len(dictionary)), dictionary.special_ids())
        if not len(ordinary):
            raise DataError("The dictionary has only special tokens. Use one with words.")
        return BertMasking(*probabilities, dictionary.mask(), dictionary.pad(), ordinary, words)
    if words is not None and cfg.precompute_mask_config is None:
        raise ConfigError(
            "mask_whole_words is set, but no masks are drawn here. "
            "Set skip_masking=false or precompute_mask_config."
        )
    for key in ("mask_prob", "leave_unmasked_prob", "random_token_prob"):
        if getattr(cfg, key) not in (0, getattr(TextConfig, key)):
            raise ConfigError(
                f"{key} is for BERT's masks, which are off. Set skip_masking=false. The keys of "
                "data2vec's masks are under model.modalities.text."
            )
    return None
