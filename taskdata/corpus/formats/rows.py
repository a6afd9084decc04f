"""The base of formats that only say what their rows are."""

from __future__ import annotations

import itertools
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from taskdata import keys
from taskdata.addresses import below, is_absolute, parent, public
from taskdata.corpus import segments
from taskdata.corpus.arrays import by_pieces
from taskdata.corpus.columns import Contents, Strings, ValueColumn, pack_values
from taskdata.corpus.file_cells import Reference
from taskdata.corpus.formats.archives import Archives
from taskdata.corpus.formats.base import (
    SPLIT,
    BaseFormat,
    ColumnRequest,
    CorpusFile,
    Listing,
    Query,
    ShardGroup,
    Split,
)
from taskdata.corpus.formats.listed import FileList, listed_table
from taskdata.corpus.formats.listed_rows import LINE, ListedRow
from taskdata.corpus.formats.path_finding import ROWS_TRIED
from taskdata.corpus.formats.record_columns import RecordColumns
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location, stat
from taskdata.corpus.refusals import refusal_in
from taskdata.corpus.splits.names import first_plain_split, split_of
from taskdata.corpus.table import FOLDER, LABEL, Row, SampleTable
from taskdata.corpus.table_columns import TableColumns, TakenColumns
from taskdata.errors import DataError, TaskdataError, summarise
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

_IN_ARCHIVE = re.compile(r"(.+?\.(?:tar|zip))/(.+)", re.IGNORECASE)


class Format(BaseFormat):
    """Reads a corpus's layout, and says what its rows are. It needs `extensions` and `rows`.

    A registered format serves every modality, store and tool. Its files are put into splits by
    their names, and their rows by a column `split`. The rows are cached until the file or the
    format's module changes.

    Attributes:
        extensions: Its files' extensions, in lower case and with the dot. Leave out that of any
            compression.
        version: Raise it when the same files give other rows, so that they are indexed again.

    Example:
        >>> @taskdata.register_format("playlist")
        ... class Playlists(taskdata.Format):
        ...     extensions = (".playlist",)
        ...
        ...     def rows(self, file):
        ...         for line in file.lines():
        ...             genre, track = line.split(" ", 1)
        ...             yield {"audio": track, "label": genre}
        >>> _ = Path("train.playlist").write_text("talk speech.wav")
        >>> keys = ["task._name=audio_pretraining", "task.data=train.playlist"]
        >>> task = taskdata.setup_task(taskdata.load_config(None, keys))
        >>> task.load_dataset("train")
        >>> task.dataset("train").classes
        ['talk']
    """

    turn = 9
    file_type = "list"
    #: Whether rows that lead into archives come in the order that they have there.
    keeps_archive_order: ClassVar[bool] = False

    def rows(self, file: CorpusFile) -> Iterable[Row]:
        """Reads the samples that one of its files lists or holds.

        Args:
            file: The file. Read only through it, so that the format works in any store.

        Yields:
            A dict from column to cell for each sample. Name columns `audio`, `image`, `text` or
            `label` where they mean that. A cell that stands for a file is a `Reference`, or a path
            from the file's folder, which may lead into a tar or a zip.

        Raises:
            DataError: The file is broken.
        """
        raise NotImplementedError(f"{type(self).__name__} needs the method rows.")

    def recognises(self, file: CorpusFile, role: str) -> bool:
        """Tells its own files from others that have the same extension, such as `.json`.

        Args:
            file: A file with one of `extensions`. Read no more of it than you need.
            role: The column that is wanted, which is `audio`, `image`, `text` or a plugin's
                modality.

        Returns:
            Whether this format should read the file. By default it reads them all.
        """
        return True

    def companions(self, name: str) -> Iterable[str]:
        """Declares the other files that `rows` reads, so that a change to one is noticed.

        Args:
            name: The name of one of its own files, without the folder.

        Returns:
            The names that `rows` passes to `file.beside` for that file.
        """
        return ()

    def roots(self, folder: str, location: Location) -> list[str]:
        """What the paths of a list in `folder` may start from, as a clone's may from its top."""
        folders = [folder]
        while len(folders[-1]) > len(location.root):
            folders.append(folders[-1].rpartition("/")[0])
        return folders

    def identity(self) -> list[object]:
        return [*super().identity(), self._code]

    @cached_property
    def _code(self) -> str:
        """A digest of a plugin's file, so that its author never gets an earlier draft's rows."""
        module = sys.modules.get(type(self).__module__)
        is_own = type(self).__module__.startswith("taskdata.")
        source = Path(getattr(module, "__file__", None) or "")
        return keys.digest(source.read_bytes()) if source.is_file() and not is_own else ""

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """Its lists stand for the files that they may list: not for those of another split."""
        paths = self.lists_in(listing, query)
        if not paths:
            return paths
        archives = [p for p, format_ in listing.claims.items() if isinstance(format_, Archives)]
        is_packed = archives and query.kind and self._leads_into_archives(listing, paths[0], query)
        loose = (path for path, format_ in listing.claims.items() if format_.file_type == "sample")
        splits = {split_of_path(path, has_name=True) for path in paths}
        listing.stand_for(
            path
            for path in (archives if is_packed else loose)
            if None in splits or split_of_path(path, bool(is_packed)) in (None, *splits)
        )
        return paths

    def lists_in(self, listing: Listing, query: Query) -> list[str]:
        is_named = listing.location.is_one_file and listing.is_for_one_format
        paths = (path for path in listing.files if is_named or self.has_extension(path))
        return [path for path in paths if self.recognises(listing.file(path), query.sample.role)]

    def values(self, file: CorpusFile, column: ColumnRequest) -> Iterator[str | None]:
        for number, row in numbered_rows(self, file):
            is_absent = column.role == SPLIT and column.name not in row
            yield None if is_absent else column.text_in(row, f"{file.address}[row {number}]")

    def records(self, file: CorpusFile, anchor: ColumnRequest, wanted: str) -> Iterator[Row]:
        return (row for _, row in numbered_rows(self, file))

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        split, store = Split[SampleTable](), group.location.store
        for shard, entry in zip(group.shards, group.entries(), strict=True):
            listed = self._list(store, entry, query)
            packed = _packed(listed, store, query)
            root = root_of(listed, self.roots(listed.folder, group.location), store)
            table, index = listed_table(listed, str(self), store, root, query, packed)
            values = {**table.values, FOLDER: ValueColumn.constant(shard.class_path, len(table))}
            reader = self.column_reader([listed.file])
            records = partial(self.records, listed.file, query.sample)
            identity = [table.samples.index.folder]
            own: TableColumns = RecordColumns(
                listed.file, identity, len(table), records, store, root, table.samples
            )
            if self.keeps_archive_order:
                numbers = index[LINE]
                reader = partial(_in_order, reader, numbers)
                own = TakenColumns(own, identity, by_pieces(lambda piece: piece - 1, numbers))
            if len(table):
                table = replace(table, values=values, read_column=reader, columns=[own])
                split.add(table, str(self))
        return split

    def _list(self, store: Store, entry: Entry, query: Query) -> _RowList:
        has_time = segments.has_time(query.file_kind.extensions)
        folder, _, name = entry.name.rpartition("/")
        others = (store.look_for(f"{folder}/{other}") for other in self.companions(name))
        versions = (store.version(own) if own else "" for own in (entry, *others))
        file, version = CorpusFile.of(store, entry), " ".join(versions)
        return _RowList(self, file, version, query.sample, query.label, has_time)

    def _leads_into_archives(self, listing: Listing, path: str, query: Query) -> bool:
        return self._list(listing.location.store, listing.entry(path), query).leads_into_archives()


@dataclass(frozen=True)
class _RowList(FileList):
    format: Format
    file: CorpusFile
    version: str
    sample: ColumnRequest
    label: ColumnRequest
    has_time: bool

    def keeps_archive_order(self) -> bool:
        return self.format.keeps_archive_order

    def identity(self) -> list[object]:
        return [*self.format.identity(), self.address, self.version, self.sample, self.label]

    def place_of(self, line: int) -> str:
        return f"{self.address}[row {line}]"

    def leads_into_archives(self) -> bool:
        first = next(self.rows(), None)
        return bool(first and first.shard)

    def rows(self, is_file: Callable[[str], bool] | None = None) -> Iterator[ListedRow]:
        for number, row in numbered_rows(self.format, self.file):
            place, shard = self.place_of(number), ""
            label = self.label.text_in(row, place) if self.label.name or LABEL in row else None
            file = self._reference(row, place)
            if (inside := _IN_ARCHIVE.fullmatch(file.path)) and not refusal_in(file.path):
                file, shard = file._replace(path=inside[2]), _address_of(inside[1], self.folder)
            times = segments.stated_times(row) if self.has_time else None
            yield ListedRow(number, file, label or "", str(row.get(SPLIT) or ""), times, shard)

    def _reference(self, row: Row, place: str) -> Reference:
        name = self.sample.name or self.sample.role
        if not isinstance(cell := row.get(name), Reference):
            cell = Reference(self.sample.text_in(row, place) or "")
        if not cell.path or not isinstance(cell.path, str):
            raise DataError(f'{place} has no path in "{name}". Mend the row.')
        if not all(isinstance(n, int) and n >= 0 for n in (cell.start, cell.length or 0)):
            raise DataError(f"{place} has the byte range {cell[1:3]}. Give whole numbers from 0.")
        if public(cell.path) != cell.path:  # It is signed for that place.
            return cell
        # So that its side of `valid_fraction` stays when the corpus moves.
        return cell._replace(path=cell.path.removeprefix(f"{self.folder.rstrip('/')}/"))


def numbered_rows(format_: Format, file: CorpusFile) -> Iterator[tuple[int, Row]]:
    number = 0
    try:
        for number, row in enumerate(format_.rows(file), 1):
            yield number, row
    except (TaskdataError, NotImplementedError):
        raise
    except Exception as error:
        raise DataError(
            f'{file.address}[row {number + 1}]: the format "{format_.name}" fails with '
            f"{type(error).__name__}: {summarise(error).rstrip('.')}. Check the file."
        ) from error


def _in_order(
    read: Callable[[str], Iterable[str]], numbers: np.ndarray, name: str
) -> Iterator[str]:
    column = pack_values(read(name))
    return map(Strings(column).__getitem__, column["codes"][numbers - 1])


def root_of(listed: FileList, folders: Sequence[str], store: Store) -> str:
    """The first that has some of the list's first files, or else the list's own."""

    def build(draft: Path) -> Contents:
        rows = (row for row in itertools.islice(listed.rows(), ROWS_TRIED) if not row.shard)
        return {"paths": [row.file.path for row in rows if not is_absolute(row.file.path)]}

    paths = (
        cached_index("first_paths", listed.identity(), build).facts["paths"] if folders[1:] else ()
    )
    found = (f for f in folders if any(store.look_for(below(f, path)) for path in paths))
    return next(found, listed.folder)


def _packed(listed: _RowList, store: Store, query: Query) -> SampleTable | None:
    """The files of all the archives that its rows lead into."""

    def build(draft: Path) -> Contents:
        rows = listed.rows() if listed.leads_into_archives() else ()
        return {"shards": sorted({row.shard for row in rows} - {""})}

    addresses = cached_index("shard_names", listed.identity(), build).facts["shards"]
    entries = []
    for address, entry in zip(
        addresses, store.each(lambda address: stat(store, address), addresses), strict=True
    ):
        if entry is None:
            raise DataError(
                f"{address} does not exist, but {listed.address} lists it. Put it there, or read "
                "the archives alone with format=archive."
            )
        entries.append(entry._replace(name=address))
    return Archives().table(store, entries, query) if entries else None


def _address_of(path: str, folder: str) -> str:
    while path.startswith("../"):
        path, folder = path[3:], parent(folder)
    return below(folder, path if is_absolute(path) else posixpath.normpath(path))


def split_of_path(path: str, has_name: bool) -> str | None:
    """By the topmost folder that is plainly named for one, or else by a shard's or list's name."""
    *folders, name = path.split("/")
    return first_plain_split(folders) or (split_of(name) if has_name else None)
