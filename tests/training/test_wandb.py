"""`common.wandb_project`, offline, by reading back the files that W&B would upload."""

import json
import os
import re
import struct
import sys
from types import SimpleNamespace

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import commands

_BLOCK, _HEADER = 1 << 15, 7


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    assert os.environ["WANDB_MODE"] == "offline"
    for name in ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


@pytest.fixture
def watched(corpus, tmp_path):
    return [
        *(
            "--task=masked_lm",
            f"task={{data: {corpus}/text, tokens_per_sample: 24, batch_size: 3}}",
        ),
        *("model={embed_dim: 8, depth: 1, num_heads: 2}", f"checkpoint.save_dir={tmp_path}/run"),
        *("common={log_interval: 1, wandb_project: trial}", "dataset.validate_interval_updates=2"),
        *("optimization.max_update=6", "checkpoint.save_interval_updates=2"),
    ]


def records(path):
    """The file is a log of LevelDB's: blocks of chunks, of which one or more make a record."""
    content, at, record = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record += content[at + _HEADER : (at := at + _HEADER + size)]
        if kind in (1, 4) and at <= len(content):  # A whole record, or the last part of one.
            yield Record.FromString(record)
            record = b""


def sent(run_dir, kind):
    paths = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    return [getattr(each, kind) for path in paths for each in records(path) if each.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def points(run_dir):
    rows = (values(history.item) for history in sent(run_dir, "history"))
    return [(key, row["update"], row[key]) for row in rows for key in row if "/" in key]


def logged(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [
        (f"{line['split']}/{line['subtask']}/{key}", line["update"], line[key])
        for line in lines
        for key in line.keys() - {"split", "subtask", "update", "epoch"}
    ]


def losses(found):
    return sorted(point for point in found if point[0].endswith("/loss"))


def test_it_gets_what_the_file_does_even_if_it_is_turned_on_later(
    train, watched, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        train(*watched, "optimization.max_update=2").succeeded()
        wandb.teardown()
    assert not points(tmp_path / "run")
    train(*watched).succeeded()
    assert sorted(points(tmp_path / "run")) == sorted(logged(tmp_path / "run"))
    assert len(losses(points(tmp_path / "run"))) == 6 + 3
    (run,) = sent(tmp_path / "run", "run")
    assert (run.project, run.display_name) == ("trial", "run")
    assert "update" in [metric.step_metric for metric in sent(tmp_path / "run", "metric")]


@pytest.mark.slow
def test_a_resume_after_a_kill_goes_on_in_the_same_run_and_repeats_no_point(
    train, watched, tmp_path
):
    watched += commands.CUED
    job = commands.start_training(watched, env={"HANG": "0:4"})
    job.wait_for("hanging")
    run = tmp_path / "run"
    job.wait_until(lambda: 3 in [update for _, update, _ in points(run)], interval=0.1)
    job.wait_until(lambda: commands.newest_update(run) == 2)
    job.kill()
    train(*watched).succeeded()
    assert losses(points(run)) == losses(logged(run))
    first, second = sent(run, "run")
    assert first.run_id == second.run_id
    assert [history.step.num for history in sent(run, "history")] == list(range(6 + 3))


def test_steps_that_never_reached_the_server_are_sent_again(train, watched, tmp_path, monkeypatch):
    def as_if_online(init=wandb.init, **arguments):
        run = init(**arguments)
        methods = {name: getattr(run, name) for name in ("id", "define_metric", "log", "finish")}
        return SimpleNamespace(**methods, offline=False, disabled=False, step=1)

    train(*watched, "optimization.max_update=2").succeeded()
    monkeypatch.setattr(wandb, "init", as_if_online)
    train(*watched, "optimization.max_update=3").succeeded()
    rows = [(row.step.num, values(row.item)["update"]) for row in sent(tmp_path / "run", "history")]
    assert rows == [(0, 1), (1, 2), (2, 2), (1, 2), (2, 2), (3, 3), (4, 3)]


def test_a_folder_without_checkpoints_starts_another_run(train, watched, tmp_path):
    run, once = tmp_path / "run", "optimization.max_update=1"
    train(*watched, once).succeeded()
    for checkpoint in run.glob("checkpoint_*"):
        checkpoint.rename(tmp_path / checkpoint.name)
    train(*watched, once).succeeded()
    assert len({each.run_id for each in sent(run, "run")}) == 2
    assert len(losses(points(run))) == 2 * 2


def test_it_gets_the_config_but_no_secret(train, watched, tmp_path, monkeypatch):
    watched += [
        "storage.options.s3={secret: hunter2, endpoint_url: 'http://me:hunter3@127.0.0.1:1'}"
    ]
    monkeypatch.setattr(sys, "argv", ["taskdata-train", *watched])
    train(*watched, "optimization.max_update=1").succeeded()
    (run,) = sent(tmp_path / "run", "run")
    assert values(run.config.update)["storage"]["options"]["s3"]["secret"] == "<hidden>"
    written = [path for path in tmp_path.glob("run/wandb/**/*") if path.is_file()]
    assert [path for path in written if re.search(rb"hunter\d", path.read_bytes())] == []


def test_without_its_extra_it_says_what_to_install(train, watched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb.sdk", None)
        assert "pip install wandb" in train(*watched).refused()


def test_a_name_that_is_no_projects_is_explained(train, watched):
    assert "common.wandb_project: " in train(*watched, "common.wandb_project=a/b").refused()
