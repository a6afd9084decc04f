"""How many cores this process may use, and its share of them among the ranks of its node."""

from __future__ import annotations

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from taskdata.system.cgroups import cgroup_limits

# More threads would only queue for the GIL, and each worker holds batches in memory.
MOST_DEFAULT_WORKERS = 16
# torchrun's comes first, and Slurm's last: the others may run inside a step of Slurm's.
_LOCAL_COUNTS = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    *("MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"),
)


def process_cores() -> int:
    """By its affinity and its cgroups' quotas."""
    return _cores_of(psutil.Process())


def usable_cores(world_size: int) -> int:
    """This rank's share of the cores that the job may use on this node, and at least one."""
    own, variable = process_cores(), _counting_variable()
    # A launcher may have bound each rank to its share already, so divide the launcher's.
    shared = _launchers_cores(variable) if variable else own
    return max(min(own, shared // local_ranks(world_size)), 1)


def local_ranks(world_size: int) -> int:
    """How many of the job's ranks are on this node."""
    if variable := _counting_variable():
        return _count_in(variable)
    if world_size == 1 or _count_in("LOCAL_WORLD_SIZE"):
        return 1
    # Lightning and `mp.spawn` do not say how many ranks are here. They start one for each GPU.
    torch = sys.modules.get("torch")
    return min(world_size, (torch and torch.cuda.device_count()) or world_size)


def _counting_variable() -> str | None:
    """The one in which a launcher says that several ranks are on this node."""
    return next((variable for variable in _LOCAL_COUNTS if _count_in(variable) > 1), None)


def _count_in(variable: str) -> int:
    """Slurm lists its nodes' counts, as "4(x2),3", with the largest first."""
    number = re.match(r"\d+", os.environ.get(variable, ""))
    return int(number[0]) if number else 0


def _launchers_cores(variable: str) -> int:
    """Those of the process that set `variable`: the nearest one above that lacks it."""
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            with suppress(psutil.AccessDenied):  # Slurm's own processes are root's.
                if variable in process.environ():
                    continue
            return _cores_of(process)
    return process_cores()


def _cores_of(process: psutil.Process) -> int:
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return math.ceil(min([allowed or 1, *cgroup_limits("cpu", _quota_v2, _quota_v1)]))


def _quota_v2(group: Path) -> float:
    quota, period = map(int, (group / "cpu.max").read_text().split())
    return quota / period


def _quota_v1(group: Path) -> float:
    quota, period = (int((group / f"cpu.cfs_{n}_us").read_text()) for n in ("quota", "period"))
    return quota / period if quota > 0 else math.inf
