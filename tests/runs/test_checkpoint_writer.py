"""Checkpoints that are written while training goes on."""

import signal
from unittest.mock import Mock

import pytest
import torch

from taskdata.errors import StateError
from taskdata.runs import checkpoint_writer
from taskdata.runs.checkpoints import list_checkpoints, read_state
from taskdata.runs.tensor_files import save_tensors, share_of
from taskdata.system.ranks import Ranks
from tests.support import commands
from tests.support.commands import CUED, SHARDED, read_metrics, run_training, start_training

slow, cuda = pytest.mark.slow, pytest.mark.cuda
CPU = torch.device("cpu")
WAITING = "checkpoint.write_checkpoints_asynchronously=false"
EVERY_THREE = "checkpoint.save_interval_updates=3", "dataset.validate_interval_updates=3"


def saved_updates(run_dir):
    return sorted(read_state(path)["progress"]["update"] for path in list_checkpoints(run_dir))


def timeless_contents(run_dir):
    """The length of metrics.jsonl depends on the clock, and so do the files that record it."""
    found = {}
    for checkpoint in list_checkpoints(run_dir):
        state = read_state(checkpoint)
        logged = (run_dir / "metrics.jsonl").read_bytes()[: state["progress"].pop("metrics_bytes")]
        found[checkpoint.name] = state, logged.count(b"\n")
        for path in checkpoint.iterdir():
            is_timed = path.name in ("state.json", "validated", "manifest.json")
            found[checkpoint.name, path.name] = None if is_timed else path.read_bytes()
    return found


@slow
@pytest.mark.parametrize(("ranks", "keys"), [(1, []), (2, []), (2, [SHARDED])])
def test_a_write_that_training_overtakes_gives_a_synchronous_saves_files(
    corpus, tmp_path, ranks, keys
):
    def run(name, *own, **options):
        arguments = [*commands.small_run(corpus, tmp_path / name), *CUED, *EVERY_THREE, *keys]
        return run_training([*arguments, "optimization.max_update=7", *own], ranks, **options)

    output = run("ahead", env={"HOLD_SAVE": f"{ranks - 1}:6"}).succeeded()
    assert output.index("train | update 5") < output.index("checkpoint_00000003 in")
    output = run("waiting", WAITING).succeeded()
    assert output.index("checkpoint_00000003 in") < output.index("valid | update 3")
    assert saved_updates(tmp_path / "ahead") == [3, 6, 7]
    assert timeless_contents(tmp_path / "ahead") == timeless_contents(tmp_path / "waiting")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_a_save_holds_the_work_queued_before_it_and_none_after_it(tmp_path, device):
    weight = torch.zeros(2048, 1024, device=device).t()
    with checkpoint_writer.CheckpointWriter(Ranks(0, 1, weight.device), -1, 60) as writer:
        for update in (1, 2):
            for _ in range(20):
                weight += 1
            writer.save(tmp_path / f"{update}", {"weight": weight}, {}, {}, None, wait=False)
        weight += 1
    for update in (1, 2):
        assert (commands.saved_tensors(tmp_path / f"{update}")["weight"] == 20 * update).all()


def test_the_copy_is_made_once_and_not_at_all_for_a_save_that_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", allocate := Mock(wraps=torch.empty_like))
    counts = []
    with checkpoint_writer.CheckpointWriter(Ranks(0, 1, CPU), -1, 60) as writer:
        for number, wait in enumerate([True, False, False]):
            writer.save(tmp_path / f"{number}", {"weight": torch.ones(3)}, {}, {}, None, wait)
            counts.append(allocate.call_count)
    assert counts == [0, 1, 1]


def test_ranks_share_out_what_they_all_hold():
    tensors = {f"w{size}": torch.zeros(size) for size in range(1, 25)}
    shares = [share_of(tensors, Ranks(rank, 4, CPU)).tensors for rank in range(4)]
    assert sorted(name for share in shares for name in share) == sorted(tensors)
    assert [sum(map(len, share.values())) for share in shares] == [75] * 4


def test_ranks_that_would_share_out_different_tensors_are_refused(tmp_path):
    first = share_of({"a": torch.zeros(1)}, Ranks(0, 2, CPU))
    second = share_of({"a": torch.zeros(1), "b": torch.zeros(2)}, Ranks(1, 2, CPU))
    with pytest.raises(StateError, match="hold different tensors"):
        save_tensors(first, tmp_path, Mock(gather=lambda own: [own, second.digest]))


@slow
def test_without_room_for_a_copy_training_waits_and_says_so_once(train, small_run, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "free_bytes", lambda: 100_000)
    output = train(*small_run, EVERY_THREE[0], "optimization.max_update=7").succeeded()
    assert output.count("Training waits for each checkpoint") == 1
    assert output.index("checkpoint_00000006 in") < output.index("train | update 7")


@slow
def test_until_a_checkpoint_is_whole_nothing_is_pruned_and_nothing_points_at_it(
    small_run, tmp_path
):
    run_dir, keeping = tmp_path / "run", "checkpoint.keep_interval_updates=1"
    run_training([*small_run, *CUED, "optimization.max_update=1"]).succeeded()
    # With other validation data, the next validation is sure to be the best.
    arguments = [*small_run, *CUED, *EVERY_THREE, keeping, "task.image.valid_subset=train"]
    job = start_training(arguments, env={"HOLD_SAVE": "0:7"})
    job.wait_for("train | update 6")
    job.kill()
    assert (saved_updates(run_dir), len(list(run_dir.glob(".saving-*")))) == ([1], 1)
    assert len(read_metrics(run_dir)) == 6
    assert (run_dir / "checkpoint_best").readlink().name == "checkpoint_00000001"
    run_training([*arguments, "optimization.max_update=4"]).succeeded()
    assert [line["update"] for line in read_metrics(run_dir)] == [1, 2, 3, 4]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize(("cue", "code", "saved"), [("SIGTERM", 0, [3, 5]), ("RAISE", 1, [3])])
def test_a_stop_or_an_error_waits_for_the_write(
    small_run, tmp_path, monkeypatch, ranks, cue, code, saved
):
    monkeypatch.setenv("HOLD_SAVE", "0:5")
    monkeypatch.setenv(cue, f"{ranks - 1}:5")
    jobs = commands.start_ranks([*small_run, *CUED, *EVERY_THREE], ranks)
    assert [job.finish().code for job in jobs] == [code] * ranks
    assert saved_updates(tmp_path / "run") == saved
    assert (tmp_path / "run/checkpoint_best/validated").exists()


def test_an_error_in_training_and_a_failed_write_are_both_reported(small_run):
    cues = {"HOLD_SAVE": "0:5", "FILL_DISK": "0:4", "RAISE": "0:5"}
    code, output = run_training([*small_run, *CUED, EVERY_THREE[0]], env=cues)
    assert (code, output.splitlines()[-1]) == (1, "ZeroDivisionError: on cue")
    assert "checkpoint_00000003: File too large" in output


@slow
def test_a_second_ctrl_c_gives_the_write_up(small_run, tmp_path):
    cues = {"SIGINT": "0:5", "HANG": "0:5", "HOLD_SAVE": "0:5"}
    job = start_training([*small_run, *CUED, EVERY_THREE[0]], env=cues)
    job.wait_for("hanging")
    job.process.send_signal(signal.SIGINT)
    code, output = job.finish()
    assert (code, "Traceback" in output, saved_updates(tmp_path / "run")) == (130, False, [])


@slow
@pytest.mark.parametrize(("ranks", "keys"), [(1, []), (2, []), (2, [SHARDED])])
def test_one_ranks_full_disk_stops_all_ranks_before_the_next_save(
    small_run, tmp_path, monkeypatch, ranks, keys
):
    run_dir = tmp_path / "run"
    run_training([*small_run, *CUED, "optimization.max_update=1"]).succeeded()
    monkeypatch.setenv("FILL_DISK", f"{ranks - 1}:100")
    arguments = [*small_run, *CUED, *keys, "optimization={skip_updates: [2-99], max_update: 200}"]
    arguments += ["dataset={validate_interval: 0, validate_interval_updates: 100}"]
    arguments += ["checkpoint={save_interval: 0, save_interval_updates: 100}"]
    arguments += ["checkpoint.keep_interval_updates=1"]
    for job in commands.start_ranks(arguments, ranks):
        error = job.finish().refused()
        assert "checkpoint_00000100: File too large" in error
        assert "checkpoint_00000001 is whole. Make room" in error
    assert (saved_updates(run_dir), list(run_dir.glob(".saving-*"))) == ([1], [])
    assert read_metrics(run_dir)[-1]["update"] < 200
