"""Reads fairseq's audio manifests: a root folder, and then `path<TAB>frames` lines."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from taskdata.corpus.delimited import BYTE_ORDER_MARK, unquoted
from taskdata.corpus.segments import NOT_READ_YET, refuse_kaldi_list
from taskdata.errors import DataError
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Storage
from taskdata.system.compression import unpacked
from taskdata.system.text import MAX_MANIFEST_LINE_CHARACTERS, read_text
from taskdata.urls import foreign

logger = logging.getLogger(__name__)

#: A row for a part of a file: its path, offset and length.
SLICE = re.compile(r"(.+):([0-9]{1,18}):([0-9]{1,18})")
_MAX_DIGITS = 12
# A spreadsheet may write 16000.0 or 1.6E+04. "16.000" could be either of two numbers.
_FRAMES = r"[0-9]{1,12}(?:\.00?)?|[1-9](?:\.[0-9]+)?[eE]\+?0?[0-9]"
_GROUPED_FRAMES = re.compile(r"[^\t]*\t[0-9]{1,3}(?:[.,\xa0][0-9]{3})+")
_LOOSE_ROW = re.compile(rf"(.*?[^\s,;])[ \t,;]+[\"']?({_FRAMES})[\"']?")
_HEADER_ROW = re.compile(r"[\"']?[^\W\d][\w ]*[\"']?[\t,;] *[\"']?[^\W\d][\w ]*[\"']?")
_SIGNS_OF_LOOSE_ROWS = ('"', "'\t", "\\", " \t", "\n ", BYTE_ORDER_MARK)
_SEGMENT = re.compile(r"""\.[a-zA-Z]\w{1,4}["']?(?:[ \t,;]+["']?[0-9.]+["']?){2}(?:[\t,;]|$)""")
_FILE_NAME = re.compile(r"""\.[a-zA-Z]\w{1,4}(?::\d+:\d+)?["']?$""")
_FOLDER = re.compile(r"\.{1,2}$|\.{0,2}/|~|\w+:/|\S+/\S*$")
_ROOT_WITHIN = 20  # Lines.
_LONGEST_LOOSE_ROW = 8192
_TAB, _LINE_FEED = 9, 10


class Manifest(NamedTuple):
    root: str
    names: np.ndarray
    name_starts: np.ndarray
    name_ends: np.ndarray
    frames: np.ndarray

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[self.name_starts[row] : self.name_ends[row]].tobytes())


def read_manifest(storage: Storage, address: str, extensions: Collection[str]) -> Manifest:
    root: str | None = None
    pieces, next_line, heading = [], 1, set[str]()
    with storage.open(address) as file:
        for text in read_text(unpacked(file, address), address, MAX_MANIFEST_LINE_CHARACTERS):
            first_line, next_line = next_line, next_line + text.count("\n")
            if root is None:
                if not text.strip():
                    continue
                root, heading, rows = _take_root(text, address, first_line, extensions)
                first_line, text = next_line - rows.count("\n"), rows
            plain = not any(mark in f"\n{text}" for mark in _SIGNS_OF_LOOSE_ROWS)
            piece = _parse_strictly(text) if plain else None
            if piece := piece or _parse_strictly(_tidy(text, address, first_line, heading)):
                pieces.append(piece)
    if root is None or not pieces:
        raise DataError(
            f'{address} lists no files. Write a root folder, then "path<TAB>frames" lines, as '
            '"taskdata prepare audio" does.'
        )
    offsets = np.cumsum([0] + [len(piece[0]) for piece in pieces])
    manifest = Manifest(
        root,
        np.concatenate([piece[0] for piece in pieces]),
        np.concatenate([piece[1] + offset for piece, offset in zip(pieces, offsets, strict=False)]),
        np.concatenate([piece[2] + offset for piece, offset in zip(pieces, offsets, strict=False)]),
        np.concatenate([piece[3] for piece in pieces]),
    )
    _refuse_a_total(manifest, address, extensions)
    return manifest


def _refuse_a_total(manifest: Manifest, address: str, extensions: Collection[str]) -> None:
    """A spreadsheet's last row would pass for one very long recording."""
    frames, last = manifest.frames, manifest.name(-1)
    if (
        frames[-1] == frames[:-1].sum()
        and _names_audio(manifest.name(0), extensions)
        and "." not in last
    ):
        raise DataError(
            f"{address}: its last row, {_excerpt(last)}, is the sum of the others. Remove it."
        )


def _take_root(
    text: str, address: str, first_line: int, extensions: Collection[str]
) -> tuple[str, set[str], str]:
    """The root, all lines above the rows, and the rows. Titles and a header may be among those."""
    *lines, rest = text.split("\n", _ROOT_WITHIN + text[: -len(text.lstrip())].count("\n"))
    refuse_kaldi_list(address, enumerate(lines, first_line))
    filled = [(n, own) for n, line in enumerate(lines) if (own := line.strip().strip(" \t,;"))]
    # A row that has lost its frames is still one, but a root may end as a file's name does.
    rows = (
        n
        for n, line in filled
        if _is_row(line) or (n > filled[0][0] and _names_audio(line, extensions))
    )
    end = next(rows, filled[0][0] + 1 if filled else 0)
    end = _first_bare_row(filled, end)
    above = [(n, line) for n, line in filled if n < end]
    heading = {line for _, line in above}
    if above and _HEADER_ROW.fullmatch(above[-1][1]) and (above[1:] or "\t" in above[0][1]):
        above.pop()
    roots = [(n, line) for n, line in above if not above[1:] or _FOLDER.match(_unquote(line))]
    # fairseq takes a blank first line for no root.
    if not end or (above and (len(roots) != 1 or "\t" in roots[0][1])):
        number, line = (roots[1:] or above or [(0, lines[0])])[0]
        raise DataError(
            f"{address}:{first_line + number}: expected the root folder alone, found "
            f"{_excerpt(line)}. Put the folder that the paths start from on the first line."
        )
    for number, line in (title for title in above if title not in roots):
        logger.info("%s:%d: passed over the title %s", address, first_line + number, _excerpt(line))
    return _unquote(roots[0][1]) if roots else ".", heading, "\n".join([*lines[end:], rest])


def _first_bare_row(filled: list[tuple[int, str]], end: int) -> int:
    """Below the root, a name with no extension and a number are a row, though a title may be so."""
    above = [(n, line) for n, line in filled if n < end]
    # Else the root is the first line, even if that is blank.
    root = next((n for n, line in above if _FOLDER.match(_unquote(line))), 0)
    has_tabs = "\t" in dict(filled).get(end, "")
    for number, line in above:
        row = _LOOSE_ROW.fullmatch(line) if len(line) < _LONGEST_LOOSE_ROW else None
        if number > root and row and line[0] != "#" and not (has_tabs and " " in row[1]):
            return number
    return end


def _is_row(line: str) -> bool:
    row = _LOOSE_ROW.fullmatch(line) if len(line) < _LONGEST_LOOSE_ROW else None
    return row is not None and ("\t" in line or bool(_FILE_NAME.search(row[1])))


def _names_audio(line: str, extensions: Collection[str]) -> bool:
    return any(extension_of(word) in extensions for word in re.split(r"[\s,;\"']", line))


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


def _tidy(text: str, address: str, first_line: int, heading: set[str]) -> str:
    """Lines as people and spreadsheets write them, in the strict form."""
    rows = []
    for number, line in enumerate(text.split("\n"), first_line):
        line = line.removeprefix(BYTE_ORDER_MARK).strip().rstrip(" \t,;")
        if not line or line in heading:  # Joined manifests repeat it.
            continue
        row = _LOOSE_ROW.fullmatch(line) if len(line) < _LONGEST_LOOSE_ROW else None
        is_segment = len(line) < _LONGEST_LOOSE_ROW and _SEGMENT.search(line)
        if row is None or "\t" in row[1] or is_segment:
            advice = 'Mend the line. "taskdata prepare audio" writes this file.'
            if _GROUPED_FRAMES.fullmatch(line):
                advice = "Write the frames with digits only."
            elif is_segment:
                advice = NOT_READ_YET
            raise DataError(
                f'{address}:{number}: expected "path<TAB>frames", found {_excerpt(line)}. {advice}'
            )
        rows.append(f"{_unquote(row[1])}\t{round(float(row[2]))}\n")
    return "".join(rows)


def _unquote(cell: str) -> str:
    return unquoted(cell).replace("\\", "/")


def _excerpt(line: str) -> str:
    line = foreign(line)
    return repr(line if len(line) <= 80 else line[:77] + "...")
