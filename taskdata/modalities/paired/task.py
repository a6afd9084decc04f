"""The task whose samples have several fields, such as speech and its transcript."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from taskdata.config.schema import ComponentConfig, component
from taskdata.config.sources import text_of
from taskdata.corpus.config import FileConfig, ListedConfig
from taskdata.corpus.formats.base import TEXT, ColumnRequest
from taskdata.corpus.split_columns import MEDIA, SplitColumns
from taskdata.errors import ConfigError, DataError, MissingSplitError, blame
from taskdata.loading.dataset import Dataset
from taskdata.loading.field import Field
from taskdata.loading.paired.dataset import PairedDataset
from taskdata.loading.paired.views import Column, open_field
from taskdata.modalities.masking import complete_from_model
from taskdata.modalities.paired.arrays import Array
from taskdata.modalities.paired.text import Text, counted_from, given_for
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.sharing import TextInputTask
from taskdata.registry import CRITERIA, FIELDS, register_task, short_name
from taskdata.tasks.blending import BlendConfig, BlendingTask, corpus_configs, for_all_corpora
from taskdata.tasks.config import TaskConfig, criterion_in


@dataclass
class FieldsConfig(ListedConfig, TaskConfig):
    """A subclass has `fields`, as a key or as a property."""

    def input_fields(self) -> dict[str, Any]:
        """The configs of those that go through the model."""
        named = self.fields  # type: ignore[attr-defined]
        if not named or (criterion := criterion_in(self)) is None:
            return dict(itertools.islice(named.items(), 1))
        modes = {name: short_name(cfg._name) for name, cfg in named.items()}
        with blame("criterion"):
            chosen = CRITERIA.buildable(criterion._name).input_fields(criterion, modes)
        return {name: named[name] for name in chosen}


@dataclass
class PairedConfig(BlendConfig, FieldsConfig):
    fields: dict[str, ComponentConfig] = component(
        FIELDS,
        {},
        "As NAME: {_name: KIND, column: ...}, or a list of kinds. The first is the model's.",
    )

    @classmethod
    def with_implied_keys(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A field may need no key, and must not be lost for that."""
        named = given.get("fields") or {}
        if not isinstance(named, Mapping):
            names = named if isinstance(named, list) else [named]
            named = {n.strip(): None for name in names for n in text_of(name).split(",")}
        return {**given, "fields": {name: {} if v is None else v for name, v in named.items()}}


@register_task("paired", dataclass=PairedConfig)
class PairedTask(BlendingTask, TextInputTask):
    """Samples with several fields, such as speech with transcripts, or images with captions."""

    cfg: PairedConfig

    @property
    def supported_modalities(self) -> list[str]:
        return list(dict.fromkeys(short_name(c._name) for c in self.cfg.input_fields().values()))

    def open_dataset(self, cfg: PairedConfig, split: str) -> PairedDataset:
        corpus, name = self._corpus(cfg, split)
        anchor, columns = self._columns(cfg, split)
        views: dict[str, Dataset] = {}
        for field_name, own in cfg.fields.items():
            with blame(f"fields.{field_name}"):
                field = self._field(field_name, own, split)
                whole = replace(corpus, valid_fraction=0.0)
                column = Column(columns, _request(field_name, own), whole, name, dict(views))
                views[field_name] = open_field(field, column)
        return PairedDataset(corpus, name, columns, views, anchor, [*cfg.input_fields()])

    @property
    def source_dictionary(self) -> Dictionary | None:
        """The first field's, if that is text."""
        first = next(iter(self.cfg.fields.items()), None)
        return self._dictionary(*first) if first and _is_text(first[1]) else None

    @property
    def target_dictionary(self) -> Dictionary | None:
        """The last text field's."""
        texts = [each for each in self.cfg.fields.items() if _is_text(each[1])]
        return self._dictionary(*texts[-1]) if texts else None

    def text_inputs(self) -> list[Any]:
        return list(filter(_is_text, self.cfg.input_fields().values()))

    @cached_property
    def given_dictionary(self) -> Dictionary | None:
        return next(filter(None, map(self._given, self.text_inputs())), None)

    def texts_to_count(self) -> list[Dictionary]:
        return [self._counted(self.text_inputs()[0].max_words)]

    def _corpus(self, cfg: PairedConfig, split: str) -> tuple[FileConfig, str]:
        own, name = self.context.own_split(cfg, split)
        return FileConfig(
            **{key.name: getattr(own, key.name) for key in fields(ListedConfig)}
        ), name

    def _columns(self, cfg: PairedConfig, split: str) -> tuple[str, SplitColumns]:
        """The first field of files says what the rows are. Arrays may as well be spelt out."""
        if not cfg.fields:
            raise ConfigError(f"{self.context.key}.fields is not set. Give it as [audio,text].")
        corpus, name = self._corpus(cfg, split)
        most = self.context.max_broken_lines
        classes = {n: FIELDS.buildable(own._name or "") for n, own in cfg.fields.items()}
        with_files = sorted(
            (n for n in classes if classes[n].extensions), key=lambda n: classes[n] is Array
        )
        for anchor in with_files[:1]:
            field = classes[anchor](own := cfg.fields[anchor])
            try:
                kind, formats = field.file_kind(), field.own_formats()
                others = [_request(n, cfg.fields[n]).name or n for n in with_files[1:]]
                request = _request(anchor, own)
                return anchor, SplitColumns(corpus, name, request, kind, formats, others, most)
            except DataError as error:
                if classes[anchor] is not Array or isinstance(error, MissingSplitError):
                    raise
        anchor = min(
            cfg.fields, key=lambda n: (not _is_text(cfg.fields[n]), cfg.fields[n]._name == "label")
        )
        request = _request(anchor, cfg.fields[anchor])._replace(role=TEXT)
        return anchor, SplitColumns(corpus, name, request, None, max_broken_lines=most)

    def _field(self, name: str, cfg: Any, split: str) -> Field:
        if (masks := getattr(cfg, "precompute_mask_config", None)) is not None:
            masks = complete_from_model(masks, self.context.model, short_name(cfg._name))
            cfg = replace(cfg, precompute_mask_config=masks)
        field_class = FIELDS.buildable(cfg._name)
        if not _is_text(cfg):
            return field_class(cfg)
        field, criterion = (
            field_class(cfg, self._dictionary(name, cfg, split)),
            criterion_in(self.cfg),
        )
        is_ctc = criterion is not None and short_name(criterion._name) == "ctc"
        field.is_spelt_out = is_ctc and name not in self.cfg.input_fields()
        return field

    def _dictionary(self, name: str, cfg: Any, split: str | None = None) -> Dictionary:
        if given := self._given(cfg):
            return given
        if name in self.cfg.input_fields():
            return self.dictionary
        try:
            return self._counted(cfg.max_words)
        except DataError:  # Transcripts that are only evaluated need no train split.
            return self._counted(cfg.max_words, split)

    def _given(self, cfg: Any) -> Dictionary | None:
        if (key := (cfg.tokenizer, cfg.dictionary, cfg.max_words)) not in self._dictionaries:
            self._dictionaries[key] = given_for(cfg, self.cfg.storage or self.context.storage)
        return self._dictionaries[key]

    @cached_property
    def _dictionaries(self) -> dict[tuple[Any, ...], Any]:
        return {}

    @for_all_corpora()
    def _counted(self, max_words: int | None, split: str | None = None) -> Dictionary:
        """Of the text fields that are given none, by default in the train split."""
        if (max_words, split) in self._dictionaries:
            return self._dictionaries[max_words, split]
        columns = []
        for cfg in corpus_configs(self.cfg):
            _, train = self._columns(cfg, split or self.context.dataset.train_subset)
            columns += [
                train.values(_request(name, own))
                for name, own in cfg.fields.items()
                if _is_text(own) and own.counts_dictionary()
            ]
        counted = self._dictionaries[max_words, split] = counted_from(
            columns, max_words, train.address
        )
        return counted


def _request(name: str, cfg: Any) -> ColumnRequest:
    """A field that reads sounds or pictures finds that column as the built-in field does."""
    column, extensions = (
        getattr(cfg, "column", None) or name,
        FIELDS.buildable(cfg._name).extensions,
    )
    is_media = column in MEDIA and {*extensions} & {
        *FIELDS.get(f"taskdata/{column}").cls.extensions
    }
    return ColumnRequest(column if is_media else short_name(cfg._name), column)


def _is_text(cfg: Any) -> bool:
    return issubclass(FIELDS.buildable(cfg._name), Text)
