"""Locks on files, none of which outlives its holder."""

from __future__ import annotations

import errno
import logging
import os
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, LeaseCompromise, SoftFileLease

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_LEASE_SUFFIX = ".lease"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


def locked(path: Path) -> AcquireReturnProxy:
    """Waits for its turn. For work that is only wasted if two hosts do it at once."""
    try:
        return FileLock(path, mode=0o600, fallback_to_soft=False).acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    lease = SoftFileLease(f"{path}{_LEASE_SUFFIX}", lease_duration=LEASE_SECONDS, mode=0o600)
    return lease.acquire()


def claim(path: Path, seconds: float) -> AcquireReturnProxy:
    """For a command's output folder. Raises `filelock.Timeout` if its holder lives."""
    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    # Only time tells that a holder on another host has stopped renewing its marker.
    lease = SoftFileLease(
        f"{path}{_LEASE_SUFFIX}", lease_duration=LEASE_SECONDS, on_compromise=_stop_writing
    )
    return lease.acquire(timeout=seconds + 1.2 * LEASE_SECONDS)


def _stop_writing(loss: LeaseCompromise) -> None:
    """A job that was suspended may wake to find another in its folder. A kill loses nothing."""
    if loss.reason != "refresh-failed":
        logger.error("%s was taken over or removed, so this process stops", loss.lock_file)
        os._exit(1)
