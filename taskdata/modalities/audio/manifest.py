"""The files that one of fairseq's audio manifests lists."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from taskdata import keys
from taskdata.corpus.file_index import HEAD_BYTES, FileKind, inspect, with_progress
from taskdata.corpus.file_list import FILES_SAMPLED, FileList, sampled_rows
from taskdata.corpus.folders import (
    MAX_REMOTE_FILES_COMPARED,
    broken_signature,
    is_sample_current,
)
from taskdata.corpus.formats.fairseq_manifest_file import SLICE, Manifest, read_manifest
from taskdata.corpus.index import Index, cached_index
from taskdata.modalities.audio.decoding import EXTENSIONS, probe
from taskdata.modalities.audio.manifest_heads import Head, describe_heads, head_at
from taskdata.modalities.audio.signed_manifests import signed_rows, without_secrets
from taskdata.storage.addresses import absolute, below, child, is_absolute
from taskdata.storage.base import Entry, Pin, Span, Storage
from taskdata.storage.local import times_of
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.store import Store
from taskdata.system.threads import in_threads
from taskdata.urls import HIDDEN, public, without_secret

# A manifest gives no sample rates, so its files are opened. Of a long one only some are, and if
# they agree, all are planned at that rate. Loading goes by each file's own.
MOST_OPENED = 4096
_LOCAL_THREADS = 4


class ManifestList(FileList):
    """Paths, or `archive.zip:offset:length` for a file that is stored uncompressed in a zip."""

    def __init__(self, store: Store, manifest: str, index: Index) -> None:
        super().__init__(store, store.root, index)
        self.manifest = manifest
        self._archives: dict[str, Pin | None] = {}

    def span(self, number: int) -> Span:
        return _span(self.name(number), self.root, self.index.facts["root"])

    def address(self, number: int) -> str:
        address, start, length, *_ = self.span(number)
        return public(address) + ("" if length is None else f":{start}:{length}")

    def local_path(self, number: int) -> str | None:
        span = self.span(number)
        return self.store.local_path(span.address) if span.length is None else None

    def pin_archives(self) -> None:
        """Those that these rows miss are pinned when they are first read."""
        if self.store.is_remote:
            spans = {row: self.span(row) for row in sampled_rows(len(self))}
            firsts = {span.address: row for row, span in spans.items() if span.length is not None}
            list(self.store.each(self._pin, firsts.values()))

    def _pin(self, number: int) -> Pin | None:
        if (span := self.span(number)).length is None:
            head = head_at(self.index, number) if self.store.backend._checks_answers else None
            return head and Pin(head.size, head.version)
        if span.address not in self._archives:
            entry = self.store.look_up(span.address)
            self._archives[span.address] = entry and Pin.of(entry)
        return self._archives[span.address]

    def _indexed_head(self, number: int) -> tuple[int, int] | None:
        head = head_at(self.index, number)
        return head and (head.size, head.checksum)

    def _indexed_times(self, number: int) -> Sequence[int]:
        head = head_at(self.index, number)
        return (head.modified, head.changed) if head else (0, 0)

    def _has_indexed_version(self, number: int, entry: Entry) -> bool:
        if head := head_at(self.index, number):
            return head.version == Pin.of(entry).version
        return times_of(self.store, entry)[1] <= self.index.facts["indexed_at"]

    def _is_untouched(self, number: int, status: os.stat_result) -> bool:
        if head := head_at(self.index, number):
            now = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return now == (head.size, head.modified, head.changed)
        return status.st_ctime_ns <= self.index.facts["indexed_at"]


def index_manifest(store: Store, address: str, root: str | None, default_rate: int) -> ManifestList:
    """The files that a manifest lists. The index's `headers` has their frames and sample rates."""

    def files_store(stated_root: str, first_name: str) -> Store:
        own = signing.at(root or _resolve_root(store, address, stated_root, first_name))
        # Rows that are whole URLs say themselves which store has them.
        is_elsewhere = "://" in first_name and not first_name.startswith((own.root, stated_root))
        return own.at(_folder_of(first_name)) if is_elsewhere else own

    def build(draft: Path) -> dict[str, Any]:
        written = read_manifest(store, address, EXTENSIONS)
        manifest = without_secrets(written)
        own = files_store(manifest.root, manifest.name(0))
        began = time.time_ns()
        rates, missing, broken, heads = _sample_rates(manifest, own)
        names = map(manifest.name, sorted(set(broken)))
        addresses = (_span(name, own.root, manifest.root).address for name in names)
        is_broken = np.zeros(len(rates), bool)
        is_broken[broken] = True
        return {
            "root": manifest.root,
            "missing": missing[:FILES_SAMPLED],
            "is_broken": is_broken,
            "broken": broken_signature(own, addresses),
            "names": manifest.names,
            "name_starts": manifest.name_starts,
            "name_ends": manifest.name_ends,
            "headers": np.column_stack([manifest.frames, np.where(rates, rates, default_rate)]),
            "fingerprint": _fingerprint(manifest),
            "signed_fingerprint": None
            if manifest.names is written.names
            else _fingerprint(written),
            **describe_heads(heads, began),
        }

    def listed(index: Index) -> ManifestList:
        first_name = FileList(store, "", index).name(0)
        return ManifestList(files_store(index.facts["root"], first_name), address, index)

    def is_current(index: Index) -> bool:
        files, rows = listed(index), index["head_rows"].tolist()
        is_few = not files.store.is_remote or len(rows) <= MAX_REMOTE_FILES_COMPARED
        is_current = is_sample_current(files, rows if is_few else None)
        # One that has come since may be the start of a whole other set of files.
        missing = [files.span(row).address for row in index.facts["missing"]]
        return is_current and not any(files.store.each(files.store.look_up, missing))

    version, own_root = store.version(store.stat(address)), root and store.at(root).root
    signing = store.with_rows(signed_rows(store, address, version))
    identity = [store.identity(address), version, own_root, default_rate]
    files = listed(cached_index("manifest", identity, build, is_current))
    files.pin_archives()
    return files


def _span(name: str, root: str, stated_root: str) -> Span:
    if name.startswith("~/"):
        name = os.path.expanduser(name)
    # A path that repeats the stated root moves with it, unless it is signed for that place.
    if is_absolute(name) and f"?{HIDDEN}" not in name:
        name = name.removeprefix(stated_root.rstrip("/") + "/") if stated_root.strip("/") else name
    if name[-1].isdigit() and (piece := SLICE.fullmatch(name)):
        return Span(below(root, piece[1]), int(piece[2]), int(piece[3]), int(piece[3]))
    return Span(below(root, name))


def _folder_of(url: str) -> str:
    return without_secret(url)[0].rpartition("/")[0]


def _resolve_root(storage: Storage, address: str, root: str, first_name: str) -> str:
    """A relative root starts from the manifest's folder or, as in fairseq, from the working one."""
    if is_absolute(root):
        return root
    beside = address.rpartition("/")[0] if root == "." else child(address.rpartition("/")[0], root)
    if storage.is_remote:
        return beside
    is_here, is_beside = (
        os.path.isfile(_span(first_name, storage.local_path(own) or own, root).address)
        for own in (absolute(root), beside)
    )
    return beside if storage.is_folder(beside) and (is_beside or not is_here) else absolute(root)


def _sample_rates(
    manifest: Manifest, store: Store
) -> tuple[np.ndarray, list[int], list[int], dict[int, Head | None]]:
    """Each file's rate, or 0, the rows found missing and broken, and the heads of a sample."""
    missing: list[int] = []
    broken: list[int] = []
    count, kind = len(manifest.frames), FileKind("audio", EXTENSIONS, probe)
    sample = range(count) if count <= MOST_OPENED else sampled_rows(count)
    heads: dict[int, Head | None] = dict.fromkeys(sample)

    def rate_of(row: int) -> int:
        address, start, length, *_ = _span(manifest.name(row), store.root, manifest.root)
        if (entry := store.look_up(address)) is None:
            missing.append(row)
            return 0
        size = max(min(entry.size - start, entry.size if length is None else length), 0)

        def opener() -> BinaryIO:
            def read(offset: int, wanted: int) -> bytes:
                return store.fetch_one(Span(address, start + offset, wanted, wanted))

            return ranged_file(read, size, HEAD_BYTES, size)

        path = store.local_path(address) if length is None else None
        _, checksum, header = inspect(kind, address, size, opener, path)
        if header is None:
            broken.append(row)
        elif row in heads:
            heads[row] = Head(size, checksum, Pin.of(entry).version, *times_of(store, entry))
        return header[1] if header else 0

    def rates_of(rows: Sequence[int]) -> np.ndarray:
        rates = in_threads(
            rate_of, rows, store.cfg.concurrency if store.is_remote else _LOCAL_THREADS
        )
        return np.fromiter(
            with_progress(rates, len(rows), "reading sample rates", "file"), np.int64
        )

    found = rates_of(sample)
    if len(rates := set(found.tolist()) - {0}) <= 1:
        found = np.full(count, max(rates, default=0))
    elif len(found) < count:
        found = rates_of(range(count))
    return found, sorted(set(missing)), broken, heads


def _fingerprint(manifest: Manifest) -> str:
    """Of the lengths and the ends of the paths, which stay when absolute paths move."""
    tails, inside = [], np.ones(len(manifest.frames), bool)
    for back in range(1, 25):
        places = manifest.name_ends - back
        letters = manifest.names[np.maximum(places, 0)]
        inside &= (places >= manifest.name_starts) & (letters != ord("/"))
        tails.append(keys.digest(letters * inside))
    return keys.digest(manifest.frames, *tails)
