"""fairseq's audio manifests: a root folder on the first line, then `path<TAB>frames` lines."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.encodings import read_text
from taskdata.errors import DataError, hide_secrets
from taskdata.modalities.audio.decoding import EXTENSIONS, probe
from taskdata.storage.addresses import absolute, below, child, is_absolute
from taskdata.storage.base import Span, Storage
from taskdata.storage.file_index import HEAD_BYTES, FileKind, inspect, with_progress
from taskdata.storage.file_list import FileList
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.ranged_file import ranged_file
from taskdata.storage.store import Store
from taskdata.storage.threads import in_threads

# A manifest gives no sample rates. If this many files agree on one, all are taken to have it.
RATES_SAMPLED = 256
_MAX_DIGITS = 12
# A spreadsheet may write 16000.0 or 1.6E+04. "16.000" could be either of two numbers.
_FRAMES = r"[0-9]{1,12}(?:\.00?)?|[1-9](?:\.[0-9]+)?[eE]\+?0?[0-9]"
_LOOSE_ROW = re.compile(rf"(.*?[^\s,;])[ \t,;]+[\"']?({_FRAMES})[\"']?")
_HEADER_ROW = re.compile(r"[\"']?[^\W\d][\w ]*[\"']?[\t,;] *[\"']?[^\W\d][\w ]*[\"']?")
_SIGNS_OF_LOOSE_ROWS = ('"', "'\t", "\\", " \t", "\n ")
_SLICE = re.compile(r"(.+):([0-9]{1,18}):([0-9]{1,18})")
_LOCAL_THREADS = 4
_TAB, _LINE_FEED = 9, 10


class Manifest(NamedTuple):
    root: str
    names: np.ndarray
    name_starts: np.ndarray
    name_ends: np.ndarray
    frames: np.ndarray

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[self.name_starts[row] : self.name_ends[row]].tobytes())


class ManifestList(FileList):
    """Paths, or `archive.zip:offset:length` for a file that is stored uncompressed in a zip."""

    def __init__(self, store: Store, manifest: str, index: Index) -> None:
        super().__init__(store, store.root, index)
        self.manifest = manifest

    def span(self, number: int) -> Span:
        return _span(self.name(number), self.root, self.index.facts["root"])

    def address(self, number: int) -> str:
        address, start, length, _ = self.span(number)
        return hide_secrets(address) + ("" if length is None else f":{start}:{length}")

    def local_path(self, number: int) -> str | None:
        span = self.span(number)
        return self.store.local_path(span.address) if span.length is None else None


def index_manifest(store: Store, address: str, root: str | None, default_rate: int) -> ManifestList:
    """The files that a manifest lists. The index's `headers` has their frames and sample rates."""

    def files_store(stated_root: str, first_name: str) -> Store:
        own = store.at(root or _resolve_root(store, address, stated_root))
        # Rows that are whole URLs say themselves which store has them.
        is_elsewhere = "://" in first_name and not first_name.startswith((own.root, stated_root))
        return own.at(first_name.partition("?")[0].rpartition("/")[0]) if is_elsewhere else own

    def build(draft: Path) -> dict[str, Any]:
        manifest = read_manifest(store, address)
        rates, missing, broken = _sample_rates(
            manifest, files_store(manifest.root, manifest.name(0))
        )
        is_broken = np.zeros(len(rates), bool)
        is_broken[broken] = True
        return {
            "root": manifest.root,
            "missing": missing[:RATES_SAMPLED],
            "is_broken": is_broken,
            "names": manifest.names,
            "name_starts": manifest.name_starts,
            "name_ends": manifest.name_ends,
            "headers": np.column_stack([manifest.frames, np.where(rates, rates, default_rate)]),
            "fingerprint": _fingerprint(manifest),
        }

    version, own_root = store.version(store.stat(address)), root and store.at(root).root
    index = cached_index(
        "manifest", [store.identity(address), version, own_root, default_rate], build
    )
    first_name = FileList(store, "", index).name(0)
    return ManifestList(files_store(index.facts["root"], first_name), address, index)


def _span(name: str, root: str, stated_root: str) -> Span:
    if is_absolute(name):  # A path that repeats the stated root moves with it.
        name = name.removeprefix(stated_root.rstrip("/") + "/") if stated_root.strip("/") else name
    if name[-1].isdigit() and (piece := _SLICE.fullmatch(name)):
        return Span(below(root, piece[1]), int(piece[2]), int(piece[3]), int(piece[3]))
    return Span(below(root, name))


def read_manifest(storage: Storage, address: str) -> Manifest:
    root: str | None = None
    pieces, next_line = [], 1
    with storage.open(address) as file:
        for text in read_text(file, address):
            first_line, next_line = next_line, next_line + text.count("\n")
            if root is None:
                if not text.strip():
                    continue
                root, rows = _take_root(text, address, first_line)
                first_line, text = next_line - rows.count("\n"), rows
            plain = not any(mark in f"\n{text}" for mark in _SIGNS_OF_LOOSE_ROWS)
            piece = _parse_strictly(text) if plain else None
            if piece := piece or _parse_strictly(_tidy(text, address, first_line)):
                pieces.append(piece)
    if root is None or not pieces:
        raise DataError(
            f'{address} lists no files. Write a root folder, then "path<TAB>frames" lines, as '
            '"taskdata prepare audio" does.'
        )
    offsets = np.cumsum([0] + [len(piece[0]) for piece in pieces])
    return Manifest(
        root,
        np.concatenate([piece[0] for piece in pieces]),
        np.concatenate([piece[1] + offset for piece, offset in zip(pieces, offsets, strict=False)]),
        np.concatenate([piece[2] + offset for piece, offset in zip(pieces, offsets, strict=False)]),
        np.concatenate([piece[3] for piece in pieces]),
    )


def _take_root(text: str, address: str, first_line: int) -> tuple[str, str]:
    line, _, rows = text.lstrip().partition("\n")
    root = _unquote(line.strip(" \t,;"))
    if "\t" in root:
        number = first_line + text.count("\n") - rows.count("\n") - 1
        raise DataError(
            f"{address}:{number}: expected the root folder alone, found {_excerpt(line)}. "
            "Put the folder that the paths start from on the first line."
        )
    second, _, after_header = rows.partition("\n")
    return root, after_header if _HEADER_ROW.fullmatch(second.strip()) else rows


def _parse_strictly(text: str) -> tuple[np.ndarray, ...] | None:
    """Lines of exactly `path<TAB>digits`, with no Python object for each. None for any others."""
    if not text:
        return None
    data = np.frombuffer(text.encode(), np.uint8)
    tabs, ends = np.flatnonzero(data == _TAB), np.flatnonzero(data == _LINE_FEED)
    if len(tabs) != len(ends):
        return None
    starts, digits = np.concatenate([[0], ends[:-1] + 1]), ends - tabs - 1
    if (tabs <= starts).any() or digits.min() < 1 or digits.max() > _MAX_DIGITS:
        return None
    frames = np.zeros(len(ends), np.int64)
    for place in range(int(digits.max())):
        values = np.where(place < digits, data[np.maximum(ends - 1 - place, 0)] - np.uint8(48), 0)
        if values.max() > 9:
            return None
        frames += values.astype(np.int64) * 10**place
    return data, starts, tabs, frames


def _tidy(text: str, address: str, first_line: int) -> str:
    """Lines as people and spreadsheets write them, in the strict form."""
    rows = []
    for number, line in enumerate(text.split("\n"), first_line):
        line = line.strip().rstrip(" \t,;")
        if not line:
            continue
        row = _LOOSE_ROW.fullmatch(line) if len(line) < 8192 else None
        if row is None or "\t" in row[1]:
            raise DataError(
                f'{address}:{number}: expected "path<TAB>frames", found {_excerpt(line)}. '
                'Mend the line. "taskdata prepare audio" writes this file.'
            )
        rows.append(f"{_unquote(row[1])}\t{round(float(row[2]))}\n")
    return "".join(rows)


def _unquote(cell: str) -> str:
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        cell = cell[1:-1].replace(cell[0] * 2, cell[0])
    return cell.replace("\\", "/")


def _excerpt(line: str) -> str:
    return repr(line if len(line) <= 80 else line[:77] + "...")


def _resolve_root(storage: Storage, address: str, root: str) -> str:
    """A relative root starts from the manifest's folder or, as in fairseq, from the working one."""
    if is_absolute(root):
        return root
    beside = address.rpartition("/")[0] if root == "." else child(address.rpartition("/")[0], root)
    return beside if storage.is_remote or storage.is_folder(beside) else absolute(root)


def _sample_rates(manifest: Manifest, store: Store) -> tuple[np.ndarray, list[int], list[int]]:
    """Each file's rate, or 0, and the rows found missing and broken. Planning can do without."""
    missing: list[int] = []
    broken: list[int] = []
    count, kind = len(manifest.frames), FileKind("audio", EXTENSIONS, probe)

    def rate_of(row: int) -> int:
        address, start, length, _ = _span(manifest.name(row), store.root, manifest.root)
        if (entry := store.stat(address)) is None:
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

    sampled = np.linspace(0, count - 1, min(count, RATES_SAMPLED)).astype(int).tolist()
    rates = set(rates_of(sampled).tolist()) - {0}
    found = rates_of(range(count)) if len(rates) > 1 else np.full(count, max(rates, default=0))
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
