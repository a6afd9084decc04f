"""Text whose every token is the target of the one before, and the task `language_modeling`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.config.schema import setting
from taskdata.corpus.classes import NO_CLASS
from taskdata.errors import ConfigError
from taskdata.loading.dataset import Dataset, Draw, overrides
from taskdata.loading.field import Inspection
from taskdata.loading.joining import Parts
from taskdata.loading.packing import Rows
from taskdata.modalities.text.dataset import TextDataset, TextTask
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.field import TextField, TokenCorpusConfig
from taskdata.registry import register_dataset, register_task
from taskdata.tasks.blending import BlendConfig
from taskdata.tasks.config import TaskConfig, criterion_in


@dataclass
class CausalTextConfig(TokenCorpusConfig):
    tokens_per_sample: int = setting(
        1024, "The length of a block, or of a packed row.", at_least=2, at_most=1 << 31
    )
    add_bos_token: bool = setting(False, "Begin each sample with <s>.")
    pad_to_fixed_length: bool = setting(False, "Pad every row to tokens_per_sample.")
    max_target_positions: int | None = setting(
        None, "The model's positions, if more than the longest sample's.", at_least=1
    )


class CausalTextField(TextField):
    saved_keys = (*TextField.saved_keys, "add_bos_token")
    cfg: Any

    def __init__(self, cfg: CausalTextConfig, dictionary: Dictionary) -> None:
        self.cfg, self.dictionary, self.added_tokens = cfg, dictionary, int(cfg.add_bos_token)
        self._bos, self._eos, self._unk = dictionary.bos(), dictionary.eos(), dictionary.unk()
        # A pretrained model has no embedding for a token that its tokenizer lacks.
        self._pad = dictionary.pad() if dictionary.pad() < self._eos else self._eos

    def encoder_settings(self, longest: int) -> dict[str, Any]:
        longest = max(longest, self.cfg.max_target_positions or 0)
        return self._embedding_keys(longest) | {"predicts_next": True}

    def pad_values(self) -> Mapping[str, float]:
        return {"source": self._pad}

    def masked_positions(self, net_input: Mapping[str, Any]) -> None:
        return None

    def stack_lines(self, ids: np.ndarray, counts: np.ndarray, draw: Draw) -> dict[str, Any]:
        """For a model in use: each text's tokens and `</s>`, with no targets."""
        texts = [np.append(own, self._eos) for own in np.split(ids, counts.cumsum()[:-1])]
        inputs = self.rows(texts, [NO_CLASS] * len(texts), draw)["net_input"]
        return {"net_input": {key: inputs[key] for key in ("source", "padding_mask")}}

    def rows(self, sources: list[np.ndarray], lasts: list[int], draw: Draw) -> dict[str, Any]:
        """A token's target is the next in its source. That of each source's last is in `lasts`."""
        cfg = self.cfg
        if cfg.shorten_method != "none":
            sources, lasts = self._shortened(sources, lasts, draw)
        if cfg.add_bos_token:
            sources = [np.append(self._bos, source) for source in sources]
        width = draw.row_size or cfg.tokens_per_sample * cfg.pad_to_fixed_length
        rows = Rows(list(map(len, sources)), width, packs=bool(draw.row_size))
        source = rows.of(sources, self._pad, np.int64)
        inputs = {"source": source, "target": (target := rows.shifted(source, lasts, NO_CLASS))}
        batch = (rows.packed_batch if draw.row_size else rows.padded_batch)(inputs)
        # The second is transformers' name for targets that need no shifting.
        return batch | {"target": target, "shift_labels": target}

    def _shortened(
        self, sources: list[np.ndarray], lasts: list[int], draw: Draw
    ) -> tuple[list[np.ndarray], list[int]]:
        most = self.cfg.tokens_per_sample - self.added_tokens
        crops = self.cfg.shorten_method == "random_crop" and draw.training
        chances, kept, targets = (draw.uniform(1, "crop")[:, 0] * crops).tolist(), [], []
        for source, last, chance in zip(sources, lasts, chances, strict=True):
            start = int(chance * (max(len(source) - most, 0) + 1))
            kept.append(source[start : start + most])
            targets.append(source.item(start + most) if start + most < len(source) else last)
        return kept, targets


@register_dataset("causal_text", dataclass=CausalTextConfig)
class CausalTextDataset(TextDataset):
    """A block is the target of the tokens one before. A packed or labelled text is the source."""

    field_class = CausalTextField
    cfg: Any
    _field: CausalTextField

    def __init__(
        self,
        cfg: Any,
        split: str,
        dictionary: Dictionary | None = None,
        max_broken_lines: int | None = None,
    ) -> None:
        super().__init__(cfg, split, dictionary, max_broken_lines)
        if cfg.pad_to_fixed_length and not cfg.packs and self.sizes is not None:
            self.sizes = np.maximum(self.sizes, cfg.tokens_per_sample)  # As max_tokens must count.

    def load(self, ids: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
        """What `CausalTextField.rows` takes."""
        spans, sources, lasts = self._spans(ids), [], []
        if self.cfg.packs or self.cfg.label_column:
            pieces = self._read([(file, span[0], span[-1]) for file, span in spans], ids)
            for piece, (_, span) in zip(pieces, spans, strict=True):
                sources.append(piece[:-1] if (goes_on := span[-1] > span[1]) else piece)
                lasts.append(piece.item(-1) if goes_on else NO_CLASS)
            return sources, lasts
        # Anywhere but in the middle of a stream, what comes before is the end of a text.
        back = self.cfg.break_mode == "none"
        pieces = self._read(
            [(file, max(start - back, 0), end) for file, (start, end) in spans], ids
        )
        for piece, (_, (start, _)) in zip(pieces, spans, strict=True):
            whole = piece if back and start else np.append(self._field._eos, piece)
            sources.append(whole[:-1])
            lasts.append(whole.item(-1))
        return sources, lasts

    def transform(self, loaded: tuple[list[np.ndarray], list[int]], draw: Draw) -> dict[str, Any]:
        batch = self._field.rows(*loaded, draw)
        if self._labels is None or not criterion_in(self.cfg):
            return batch
        return batch | {"target": self._labels[draw.ids]}

    def joined(self, parts: Parts) -> TextDataset:
        if not self.cfg.packs and len({bool(d.cfg.label_column) for d in parts.datasets}) > 1:
            raise ConfigError(
                "Labelled rows and blocks of text cannot share a batch. Set sampler=pack, or give "
                "all corpora a label_column or none."
            )
        return super().joined(parts)

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        if overrides(self, CausalTextDataset):
            return Dataset.inspect_samples(self, draw)
        return self._inspect_blocks(draw.ids)


@dataclass
class LanguageModelingConfig(BlendConfig, CausalTextConfig, TaskConfig):
    pass


@register_task("language_modeling", dataclass=LanguageModelingConfig)
class LanguageModelingTask(TextTask):
    """Each token's next, in blocks or packed documents. Without limits, a batch holds 4,096."""

    default_model = "transformer_lm"

    def open_dataset(self, cfg: Any, split: str) -> CausalTextDataset:
        cfg, name = self.context.own_split(cfg, split)
        return CausalTextDataset(cfg, name, self.dictionary, self.context.max_broken_lines)
