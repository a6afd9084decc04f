"""Raw text in zip, tar and Parquet files."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from taskdata.modalities.splits import CorpusConfig, Split, shards_of_split, split_among
from taskdata.modalities.text.records import LABEL_KEY
from taskdata.modalities.text.sources import EXTENSIONS, TextReader, format_of, texts_among
from taskdata.storage.addresses import extension_of
from taskdata.storage.archives import ArchiveList
from taskdata.storage.base import Entry
from taskdata.storage.file_index import FileKind, unreadable
from taskdata.storage.parquet import open_table, pick_column, read_group
from taskdata.storage.patterns import find_shards
from taskdata.storage.store import Store

# A .json file beside shards only describes them.
_LOOSE = {".idx", ".gz", *EXTENSIONS} - {".json"}
_LABEL_TYPES = ("int", "uint", "float", "double", "bool", "dictionary")
_MEMBERS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 24


@dataclass(frozen=True)
class PackedSplit(Split):
    shards: Sequence[Entry] = ()
    #: The folder or file in the archives that holds the split, unless all of them do.
    part: str | None = None


def packed(where: Split) -> Split:
    """`where`, with its shards if it is a folder of them."""
    shards = find_shards(where.storage, where.address, _LOOSE) if where.is_folder else []
    return PackedSplit(**vars(where), shards=shards) if shards else where


def find_packed(cfg: CorpusConfig, split: str, store: Store) -> PackedSplit | None:
    """None unless the data itself is shards."""
    if not (shards := find_shards(store, store.root, _LOOSE)):
        return None
    if named := shards_of_split(cfg, split, store, shards):
        return PackedSplit(**vars(named[1]), shards=named[0])
    names = [] if _is_parquet(shards) else _members(store, shards).names()
    parts = {_part_of(name) for name in names}
    part, where = split_among(cfg, split, store, parts if cfg.train_split in parts else ())
    return PackedSplit(**vars(where), shards=shards, part=part)


class PackedText:
    """Files in order of archive and path, or rows in order of table and row."""

    def __init__(self, where: PackedSplit, reader: TextReader) -> None:
        self._where, self._reader, store = where, reader, where.storage
        self.address = where.address
        self.size = sum(shard.size for shard in where.shards)
        self.identity: list[object] = [where.part, reader]
        self.identity += ((store.identity(s.name), store.version(s)) for s in where.shards)
        self.has_columns = _is_parquet(where.shards)
        if not self.has_columns:
            self._files = files = _members(store, where.shards)
            own = [
                (n, name)
                for n, name in enumerate(files.names())
                if where.part in (None, _part_of(name))
            ]
            texts = set(texts_among([name for _, name in own]))
            self._numbers = [number for number, name in own if name in texts]
            self.has_columns = any(format_of(name) != ".txt" for name in texts)

    def lines(self) -> Iterator[str]:
        if _is_parquet(self._where.shards):
            for shard in self._where.shards:
                yield from self._reader.of_records(self._column_of(shard))
            return
        for numbers in self._in_lots():
            for number, data in zip(numbers, self._files.read(numbers), strict=True):
                if isinstance(data, Exception):
                    raise unreadable(self._files.address(number), data)
                yield from self._reader.of_file(io.BytesIO(data), self._files.address(number))

    def _in_lots(self) -> Iterator[list[int]]:
        lot, size = [], 0
        for number in self._numbers:
            lot.append(number)
            size += self._files.size(number) or 0
            if len(lot) == _MEMBERS_AT_ONCE or size > _BYTES_AT_ONCE:
                yield lot
                lot, size = [], 0
        yield from filter(None, [lot])

    def _column_of(self, shard: Entry) -> Iterator[str]:
        with open_table(self._where.storage, shard) as table:
            schema, (chosen, _, key) = table.schema_arrow, self._reader
            usual = "label" if key == LABEL_KEY else "text"
            fitting = [
                field.name
                for field in schema
                if str(field.type).endswith(("string", "string_view"))
                or (key == LABEL_KEY and str(field.type).startswith(_LABEL_TYPES))
            ]
            column = pick_column(shard.name, schema.names, fitting, chosen, usual, key)
            for group in range(table.num_row_groups):
                for chunk in read_group(table, group, [column], shard.name).to_batches(1024):
                    yield from ("" if own is None else str(own) for own in chunk[0].to_pylist())


def _is_parquet(shards: Sequence[Entry]) -> bool:
    return extension_of(shards[0].name) == ".parquet"


def _members(store: Store, shards: Sequence[Entry]) -> ArchiveList:
    return ArchiveList.of(store, shards, FileKind("text", {".gz", *EXTENSIONS}, _no_header), ())


def _no_header(source: str | BinaryIO) -> tuple[()]:
    return ()


def _part_of(name: str) -> str:
    """Both train/a.txt and train.txt are in the part "train"."""
    return name.partition("/")[0] if "/" in name else name.partition(".")[0]
