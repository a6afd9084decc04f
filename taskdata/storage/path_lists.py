"""A manifest of paths and labels: `path label` lines, CSV or JSON Lines."""

from __future__ import annotations

import itertools
import json
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from taskdata.encodings import MAX_MANIFEST_LINE_CHARACTERS, csv, read_lines
from taskdata.errors import DataError, suggest, summarise
from taskdata.storage.addresses import extension_of, is_absolute
from taskdata.storage.store import Store

logger = logging.getLogger(__name__)

_PATH_COLUMNS = ("path", "file_name", "filename", "file_path", "filepath", "file")
_LABEL_COLUMNS = ("label", "class", "category", "target", "labels")
_HEADER_WITHIN = 20  # Lines.
_DELIMITERS = "\t;,|"
_JSON = re.compile(r"""\s*(?:\{\s*(?:["'}]|$)|\[\s*(?:\{|$))""")
_ROOT = re.compile(r"\.|(?:\w:)?[/\\~][^\t,;]*|\w+://\S+")
# No title or header starts with a file's name, or has a number for its last cell.
_LIKE_A_ROW = re.compile(r"""^[^\s#,;]*\.[a-zA-Z]\w{1,4}["']?(?:[\s,;|]|$)|^[^#].*[\t,;|]-?\d+$""")
_NO_LABEL = re.compile(r"[\t,;]|^-?[\d.]+ +-?[\d.]+(?: |$)")  # Those are further columns.
_FIRST_WORD = re.compile(r"[^\s,;]+")
_Line = tuple[int, str]
_Row = tuple[int, str, str | None]


class PathList(NamedTuple):
    store: Store
    address: str
    extensions: Collection[str]
    #: Those of the paths and of the labels, if they are chosen.
    columns: tuple[str | None, ...]

    def identity(self) -> list[object]:
        entry = self.store.stat(self.address)
        return [self.store.identity(self.address), self.store.version(entry), *self.columns]

    def read(self) -> tuple[list[str], list[str] | None]:
        """The paths, and their labels if they have any."""
        try:
            with self.store.open(self.address) as file:
                lines = enumerate(read_lines(file, self.address, MAX_MANIFEST_LINE_CHARACTERS), 1)
                rows = list(self._rows((n, line) for n, line in lines if line.strip(" \t,;")))
        except OSError as error:
            raise DataError(f"{self.address}: {summarise(error)}. Check manifest.") from None
        if not rows:
            raise DataError(
                f'{self.address} lists no files. Write "path label" on each line, or for images '
                'run "taskdata prepare image".'
            )
        is_labelled = any(label for _, _, label in rows)
        for number, path, label in rows:
            if not path or (is_labelled and not label):
                lacking = "a label, though other rows have one" if path else "a path"
                raise DataError(f"{self.address}:{number}: this row lacks {lacking}. Mend it.")
        paths = [_tidy(path) for _, path, _ in rows]
        return paths, [str(label) for _, _, label in rows] if is_labelled else None

    def _rows(self, lines: Iterator[_Line]) -> Iterator[_Row]:
        opening = list(itertools.islice(lines, _HEADER_WITHIN))
        if not opening:
            return iter(())
        if any(_JSON.match(line) for _, line in opening):
            return self._json_rows(itertools.chain(opening, lines))
        endings = "|".join(map(re.escape, self.extensions))
        up_to_extension = re.compile(
            rf""".*(?:{endings})(?:\?[^\s,;"'?]*)?["']?(?=[\s,;|]|$)""", re.IGNORECASE
        )
        first = self._first_row([line.strip() for _, line in opening], up_to_extension)
        above, rows = opening[:first], itertools.chain(opening[first:], lines)
        header = above[-1][1] if above else ""
        if first == 1 and _ROOT.fullmatch(header.strip()):
            raise DataError(
                f"{self.address}:{above[0][0]}: this is a root folder, as in fairseq's audio "
                "manifests. Point data at such a file, and leave manifest out."
            )
        sample = opening[min(first, len(opening) - 1)][1]
        delimiter = max(_DELIMITERS, key=lambda d: min(sample.count(d), header.count(d)))
        is_table = delimiter in header and delimiter in sample
        if titles := above[:-1] if is_table or self._is_header(header) else above:
            number, line = titles[-1]
            logger.warning("%s:%d: taking %r for a title", self.address, number, line[:80])
        if is_table:
            return self._table_rows(above[-1], rows, delimiter)
        if self.columns[1] or (self.columns[0] and not self._is_header(header)):
            raise DataError(f"{self.address} has no header to pick a column from. Add one.")
        return (self._plain_row(*line, up_to_extension) for line in rows)

    def _first_row(self, opening: list[str], up_to_extension: re.Pattern[str]) -> int:
        """How many lines are titles and a header. A row must never be taken for one of those."""
        known = next((n for n, line in enumerate(opening) if up_to_extension.match(line)), None)
        above = list(enumerate(opening[: 1 if known is None else known]))
        if headers := [n for n, line in above if self._is_header(line)]:
            return headers[-1] + 1
        return next((n for n, line in above if _LIKE_A_ROW.search(line)), known or 0)

    def _plain_row(self, number: int, line: str, up_to_extension: re.Pattern[str]) -> _Row:
        line = line.strip().rstrip(" \t,;")
        found = up_to_extension.match(line) or _FIRST_WORD.match(line)
        path = found[0] if found else ""
        label = line[len(path) :].lstrip(" \t,;|\xa0")
        is_quoted = unquoted(label) != label and label[0] not in label[1:-1]
        is_unclear = " " in label and not up_to_extension.match(path)
        if "\t" in path or is_unclear or (not is_quoted and _NO_LABEL.search(label)):
            raise DataError(
                f'{self.address}:{number}: expected "path label", found {line[:80]!r}. For more '
                'columns, add a header that names "path" and "label".'
            )
        return number, unquoted(path), unquoted(label)

    def _table_rows(self, header: _Line, lines: Iterable[_Line], delimiter: str) -> Iterator[_Row]:
        numbers: list[int] = []

        def texts() -> Iterator[str]:
            for number, line in itertools.chain([header], lines):
                numbers[:] = [number]
                yield line.strip(" ") + "\n"

        try:
            table = csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True)
            names, columns = [name.strip() for name in next(table)], None
            for cells in table:
                if any(cells[len(names) :]):
                    raise csv.Error(f"{len(cells)} columns, where the header has {len(names)}")
                record = dict(itertools.zip_longest(names, map(str.strip, cells), fillvalue=""))
                columns = columns or self._pick_columns(header[0], record)
                yield numbers[0], record[columns[0]], record[columns[1]] if columns[1] else None
        except csv.Error as error:
            raise DataError(
                f"{self.address}:{numbers[0]}: {error}. Put quotes around a cell that holds the "
                "delimiter."
            ) from None

    def _json_rows(self, lines: Iterable[_Line]) -> Iterator[_Row]:
        columns = None
        for number, line in lines:
            try:
                record = dict(json.loads(line).items())
            except (AttributeError, RecursionError, ValueError):
                raise DataError(
                    f"{self.address}:{number}: broken JSON. Put one whole object on each line."
                ) from None
            path, label = columns = columns or self._pick_columns(number, record)
            own = (
                record.get(label)
                if label
                else next(filter(record.__contains__, _LABEL_COLUMNS), None)
            )
            if isinstance(own, (list, dict)) or not isinstance(record.get(path, ""), str):
                raise DataError(f"{self.address}:{number}: expected one path and one label.")
            yield number, record.get(path, ""), None if own is None else str(own)

    def _pick_columns(self, number: int, record: dict[str, Any]) -> tuple[str, str | None]:
        for key, chosen in zip(("column", "label_column"), self.columns, strict=True):
            if chosen and chosen not in record:
                raise DataError(
                    f'{self.address}:{number}: there is no {key} "{chosen}". '
                    f"{suggest(chosen, record)}"
                )
        lower = {name.lower(): name for name in record}
        with_files = [n for n, cell in record.items() if extension_of(str(cell)) in self.extensions]
        named = [lower[name] for name in _PATH_COLUMNS if name in lower]
        paths = [self.columns[0]] if self.columns[0] else named[:1] or with_files
        if len(paths) != 1:
            raise DataError(
                f"{self.address}:{number}: which column has the paths? Set column. "
                f"{suggest('', with_files or record)}"
            )
        label = self.columns[1] or next((lower[n] for n in _LABEL_COLUMNS if n in lower), None)
        if label is None and (others := [name for name in record if name and name != paths[0]]):
            logger.warning(
                "%s has no column of labels. If one of these is, set label_column: %s",
                *(self.address, ", ".join(others)[:200]),
            )
        return paths[0], label

    def _is_header(self, line: str) -> bool:
        """Whether it names a column of paths. A title may have such a word among others."""
        cells = re.split(r"[\t,;|]", line.strip().lower())
        cells = cells if len(cells) > 1 else cells[0].rsplit(None, 1)
        cells = [cell.strip(" \"'") for cell in cells]
        names = (*_PATH_COLUMNS, (self.columns[0] or "path").lower())
        return any(name in cells for name in names) and not _LIKE_A_ROW.search(line)


def _tidy(path: str) -> str:
    path = path.replace("\\", "/")
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path if is_absolute(path) else posixpath.normpath(path)


def unquoted(cell: str) -> str:
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace(cell[0] * 2, cell[0])
    return cell
