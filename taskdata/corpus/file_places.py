"""Where the bytes of a column's files are, what the files are called, and parts of a column."""

from __future__ import annotations

import copy
import math
import os
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from taskdata import keys
from taskdata.addresses import below, is_absolute, public
from taskdata.corpus.arrays import taken
from taskdata.corpus.columns import Contents, Strings, contents_of
from taskdata.corpus.file_cells import Reference, pack_files
from taskdata.corpus.index import Index, cached_index
from taskdata.storage.base import Entry, Span
from taskdata.storage.store import Store
from taskdata.system.memory import in_pieces, pieces

_Column = TypeVar("_Column", bound="FilePlaces")


class FilePlaces:
    """Files below `root`, or else inside `containers`, which are named by their addresses.

    A format may probe only some files. Then `probed_rows` says which, and only those have `bytes`,
    `checksums` and `stamps`. A local one of the others is known by `indexed_at`.
    """

    #: The folder of a split, such as "train/", which is no part of its samples' names.
    split_folder = ""

    def __init__(
        self, store: Store, root: str, index: Index, name: str, containers: Sequence[Entry] = ()
    ) -> None:
        self.store, self.root, self.index, self.containers = store, root, index, containers
        self.column_name = name

    def __getstate__(self) -> dict[str, Any]:
        """Without what is mapped or can be asked again."""
        kind = type(self)
        cached = {n for n in vars(self) if isinstance(getattr(kind, n, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.index, self.column_name)

    @cached_property
    def paths(self) -> Strings:
        return Strings(self.contents)

    def __len__(self) -> int:
        return len(self.paths)

    def take(self: _Column, identity: Sequence[object], rows: np.ndarray) -> _Column:
        """These rows, in this order. `identity` changes when they do."""

        def changes() -> Contents:
            contents = self.contents
            arrays = {k for k, value in contents.items() if isinstance(value, np.ndarray)}
            of_probed = self._probed_among(rows) if "probed_rows" in contents else {}
            by_row = arrays - of_probed.keys() - {"text"}
            return {name: taken(contents[name], rows) for name in by_row} | of_probed

        return self._derived("part", identity, changes)

    def _probed_among(self, rows: np.ndarray) -> Contents:
        contents = self.contents
        probed = np.flatnonzero(np.isin(rows, contents["probed_rows"]))
        places = contents["probed_rows"].searchsorted(rows[probed])
        missing = np.flatnonzero(np.isin(rows, contents.get("missing", ()))).tolist()
        return {
            **{name: contents[name][places] for name in ("bytes", "checksums", "stamps")},
            "probed_rows": probed,
            "missing": missing,
            "fingerprint": keys.digest(contents["fingerprint"], rows.astype("<i8")),
            "signed_fingerprint": None,
        }

    def with_times(
        self: _Column,
        identity: Sequence[object],
        seconds: np.ndarray,
        channels: np.ndarray | None = None,
    ) -> _Column:
        """These whole files as segments. `identity` changes when the times or channels do.

        `seconds` has each row's start and duration, which is inf for "to the end". `channels` has
        a bit for each channel to mix, or 0 for all of them.
        """
        times = {}  # A table of whole files stores neither, and so keeps its fingerprint.
        if any((piece != (0, math.inf)).any() for piece in pieces(seconds)):
            times["seconds"] = seconds
        if channels is not None and any(map(np.any, pieces(channels))):
            times["channels"] = channels
        if not times:
            return self

        def changes() -> Contents:
            # Where not all files were probed, `pack_files` keeps this fingerprint.
            parts = map(in_pieces, times.values())
            fingerprint = keys.digest(self.contents["fingerprint"], *parts)
            return {**times, "fingerprint": fingerprint, "signed_fingerprint": None}

        return self._derived("segments", identity, changes)

    def _derived(
        self: _Column, kind: str, identity: Sequence[object], changes: Callable[[], Contents]
    ) -> _Column:
        def build(draft: Path) -> Contents:
            packed = pack_files(self.column_name, self.contents | changes())
            made_from = [str(self.index.folder), *self.index.facts.get("made_from", [])]
            return {**packed, "made_from": made_from}

        part = copy.copy(self)
        part.index = cached_index(kind, [self.index.folder, self.column_name, *identity], build)
        return part

    # Where a file is.

    def cell(self, row: int) -> Reference:
        contents = self.contents
        start, duration = contents["seconds"][row].tolist() if "seconds" in contents else (0, None)
        mask = contents["channels"].item(row) if "channels" in contents else 0
        channels = tuple(n for n in range(mask.bit_length()) if mask >> n & 1) or None
        duration = None if duration == math.inf else duration
        return Reference(*self.span(row)[:3], start, duration, channels)

    @property
    def has_segments(self) -> bool:
        return "seconds" in self.contents or "channels" in self.contents

    def segment_name(self, row: int) -> str:
        """What follows a file's address or name, as in a.wav[1.5s-4s, channel 1]."""
        if not self.has_segments:
            return ""
        *_, start, duration, channels = self.cell(row)
        end = "end" if duration is None else _as_time(start + duration)
        parts = [f"{_as_time(start)}-{end}"] if start or duration is not None else []
        parts += [f"channel {'+'.join(map(str, channels))}"] if channels else []
        return f"[{', '.join(parts)}]" if parts else ""

    def span(self, row: int) -> Span:
        contents = self.contents
        file = self._container(row).name if self.containers else below(self.root, self.paths[row])
        if "length" not in contents or (length := contents["length"].item(row)) < 0:
            return Span(file, 0, None, self.size(row))
        return Span(file, contents["start"].item(row), length, length)

    def size(self, row: int) -> int | None:
        return None if "probed_rows" in self.contents else self.contents["bytes"].item(row)

    def local_path(self, row: int) -> str | None:
        if self.containers or (span := self.span(row)).length is not None:
            return None
        return self.store.local_path(span.address)

    def address(self, row: int) -> str:
        """Where a person would find the file."""
        address, start, length, *_ = self.span(row)
        return public(address) + ("" if length is None else f":{start}:{length}")

    def sample_name(self, row: int) -> str:
        """What tells a file from the others, wherever the data is."""
        if is_absolute(self.paths[row]):
            return self.address(row).removeprefix(f"{self.root.rstrip('/')}/")
        return self._name(row)

    def side_keys(self) -> np.ndarray:
        """A number for each file that stays its own when others come and go."""
        names = map(os.fsencode, map(self._name, range(len(self))))
        return np.fromiter(map(zlib.crc32, names), np.uint64, len(self))

    def _name(self, row: int) -> str:
        name = self.paths[row].removeprefix(self.split_folder)
        if self.containers or "length" not in self.contents:
            return name
        _, start, length, *_ = self.span(row)
        return name if length is None else f"{name}:{start}:{length}"

    def _container(self, row: int) -> Entry:
        return self.containers[self.contents["container"].item(row)]


def _as_time(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"
