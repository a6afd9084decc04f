"""The files that one of fairseq's audio manifests lists."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from taskdata import keys
from taskdata.modalities.audio.decoding import EXTENSIONS, probe
from taskdata.modalities.audio.manifest_file import SLICE, Manifest, read_manifest
from taskdata.modalities.audio.signed_manifests import signed_rows, without_secrets
from taskdata.storage.addresses import absolute, below, child, is_absolute
from taskdata.storage.base import Pin, Span, Storage
from taskdata.storage.file_index import HEAD_BYTES, FileKind, inspect, with_progress
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import broken_signature
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.store import Store
from taskdata.storage.threads import in_threads
from taskdata.urls import HIDDEN, public, without_secret

# A manifest gives no sample rates, so its files are opened. Of a long one only some are, and if
# they agree, all are planned at that rate. Loading goes by each file's own.
MOST_OPENED, RATES_SAMPLED = 4096, 256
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
            rows = np.linspace(0, len(self) - 1, RATES_SAMPLED).astype(int).tolist()
            spans = {row: self.span(row) for row in rows}
            firsts = {span.address: row for row, span in spans.items() if span.length is not None}
            list(self.store.each(self._pin, firsts.values()))

    def _pin(self, number: int) -> Pin | None:
        if (span := self.span(number)).length is None:
            return None
        if span.address not in self._archives:
            entry = self.store.look_up(span.address)
            self._archives[span.address] = entry and Pin.of(entry)
        return self._archives[span.address]


def index_manifest(store: Store, address: str, root: str | None, default_rate: int) -> ManifestList:
    """The files that a manifest lists. The index's `headers` has their frames and sample rates."""

    def files_store(stated_root: str, first_name: str) -> Store:
        own = signing.at(root or _resolve_root(store, address, stated_root, first_name))
        # Rows that are whole URLs say themselves which store has them.
        is_elsewhere = "://" in first_name and not first_name.startswith((own.root, stated_root))
        return own.at(_folder_of(first_name)) if is_elsewhere else own

    def build(draft: Path) -> dict[str, Any]:
        written = read_manifest(store, address)
        manifest = without_secrets(written)
        own = files_store(manifest.root, manifest.name(0))
        rates, missing, broken = _sample_rates(manifest, own)
        names = map(manifest.name, sorted(set(broken)))
        addresses = (_span(name, own.root, manifest.root).address for name in names)
        is_broken = np.zeros(len(rates), bool)
        is_broken[broken] = True
        return {
            "root": manifest.root,
            "missing": missing[:RATES_SAMPLED],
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
        }

    def listed(index: Index) -> ManifestList:
        first_name = FileList(store, "", index).name(0)
        return ManifestList(files_store(index.facts["root"], first_name), address, index)

    def is_current(index: Index) -> bool:
        files = listed(index)
        return index.facts.get("broken") == broken_signature(files.store, files.broken_addresses())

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


def _sample_rates(manifest: Manifest, store: Store) -> tuple[np.ndarray, list[int], list[int]]:
    """Each file's rate, or 0, and the rows found missing and broken. Planning can do without."""
    missing: list[int] = []
    broken: list[int] = []
    count, kind = len(manifest.frames), FileKind("audio", EXTENSIONS, probe)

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
        if (header := inspect(kind, address, size, opener, path).header) is None:
            broken.append(row)
        return header[1] if header else 0

    def rates_of(rows: Sequence[int]) -> np.ndarray:
        rates = in_threads(
            rate_of, rows, store.cfg.concurrency if store.is_remote else _LOCAL_THREADS
        )
        return np.fromiter(
            with_progress(rates, len(rows), "reading sample rates", "file"), np.int64
        )

    sampled = np.linspace(0, count - 1, RATES_SAMPLED).astype(int).tolist()
    found = rates_of(range(count) if count <= MOST_OPENED else sampled)
    if len(rates := set(found.tolist()) - {0}) <= 1:
        found = np.full(count, max(rates, default=0))
    elif len(found) < count:
        found = rates_of(range(count))
    return found, sorted(set(missing)), broken


def _fingerprint(manifest: Manifest) -> str:
    """Of the lengths and the ends of the paths, which stay when absolute paths move."""
    tails, inside = [], np.ones(len(manifest.frames), bool)
    for back in range(1, 25):
        places = manifest.name_ends - back
        letters = manifest.names[np.maximum(places, 0)]
        inside &= (places >= manifest.name_starts) & (letters != ord("/"))
        tails.append(keys.digest(letters * inside))
    return keys.digest(manifest.frames, *tails)
