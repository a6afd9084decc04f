"""What a format is. It recognises a layout and gives its sample table, and knows no tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, ClassVar, Generic, Literal, NamedTuple, TypeVar

from taskdata.addresses import extension_of
from taskdata.config.schema import ComponentConfig
from taskdata.corpus.cells import encodable
from taskdata.corpus.delimited import Record, missing_column, table_reader
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.locations import Location, file_at, stat
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.names import SPLIT_OF_WORD
from taskdata.corpus.splits.subsets import EVERYTHING, Subsets
from taskdata.corpus.summary import Summary
from taskdata.corpus.table import LABEL, SampleTable
from taskdata.errors import DataError, reading
from taskdata.registry import FORMATS, short_name
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import SUFFIXES, unpacked, without_suffix
from taskdata.system.text import OnBroken, read_lines

#: Roles of columns, besides `LABEL` and a `FileKind`'s name.
TEXT, SPLIT = "text", "split"
_Table = TypeVar("_Table")
_Item = TypeVar("_Item")


class ColumnRequest(NamedTuple):
    """A column that a dataset wants."""

    #: What it is for, such as "audio", "text" or "label". It is also the column's usual name.
    role: str
    #: The name that the config gives it, if any.
    name: str | None = None

    @property
    def key(self) -> str:
        """The config's key for `name`."""
        return {TEXT: "text_column", LABEL: "label_column"}.get(self.role, "column")

    def text_in(self, row: Mapping[str, Any], place: str) -> str | None:
        """Its cell in the row that is at `place`. None stands for a null."""
        if (name := self.name or self.role) not in row:
            raise missing_column(place, name, row, self.key)
        if isinstance(cell := row[name], str):
            return encodable(cell)
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return None
        if self.role == LABEL and not self.name and isinstance(cell, list):
            return None  # Several are no class. The field `label` takes them.
        if self.role in (LABEL, SPLIT) and isinstance(cell, int | float):
            return str(cell)
        kind = type(cell).__name__
        raise DataError(
            f'{place}: "{name}" is {kind}, not text. Set {self.key} to a column of text.'
        )


class Query(NamedTuple):
    """What a dataset asks of a corpus."""

    subsets: Subsets
    sample: ColumnRequest
    #: The kind of file that each sample is. None for text, whose cells are values.
    kind: FileKind | None = None
    label: ColumnRequest = ColumnRequest(LABEL)
    #: A column that is likely to be asked for too. A list may index it in the same pass.
    expected: str = ""

    @property
    def file_kind(self) -> FileKind:
        assert self.kind, "Text asks a format for `values`, and never for a table."
        return self.kind


def _nothing_beside(name: str) -> None:
    return None


def _beside(store: Store, folder: str, name: str) -> CorpusFile | None:
    return CorpusFile.of(store, entry) if (entry := file_at(store, f"{folder}/{name}")) else None


class CorpusFile(NamedTuple):
    """A file that is handed to a `Format`. It may be in any store, or inside an archive."""

    #: Its path or URL, for error messages.
    address: str
    size: int
    #: `open()` gives its bytes as they are stored, as a seekable binary file.
    open: Callable[..., BinaryIO]
    #: Hears of each line that `lines` or `records` cannot read. Without it, that is an error.
    on_broken: OnBroken | None = None
    #: `beside(name)` gives another file in the same folder, or None if there is none.
    beside: Callable[[str], CorpusFile | None] = _nothing_beside

    @staticmethod
    def of(store: Store, entry: Entry) -> CorpusFile:
        beside = partial(_beside, store, entry.name.rpartition("/")[0])
        return CorpusFile(entry.name, entry.size, partial(store.open_entry, entry), None, beside)

    def lines(self) -> Iterator[str]:
        """Reads it as text, whatever its compression and encoding.

        Yields:
            Each line, without its line ending.

        Raises:
            DataError: The file cannot be read or decoded.
        """
        return self.read_with(partial(read_lines, on_broken=self.on_broken))

    def records(self, column: str) -> Iterator[Record]:
        """Reads it as JSON Lines, a JSON array, or a table with a header, such as a CSV file.

        Args:
            column: A column that every record must have. It also identifies a table's header.

        Yields:
            The number of each record's line, and the record as a dict.

        Raises:
            DataError: The file cannot be read, or lacks that column.
        """

        def read(file: BinaryIO, name: str) -> Iterator[Record]:
            table = table_reader(file, name, self.on_broken)
            if table.is_json() or not table.opening:
                for line, record in table.json_records():
                    if column not in record:
                        raise missing_column(f"{name}:{line}", column, record, "")
                    yield line, record
                return
            header = table.require_header(column, "")
            (place,), names = header.places(column), list(header.names)
            names[place] = column  # It may be in another case.
            yield from table.records(header._replace(names=names))

        return self.read_with(read)

    def read_with(self, read: Callable[[BinaryIO, str], Iterable[_Item]]) -> Iterator[_Item]:
        """`read` gets the unpacked file and its address."""
        with reading(self.address), self.open() as file:
            yield from read(unpacked(file, self.address), self.address)


class Stated(NamedTuple):
    #: The path that the rule for splits takes it to have, such as valid/0.tar.
    alias: str
    #: The keys of its samples that are not wanted.
    excluded: Sequence[str] = ()


@dataclass
class Listing:
    """A location's files by their paths, in the order of their samples."""

    location: Location
    files: dict[str, Entry]
    folders: list[Entry]
    #: Whether the key `format` has named the one to read them with.
    is_for_one_format: bool = False
    #: The format of each file that one has claimed.
    claims: dict[str, BaseFormat] = field(default_factory=dict)
    #: The files that a claimed one stands for, and that are so not read by themselves.
    listed: set[str] = field(default_factory=set)
    #: What a corpus's own description says of a shard, which then outweighs its name.
    stated: dict[str, Stated] = field(default_factory=dict)
    #: The files that say so, which may be hidden, by their paths.
    descriptions: list[Entry] = field(default_factory=list)

    def alias_of(self, path: str) -> str:
        return self.stated[path].alias if path in self.stated else path

    def stand_for(self, paths: Iterable[str]) -> None:
        for path in list(paths):
            self.claims.pop(path, None)
            self.listed.add(path)

    def claimed(self) -> list[str]:
        return [path for path in self.files if path in self.claims]

    def unclaimed(self) -> list[str]:
        return [path for path in self.files if path not in self.claims and path not in self.listed]

    def entry(self, path: str) -> Entry:
        """Named by its address."""
        return self.files[path]._replace(name=self.location.address(path))

    def file(self, path: str) -> CorpusFile:
        return CorpusFile.of(self.location.store, self.entry(path))


class ShardFile(NamedTuple):
    """A claimed file that holds or lists many samples, and its place in a split."""

    path: str
    format: str
    class_path: str
    #: For one that may hold any split, where it stands. Empty if all of it is wanted.
    place: str = ""
    excluded: Sequence[str] = ()
    #: The held-out splits that have files of their own beside it.
    beside: Sequence[str] = ()
    entry: Entry | None = None


class ShardGroup(NamedTuple):
    """Shards of one format and one `place`, which can share a table."""

    location: Location
    shards: Sequence[ShardFile]
    #: The paths of the lists beside them, which may give splits.
    lists: Sequence[str] = ()
    #: Refuses archives that would read otherwise if they were unpacked.
    check_members: Callable[[FileColumn], None] = lambda files: None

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


class BaseFormat:
    """A layout. Most are best written as a `Format`, which only gives rows."""

    #: What the line that says what was read calls it, if not by its name.
    title: ClassVar[str] = ""
    #: A format with a lower one claims its files sooner.
    turn: ClassVar[int]
    #: The formats that read its files, where it only says which of those are wanted.
    builds_on: ClassVar[Sequence[str]] = ()
    #: Raise it when the same files give other samples, so that they are indexed anew.
    version: ClassVar[int] = 1
    #: In lower case, with the dot, and without that of a compression.
    extensions: ClassVar[Collection[str]] = ()
    #: What each of its files is: a sample, a list of samples elsewhere, or a shard that holds some.
    file_type: ClassVar[Literal["sample", "list", "shard"]] = "shard"

    def __init__(self, cfg: Any = None) -> None:
        self.cfg = cfg or ComponentConfig(FORMATS.name_of(type(self)))
        #: As the key `format` takes it.
        self.name = str(self.cfg._name)

    def __str__(self) -> str:
        return self.title or short_name(self.name)

    def identity(self) -> list[object]:
        """Changes when the same files may give other samples."""
        return [type(self).__qualname__, self.version, self.cfg]

    def serves(self, query: Query) -> bool:
        """Whether it can hold such samples at all."""
        return True

    def has_extension(self, path: str) -> bool:
        return extension_of(without_suffix(path)) in self.extensions

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """The paths of its files, among those that no earlier format has claimed."""
        return filter(self.has_extension, listing.unclaimed())

    def usual_names(self, query: Query) -> Iterable[str]:
        """Its files' likely names, to ask for where a server lists no folder."""
        names = {*SPLIT_OF_WORD, *query.subsets.all_names} - {EVERYTHING}
        endings = [end + packed for end in self.extensions for packed in ("", *SUFFIXES)]
        return (name + ending for name in names for ending in endings)

    def worth_listing(self, location: Location, top: list[Entry], query: Query) -> list[Entry]:
        """Of the entries at the top of a folder, those to go on with."""
        return top

    def has_folders(self, path: str) -> bool:
        """Whether this file has folders inside, which may be any of the splits."""
        return False

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        """For samples that are files."""
        raise NotImplementedError

    def values(self, file: CorpusFile, column: ColumnRequest) -> Iterable[str | None]:
        """One column, for text that is streamed. None stands for a null."""
        raise NotImplementedError

    def records(
        self, file: CorpusFile, anchor: ColumnRequest, wanted: str
    ) -> Iterable[Mapping[str, Any]]:
        """One for each cell of `anchor`, with all columns. Only that of `wanted` need be filled."""
        raise NotImplementedError

    def records_in(
        self, files: Iterable[CorpusFile], anchor: ColumnRequest, wanted: str
    ) -> Iterator[Mapping[str, Any]]:
        return (record for file in files for record in self.records(file, anchor, wanted))

    def has_columns(self, address: str) -> bool:
        return True

    def class_names(self, file: CorpusFile, column: ColumnRequest) -> Sequence[str]:
        """Those that the file states for the numbers in a column."""
        return ()

    def column_reader(self, files: Sequence[CorpusFile]) -> Callable[[str], Iterator[str]]:
        """For `SampleTable.read_column`."""
        return lambda name: (
            value or "" for file in files for value in self.values(file, ColumnRequest(SPLIT, name))
        )
