"""Writes a folder into a pack, which appears whole or not at all."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import lmdb
from tqdm import tqdm

import taskdata
from taskdata_lmdb import layout
from taskdata_lmdb.layout import Record
from taskdata_lmdb.reading import open_pack, size_in_use

_TRANSACTION_BYTES = 64 << 20

_Item = tuple[bytes, bytes]


def pack(
    folder: str | os.PathLike[str], target: str | os.PathLike[str], force: bool = False
) -> int:
    """Pack everything below `folder` into the file `target`. Returns the number of files."""
    root, path = Path(folder).expanduser(), Path(target).expanduser()
    draft = path.parent / f".{uuid.uuid4().hex}.lmdb-draft"
    try:
        _check(root, path, force)
        found = list(_walk(root, "", frozenset()))
        if not (count := sum(not is_folder for _, is_folder in found)):
            raise taskdata.DataError(f"{root} holds no files. Give the folder with the data.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(draft, _items(root, found))
            _check(root, path, force)  # Again, since packing may have taken hours.
            _publish(draft, path, force)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, lmdb.Error) as error:
        raise taskdata.DataError(f"{path} was not written: {error}.") from error
    return count


def _check(root: Path, path: Path, force: bool) -> None:
    if not root.is_dir():
        raise taskdata.DataError(f"{root} is not a folder. Give the folder to pack first.")
    if path.is_dir():
        raise taskdata.DataError(f"{path} is a folder. Name the pack's file, such as data.lmdb.")
    if path.parent.resolve().is_relative_to(root.resolve()):
        raise taskdata.DataError(f"{path} would be inside {root}. Put it outside that folder.")
    if os.path.lexists(path) and not _is_a_pack(path):
        raise taskdata.DataError(
            f"{path} exists, and is no whole pack, so --force does not replace it. Choose another "
            "name, or delete it."
        )
    if os.path.lexists(path) and not force:
        raise _in_the_way(path)


def _is_a_pack(path: Path) -> bool:
    try:
        return path.is_file() and bool(open_pack(str(path), path.stat()))
    except taskdata.DataError:
        return False


def _in_the_way(path: Path) -> taskdata.DataError:
    return taskdata.DataError(f"{path} exists. Choose another name, or pass --force.")


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, bool]]:
    """Each path, and whether it is a folder. Links are followed unless they loop, as in loading."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir() and not entry.is_file():
            raise taskdata.DataError(f"{entry.path} is a dead link or a special file. Remove it.")
        yield prefix + entry.name, entry.is_dir()
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})


def _items(root: Path, found: list[tuple[str, bool]]) -> Iterator[_Item]:
    """The pack's keys and values, in the order of the keys, so that each is appended."""
    records = []
    progress = tqdm(found, "packing", unit="file", delay=2, disable=None, leave=False)
    for number, (path, is_folder) in enumerate(progress):
        hasher, size = hashlib.sha256(), 0
        if not is_folder:
            with open(root / path, "rb") as file:
                while chunk := file.read(layout.CHUNK_BYTES):
                    yield layout.chunk_key(number, size // layout.CHUNK_BYTES), chunk
                    hasher.update(chunk)
                    size += len(chunk)
        record = Record(path.rpartition("/")[2], is_folder, size, number, hasher.digest()[:16])
        records.append((layout.record_key(path), record.encode()))
    whole = hashlib.sha256()
    for key, value in sorted(records):
        whole.update(key + value)
        yield key, value
    about = {"version": layout.VERSION, "digest": whole.hexdigest()[:32]}
    yield layout.ABOUT_KEY, json.dumps(about).encode()


def _write(draft: Path, items: Iterable[_Item]) -> None:
    with lmdb.open(str(draft), subdir=False, lock=False, sync=False, mode=0o666) as env:
        for group in _groups(items):
            while True:
                try:
                    with env.begin(write=True) as txn:
                        txn.cursor().putmulti(group, append=True)
                    break
                except lmdb.MapFullError:
                    env.set_mapsize(2 * env.info()["map_size"])
        # LMDB need not write free pages at the end, but a reader would take that for truncation.
        os.truncate(draft, max(size_in_use(env), draft.stat().st_size))
        env.sync(True)


def _groups(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    group, size = [], 0
    for key, value in items:
        group.append((key, value))
        size += len(key) + len(value)
        if size >= _TRANSACTION_BYTES:
            yield group
            group, size = [], 0
    yield group


def _publish(draft: Path, path: Path, force: bool) -> None:
    if not force:
        try:
            # Unlike a rename, a link fails if a file has taken the name meanwhile.
            return os.link(draft, path)
        except OSError:
            if os.path.lexists(path):
                raise _in_the_way(path) from None
    return os.replace(draft, path)  # Also for a file system without hard links.
