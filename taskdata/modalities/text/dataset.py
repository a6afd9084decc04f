"""Batches of token blocks, and the task that pretrains on them."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from taskdata import keys
from taskdata.corpus.classes import Classes
from taskdata.corpus.summary import SplitReport
from taskdata.corpus.text_corpus import TextCorpus
from taskdata.errors import DataError, SampleError, blame
from taskdata.loading.dataset import (
    Dataset,
    Draw,
    ExtraFingerprints,
    Lengths,
    LoadTraits,
    PreloadRequest,
    overrides,
    pickled_state,
)
from taskdata.loading.field import Inspection
from taskdata.loading.joining import Parts
from taskdata.loading.packing import Rows
from taskdata.loading.preloading import page_in
from taskdata.modalities import Modality
from taskdata.modalities.base import CorpusTask
from taskdata.modalities.masking import MaskSettings, require_complete
from taskdata.modalities.text.binarised import TokenFile, token_digests
from taskdata.modalities.text.blocks import Blocks, Documents
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import (
    counted_dictionary,
    given_dictionary,
)
from taskdata.modalities.text.field import TextConfig, TextField
from taskdata.modalities.text.foreign import MegatronFile, WithEnds
from taskdata.modalities.text.sharing import TextInputTask
from taskdata.modalities.text.tokens import Tokens, held_out_lines, one_side, open_tokens
from taskdata.registry import register_dataset, register_task
from taskdata.tasks.blending import BlendConfig, corpus_configs
from taskdata.tasks.config import TaskConfig, criterion_in


@register_dataset("text", dataclass=TextConfig)
class TextDataset(Dataset):
    """Each sample is `<s>` and a block of tokens."""

    mode = Modality.TEXT
    field_class: ClassVar[type[TextField]] = TextField
    load_traits = LoadTraits(is_instant=True)

    def __init__(
        self,
        cfg: TextConfig,
        split: str,
        dictionary: Dictionary | None = None,
        max_broken_lines: int | None = None,
    ) -> None:
        require_complete(getattr(cfg, "precompute_mask_config", None))
        self.cfg, self.row_size = cfg, cfg.tokens_per_sample
        corpus = TextCorpus(cfg, max_broken_lines)
        found = corpus.open(split)
        dictionary = dictionary or given_dictionary(corpus) or counted_dictionary([corpus])
        self.dictionary = dictionary
        self._vocabulary_size, self._vocabulary = len(dictionary), dictionary.fingerprint
        self._pad, self._field = dictionary.pad(), self.field_class(cfg, dictionary)
        files, mode = open_tokens(found.tables, dictionary), cfg.break_mode
        self._binarised = [each.file for each in files if each.source is None]
        self.skipped_at_indexing = [line for each in files for line in each.skipped]
        is_train, is_by_line = split == cfg.train_split, mode == "eos" or cfg.packs
        fraction = cfg.valid_fraction if cfg.subsets_for(split).is_train else 0
        if not any(len(each.file) for each in files):
            raise _no_text(files[0].address if files else corpus.address)
        if fraction and not is_by_line:
            files = one_side(files, dictionary, fraction, mode, is_valid=not is_train)
        #: No file refuses an id below this.
        self._sure_ids = min(len(dictionary), *(each.file.id_count for each in files))
        self._origins = [Tokens(each.address, each.file, None) for each in files]
        self._parts = [self._blocks(each.file) for each in files]
        self._first_ids = list(itertools.accumulate(map(len, self._parts), initial=0))
        classes, self._labels, self._blank_lines = Classes(), None, 0
        if is_by_line:
            are_blank = list(map(_blank_lines, files))
            is_kept = ~self._by_sample(np.concatenate(are_blank))
            self._blank_lines = len(is_kept) - int(is_kept.sum())
            if fraction:
                is_held = held_out_lines(files, dictionary, fraction, mode)
                is_kept &= self._by_sample(is_held) != is_train
            self.ids = None if is_kept.all() else np.flatnonzero(is_kept).astype(np.uint32)
            if cfg.label_column:
                classes, labels = corpus.labels(found, are_blank)
                self._labels = None if labels is None else self._by_sample(labels)
        if not len(self):
            raise _no_text(files[0].address)
        #: The names of the classes, in the order of their labels. All splits have the same.
        self.classes = classes.names
        self._report = SplitReport(found.summary, classes, fraction, is_train)
        lengths = np.concatenate([part.lengths() for part in self._parts])
        self.sizes = self._field.shortened(lengths + self._field.added_tokens)
        self._longest = max(int(self.sizes.max()), cfg.tokens_per_sample)
        self.too_long_advice = "lower {key}.tokens_per_sample"
        if self._longest > cfg.tokens_per_sample:
            self.too_long_advice = (
                "cut lines to tokens_per_sample with {key}.shorten_method=random_crop"
            )
        self.default_limits = self._field.default_limits()

    def __len__(self) -> int:
        return self._first_ids[-1] if self.ids is None else len(self.ids)

    def address(self, index: int) -> str:
        part = bisect.bisect(self._first_ids, index) - 1
        blocks, origin = self._parts[part], self._origins[part]
        number = index - self._first_ids[part]
        if isinstance(blocks, Documents):
            name, first = origin.file_of_line(blocks.lines()[number])
            return f"{name}[{blocks.place_of(number, first)}]"
        if self.cfg.label_column:
            name, first = origin.file_of_line(number)
            return f"{name}[row {number - first + 1}]"
        start, end = blocks.span(number)
        name, first = origin.file_of_token(start)
        return f"{name}[tokens {start - first}:{end - first}]"

    def describe(self) -> str:
        labels = self._labels if self.ids is None else self.labels(self.ids)
        dropped = [f"{self._blank_lines:,} with no text"] if self._blank_lines else []
        if count := len(self.skipped_at_indexing):
            lines = f"{count:,} broken lines, such as" if count > 1 else "1 broken line,"
            dropped.append(f"{lines} {self.skipped_at_indexing[0].address}")
        return self._report.line(len(self), labels, dropped)

    def fingerprint(self) -> str:
        files = (part.file.fingerprint() for part in self._parts)
        return keys.digest(
            self._vocabulary, *files, *([] if self._labels is None else [self._labels])
        )

    def extra_fingerprints(self) -> ExtraFingerprints:
        return ExtraFingerprints(token_digests(self._binarised))

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(
            self, "ids", "sizes", "dictionary", "_binarised", "skipped_at_indexing"
        )

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """-100 for a sample that is in no class, or None if that holds for the whole split."""
        return None if self._labels is None else self._labels[ids]

    def encoder_settings(self) -> dict[str, Any]:
        return self._field.encoder_settings(self._longest)

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        if preload:
            page_in([part.file.tokens for part in self._parts], preload.name)

    def pad_values(self) -> Mapping[str, float]:
        return self._field.pad_values()

    def joined(self, parts: Parts) -> TextDataset:
        """With the files of all, so that it costs no more for each corpus in a batch."""
        other = copy.copy(self)
        other._parts = [blocks for dataset in parts.datasets for blocks in dataset._parts]
        other._origins = [origin for dataset in parts.datasets for origin in dataset._origins]
        other._first_ids = list(itertools.accumulate(map(len, other._parts), initial=0))
        other._sure_ids = min(dataset._sure_ids for dataset in parts.datasets)
        other.classes, other._labels = parts.labels()
        return other

    def load(self, ids: np.ndarray) -> Any:
        """The padded blocks, and their lengths unless no block is padded."""
        if len(self._parts) == 1:
            self._parts[0].require_unchanged()
            if (blocks := self._parts[0].gather(ids)) is not None:
                self._require_known(blocks.ravel(), ids, [blocks.shape[1]] * len(ids))
                return blocks, None
        pieces = self._read(
            [(file, start, end) for file, (start, end, *_) in self._spans(ids)], ids
        )
        rows = Rows(lengths := list(map(len, pieces)), 0, packs=False)
        return rows.of(pieces, self._pad, np.int64), np.array(lengths)

    def transform(self, loaded: Any, draw: Draw) -> dict[str, Any]:
        blocks, lengths = loaded
        return self._field.stack(blocks, lengths, draw, self._labels)

    def input_field(self) -> TextField:
        return self._field

    def describe_lengths(self) -> Lengths:
        assert self.sizes is not None
        return Lengths("tokens", self.sizes.__getitem__)

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        if overrides(self, TextDataset):
            return super().inspect_samples(draw)
        return self._inspect_blocks(draw.ids)

    def _inspect_blocks(self, ids: np.ndarray) -> list[Inspection]:
        blocks, lengths = TextDataset.load(self, ids)
        ends = [blocks.shape[1]] * len(blocks) if lengths is None else lengths.tolist()
        rows = zip(blocks.astype("<u4"), ends, strict=True)
        return [self._field.inspect(row[:end]) for row, end in rows]

    def _blocks(self, file: TokenFile) -> Blocks:
        cfg = self.cfg
        size = cfg.tokens_per_sample - self._field.added_tokens
        if not cfg.packs:
            return Blocks(file, size, cfg.break_mode)
        if isinstance(file, MegatronFile) and file.end_id() not in self.dictionary.special_ids():
            file = WithEnds(file, self.dictionary.eos())
        # A label is of a whole text, and a piece of one would be scored as if it were another.
        is_split = cfg.shorten_method == "none" and not cfg.label_column
        return Documents(file, size if is_split else None, cfg.break_mode)

    def _by_sample(self, by_line: np.ndarray) -> np.ndarray:
        ends = np.cumsum([len(part.file.line_lengths) for part in self._parts])
        groups = zip(self._parts, np.split(by_line, ends), strict=False)
        return np.concatenate([own[part.lines()] for part, own in groups])

    def _spans(self, ids: np.ndarray) -> list[tuple[TokenFile, Sequence[int]]]:
        """Each block's file, and its place there."""
        firsts, parts, indices = self._first_ids, self._parts, ids.tolist()
        numbers = [bisect.bisect(firsts, index) - 1 for index in indices]
        for number in set(numbers):
            parts[number].require_unchanged()
        return [
            (parts[number].file, parts[number].span(index - firsts[number]))
            for number, index in zip(numbers, indices, strict=True)
        ]

    def _read(self, spans: list[tuple[TokenFile, int, int]], ids: np.ndarray) -> list[np.ndarray]:
        """One span for each of these samples. They are judged together, unless one is in doubt."""
        pieces = [file.as_stored(start, end) for file, start, end in spans]
        if _place_outside(tokens := np.concatenate(pieces), self._sure_ids) is not None:
            for file, start, end in spans:
                file.read(start, end)
            self._require_known(tokens, ids, list(map(len, pieces)))
        return pieces

    def _require_known(self, tokens: np.ndarray, ids: np.ndarray, lengths: list[int]) -> None:
        if (place := _place_outside(tokens, self._vocabulary_size)) is None:
            return
        index = int(ids[np.cumsum(lengths).searchsorted(place, "right")])
        raise SampleError(
            f"{self.address(index)} has the id {tokens[place]}, but the dictionary has "
            f"{self._vocabulary_size} tokens. Use the dict.txt that it was binarised with."
        )


def _place_outside(tokens: np.ndarray, count: int) -> int | None:
    """Of an id that is not among this many. max() takes longer to begin than argmax() to end."""
    if len(tokens) and tokens.item(place := int(tokens.argmax())) >= count:
        return place
    is_signed = len(tokens) and tokens.dtype.kind != "u"
    return place if is_signed and tokens.item(place := int(tokens.argmin())) < 0 else None


def _blank_lines(tokens: Tokens) -> np.ndarray:
    """Binarised text keeps fairseq's blocks, which has a sample for each."""
    return (tokens.file.line_lengths == 1) & (tokens.source is not None)


def _no_text(address: str) -> DataError:
    return DataError(f"{address} holds no text: it is empty. Check the path.")


class TextTask(CorpusTask, TextInputTask):
    modality = Modality.TEXT

    def text_inputs(self) -> list[Any]:
        return [self.cfg]

    @cached_property
    def given_dictionary(self) -> Dictionary | None:
        """All of its corpora that have one must have the same."""
        with blame(self.context.key) if self.context.subtasks else nullcontext():
            found = {c.address: own for c in self._corpora if (own := given_dictionary(c))}
        first = next(iter(found), "")
        for address in (a for a in found if found[a].fingerprint != found[first].fingerprint):
            raise DataError(
                f"{first} and {address} have different dictionaries, so they cannot be blended. "
                'Binarise them with one: "taskdata prepare text" takes it.'
            )
        return found.get(first)

    def texts_to_count(self) -> list[TextCorpus]:
        return self._corpora

    @cached_property
    def _corpora(self) -> list[TextCorpus]:
        configs = (self.context.own_split(cfg, "train")[0] for cfg in corpus_configs(self.cfg))
        return [TextCorpus(cfg, self.context.max_broken_lines) for cfg in configs]

    @property
    def source_dictionary(self) -> Dictionary:
        return self.dictionary

    @property
    def target_dictionary(self) -> Dictionary:
        return self.dictionary

    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample


@dataclass
class MaskedLMConfig(BlendConfig, TextConfig, TaskConfig):
    pass


@register_task("masked_lm", dataclass=MaskedLMConfig)
class MaskedLMTask(TextTask):
    """Blocks of tokens. Without limits, a batch holds 4,096 tokens."""

    default_model = "masked_lm"

    def open_dataset(self, cfg: Any, split: str) -> TextDataset:
        if cfg.skip_masking is None:
            is_subtask, has_head = self.context.subtasks is not None, bool(criterion_in(cfg))
            cfg = replace(
                cfg, skip_masking=is_subtask or has_head or self.context.model_draws_masks
            )
        if cfg.mask_whole_words and cfg.skip_masking and cfg.precompute_mask_config is None:
            cfg = replace(cfg, precompute_mask_config=MaskSettings())  # The model knows no words.
        cfg, name = self._dataset_arguments(cfg, split)
        return TextDataset(cfg, name, self.dictionary, self.context.max_broken_lines)
