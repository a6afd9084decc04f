"""The list that `exclude` takes and `taskdata check` writes: JSON Lines, below a version."""

from __future__ import annotations

import json
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.config.groups import StorageConfig
from taskdata.encodings import read_lines
from taskdata.errors import DataError, suggest, summarise
from taskdata.loading.dataset import Dataset
from taskdata.storage.store import open_storage

logger = logging.getLogger(__name__)

FORMAT, VERSION = "taskdata-exclude", 1
HEADING = json.dumps({"format": FORMAT, "version": VERSION})
_LONGEST_LINE = 1 << 20
_TYPES = {"split": str, "name": str, "id": int, "copy": list, "data": str, "why": str}


class Entry(NamedTuple):
    """One sample, by its `name` if it has one. Else by its `id` in the data with this digest."""

    split: str | None = None
    name: str | None = None
    #: Beside a name, only where to look first.
    id: int | None = None
    #: [k, n] for the kth of n samples that have one name.
    copy: list[int] | None = None
    data: str | None = None
    why: str | None = None


def list_text(entries: Iterable[Entry]) -> str:
    given = ({k: v for k, v in entry._asdict().items() if v is not None} for entry in entries)
    return "".join(f"{line}\n" for line in (HEADING, *map(json.dumps, given)))


def read_list(address: str, settings: StorageConfig | None) -> dict[int, Entry]:
    """The entries, by their lines."""
    store = open_storage(address, settings)
    try:
        with store.open(store.root) as file:
            lines = enumerate(read_lines(file, store.root, _LONGEST_LINE), 1)
            return dict(_parse(((n, line) for n, line in lines if line.strip()), store.root))
    except OSError as error:
        raise DataError(f"{store.root}: {summarise(error)}. Check exclude.") from None


def entries_for(dataset: Dataset, split: str, reasons: Mapping[int, str]) -> list[Entry]:
    """The entries that leave out these ids."""
    names = {index: dataset.sample_name(index) for index in sorted(reasons)}
    if None in names.values():
        data = _digest(dataset)
        return [Entry(split, id=index, data=data, why=reasons[index]) for index in names]
    holders, entries = _holders(dataset, names.values()), []
    for index, name in names.items():
        own = holders[name]
        copy = [own.index(index) + 1, len(own)] if len(own) > 1 else None
        entries.append(Entry(split, name, index, copy, why=reasons[index]))
    return entries


def find_excluded(
    dataset: Dataset, entries: Mapping[int, Entry], split: str, address: str
) -> dict[int, Entry]:
    """The entry of each id that is left out. It warns of those that match nothing."""
    own = {line: entry for line, entry in entries.items() if entry.split in (None, split)}
    _warn_of_misspelt_split(entries, split, address)
    ids = _ids(dataset)
    data = _digest(dataset) if any(entry.data for entry in own.values()) else None

    def is_at_its_id(entry: Entry) -> bool:
        if entry.id is None or entry.copy or not 0 <= entry.id <= ids[-1]:
            return False
        if entry.name is None:
            return entry.data in (None, data)
        return dataset.sample_name(entry.id) == entry.name

    matches = {line: [entry.id or 0] for line, entry in own.items() if is_at_its_id(entry)}
    moved = {line: e for line, e in own.items() if line not in matches and e.name is not None}
    holders = _holders(dataset, (entry.name for entry in moved.values()))
    for line, entry in moved.items():
        found = holders[entry.name]
        if entry.copy:
            found = found[entry.copy[0] - 1 :][:1] if len(found) == entry.copy[1] else []
        matches[line] = list(found)
    candidates = np.array([index for found in matches.values() for index in found], np.int64)
    in_split = set(candidates[np.isin(candidates, ids)].tolist() if len(candidates) else ())
    excluded = {i: own[line] for line, found in matches.items() for i in found if i in in_split}
    if stale := [line for line in own if in_split.isdisjoint(matches.get(line, ()))]:
        first = own[stale[0]]
        logger.warning(
            '%s: %d of %d entries match nothing in "%s", such as line %d (%s). If the data has '
            'changed, "taskdata check" writes the list anew',
            *(address, len(stale), len(own), split, stale[0]),
            f"id {first.id}" if first.name is None else json.dumps(first.name),
        )
    return excluded


def _warn_of_misspelt_split(entries: Mapping[int, Entry], split: str, address: str) -> None:
    """Such an entry would be taken for another split's, and so never be found to match nothing."""
    for given in sorted({entry.split for entry in entries.values() if entry.split is not None}):
        plain, own = unicodedata.normalize("NFKC", given).casefold().strip(" ."), split.casefold()
        if given != split and (own.startswith(plain) or plain.startswith(own)):
            line = next(line for line, entry in entries.items() if entry.split == given)
            logger.warning(
                '%s:%d: the split %s is not "%s", so its entries leave out nothing there',
                *(address, line, json.dumps(given), split),
            )


def _ids(dataset: Dataset) -> np.ndarray:
    return np.arange(len(dataset), dtype=np.uint32) if dataset.ids is None else dataset.ids


def _digest(dataset: Dataset) -> str:
    """Stays the same for as long as an id means the same sample."""
    sizes = str(len(dataset)) if dataset.sizes is None else dataset.sizes.astype("<i8")
    return keys.digest(dataset.fingerprint(), sizes)


def _holders(dataset: Dataset, names: Iterable[str | None]) -> dict[str | None, list[int]]:
    holders: dict[str | None, list[int]] = {name: [] for name in names}
    for index in map(int, _ids(dataset)) if holders else ():
        if (name := dataset.sample_name(index)) in holders:
            holders[name].append(index)
    return holders


def _parse(lines: Iterator[tuple[int, str]], address: str) -> Iterator[tuple[int, Entry]]:
    heading = _object(next(lines, (0, ""))[1]) or {}
    if heading.get("format") != FORMAT:
        raise DataError(
            f'{address} is not an exclude list. "taskdata check" writes one. By hand, start with '
            f'the line {HEADING}, and add lines such as {{"name": "a/b.wav"}}.'
        )
    if heading.get("version") != VERSION:
        raise DataError(
            f"{address} has version {json.dumps(heading.get('version'))[:20]}, and this taskdata "
            f'reads version {VERSION}. Upgrade it, or write the list anew with "taskdata check".'
        )
    for number, line in lines:
        record = _object(line)
        for key in (record or {}).keys() - _TYPES.keys():
            raise DataError(f'{address}:{number}: no key is "{key[:40]}". {suggest(key, _TYPES)}')
        if record is None or not _is_entry(record):
            raise DataError(
                f'{address}:{number}: expected an entry such as {{"name": "a/b.wav"}} or '
                f'{{"id": 7}}, found {line[:80]!r}. Mend the line.'
            )
        yield number, Entry(**record)


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        return None
    if not isinstance(value, dict):
        return None
    # A list that has been through a data frame has nulls for gaps, and 7.0 for 7.
    return {
        key: int(own) if isinstance(own, float) and own.is_integer() else own
        for key, own in value.items()
        if own is not None
    }


def _is_entry(record: Mapping[str, Any]) -> bool:
    if any(type(value) is not _TYPES[key] for key, value in record.items()):
        return False
    copy: Sequence[Any] = record.get("copy", [1, 1])
    is_copy = list(map(type, copy)) == [int, int] and 1 <= copy[0] <= copy[1]
    return is_copy and ("name" in record or "id" in record)
