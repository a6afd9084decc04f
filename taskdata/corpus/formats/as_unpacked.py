"""Archives as the folder that they unpack to, so that formats can say what they would read there.

In an archive each file is a sample, so one is refused where a list or a table in it says otherwise.
"""

from __future__ import annotations

import errno
import posixpath
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import numpy as np

from taskdata.addresses import child, common_folders, name_below, parent, without_extension
from taskdata.config.groups import StorageConfig
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.formats.archive_column import lists_in
from taskdata.corpus.formats.archive_members import (
    MAX_UNPACKED_BYTES,
    Member,
    open_member,
    read_members,
)
from taskdata.corpus.locations import Location
from taskdata.corpus.splits.subsets import SplitContext
from taskdata.errors import DataError
from taskdata.storage.base import Entry, Storage
from taskdata.storage.store import Store

_SAMPLES_SHOWN = 1000


class _Members(Storage):
    """Their addresses are below `root`, which is an archive's."""

    is_remote = False

    def __init__(self, root: str) -> None:
        super().__init__(None)
        self._root = root
        self._folders: dict[str, dict[str, Entry]] = {}
        self.files: dict[str, tuple[BinaryIO, Member]] = {}

    def add(self, archive: BinaryIO, member: Member, version: str) -> None:
        self.files[path := member.name] = archive, member
        while path:
            is_folder, (path, _, name) = path != member.name, path.rpartition("/")
            self._folders.setdefault(path, {})[name] = Entry(name, is_folder, member.size, version)

    def stat(self, address: str) -> Entry | None:
        folder, _, name = self._path(address).rpartition("/")
        return self._folders.get(folder, {}).get(name) if name else Entry("", True)

    def list(self, address: str) -> Iterable[Entry]:
        return self._folders.get(self._path(address), {}).values()

    def open(self, address: str) -> BinaryIO:
        if (found := self.files.get(self._path(address))) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", address)
        if found[1].method and found[1].size > MAX_UNPACKED_BYTES:
            raise refuse_packed(self._root, self._root, address)
        return open_member(*found)

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        with self.open(address) as file:
            file.seek(start)
            return file.read(-1 if length is None else length)

    def identity(self, address: str) -> str:
        return f"unpacked {super().identity(address)}"

    def _path(self, address: str) -> str:
        return posixpath.normpath(f"/{name_below(self._root, f'{address}/')}").lstrip("/")


class _MemberStore(Store):
    def at(self, address: str) -> Store:
        """A list may name any root, but only the archive's files exist."""
        return _MemberStore(self.backend, address, self.cfg)


@contextmanager
def as_unpacked(files: FileColumn, numbers: Sequence[int], is_whole: bool) -> Iterator[Location]:
    """Those archives. Addresses are below the first one's, and the root wraps all files.

    Unless it `is_whole`, it has their lists and some samples, and costs no pass through them.
    """
    store, members = files.store, _Members(address := files.containers[numbers[0]].name)
    with ExitStack() as stack:
        for number in numbers:
            archive = files.containers[number]
            file, version = stack.enter_context(store.open_entry(archive)), store.version(archive)
            for member in (
                read_members(file, archive.name, archive.size) if is_whole else _few(files, number)
            ):
                members.add(file, member, version)
        root = child(address, "/".join(common_folders([*members.files]))).rstrip("/")
        context = SplitContext(address, is_asked_for=True)
        yield Location(_MemberStore(members, root, StorageConfig()), root, context)


def _few(files: FileColumn, number: int) -> Iterator[Member]:
    yield from (member for own, member in lists_in(files) if own == number)
    first, end = files.contents["container"].searchsorted([number, number + 1]).tolist()
    for row in np.linspace(first, end - 1, min(end - first, _SAMPLES_SHOWN), dtype=int).tolist():
        place = (files.contents[key].item(row) for key in ("bytes", "start", "length", "method"))
        yield Member(files.contents["folder"] + files.paths[row], *place)


def as_packed(store: Store, archive: Entry) -> Location:
    """As if `data` named this one alone."""
    entry = archive._replace(name=name_below(folder := parent(archive.name), archive.name))
    context = SplitContext(archive.name, is_asked_for=True)
    return Location(store.at(archive.name), folder, context, [entry])


def refuse_packed(archive: str, root: str, member: str) -> DataError:
    """All three are addresses. `root` is the folder in the archive that wraps its files."""
    name = archive.rpartition("/")[2] if "://" in archive else archive
    folder = without_extension(name)
    file, out = shlex.quote(name), shlex.quote(folder)
    unpack = f"tar -xf {file} -C" if name.lower().endswith(".tar") else f"unzip {file} -d"
    return DataError(
        f"{archive} holds {name_below(archive, member)}, which is not read inside an archive. Set "
        f"format=archive to ignore it and take the other files whole. Or point data at {folder}"
        f"{root.removeprefix(archive)}, after you unpack it: mkdir -p {out} && {unpack} {out}"
    )
