"""Samples in zip files and WebDataset's tar shards, read where they lie.

An archive may have splits and classes inside, as a folder may.
"""

from __future__ import annotations

import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from taskdata.addresses import extension_of
from taskdata.corpus.arrays import NumbersWriter, each_number
from taskdata.corpus.columns import (
    Contents,
    Strings,
    StringsWriter,
    ValueColumn,
    ValuesWriter,
    prefixed,
)
from taskdata.corpus.file_cells import FilesWriter, Reference
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_column import ArchiveColumn, lists_in
from taskdata.corpus.formats.archive_members import (
    COMPRESSED_TAR,
    Member,
    is_archive,
    key_of,
    labelled_samples,
    open_member,
    read_members,
    refuse_compressed,
    unpack,
)
from taskdata.corpus.formats.base import (
    ColumnRequest,
    CorpusFile,
    Listing,
    Query,
    ShardGroup,
    Split,
)
from taskdata.corpus.formats.label_lists import METADATA, LabelLists
from taskdata.corpus.formats.shard_classes import class_paths, stem_of
from taskdata.corpus.formats.shards import ShardFormat
from taskdata.corpus.formats.spent_archives import spent_among
from taskdata.corpus.formats.stand_ins import stand_ins
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import stat
from taskdata.corpus.probing import Probe, has_no_extension, probe_file
from taskdata.corpus.splits.layout import SplitPart
from taskdata.corpus.splits.lists import Lists, lists_among, split_by_lists, that_may_give_splits
from taskdata.corpus.splits.names import SPLIT_OF_WORD, TRAIN, split_of, splits_in
from taskdata.corpus.splits.subsets import EVERYTHING, Selection, SplitContext, Subsets, select
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import FOLDER, LABEL, SampleTable
from taskdata.registry import register_format
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import without_suffix

_MAX_LABEL_BYTES = 1024
_MOST_LISTS = _MOST_TRIES = 1000


@register_format("archive")
class Archives(ShardFormat):
    """Zip files, and tar files such as WebDataset's."""

    turn = 2
    version = 3
    column_class = ArchiveColumn

    def has_extension(self, path: str) -> bool:
        return is_archive(path)

    def has_folders(self, path: str) -> bool:
        return not COMPRESSED_TAR.search(path)

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        archives = list(super().claim(listing, query))
        spent = spent_among(
            listing, archives, lambda p: p in listing.claims or self._is_sample(p, query)
        )
        return (path for path in archives if path not in spent)

    def table(self, store: Store, shards: Sequence[Entry], query: Query) -> SampleTable:
        for shard in shards:
            if compressed := COMPRESSED_TAR.search(shard.name):
                raise refuse_compressed(shard.name, compressed[1].lower())
        columns = ColumnRequest(query.sample.role), ColumnRequest(LABEL, label_field(query))
        return super().table(store, shards, query._replace(sample=columns[0], label=columns[1]))

    def scan(self, store: Store, shard: Entry, query: Query) -> tuple[Contents, Contents]:
        kind, others, places = query.file_kind, StringsWriter(), NumbersWriter("q", 6)

        def put_aside(member: Member) -> None:
            others.append(member.name)
            places.extend(member[1:])

        def samples_and_labels() -> Iterator[tuple[Member, Probe | str]]:
            # Files without an extension are judged by their headers, unless many are no samples.
            tries: float = _MOST_TRIES if kind.probe_tells_kind else 0
            with store.open_entry(shard) as file:
                for member in read_members(file, shard.name, shard.size):
                    name, opener = member.name, partial(open_member, file, member)
                    at = f"{shard.name}/{name}"
                    if kind.has_extension(name):
                        yield member, probe_file(kind, at, member.size, opener)
                    elif extension_of(name) == ".cls" and member.size <= _MAX_LABEL_BYTES:
                        yield member, opener().read().decode("utf-8-sig", "replace").strip()
                    elif not (tries and has_no_extension(name.rpartition("/")[2])):
                        put_aside(member)
                    elif (found := probe_file(kind, at, member.size, opener)).header is None:
                        tries -= 1
                        put_aside(member)
                    else:
                        tries = math.inf
                        yield member, found

        files, labels = FilesWriter(), ValuesWriter()
        samples = labelled_samples(samples_and_labels(), query.label.name, shard.name)
        for member, probe, label in samples:
            cell = Reference(member.name, member.offset, member.stored)
            files.append(cell, probe, method=member.method, crc=member.crc)
            labels.append(label)
        packed = files.pack()
        if "start" in packed:
            packed["place"] = packed["start"].argsort(kind="stable").argsort()
        facts = _other_files(Strings(others.pack()), places.pack(), Strings(packed))
        return packed | facts, labels.pack()

    def join_facts(self, shards: Sequence[Contents]) -> Contents:
        others = [shard["other_files"] for shard in shards if shard["other_files"][0]]
        example = min((example for _, example in others), default="")
        facts: Contents = {"other_files": [sum(n for n, _ in others), example]}
        for key, most in (("lists", _MOST_LISTS), ("examples", 1)):
            is_kept = _among_first(most)
            found = ((number, own) for number, shard in enumerate(shards) for own in shard[key])
            facts[key] = [[number, *own] for number, own in found if is_kept(own[0])]
        return facts | {"has_all_lists": len(facts["lists"]) < _MOST_LISTS}

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        table = self.table(group.location.store, group.entries(), query)
        if len(table) or query.subsets.is_train:
            group.check_members(table.samples)
        inside = self._look_inside(group, table.samples, query)
        split: Split[SampleTable] = Split([], Summary(**inside.facts["summary"]))
        if not len(table) and query.kind and query.subsets.is_train:
            others = [table.samples.contents["other_files"]]
            # So that the error is that they hold no samples.
            split.summary.add(Summary(query.subsets.names, other_files=others))
        if len(inside["rows"]) < len(table):
            table = table.take([inside.folder], inside["rows"])
        if len(table):
            table.samples.split_folder = inside.facts["split_folder"]
            labels = {k: column for k, column in table.values.items() if not column.is_blank()}
            values = {**labels, FOLDER: ValueColumn.stored(inside, FOLDER)}
            lists = partial(_label_lists, group, table.samples, query)
            if query.kind and LABEL not in values and (stated := lists(True).from_metadata()):
                values[LABEL] = stated
            table = replace(
                table, values=values, find_labels=lambda known: lists(False).find(known)
            )
            split.add(table, extension_of(group.shards[0].path)[1:])
        return split

    def _is_sample(self, name: str, query: Query) -> bool:
        return query.file_kind.has_extension(name)

    def _pick(self, files: FileColumn, names: list[str], query: Query) -> list[str]:
        """For text: the members that each hold many samples."""
        raise NotImplementedError

    def _look_inside(self, group: ShardGroup, files: FileColumn, query: Query) -> Index:
        """Which `rows` are in the split, and the `FOLDER` of each."""
        (location, shards, lists, _), subsets = group, query.subsets
        # A list of val.tar's files may name some that train.tar has too.
        lists = [
            path for path in lists if split_of(path.rpartition("/")[2]) not in shards[0].beside
        ]
        store, place, wrapper = location.store, shards[0].place, files.contents["folder"]
        context = location.context._replace(name="", split=None)
        if len(shards) == 1:
            context = context._replace(address=files.containers[0].name)
        if place == "in_train":
            context = context._replace(place="in_train", is_asked_for=True)
        elif not place:
            # All of it is wanted, but for what it holds out itself from training.
            is_whole = not subsets.is_train or EVERYTHING in subsets.names
            subsets = Subsets(EVERYTHING, EVERYTHING) if is_whole else Subsets(TRAIN, TRAIN)
            context = SplitContext(context.address, "in_train", is_asked_for=True)

        def names() -> Iterator[str]:
            return (wrapper + name for name in files.paths)

        def build(draft: Path) -> Contents:
            inside = {own.name: (files.containers[n], own) for n, own in lists_in(files)}
            openers = location.openers(lists) | {
                name: partial(_read_member, store, *inside[name])
                for name in lists_among(inside, names())
            }
            openers = dict(that_may_give_splits(openers))
            picked = None if query.kind else self._pick(files, list(names()), query)
            # A list may name any file, and the name of each that is picked counts as a folder's.
            for keeps_all in (bool(openers) or picked is not None, True):
                members = stand_ins(names(), subsets, keeps_all)
                selection = _select(members.paths, picked, subsets, context, openers)
                if members.suffice_for(selection):
                    break
            parts = list(map(selection.files().get, members.paths))
            around = [shard.class_path for shard in shards]
            is_flat = not any("/" in path for path in members.paths)
            # Captions make them WebDataset's shards, and a list says better what their classes are.
            is_bare = files.contents["other_files"][0] < len(files)
            if is_flat and is_bare and not _label_lists(group, files, query, False).have_labels():
                around = class_paths(shards, query.subsets)
            excluded = {(n, key) for n, shard in enumerate(shards) for key in shard.excluded}
            rows, folders = NumbersWriter("q"), ValuesWriter()
            numbers = map(each_number, (members.codes, files.contents["container"]))
            for row, (name, code, n) in enumerate(zip(names(), *numbers, strict=True)):
                if (part := parts[code]) and not (excluded and (n, key_of(name)) in excluded):
                    rows.append(row)
                    folders.append(_class_path(shards[n].path, around[n], part, name))
            others = sorted({*members.paths} - {*picked}) if picked and len(rows) else []
            summary = Summary.of(selection, shards[0].path if len(shards) == 1 else "", (), others)
            summary.found = summary.found if place else []
            summary.parts = [] if len(rows) == len(files) else summary.parts
            if len(rows) and files.contents["other_files"][0]:
                summary.other_files.append(files.contents["other_files"])
            return {
                **prefixed(FOLDER, folders.pack()),
                "rows": rows.pack(),
                "split_folder": selection.split_folder(subsets, wrapper) if place == "top" else "",
                "summary": asdict(summary),
            }

        versions = [store.version(stat(store, location.address(path))) for path in group.lists]
        about = (
            [shard[:-1] for shard in shards],
            context._replace(address=""),
            subsets,
            query.sample,
        )
        return cached_index("inside", [files.index.folder, *about, *lists, *versions], build)


def label_field(query: Query) -> str | None:
    """An archive has no columns, but `label_column` may pick among its `.cls` files."""
    name = query.label.name
    return name if name and extension_of(name) == ".cls" else None


def _label_lists(
    group: ShardGroup, files: FileColumn, query: Query, is_metadata: bool
) -> LabelLists:
    """Those beside the archives and in them: Hugging Face's metadata, or else the others."""
    found = LabelLists.beside(group.location, files, query, () if is_metadata else group.lists)
    inside = {}
    for number, member in lists_in(files):
        name = member.name
        if name.rpartition("/")[2] in METADATA if is_metadata else lists_among([name], ()):
            holder = files.containers[number]
            read = partial(_read_member, files.store, holder, member)
            inside[f"{number}/{name}"] = CorpusFile(f"{holder.name}/{name}", 0, read)
    return replace(found, lists={**found.lists, **inside})


def _other_files(others: Strings, places: np.ndarray, samples: Strings) -> Contents:
    """One that is no sample's caption or annotation may be a list that gives splits."""

    def first_name(path: str) -> str:
        first, _, rest = path.rpartition("/")[2].partition(".")
        # val.txt is no caption of some folder's val.png.
        return path if first in SPLIT_OF_WORD and "." not in without_suffix(rest) else first

    def first_names(paths: Strings) -> np.ndarray:
        return np.fromiter(map(hash, map(first_name, paths)), np.int64, len(paths))

    is_partner = np.isin(first_names(others), first_names(samples) if others else ())
    is_kept = _among_first(_MOST_LISTS)
    alone = itertools.compress(enumerate(others), ~is_partner)
    partners = itertools.compress(others, is_partner)
    examples = {_kind_of(path): [path] for path in itertools.chain(samples, partners)}
    return {
        "other_files": [len(others), min(others, default="")],
        "lists": [[path, *places[row].tolist()] for row, path in alone if is_kept(path)],
        "examples": list(examples.values()),
    }


def _kind_of(path: str) -> str:
    return extension_of(without_suffix(path)).rstrip("0123456789")


def _among_first(most: int) -> Callable[[str], bool]:
    """Of each kind and split, so that no mass of other files hides a list."""
    counts = Counter[tuple[str, bool]]()

    def is_kept(path: str) -> bool:
        counts[key := (_kind_of(path), bool(splits_in(path.rpartition("/")[2])))] += 1
        return counts[key] <= most

    return is_kept


def _select(
    paths: list[str],
    picked: list[str] | None,
    subsets: Subsets,
    context: SplitContext,
    lists: Lists,
) -> Selection:
    """Among the `picked`, or else among all, each of which is then a sample."""
    extensions = set(map(extension_of, paths)) if picked is None else ()

    def is_sample(path: str) -> bool:
        return extension_of(path) in extensions

    refine = partial(split_by_lists, lists=lists, is_sample=is_sample, address=context.address)
    paths = paths if picked is None else list(dict.fromkeys(picked))
    return select(paths, subsets, context, is_sample, refine)


def _class_path(archive: str, around: str, part: SplitPart, name: str) -> str:
    """The folders `around` the archive go on with those in it."""
    above, below = around.split("//", 1)
    inner_above, inner_below = part.class_path(name).split("//", 1)
    if part.is_named:
        return f"{'/'.join(filter(None, [above, below.strip('/'), inner_above]))}//{inner_below}"
    # ImageNet has a tar for each class, whose files are named after it.
    stem = stem_of(archive)
    is_named = name.startswith(stem) and not name[len(stem) :][:1].isalnum()
    is_class = is_named and "/" not in name and not stem.isdigit()
    return f"{above}//{below}{f'{stem}/' if is_class else inner_below}"


def _read_member(store: Store, archive: Entry, member: Member) -> BinaryIO:
    with store.open_entry(archive) as file:
        file.seek(member.offset)
        return io.BytesIO(unpack(file.read(member.stored), member.size, member.method, member.crc))
