"""Tells archives of samples from those that are already unpacked, or hold something else."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from taskdata.corpus.file_index import HEAD_BYTES
from taskdata.corpus.folders import is_litter
from taskdata.corpus.formats.archive_members import (
    COMPRESSED_TAR,
    refuse_compressed,
    tar_members,
    unpack,
    zip_members,
)
from taskdata.corpus.locations import Location
from taskdata.errors import DataError
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry
from taskdata.storage.store import Store

SHARD_EXTENSIONS = (".zip", ".tar", ".parquet")
_MEMBERS_SEEN = 32
_NOT_READ = {
    ".arrow": "Load them with the plugin taskdata-hf, or write them with to_parquet",
    **dict.fromkeys((".7z", ".rar"), "Unpack them"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "Write their samples as files, tar or Parquet"),
}
_Member = tuple[str, int, Callable[[], bytes]]


def is_shard(name: str) -> bool:
    return extension_of(name) in SHARD_EXTENSIONS or bool(COMPRESSED_TAR.search(name))


def require_seekable(address: str) -> None:
    if compressed := COMPRESSED_TAR.search(address):
        raise refuse_compressed(address, compressed[1].lower())


def refuse_unread(location: Location, files: Mapping[str, Entry], read: Collection[str]) -> None:
    """Where most of the data is in a container that is not read, the rest is not the corpus."""
    unread = [entry for path, entry in files.items() if extension_of(path) in _NOT_READ]
    if sum(entry.size for entry in unread) > 2 * sum(files[path].size for path in read):
        raise DataError(
            f"{location.address(unread[0].name)}: {extension_of(unread[0].name)} files are not "
            f"read yet. {_NOT_READ[extension_of(unread[0].name)]}."
        )


def spent_archives(
    location: Location, files: Mapping[str, Entry], holds: Callable[[str], bool]
) -> set[str]:
    """Those of `files` that add nothing. `holds` tells the files that have samples."""
    archives = [path for path in files if is_shard(path) and extension_of(path) != ".parquet"]
    spent = {p for p in archives if (tar := COMPRESSED_TAR.sub(".tar", p)) != p and tar in files}
    packed = {*archives}
    if location.is_one_file or not archives:
        return spent
    has_others = any(path not in packed and holds(path) for path in files)
    # A tar of tars may stand beside what it unpacks to, but then in another folder.
    if not has_others and len({path.rpartition("/")[0] for path in archives}) == 1:
        return spent
    unpacked: dict[tuple[str, int], list[str]] = {}
    for path, entry in files.items():
        unpacked.setdefault((path.rpartition("/")[2], entry.size), []).append(path)

    def is_spent(path: str) -> bool:
        try:
            return _adds_nothing(location, files[path], unpacked, holds)
        except (EOFError, OSError, RuntimeError, ValueError, tarfile.TarError, zipfile.error):
            return False  # Whoever reads it next says what is wrong with it.

    # The shards of one folder are alike, so many are judged by the first.
    folders: dict[str, list[str]] = {}
    for path in archives:
        folders.setdefault(path.rpartition("/")[0], []).append(path)
    for own in folders.values():
        if len(own) <= _MEMBERS_SEEN or is_spent(own[0]):
            verdicts = zip(own, location.store.each(is_spent, own), strict=True)
            spent.update(path for path, verdict in verdicts if verdict)
    return spent


def _adds_nothing(
    location: Location,
    archive: Entry,
    unpacked: Mapping[tuple[str, int], Collection[str]],
    holds: Callable[[str], bool],
) -> bool:
    seen = found = samples = 0
    is_whole = True
    for name, size, head in _members(location, archive):
        if any(map(is_litter, name.removeprefix("./").split("/"))):
            continue
        if seen == _MEMBERS_SEEN:
            is_whole = False
            break
        twins = unpacked.get((name.rpartition("/")[2], size), ())
        twins = sorted(twins, key=lambda path: not path.endswith(name))[:2]
        own = head() if twins else b""
        found += any(location.store.read(location.address(p), 0, HEAD_BYTES) == own for p in twins)
        seen, samples = seen + 1, samples + (holds(name) and not is_shard(name))
    # Users delete a few broken files after unpacking.
    is_unpacked = found > seen / 2
    return is_unpacked or (not samples and (is_whole or bool(COMPRESSED_TAR.search(archive.name))))


def _members(location: Location, archive: Entry) -> Iterator[_Member]:
    with location.store.open_sized(location.address(archive.name), archive.size) as file:
        if extension_of(archive.name) == ".zip":
            with zipfile.ZipFile(file) as zipped:
                infos = [info for info in zipped.infolist() if not info.is_dir()]
                for info in infos[:: len(infos) // (_MEMBERS_SEEN + 1) or 1]:
                    yield info.filename, info.file_size, partial(_head, zipped.open, info)
            return
        with tarfile.open(fileobj=file) as tar:
            for member in tar:
                if member.isreg():
                    yield member.name, member.size, partial(_head, tar.extractfile, member)


def _head(open_member: Callable[[Any], Any], member: object) -> bytes:
    with open_member(member) as file:
        return file.read(HEAD_BYTES)


def read_member(store: Store, archive: Entry, name: str) -> bytes:
    """For the odd file that is no sample, and so is in no index."""
    members = zip_members if extension_of(archive.name) == ".zip" else tar_members
    with store.open_sized(archive.name, archive.size) as file:
        member = next(m for m in members(file, archive.name, archive.size) if m.name == name)
        file.seek(member.offset)
        return unpack(file.read(member.stored), member.size, member.method, member.crc)
