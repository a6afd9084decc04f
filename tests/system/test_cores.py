import os
import subprocess
import sys

import psutil
import pytest

from taskdata.system import cgroups, cores

needs_two_cores = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or cores.process_cores() < 2,
    reason="needs affinity, and two cores",
)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for variable in cores._LOCAL_COUNTS:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """One of 64 cores, whose cgroups are these files."""

    def set_up(memberships="0::/", files=()):
        for name, text in {"memberships": memberships, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    return set_up


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "800000 100000", "job/step/cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "50", "cpu/a/cpu.cfs_period_us": "10"}, 5),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "10"}, 64),
    ],
)
def test_a_quota_of_any_group_above_bounds_the_cores(node, memberships, files, expected):
    node(memberships, files)
    assert cores.usable_cores(1) == expected


@pytest.mark.parametrize(
    ("variables", "world_size", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 32, 8),
        ({"LOCAL_WORLD_SIZE": "1"}, 32, 64),
        ({"LOCAL_WORLD_SIZE": "100"}, 100, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 32, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 11, 16),
        ({}, 2, 32),
        ({}, 1, 64),
    ],
)
def test_a_nodes_ranks_share_its_cores(node, monkeypatch, variables, world_size, expected):
    node()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.usable_cores(world_size) == expected


@pytest.mark.slow
@needs_two_cores
@pytest.mark.parametrize(("ranks", "is_bound", "expected"), [(1, 0, 2), (1, 1, 1), (2, 0, 1)])
def test_affinity_counts_in_real_processes(ranks, is_bound, expected):
    two = sorted(os.sched_getaffinity(0))[:2]
    rank = (
        f"import os; os.sched_setaffinity(0, {two[is_bound:]}); "
        "from taskdata.system.cores import usable_cores; print(usable_cores(1))"
    )
    launcher = (
        f"import os, subprocess, sys; os.sched_setaffinity(0, {two}); "
        f"os.environ['LOCAL_WORLD_SIZE'] = '{ranks}'; "
        f"subprocess.run([sys.executable, '-c', {rank!r}])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", launcher])) == expected


def test_a_rank_that_is_bound_to_its_share_keeps_all_of_it(node, monkeypatch):
    node()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    affinity = lambda process: range(8 if process.pid == os.getpid() else 64)  # noqa: E731
    monkeypatch.setattr(psutil.Process, "cpu_affinity", affinity)
    assert cores.usable_cores(1) == 8
