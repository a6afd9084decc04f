"""examples/train.slurm under a real Slurm."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import commands
from tests.support.commands import newest_update, points, read_metrics
from tests.support.slurm import one_node, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slurm():
    with one_node() as cluster:
        yield cluster


class Submitted:
    def __init__(self, slurm, folder, *arguments, options=()):
        self.slurm, self.run_dir, self.log = slurm, folder / "run", folder / "job.log"
        self.log.touch()
        script = (commands.ROOT / "examples/train.slurm").read_text()
        (folder / "train.slurm").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
        env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RDZV_PORT": str(commands.free_port()),
        }
        layout = "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2", f"--output={self.log}"
        command = "sbatch", "--parsable", *layout, *options, folder / "train.slurm", self.run_dir
        self.id = slurm(*command, *points(self.run_dir, "task.delay=0.02"), *arguments, env=env)

    def __getitem__(self, name):
        return self.slurm.field(self.id, name)

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.has_ended(), self.log.read_text)
        assert condition(), self.log.read_text()

    def has_ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")

    def wait_for_launch(self, count):
        """Until the ranks have begun to train for that time."""
        self.wait_until(lambda: self.log.read_text().count("on 2 x cpu") == count)

    def ranks(self):
        listed = self.slurm("scontrol", "listpids", f"{self.id}.0").splitlines()[1:]
        return [psutil.Process(int(line.split()[0])) for line in listed]


def test_a_run_goes_on_through_a_time_limit_and_a_pre_emption_until_it_is_finished(slurm, tmp_path):
    (tmp_path / "run.yaml").write_text("optimization: {max_update: 1000000}")
    job = Submitted(slurm, tmp_path, f"--config={tmp_path}/run.yaml", "checkpoint.save_interval=0")
    job.wait_for_launch(1)
    assert {rank.environ()["SLURM_CPUS_PER_TASK"] for rank in job.ranks()} == {"2"}
    slurm("scancel", "--signal=USR1", job.id)  # As Slurm does, but it looks only every 30 seconds.

    job.wait_for_launch(2)
    assert "Stopped by SIGUSR1" in job.log.read_text()
    urgent = slurm("sbatch", "--parsable", "-phigh", "-c4", "-o/dev/null", "--wrap=sleep 600")
    job.wait_until(lambda: slurm.field(urgent, "JobState") == "RUNNING")
    assert "Stopped by SIGTERM" in job.log.read_text()
    assert (job["JobState"], job["Restarts"]) == ("PENDING", "2")

    last = newest_update(job.run_dir) + 2
    (tmp_path / "run.yaml").write_text(f"optimization: {{max_update: {last}}}")
    slurm("scancel", urgent)
    job.wait_until(job.has_ended)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "2")
    assert job["PreemptTime"] == "None"  # Or the script would requeue a later failure for ever.
    assert (job.run_dir / "finished").exists()
    assert [line["update"] for line in read_metrics(job.run_dir)] == list(range(1, last + 1))


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    job = Submitted(
        slurm, tmp_path, "optimization.max_update=1000000", "checkpoint.save_interval=0"
    )
    job.wait_for_launch(1)
    slurm("scancel", job.id)
    job.wait_until(job.has_ended)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")
    assert newest_update(job.run_dir) == read_metrics(job.run_dir)[-1]["update"], (
        job.log.read_text()
    )


def test_a_job_with_a_mistake_fails_and_is_not_requeued(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, "optimization.max_updat=1")
    job.wait_until(job.has_ended)
    assert (job["JobState"], job["Restarts"]) == ("FAILED", "0")
    assert 'Did you mean "optimization.max_update"' in job.log.read_text()
