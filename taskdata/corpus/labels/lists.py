"""Labels for loose files, from a list that lies beside them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from taskdata.corpus.file_contents import openers
from taskdata.corpus.file_index import FileKind, pack_labels
from taskdata.corpus.file_list import FileList
from taskdata.corpus.formats.path_list_file import PathList
from taskdata.corpus.index import cached_index
from taskdata.corpus.labels.classes import NO_CLASS, Classes, Labels
from taskdata.corpus.labels.texts import whole_number
from taskdata.corpus.locations import Location
from taskdata.corpus.splits.lists import Finder, column_key, composed, find_header, rows_of
from taskdata.corpus.splits.names import HELD_OUT, split_of

_FILE_COLUMN, _LABEL_COLUMN = "file_name", "label"


def from_metadata(
    location: Location, files: FileList, paths: Sequence[str], kind: FileKind, column: str | None
) -> Labels | None:
    """Hugging Face's metadata.csv or metadata.jsonl, whose paths start from its own folder."""

    def read() -> dict[str, str]:
        labels: dict[str, str] = {}
        for path, opener in openers(location, list(paths)).items():
            address = location.address(path)
            header, file_column = find_header(rows_of(address, opener), [_FILE_COLUMN])
            label_column = column or next((c for c in header if column_key(c) == _LABEL_COLUMN), "")
            if file_column and label_column:
                columns = file_column, label_column
                rows = PathList(location.store, address, kind.extensions, columns).read()
                names = (posixpath.join(posixpath.dirname(path), name) for name in rows.paths)
                labels.update(zip(names, rows.labels or (), strict=False))
        return labels

    return _labels(location, files, paths, [column], read)


def from_held_out_lists(
    location: Location, files: FileList, paths: Sequence[str], kind: FileKind, classes: Classes
) -> Labels | None:
    """For a flat folder, as ImageNet's: each row names a file, and then a class of training."""
    paths = [path for path in paths if split_of(path.rpartition("/")[2]) in HELD_OUT]

    def read() -> dict[str, str]:
        finder, labels = Finder(files.names(), kind.has_extension), {}
        for path, opener in openers(location, list(paths)).items():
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
    files: FileList,
    paths: Sequence[str],
    identity: Sequence[object],
    read: Callable[[], dict[str, str]],
) -> Labels | None:
    def build(draft: Path) -> dict[str, Any]:
        labels = {composed(name): label for name, label in read().items()}
        return pack_labels(labels.get(composed(name), str(NO_CLASS)) for name in files.names())

    if not paths:
        return None
    store, addresses = location.store, list(map(location.address, paths))
    versions = [store.version(store.look_up(address)) for address in addresses]
    index = cached_index("labels", [files.index.folder, *paths, *versions, *identity], build)
    if index.facts["label_texts"] == [str(NO_CLASS)]:
        return None
    return Labels(index.facts["label_texts"], index["label_codes"], addresses[0], files.address)
