"""The core's tools know nothing of video, and treat it as they treat their own modalities."""

import json
import re
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch

import taskdata

main = entry_points(group="console_scripts")["taskdata"].load()

TASK = (
    "--task=video_pretraining",
    "task={data: clips, input_size: 32, clip_frames: 8, std: [1,2,3]}",
)


@pytest.fixture(autouse=True)
def clips(tmp_path, write_video, monkeypatch):
    """Of 0.4, 2 and 4 seconds. A clip has 1 second."""
    monkeypatch.chdir(tmp_path)
    return [write_video(tmp_path / f"clips/{count:03}.mp4", count) for count in (10, 50, 100)]


@pytest.fixture
def report(capsys):
    def run(*arguments, code=0):
        assert main([*arguments, "--json"]) == code
        return json.loads(capsys.readouterr().out)["subtasks"]["video_pretraining"]

    return run


def test_check_has_the_plugins_own_findings(report, clips, write_video, capsys):
    write_video(Path("clips/dark.mp4"), [np.full((32, 64, 3), 9, np.uint8)] * 30)
    shutil.copy(clips[0], "clips/twin.mp4")

    def faults(*arguments):
        found = report("check", *TASK, *arguments, code=1)["splits"]["train"]["faults"]
        return {Path(fault["address"]).stem: fault["kind"] for fault in found}

    assert faults() == {"dark": "blank", "twin": "duplicate"}
    assert faults("--allow=blank") == {"twin": "duplicate"}
    assert main(["check", *TASK]) == 1
    assert re.search(r"blank: 1\n.*dark.mp4: it shows one colour", capsys.readouterr().out)


def test_plan_counts_hours_and_what_clips_leave_out(report):
    found = report("plan", *TASK)
    assert (found["tokens"], found["sound_used"]) == (None, None)
    assert found["hours"] == pytest.approx((3 + 8 + 8) / 8 / 3600)
    assert found["cropped"] == pytest.approx(1 - (3 + 8 + 8) / (3 + 16 + 32))


def test_preview_shows_seconds_and_frames_under_their_masks(report):
    found = report("preview", *TASK, "--out=page.html", "--batches=1")
    lengths, (batch,) = found["lengths"], found["shown"]
    assert (lengths["unit"], lengths["shortest"], lengths["longest"]) == ("seconds", 0.4, 4)
    assert lengths["limit"] == {"key": "clip_frames", "at": 1}
    assert (batch["shown_as"], batch["masks_drawn_by"]) == ("clip", "model")
    assert Path("page.html").read_text().count('<svg class="mask"') >= 3 + 8


def test_an_export_preprocesses_as_validation_does(clips, train):
    small = "model={embed_dim: 8, depth: 1, num_heads: 1, average_top_k_layers: 1}"
    run = "optimization.max_update=1", "dataset.num_workers=0"
    assert train(*TASK, small, *run).code == 0
    assert main(["export", "--run-dir=run", "--out=model"]) == 0
    task = taskdata.setup_task(taskdata.load_config("run/config.yaml"))
    task.load_dataset("train")
    (batch,) = task.get_batch_iterator(task.dataset("train"), evaluation=True).next_epoch_itr()
    preprocess = taskdata.load_preprocessor("model")
    given = preprocess([clips[index] for index in batch["id"]], "video")
    assert given.keys() == batch["net_input"].keys()
    assert all(
        torch.equal(given[key], batch["net_input"][key]) for key in ("source", "padding_mask")
    )
    assert taskdata.load_model("model").extract_features(**given)["x"].isfinite().all()
    with pytest.raises(taskdata.DataError, match=r"config\.yaml: .* Check the file"):
        preprocess("run/config.yaml", "video")
