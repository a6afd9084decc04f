"""Where raw text comes from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from taskdata.corpus.formats.records import LABEL_KEY, TEXT_KEY, read_csv, read_json_lines
from taskdata.corpus.splits.columns import SplitRows
from taskdata.errors import DataError, summarise
from taskdata.modalities.text.blocks import BreakMode
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import unpacked, without_suffix
from taskdata.system.text import read_lines

#: By extension: from a seekable or unpacked file, its name, a column and its key, to its texts.
RECORD_READERS: dict[str, Callable[[BinaryIO, str, str, str], Iterable[str | None]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
}
DEFAULT_COLUMN = "text"


class TextSource(Protocol):
    address: str
    #: Changes when the lines may.
    identity: list[object]
    #: About how many characters it has, for the progress bar.
    size: int
    #: Whether it reads `text_column`.
    has_columns: bool

    def lines(self) -> Iterator[str]:
        """The texts that each end with one `</s>`. They may hold line breaks."""

    def read_with(self, reader: TextReader) -> TextSource:
        """The same files, for another column."""

    def class_names(self) -> Sequence[str]:
        """Those that a table states for the numbers in its column."""


class TextReader(NamedTuple):
    """A record is one line. For `complete_doc` it gives its own lines, and then a blank one."""

    column: str | None
    mode: BreakMode
    key: str = TEXT_KEY

    def of_file(self, file: BinaryIO, address: str) -> Iterable[str]:
        file, read_records = unpacked(file, address), RECORD_READERS.get(format_of(address))
        if read_records is None and self.key == LABEL_KEY:
            raise no_labels_in(address)
        if read_records is None:
            return read_lines(file, address)
        return self.of_records(read_records(file, address, self.column or DEFAULT_COLUMN, self.key))

    def of_records(self, records: Iterable[str | None]) -> Iterable[str]:
        if self.mode == "eos":  # A null is no sample there either, but keeps its row's number.
            return (text or "" for text in records)
        texts = (text for text in records if text is not None)
        if self.mode != "complete_doc":
            return texts
        return (line for text in texts for line in (*filter(str.strip, text.split("\n")), ""))


class TextFiles:
    """`files` are named by their addresses."""

    def __init__(
        self, store: Store, address: str, files: Sequence[Entry], reader: TextReader
    ) -> None:
        self.address = address
        self._store, self._files, self._reader = store, files, reader
        self.size = sum(file.size for file in files)
        self.has_columns = any(format_of(file.name) in RECORD_READERS for file in files)
        self.identity: list[object] = [store.identity(address)]
        self.identity += ((file.name.removeprefix(address), store.version(file)) for file in files)
        if self.has_columns or reader.key == LABEL_KEY:
            self.identity.append(reader)

    def lines(self) -> Iterator[str]:
        for entry in self._files:
            try:
                with self._store.open_entry(entry) as file:
                    yield from self._reader.of_file(file, entry.name)
            except OSError as error:
                raise DataError(f"{entry.name}: {summarise(error)}. Make it readable.") from error

    def read_with(self, reader: TextReader) -> TextFiles:
        return TextFiles(self._store, self.address, self._files, reader)

    def class_names(self) -> Sequence[str]:
        return ()


class SomeRows:
    """One split of tables that have a column of splits."""

    has_columns = True

    def __init__(self, whole: TextSource, rows: SplitRows, reader: TextReader) -> None:
        self._whole, self._rows, self._reader = whole, rows, reader
        self.address, self.size = f"{whole.address}[{', '.join(rows.values)}]", whole.size
        self.identity = [*whole.identity, *rows.identity, reader]

    def lines(self) -> Iterator[str]:
        records = self._whole.read_with(self._reader._replace(mode="eos")).lines()
        kept = itertools.compress(records, self._rows.mask())
        return iter(self._reader.of_records(text or None for text in kept))

    def read_with(self, reader: TextReader) -> SomeRows:
        return SomeRows(self._whole.read_with(reader), self._rows, reader)

    def class_names(self) -> Sequence[str]:
        return self._whole.class_names()


class JoinedText:
    """One source after another."""

    def __init__(self, sources: Sequence[TextSource]) -> None:
        self._sources, self.address = sources, sources[0].address
        self.size = sum(own.size for own in sources)
        self.has_columns = any(own.has_columns for own in sources)
        self.identity = [part for own in sources for part in own.identity]

    def lines(self) -> Iterator[str]:
        return (line for own in self._sources for line in own.lines())

    def read_with(self, reader: TextReader) -> JoinedText:
        return JoinedText([own.read_with(reader) for own in self._sources])

    def class_names(self) -> Sequence[str]:
        return self._sources[0].class_names()


def no_labels_in(address: str) -> DataError:
    return DataError(
        f"label_column is set, but {address} has no columns. Give CSV, JSON Lines or Parquet, or "
        "remove label_column."
    )


def format_of(name: str) -> str:
    return extension_of(without_suffix(name.rpartition("/")[2]))
