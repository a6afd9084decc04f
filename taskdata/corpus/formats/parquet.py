"""Samples in Parquet files, as Hugging Face's `datasets` writes them: a file's bytes in each row.

Parquet is compressed a page at a time, so a row is read with its whole row group.
"""

from __future__ import annotations

import io
import itertools
import json
import logging
import threading
import weakref
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from taskdata.corpus.file_index import FileKind, inspect, inspection_columns
from taskdata.corpus.shards import Scan, ShardedList
from taskdata.errors import DataError, OutageError, TaskdataError, import_extra, suggest, summarise
from taskdata.storage.base import Entry, Span
from taskdata.storage.caches import CacheBlock
from taskdata.storage.retries import is_outage
from taskdata.storage.store import Store
from taskdata.system.git_lfs import refuse_pointer_file
from taskdata.system.threads import in_threads

logger = logging.getLogger(__name__)

MAX_ROW_GROUP_BYTES = 1 << 32
HELD_BYTES = 1 << 29
_LISTS_HELD_IN_FULL = 4
_all_held: weakref.WeakKeyDictionary[_HeldGroups, None] = weakref.WeakKeyDictionary()
_all_held_lock = threading.Lock()
_GROUPS_AT_ONCE = 8
_BATCH_BYTES, _BATCH_ROWS = 1 << 26, 256


@contextmanager
def open_table(store: Store, shard: Entry) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "parquet", shard.name)
    from pyarrow import ArrowException, ArrowNotImplementedError

    with store.open_entry(shard, least=0) as file:
        refuse_pointer_file(file, shard.size, shard.name)
        try:
            table = parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            yield table
        except (ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, (FileNotFoundError, TaskdataError)):
                raise
            cause = summarise(error).splitlines()[0].rstrip(".")
            if is_outage(error):
                raise OutageError(f"{shard.name}: {cause}. It may be sound: run again.") from None
            if isinstance(error, ArrowNotImplementedError):
                raise DataError(
                    f"{shard.name}: this pyarrow cannot read it ({cause}). Upgrade pyarrow, or "
                    "write the file again with its defaults."
                ) from None
            raise DataError(
                f"{shard.name} is no whole Parquet file: {cause}. Copy it again."
            ) from None


def read_group(table: Any, group: int, columns: Sequence[str], address: str) -> Iterator[Any]:
    """In batches of rows, since an Arrow array of files holds at most 2 GiB."""
    from pyarrow import ArrowCapacityError, ArrowNotImplementedError

    def require_within_limit(size: int) -> None:
        if size > MAX_ROW_GROUP_BYTES:
            raise DataError(
                f"{address} has a row group of {size:,} bytes, and the limit is 4 GiB. "
                "Write it again with a smaller row_group_size."
            )

    facts = table.metadata.row_group(group)
    require_within_limit(facts.total_byte_size)
    usual = _BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1)
    rows_given = size = 0
    # A few rows may have most of the bytes, and a value that repeats is stored only once.
    for count in (min(max(usual, 1), _BATCH_ROWS), 1):
        try:
            batches = table.iter_batches(count, [group], list(columns), use_threads=False)
            for rows in itertools.islice(batches, rows_given, None):
                require_within_limit(size := size + rows.nbytes)
                rows_given += len(rows)
                yield rows
            return
        except (ArrowCapacityError, ArrowNotImplementedError):
            if count == 1:
                raise


def pick_column(
    address: str,
    names: Sequence[str],
    fitting: Sequence[str],
    chosen: str | None,
    usual: str,
    key: str,
) -> str:
    if chosen is None and (usual in fitting or len(fitting) == 1):
        return usual if usual in fitting else fitting[0]
    if chosen not in fitting:
        fault = f'has no {usual} in a column "{chosen}"' if chosen else f"has no one {usual} column"
        raise DataError(f"{address} {fault}. Set {key}. {suggest(chosen or '', fitting or names)}")
    return str(chosen)


class ParquetList(ShardedList):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held = _HeldGroups()

    @staticmethod
    def scan(store: Store, shard: Entry, kind: FileKind, columns: tuple[str | None, ...]) -> Scan:
        names: list[str] = []
        labels: list[Any] = []
        inspected, places, only_paths = [], [], 0
        with open_table(store, shard) as table:
            schema = table.schema_arrow
            fitting = [field.name for field in schema if _holds_files(field.type)]
            column = pick_column(shard.name, schema.names, fitting, columns[0], kind.name, "column")
            label = columns[1] or ("label" if "label" in schema.names else None)
            if label and label not in schema.names:
                raise DataError(
                    f'{shard.name} has no label_column "{label}". {suggest(label, schema.names)}'
                )
            for group in range(table.num_row_groups):
                offset = 0
                for data, path, own in _rows_of(table, group, column, label, shard.name):
                    labels.append(own)
                    address, opener = f"{shard.name}[{len(names)}]", partial(io.BytesIO, data)
                    inspected.append(inspect(kind, address, len(data), opener))
                    places.append((len(names), group, offset, zlib.crc32(data), bool(path)))
                    only_paths += bool(path and not data)
                    names.append(path or f"{shard.name.rpartition('/')[2]}[{len(names)}]")
                    offset += len(data)
        if names and only_paths == len(names):
            raise _only_paths(shard, names[0])
        where = np.array(places, np.int64).reshape(-1, 5).T
        arrays = {
            **inspection_columns(inspected),
            **dict(zip(("row", "group", "offset", "content", "has_path"), where, strict=True)),
        }
        facts = {"column": column, "class_names": class_names_in(schema, label)}
        return Scan(names, arrays, [None if v is None else str(v) for v in labels], facts=facts)

    def address(self, number: int) -> str:
        return f"{self.shard_of(number).name}[row {self.index['row'][number]}]"

    def cells_of(self, column: str) -> Iterator[str]:
        """For each row of each shard."""
        for shard in self.shards:
            with open_table(self.store, shard) as table:
                if column not in table.schema_arrow.names:
                    raise DataError(f'{shard.name} lacks the column "{column}". Add it.')
                yield from map(str, table.read([column], use_threads=False)[0].to_pylist())

    def side_keys(self) -> np.ndarray:
        """A row's number moves, and many rows may have one path. Those go by their content."""
        by_name = super().side_keys()
        names = Counter(self.names())
        is_unique = np.fromiter((names[name] == 1 for name in self.names()), bool, len(self))
        has_name = is_unique & self.index["has_path"].astype(bool)
        return np.where(has_name, by_name, self.index["content"].astype(np.uint64))

    def _read(self, numbers: Sequence[int]) -> Sequence[bytes | Exception]:
        threads = min(_GROUPS_AT_ONCE, len(numbers)) if self.store.is_remote else 1
        return list(in_threads(self._read_one, numbers, threads))

    def _read_one(self, number: int) -> bytes | Exception:
        store, shard, column = self.store, self.shard_of(number), self.index.facts["column"]
        group, start, size = (
            int(self.index[name][number]) for name in ("group", "offset", "bytes")
        )
        span = Span(shard.name)
        piece = CacheBlock(store.cache_key(span, store.version(shard), column, group), span, True)

        def fetch(spans: Sequence[Span]) -> list[bytes | Exception]:
            try:
                with open_table(store, shard) as table:
                    files = io.BytesIO()
                    for data, _, _ in _rows_of(table, group, column, None, shard.name):
                        files.write(data)
            except OSError as error:
                raise self.lost_shard(number, error) from None
            return [files.getvalue()]

        def is_sound(_: int, data: bytes) -> bool:
            return self._is_as_indexed(number, data)

        try:
            if store.caches.disk:
                return store.caches.read([(piece, start, size)], fetch, is_sound)[0]
            whole = self._held.get(
                piece.key, lambda: store.caches.read([(piece, 0, None)], fetch)[0]
            )
        except DataError as error:
            if type(error) is not DataError:
                raise
            return error
        if self._held.is_thrashing() and self.run_length == 1:
            logger.warning(
                "%s: each sample costs its whole row group. Set storage.disk_cache, or the "
                "sub-task's sampler to block",
                store.root,
            )
        return whole[start : start + size]


class _HeldGroups:
    """The row groups read last. Threads that want the same one read it once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: OrderedDict[str, tuple[threading.Lock, list[bytes]]] = OrderedDict()
        self._bytes = self._hits = self._evictions = 0
        self._has_told = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _HeldGroups, ()

    def get(self, key: str, read: Any) -> bytes:
        with self._lock:
            lock, value = self._groups.setdefault(key, (threading.Lock(), []))
            self._groups.move_to_end(key)
        with lock:
            if value:
                self._hits += 1
                return value[0]
            data = read()
            with self._lock:
                value.append(data)
                self._bytes = sum(len(held[0]) for _, held in self._groups.values() if held)
                while self._bytes > HELD_BYTES and len(self._groups) > 2:
                    self._bytes -= sum(map(len, self._groups.popitem(last=False)[1][1]))
                    self._evictions += 1
        self._make_room()
        return data

    def _make_room(self) -> None:
        """Empties the lists that read longest ago, or memory would grow with their number."""
        with _all_held_lock:
            _all_held.pop(self, None)
            _all_held[self] = None
            lists = list(_all_held)
            excess = sum(own._bytes for own in lists) - _LISTS_HELD_IN_FULL * HELD_BYTES
            for other in lists[:-_LISTS_HELD_IN_FULL]:
                if excess > 0:
                    with other._lock:
                        excess -= other._bytes
                        other._evictions += len(other._groups)
                        other._groups.clear()
                        other._bytes = 0
                    del _all_held[other]

    def is_thrashing(self) -> bool:
        """True once, when more groups have been thrown out than were found here."""
        tells = not self._has_told and self._evictions > max(self._hits, 16)
        self._has_told |= tells
        return tells


def has_files(store: Store, shard: Entry) -> bool:
    """False for a table that only describes files. One of only their paths is refused."""
    with open_table(store, shard) as table:
        fitting = [field.name for field in table.schema_arrow if _holds_files(field.type)]
        if len(fitting) == 1 and table.num_row_groups:
            rows = next(table.iter_batches(1, columns=fitting, use_threads=False), None)
            if rows and (first := next(_files_in(rows[0])))[1] and not first[0]:
                raise _only_paths(shard, first[1])
    return bool(fitting)


def _only_paths(shard: Entry, example: str) -> DataError:
    return DataError(
        f"{shard.name} holds only the paths of its files, such as {example}, and such a table is "
        "not read yet. Point data at the files, with their labels in a manifest."
    )


def _holds_files(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind)


def _rows_of(
    table: Any, group: int, column: str, label: str | None, address: str
) -> Iterator[tuple[bytes, str | None, Any]]:
    """Each row's file, path and label."""
    for rows in read_group(table, group, [column, *filter(None, [label])], address):
        labels = rows[label].to_pylist() if label else [None] * len(rows)
        for (data, path), own in zip(_files_in(rows[column]), labels, strict=True):
            yield data, path, own


def _files_in(column: Any) -> Iterator[tuple[bytes, str | None]]:
    """A row without bytes is an empty file, and so a broken sample."""
    for value in column.to_pylist():
        cell = value if isinstance(value, dict) else {"bytes": value}
        yield cell["bytes"] or b"", (cell.get("path") or "").rpartition("/")[2]


def class_names_in(schema: Any, label: str | None) -> list[str]:
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[label]["names"]))
    return []
