"""The tutorial, run from its own text, in an environment of its own with a real pip."""

import os
import re
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import taskdata
from tests.support.commands import ROOT, Job, read_metrics


def environment_over_this_one(folder):
    """It sees all that is installed here, but what pip adds stays in `folder`."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    ours = sysconfig.get_path("purelib")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    for name in ("pip", "pytest", "taskdata", "taskdata-train"):
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec python "{Path(sys.executable).with_name(name)}" "$@"\n')
        script.chmod(0o755)
    # pip reads "0" here as --no-build-isolation, so the build takes the installed setuptools.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    sparing = {
        "LOCAL_WORLD_SIZE": str(os.cpu_count()),  # So one worker, since each imports torch.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return {"PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}", **offline, **sparing}


@pytest.mark.slow
def test_the_tutorial_goes_from_new_plugin_to_a_trained_model(tmp_path):
    env, folder = environment_over_this_one(tmp_path / "env"), tmp_path / "work"
    folder.mkdir()
    output = ""
    page = (ROOT / "docs/tutorials/first-plugin.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "console":
            output += Job(["sh", "-ec", block], env, cwd=folder).finish().succeeded()
        else:
            (folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
    assert re.findall(r"(\d+) passed", output) == ["2", "1", "1"]
    assert "task.window=64" in output
    assert "torch.Size([2, 50, " in output
    assert read_metrics(folder / "first")[-1]["update"] == 20
    assert {line["subtask"] for line in read_metrics(folder / "both", "valid")} >= {
        "sensors",
        "text",
    }
    with pytest.raises(taskdata.TaskdataError, match=r"sensors 0.1.0. Install that package"):
        taskdata.load_model(folder / "both")


@pytest.mark.slow
def test_a_new_format_and_field_install_pass_their_tests_and_are_found_unasked(tmp_path):
    env = environment_over_this_one(tmp_path / "env")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.sheet").write_text("a.png|cat|one two\nb.png|dog|three")
    script = (
        "taskdata new-plugin taskdata-sheet --kind format; "
        "taskdata new-plugin letters --kind field; "
        "pip install ./taskdata-sheet ./letters; pytest taskdata-sheet letters; "
        "taskdata plan --task masked_lm task.data=corpus"
    )
    output = Job(["sh", "-ec", script], env, cwd=tmp_path).finish().succeeded()
    assert "3 passed" in output
    assert "from sheet: train.sheet" in output
