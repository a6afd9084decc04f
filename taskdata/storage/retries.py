"""Which failures of a store pass, and how long to wait before the next try."""

from __future__ import annotations

import errno
import os

from taskdata.errors import OutageError

NO_SUCH_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
# What a mounted file system says when its server or disk is in trouble, or this process is.
_OUTAGES = frozenset(
    getattr(errno, name)
    for name in ("EAGAIN", "EHOSTDOWN", "EIO", "EMFILE", "ENFILE", "ENOMEM", "ENOTCONN", "ESTALE")
)


class RetriesSpentError(ConnectionError):
    """One of a listing's requests has had all its tries, so the listing gets no more."""


def is_outage(error: BaseException) -> bool:
    """Whether an error is the fault of a store or of this machine, and not of one file."""
    if isinstance(error, (OutageError, ConnectionError, TimeoutError, MemoryError)):
        return True
    return isinstance(error, OSError) and error.errno in _OUTAGES


def may_pass(error: object, is_remote: bool) -> bool:
    if not isinstance(error, OSError) or isinstance(error, (PermissionError, *NO_SUCH_FILE)):
        return False
    return is_remote or is_outage(error)


def pause_after(tries: int) -> float:
    """In seconds. Ranks that failed together should not all come back together."""
    jitter = 0.5 + os.urandom(1)[0] / 255
    return min(_FIRST_PAUSE * 2 ** min(tries - 1, 20), _LONGEST_PAUSE) * jitter
