"""What any release stored still opens, and means the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import taskdata
from taskdata.cli.main import main
from tests.release import store
from tests.support.loading import iterator

RELEASES = sorted(folder.name for folder in store.STORED.iterdir())
since_the_second_release = pytest.mark.parametrize(
    "expected", [release for release in RELEASES if release != "0.1.0"], indirect=True
)


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    """Also moves into a copy of that version's folder."""
    monkeypatch.chdir(shutil.copytree(store.STORED / request.param, tmp_path / "stored"))
    return json.loads((tmp_path / "stored/expected.json").read_text())


def test_this_version_has_stored_its_own():
    assert (store.STORED / taskdata.__version__).is_dir(), "run `python -m tests.release.store`"


def test_an_iterator_state_goes_on_with_the_same_batches(expected):
    ids, sums = store.batches_after_state()
    assert ids == expected["batches"][0]
    assert sums == pytest.approx(expected["batches"][1], rel=2e-3)  # CPUs resize differently.


@since_the_second_release
@pytest.mark.parametrize("name", store.STATES)
def test_a_paired_packed_or_blended_state_goes_on_with_the_same_batches(expected, name):
    ids, sums = store.batches_after_state(f"{name}.yaml", f"{name}.json")
    assert ids == expected[name][0]
    assert sums == pytest.approx(expected[name][1], rel=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_iterator_state_that_dcp_saved_opens_whole(expected):
    state = json.loads(Path("state.json").read_text())
    dcp.save({"data": state}, checkpoint_id="saved")
    task = taskdata.setup_task(taskdata.load_config("run.yaml"))
    task.load_dataset("train")
    plain, batches = iterator(task), iterator(task)
    plain.load_state_dict(state)
    dcp.load({"data": batches}, checkpoint_id="saved")
    assert batches.state_dict() == plain.state_dict() != iterator(task).state_dict()


def test_a_run_resumes_with_the_same_losses(expected, capsys):
    assert store.losses_after_resuming() == pytest.approx(expected["losses"], rel=5e-3)
    assert f"after update {store.SAVED_AT}" in "".join(capsys.readouterr())


@pytest.mark.parametrize("path", ["run", "export"])
def test_a_model_gives_the_same_features(expected, path):
    assert store.features(path) == pytest.approx(expected["features"], abs=5e-3)


@since_the_second_release
def test_an_exports_heads_predict_the_same(expected):
    words, numbers = store.predictions()
    assert words == expected["predictions"][0]
    assert numbers == pytest.approx(expected["predictions"][1], abs=5e-3)


def test_a_runs_updates_are_replayed(expected, capsys):
    assert main(["plan", "--run-dir=run", "--update=4", "--json"]) == 0
    update = json.loads(capsys.readouterr().out)
    assert [update["subtask"], *update["batches"][0]["ids"]] == expected["batches"][0][0]
