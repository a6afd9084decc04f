"""The commands of the README, at full size."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from taskdata import Modality
from tests.support import commands
from tests.support.commands import Job, read_metrics, run_training

pytestmark = pytest.mark.slow


def main_job(test_data, run_dir):
    return [
        *("--task", "multimodal_pretraining"),
        f"task.audio.data={test_data}/corpora/speech",
        f"task.image.data={test_data}/corpora/photos",
        f"task.text.data={test_data}/corpora/text/wikitext-2/valid.txt",
        "optimization.max_update=60",
        "optimization.update_freq=[2]",
        f"checkpoint.save_dir={run_dir}",
    ]


def assert_every_loss_fell(run_dir):
    for mode in Modality:
        lines = [line for line in read_metrics(run_dir) if line["subtask"] == mode]
        assert lines[-1]["loss"] < 0.9 * lines[0]["loss"]
        assert lines[-1]["target_var"] > 0.3


def test_the_main_job_learns_on_two_ranks_and_goes_on_alone(test_data, tmp_path):
    run_training(main_job(test_data, tmp_path), ranks=2).succeeded()
    assert_every_loss_fell(tmp_path)
    output = run_training(
        [*main_job(test_data, tmp_path), "optimization.max_update=62"]
    ).succeeded()
    assert "after update 60" in output
    assert sum(line["updates"] for line in read_metrics(tmp_path)) == 62


def test_the_demo_learns(tmp_path):
    run_training(["--task", "multimodal_pretraining"], cwd=tmp_path).succeeded()
    assert_every_loss_fell(tmp_path / "demo-run")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs(corpus, tmp_path, source):
    def run(*command):
        subprocess.run(list(map(str, command)), check=True, cwd=tmp_path)

    project, python = tmp_path / "project", tmp_path / "venv/bin/python"
    shutil.copytree(commands.ROOT / "taskdata", project / "taskdata")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(commands.ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", project)
        (target,) = tmp_path.glob("taskdata-*.whl")
    else:
        git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for step in ("init -q", "add .", "commit -qm test"):
            run(*git, *step.split())
        target = f"git+file://{project}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", target)
    shutil.rmtree(project)
    # Borrow torch and the rest, which are too large to install again. This brings no editable.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = Job([python, "-c", "import taskdata; print(taskdata.__file__)"], cwd=tmp_path).finish()
    assert where.succeeded().startswith(str(packages))
    arguments = [*commands.small_run(corpus, "run"), "dataset.worker_type=process"]
    Job([python.with_name("taskdata-train"), *arguments], cwd=tmp_path).finish().succeeded()
    assert {line["subtask"] for line in read_metrics(tmp_path / "run")} == set(Modality)
