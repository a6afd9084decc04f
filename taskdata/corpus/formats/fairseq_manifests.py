"""fairseq's audio manifests. They state each file's frames, and so spare opening most files."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.addresses import HIDDEN, absolute, below, child, is_absolute, without_secret
from taskdata.corpus import unopened
from taskdata.corpus.arrays import NumbersWriter, by_pieces
from taskdata.corpus.columns import Contents, Strings, StringsWriter, contents_of
from taskdata.corpus.file_cells import Stamp, pack_files
from taskdata.corpus.file_column import FileColumn, sampled_rows
from taskdata.corpus.formats.base import BaseFormat, CorpusFile, Listing, Query, ShardGroup, Split
from taskdata.corpus.formats.fairseq_columns import HasSegments, is_other_header
from taskdata.corpus.formats.fairseq_labels import FairseqLabels
from taskdata.corpus.formats.fairseq_manifest_file import SLICE, Manifest, read_manifest
from taskdata.corpus.formats.fairseq_segments import SegmentList
from taskdata.corpus.formats.listed import listed_table
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import FileKind, probe_each, probe_span
from taskdata.corpus.splits.layout import parts_called
from taskdata.corpus.splits.lists import rows_of
from taskdata.corpus.splits.names import SPLIT_OF_WORD, TRAIN, split_of
from taskdata.corpus.splits.subsets import EVERYTHING, Subsets, names_in
from taskdata.corpus.table import SampleTable
from taskdata.errors import DataError, SampleError
from taskdata.registry import register_format
from taskdata.storage.base import Entry, Pin, Span, Storage
from taskdata.storage.secrets import SignedRows, redacted_row
from taskdata.storage.store import Store
from taskdata.system.compression import without_suffix
from taskdata.system.memory import in_pieces
from taskdata.system.progress import progress_bar

_MISSING, _MISSING_KEPT = -1, 256
_OTHER_LISTS = (".json", ".jsonl", "wav.scp")
_MAY_BE_SIGNED = re.compile(rb"://[^\n?@]*[?@]")


class ManifestColumn(FileColumn):
    """Paths, or `archive.zip:offset:length` for a file that is stored uncompressed in a zip."""

    _archives: dict[str, Pin | None]

    def span(self, row: int) -> Span:
        return _span(self.paths[row], self.root, self.contents["root"])

    def explain(self, row: int, error: Exception) -> Exception:
        if not isinstance(error, FileNotFoundError):
            return super().explain(row, error)
        self.index.discard()  # It may hold a guess at the rate of missing files.
        return SampleError(
            f"{self.address(row)} does not exist, but {self.headers_stated_by} lists it. "
            "If the files have moved, set root to their folder."
        )

    def is_current(self) -> bool:
        """A missing file that has come since may be the start of a whole other set of files."""
        missing = self.file_addresses(self.contents["missing"])
        return super().is_current() and not any(self.store.each(self.store.look_up, missing))

    def pin_archives(self) -> None:
        """Those that these rows miss are pinned when they are first read."""
        self._archives = {}
        if self.store.is_remote:
            spans = {row: self.span(row) for row in sampled_rows(len(self))}
            firsts = {span.address: row for row, span in spans.items() if span.length is not None}
            list(self.store.each(self._pinned_span, firsts.values()))

    def _pin(self, row: int, span: Span) -> Pin | None:
        if span.length is None:
            return super()._pin(row, span)
        if span.address not in self._archives:
            entry = self.store.look_up(span.address)
            self._archives[span.address] = entry and Pin.of(entry)
        return self._archives[span.address]


@register_format("fairseq")
class FairseqManifests(BaseFormat):
    """fairseq's .tsv of sound files and their frames."""

    title = "fairseq's manifest"
    turn = 4
    extensions = (".tsv",)
    file_type = "list"

    def __init__(self, cfg: Any = None, root: str | None = None, default_rate: int = 0) -> None:
        """`root` replaces a manifest's first line. `default_rate` is for files that do not open."""
        super().__init__(cfg)
        self._root, self._default_rate = root, default_rate
        self._headings: dict[str, Contents] = {}

    def serves(self, query: Query) -> bool:
        """Only a dataset that gives a rate has frames and a rate for a file's header."""
        return bool(self._default_rate)

    def worth_listing(self, location: Location, top: list[Entry], query: Query) -> list[Entry]:
        """Where a manifest is the train split, the files that it lists need not be looked for."""
        subsets, files = query.subsets, [entry.name for entry in top if not entry.is_folder]
        train, names = names_in(subsets.train or TRAIN), self._at_top(location, files, subsets)
        splits = set(map(split_of, names))
        if not names or not any(
            SPLIT_OF_WORD[name] in splits if name in SPLIT_OF_WORD else _called(name, names)
            for name in train
        ):
            return top
        asked = {*subsets.all_names} - {n.partition(".")[0] for n in names} - SPLIT_OF_WORD.keys()

        def is_another_split(name: str) -> bool:
            return name in asked or split_of(f"{name}/") not in {None, *splits}

        return [e for e in top if (is_another_split(e.name) if e.is_folder else e.name in names)]

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        location, paths, subsets = listing.location, listing.unclaimed(), query.subsets
        if location.is_one_file:
            paths = [p for p in paths if not without_suffix(p).endswith(_OTHER_LISTS)]
            return [p for p in paths if not self._heading(location, p)["is_other"]]
        is_pattern = location.matched is not None
        found = [] if is_pattern else self._at_top(location, paths, subsets)
        return (
            found if found or listing.claims else self._named(location, paths, subsets, is_pattern)
        )

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        split = Split[SampleTable]()
        for entry in group.entries():
            try:
                files: FileColumn = self._index(group.location.store, entry.name, query.file_kind)
            except HasSegments as found:
                files = self._segments(group.location.store, entry, found, query)
            labels = [FairseqLabels(group.location.store, entry, files)]
            split.add(SampleTable(entry.name, self.title, files, columns=labels), self.title)
        return split

    def _at_top(self, location: Location, paths: list[str], subsets: Subsets) -> list[str]:
        if names_in(subsets.train or TRAIN) == [EVERYTHING]:
            return []
        return self._named(location, [path for path in paths if "/" not in path], subsets)

    def _named(
        self, location: Location, paths: list[str], subsets: Subsets, takes_any: bool = False
    ) -> list[str]:
        """Those that are named for a split. One with a header, as Common Voice's, is a list."""
        tables = list(filter(self.has_extension, paths))
        tables = [p for p in tables if p == without_suffix(p) or without_suffix(p) not in tables]
        named = {path for name in subsets.all_names for path in _called(name, tables)}
        named.update(path for path in tables if takes_any or split_of(path.rpartition("/")[2]))
        return [p for p in tables if p in named and self._starts_with_a_root(location, p)]

    def _starts_with_a_root(self, location: Location, path: str) -> bool:
        heading = self._heading(location, path)
        return heading["cells"] < 3 and not (heading["is_other"] or heading["is_prose"])

    def _heading(self, location: Location, path: str) -> Contents:
        store, address = location.store, location.address(path)

        def build(draft: Path) -> Contents:
            cells = next(rows := rows_of(address, partial(store.open, address)), [])
            is_prose = len(cells) == 2 and _are_sentences([cells, *itertools.islice(rows, 20)])
            return {"cells": len(cells), "is_other": is_other_header(cells), "is_prose": is_prose}

        if address not in self._headings:
            identity = [store.identity(address), store.version(store.look_up(address))]
            self._headings[address] = cached_index("first_lines", identity, build).facts
        return self._headings[address]

    def _segments(self, store: Store, entry: Entry, found: HasSegments, query: Query) -> FileColumn:
        version = store.identity(entry.name), store.version(entry)
        listed = SegmentList(CorpusFile.of(store, entry), version, found.header, found.root)
        first = next((row.file.path for row in listed.rows()), None)
        if first is None:
            raise DataError(f"{entry.name} lists no files. Add rows below its header.")
        holder = store.at(self._root or _resolve_root(store, entry.name, found.root, first))
        files = listed_table(listed, self.title, holder, holder.root, query, None)[0].samples
        # Only a manifest's files may have a root.
        files.headers_stated_by = entry.name if self._root else None
        return files

    def _index(self, store: Store, address: str, kind: FileKind) -> ManifestColumn:
        def files_store(stated_root: str, first_name: str) -> Store:
            holder = signing.at(
                self._root or _resolve_root(store, address, stated_root, first_name)
            )
            # Rows that are whole URLs say themselves which store has them.
            if "://" in first_name and not first_name.startswith((holder.root, stated_root)):
                return holder.at(without_secret(first_name)[0].rpartition("/")[0])
            return holder

        def headers_of(frames: np.ndarray, rates: np.ndarray) -> np.ndarray:
            return np.column_stack([frames, np.where(rates, rates, self._default_rate)])

        def build(draft: Path) -> Contents:
            written = read_manifest(store, address, kind.extensions)
            manifest = _without_secrets(written)
            rates, probed = _probe(manifest, files_store(manifest.root, manifest.names[0]), kind)
            is_signed = manifest.packed is not written.packed
            contents = {
                "root": manifest.root,
                **manifest.packed,
                "headers": by_pieces(headers_of, manifest.frames, rates),
                "fingerprint": _fingerprint(manifest),
                "signed_fingerprint": _fingerprint(written) if is_signed else None,
            }
            return pack_files(kind.name, contents | probed)

        def column_of(index: Index) -> ManifestColumn:
            contents = contents_of(index, kind.name)
            holder = files_store(contents["root"], Strings(contents)[0])
            return ManifestColumn(holder, holder.root, index, kind.name)

        identity = [store.identity(address), store.version(store.stat(address))]
        read_paths = partial(_written_paths, store, address, kind.extensions)
        signing = store.with_rows(SignedRows(address, identity, read_paths))
        settings = [self._root and store.at(self._root).root, self._default_rate, *kind.identity()]
        index = cached_index(
            "manifest", identity + settings, build, lambda index: column_of(index).is_current()
        )
        column = column_of(index)
        column.headers_stated_by = address
        column.pin_archives()
        return column


def _called(name: str, paths: Sequence[str]) -> list[str]:
    return [path for part in parts_called(name, paths, lambda path: False) for path in part.files]


def _span(name: str, root: str, stated_root: str) -> Span:
    if name.startswith("~/"):
        name = os.path.expanduser(name)
    # A path that repeats the stated root moves with it, unless it is signed for that place.
    if is_absolute(name) and f"?{HIDDEN}" not in name:
        name = name.removeprefix(stated_root.rstrip("/") + "/") if stated_root.strip("/") else name
    if name[-1].isdigit() and (piece := SLICE.fullmatch(name)):
        return Span(below(root, piece[1]), int(piece[2]), int(piece[3]), int(piece[3]))
    return Span(below(root, name))


def _are_sentences(rows: Sequence[Sequence[str]]) -> bool:
    """Names with their texts, as in LibriTTS's eval_sentences10.tsv: no root, and no frames."""
    has_texts = all(row[1:] and not row[1].isdigit() for row in rows)
    return has_texts and any(" " in row[1] for row in rows)


def _resolve_root(storage: Storage, address: str, root: str, first_name: str) -> str:
    """A relative root starts from the manifest's folder or, as in fairseq, from the working one."""
    if is_absolute(root):
        return root
    beside = address.rpartition("/")[0] if root == "." else child(address.rpartition("/")[0], root)
    if storage.is_remote:
        return beside
    is_here, is_beside = (
        os.path.isfile(_span(first_name, storage.local_path(folder) or folder, root).address)
        for folder in (absolute(root), beside)
    )
    return beside if storage.is_folder(beside) and (is_beside or not is_here) else absolute(root)


def _probe(manifest: Manifest, store: Store, kind: FileKind) -> tuple[np.ndarray, Contents]:
    """Each file's rate or 0, and the contents of an index about a sample and the broken files.

    If a sample of many agrees on the rate, all are planned at that. Loading goes by each one's own.
    """
    count, began = len(manifest.frames), time.time_ns()
    sample = range(count) if count <= unopened.MOST_OPENED else sampled_rows(count)
    is_sampled, missing, broken = set(sample), set[int](), set[int]()
    known: dict[int, tuple[int, ...]] = {}

    def rate_of(named: tuple[int, str]) -> int:
        row, span = named[0], _span(named[1], store.root, manifest.root)
        if (entry := store.look_up(span.address)) is None:
            return _MISSING
        size, checksum, header = probe_span(kind, store, span, entry.size)
        if header is None:
            broken.add(row)
        if header is None or row in is_sampled:
            known[row] = size, checksum, *Stamp.of(store, entry)
        return header[1] if header else 0

    def rates_of(rows: Sequence[int], names: Iterable[str]) -> np.ndarray:
        found, rates = probe_each(store, rate_of, zip(rows, names, strict=True)), NumbersWriter("q")
        shown = progress_bar("reading sample rates", len(rows), "file", found)
        gone = itertools.count()
        for row, rate in zip(rows, shown, strict=True):
            if rate == _MISSING and next(gone) < _MISSING_KEPT:
                missing.add(row)
            rates.append(max(rate, 0))
        return rates.pack()

    rates = rates_of(sample, manifest.names.at(np.array(sample)))
    if len(distinct := set(rates.tolist()) - {0}) <= 1:
        rates = np.broadcast_to(np.int64(max(distinct, default=0)), count)
    elif len(rates) < count:
        rates = rates_of(range(count), manifest.names)
    heads = {row: own[:2] for row, own in known.items() if row not in broken}
    table = np.array([known[row] for row in sorted(known)], np.uint64).reshape(-1, 6)
    return rates, {
        "probed_rows": np.array(sorted(known), np.int64),
        "bytes": table[:, 0],
        "checksums": table[:, 1],
        "stamps": table[:, 2:],
        "is_broken": unopened.marks(count, broken),
        "missing": sorted(missing)[:_MISSING_KEPT],
        "digests": unopened.head_digests(sample, heads),
        # A file server's clock may be ahead of ours.
        "indexed_at": int(table[:, -1].max(initial=began)),
    }


def _fingerprint(manifest: Manifest) -> str:
    """Of the lengths and the ends of the paths, which stay when absolute paths move."""
    tails = [NumbersWriter("B") for _ in range(unopened.LETTERS_COMPARED)]
    for piece in manifest.names.in_pieces():
        for tail, letters in zip(tails, unopened.name_tails(*piece), strict=True):
            tail.extend(letters)
    digests = (keys.digest(in_pieces(tail.pack())) for tail in tails)
    return keys.digest(in_pieces(manifest.frames), *digests)


def _without_secrets(manifest: Manifest) -> Manifest:
    manifest = manifest._replace(root=redacted_row(manifest.root))
    if not any(_MAY_BE_SIGNED.search(names.data) for names, _, _ in manifest.names.in_pieces()):
        return manifest
    names = StringsWriter()
    for name in manifest.names:
        path = _path_in(name)
        names.append(redacted_row(path) + name[len(path) :])
    return manifest._replace(packed=names.pack())


def _written_paths(store: Store, address: str, extensions: Collection[str]) -> Iterator[str]:
    """With their secrets."""
    manifest = read_manifest(store, address, extensions)
    yield manifest.root
    yield from map(_path_in, manifest.names)


def _path_in(name: str) -> str:
    piece = SLICE.fullmatch(name)
    return piece[1] if piece else name
