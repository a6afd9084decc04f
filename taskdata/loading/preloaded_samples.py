"""Preloads a split's files, as bytes or decoded, and tells that copy from any of other files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus.split_files import SplitFiles
from taskdata.errors import SampleError
from taskdata.loading.dataset import PreloadRequest
from taskdata.loading.preloading import Preloaded, is_preloaded, preload

_LOCAL_THREADS = 8
#: Each thread has a few samples under way, so there are fewer threads where those are large.
_BYTES_ACROSS_THREADS = 1 << 28


@dataclass(frozen=True)
class PreloadedSamples:
    """By a sample's id: a read-only view, the error that it gave, or None if it was not wanted."""

    items: Preloaded
    #: Each sample's item, where several may have the same.
    places: np.ndarray | None

    def __call__(self, index: int) -> Any:
        return self.items.view(index if self.places is None else self.places.item(index))


def preload_samples(
    files: SplitFiles,
    ids: np.ndarray,
    load: Callable[[int], bytes | np.ndarray],
    sizes: np.ndarray | None,
    request: PreloadRequest,
    form: str,
    places: np.ndarray | None = None,
) -> PreloadedSamples:
    """`load` of each of `ids`, which takes `sizes`. `form` names all else that it depends on.

    With `places`, each of the split's samples has the item of one of `ids`.
    """
    is_wanted = np.zeros(len(files), bool)
    is_wanted[ids] = True

    def load_item(place: int) -> bytes | np.ndarray | SampleError | None:
        index = place if places is None else ids.item(place)
        try:
            return load(index) if is_wanted[index] else None
        except SampleError as error:
            if request.skips_errors:
                return error
            raise

    threads = files.store.cfg.concurrency if files.store.is_remote else _LOCAL_THREADS
    if sizes is not None:
        threads = min(threads, max(_BYTES_ACROSS_THREADS // int(sizes.max(initial=1) or 1), 2))
    count = len(files if places is None else ids)
    key = keys.digest(str(files.index.folder), files.root, form, is_wanted, letters=32)
    # Whoever fills a copy compares each file with the index. An earlier job's may be out of date,
    # and nothing would read the files again to find that out.
    if is_preloaded(key, count):
        changes = [np.fromiter(column.unnoticed_changes(), np.uint64) for column in files.columns]
        key = keys.digest(key, *changes, letters=32) if any(map(len, changes)) else key
    total = None if sizes is None else int(sizes.sum())
    items = preload(
        load_item, count, key=key, name=request.name, threads=threads, total_bytes=total
    )
    return PreloadedSamples(items, places)
