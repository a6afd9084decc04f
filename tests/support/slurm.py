"""A real Slurm of one node, on loopback, with a partition that pre-empts another."""

import getpass
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.commands import free_port
from tests.support.servers import find_program, running

_INSTALL = "apt-get install slurmctld slurmd slurm-client"
# The node claims more CPUs than it may have, so that a job can ask for several for each rank.
_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=low Nodes=localhost Default=YES PriorityTier=1 GraceTime=600
PartitionName=high Nodes=localhost PriorityTier=2
"""


class Slurm:
    def __init__(self, config):
        self.env = {"SLURM_CONF": str(config)}

    def __call__(self, *command, env=None):
        env = {**os.environ, **self.env, **(env or {})}
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]


def wait_until(condition, explain, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


@contextmanager
def one_node():
    controller, node, munged = (
        find_program(n, _INSTALL) for n in ("slurmctld", "slurmd", "munged")
    )
    host = socket.gethostname().partition(".")[0]
    if os.geteuid():
        pytest.skip("slurmd needs root")
    # Slurm listens at the address of the machine's name.
    if not re.search(rf"^127\..*\s{re.escape(host)}\s", Path("/etc/hosts").read_text(), re.M):
        pytest.skip("the machine's name must stand for a loopback address in /etc/hosts")
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, ports = Path(name), {"controller_port": free_port(), "node_port": free_port()}
        for part in ("state", "spool"):
            (folder / part).mkdir()
        config = folder / "slurm.conf"
        config.write_text(_CONFIG.format(host=host, user=getpass.getuser(), folder=folder, **ports))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        command = [munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        munge = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(munge.kill)
        wait_until((folder / "munge.socket").exists, lambda: "munged has not started", 60)
        log = folder / "slurm.log"
        for program, port in zip((controller, node), ports.values(), strict=True):
            stack.enter_context(running([program, "-D", "-f", config], port, log))
        slurm = Slurm(config)
        wait_until(lambda: slurm("sinfo", "-h", "-o%T") == "idle", log.read_text, 60)
        try:
            yield slurm
        finally:
            slurm("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not slurm("squeue", "-h"), log.read_text)
