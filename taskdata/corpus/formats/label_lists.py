"""Labels that a publisher gives in a list beside the samples, which no key has named."""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from taskdata.corpus.arrays import each_number
from taskdata.corpus.classes import NO_CLASS, Classes, whole_number
from taskdata.corpus.columns import Contents, ValueColumn, pack_values, prefixed
from taskdata.corpus.delimited import table_reader
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.base import CorpusFile, Query
from taskdata.corpus.formats.path_list_file import LABEL_COLUMNS, PATH_COLUMNS, PathList
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.splits.lists import (
    SPLIT_COLUMNS,
    FileFinder,
    column_key,
    composed,
    find_header,
    rows_of,
)
from taskdata.corpus.splits.names import (
    SPLIT_OF_WORD,
    TRAIN,
    VALID,
    first_plain_split,
    split_of,
    words_of,
)
from taskdata.corpus.table import LABEL
from taskdata.errors import DataError

logger = logging.getLogger(__name__)

METADATA = ("metadata.csv", "metadata.jsonl")  # Hugging Face's.
_FILE_COLUMN = "file_name"
_SEVERAL = re.compile(r"[,;|]|^\d+(?: \d+)+$|^\[")
_FIGURE = re.compile(r"[-+]?[\d.]+")
_GUESSWORK = re.compile(r"submission|pred(?:s|ict.*)?|captions?")
_MOST_TITLES = 5

#: The cells of a row that may name its file, and its label.
_Pair = tuple[list[str], str]


@dataclass(frozen=True)
class LabelLists:
    """The lists that may have labels for some files of a split."""

    files: FileColumn
    query: Query
    #: By their paths.
    lists: Mapping[str, CorpusFile]
    #: Changes when they do.
    identity: Sequence[object]

    @staticmethod
    def beside(
        location: Location, files: FileColumn, query: Query, paths: Sequence[str]
    ) -> LabelLists:
        store, openers = location.store, location.openers(paths)
        lists = {path: CorpusFile(location.address(path), 0, openers[path]) for path in paths}
        versions = (store.version(store.look_up(file.address)) for file in lists.values())
        return LabelLists(files, query, lists, [*paths, *versions])

    def from_metadata(self) -> ValueColumn | None:
        """Hugging Face's, whose paths start from its own folder."""
        chosen, extensions = self.query.label.name, self.query.file_kind.extensions

        def read() -> Iterator[tuple[str, str]]:
            for path, file in self.lists.items():
                header, paths = find_header(rows_of(file.address, file.open), [_FILE_COLUMN])
                if paths and path.endswith(".jsonl"):  # A loose cell may be a word of a caption.
                    header = list({key: 0 for _, record in file.records(paths) for key in record})
                label = chosen or next((c for c in header if column_key(c) == LABEL), "")
                listed = PathList(file, (), extensions, (paths, label))
                for row in listed.rows() if paths and label else ():
                    if row.label:
                        yield posixpath.join(posixpath.dirname(path), row.file.path), row.label

        return self._column([chosen], lambda: (next(iter(self.lists)), dict(read())))

    def have_labels(self) -> bool:
        """Whether a table among them has a column of labels."""
        return any(
            _under_header(file, None) for p, file in self.lists.items() if not _is_guesswork(p)
        )

    def find(self, classes: Classes) -> ValueColumn | None:
        """For files in no class folder. `classes` are training's, unless these are to give them."""
        subsets = self.query.subsets
        usual = TRAIN if subsets.is_train else VALID
        splits = {split_of(f"{name}/") or usual for name in subsets.names}

        def read() -> tuple[str, dict[str, str]]:
            finder = cache(lambda: FileFinder(self._paths(), self.query.file_kind.has_extension))
            found = {
                path: _by_file(self._pairs(path, splits, classes), finder)
                for path in self.lists
                if split_of_list(path) in (None, *splits) and not _is_guesswork(path)
            }
            labels = {file: label for own in found.values() for file, label in own.items()}
            # Lists that disagree are about attributes, as VOC's are.
            agree = all(own.items() <= labels.items() for own in found.values())
            is_enough = classes or 2 * len(labels) > len(self.files)
            first = next((path for path, own in found.items() if own), "")
            return first, labels if agree and is_enough else {}

        return self._column(
            [*sorted(splits), self.query.label, classes.source, *classes.names], read
        )

    def _pairs(self, path: str, splits: set[str], classes: Classes) -> Iterable[_Pair]:
        file, is_named = self.lists[path], split_of_list(path) is not None
        names = self._names_of_numbers(classes) if classes and not classes.source else {}
        pairs = _under_header(file, self.query.label.name)
        if not self.query.label.name and any(_SEVERAL.search(label) for _, label in pairs):
            return ()
        if not pairs and not self.query.label.name and (is_named or _is_for_labels(path)):
            pairs = self._without_header(file)
            pairs = pairs if names or _are_classes(pairs, are_known=bool(classes)) else []
        if not is_named:  # Two splits may have files of one name.
            pairs = [pair for pair in pairs if (_split_of_row(pair[0]) or TRAIN) in splits]
        pairs = [(cells, names.get(label, label)) for cells, label in pairs]
        # Numbers that count from elsewhere would be off by one.
        are_numbers = all(whole_number(label) is not None for _, label in pairs)
        fit = (all if are_numbers else any)(classes.has(label) for _, label in pairs)
        if not classes or (pairs and fit):
            return pairs
        return _naming_a_class(file, classes) if is_named else ()

    def _names_of_numbers(self, classes: Classes) -> dict[str, str]:
        """As a list of the train split ties them, where each class folder has one number."""
        for file in (file for path, file in self.lists.items() if split_of_list(path) == TRAIN):
            pairs = _under_header(file, None) or self._without_header(file)
            pairs = pairs if _are_classes(pairs, are_known=True) else []
            folders = {
                (label, cells[0].replace("\\", "/").rpartition("/")[0]) for cells, label in pairs
            }
            ties = {(label, name) for label, own in folders if (name := _class_in(own, classes))}
            if ties and len(ties) == len(dict(ties)) == len({name for _, name in ties}):
                return dict(ties)
        return {}

    def _without_header(self, file: CorpusFile) -> list[_Pair]:
        """If nearly all its rows are just a name and a label."""
        pairs, others = [], 0
        with suppress(DataError):
            for row in _rows_of(file):
                cells = row if row[1:] else row[0].rsplit(None, 1)
                has_spaces = not row[1:] and " " in cells[0]
                if len(cells) == 2 and (
                    not has_spaces or self.query.file_kind.has_extension(cells[0])
                ):
                    pairs.append((cells[:1], cells[1]))
                elif (others := others + 1) > _MOST_TITLES:
                    return []
        return pairs if len(pairs) > others else []

    def _paths(self) -> Iterator[str]:
        """In a shard, after its number: each may have lists of its own."""
        if not (files := self.files).containers:
            return iter(files.paths)
        numbers, folder = each_number(files.contents["container"]), files.contents["folder"]
        return (f"{n}/{folder}{path}" for n, path in zip(numbers, files.paths, strict=True))

    def _column(
        self, identity: Sequence[object], read: Callable[[], tuple[str, dict[str, str]]]
    ) -> ValueColumn | None:
        def build(draft: Path) -> Contents:
            path, found = read()
            labels = {composed(name): label for name, label in found.items()}
            texts = (labels.get(composed(name), str(NO_CLASS)) for name in self._paths())
            return {**prefixed(LABEL, pack_values(texts)), "list": path}

        if not self.lists:
            return None
        index = cached_index("labels", [self.files.index.folder, *self.identity, *identity], build)
        if list((labels := ValueColumn.stored(index, LABEL)).texts) == [str(NO_CLASS)]:
            return None
        source = self.lists[index.facts["list"]].address
        return labels._replace(source=source, place_of=self.files.address)


def _rows_of(file: CorpusFile) -> Iterator[list[str]]:
    """A whole JSON document is annotations, which may be gigabytes."""
    return (
        iter(())
        if file.address.endswith((".json", ".parquet"))
        else rows_of(file.address, file.open)
    )


def _under_header(file: CorpusFile, column: str | None) -> list[_Pair]:
    label = ""
    try:
        _, label = find_header(_rows_of(file), [column_key(column)] if column else LABEL_COLUMNS)
        if label and file.address.endswith(".jsonl"):  # A loose cell may be a word of a caption.
            with file.open() as opened:
                _, first = next(table_reader(opened, file.address).json_records())
            label = label if label in first else ""
        records = (record for _, record in file.records(label)) if label else ()
        pairs = ((_naming_cells(record, label), record[label]) for record in records)
        return [(cells, str(cell)) for cells, cell in pairs if cells and cell not in (None, "")]
    except DataError as error:  # Unless a key asks for its column, it may be any other table.
        if label and column:
            raise
        if label or _is_for_labels(file.address):
            logger.warning("Passed over a list of labels: %s", error)
        return []


def _naming_cells(record: Mapping[str, object], label: str) -> list[str]:
    """A path or an id comes first. pandas's index has no name, and names no file."""
    names = [name for name in record if name != label and name and not name.startswith("Unnamed")]
    names.sort(key=lambda name: column_key(name) not in (*PATH_COLUMNS, "id"))
    cells = (
        cell
        for name in names
        if (cell := str(record[name]).strip()).lower() not in SPLIT_OF_WORD
        or column_key(name) in SPLIT_COLUMNS
    )
    return [re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells if cell]


def _are_classes(pairs: Sequence[_Pair], are_known: bool) -> bool:
    """Numbers may as well count the rows, or be lengths. New classes must come again."""
    labels = [label for _, label in pairs]
    numbers = [number for number in map(whole_number, labels) if number is not None]
    if numbers and numbers == list(range(1, len(numbers) + 1)):
        return False
    is_dense = max(numbers, default=0) <= 2 * len({*labels})
    return are_known or (is_dense and 1 < len({*labels}) < len(labels))


def _by_file(pairs: Iterable[_Pair], finder: Callable[[], FileFinder]) -> dict[str, str]:
    """Empty if rows are pairs of files, or give one file several labels, as boxes do."""
    labels: dict[str, str] = {}
    for cells, label in pairs:
        files = finder().find(cells)
        is_pair = len({file.rpartition("/")[2].partition(".")[0] for file in files}) > 1
        if is_pair or any(labels.setdefault(file, label) != label for file in files):
            return {}
    return labels


def _naming_a_class(file: CorpusFile, classes: Classes) -> Iterator[_Pair]:
    """As ImageNet's, whose rows have one class's name, and otherwise a file and numbers."""

    def names_in(cell: str, is_first: bool) -> list[str]:
        words = [cell] if classes.has(cell) else cell.split()
        words = [word for word in words if not _FIGURE.fullmatch(word)]
        names = list(filter(classes.has, words))
        return names if len(words) <= len(names) + is_first else []

    for row in _rows_of(file):
        if (
            len(names := {name for n, cell in enumerate(row) for name in names_in(cell, not n)})
            == 1
        ):
            yield row, names.pop()


def _is_guesswork(path: str) -> bool:
    """Such as Kaggle's sample submission, whose labels are made up."""
    return any(map(_GUESSWORK.fullmatch, words_of(path.rpartition("/")[2])))


def _class_in(folder: str, classes: Classes) -> str | None:
    folders = folder.strip("/").split("/")
    runs = ("/".join(folders[a:b]) for b in range(len(folders), 0, -1) for a in range(b))
    return next(filter(classes.has, runs), None)


def split_of_list(path: str) -> str | None:
    *folders, name = path.split("/")
    return split_of(name) or first_plain_split(folders[::-1])


def _split_of_row(cells: Sequence[str]) -> str | None:
    return first_plain_split(step for cell in cells for step in cell.split("/"))


def _is_for_labels(path: str) -> bool:
    return not {"label", "labels"}.isdisjoint(words_of(path.rpartition("/")[2]))
