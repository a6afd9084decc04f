"""Training, plan and check begin with what was understood of each split."""

import pytest

from tests.support import files
from tests.support.commands import run_taskdata, run_training

TRAIN = (
    "mae_image_pretraining train: 5 samples in 2 classes (1 in none), from files: data/train-a, "
    "data/train-b. Held out: data/dev (valid); data/test (test). Left out: 1 other file, notes.md."
)
VALID = (
    "mae_image_pretraining valid: 1 sample in 2 classes, from files: data/dev. Left out: nothing."
)


@pytest.fixture
def arguments(tmp_path):
    folders = [f"train-{part}/{name}" for part in "ab" for name in ("cat", "dog")]
    for number, folder in enumerate([*folders, "train-a", "dev/dog", "test/cat"]):
        files.write_image(tmp_path / "pets/data" / folder / "0.png", seed=number)
    (tmp_path / "pets/notes.md").touch()
    return ["--task", "mae_image_pretraining", f"task.data={tmp_path}/pets", "task.input_size=32"]


@pytest.mark.parametrize("command", ["plan", "check"])
def test_plan_and_check_begin_with_a_line_for_each_split(arguments, tmp_path, command):
    result = run_taskdata([command, *arguments], cwd=tmp_path)
    assert result.output.splitlines()[:2] == [TRAIN, VALID]


def test_training_says_it_once_before_its_first_update(arguments, tmp_path):
    result = run_training([*arguments, "optimization.max_update=1"], cwd=tmp_path)
    lines = [line.partition(" ")[2] for line in result.output.splitlines()]
    assert [line for line in lines if " samples in " in line or " sample in " in line] == [
        TRAIN,
        VALID,
    ]
