"""Labels for loose files, from a list that lies beside them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.path_list_file import PathList
from taskdata.corpus.index import cached_index
from taskdata.corpus.labels.classes import NO_CLASS, Classes, whole_number
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.lists import Finder, column_key, composed, find_header, rows_of
from taskdata.corpus.splits.names import HELD_OUT, split_of
from taskdata.corpus.table import LABEL

_FILE_COLUMN = "file_name"


def from_metadata(
    location: Location, files: FileColumn, paths: Sequence[str], kind: FileKind, column: str | None
) -> ValueColumn | None:
    """Hugging Face's metadata.csv or metadata.jsonl, whose paths start from its own folder."""

    def read() -> dict[str, str]:
        labels: dict[str, str] = {}
        for path, opener in location.openers(paths).items():
            address = location.address(path)
            header, file_column = find_header(rows_of(address, opener), [_FILE_COLUMN])
            label_column = column or next((c for c in header if column_key(c) == LABEL), "")
            if file_column and label_column:
                columns = file_column, label_column
                rows = PathList(location.store, address, kind.extensions, columns).read()
                names = (posixpath.join(posixpath.dirname(path), name) for name in rows.paths)
                labels.update(zip(names, rows.labels or (), strict=False))
        return labels

    return _labels(location, files, paths, [column], read)


def from_held_out_lists(
    location: Location, files: FileColumn, paths: Sequence[str], kind: FileKind, classes: Classes
) -> ValueColumn | None:
    """For a flat folder, as ImageNet's: each row names a file, and then a class of training."""
    paths = [path for path in paths if split_of(path.rpartition("/")[2]) in HELD_OUT]

    def read() -> dict[str, str]:
        finder, labels = Finder(files.paths, kind.has_extension), {}
        for path, opener in location.openers(paths).items():
            for row in rows_of(location.address(path), opener):
                # A number may as well count the rows.
                words = (own for cell in row for own in (cell, *cell.split()[:2]))
                names = (w for w in words if whole_number(w) is None and classes.has(w))
                if name := next(names, None):
                    labels.update(dict.fromkeys(finder.find(row), name))
        return labels

    return _labels(location, files, paths, classes.names, read)


def _labels(
    location: Location,
    files: FileColumn,
    paths: Sequence[str],
    identity: Sequence[object],
    read: Callable[[], dict[str, str]],
) -> ValueColumn | None:
    def build(draft: Path) -> Contents:
        labels = {composed(name): label for name, label in read().items()}
        texts = (labels.get(composed(name), str(NO_CLASS)) for name in files.paths)
        return prefixed(LABEL, pack_values(texts))

    if not paths:
        return None
    store, addresses = location.store, list(map(location.address, paths))
    versions = [store.version(store.look_up(address)) for address in addresses]
    index = cached_index("labels", [files.index.folder, *paths, *versions, *identity], build)
    labels = ValueColumn.stored(index, LABEL, addresses[0], files.address)
    return None if list(labels.texts) == [str(NO_CLASS)] else labels
