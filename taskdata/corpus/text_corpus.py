"""A corpus of text. Token blocks cut across rows, so its tables are streamed and not indexed."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taskdata.addresses import parent
from taskdata.corpus.broken_lines import allowed_skips, read_each
from taskdata.corpus.classes import NO_CLASS, Classes, find_classes, number_labels
from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.config import BreakMode, TextCorpusConfig
from taskdata.corpus.corpus import Corpus, choose, list_files, no_samples, refuse_unread
from taskdata.corpus.formats.base import (
    SPLIT,
    TEXT,
    BaseFormat,
    ColumnRequest,
    CorpusFile,
    Listing,
    Query,
    ShardGroup,
    Split,
)
from taskdata.corpus.formats.record_columns import RecordColumns
from taskdata.corpus.formats.shards import renamed
from taskdata.corpus.formats.text import (
    DICTIONARY_FILE,
    EXTENSIONS,
    TextArchives,
    TextFiles,
    format_of,
    is_binarised,
    members_of,
    no_labels_in,
)
from taskdata.corpus.formats.token_files import FLAT_EXTENSIONS, claim_foreign_tokens
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.splits.lists import SplitRows
from taskdata.corpus.splits.subsets import Subsets
from taskdata.corpus.table import LABEL, Row
from taskdata.corpus.table_columns import TableColumns, TakenColumns
from taskdata.errors import ConfigError, DataError
from taskdata.storage.store import Store
from taskdata.system.text import BrokenLine

_TOKENS = (".idx", *FLAT_EXTENSIONS)


@dataclass(frozen=True)
class TextTable:
    """Raw text in some files of one format."""

    address: str
    #: For the line that says what was read.
    format_name: str
    format: BaseFormat
    files: Callable[[], Iterable[CorpusFile]]
    #: Changes when the files do.
    version: Sequence[object]
    #: In bytes, for the progress bar.
    size: int
    has_columns: bool
    column: ColumnRequest
    mode: BreakMode
    #: How many broken lines may be left out. None refuses the first, with a way to skip it.
    max_broken_lines: int | None
    #: Where a column of splits keeps only some rows.
    rows: SplitRows | None = None

    @property
    def identity(self) -> list[object]:
        """Changes when the lines may."""
        reading = [self.column, self.mode] if self.has_columns else []
        return [*self.version, *reading, *(self.rows.identity if self.rows else [])]

    def lines(self, skipped: list[BrokenLine] | None = None) -> Iterator[str]:
        """The texts that each end with one `</s>`. They may hold line breaks.

        Broken lines are left out. With `skipped` they are added to it, and may be refused.
        """
        if self.rows:
            texts = self.values(self.column, skipped)
            return iter(self._as_lines(text or None for text in texts))
        return read_each(self.files(), self._lines_of, self.max_broken_lines, skipped)

    def values(
        self, column: ColumnRequest, skipped: list[BrokenLine] | None = None
    ) -> Iterator[str]:
        """Every column lacks the same broken rows."""
        usual = self.class_names(column)

        def of_file(file: CorpusFile) -> Iterable[str | None]:
            stated = self.format.class_names(file, column) if column.role == LABEL else ()
            return renamed(self.format.values(file, column), stated, usual)

        found = read_each(self.files(), of_file, self.max_broken_lines, skipped)
        cells = (cell or "" for cell in found)
        return itertools.compress(cells, self.rows.mask()) if self.rows else cells

    def class_names(self, column: ColumnRequest) -> Sequence[str]:
        if column.role != LABEL:
            return ()
        return self.format.class_names(next(iter(self.files())), column)

    def labels(self, column: ColumnRequest) -> ValueColumn:
        def build(draft: Path) -> Contents:
            labels = prefixed(LABEL, pack_values(map(str.strip, self.values(column))))
            return {**labels, "class_names": self.class_names(column)}

        place_of = partial(row_in, self.address)
        index = cached_index("labels", [*self.identity, column], build)
        return ValueColumn.stored(index, LABEL, self.address, place_of, index.facts["class_names"])

    def columns(self, store: Store) -> tuple[int, TableColumns, list[BrokenLine]]:
        """For fields, to which a row is a sample: their count, their cells, and those left out."""
        first, records = next(iter(self.files())), replace(self, rows=None)._records
        identity = [*self.version, self.column]

        def build(draft: Path) -> Contents:
            skipped: list[BrokenLine] = []
            count = sum(1 for _ in records(self.column.name or TEXT, skipped))
            return {"count": count, "skipped": skipped}

        index = cached_index("rows", identity, build)
        count, skipped = index.facts["count"], allowed_skips(index, self.max_broken_lines)
        whole = RecordColumns(first, identity, count, records, store, parent(first.address))
        if not self.rows:
            return count, whole, skipped
        rows = np.flatnonzero(self.rows.mask())
        return len(rows), TakenColumns(whole, self.rows.identity, rows), skipped

    def _records(self, wanted: str, skipped: list[BrokenLine] | None = None) -> Iterator[Row]:
        read = partial(self.format.records, anchor=self.column, wanted=wanted)
        return read_each(self.files(), read, self.max_broken_lines, skipped)

    def _lines_of(self, file: CorpusFile) -> Iterable:
        values = self.format.values(file, self.column)
        return self._as_lines(values) if self.format.has_columns(file.address) else values

    def _as_lines(self, records: Iterable[str | None]) -> Iterable[str]:
        """A record is one line. For `complete_doc` it gives its own lines, and then a blank one."""
        if self.mode == "eos":  # A null is no sample there either, but keeps its row's number.
            return (text or "" for text in records)
        texts = (text for text in records if text is not None)
        if self.mode != "complete_doc":
            return texts
        return (line for text in texts for line in (*filter(str.strip, text.split("\n")), ""))


class Binarised(NamedTuple):
    store: Store
    #: Those of each pair's `.idx`, or of flat files.
    addresses: list[str]
    #: Raw text of the same split beside it, which it should have been made from.
    raw: TextTable | None
    #: For Megatron's files and flat ones, the keys that say how to read them. None for fairseq's.
    foreign: TextCorpusConfig | None = None

    @property
    def address(self) -> str:
        return self.addresses[0]

    @property
    def stems(self) -> list[str]:
        return [address.removesuffix(".idx") for address in self.addresses]


TextSplit = Split[TextTable | Binarised]


def row_in(address: str, row: int) -> str:
    return f"{address}[row {row + 1}]"


def raw_tables(split: TextSplit) -> list[TextTable]:
    return [table for table in split.tables if isinstance(table, TextTable)]


class TextCorpus(Corpus[TextTable | Binarised]):
    implied_ending = ".idx"

    def __init__(
        self,
        cfg: TextCorpusConfig,
        max_broken_lines: int | None = None,
        takes_binarised: bool = True,
    ) -> None:
        query = Query(cfg.subsets_for(cfg.train_split), ColumnRequest(TEXT, cfg.text_column))
        super().__init__(cfg, query, [TextArchives()])
        self.cfg, self._takes_binarised = cfg, takes_binarised
        self._text = next((own for own in self._formats if type(own) is TextFiles), None)
        self.max_broken_lines = max_broken_lines
        #: The addresses of the foreign tokens in `listings`.
        self.foreign: set[str] = set()

    @cached_property
    def listings(self) -> list[Listing]:
        return list(map(self._listing, self.locations))

    def open(self, split: str) -> TextSplit:
        """With `valid_fraction`, both sides of it are all of the train split."""
        found = self.find(subsets := self.cfg.subsets_for(split))
        found.summary.require(self.cfg, subsets, self.address)
        has_columns = any(table.has_columns for table in raw_tables(found))
        if self.cfg.text_column and subsets.is_train and not has_columns:
            raise ConfigError(
                f"text_column is set, but {self.address} has no columns. Remove text_column."
            )
        self._check_keys_of_tokens(found, subsets)
        return found

    def labels(
        self, split: TextSplit, are_blank: Sequence[np.ndarray]
    ) -> tuple[Classes, np.ndarray | None]:
        """The classes, and a label for each row of each table in turn."""

        def labels_of(table: TextTable | Binarised) -> ValueColumn:
            if isinstance(table, Binarised):
                raise no_labels_in(table.address)
            return table.labels(ColumnRequest(LABEL, self.cfg.label_column))

        columns = []
        for labels, is_blank in zip([*map(labels_of, split.tables)], are_blank, strict=True):
            if len(labels.codes) != len(is_blank):
                raise DataError(
                    f"{labels.source} has {len(is_blank):,} texts, but {len(labels.codes):,} "
                    "labels. Give text_column and label_column both by name, or both by number."
                )
            # A row with no text is no sample, and so needs no label.
            codes = np.where(is_blank, len(labels.texts), labels.codes)
            columns.append(labels._replace(texts=[*labels.texts, str(NO_CLASS)], codes=codes))
        train = self.find(self._query.subsets).tables or split.tables
        classes = find_classes([*map(labels_of, train)], self.cfg.exact_labels, is_chosen=True)
        return classes, number_labels(columns, classes, is_train=False)

    def _check_keys_of_tokens(self, found: TextSplit, subsets: Subsets) -> None:
        foreign = [t for t in found.tables if isinstance(t, Binarised) and t.foreign]
        if foreign and self.cfg.break_mode == "complete_doc":
            raise ConfigError(
                f"sample_break_mode=complete_doc joins a document's lines, but "
                f"{foreign[0].address} has only whole documents. Set it to eos or complete."
            )
        for key in ("vocab_size", "eos_id", "token_dtype"):
            if getattr(self.cfg, key) is not None and subsets.is_train and not foreign:
                raise ConfigError(
                    f"{key} is set, but {self.address} gives neither Megatron's tokens nor flat "
                    f"ones. Point data at those files, or remove {key}."
                )

    def _identity(self) -> list[object]:
        cfg = self.cfg
        keys = cfg.label_column, cfg.token_dtype, cfg.dictionary, cfg.tokenizer, cfg.vocab_size
        return [*super()._identity(), self._takes_binarised, *map(bool, keys)]

    def _may_be_read(self, name: str, is_alone: bool) -> bool:
        others = (format_ for format_ in self._formats if format_ is not self._text)
        return name.endswith((*_TOKENS, DICTIONARY_FILE)) or any(
            f.has_extension(name) for f in others
        )

    def _lost_by_packing(self, unpacked: Location, packed: Location | None) -> str | None:
        listing, cfg = self._claimed(unpacked), self.cfg
        lost = [
            path
            for path in listing.claimed()
            if listing.claims[path] is not self._text
            or (self._takes_binarised and path.endswith(_TOKENS))
        ]
        if listing.claims and not (cfg.dictionary or cfg.tokenizer or cfg.vocab_size):
            folders = sorted({"", *(path[: path.rfind("/") + 1] for path in listing.claims)})
            lost += filter(listing.files.__contains__, (own + DICTIONARY_FILE for own in folders))
        return next(iter(lost), None)

    def _claimed(self, location: Location) -> Listing:
        listing, cfg = list_files(location, self._formats, self._query), self.cfg
        if self._text and self._takes_binarised:
            wants_columns = bool(cfg.text_column or cfg.label_column)
            paths = claim_foreign_tokens(listing, self._text, wants_columns, bool(cfg.token_dtype))
            self.foreign.update(map(location.address, paths))
        return listing

    def _listing(self, location: Location) -> Listing:
        refuse_unread(listing := self._claimed(location))
        # With nothing else, they are what was meant, and reading them says what is wrong.
        if not listing.claims and self._text:
            listing.claims = {p: TextFiles() for p in listing.files if format_of(p) == ".json"}
        if not listing.claims:
            other = min(listing.files, default="")
            raise no_samples(location.context.address, TEXT, EXTENSIONS, other, ", or at the files")
        return listing

    def _read(self, location: Location, subsets: Subsets, found: TextSplit) -> None:
        listing = next(listing for listing in self.listings if listing.location is location)
        # What goes with binarised text is not named among the files that were left out.
        hidden = {path for path in listing.unclaimed() if path.endswith((".bin", DICTIONARY_FILE))}
        if self.foreign:  # A .bin with no index might then be taken to have been read.
            hidden = {path for path in hidden if f"{path[:-4]}.idx" in listing.claims}
        hidden.update(() if self._takes_binarised else filter(is_binarised, listing.claims))
        files = {path: entry for path, entry in listing.files.items() if path not in hidden}
        claims = {path: format_ for path, format_ in listing.claims.items() if path in files}
        query = self._query._replace(subsets=subsets)
        choice = choose(replace(listing, files=files, claims=claims), query)
        found.summary.add(choice.summary)
        paths = {part.path for parts in choice.selection.chosen.values() for part in parts}
        folder = location.address(paths.pop() if len(paths) == 1 else "")
        shards = sorted(choice.shards, key=lambda shard: shard.format != TextFiles.title)
        for format_, group in self._groups(location, shards):
            if isinstance(format_, TextArchives):
                found.extend(self._archived(format_, group, folder, query))
                continue
            group = self._without_foreign(group, found)
            indexes = [shard.path for shard in group.shards if is_binarised(shard.path)]
            raw = group._replace(shards=[s for s in group.shards if not is_binarised(s.path)])
            table = self._loose(format_, raw, folder) if raw.shards else None
            if indexes:
                addresses = [f"{stem}.idx" for stem in _stems(location, indexes)]
                found.add(Binarised(location.store, addresses, table), "binarised text")
            elif table:
                found.add(table, table.format_name)

    def _without_foreign(self, group: ShardGroup, found: TextSplit) -> ShardGroup:
        """Those are added to `found`."""
        if not self.foreign:
            return group
        shards = {group.location.address(shard.path): shard for shard in group.shards}
        if addresses := sorted(filter(self.foreign.__contains__, shards), key=_in_order):
            name = "Megatron's tokens" if is_binarised(addresses[0]) else "flat tokens"
            found.add(Binarised(group.location.store, addresses, None, self.cfg), name)
        return group._replace(shards=[s for at, s in shards.items() if at not in self.foreign])

    def _loose(self, format_: BaseFormat, group: ShardGroup, folder: str) -> TextTable:
        store, entries = group.location.store, group.entries()
        address = entries[0].name if len(entries) == 1 else folder
        files = [CorpusFile.of(store, entry) for entry in entries]
        versions = ((entry.name.removeprefix(address), store.version(entry)) for entry in entries)
        identity = *format_.identity(), store.identity(address)
        return TextTable(
            *(address, str(format_), format_, files.copy, [*identity, *versions]),
            size=sum(file.size for file in files),
            has_columns=any(format_.has_columns(file.address) for file in files),
            column=self._query.sample,
            mode=self.cfg.break_mode,
            max_broken_lines=self.max_broken_lines,
        )

    def _archived(
        self, archives: TextArchives, group: ShardGroup, folder: str, query: Query
    ) -> TextSplit:
        members, entries = archives.tables(group, query), group.entries()
        address, text = entries[0].name if len(entries) == 1 else folder, TextFiles()
        is_alone = all(len(listing.claims) <= len(entries) for listing in self.listings)
        if (
            is_alone
            and not members.tables
            and not archives.table(group.location.store, entries, query)
        ):
            raise DataError(f"{address} holds no text files. Check data.")
        tables: list[TextTable | Binarised] = [
            TextTable(
                *(address, members.summary.formats[-1], text),
                files=partial(members_of, files, range(len(files))),
                version=[files.index.folder, self._query.sample],
                size=int(files.contents["bytes"].sum()),
                has_columns=any(map(text.has_columns, files.paths)),
                column=self._query.sample,
                mode=self.cfg.break_mode,
                max_broken_lines=self.max_broken_lines,
            )
            for files in (table.samples for table in members.tables)
        ]
        return Split(tables, members.summary)

    def _add_rows(self, found: TextSplit, table: TextTable | Binarised, subsets: Subsets) -> bool:
        if isinstance(table, Binarised) or not table.has_columns:
            return False
        if (self.cfg.text_column or "").isdigit():
            return False

        def read_column(name: str) -> Iterator[str]:
            return table.values(ColumnRequest(SPLIT, name))

        if not (rows := self._split_rows(table.address, table.identity, read_column, subsets)):
            return False
        found.summary.add(rows.summary)
        if rows.values:
            address = f"{table.address}[{', '.join(rows.values)}]"
            found.add(replace(table, address=address, rows=rows), table.format_name)
        return True


def _in_order(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


def _stems(location: Location, indexes: Sequence[str]) -> list[str]:
    """In the order of their numbers. train1.idx goes on from train.idx, whatever has named that."""
    stems: dict[str, None] = {}
    listed = sorted(
        (location.address(path).removesuffix(".idx") for path in indexes), key=_in_order
    )
    for stem in listed:
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        more = itertools.takewhile(
            lambda following: location.store.look_for(f"{following}.idx"), numbered
        )
        stems.update(dict.fromkeys([stem, *([] if stem[-1].isdigit() else more)]))
    return list(stems)
