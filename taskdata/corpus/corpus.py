"""From `data` to the tables of a split, for every modality and format.

1. `locate` gives the places that `data` names.
2. In each, `list_files` lets the formats claim their files.
3. `choose` applies the rule for splits to those files' names.
4. Each format reads its chosen files into tables.
5. A table's column of splits, if it has one, sorts its rows.
"""

from __future__ import annotations

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

from taskdata.addresses import extension_of
from taskdata.corpus.columns import Contents
from taskdata.corpus.config import CorpusConfig
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_column import lists_in
from taskdata.corpus.formats.as_unpacked import as_packed, as_unpacked, refuse_packed
from taskdata.corpus.formats.base import (
    BaseFormat,
    Listing,
    Query,
    ShardFile,
    ShardGroup,
    Split,
    Stated,
)
from taskdata.corpus.formats.installed import formats_for
from taskdata.corpus.formats.shards import ShardFormat
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location, locate
from taskdata.corpus.splits.layout import SplitPart
from taskdata.corpus.splits.lists import SplitRows, lists_among, split_by_lists, split_rows
from taskdata.corpus.splits.names import HELD_OUT, SPLIT_OF_WORD, TRAIN
from taskdata.corpus.splits.subsets import Selection, SplitContext, Subsets, select
from taskdata.corpus.summary import Summary
from taskdata.errors import DataError
from taskdata.storage.base import Entry

_NOT_READ = {
    **dict.fromkeys((".7z", ".rar"), "Unpack them"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "Write their samples as files, tar or Parquet"),
}
_ARCHIVES_JUDGED = 8
_Table = TypeVar("_Table")


class Corpus(ABC, Generic[_Table]):
    """A subclass says what a table is: indexed rows of files, or text that is streamed."""

    #: `data` may name a file without this ending.
    implied_ending: ClassVar[str] = ""

    def __init__(self, cfg: CorpusConfig, query: Query, own_formats: Sequence[BaseFormat]) -> None:
        self._train_split, self._query = cfg.train_split, query
        self._formats = formats_for(cfg.format, query, own_formats)
        # Whoever names the format of archives wants nothing but their files.
        self._checks_members = len(self._formats) > 1
        self.locations = locate(cfg.data, cfg.storage, self.implied_ending)
        self.address = ", ".join(location.store.root for location in self.locations)
        self._by_names: dict[Subsets, Split[_Table]] = {}

    def find(self, subsets: Subsets) -> Split[_Table]:
        """What there is of a subset, which may be nothing."""
        train, named = map(
            self._split_by_names, [subsets._replace(wanted=self._train_split), subsets]
        )
        found = Split([] if subsets.is_train else [*named.tables], replace(named.summary))
        for table in train.tables:
            if not self._add_rows(found, table, subsets) and subsets.is_train:
                found.tables.append(table)
        if train.tables and not found.tables and subsets.is_train:
            found.summary.found = []
        return found

    @abstractmethod
    def _read(self, location: Location, subsets: Subsets, found: Split[_Table]) -> None:
        """Adds the tables that the names of this location's files put into the subset."""

    @abstractmethod
    def _add_rows(self, found: Split[_Table], table: _Table, subsets: Subsets) -> bool:
        """Adds what a table of the train split has of the subset, if `_split_rows` finds any."""

    def _split_by_names(self, subsets: Subsets) -> Split[_Table]:
        if subsets not in self._by_names:
            found: Split[_Table] = Split()
            for location in self.locations:
                self._read(location, subsets, found)
            self._by_names[subsets] = found
        return self._by_names[subsets]

    def _split_rows(
        self,
        address: str,
        identity: Sequence[object],
        read_column: Callable[[str], Iterable[str]],
        subsets: Subsets,
    ) -> SplitRows | None:
        is_asked_for = any(location.context.is_asked_for for location in self.locations)
        context = SplitContext(address, is_asked_for=is_asked_for)
        return split_rows(identity, read_column, subsets, context)

    def _groups(
        self, location: Location, shards: Iterable[ShardFile], lists: Sequence[str] = ()
    ) -> Iterator[tuple[BaseFormat, ShardGroup]]:
        formats = {format_.name: format_ for format_ in self._formats}
        groups: dict[tuple[str, str], list[ShardFile]] = {}
        for shard in shards:
            groups.setdefault((shard.format, shard.place), []).append(shard)
        for (name, _), group in groups.items():
            yield formats[name], ShardGroup(location, group, lists, self._check_members)

    def _check_members(self, files: FileColumn) -> None:
        """Refuses archives that would give other samples if they were unpacked."""
        if not self._checks_members:
            return
        facts, archives = files.contents, files.containers
        lists = [(n, own.name) for n, own in lists_in(files) if self._may_be_read(own.name, True)]
        partners = [(n, name) for n, name in facts["examples"] if self._may_be_read(name, False)]
        suspects = {n for n, _ in lists + partners}

        def build(draft: Path) -> Contents:
            # Most lists only describe the samples, and a few of those show it. But whether a
            # container's rows are the samples may depend on all of them.
            containers = [own for own in self._formats if isinstance(own, ShardFormat)]
            needs_all = partners or not (self._query.kind and facts["has_all_lists"])
            needs_all = needs_all or any(c.has_extension(p) for c in containers for _, p in lists)
            # The shards of a set are alike, so a spread of many speaks for them.
            for number in sorted(suspects)[:: len(suspects) // _ARCHIVES_JUDGED or 1]:
                archive, has_samples = archives[number], number in facts["container"]
                # Lists that have an archive to themselves are about the files in the others.
                numbers = [number, *([] if has_samples else facts["container"][:1].tolist())]
                if not needs_all:
                    with as_unpacked(files, numbers, is_whole=False) as few:
                        if not self._lost_by_packing(few, None):
                            continue
                with as_unpacked(files, numbers, is_whole=True) as unpacked:
                    packed = as_packed(files.store, archive) if has_samples else None
                    if path := self._lost_by_packing(unpacked, packed):
                        raise refuse_packed(archive.name, unpacked.root, unpacked.address(path))
            return {}

        if suspects:
            cached_index("unpacked", [files.index.folder, *self._identity()], build)

    def _identity(self) -> list[object]:
        """What decides, besides the files, which of them are read."""
        query, formats = self._query, (format_.identity() for format_ in self._formats)
        return [query.subsets._replace(wanted=""), query.sample, query.label, *formats]

    @abstractmethod
    def _may_be_read(self, name: str, is_alone: bool) -> bool:
        """Whether a format may want this member. Unless `is_alone`, a sample has its name."""

    @abstractmethod
    def _lost_by_packing(self, unpacked: Location, packed: Location | None) -> str | None:
        """A file that makes the two read differently. `packed` is None if it has no samples."""


def list_files(location: Location, formats: Sequence[BaseFormat], query: Query) -> Listing:
    """Each format in its turn. A file that two take for theirs is refused."""

    def worth_listing(top: list[Entry]) -> list[Entry]:
        for format_ in formats:
            top = format_.worth_listing(location, top, query)
        return top

    usual = {name for format_ in formats for name in format_.usual_names(query)}
    files, folders = location.tree(usual, worth_listing)
    listing = Listing(location, {entry.name: entry for entry in files}, folders, not formats[1:])
    for format_ in formats:
        claims = dict.fromkeys(format_.claim(listing, query), format_)
        for path in sorted(claims.keys() & listing.claims.keys()):
            # One that has only guessed at a file without its extension gives way.
            if (other := listing.claims[path]).has_extension(path):
                raise DataError(
                    f"{location.address(path)} fits two formats. Next to data, set "
                    f"format={format_.name} or format={other.name}."
                )
        listing.claims |= claims
    return listing


def refuse_unread(listing: Listing) -> None:
    """Where most of the data is in a container that is not read, the rest is not the corpus."""
    files, claims = listing.files, listing.claims
    unread = [files[path] for path in listing.unclaimed() if extension_of(path) in _NOT_READ]
    if not unread or any(format_.file_type == "list" for format_ in claims.values()):
        return
    if sum(entry.size for entry in unread) > 2 * sum(files[path].size for path in claims):
        address, extension = listing.location.address(unread[0].name), extension_of(unread[0].name)
        raise DataError(f"{address}: {extension} files are not read yet. {_NOT_READ[extension]}.")


def no_samples(
    address: str, kind: str, extensions: Iterable[str], other: str, advice: str = ""
) -> DataError:
    found = f", only others, such as {other}" if other else ": it is empty"
    return DataError(
        f"{address} holds no {kind} files ({', '.join(sorted(extensions))}){found}. Point data at "
        f"a folder that does{advice}."
    )


class ChosenFiles(NamedTuple):
    """The files of one location that are in a subset."""

    selection: Selection
    #: Those that are one sample each, with their class paths.
    samples: dict[str, str]
    shards: list[ShardFile]
    #: The paths of lists that may give splits or labels.
    lists: list[str]
    summary: Summary


def choose(listing: Listing, query: Query) -> ChosenFiles:
    location, subsets, kind = listing.location, query.subsets, query.kind
    paths, others = listing.claimed(), listing.unclaimed()
    formats = {p: listing.claims[p] for p in paths if listing.claims[p].file_type != "sample"}
    samples = listing.claims.keys() - formats.keys()
    odd_names = {p.rpartition("/")[2] for p in samples if kind and not kind.has_extension(p)}
    listers = (path for path, format_ in formats.items() if format_.file_type == "list")
    lists = lists_among([*others, *listers], samples) if kind else []

    def is_sample(path: str) -> bool:
        return path in samples or path in odd_names or bool(kind and kind.has_extension(path))

    openers, address = location.openers(lists), location.context.address
    refine = partial(split_by_lists, lists=openers, is_sample=is_sample, address=address)
    aliases = {stated.alias: path for path, stated in listing.stated.items()}
    names = list(map(listing.alias_of, paths))
    selection = select(names, subsets, location.context, is_sample, refine).renamed(aliases)
    chosen = selection.files()
    class_paths = {
        p: sys.intern(chosen[p].class_path(name))
        for p, name in zip(paths, names, strict=True)
        if p in chosen and p in samples
    }
    shards = list(_shards(listing, selection, chosen, subsets))
    unopened = {shard.path for shard in shards if shard.place}
    summary = Summary.of(
        selection, location.label, unopened, selection.others_near(others, subsets)
    )
    return ChosenFiles(selection, class_paths, shards, lists, summary)


def _shards(
    listing: Listing, selection: Selection, chosen: Mapping[str, SplitPart], subsets: Subsets
) -> Iterator[ShardFile]:
    """Those that are wanted, and the archives that have to be looked into."""
    trained_on: dict[str, SplitPart] = {}
    is_by_rule = [name in SPLIT_OF_WORD for name in subsets.names]
    by_rule = {
        file
        for name in itertools.compress(subsets.names, is_by_rule)
        for part in selection.chosen.get(name, ())
        for file in part.files
    }
    wants_more = any(is_by_rule) or selection.chosen.keys() != {*subsets.names}
    for part in selection.parts if wants_more else ():
        trained_on.update(dict.fromkeys(part.files if part.split == TRAIN else (), part))
    wants_train = TRAIN in map(SPLIT_OF_WORD.get, subsets.names)
    beside = [s for s in HELD_OUT if any(p.is_named and p.split == s for p in selection.parts)]
    for path, entry in listing.files.items():
        if (format_ := listing.claims.get(path)) is None or format_.file_type == "sample":
            continue
        stated, is_passed_over = listing.stated.get(path), wants_train and path not in chosen
        is_open = path in trained_on and format_.has_folders(path) and not is_passed_over
        if is_open and not stated and (path in by_rule or path not in chosen):
            part = trained_on[path]
            place = "in_train" if part.is_named else "top"
            yield ShardFile(path, format_.name, part.class_path(path), place, (), beside, entry)
        elif path in chosen:
            alias, excluded = stated or Stated(path)
            yield ShardFile(
                path, format_.name, chosen[path].class_path(alias), "", excluded, beside, entry
            )
