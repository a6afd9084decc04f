"""From the paths that a list gives to the files that it means, loose or in shards.

Publishers start their paths from the split's folder and leave out extensions, and macOS writes an
accent in a file's name apart from its letter.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from taskdata.addresses import below, is_absolute, name_below, scheme_of, without_extension
from taskdata.corpus.columns import Strings
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_members import key_of
from taskdata.corpus.listing import is_litter
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.lists import composed
from taskdata.corpus.splits.names import SPELLINGS, TRAIN, splits_along
from taskdata.errors import DataError, RefusedError
from taskdata.storage.store import Store

#: So many of a list's first rows say where all of its paths start.
ROWS_TRIED = 8
# A folder with more is one of classes or speakers, and not of splits or wrappers.
_MOST_FOLDERS, _DEEPEST = 32, 4


class Completion(NamedTuple):
    """What all paths of a list leave out."""

    #: With one, even if it is empty, a path that starts with a slash starts there too.
    folder: str | None = None
    extension: str = ""

    def of(self, path: str) -> str:
        is_whole = self.folder is None or "://" in path
        return (path if is_whole else f"{self.folder}{path.lstrip('/')}") + self.extension


def are_as_written(paths: Strings, completion: Completion, root: str) -> bool:
    """Whether none needs a closer look: none is completed, a URL, or has other Unicode forms."""
    text = paths.packed()[0].tobytes()
    is_plain = (
        completion == Completion() and text.isascii() and not (b":" in text and b"://" in text)
    )
    return is_plain and (scheme_of(root) == "file" or not (paths.edges()[0] == ord("/")).any())


class LooseFiles:
    def __init__(self, store: Store, root: str, kind: FileKind) -> None:
        self._store, self._root, self._kind = store, root, kind

    def has(self, path: str) -> bool:
        return self.spelt(path) != path or self._is_there(path, is_folder=False)

    def spelt(self, path: str) -> str:
        """As the store has it, if that differs only in its Unicode form."""
        if path.isascii() or len(_forms(path)) == 1 or self._is_there(path, is_folder=False):
            return path
        *folders, name = path.split("/")
        found = [""]
        for step, is_folder in (*((f"{folder}/", True) for folder in folders), (name, False)):
            found = [start + form for start in found for form in _forms(step)]
            found = [own for own in found if not found[1:] or self._is_there(own, is_folder)][:1]
        return found[0] if found else path

    def completion(self, paths: Sequence[str], split: str, address: str) -> Completion:
        """`paths` are the first of the list at `address`, which has this split's files."""

        def from_folder(folder: str | None) -> Completion | None:
            return _fitting(folder, paths, self._kind, self.has)

        if "://" in paths[0]:
            return from_folder(None) or Completion()
        own = name_below(self._root, address).rpartition("/")[0]
        is_inside = own and address.startswith(self._root) and ".." not in own.split("/")
        if found := from_folder(None) or (is_inside and from_folder(f"{own}/")):
            return found
        for folders in self._levels(split):
            if fitting := list(filter(None, self._store.each(from_folder, folders))):
                return _one_of(fitting, split, address)
        return Completion()

    def _is_there(self, path: str, is_folder: bool) -> bool:
        if is_elsewhere(path, self._root):
            return False
        entry = self._store.look_for(below(self._root, path.rstrip("/")))
        return entry is not None and entry.is_folder == is_folder

    def _levels(self, split: str) -> Iterator[list[str]]:
        """The folders that may hold a split's files, from the top down."""
        yield [""]
        level = [""]
        for _ in range(_DEEPEST):
            found = itertools.chain.from_iterable(self._store.each(self._folders_in, level))
            level = [folder for folder in found if _may_hold(folder, split)]
            if len(level) > _MOST_FOLDERS:
                break
            yield level
        yield [f"{name}/" for name in SPELLINGS[split]]  # For a server that lists nothing.

    def _folders_in(self, folder: str) -> list[str]:
        with suppress(OSError, RefusedError):
            entries = self._store.list(below(self._root, folder).rstrip("/") or "/")
            names = (e.name for e in entries if e.is_folder and not is_litter(e.name))
            return sorted(f"{folder}{name}/" for name in names)
        return []


class PackedFiles:
    """The rows of some shards' files, found by their paths with no Python object for each."""

    def __init__(self, files: FileColumn, kind: FileKind) -> None:
        self._files, self._kind = files, kind
        names = (shard.name.rpartition("/")[2] for shard in files.containers)
        self._has_train_shards = any(_may_hold(name, TRAIN) for name in names)
        hashes = np.fromiter(map(_stem_hash, self._paths()), np.uint64, len(files))
        self._rows = hashes.argsort(kind="stable")
        self._hashes = hashes[self._rows]

    def has(self, path: str) -> bool:
        return self.row_of(path) is not None

    def row_of(self, path: str, split: str = "", shard: str = "") -> int | None:
        """A path with no extension takes any. Of namesakes, it is one in the split's shards."""
        path, wrapper = composed(path.removeprefix("./")), self._files.contents["folder"]
        for wanted in dict.fromkeys([path, wrapper + path]):
            key = np.uint64(_stem_hash(wanted))
            first, last = (self._hashes.searchsorted(key, side) for side in ("left", "right"))
            found = [
                (self._shard_of(row), row)
                for row in self._rows[first:last].tolist()
                if wanted
                in (name := composed(wrapper + self._files.paths[row]), without_extension(name))
            ]
            found = [(name, row) for name, row in found if shard in ("", name)]
            fits = [own for own in found if _may_hold(own[0].rpartition("/")[2], split)]
            found = fits if fits or (split == TRAIN and self._has_train_shards) else found
            if found:
                return found[-1][1]
        return None

    def completion(self, paths: Sequence[str], split: str, address: str) -> Completion:
        if any(map(self.has, paths)):
            return Completion()
        ends = {composed(f"/{path.lstrip('/')}") for path in paths}
        folders = {
            name.removesuffix(end)[1:] + "/"
            for path in map(composed, self._paths())
            for name in (f"/{path}", f"/{without_extension(path)}")
            for end in ends
            if name.endswith(end)
        }
        fitting = [Completion(f.lstrip("/")) for f in sorted(folders) if _may_hold(f, split)]
        return _one_of(fitting, split, address) if fitting else Completion()

    def _paths(self) -> Iterator[str]:
        return map(self._files.contents["folder"].__add__, self._files.paths)

    def _shard_of(self, row: int) -> str:
        return self._files.containers[self._files.contents["container"].item(row)].name


def is_elsewhere(path: str, root: str) -> bool:
    """Whether it would take another kind of store."""
    return is_absolute(path) and scheme_of(path) != scheme_of(root)


def _fitting(
    folder: str | None, paths: Sequence[str], kind: FileKind, has: Callable[[str], bool]
) -> Completion | None:
    """Lists such as VOC's and Food-101's leave out the extension that all their files have."""
    if any(has(Completion(folder).of(path)) for path in paths):
        return Completion(folder)
    endings = (form for lower in sorted(kind.extensions) for form in (lower, lower.upper()))
    tried = () if any(map(kind.has_extension, paths)) else (Completion(folder, e) for e in endings)
    return next((completion for completion in tried if has(completion.of(paths[0]))), None)


def _one_of(fitting: Sequence[Completion], split: str, address: str) -> Completion:
    (first, *others) = [
        own for own in fitting if split in splits_along(own.folder or "")
    ] or fitting
    if others:
        raise DataError(
            f"{address}: its paths may start from {first.folder} or from {others[0].folder}. "
            "Point data at one of them."
        )
    return first


@lru_cache(1024)
def _may_hold(path: str, split: str) -> bool:
    return {*splits_along(path)} <= {split}


def _forms(text: str) -> list[str]:
    return list(dict.fromkeys([text, composed(text), unicodedata.normalize("NFD", text)]))


def _stem_hash(path: str) -> int:
    """Up to its name's first dot, so the same with its extension and without."""
    return xxh3_64_intdigest(key_of(composed(path)).encode(errors="surrogatepass"))
