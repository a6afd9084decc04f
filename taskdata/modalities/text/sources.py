"""Where raw text comes from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from taskdata.compression import unpacked
from taskdata.encodings import read_lines
from taskdata.errors import DataError, summarise
from taskdata.modalities.splits import Split
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE
from taskdata.modalities.text.records import LABEL_KEY, TEXT_KEY, read_csv, read_json_lines
from taskdata.storage.addresses import child, extension_of
from taskdata.storage.base import Entry
from taskdata.storage.folders import list_folder, report_passed_over, require_files

#: By extension: from a seekable or gunzipped file, its name, a column and its key, to its texts.
RECORD_READERS: dict[str, Callable[[BinaryIO, str, str, str], Iterator[str | None]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".csv": read_csv,
    ".tsv": read_csv,
}
EXTENSIONS = (".txt", *RECORD_READERS)
_DEFAULT_COLUMN = "text"
# Read as plain text, their markup would be trained on.
_NOT_TEXT = frozenset({".bin", ".bz2", ".xz", ".zst"})
_NOTES = re.compile(r"(?:read_?me|licen[cs]e|copying|notice)\.txt", re.IGNORECASE)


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


class TextReader(NamedTuple):
    """A record is one line. With `as_documents` it gives its own lines, and then a blank one."""

    column: str | None
    as_documents: bool
    key: str = TEXT_KEY

    def of_file(self, file: BinaryIO, address: str) -> Iterator[str]:
        file, read_records = unpacked(file, address), RECORD_READERS.get(format_of(address))
        if read_records is None and self.key == LABEL_KEY:
            raise no_labels_in(address)
        if read_records is None:
            return read_lines(file, address)
        texts = read_records(file, address, self.column or _DEFAULT_COLUMN, self.key)
        return self.of_records(text or "" for text in texts)

    def of_records(self, texts: Iterator[str]) -> Iterator[str]:
        if not self.as_documents:
            return texts
        return (line for text in texts for line in (*filter(str.strip, text.split("\n")), ""))


class TextFiles:
    """One file, or the text files below a folder in order of path."""

    def __init__(self, where: Split, reader: TextReader) -> None:
        self.address = where.address
        self._storage, self._reader = where.storage, reader
        self._files = _files_below(where) if where.is_folder else _one_file(where)
        self.size = sum(entry.size for entry in self._files.values())
        self.has_columns = any(format_of(address) in RECORD_READERS for address in self._files)
        self.identity: list[object] = [where.storage.identity(where.address)]
        self.identity += ((file.name, where.storage.version(file)) for file in self._files.values())
        if self.has_columns or reader.key == LABEL_KEY:
            self.identity.append(reader)

    def lines(self) -> Iterator[str]:
        for address, entry in self._files.items():
            try:
                with self._storage.open_sized(address, entry.size) as file:
                    yield from self._reader.of_file(file, address)
            except OSError as error:
                raise DataError(f"{address}: {summarise(error)}. Make it readable.") from error


def no_labels_in(address: str) -> DataError:
    return DataError(
        f"label_column is set, but {address} has no columns. Give CSV, JSON Lines or Parquet, or "
        "remove label_column."
    )


def format_of(name: str) -> str:
    return extension_of(name.rpartition("/")[2].lower().removesuffix(".gz"))


def texts_among(paths: Sequence[str]) -> list[str]:
    texts = list(filter(_is_text, paths))
    # Beside other text, a plain .json file describes the data.
    return [path for path in texts if extension_of(path) != ".json"] or texts


def _one_file(where: Split) -> dict[str, Entry]:
    if format_of(where.address) in _NOT_TEXT:
        raise DataError(
            f"{where.address} is not text. Give {', '.join(EXTENSIONS)} files, gzipped or not."
        )
    entry = where.storage.stat(where.address)
    assert entry is not None
    return {where.address: entry}


def _files_below(where: Split) -> dict[str, Entry]:
    listing = list_folder(where.storage, where.address, {*EXTENSIONS, ".gz"})
    kept = set(texts_among([file.name for file in listing.files]))
    texts = [file for file in listing.files if file.name in kept]
    listing.other_files.extend(file.name for file in set(listing.files) - set(texts))
    listing.files[:] = texts
    require_files(listing, where.address, "text", EXTENSIONS)
    others = [name for name in listing.other_files if name != DICTIONARY_FILE]
    report_passed_over(where.address, len(others), min(others, default=""))
    return {child(where.address, file.name): file for file in texts}


def _is_text(path: str) -> bool:
    is_note = _NOTES.fullmatch(path.rpartition("/")[2])
    return format_of(path) in EXTENSIONS and not is_note and path != DICTIONARY_FILE
