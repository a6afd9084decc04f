"""Batches of token blocks."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from taskdata import keys
from taskdata.config.schema import setting
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import Draw, IndexedDataset
from taskdata.modalities import Modality
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.splits import CorpusConfig
from taskdata.modalities.text.bert import BertMasking
from taskdata.modalities.text.blocks import Blocks, BreakMode
from taskdata.modalities.text.corpus import choose_dictionary, find_text, open_tokens
from taskdata.modalities.text.dictionary import BOS, PAD, Dictionary
from taskdata.planning.batching import Limits
from taskdata.registry import register_dataset

_DEFAULT_MAX_TOKENS = 4096


@dataclass
class TextConfig(CorpusConfig):
    data: str | None = setting(
        None, "A .txt file, or a folder with train.idx, train.txt, train/ or any .txt files."
    )
    dictionary: str | None = setting(
        None, "A dict.txt. By default the data's own, or one counted from the raw train split."
    )
    max_words: int | None = setting(
        None, "When counting a dictionary, keep this many of the commonest words.", at_least=1
    )
    tokens_per_sample: int = setting(512, "The length of a block, with its <s>.", at_least=2)
    sample_break_mode: BreakMode = setting(
        "none", "Cut anywhere, pack whole lines, pack them up to blank lines, or take each alone."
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
    precompute_mask_config: MaskSettings | None = setting(
        None, "Draw data2vec's masks in the loader. Keys left out, or all with {}, are the model's."
    )

    def check(self) -> None:
        if self.leave_unmasked_prob + self.random_token_prob > 1:
            raise ConfigError("leave_unmasked_prob and random_token_prob add up to over 1.")


@register_dataset("text", dataclass=TextConfig)
class TextDataset(IndexedDataset):
    """Each sample is `<s>` and a block of tokens."""

    mode = Modality.TEXT
    is_instant = True

    def __init__(self, cfg: TextConfig, split: str, dictionary: Dictionary | None = None) -> None:
        require_complete(cfg.precompute_mask_config)
        self.cfg = cfg
        where = find_text(cfg, split)
        where.voice_doubts()
        dictionary = dictionary or choose_dictionary(cfg, cfg.dictionary, cfg.max_words)
        self._vocabulary_size, self._vocabulary = len(dictionary), dictionary.fingerprint
        self._bert = _bert_masking(cfg, dictionary)
        files = open_tokens(where, dictionary)
        size, mode = cfg.tokens_per_sample - 1, cfg.sample_break_mode
        self._names = list(files)
        self._parts = [Blocks(file, size, mode) for file in files.values()]
        self._first_ids = list(itertools.accumulate(map(len, self._parts), initial=0))
        if not self._first_ids[-1]:
            raise DataError(f"{where.address} holds no text: it is empty. Check the path.")
        self.sizes = self._shortened(np.concatenate([part.lengths() for part in self._parts]) + 1)
        self._longest = max(int(self.sizes.max()), cfg.tokens_per_sample)
        self.too_long_advice = "lower {key}.tokens_per_sample"
        if self._longest > cfg.tokens_per_sample:
            self.too_long_advice = (
                "cut lines to tokens_per_sample with {key}.shorten_method=random_crop"
            )
        self.default_limits = Limits(max_tokens=max(_DEFAULT_MAX_TOKENS, cfg.tokens_per_sample))
        if (selected := where.select(lambda: np.arange(self._first_ids[-1]))) is not None:
            self.ids = np.flatnonzero(selected).astype(np.uint32)

    def __len__(self) -> int:
        return self._first_ids[-1] if self.ids is None else len(self.ids)

    def address(self, index: int) -> str:
        part, start, end = self._locate(index)
        return f"{self._names[part]}[tokens {start}:{end}]"

    def fingerprint(self) -> str:
        return keys.digest(self._vocabulary, *(part.file.fingerprint() for part in self._parts))

    def encoder_settings(self) -> dict[str, Any]:
        return {
            "vocab_size": self._vocabulary_size,
            "dictionary_fingerprint": self._vocabulary,
            "max_source_positions": self._longest,
            "skip_masking": self._bert is None,
        }

    def load(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The padded blocks, and their lengths unless no block is padded."""
        blocks = self._parts[0].gather(ids) if len(self._parts) == 1 else None
        lengths = None
        if blocks is None:
            blocks, lengths = self._gather_unevenly(ids)
        if blocks.max() >= self._vocabulary_size or (blocks.dtype.kind == "i" and blocks.min() < 0):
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
        tokens[:, 0], tokens[:, 1:] = BOS, blocks
        if block_lengths is None:
            whole_lengths = lengths = np.full(len(tokens), tokens.shape[1])
            padding: np.ndarray = np.zeros(tokens.shape, bool)
        else:
            whole_lengths = block_lengths + 1
            lengths = self._shortened(whole_lengths)
            padding = padding_mask(lengths)
        if padding.shape != tokens.shape:
            crops = self.cfg.shorten_method == "random_crop" and draw.training
            starts = draw.uniform(1, "crop") * (whole_lengths - lengths + 1)[:, None] * crops
            places = starts.astype(np.int64) + np.arange(padding.shape[1])
            places[:, 0] = 0
            tokens = np.take_along_axis(tokens, places, axis=1)

        net_input = {"source": tokens, "padding_mask": padding}
        batch = {"net_input": net_input, "ntokens": sum(lengths.tolist())}
        if self._bert is not None:
            net_input["source"], target = self._bert(tokens, lengths, padding, draw.keys)
            batch["target"] = net_input["target"] = target
        elif masks := self.cfg.precompute_mask_config:
            net_input["precomputed_mask"] = draw_masks(draw.keys, lengths, tokens.shape[1], masks)
        return batch

    def _locate(self, index: int) -> tuple[int, int, int]:
        """A block's file, and its start and end there."""
        part = bisect.bisect(self._first_ids, index) - 1
        return part, *self._parts[part].span(index - self._first_ids[part])

    def _gather_unevenly(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spans = [self._locate(index) for index in ids.tolist()]
        lengths = np.array([end - start for _, start, end in spans])
        blocks = np.full((len(ids), lengths.max()), PAD, np.int64)
        for row, (part, start, end) in zip(blocks, spans, strict=True):
            row[: end - start] = self._parts[part].file.tokens[start:end]
        return blocks, lengths

    def _shortened(self, lengths: np.ndarray) -> np.ndarray:
        if self.cfg.shorten_method == "none":
            return lengths
        return np.minimum(lengths, self.cfg.tokens_per_sample)


def _bert_masking(cfg: TextConfig, dictionary: Dictionary) -> BertMasking | None:
    probabilities = cfg.mask_prob, cfg.leave_unmasked_prob, cfg.random_token_prob
    if cfg.skip_masking is False and cfg.precompute_mask_config is not None:
        raise ConfigError("precompute_mask_config replaces BERT's masks. Set skip_masking=true.")
    if cfg.skip_masking is False:
        return BertMasking(*probabilities, dictionary.mask(), len(dictionary))
    for key in ("mask_prob", "leave_unmasked_prob", "random_token_prob"):
        if getattr(cfg, key) not in (0, getattr(TextConfig, key)):
            raise ConfigError(
                f"{key} is for BERT's masks, which are off. Set skip_masking=false. The keys of "
                "data2vec's masks are under model.modalities.text."
            )
    return None
