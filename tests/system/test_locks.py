"""On a file system that has no locks, with a holder on another host."""

import errno
import fcntl
import os
import signal

import pytest
from filelock import Timeout

from taskdata.system import locks
from tests.support import commands

LEASE_SECONDS = 0.6
HOLD = f"""
import errno, fcntl, pathlib, socket, sys, time
def flock(*_):
    raise OSError(errno.ENOSYS, "no locks here")
fcntl.flock, socket.gethostname = flock, lambda: "another-host"
from taskdata.system import locks
locks.LEASE_SECONDS = {LEASE_SECONDS}
path = pathlib.Path(sys.argv[2])
with locks.claim(path, 0) if sys.argv[1] == "claim" else locks.locked(path):
    print("held", flush=True)
    time.sleep(999)
"""


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)


def holder(kind, path):
    job = commands.PythonJob(["-c", HOLD, kind, path], fresh=True)
    job.wait_for("held")
    return job


@pytest.mark.parametrize("kind", ["locked", "claim"])
def test_a_lock_ends_with_a_holder_that_was_killed(tmp_path, kind):
    holder(kind, path := tmp_path / "lock").kill()
    marker = tmp_path / "lock.lease"
    assert "another-host" in marker.read_text()
    with locks.claim(path, 1) if kind == "claim" else locks.locked(path):
        assert str(os.getpid()) in marker.read_text()
    assert not marker.exists()


@pytest.mark.slow
def test_a_claim_lasts_while_its_holder_works_and_one_that_lost_it_stops(tmp_path):
    job = holder("claim", path := tmp_path / "lock")
    with pytest.raises(Timeout):
        locks.claim(path, 0)
    job.process.send_signal(signal.SIGSTOP)
    with locks.claim(path, 1):
        job.process.send_signal(signal.SIGCONT)
        code, output = job.finish()
    assert code == 1
    assert "was taken over" in output
