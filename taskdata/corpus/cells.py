"""Finds a column's cell in a row, and indexes such cells as texts."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.corpus.arrays import NumbersWriter, each_number
from taskdata.corpus.columns import Contents, Strings, StringsWriter
from taskdata.corpus.digests import quick_digest
from taskdata.corpus.index import Index, ReadByRow, cached_index
from taskdata.system.memory import even_pieces, let_go, pieces
from taskdata.system.text import BrokenLine

#: What publishers call the columns that have a usual name here. The likeliest come first.
SYNONYMS = {
    "text": (
        *("txt", "sentence", "transcript", "transcription", "caption", "captions", "wrd"),
        *("tgt_text", "normalized_text", "normalized.txt", "ltr"),
    ),
    "label": ("cls", "class", "category", "target", "labels"),
    "speaker": ("speaker_id", "client_id", "spk_id", "spk"),
    "audio": ("audio_filepath", "audio_path", "wav"),
    "image": ("image_path", "img"),
}
_MOST_NAMES = 100


def spellings(name: str) -> tuple[str, ...]:
    return name, *SYNONYMS.get(name, ())


@lru_cache(256)
def column_among(names: tuple[str, ...], wanted: str) -> str | None:
    """The one that `wanted` means. `a.b` reaches inside the column `a`."""
    lower = {name.lower(): name for name in names}
    if wanted in names:
        return wanted
    found = (lower.get(name.lower()) for name in (*spellings(wanted), wanted.partition(".")[0]))
    return next(filter(None, found), None)


def cell_in(record: Any, wanted: str) -> Any:
    """None if the row lacks it."""
    if isinstance(record, list):
        return [cell_in(item, wanted) for item in record]
    if not isinstance(record, Mapping) or not (name := column_among(tuple(record), wanted)):
        return None
    outer, _, inner = wanted.partition(".")
    return cell_in(record[name], inner) if inner and name.lower() == outer.lower() else record[name]


def texts_of(cell: Any) -> Iterator[str]:
    if isinstance(cell, list | tuple) and not _are_numbers(cell):
        yield from (text for item in cell for text in texts_of(item))
    elif isinstance(cell, list | tuple | dict):
        yield json.dumps(
            cell, ensure_ascii=False, default=lambda other: f"<{type(other).__name__}>"
        )
    elif isinstance(cell, bytes):
        yield encodable(cell.decode(errors="replace"))
    elif cell is not None and not (isinstance(cell, float) and math.isnan(cell)):
        yield encodable(str(cell))


def encodable(text: str) -> str:
    """JSON can spell zeros and halves of characters, and scraped text has them. A file cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text.replace("\0", "\ufffd")


def _are_numbers(cell: Any) -> bool:
    while isinstance(cell, list | tuple) and cell:
        cell = cell[0]
    return isinstance(cell, int | float)


class Names(dict[str, None]):
    """The columns that a reader has come across, to offer in place of one that is not there."""

    def add(self, names: Collection[str]) -> None:
        if len(self) < _MOST_NAMES:
            self.update(dict.fromkeys(names))


class CellBlock(NamedTuple):
    """The cells of a row and of those after it, which have one text or none."""

    has_text: np.ndarray
    #: Empty for a row that has none.
    texts: Strings

    def where(self, is_kept: np.ndarray) -> CellBlock:
        return CellBlock(self.has_text[is_kept], self.texts.where(is_kept))


#: Gives rows with their cells, in any order. A row may come several times, or never.
#: A `BrokenLine` stands for a cell that cannot be read.
CellReader = Callable[[Names], Iterable[tuple[int, Any]]]


class IndexedCells:
    """The texts of each of a table's rows in one column."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def __len__(self) -> int:
        return len(self.index["bounds"]) - 1

    def __getitem__(self, row: int) -> tuple[str, ...]:
        first, last = self._part("bounds", row, row + 2).tolist()
        ends = self._part("ends", first, last + 1).tolist()
        text = self._part("text", ends[0], ends[-1]).tobytes()
        bounds = itertools.pairwise(end - ends[0] for end in ends)
        return tuple(text[start:end].decode(errors="surrogatepass") for start, end in bounds)

    @property
    def is_blank(self) -> bool:
        return len(self.index["ends"]) == 1 and not self.broken_lines

    @property
    def broken_lines(self) -> list[BrokenLine]:
        """The first that should have given a row its cell, if there is one."""
        return [BrokenLine(*line) for line in self.index.facts.get("broken", ())]

    def missing_rows(self) -> np.ndarray:
        return self.index["missing"]

    def _part(self, name: str, first: int, last: int) -> np.ndarray:
        """Transcripts may be gigabytes, which a start does not read."""
        return self.index.checked_rows(name, first, last)


def index_cells(identity: Sequence[object], count: int, read: CellReader) -> IndexedCells:
    def build(draft: Path) -> Contents:
        return pack_cells(count, read)

    return IndexedCells(cached_index("cells", identity, build))


def pack_cells(count: int, read: CellReader) -> Contents:
    writer = CellsWriter()
    for row, cell in read(writer.names):
        writer.add(row, cell)
    return writer.pack(count)


class CellsWriter:
    """Takes what a `CellReader` gives, and packs what `IndexedCells` reads."""

    def __init__(self) -> None:
        self.names = Names()
        self._texts, self._rows = StringsWriter(), NumbersWriter("q")
        self._last, self._is_in_order = 0, True
        self._broken: list[BrokenLine] = []

    def add(self, row: int, cell: Any) -> None:
        if isinstance(cell, BrokenLine):
            self._broken = self._broken or [cell]
            return
        if isinstance(cell, CellBlock):
            self._texts.extend(cell.texts.where(cell.has_text))
            self._rows.extend(row + np.flatnonzero(cell.has_text))
            self._is_in_order &= row >= self._last
            self._last = row + len(cell.has_text) - 1
            return
        for text in texts_of(cell):
            self._texts.append(text)
            self._rows.append(row)
            self._last, self._is_in_order = row, self._is_in_order and row >= self._last

    def pack(self, count: int) -> Contents:
        writer, rows = self._texts, self._rows.pack()
        if not self._is_in_order:
            order, unsorted = rows.argsort(kind="stable"), Strings(writer.pack())
            writer, rows = StringsWriter(), rows[order]
            for place in each_number(order):
                writer.append(unsorted[place])
        bounds, missing, first = NumbersWriter("q"), NumbersWriter("q"), 0
        bounds.append(0)
        for piece in pieces(np.broadcast_to(0, count)):
            low, high = rows.searchsorted([first, first + len(piece)])
            counts = np.bincount(rows[low:high] - first, minlength=len(piece))
            bounds.extend(low + counts.cumsum())
            missing.extend(first + np.flatnonzero(counts == 0))
            first += len(piece)
            let_go(rows)
        arrays = {"text": writer.pack()["text"], "ends": writer.bounds(), "bounds": bounds.pack()}
        return {
            **{name: ReadByRow(values) for name, values in arrays.items()},
            "broken": self._broken,
            "missing": missing.pack(),
            "names": list(filter(None, self.names)),
            "fingerprint": keys.digest(*map(quick_digest, map(even_pieces, arrays.values()))),
        }
