"""Batches of token blocks."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from taskdata import keys
from taskdata.config.schema import setting
from taskdata.corpus.labels.classes import Classes
from taskdata.corpus.summary import Understood
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import (
    Dataset,
    Draw,
    ExtraFingerprints,
    LoadTraits,
    PreloadRequest,
    pickled_state,
)
from taskdata.loading.preloading import page_in
from taskdata.modalities import Modality
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.text.bert import BertMasking
from taskdata.modalities.text.blocks import Blocks
from taskdata.modalities.text.corpus import TextCorpus, TextCorpusConfig
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import counted_dictionary, given_dictionary
from taskdata.modalities.text.hold_out import held_out_lines, one_side
from taskdata.modalities.text.labels import read_labels
from taskdata.modalities.text.token_digests import token_digests
from taskdata.modalities.text.tokens import Tokens, open_tokens
from taskdata.modalities.text.words import Words, find_words
from taskdata.planning.samplers.batching import Limits
from taskdata.registry import register_dataset

_DEFAULT_MAX_TOKENS = 4096


@dataclass
class TextConfig(TextCorpusConfig):
    tokens_per_sample: int = setting(
        512, "The length of a block, with its <s>.", at_least=2, at_most=1 << 31
    )
    shorten_method: Literal["none", "truncate", "random_crop"] = setting(
        "none", "What to do with a whole line that is longer than tokens_per_sample."
    )
    skip_masking: bool | None = setting(
        None, "Leave masking to the model. By default true in a sub-task or for data2vec_multi."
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


@register_dataset("text", dataclass=TextConfig)
class TextDataset(Dataset):
    """Each sample is `<s>` and a block of tokens."""

    mode = Modality.TEXT
    load_traits = LoadTraits(is_instant=True)

    def __init__(self, cfg: TextConfig, split: str, dictionary: Dictionary | None = None) -> None:
        require_complete(cfg.precompute_mask_config)
        self.cfg = cfg
        corpus = TextCorpus(cfg)
        found, summary = corpus.open(split)
        dictionary = dictionary or given_dictionary(corpus) or counted_dictionary([corpus])
        self.dictionary = dictionary
        self._vocabulary_size, self._vocabulary = len(dictionary), dictionary.fingerprint
        self._bos, self._pad = dictionary.bos(), dictionary.pad()
        self._words = find_words(dictionary) if cfg.mask_whole_words else None
        self._bert = _bert_masking(cfg, dictionary, self._words)
        files, mode = open_tokens(found, dictionary), cfg.reader().mode
        self._binarised = [own.file for own in files if own.source is None]
        is_train = split == cfg.train_split
        fraction = cfg.valid_fraction if cfg.subsets_for(split).is_train else 0
        if not any(len(own.file) for own in files):
            raise _no_text(files[0].address if files else corpus.address)
        if fraction and mode != "eos":
            files = one_side(files, dictionary, fraction, mode, is_valid=not is_train)
        self._names = [own.address for own in files]
        self._parts = [Blocks(own.file, cfg.tokens_per_sample - 1, mode) for own in files]
        self._first_ids = list(itertools.accumulate(map(len, self._parts), initial=0))
        classes, self._labels, self._blank_lines = Classes(), None, 0
        if mode == "eos":
            are_blank = list(map(_blank_lines, files))
            is_kept = ~np.concatenate(are_blank)
            self._blank_lines = len(is_kept) - int(is_kept.sum())
            if fraction:
                is_kept &= held_out_lines(files, dictionary, fraction, mode) != is_train
            self.ids = None if is_kept.all() else np.flatnonzero(is_kept).astype(np.uint32)
            if cfg.label_column:
                classes, self._labels = read_labels(corpus, found, are_blank)
        if not len(self):
            raise _no_text(files[0].address)
        #: The names of the classes, in the order of their labels. All splits have the same.
        self.classes = classes.names
        self._understood = Understood(summary, classes, fraction, is_train)
        self.sizes = self._shortened(np.concatenate([part.lengths() for part in self._parts]) + 1)
        self._longest = max(int(self.sizes.max()), cfg.tokens_per_sample)
        self.too_long_advice = "lower {key}.tokens_per_sample"
        if self._longest > cfg.tokens_per_sample:
            self.too_long_advice = (
                "cut lines to tokens_per_sample with {key}.shorten_method=random_crop"
            )
        self.default_limits = Limits(max_tokens=max(_DEFAULT_MAX_TOKENS, cfg.tokens_per_sample))

    def __len__(self) -> int:
        return self._first_ids[-1] if self.ids is None else len(self.ids)

    def address(self, index: int) -> str:
        part, start, end = self._locate(index)
        if self.cfg.label_column:
            return f"{self._names[part]}[row {index - self._first_ids[part] + 1}]"
        return f"{self._names[part]}[tokens {start}:{end}]"

    def describe(self) -> str:
        labels = self._labels if self.ids is None else self.labels(self.ids)
        blank = [f"{self._blank_lines:,} with no text"] if self._blank_lines else []
        return self._understood.line(len(self), labels, blank)

    def fingerprint(self) -> str:
        files = (part.file.fingerprint() for part in self._parts)
        return keys.digest(
            self._vocabulary, *files, *([] if self._labels is None else [self._labels])
        )

    def extra_fingerprints(self) -> ExtraFingerprints:
        return ExtraFingerprints(token_digests(self._binarised))

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "sizes", "dictionary", "_binarised")

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """-100 for a sample that is in no class, or None if that holds for the whole split."""
        return None if self._labels is None else self._labels[ids]

    def encoder_settings(self) -> dict[str, Any]:
        return {
            "vocab_size": self._vocabulary_size,
            "dictionary_fingerprint": self._vocabulary,
            "pad_index": self._pad,
            "max_source_positions": self._longest,
            "skip_masking": self._bert is None,
        }

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        if preload:
            page_in([part.file.tokens for part in self._parts], preload.name)

    def load(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The padded blocks, and their lengths unless no block is padded."""
        blocks = lengths = None
        if len(self._parts) == 1:
            self._parts[0].require_unchanged()
            blocks = self._parts[0].gather(ids)
        if blocks is None:
            blocks, lengths = self._gather_unevenly(ids)
        highest = blocks.item(blocks.argmax())  # max() takes longer to begin than this to end.
        if highest >= self._vocabulary_size or (blocks.dtype.kind == "i" and blocks.min() < 0):
            row, place = np.argwhere(
                (blocks < 0) | (blocks.astype(np.int64) >= self._vocabulary_size)
            )[0]
            raise SampleError(
                f"{self.address(int(ids[row]))} has the id {blocks[row, place]}, but the "
                f"dictionary has {self._vocabulary_size} tokens. "
                "Use the dict.txt that it was binarised with."
            )
        return blocks, lengths

    def transform(self, loaded: tuple[np.ndarray, np.ndarray | None], draw: Draw) -> dict[str, Any]:
        blocks, block_lengths = loaded
        tokens = np.empty((len(blocks), blocks.shape[1] + 1), np.int64)
        tokens[:, 0], tokens[:, 1:] = self._bos, blocks
        if block_lengths is None:
            lengths, count = np.empty(len(tokens), np.int64), tokens.size
            lengths.fill(tokens.shape[1])
            padding: np.ndarray = np.zeros(tokens.shape, bool)
        else:
            lengths = self._shortened(block_lengths + 1)
            padding, count = padding_mask(lengths), sum(lengths.tolist())
            if padding.shape != tokens.shape:
                crops = self.cfg.shorten_method == "random_crop" and draw.training
                starts = draw.uniform(1, "crop") * (block_lengths - lengths + 2)[:, None] * crops
                places = starts.astype(np.int64) + np.arange(padding.shape[1])
                places[:, 0] = 0
                tokens = np.take_along_axis(tokens, places, axis=1)

        net_input = {"source": tokens, "padding_mask": padding}
        batch = {"net_input": net_input, "ntokens": count}
        if self._labels is not None:
            batch["target"] = self._labels[draw.ids]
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

    def _locate(self, index: int) -> tuple[int, int, int]:
        """A block's file, and its start and end there."""
        part = bisect.bisect(self._first_ids, index) - 1
        return part, *self._parts[part].span(index - self._first_ids[part])

    def _gather_unevenly(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self._parts) > 1:
            for after in {bisect.bisect(self._first_ids, index) for index in ids.tolist()}:
                self._parts[after - 1].require_unchanged()
        spans = [self._locate(index) for index in ids.tolist()]
        lengths = np.array([end - start for _, start, end in spans])
        blocks = np.full((len(ids), lengths.max()), self._pad, np.int64)
        for row, (part, start, end) in zip(blocks, spans, strict=True):
            row[: end - start] = self._parts[part].file.read(start, end)
        return blocks, lengths

    def _shortened(self, lengths: np.ndarray) -> np.ndarray:
        if self.cfg.shorten_method == "none":
            return lengths
        return np.minimum(lengths, self.cfg.tokens_per_sample)


def _blank_lines(tokens: Tokens) -> np.ndarray:
    """Binarised text keeps fairseq's blocks, which has a sample for each."""
    return (tokens.file.line_lengths == 1) & (tokens.source is not None)


def _no_text(address: str) -> DataError:
    return DataError(f"{address} holds no text: it is empty. Check the path.")


def _bert_masking(
    cfg: TextConfig, dictionary: Dictionary, words: Words | None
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
