"""FTP, over fsspec's connection.

The commands are our own: fsspec takes any failure for a missing file or an empty folder, and lists
a whole folder for each read.
"""

from __future__ import annotations

import errno
import ftplib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from taskdata.storage.base import Entry
from taskdata.storage.remote import RemoteStorage

_NO_FILE, _REFUSALS = "550", ("530", "532", "534")
_UNKNOWN_COMMAND = ("500", "502", "504")


class FtpStorage(RemoteStorage):
    def _options(self) -> dict[str, Any]:
        return {"timeout": self.cfg.timeout, **super()._options()}

    def _connect(self, address: str) -> Any:
        with _as_os_errors():
            return super()._connect(address)

    def _is_async(self, address: str) -> bool:
        return False

    def _path(self, files: Any, address: str) -> str:
        # Not through a URL parser, which would end a file's name at "?".
        return "/" + address.partition("://")[2].partition("/")[2].strip("/")

    def _stat_with(self, files: Any, path: str) -> Entry:
        with _as_os_errors():
            return _entry(files.ftp, path)

    def _list_with(self, files: Any, path: str) -> Iterable[Entry]:
        ftp = files.ftp
        with _as_os_errors():
            ftp.cwd(path)
            try:
                found = dict(ftp.mlsd())
            except ftplib.error_perm as error:
                if not str(error).startswith(_UNKNOWN_COMMAND):
                    raise
                found = {name.rpartition("/")[2]: {} for name in _names(ftp)}
            return [
                _listed(ftp, f"{path.rstrip('/')}/{name}", facts)
                for name, facts in found.items()
                if name not in (".", "..") and facts.get("type") not in ("cdir", "pdir")
            ]

    def _read_with(self, files: Any, path: str, start: int, length: int) -> bytes:
        ftp = files.ftp
        with _as_os_errors():
            wanted = min(length, _size(ftp, path) - start)
            if wanted <= 0:
                return b""
            with (
                ftp.transfercmd(f"RETR {path}", start or None) as channel,
                channel.makefile("rb") as stream,
            ):
                data = stream.read(wanted)
            with suppress(ftplib.Error):  # It may object that we hung up before the file's end.
                ftp.voidresp()
        if len(data) < wanted:
            raise ConnectionError("the answer was cut short")
        return data


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (ftplib.Error, EOFError) as error:
        reply = str(error) or "the server hung up"
        if reply.startswith(_NO_FILE):
            raise FileNotFoundError(errno.ENOENT, reply) from None
        raise (PermissionError if reply.startswith(_REFUSALS) else ConnectionError)(reply) from None


def _size(ftp: ftplib.FTP, path: str) -> int:
    ftp.voidcmd("TYPE I")  # A listing leaves it in text mode.
    return ftp.size(path) or 0


def _entry(ftp: ftplib.FTP, path: str) -> Entry:
    name, version = path.rpartition("/")[2], ""
    try:
        size = _size(ftp, path)
    except ftplib.error_perm as error:
        if not str(error).startswith(_NO_FILE):
            raise
        ftp.cwd(path)
        return Entry(name, True)
    with suppress(ftplib.error_perm):
        version = _whole_seconds(ftp.voidcmd(f"MDTM {path}")[4:])
    return Entry(name, False, size, version)


def _listed(ftp: ftplib.FTP, path: str, facts: dict[str, str]) -> Entry:
    name, kind = path.rpartition("/")[2], facts.get("type")
    if kind == "dir":
        return Entry(name, True)
    if kind == "file" and "size" in facts:
        return Entry(name, False, int(facts["size"]), _whole_seconds(facts.get("modify", "")))
    try:
        with _as_os_errors():
            return _entry(ftp, path)
    except FileNotFoundError:  # A dead link is listed, so that it is reported.
        return Entry(name, False)


def _names(ftp: ftplib.FTP) -> list[str]:
    try:
        return ftp.nlst()
    except ftplib.error_perm as error:
        if not str(error).startswith(_NO_FILE):  # As some servers say that a folder is empty.
            raise
        return []


def _whole_seconds(time: str) -> str:
    """Some servers give fractions in a listing, and none for one file."""
    return time.strip().partition(".")[0]
