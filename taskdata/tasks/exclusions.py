"""The list that `exclude` takes and `taskdata check` writes: JSON Lines, below a version."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.addresses import redact_text
from taskdata.config.groups import StorageConfig
from taskdata.corpus.splits.names import HELD_OUT, TRAIN
from taskdata.errors import DataError, reading, suggest
from taskdata.loading.dataset import Dataset, id_count, ids_of
from taskdata.storage.store import open_storage
from taskdata.system.text import MAX_MANIFEST_LINE_CHARACTERS, read_lines

FORMAT, VERSION = "taskdata-exclude", 1
HEADING = json.dumps({"format": FORMAT, "version": VERSION})
_TYPES = {"split": str, "name": str, "id": int, "copy": list, "data": str, "why": str}


class Exclusion(NamedTuple):
    """One sample, by its `name` if it has one. Else by its `id` in the data with this digest."""

    split: str | None = None
    name: str | None = None
    #: Beside a name, only where to look first.
    id: int | None = None
    #: [k, n] for the kth of n samples that have one name.
    copy: list[int] | None = None
    data: str | None = None
    why: str | None = None


def list_text(entries: Iterable[Exclusion]) -> str:
    given = ({k: v for k, v in entry._asdict().items() if v is not None} for entry in entries)
    return "".join(f"{line}\n" for line in (HEADING, *map(json.dumps, given)))


def read_list(address: str, settings: StorageConfig | None) -> dict[int, Exclusion]:
    """The entries, by their lines."""
    store = open_storage(address, settings)
    with reading(store.root, "Check exclude"), store.open(store.root) as file:
        lines = enumerate(read_lines(file, store.root, MAX_MANIFEST_LINE_CHARACTERS), 1)
        return dict(_parse(((n, line) for n, line in lines if line.strip()), store.root))


def entries_for(dataset: Dataset, split: str, reasons: Mapping[int, str]) -> list[Exclusion]:
    """The entries that leave out these ids."""
    names = {index: dataset.sample_name(index) for index in sorted(reasons)}
    if None in names.values():
        data = _digest(dataset)
        return [Exclusion(split, id=index, data=data, why=reasons[index]) for index in names]
    by_name, entries = _ids_by_name(dataset, names.values()), []
    for index, name in names.items():
        copies = by_name[name]
        copy = [copies.index(index) + 1, len(copies)] if len(copies) > 1 else None
        entries.append(Exclusion(split, name, index, copy, why=reasons[index]))
    return entries


class Matches(NamedTuple):
    #: The entry of each id that is left out.
    excluded: dict[int, Exclusion]
    #: By line, what is wrong with each entry that leaves out nothing in any split.
    stale: dict[int, str]


def match_entries(
    dataset: Dataset,
    entries: Mapping[int, Exclusion],
    split: str,
    run_splits: Collection[str],
    load: Callable[[str], Dataset | None],
) -> Matches:
    """`load` gives another split of the data, if there is one. Few lists need it."""
    load, stale = functools.cache(load), {}
    aliases = {None, split, *split.split(",")}
    known = dict.fromkeys([split, *run_splits, TRAIN, *HELD_OUT])
    for given in dict.fromkeys(entry.split for entry in entries.values()):
        if given is None or given in aliases or given in known:
            continue
        other = None if _plain(given) in {"", *map(_plain, known)} else load(given)
        if other is None:
            cause = f"there is no split {json.dumps(given)[:80]}. {suggest(_plain(given), known)}"
            stale.update({line: cause for line, entry in entries.items() if entry.split == given})
        elif _is_same(dataset, other):
            aliases.add(given)  # As "dev" may be "valid".
        else:
            known[given] = None
    here = {line: entry for line, entry in entries.items() if entry.split in aliases}
    matches = _matches(dataset, here)
    excluded = {index: here[line] for line, found in matches.items() for index in found}

    left = _without_set_aside(dataset, {line: here[line] for line in here if line not in matches})
    for name in known:
        is_shared_out = dataset.ids is not None and any(e.split for e in left.values())
        is_wanted = is_shared_out or any(entry.split is None for entry in left.values())
        if name != split and is_wanted and (other := load(name)) is not None:
            is_other_side = dataset.fingerprint() == other.fingerprint() != ""
            sought = {line: e for line, e in left.items() if e.split is None or is_other_side}
            missing = _without_set_aside(other, sought).keys() - _matches(other, sought)
            left = {line: e for line, e in left.items() if line not in sought or line in missing}
    for line, entry in left.items():
        sample = f"id {entry.id}" if entry.name is None else json.dumps(entry.name)
        place = "any split" if entry.split is None else f'"{split}"'
        stale[line] = f"{sample} matches nothing in {place}."
    return Matches(excluded, dict(sorted(stale.items())))


def _matches(dataset: Dataset, entries: Mapping[int, Exclusion]) -> dict[int, list[int]]:
    """By line, the split's ids that an entry names, if there are any."""
    ids = ids_of(dataset)
    data = _digest(dataset) if any(entry.data for entry in entries.values()) else None

    def is_at_its_id(entry: Exclusion) -> bool:
        if entry.id is None or entry.copy or not 0 <= entry.id <= int(ids[-1]):
            return False
        if ids[ids.searchsorted(ids.dtype.type(entry.id))] != entry.id:
            return False
        if entry.name is None:
            return entry.data in (None, data)
        return dataset.sample_name(entry.id) == entry.name

    matches = {line: [entry.id or 0] for line, entry in entries.items() if is_at_its_id(entry)}
    moved = {line: e for line, e in entries.items() if line not in matches and e.name is not None}
    by_name = _ids_by_name(dataset, (entry.name for entry in moved.values()))
    for line, entry in moved.items():
        found = by_name[entry.name]
        if entry.copy:
            found = found[entry.copy[0] - 1 :][:1] if len(found) == entry.copy[1] else []
        if found:
            matches[line] = found
    return matches


def _without_set_aside(dataset: Dataset, entries: Mapping[int, Exclusion]) -> dict[int, Exclusion]:
    """Without the entries for samples that a filter or `valid_fraction` keeps from the split."""
    if dataset.ids is None or not entries:
        return dict(entries)
    outside = set(np.setdiff1d(np.arange(id_count(dataset)), dataset.ids).tolist())
    names, data = set(map(dataset.sample_name, outside)), _digest(dataset)

    def is_outside(entry: Exclusion) -> bool:
        if entry.name is None:
            return entry.id in outside and entry.data in (None, data)
        return entry.name in names

    return {line: entry for line, entry in entries.items() if not is_outside(entry)}


def _is_same(dataset: Dataset, other: Dataset) -> bool:
    ids = ids_of(dataset)
    return (
        dataset.fingerprint() == other.fingerprint() != ""
        and np.array_equal(ids, ids_of(other))
        and dataset.address(int(ids[0])) == other.address(int(ids[0]))
    )


def _plain(split: str) -> str:
    return re.sub(r"^\W+|\W+$", "", unicodedata.normalize("NFKC", split[:200]).casefold())


def _digest(dataset: Dataset) -> str:
    """Stays the same for as long as an id means the same sample."""
    sizes = str(len(dataset)) if dataset.sizes is None else dataset.sizes.astype("<i8")
    return keys.digest(dataset.fingerprint(), sizes)


def _ids_by_name(dataset: Dataset, names: Iterable[str | None]) -> dict[str | None, list[int]]:
    by_name: dict[str | None, list[int]] = {name: [] for name in names}
    for index in map(int, ids_of(dataset)) if by_name else ():
        if (name := dataset.sample_name(index)) in by_name:
            by_name[name].append(index)
    return by_name


def _parse(lines: Iterator[tuple[int, str]], address: str) -> Iterator[tuple[int, Exclusion]]:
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
                f'{{"id": 7}}, found {redact_text(line)[:80]!r}. Mend the line.'
            )
        yield number, Exclusion(**record)


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        return None
    if not isinstance(value, dict):
        return None
    # A list that has been through a data frame has nulls for gaps, and 7.0 for 7.
    return {
        key: int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        for key, cell in value.items()
        if cell is not None
    }


def _is_entry(record: Mapping[str, Any]) -> bool:
    if any(type(value) is not _TYPES[key] for key, value in record.items()):
        return False
    copy: Sequence[Any] = record.get("copy", [1, 1])
    is_copy = list(map(type, copy)) == [int, int] and 1 <= copy[0] <= copy[1]
    return is_copy and ("name" in record or "id" in record)
