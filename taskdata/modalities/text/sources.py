"""Where raw text comes from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, Protocol

from taskdata.encodings import read_lines
from taskdata.errors import DataError, summarise
from taskdata.modalities.splits import Split
from taskdata.modalities.text.compression import unpacked
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE
from taskdata.modalities.text.records import read_csv, read_json_lines
from taskdata.storage.addresses import child, extension_of
from taskdata.storage.base import Entry
from taskdata.storage.folders import list_folder, report_passed_over, require_files

#: By extension: from a seekable or gunzipped file, its name and a column, to that column's texts.
RECORD_READERS: dict[str, Callable[[BinaryIO, str, str], Iterator[str]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".csv": read_csv,
    ".tsv": read_csv,
}
EXTENSIONS = (".txt", *RECORD_READERS)
_DEFAULT_COLUMN = "text"
# Read as plain text, their markup would be trained on.
_NOT_TEXT = frozenset({".bin", ".bz2", ".parquet", ".tar", ".tgz", ".xz", ".zip", ".zst"})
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


class TextFiles:
    """One file, or the text files below a folder in order of path.

    A record is one line. With `as_documents` it gives its own lines, and then a blank one.
    """

    def __init__(self, where: Split, column: str | None, as_documents: bool) -> None:
        self.address = where.address
        self._storage = where.storage
        self._files = _files_below(where) if where.is_folder else _one_file(where)
        self._column, self._as_documents = column or _DEFAULT_COLUMN, as_documents
        self.size = sum(entry.size for entry in self._files.values())
        self.has_columns = any(_format_of(address) in RECORD_READERS for address in self._files)
        self.identity: list[object] = [where.storage.identity(where.address), *self._files.values()]
        if self.has_columns:
            self.identity += self._column, as_documents

    def lines(self) -> Iterator[str]:
        for address in self._files:
            try:
                with self._storage.open(address) as file:
                    yield from self._lines_of(unpacked(file, address), address)
            except OSError as error:
                raise DataError(f"{address}: {summarise(error)}. Make it readable.") from error

    def _lines_of(self, file: BinaryIO, address: str) -> Iterator[str]:
        read_records = RECORD_READERS.get(_format_of(address))
        if read_records is None:
            yield from read_lines(file, address)
        elif not self._as_documents:
            yield from read_records(file, address, self._column)
        else:
            for text in read_records(file, address, self._column):
                yield from filter(str.strip, text.split("\n"))
                yield ""


def _format_of(name: str) -> str:
    return extension_of(name.rpartition("/")[2].lower().removesuffix(".gz"))


def _one_file(where: Split) -> dict[str, Entry]:
    if _format_of(where.address) in _NOT_TEXT:
        raise DataError(
            f"{where.address} is not text. Give {', '.join(EXTENSIONS)} files, gzipped or not."
        )
    entry = where.storage.stat(where.address)
    assert entry is not None
    return {where.address: entry}


def _files_below(where: Split) -> dict[str, Entry]:
    listing = list_folder(where.storage, where.address, {*EXTENSIONS, ".gz"})
    texts = [file for file in listing.files if _is_text(file.name)]
    # Beside other text, a plain .json file describes the data.
    texts = [file for file in texts if extension_of(file.name) != ".json"] or texts
    listing.other_files.extend(file.name for file in set(listing.files) - set(texts))
    listing.files[:] = texts
    require_files(listing, where.address, "text", EXTENSIONS)
    others = [name for name in listing.other_files if name != DICTIONARY_FILE]
    report_passed_over(where.address, len(others), min(others, default=""))
    return {child(where.address, file.name): file for file in texts}


def _is_text(path: str) -> bool:
    is_note = _NOTES.fullmatch(path.rpartition("/")[2])
    return _format_of(path) in EXTENSIONS and not is_note and path != DICTIONARY_FILE
