"""Batches of token blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from taskdata import keys
from taskdata.config.schema import setting
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import Dataset, Draw
from taskdata.modalities import Modality
from taskdata.modalities.masking import MaskSettings, draw_masks, require_complete
from taskdata.modalities.splits import CorpusConfig
from taskdata.modalities.text.bert import BertMasking
from taskdata.modalities.text.blocks import BreakMode, cut_blocks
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
class TextDataset(Dataset):
    """Each sample is `<s>` and a block of tokens."""

    mode = Modality.TEXT

    def __init__(self, cfg: TextConfig, split: str, dictionary: Dictionary | None = None) -> None:
        require_complete(cfg.precompute_mask_config)
        self.cfg = cfg
        where = find_text(cfg, split)
        where.voice_doubts()
        dictionary = dictionary or choose_dictionary(cfg, cfg.dictionary, cfg.max_words)
        self._vocabulary_size, self._vocabulary = len(dictionary), dictionary.fingerprint
        self._bert = _bert_masking(cfg, dictionary)
        self._names, self._files = zip(*open_tokens(where, dictionary).items(), strict=True)

        size, mode = cfg.tokens_per_sample - 1, cfg.sample_break_mode
        blocks = [cut_blocks(file.line_lengths, size, mode) for file in self._files]
        self._blocks = np.concatenate(blocks)
        self._first_blocks = np.cumsum([0, *map(len, blocks)])
        if not len(self._blocks):
            raise DataError(f"{where.address} holds no text: it is empty. Check the path.")
        self.sizes = self._shortened(self._blocks[:, 1] - self._blocks[:, 0] + 1)
        self._longest = max(int(self.sizes.max()), cfg.tokens_per_sample)
        self.too_long_advice = "lower {key}.tokens_per_sample"
        if self._longest > cfg.tokens_per_sample:
            self.too_long_advice = (
                "cut lines to tokens_per_sample with {key}.shorten_method=random_crop"
            )
        self.default_limits = Limits(max_tokens=max(_DEFAULT_MAX_TOKENS, cfg.tokens_per_sample))
        if (selected := where.select(lambda: np.arange(len(self._blocks)))) is not None:
            self.ids = np.flatnonzero(selected).astype(np.uint32)

    def __len__(self) -> int:
        return len(self._blocks if self.ids is None else self.ids)

    def address(self, index: int) -> str:
        start, end = self._blocks[index]
        part = self._first_blocks.searchsorted(index, "right") - 1
        return f"{self._names[part]}[tokens {start}:{end}]"

    def fingerprint(self) -> str:
        return keys.digest(self._vocabulary, *(file.fingerprint() for file in self._files))

    def encoder_settings(self) -> dict[str, Any]:
        return {
            "vocab_size": self._vocabulary_size,
            "dictionary_fingerprint": self._vocabulary,
            "max_source_positions": self._longest,
            "skip_masking": self._bert is None,
        }

    def load(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The padded blocks and their lengths."""
        starts, ends = self._blocks[ids].T
        lengths = ends - starts + 1
        tokens = np.full((len(ids), lengths.max()), PAD, np.int64)
        tokens[:, 0] = BOS
        parts = self._first_blocks.searchsorted(ids, "right") - 1
        spans = zip(tokens, parts.tolist(), starts.tolist(), ends.tolist(), strict=True)
        for row, part, start, end in spans:
            row[1 : end - start + 1] = self._files[part].tokens[start:end]
        unsigned = tokens.view(np.uint64)  # So that one comparison finds negative ids too.
        if unsigned.max() >= self._vocabulary_size:
            worst = int(unsigned.max(axis=1).argmax())
            raise SampleError(
                f"{self.address(int(ids[worst]))} has the id {unsigned.max()}, but the dictionary "
                f"has {self._vocabulary_size} tokens. Use the dict.txt that it was binarised with."
            )
        return tokens, lengths

    def transform(self, loaded: tuple[np.ndarray, np.ndarray], draw: Draw) -> dict[str, Any]:
        tokens, whole_lengths = loaded
        lengths = self._shortened(whole_lengths)
        padding = padding_mask(lengths)
        if padding.shape != tokens.shape:
            crops = self.cfg.shorten_method == "random_crop" and draw.training
            starts = draw.uniform(1, "crop") * (whole_lengths - lengths + 1)[:, None] * crops
            places = starts.astype(np.int64) + np.arange(padding.shape[1])
            places[:, 0] = 0
            tokens = np.take_along_axis(tokens, places, axis=1)

        net_input = {"source": tokens, "padding_mask": padding}
        batch = {"net_input": net_input, "ntokens": lengths.sum()}
        if self._bert is not None:
            net_input["source"], target = self._bert(tokens, padding, draw.keys)
            batch["target"] = net_input["target"] = target
        elif masks := self.cfg.precompute_mask_config:
            net_input["precomputed_mask"] = draw_masks(draw.keys, lengths, tokens.shape[1], masks)
        return batch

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
