"""What an index keeps of a `.tsv`'s files, to notice others under the same names.

A manifest spares opening its files, so only those that are opened for their rates are known.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from taskdata.corpus.digests import digest_of
from taskdata.corpus.index import Index

# A digest is not compared once one of its files is mended or lost, so there are several.
_GROUPS = 4


class Head(NamedTuple):
    size: int
    #: Of the first `HEAD_BYTES`.
    checksum: int
    #: As in a `Pin` of the file that holds it.
    version: int
    #: A local file's times, or 0.
    modified: int
    changed: int


def head_at(index: Index, row: int) -> Head | None:
    rows = index["head_rows"]
    place = row if len(rows) == len(index["is_broken"]) else int(rows.searchsorted(row))
    if place == len(rows) or rows.item(place) != row:
        return None
    return Head._make(index["heads"][place].tolist())


def describe_heads(heads: Mapping[int, Head | None], began: int) -> dict[str, Any]:
    """Their part of an index. A row has None if its file is missing or cannot be read."""
    rows = sorted(heads)
    digests: dict[str, str] = {}
    known = {row: head for row in rows if (head := heads[row])}
    for group in range(_GROUPS):
        if own := [row for row in rows[group::_GROUPS] if row in known]:
            values = np.array([known[row][:2] for row in own], "<i8")
            digests |= digest_of(f"heads{group}", np.array(own, "<i8"), values)
    return {
        "head_rows": np.array(list(known), np.int64),
        "heads": np.array(list(known.values()), np.uint64).reshape(-1, len(Head._fields)),
        "digests": digests,
        # A local file without a head is known by this. Its server's clock may be ahead of ours.
        "indexed_at": max([began, *(head.changed for head in known.values())]),
    }
