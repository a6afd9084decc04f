"""Finds a text split's parts, whether they are raw or binarised."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from taskdata.config.schema import setting
from taskdata.corpus.archive_files import is_shard
from taskdata.corpus.config import CorpusConfig, Data
from taskdata.corpus.formats.records import LABEL_KEY
from taskdata.corpus.local_copy import local_copy
from taskdata.corpus.locations import Location, locate
from taskdata.corpus.packed_files import (
    Packed,
    groups_of,
    is_archive,
    look_inside,
    packed_parts,
    unopened,
)
from taskdata.corpus.splits.columns import SplitRows, split_rows
from taskdata.corpus.splits.subsets import Selection, Setting, Subsets, names_in, select
from taskdata.corpus.summary import Summary
from taskdata.errors import ConfigError, DataError
from taskdata.modalities.text.binarised import TokenFile
from taskdata.modalities.text.blocks import BreakMode
from taskdata.modalities.text.contents import TextContents, is_binarised, text_contents
from taskdata.modalities.text.packed import ArchivedText, ParquetText, members_of, text_members
from taskdata.modalities.text.sources import (
    DEFAULT_COLUMN,
    SomeRows,
    TextFiles,
    TextReader,
    TextSource,
)
from taskdata.storage.addresses import extension_of
from taskdata.storage.store import Store


@dataclass
class TextCorpusConfig(CorpusConfig):
    data: Data = setting(
        None, "Text, tables or fairseq's .idx: a file, a folder, a glob, or a list of them."
    )
    text_column: str | None = setting(
        None, 'The column of JSON Lines, CSV or Parquet, if not "text". Or its number.'
    )
    label_column: str | None = setting(
        None, "The column of the labels, or its number. Each row is then one sample."
    )
    tokenizer: str | None = setting(
        None, "A tokenizer.json or a Hugging Face name. By default text is split at white space."
    )
    dictionary: str | None = setting(
        None, "A dict.txt or its folder. By default the data's own, or counted from the raw text."
    )
    max_words: int | None = setting(
        None, "When counting a dictionary, keep this many of the commonest words.", at_least=1
    )
    sample_break_mode: BreakMode = setting(
        "none", "Cut anywhere, pack whole lines, pack them up to blank lines, or take each alone."
    )

    def check(self) -> None:
        if self.tokenizer and self.dictionary:
            raise ConfigError("tokenizer and dictionary are both set. Keep one.")
        if self.label_column and self.sample_break_mode.startswith("complete"):
            raise ConfigError(
                f"sample_break_mode={self.sample_break_mode} joins rows, but label_column gives "
                "each row a label. Remove one of the two."
            )

    def reader(self) -> TextReader:
        return TextReader(self.text_column, "eos" if self.label_column else self.sample_break_mode)


class Binarised(NamedTuple):
    store: Store
    #: The addresses of each pair of `.bin` and `.idx`, without those endings.
    stems: list[str]
    #: Raw text of the same split beside it, which it should have been made from.
    raw: TextSource | None

    @property
    def address(self) -> str:
        return f"{self.stems[0]}.idx"

    def files(self) -> list[tuple[str, TokenFile]]:
        copies = (local_copy(self.store, stem, [".bin", ".idx"]) for stem in self.stems)
        return [
            (f"{stem}.bin", TokenFile(*copy)) for stem, copy in zip(self.stems, copies, strict=True)
        ]


class TextSplit(NamedTuple):
    parts: list[TextSource | Binarised]
    summary: Summary

    @property
    def raw(self) -> list[TextSource]:
        return [part for part in self.parts if not isinstance(part, Binarised)]


class TextCorpus:
    def __init__(self, cfg: TextCorpusConfig, takes_binarised: bool = True) -> None:
        self.cfg, self._takes_binarised = cfg, takes_binarised
        self._locations = locate(cfg.data, cfg.storage)
        self._column = cfg.text_column or DEFAULT_COLUMN
        self.address = ", ".join(own.store.root for own in self._locations)

    @cached_property
    def contents(self) -> list[TextContents]:
        names = names_in(f"{self.cfg.train_split},{self.cfg.valid_split}")
        return [text_contents(own, self._column, names) for own in self._locations]

    def open(self, split: str) -> TextSplit:
        """With `valid_fraction`, both sides of it are all of the train split."""
        found = self.find(subsets := self.cfg.subsets_for(split))
        found.summary.require(self.cfg, subsets, self.address)
        if self.cfg.text_column and subsets.is_train and not any(p.has_columns for p in found.raw):
            raise ConfigError(
                f"text_column is set, but {self.address} has no columns. Remove text_column."
            )
        return found

    def find(self, subsets: Subsets) -> TextSplit:
        """What there is of a subset, which may be nothing."""
        train = self._by_names(subsets._replace(wanted=self.cfg.train_split))
        found = TextSplit([], train.summary) if subsets.is_train else self._by_names(subsets)
        for part in train.parts:
            if isinstance(part, Binarised) or not (rows := self._split_rows(part, subsets)):
                found.parts.extend([part] if subsets.is_train else [])
                continue
            found.summary.add(replace(rows.summary, formats=train.summary.formats))
            found.parts.extend([SomeRows(part, rows, self.cfg.reader())] if rows.values else [])
        if train.parts and not found.parts:
            found.summary.found.clear()
        return found

    def _split_rows(self, source: TextSource, subsets: Subsets) -> SplitRows | None:
        def cells_of(column: str) -> Iterator[str]:
            return source.read_with(TextReader(column, "eos", LABEL_KEY)).lines()

        if not source.has_columns or self._column.isdigit():
            return None
        is_asked_for = any(own.setting.is_asked_for for own in self._locations)
        setting = Setting(source.address, is_asked_for=is_asked_for)
        return split_rows(source.identity, cells_of, subsets, setting)

    def _by_names(self, subsets: Subsets) -> TextSplit:
        found = TextSplit([], Summary())
        for location, texts, others in self.contents:
            paths = [path for path in texts if self._takes_binarised or not is_binarised(path)]
            selection = select(paths, subsets, location.setting, lambda path: False)
            packed = [
                own._replace(entry=texts[own.path])
                for own in packed_parts(selection, subsets, paths)
            ]
            near = [p for p in selection.others_near(others, subsets) if not _is_fairseqs(p)]
            found.summary.add(Summary.of(selection, location.label, unopened(packed), near))
            found.parts.extend(self._parts(location, selection, packed, subsets, found.summary))
        return found

    def _parts(
        self,
        location: Location,
        selection: Selection,
        packed: Sequence[Packed],
        subsets: Subsets,
        summary: Summary,
    ) -> Iterator[TextSource | Binarised]:
        store, reader = location.store, self.cfg.reader()
        paths = {part.path for parts in selection.chosen.values() for part in parts}
        address = location.address(paths.pop() if len(paths) == 1 else "")
        groups = {
            (_format_of(own[0].path), own[0].place): own for own in groups_of(packed, _format_of)
        }
        loose = [own.located(location) for own in groups.pop(("text", ""), ())]
        raw = (
            TextFiles(store, loose[0].name if len(loose) == 1 else address, loose, reader)
            if loose
            else None
        )
        if indexes := groups.pop(("binarised text", ""), None):
            summary.add(Summary(formats=["binarised text"]))
            yield Binarised(store, _stems(location, indexes), raw)
        elif raw:
            summary.add(Summary(formats=["text"]))
            yield raw
        for (name, _), group in groups.items():
            entries = [own.located(location) for own in group]
            own_address = entries[0].name if len(entries) == 1 else address
            if not is_archive(group[0].path):
                summary.add(Summary(formats=[name]))
                yield ParquetText(store, own_address, entries, reader)
                continue
            files = members_of(store, entries)
            sort = partial(text_members, files, self._column)
            inside = look_inside(location, files, group, subsets, sort=sort, sorted_by=self._column)
            summary.add(inside.summary)
            if not len(files) and not any(len(own.texts) > len(group) for own in self.contents):
                raise DataError(f"{own_address} holds no text files. Check data.")
            if len(inside.rows):
                summary.add(Summary(formats=[extension_of(group[0].path)[1:]]))
                yield ArchivedText(own_address, files, inside.rows.tolist(), reader)


def _format_of(path: str) -> str:
    if is_shard(path):
        return "Parquet" if extension_of(path) == ".parquet" else "archive"
    return "binarised text" if is_binarised(path) else "text"


def _is_fairseqs(path: str) -> bool:
    return path.endswith((".bin", "dict.txt"))


def _stems(location: Location, indexes: Sequence[Packed]) -> list[str]:
    """In the order of their numbers. train1.idx goes on from train.idx, whatever has named that."""
    stems: dict[str, None] = {}

    def in_order(stem: str) -> list[str]:
        return [own.zfill(20) if own.isdigit() else own for own in re.split(r"(\d+)", stem)]

    listed = sorted(
        (location.address(own.path).removesuffix(".idx") for own in indexes), key=in_order
    )
    for stem in listed:
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        more = itertools.takewhile(lambda own: location.store.look_for(f"{own}.idx"), numbered)
        stems.update(dict.fromkeys([stem, *([] if stem[-1].isdigit() else more)]))
    return list(stems)
