"""Parts the root and the rows of an audio manifest from their logins and queries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from taskdata.corpus.formats.fairseq_manifest_file import SLICE, Manifest, read_manifest
from taskdata.modalities.audio.formats import EXTENSIONS
from taskdata.storage.signed_rows import SignedRows, parted
from taskdata.storage.store import Store

_MAY_BE_SIGNED = re.compile(rb"://[^\n?@]*[?@]")


def without_secrets(manifest: Manifest) -> Manifest:
    manifest = manifest._replace(root=parted(manifest.root))
    if not _MAY_BE_SIGNED.search(manifest.names.data):
        return manifest
    names, ends = bytearray(), np.empty_like(manifest.name_ends)
    for row in range(len(ends)):
        name = manifest.name(row)
        path = _path_in(name)
        names += os.fsencode(parted(path) + name[len(path) :])
        ends[row] = len(names)
    starts = np.concatenate([[0], ends[:-1]])
    return manifest._replace(
        names=np.frombuffer(names, np.uint8), name_starts=starts, name_ends=ends
    )


def signed_rows(store: Store, address: str, version: str) -> SignedRows:
    """What gives the secrets back."""
    identity = store.identity(address), version
    return SignedRows(address, identity, partial(_written_paths, store, address))


def _written_paths(store: Store, address: str) -> Iterator[str]:
    manifest = read_manifest(store, address, EXTENSIONS)
    yield manifest.root
    yield from (_path_in(manifest.name(row)) for row in range(len(manifest.frames)))


def _path_in(name: str) -> str:
    piece = SLICE.fullmatch(name)
    return piece[1] if piece else name
