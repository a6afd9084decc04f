"""The commands of the README, with their own models and batches, for as long as learning takes."""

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
        "optimization.max_update=40",
        "lr_scheduler.max_update=60",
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
        [*main_job(test_data, tmp_path), "optimization.max_update=42"]
    ).succeeded()
    assert "after update 40" in output
    assert sum(line["updates"] for line in read_metrics(tmp_path)) == 42


def test_the_demo_learns_and_says_what_it_is_and_how_to_use_real_data(tmp_path):
    arguments = ["--task", "multimodal_pretraining", "optimization.max_update=150"]
    output = run_training(arguments, cwd=tmp_path).succeeded()
    assert_every_loss_fell(tmp_path / "demo-run")
    assert "GENERATED data" in output
    assert "task.audio.data=SPEECH_FOLDER" in output.rpartition("valid loss")[2]
    validated = read_metrics(tmp_path / "demo-run", "valid")
    assert [line["subtask"] for line in validated if line["update"] == 150] == list(Modality)


def test_a_wheel_built_from_git_runs_outside_the_checkout(corpus, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*command):
        subprocess.run(list(map(str, command)), check=True, cwd=tmp_path)

    project, python = tmp_path / "project", tmp_path / "venv/bin/python"
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(commands.ROOT / "taskdata", project / "taskdata", ignore=compiled)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(commands.ROOT / name, project)
    git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in ("init -q", "add .", "commit -qm test"):
        run(*git, *step.split())
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"git+file://{project}")
    (wheel,) = tmp_path.glob("taskdata-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", wheel)
    shutil.rmtree(project)
    # Borrow torch and the rest, which are too large to install again. This brings no editable.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = Job([python, "-c", "import taskdata; print(taskdata.__file__)"], cwd=tmp_path).finish()
    assert where.succeeded().startswith(str(packages))
    arguments = [*commands.small_run(corpus, "run"), "dataset.worker_type=process"]
    Job([python.with_name("taskdata-train"), *arguments], cwd=tmp_path).finish().succeeded()
    assert {line["subtask"] for line in read_metrics(tmp_path / "run")} == set(Modality)
