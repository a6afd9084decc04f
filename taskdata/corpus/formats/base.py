"""What a format is. It recognises a layout and gives its sample table, and knows no tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, ClassVar, Generic, NamedTuple, TypeVar

from taskdata.addresses import extension_of
from taskdata.corpus.columns import Contents, ValueColumn
from taskdata.corpus.delimited import Record, Table
from taskdata.corpus.file_column import Reference
from taskdata.corpus.locations import Location, stat
from taskdata.corpus.probing import FileKind
from taskdata.corpus.quoting import MAX_RECORD_CHARACTERS
from taskdata.corpus.splits.subsets import Subsets
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import FOLDER, LABEL, Row, SampleTable, index_rows, pack_rows
from taskdata.errors import DataError, suggest, summarise
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import unpacked, without_suffix
from taskdata.system.text import read_lines

#: Roles of columns, besides `LABEL` and a `FileKind`'s name.
TEXT, SPLIT = "text", "split"
_Table = TypeVar("_Table")
_Item = TypeVar("_Item")


class Column(NamedTuple):
    """A column that a dataset wants."""

    #: What it is for, such as "audio", "text" or "label". It is also the column's usual name.
    role: str
    #: The name that the config gives it, if any.
    name: str | None = None

    @property
    def key(self) -> str:
        """The config's key for `name`."""
        return {TEXT: "text_column", LABEL: "label_column"}.get(self.role, "column")


class Query(NamedTuple):
    """What a dataset asks of a corpus."""

    subsets: Subsets
    sample: Column
    #: The kind of file that each sample is. None for text, whose cells are values.
    kind: FileKind | None = None
    label: Column = Column(LABEL)

    @property
    def file_kind(self) -> FileKind:
        assert self.kind, "Text asks a format for `values`, and never for a table."
        return self.kind


class CorpusFile(NamedTuple):
    """A file that a format has claimed, or one in an archive."""

    address: str
    size: int
    #: Gives its bytes as they are stored, as a seekable file.
    open: Callable[..., BinaryIO]

    @staticmethod
    def of(store: Store, entry: Entry) -> CorpusFile:
        return CorpusFile(entry.name, entry.size, partial(store.open_entry, entry))

    def lines(self) -> Iterator[str]:
        """In any compression and encoding, without their ends."""
        return self.read_with(read_lines)

    def records(self, column: str) -> Iterator[Record]:
        """Each with its line's number, from JSON Lines or any table whose header has `column`."""

        def read(file: BinaryIO, name: str) -> Iterator[Record]:
            table = Table(enumerate(read_lines(file, name, MAX_RECORD_CHARACTERS), 1), name)
            if table.is_json() or not table.opening:
                return table.json_records()
            return table.records(table.require_header(column, "column"))

        return self.read_with(read)

    def read_with(self, read: Callable[[BinaryIO, str], Iterable[_Item]]) -> Iterator[_Item]:
        """`read` gets the unpacked file and its address."""
        try:
            with self.open() as file:
                yield from read(unpacked(file, self.address), self.address)
        except OSError as error:
            raise DataError(f"{self.address}: {summarise(error)}. Make it readable.") from error


@dataclass
class Listing:
    """A location's files by their paths, in the order of their samples."""

    location: Location
    files: dict[str, Entry]
    folders: list[Entry]
    #: The format of each file that one has claimed.
    claims: dict[str, Format] = field(default_factory=dict)

    def claimed(self) -> list[str]:
        return [path for path in self.files if path in self.claims]

    def unclaimed(self) -> list[str]:
        return [path for path in self.files if path not in self.claims]

    def file(self, path: str) -> CorpusFile:
        entry = self.files[path]._replace(name=self.location.address(path))
        return CorpusFile.of(self.location.store, entry)


class ShardFile(NamedTuple):
    """A claimed file that holds or lists many samples, and its place in a split."""

    path: str
    format: str
    class_path: str
    #: For one that may hold any split, where it stands. Empty if all of it is wanted.
    place: str = ""
    entry: Entry | None = None


class ShardGroup(NamedTuple):
    """Shards of one format and one `place`, which can share a table."""

    location: Location
    shards: Sequence[ShardFile]
    #: The paths of the lists beside them, which may give splits.
    lists: Sequence[str] = ()

    def entries(self) -> list[Entry]:
        """As they are now, named by their addresses."""
        found = []
        for shard in self.shards:
            address = self.location.address(shard.path)
            if (entry := shard.entry or stat(self.location.store, address)) is None:
                raise DataError(f"{address} has gone. Put it back, or remove its link.")
            found.append(entry._replace(name=address))
        return found


@dataclass
class Split(Generic[_Table]):
    """What was found of a split."""

    tables: list[_Table] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)

    def add(self, table: _Table, format_name: str) -> None:
        self.tables.append(table)
        self.summary.add(Summary(formats=[format_name]))

    def extend(self, other: Split[_Table]) -> None:
        self.tables += other.tables
        self.summary.add(other.summary)


class Format:
    """A subclass needs a `name`, its `extensions` and `rows`. That serves every modality.

    Which of its files are in which split is decided for it, by their names. Indexing, caches,
    remote stores and labels come with that too. `order.py` lists the formats.
    """

    name: ClassVar[str]
    #: In lower case, with the dot, and without that of a compression.
    extensions: ClassVar[Collection[str]] = ()
    #: Each of its files is one sample, so it has no `rows`.
    claims_samples: ClassVar[bool] = False
    #: Its files only list samples, which are stored elsewhere.
    lists_samples: ClassVar[bool] = False
    #: One of its files may hold several splits, as folders inside it.
    holds_folders: ClassVar[bool] = False

    def has_extension(self, path: str) -> bool:
        return extension_of(without_suffix(path)) in self.extensions

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """The paths of its files, among those that no earlier format has claimed."""
        return filter(self.has_extension, listing.unclaimed())

    def usual_names(self, query: Query) -> Iterable[str]:
        """Its files' likely names, to ask for where a server lists no folder."""
        return ()

    def worth_listing(self, location: Location, top: list[Entry], query: Query) -> list[Entry]:
        """Of the entries at the top of a folder, those to go on with."""
        return top

    def rows(self, file: CorpusFile) -> Iterable[Row]:
        """A file's samples. Call columns audio, image, text or label where they mean that.

        A `Reference`'s path starts from the file's folder. A column `split` may hold out rows.
        """
        raise NotImplementedError

    # The rest follows from `rows`. A format overrides it where it knows a faster way.

    def has_columns(self, address: str) -> bool:
        return True

    def values(self, file: CorpusFile, column: Column) -> Iterable[str | None]:
        """One column, for text that is streamed. None stands for a null."""
        for row in self.rows(file):
            yield None if (cell := _cell(file, row, column)) is None else str(cell)

    def class_names(self, file: CorpusFile, column: Column) -> Sequence[str]:
        """Those that the file states for the numbers in a column."""
        return ()

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        """For samples that are files."""
        split: Split[SampleTable] = Split()
        for shard, entry in zip(group.shards, group.entries(), strict=True):
            if len(table := self._table(group.location.store, entry, shard.class_path, query)):
                split.add(table, self.name)
        return split

    def _table(self, store: Store, entry: Entry, class_path: str, query: Query) -> SampleTable:
        file, root = CorpusFile.of(store, entry), entry.name.rpartition("/")[0] or "/"
        kinds = {query.sample.role: query.file_kind}

        def wanted(row: Row) -> Row:
            label = _cell(file, row, query.label) if query.label.name else row.get(LABEL)
            return {query.sample.role: _cell(file, row, query.sample), LABEL: label}

        def build() -> Contents:
            return pack_rows(store, root, map(wanted, self.rows(file)), kinds, [LABEL])

        identity = [self.name, file.address, store.version(entry), query.sample, query.label]
        files = index_rows(store, root, identity, kinds, build)
        (column,) = files.values()
        labels = ValueColumn.stored(column.index, LABEL, file.address, column.address)
        values = {FOLDER: ValueColumn.constant(class_path, len(column))}
        values |= {} if labels.is_blank() else {LABEL: labels}
        return SampleTable(file.address, self.name, files, values, self.column_reader([file]))

    def column_reader(self, files: Sequence[CorpusFile]) -> Callable[[str], Iterator[str]]:
        """For `SampleTable.read_column`."""
        return lambda name: (
            value or "" for file in files for value in self.values(file, Column(SPLIT, name))
        )


def _cell(file: CorpusFile, row: Row, column: Column) -> Reference | str | float | None:
    if (name := column.name or column.role) not in row:
        advice = "Add it." if column.role == SPLIT else f"Set {column.key}. {suggest(name, row)}"
        raise DataError(f'{file.address} lacks the column "{name}". {advice}')
    return row[name]
