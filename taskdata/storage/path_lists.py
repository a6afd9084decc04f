"""A manifest of paths and labels: `path label` lines, CSV or JSON Lines."""

from __future__ import annotations

import csv
import itertools
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from taskdata.encodings import read_lines
from taskdata.errors import DataError, suggest, summarise
from taskdata.storage.addresses import below, extension_of, is_absolute
from taskdata.storage.base import Entry
from taskdata.storage.file_index import FileKind, described
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import MAX_FILES_COMPARED, inspect_files, signature
from taskdata.storage.index_cache import Index, cached_index
from taskdata.storage.shards import ShardedList
from taskdata.storage.store import Store

MAX_REMOTE_FILES_COMPARED = 2000
_PATH_COLUMNS = ("path", "file_name", "filename", "file_path", "filepath", "file")
_LABEL_COLUMNS = ("label", "class", "category", "target", "labels")
_HEADER_WITHIN = 20  # Lines.
_DELIMITERS = "\t;,|"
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
                lines = enumerate(read_lines(file, self.address), 1)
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
        return paths, [_plain_number(str(label)) for _, _, label in rows] if is_labelled else None

    def _rows(self, lines: Iterator[_Line]) -> Iterator[_Row]:
        opening = list(itertools.islice(lines, _HEADER_WITHIN))
        if not opening:
            return iter(())
        if opening[0][1].lstrip().startswith("{"):
            return self._json_rows(itertools.chain(opening, lines))
        endings = "|".join(map(re.escape, self.extensions))
        path_then_label = re.compile(
            rf"""["']?(.*?(?:{endings})(?:\?[^\s,;"']*)?)["']?(?:[\s,;|]+["']?(.*?)["']?)?[\s,;]*""",
            re.I,
        )
        # Where no name has a known extension, the first line is a header if it looks like one.
        is_row = [bool(path_then_label.fullmatch(line.strip())) for _, line in opening]
        first = is_row.index(True) if any(is_row) else int(self._names_a_path_column(opening[0][1]))
        if first == 1 and re.fullmatch(r"\.|(?:\w:)?[/\\~].*|\S+://\S+", opening[0][1].strip()):
            raise DataError(
                f"{self.address}:{opening[0][0]}: this is a root folder, as in fairseq's audio "
                "manifests. Point data at such a file, and leave manifest out."
            )
        header, rows = (
            opening[first - 1] if first else None,
            itertools.chain(opening[first:], lines),
        )
        sample = opening[min(first, len(opening) - 1)][1]
        delimiter = max(
            _DELIMITERS, key=lambda d: min(sample.count(d), header[1].count(d) if header else 0)
        )
        if header and delimiter in header[1] and delimiter in sample:
            return self._table_rows(header, rows, delimiter)
        if any(self.columns):
            raise DataError(f"{self.address} has no header to pick a column from. Add one.")
        return (self._plain_row(*line, path_then_label) for line in rows)

    def _plain_row(self, number: int, line: str, path_then_label: re.Pattern[str]) -> _Row:
        row = path_then_label.fullmatch(line.strip()) or re.fullmatch(
            r"([^\s,;]+)(?:[\s,;]+([^\s,;]+))?[\s,;]*", line.strip()
        )
        if row is None or re.search(r"[\t,;]", row[2] or "") or "\t" in row[1]:
            raise DataError(
                f'{self.address}:{number}: expected "path label", found {line[:80]!r}. For more '
                'columns, add a header that names "path" and "label".'
            )
        return number, row[1], row[2]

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
        labels = (lower[name] for name in _LABEL_COLUMNS if name in lower)
        return paths[0], self.columns[1] or next(labels, None)

    def _names_a_path_column(self, line: str) -> bool:
        words = re.split(r"[\s,;|\"']+", line.lower())
        return any(name in words for name in (*_PATH_COLUMNS, str(self.columns[0]).lower()))


def index_listed(store: Store, listed: PathList, kind: FileKind) -> FileList:
    """The files that a manifest names, from `store`'s root."""
    root = store.root
    compared: list[Index] = []

    def entries(names: Iterable[str]) -> list[Entry]:
        def look_up(name: str) -> Entry:
            return (store.stat(below(root, name)) or Entry(name, False))._replace(name=name)

        return list(store.each(look_up, names))

    def is_current(index: Index) -> bool:
        files = FileList(store, root, index)
        if len(files) > (MAX_REMOTE_FILES_COMPARED if store.is_remote else MAX_FILES_COMPARED):
            return True
        compared.append(index)
        return index.facts["signature"] == signature(entries(files.names()))

    def build(draft: Path) -> dict[str, Any]:
        names, labels = listed.read()
        files = entries(names)
        if not any(file.size for file in files):
            raise DataError(
                f"None of the files in {listed.address} exists, such as {below(root, names[0])}. "
                "Point data at the folder that its paths start from."
            )
        columns = inspect_files(store, root, files, kind)
        return {
            **described(names, columns, labels or []),
            "signature": signature(files),
            "has_versions": all(file.version for file in files),
        }

    identity = [store.identity(root), *listed.identity(), *kind.identity()]
    index = cached_index(kind.name, identity, build, is_current)
    return FileList(
        store,
        root,
        index,
        any(index is other for other in compared) and index.facts["has_versions"],
    )


def pick_listed(files: ShardedList, listed: PathList) -> ShardedList:
    """The files that a manifest names, from archives."""

    def pick() -> tuple[list[int], Sequence[str]]:
        rows = {name: row for row, name in enumerate(files.names())}
        paths, labels = listed.read()
        names = [path.removeprefix(files.index.facts["folder"]) for path in paths]
        if missing := [name for name in names if name not in rows]:
            raise DataError(
                f"{listed.address} lists {len(missing):,} files that are not in {files.root}, "
                f"such as {missing[0]}. Its paths look like {files.name(0)}."
            )
        return [rows[name] for name in names], labels or []

    return files.picked(listed.identity(), pick)


def _tidy(path: str) -> str:
    path = path.replace("\\", "/")
    return path if is_absolute(path) else posixpath.normpath(path)


def _plain_number(label: str) -> str:
    """A spreadsheet writes 3 as 3.0."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", label)
