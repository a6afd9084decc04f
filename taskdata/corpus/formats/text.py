"""Text: lines, JSON, CSV and fairseq's binarised text, loose or in archives."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO

from taskdata.addresses import common_folders, extension_of
from taskdata.corpus.cells import spellings
from taskdata.corpus.delimited import Header, TableReader, table_reader
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_members import is_archive
from taskdata.corpus.formats.archives import Archives
from taskdata.corpus.formats.base import TEXT, BaseFormat, ColumnRequest, CorpusFile, Listing, Query
from taskdata.corpus.probing import FileKind, filter_alike, has_no_extension
from taskdata.corpus.splits.layout import is_aside
from taskdata.corpus.splits.names import SPLIT_OF_WORD, is_split_word, splits_in
from taskdata.corpus.table import Row, SampleTable
from taskdata.errors import DataError, reading
from taskdata.registry import register_format
from taskdata.storage.base import Entry
from taskdata.storage.store import Store
from taskdata.system.compression import SUFFIXES, unpacked, without_suffix
from taskdata.system.git_lfs import refuse_pointer
from taskdata.system.parallel import Mapper
from taskdata.system.text import OnBroken

_JSON = (".jsonl", ".ndjson", ".jsonlines", ".json")
_TABLES = (*_JSON, ".csv", ".tsv")
DICTIONARY_FILE = "dict.txt"
PLAIN_EXTENSIONS = (".txt", ".text", ".tokens")
EXTENSIONS = (*PLAIN_EXTENSIONS, *_TABLES)
#: These are text only if their first bytes say so, and their names do not call them notes.
_DOUBTFUL_EXTENSIONS = (".raw", ".md", ".rst")
# As in train.en and valid.src. Those left out are programs, and HuBERT's labels.
_LANGUAGE = re.compile(r"\.(?!py|sh|js|ts|rb|cc|km)(?:[a-z]{2}|src|tgt|trg|source|target|tok|bpe)")
_HEAD_BYTES = 1 << 16
_NOTES = re.compile(
    r"(?:read_?me|licen[cs]e|copying|notice|(?:md5|sha\d+)sums?|dict(?:\.[\w-]+)?)\.txt",
    re.IGNORECASE,
)
_DOUBTFUL_NOTES = re.compile(
    r"(?:(?i:read_?me|licen[cs]e|change(?:log|s)|(?:make|docker)file|data_?(?:card|sheet)).*"
    r"|[A-Z][A-Z\d_-]{3,}(?:\.md|\.rst)?)"
)
_INDENTED_OBJECT = re.compile(r"\{\s*\n([ \t]*)")
_STRINGS = re.compile(r'\[\s*"')
_MOST_SIDE_FOLDERS = 8
_MEMBERS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 24


def format_of(name: str) -> str:
    return extension_of(without_suffix(name.rpartition("/")[2]))


def is_binarised(path: str) -> bool:
    return path.endswith(".idx")


@register_format("text")
class TextFiles(BaseFormat):
    """Lines, JSON, CSV and fairseq's binarised text.

    Of that it claims the `.idx`, which has no `values`: its tokens are mapped.
    """

    title = "text"
    turn = 4
    version = 2
    extensions = EXTENSIONS

    def serves(self, query: Query) -> bool:
        return query.kind is None

    def usual_names(self, query: Query) -> Iterable[str]:
        raw = (ending + packed for ending in (".txt", *_TABLES) for packed in ("", *SUFFIXES))
        endings = [".idx", ".bin", *raw]
        stems = {"train", "valid", "val", "validation", "dev", "test", *query.subsets.all_names}
        return [DICTIONARY_FILE, *(stem + ending for stem in stems for ending in endings)]

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        location, files = listing.location, listing.files
        paths = [path for path in listing.unclaimed() if not is_archive(path)]
        if location.is_one_file:
            return [path for path in paths if format_of(path) != ".bin"]

        def head_of(path: str) -> str:
            if not files[path].size:  # As a dead link has.
                return ""
            address = location.address(path)
            with reading(address), location.store.open_sized(address, files[path].size) as file:
                return _head_of(file, path)

        each, claimed = location.store.each, listing.claims
        texts = {*_texts_among(list(files), query.sample, head_of, each, claimed), *claimed}
        if location.matched is not None and not location.store.root.endswith(("*", "/")):
            texts.update(entry.name for entry in location.matched if _is_spelt_out(entry))
        texts.update(path for path in paths if _is_an_index(path, files))
        return _once_each(paths, texts)

    def has_columns(self, address: str) -> bool:
        return format_of(address) in _TABLES

    def values(self, file: CorpusFile, column: ColumnRequest) -> Iterable[str | None]:
        if self.has_columns(file.address):
            read = read_json_lines if format_of(file.address) in _JSON else read_csv
            return file.read_with(partial(read, column=column, on_broken=file.on_broken))
        if column.role != TEXT:
            raise no_labels_in(file.address)
        return file.lines()

    def records(self, file: CorpusFile, anchor: ColumnRequest, wanted: str) -> Iterable[Row]:
        if self.has_columns(file.address):
            return file.read_with(partial(_read_records, anchor=anchor, on_broken=file.on_broken))
        return ({TEXT: line} for line in file.lines() if line.strip())


class _TextKind(FileKind):
    def has_extension(self, name: str) -> bool:
        """A member may be text if a loose file of its name may, as train.en and news.2020 may."""
        is_dictionary = name.rpartition("/")[2] == DICTIONARY_FILE
        return not is_dictionary and (super().has_extension(name) or bool(_kind_of(name)))


class TextArchives(Archives):
    """Its table has a row for each member that is text, which `TextFiles` then reads."""

    turn = 5
    version = Archives.version + TextFiles.version + 1

    def __init__(self) -> None:
        super().__init__(Archives().cfg)

    def table(self, store: Store, shards: Sequence[Entry], query: Query) -> SampleTable:
        extensions = {"", *SUFFIXES, *EXTENSIONS, *_DOUBTFUL_EXTENSIONS}
        kind = _TextKind(TEXT, extensions, _no_header)
        return super().table(store, shards, Query(query.subsets, query.sample, kind))

    def _is_sample(self, name: str, query: Query) -> bool:
        return format_of(name) in EXTENSIONS

    def _pick(self, files: FileColumn, names: list[str], query: Query) -> list[str]:
        rows = {name: row for row, name in enumerate(names)}

        def head_of(name: str) -> str:
            return _head_of(next(members_of(files, [rows[name]])).open(), name)

        texts = _once_each(names, {*_texts_among(names, query.sample, head_of)})
        return texts or [name for name in names if format_of(name) == ".json"]


def members_of(files: FileColumn, rows: Iterable[int]) -> Iterator[CorpusFile]:
    """They are fetched many at a time."""
    waiting = iter(rows)
    while True:
        batch, size = [], 0
        for row in waiting:
            batch.append(row)
            if (
                len(batch) == _MEMBERS_AT_ONCE
                or (size := size + (files.size(row) or 0)) > _BYTES_AT_ONCE
            ):
                break
        if not batch:
            return
        for row, data in zip(batch, files.read(batch), strict=True):
            if isinstance(data, Exception):
                raise files.explain(row, data)
            yield CorpusFile(files.address(row), len(data), partial(io.BytesIO, data))


def no_labels_in(address: str) -> DataError:
    return DataError(
        f"label_column is set, but {address} has no columns. Give CSV, JSON Lines or Parquet, or "
        "remove label_column."
    )


def _kind_of(path: str) -> str:
    """What its name says of whether it is text. Empty if it is none."""
    extension = extension_of(name := without_suffix(path.rpartition("/")[2]))
    if path.lower().endswith(".json"):
        return "json"
    if extension in EXTENSIONS:
        return "" if _NOTES.fullmatch(name) else "sure"
    if extension not in _DOUBTFUL_EXTENSIONS and not has_no_extension(name):
        may_be_text = is_split_word(extension[1:]) or _LANGUAGE.fullmatch(extension)
        return "split" if may_be_text and splits_in(name) else ""
    is_note = _DOUBTFUL_NOTES.fullmatch(name) and name.lower() not in SPLIT_OF_WORD
    return "" if is_note or is_aside(name) else "doubtful"


def _texts_among(
    paths: Sequence[str],
    column: ColumnRequest,
    head_of: Callable[[str], str],
    each: Mapper = map,
    claimed: Collection[str] = (),
) -> list[str]:
    """The raw text. `head_of` gives a file's first characters, or none if it is not text."""
    has_column = re.compile(rf'"{re.escape(column.name or TEXT)}"\s*:\s*(?:"|null)')

    def is_indented_record(head: str) -> bool:
        start = _INDENTED_OBJECT.match(head)
        return bool(start and re.search(f"\n{start[1]}{has_column.pattern}", head))

    def is_records(path: str) -> bool:
        """Other JSON describes the data."""
        head = head_of(path)
        if is_indented_record(head):
            return bool(head.partition("\n}")[2])
        return bool(has_column.search(head.partition("\n")[0] if head[:1] == "{" else head))

    def is_prose(path: str) -> bool:
        return bool(head := head_of(path)) and not head.startswith("#!")

    kinds = {path: _kind_of(path) for path in paths}
    texts = {path for path, kind in kinds.items() if kind == "sure"}
    texts -= _side_tables([p for p in paths if format_of(p) == ".json" and p in texts], is_records)
    for kind, test in (("json", is_records), ("doubtful", is_prose)):
        texts.update(filter_alike([path for path in paths if kinds[path] == kind], test, each))
    # Beside splits in a usual form, train.en is what they were made from.
    usual = [p for p in paths if p in texts or p in claimed or is_binarised(p) or is_archive(p)]
    by_split = [path for path in paths if kinds[path] == "split"]
    if by_split and not any(splits_in(path.rpartition("/")[2]) for path in usual):
        texts.update(filter_alike(by_split, is_prose, each))
    # Beside other text, one indented object has a document's details, and strings are classes.
    if rest := [path for path in paths if kinds[path] == "json" and path not in texts]:
        taken = [path for path in usual if kinds[path] == "json"]
        if not (texts or usual) or (taken and is_indented_record(head_of(taken[0]))):
            texts.update(filter_alike(rest, lambda path: is_indented_record(head_of(path)), each))
        if not (texts or usual):
            found = filter_alike(rest, lambda path: bool(_STRINGS.match(head_of(path))), each)
            texts.update([path for path in found if splits_in(path)] or found)
    return [path for path in paths if path in texts]


def _once_each(paths: Iterable[str], texts: Collection[str]) -> list[str]:
    """Those among `texts`. A file that is there unpacked is not read a second time."""
    twins = {path for path in texts if path != (plain := without_suffix(path)) and plain in texts}
    return [path for path in paths if path in texts and path not in twins]


def _side_tables(packed: Sequence[str], is_records: Callable[[str], bool]) -> set[str]:
    """Compressed JSON in a folder beside that of the documents, as Dolma's attributes are."""
    depth, folders = len(common_folders(packed)) if packed else 0, dict[str, list[str]]()
    for path in packed:
        name, *below = path.split("/")[depth:]
        folders.setdefault(name if below and not splits_in(f"{name}/") else "", []).append(path)
    if not 1 < len(folders) <= _MOST_SIDE_FOLDERS:
        return set()
    aside = [own for own in folders.values() if not is_records(own[0])]
    return {path for own in aside for path in own} if len(aside) < len(folders) else set()


def _head_of(file: BinaryIO, name: str) -> str:
    """Bytes that are not UTF-8 do not make it binary: reading it says which line has them."""
    try:
        data = unpacked(file, name).read(_HEAD_BYTES)
    except DataError:
        return "damaged"
    if format_of(name) == ".json":
        refuse_pointer(data, name)
    text = data.decode(json.detect_encoding(data), "replace")
    return "" if "\0" in text else text.strip()


def _is_spelt_out(entry: Entry) -> bool:
    name = entry.name.rpartition("/")[2]
    is_describing = _NOTES.fullmatch(name) or format_of(name) in (".bin", ".json")
    return not entry.is_folder and not is_describing


def _is_an_index(path: str, files: Mapping[str, Entry]) -> bool:
    stem = path.removesuffix(".idx")
    return stem != path and (f"{stem}.bin" in files or stem.rpartition("/")[2] in SPLIT_OF_WORD)


def _no_header(source: object) -> tuple[()]:
    return ()


def _read_records(
    file: BinaryIO, name: str, anchor: ColumnRequest, on_broken: OnBroken | None
) -> Iterator[Row]:
    table, wanted = table_reader(file, name, on_broken), anchor.name or TEXT
    if format_of(name) in _JSON:
        yield from (record for _, record in table.json_records())
    elif table.opening:
        named = next(filter(table.find_header, spellings(wanted)), wanted)
        for _, record in table.records(_header(table, named, "column")):
            yield {column: cell or None for column, cell in record.items()}


def _header(table: TableReader, wanted: str, key: str) -> Header:
    if re.fullmatch(r"[1-9][0-9]{0,5}", wanted):
        return table.numbered_header(int(wanted))
    return table.require_header(wanted, key)


def read_json_lines(
    file: BinaryIO, name: str, column: ColumnRequest, on_broken: OnBroken | None = None
) -> Iterator[str | None]:
    records = table_reader(file, name, on_broken).json_records()
    return (column.text_in(record, f"{name}:{number}") for number, record in records)


def read_csv(
    file: BinaryIO, name: str, column: ColumnRequest, on_broken: OnBroken | None = None
) -> Iterator[str]:
    """`column` has a name in the header, or a number from 1 for a table with no header."""
    table, wanted = table_reader(file, name, on_broken), column.name or TEXT
    if table.opening:
        header = _header(table, wanted, column.key)
        (place,) = header.places(wanted)
        for _, cells in table.rows(header):
            yield cells[place]
