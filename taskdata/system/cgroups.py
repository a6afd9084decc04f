"""The control groups by which Slurm, containers and systemd limit this process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cgroup_limits(
    controller: str, read_v2: Callable[[Path], float], read_v1: Callable[[Path], float]
) -> list[float]:
    """What the readers find in this process's group and in each above it, since all of them bind.

    A reader raises OSError or ValueError for a folder that sets no limit.
    """
    limits = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, read = (_MOUNT / controller, read_v1) if controllers else (_MOUNT, read_v2)
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(read(Path(f"{top}/{folder}")))
    return limits
