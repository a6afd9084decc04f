"""The field `text`: transcripts and captions, which are tokenised as they are read."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.config.groups import StorageConfig
from taskdata.corpus.columns import Contents
from taskdata.corpus.config import TextCorpusConfig, VocabularyConfig
from taskdata.corpus.index import cached_index
from taskdata.corpus.split_columns import SplitValues
from taskdata.errors import ConfigError, DataError
from taskdata.loading.dataset import Draw
from taskdata.loading.field import FieldConfig, Inspection, content_digest
from taskdata.loading.paired.views import Column, ValueView
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import named_dictionary
from taskdata.modalities.text.field import TextField, TextFieldConfig
from taskdata.modalities.text.raw import read_counted, write_counted
from taskdata.registry import register_field

_ROWS_AT_ONCE = 4096


@dataclass
class TextColumnConfig(TextFieldConfig, FieldConfig):
    pass


@register_field("text", dataclass=TextColumnConfig)
class Text(TextField):
    """Each value as `<s>`, its tokens and `</s>`."""

    fault_kinds = (*TextField.fault_kinds, "empty")
    #: Whether only its `strings` are trained on, so that other words for its ids change nothing.
    is_spelt_out = False

    def __init__(self, cfg: Any, dictionary: Dictionary | None = None) -> None:
        if (dictionary := dictionary or given_for(cfg, None)) is None:
            raise ConfigError("A text field needs a tokenizer or a dictionary. Set one.")
        super().__init__(cfg, dictionary)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # Workers tokenise.

    def load(self, cell: Any) -> np.ndarray:
        """A text's ids, without `<s>` and `</s>`."""
        return self.encode([cell])[0]

    def size(self, cell: Any) -> int:
        return len(self.load(cell)) + 2

    def transform(self, loaded: list[Any], draw: Draw) -> dict[str, Any]:
        counts = np.array(list(map(len, loaded)))
        return self.stack_lines(np.concatenate(loaded), counts, draw)["net_input"]

    def open(self, column: Column) -> _TextView:
        return _TextView(self, column)


class _TextView(ValueView):
    _field: Text
    too_long_advice = "cut texts to tokens_per_sample with {key}.shorten_method=truncate"

    def __init__(self, field: Text, column: Column) -> None:
        super().__init__(field, column)
        self.default_limits = field.default_limits()

    def fingerprint(self) -> str:
        dictionary = self._field.dictionary
        if self._field.is_spelt_out and not dictionary.splits_words:
            return super().fingerprint()
        return keys.digest(super().fingerprint(), dictionary.encoding_identity)

    def encoder_settings(self) -> dict[str, Any]:
        return self._field.encoder_settings(self._longest)

    def rows_of(self, loaded: list[tuple[str, ...]], draw: Draw) -> list[str]:
        return self.chosen(loaded, draw)

    def stack(self, rows: Any, draw: Draw) -> dict[str, Any]:
        ids, counts = self._field.encode(rows)
        return self._field.stack_lines(ids, counts, draw) | {"beside": {"strings": rows}}

    def pad_values(self) -> Mapping[str, float]:
        return self._field.pad_values()

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        def inspect(values: tuple[str, ...]) -> Inspection:
            ids, counts = self._field.encode(values)
            found = self._field.inspect(ids)._replace(digest=content_digest(values), lines=b"")
            return found if counts.all() else found._replace(fault=("empty", "it has no words"))

        return list(map(inspect, self.load(draw.ids)))

    @cached_property
    def _longest(self) -> int:
        assert self.sizes is not None
        return max(int(self.sizes.max()), self._field.cfg.tokens_per_sample)

    def _row_sizes(self) -> Iterator[int]:
        for cells in _batches(self._values):
            _, lengths = self._field.encode(itertools.chain.from_iterable(cells))
            counts = iter(self._field.shortened(lengths + 2).tolist())
            yield from (max(itertools.islice(counts, len(values)), default=0) for values in cells)


def given_for(cfg: VocabularyConfig, storage: StorageConfig | None) -> Dictionary | None:
    keys_ = {key: getattr(cfg, key) for key in ("tokenizer", "dictionary", "max_words")}
    return named_dictionary(TextCorpusConfig(storage=storage, **keys_))


def counted_from(columns: Sequence[SplitValues], max_words: int | None, address: str) -> Dictionary:
    def build(draft: Path) -> Contents:
        counts: Counter[str] = Counter()
        for cells in itertools.chain.from_iterable(map(_batches, columns)):
            counts.update(" ".join(itertools.chain.from_iterable(cells)).split())
        if not counts:
            raise DataError(f"{address}: its texts hold no words. Check the field's column.")
        write_counted(counts, max_words, draft)
        return {}

    identity = [*(column.fingerprint for column in columns), max_words]
    return read_counted(cached_index("dictionary", identity, build).folder)


def _batches(values: SplitValues) -> Iterator[list[tuple[str, ...]]]:
    for start in range(0, len(values), _ROWS_AT_ONCE):
        yield list(map(values.__getitem__, range(start, min(start + _ROWS_AT_ONCE, len(values)))))
