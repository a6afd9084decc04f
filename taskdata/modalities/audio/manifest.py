"""fairseq's audio manifests: a root folder on the first line, then `path<TAB>frames` lines."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.encodings import read_text
from taskdata.errors import DataError
from taskdata.modalities.audio.decoding import probe
from taskdata.storage.base import Storage, absolute, child, is_absolute, storage_for
from taskdata.storage.file_list import FileList, address_below, source_at
from taskdata.storage.folders import in_threads, unreadable
from taskdata.storage.index_cache import cached_index

# A manifest gives no sample rates. If this many files agree on one, all are taken to have it.
RATES_SAMPLED = 256
_MAX_DIGITS = 12
# A spreadsheet may write 16000.0 or 1.6E+04. "16.000" could be either of two numbers.
_FRAMES = r"[0-9]{1,12}(?:\.00?)?|[1-9](?:\.[0-9]+)?[eE]\+?0?[0-9]"
_LOOSE_ROW = re.compile(rf"(.*?[^\s,;])[ \t,;]+[\"']?({_FRAMES})[\"']?")
_HEADER_ROW = re.compile(r"[\"']?[^\W\d][\w ]*[\"']?[\t,;] *[\"']?[^\W\d][\w ]*[\"']?")
_SIGNS_OF_LOOSE_ROWS = ('"', "'\t", "\\", " \t", "\n ")
_TAB, _LINE_FEED = 9, 10


class Manifest(NamedTuple):
    root: str
    names: np.ndarray
    name_starts: np.ndarray
    name_ends: np.ndarray
    frames: np.ndarray

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[self.name_starts[row] : self.name_ends[row]].tobytes())


def index_manifest(storage: Storage, address: str, default_rate: int) -> FileList:
    """The files that a manifest lists. The index's `headers` has their frames and sample rates."""
    entry = storage.stat(address)
    assert entry is not None

    def build(draft: Path) -> dict[str, Any]:
        manifest = read_manifest(storage, address)
        rates, missing = _sample_rates(manifest, _resolve_root(storage, address, manifest.root))
        return {
            "root": manifest.root,
            "missing": missing[:RATES_SAMPLED],
            "names": manifest.names,
            "name_starts": manifest.name_starts,
            "name_ends": manifest.name_ends,
            "headers": np.column_stack([manifest.frames, np.where(rates, rates, default_rate)]),
            "fingerprint": _fingerprint(manifest),
        }

    identity = [storage.identity(address), entry.size, entry.version, default_rate]
    index = cached_index("manifest", identity, build)
    root = _resolve_root(storage, address, index.facts["root"])
    return FileList(storage_for(root), root, index)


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
            f'{address} lists no files. Write a root folder, then "path<TAB>frames" lines.'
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
                "Mend the line, or remove the manifest to have the folder scanned."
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
    return beside if storage.is_folder(beside) else absolute(root)


def _sample_rates(manifest: Manifest, root: str) -> tuple[np.ndarray, list[int]]:
    """Each file's rate, or 0, and the rows found missing. Planning can do without their files."""
    missing: list[int] = []
    storage, count = storage_for(root), len(manifest.frames)

    def rate_of(row: int) -> int:
        address = address_below(root, manifest.name(row))
        try:
            return probe(source_at(storage, address))[1]
        except FileNotFoundError:
            missing.append(row)
            return 0
        except Exception as error:
            raise unreadable(address, error) from error

    sampled = np.linspace(0, count - 1, min(count, RATES_SAMPLED)).astype(int).tolist()
    rates = set(in_threads(rate_of, sampled, "reading sample rates")) - {0}
    if len(rates) > 1:
        found = np.fromiter(in_threads(rate_of, range(count), "reading sample rates"), np.int64)
    else:
        found = np.full(count, max(rates, default=0))
    return found, sorted(set(missing))


def _fingerprint(manifest: Manifest) -> str:
    """Of the lengths and the ends of the paths, which stay when absolute paths move."""
    tails, inside = [], np.ones(len(manifest.frames), bool)
    for back in range(1, 25):
        places = manifest.name_ends - back
        letters = manifest.names[np.maximum(places, 0)]
        inside &= (places >= manifest.name_starts) & (letters != ord("/"))
        tails.append(keys.digest(letters * inside))
    return keys.digest(manifest.frames, *tails)
