"""fsspec's synchronous file systems, whose clients each serve one request at a time, and FTP."""

from __future__ import annotations

import errno
import ftplib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from taskdata.storage.base import CUT_SHORT, Entry
from taskdata.storage.file_systems import RemoteStorage, entries_in, entry_from
from taskdata.system.parallel import holding, result_of

# Each is a login, and servers allow one address only so many.
_MOST_CLIENTS = 8
_TIMEOUTS_PER_LISTING = 20
# FTP's replies.
_NO_FILE, _REFUSALS, _UNKNOWN_COMMAND = ("550",), ("530", "532", "534"), ("500", "502", "504")
_Result = TypeVar("_Result")


class _ClientPool(NamedTuple):
    slots: threading.Semaphore
    #: By server.
    idle: dict[str, list[Any]]


class BlockingStorage(RemoteStorage):
    """Has a client, and a thread, for each request that is open."""

    def list(self, address: str) -> Iterable[Entry]:
        return self._ask(address, self._list, self.cfg.timeout * _TIMEOUTS_PER_LISTING)

    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        if length is None:  # The time that it may take goes by its size.
            length = self._ask(address, self._stat, self.cfg.timeout).size - start
        if length <= 0:
            return b""
        read = partial(self._read, start=start, length=length)
        return self._ask(address, read, self._seconds_for(length))

    def _new_client(self, address: str) -> _ClientPool:
        slots = threading.Semaphore(min(self.cfg.concurrency, _MOST_CLIENTS))
        return _ClientPool(slots, defaultdict(list))

    def _stat(self, files: Any, path: str) -> Entry:
        return entry_from(files.info(path))

    def _list(self, files: Any, path: str) -> Iterable[Entry]:
        return entries_in(path, files.ls(path, detail=True))

    def _read(self, files: Any, path: str, start: int, length: int) -> bytes:
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

        if type(files).cat_file is not AbstractFileSystem.cat_file:
            return files.cat_file(path, start=start, end=start + length)
        with files.open(path, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # It would read 5 MB ahead.
                file.cache = BaseCache(file.blocksize, file._fetch_range, file.size)
            if start:
                file.seek(start)
            return file.read(length)

    def _ask(self, address: str, request: Callable[[Any, str], _Result], seconds: float) -> _Result:
        """Most clients have no time-out, so one that stalls is left behind, with its thread."""
        pool: _ClientPool = self._connected(address).client
        idle = pool.idle[address.split("/")[2]]
        answer: Future[tuple[Any, _Result]] = Future()
        answer.set_running_or_notify_cancel()

        def work() -> None:
            files = None
            with suppress(IndexError):
                files = idle.pop()
            try:
                files = self._file_system(address) if files is None else files
                answer.set_result((files, request(files, self._path(files, address))))
            except Exception as error:
                failure = self._translated(error, address)
                if not isinstance(failure, FileNotFoundError):
                    idle.clear()  # A server that hung up on one has most likely done so on all.
                elif files is not None:
                    idle.append(files)  # After any other error, its state is unknown.
                answer.set_exception(failure)

        with holding(pool.slots):
            threading.Thread(target=work, name="blocking-request", daemon=True).start()
            files, result = result_of(answer, seconds)
            idle.append(files)
            return result


class FtpStorage(BlockingStorage):
    """The connection is fsspec's, and the commands are our own.

    fsspec takes any failure for a missing file or an empty folder, and lists a whole folder for
    each read.
    """

    _notices_stalls = True

    def _options(self) -> dict[str, Any]:
        return {"timeout": self.cfg.timeout, **super()._options()}

    def _path(self, files: Any, address: str) -> str:
        # Not through a URL parser, which would end a file's name at "?".
        return "/" + address.partition("://")[2].partition("/")[2].strip("/")

    def _translated(self, error: Exception, address: str) -> Exception:
        if not isinstance(error, (ftplib.Error, EOFError)):
            return super()._translated(error, address)
        reply = str(error) or "the server hung up"
        if reply.startswith(_NO_FILE):
            return FileNotFoundError(errno.ENOENT, reply)
        return (PermissionError if reply.startswith(_REFUSALS) else ConnectionError)(reply)

    def _stat(self, files: Any, path: str) -> Entry:
        return _entry(files.ftp, path)

    def _list(self, files: Any, path: str) -> Iterable[Entry]:
        files.ftp.cwd(path)
        return [
            _listed_entry(files.ftp, f"{path.rstrip('/')}/{name}", facts)
            for name, facts in _listing(files.ftp).items()
            if name not in (".", "..") and facts.get("type") not in ("cdir", "pdir")
        ]

    def _read(self, files: Any, path: str, start: int, length: int) -> bytes:
        ftp = files.ftp
        wanted = min(length, _size(ftp, path) - start)
        if wanted <= 0:
            return b""
        with ftp.transfercmd(f"RETR {path}", start or None) as link, link.makefile("rb") as stream:
            data = stream.read(wanted)
        with suppress(ftplib.Error):  # It may object that we hung up before the file's end.
            ftp.voidresp()
        if len(data) < wanted:
            raise ConnectionError(CUT_SHORT)
        return data


@contextmanager
def _suppress_replies(codes: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except ftplib.Error as error:
        if not str(error).startswith(codes):
            raise


def _size(ftp: ftplib.FTP, path: str) -> int:
    ftp.voidcmd("TYPE I")  # A listing leaves it in text mode.
    return ftp.size(path) or 0


def _entry(ftp: ftplib.FTP, path: str) -> Entry:
    name = path.rpartition("/")[2]
    with _suppress_replies(_NO_FILE):
        size, version = _size(ftp, path), ""
        with suppress(ftplib.error_perm):
            version = _whole_seconds(ftp.voidcmd(f"MDTM {path}")[4:])
        return Entry(name, False, size, version)
    ftp.cwd(path)
    return Entry(name, True)


def _listing(ftp: ftplib.FTP) -> dict[str, dict[str, str]]:
    """The names in the working folder, with what the server says of each."""
    with _suppress_replies(_UNKNOWN_COMMAND):
        return dict(ftp.mlsd())
    with _suppress_replies(_NO_FILE):  # As some servers say that a folder is empty.
        return {name.rpartition("/")[2]: {} for name in ftp.nlst()}
    return {}


def _listed_entry(ftp: ftplib.FTP, path: str, facts: dict[str, str]) -> Entry:
    name, kind = path.rpartition("/")[2], facts.get("type")
    if kind == "dir":
        return Entry(name, True)
    if kind == "file" and "size" in facts:
        return Entry(name, False, int(facts["size"]), _whole_seconds(facts.get("modify", "")))
    with _suppress_replies(_NO_FILE):
        return _entry(ftp, path)
    return Entry(name, False)  # A dead link is listed, so that it is reported.


def _whole_seconds(time: str) -> str:
    """Some servers give fractions in a listing, and none for one file."""
    return time.strip().partition(".")[0]
