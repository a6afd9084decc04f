"""The layout of a run, and its stops, change nothing. Every run here is a real process."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support.commands import (
    CUED,
    SHARDED,
    differing_tensors,
    figures,
    newest_update,
    points,
    read_metrics,
    run_training,
    saved_tensors,
    small_run,
)

slow = pytest.mark.slow
DDP = "distributed_training.ddp_backend=pytorch_ddp"


def thirty_updates(corpus, run_dir, ranks):
    keys = f"optimization={{max_update: 30, update_freq: {4 // ranks}, lr: 0.003}}"
    return [*small_run(corpus, run_dir), *CUED, keys, "checkpoint.keep_interval_updates=-1"]


@pytest.fixture(scope="module")
def one_rank(corpus, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one_rank")
    run_training(thirty_updates(corpus, run_dir, 1), fresh=True).succeeded()
    return run_dir


def assert_same_figures(run_dir, expected_dir):
    assert len(read_metrics(run_dir)) == 30
    for line, expected in zip(figures(run_dir), figures(expected_dir), strict=True):
        assert (line.pop("split"), line.pop("subtask")) == (
            expected.pop("split"),
            expected.pop("subtask"),
        )
        assert line.pop("explained") == pytest.approx(
            expected.pop("explained"), abs=1e-4
        )  # Near 0.
        assert line == pytest.approx(expected, rel=1e-4)


@slow
@pytest.mark.parametrize(
    ("ranks", "backend"), [(2, DDP), (2, SHARDED), (1, SHARDED), (4, DDP), (4, SHARDED)]
)
def test_any_split_of_an_update_gives_the_same_losses(corpus, tmp_path, one_rank, ranks, backend):
    """Validation is compared too. Its 2, 2 and 3 batches are fewer than 4 ranks."""
    fresh = (ranks, backend) == (2, SHARDED)  # Ranks must shard alike whatever their hash seeds.
    arguments = [*thirty_updates(corpus, tmp_path, ranks), backend]
    run_training(arguments, ranks, fresh=fresh).succeeded()
    assert_same_figures(tmp_path, one_rank)
    assert {line["samples"] for line in read_metrics(tmp_path, "valid")[:2]} == {5}


@slow
def test_a_checkpoint_resumes_under_the_other_backend_and_any_world_size(
    corpus, tmp_path, one_rank
):
    launches = [(4, SHARDED, 1), (1, DDP, 9), (2, SHARDED, 16), (2, DDP, 24), (1, SHARDED, 30)]
    for ranks, backend, stop in launches:
        arguments = [*thirty_updates(corpus, tmp_path, ranks), backend]
        run_training(arguments, ranks, env={"SIGTERM": f"0:{stop}"}).succeeded()
        assert newest_update(tmp_path) == stop
    run_training(thirty_updates(corpus, tmp_path, 1)).succeeded()  # The last validation is due.
    assert_same_figures(tmp_path, one_rank)
    expected = saved_tensors(one_rank)
    torch.testing.assert_close(saved_tensors(tmp_path), expected, rtol=1e-3, atol=1e-3)


@slow
@pytest.mark.parametrize(("ranks", "backend"), [(1, DDP), (3, DDP), (2, SHARDED)])
def test_a_chain_of_resumes_ends_on_the_same_bits(corpus, tmp_path, ranks, backend):
    def arguments(name):
        keys = "optimization={max_update: 0, max_epoch: 3, update_freq: [2, 1, 3]}", backend
        return [*small_run(corpus, tmp_path / name), *CUED, *keys, "common.log_interval=4"]

    run_training(arguments("whole"), ranks).succeeded()
    epochs_last = read_metrics(tmp_path / "whole", "valid")[0]["update"]
    for stop in (1, epochs_last, epochs_last + 3):
        run_training(arguments("chain"), ranks, env={"SIGUSR1": f"{ranks - 1}:{stop}"}).succeeded()
        assert newest_update(tmp_path / "chain") == stop
    run_training([*arguments("chain"), "dataset.num_workers=0"], ranks).succeeded()
    assert differing_tensors(tmp_path / "chain", tmp_path / "whole") == []
    assert figures(tmp_path / "chain") == figures(tmp_path / "whole")


@slow
def test_a_resume_with_another_width_sees_each_sample_once(tmp_path):
    notes = {"NOTE_SAMPLES": str(tmp_path / "notes")}
    for ranks, update_freq, last_update in [(3, 1, 2), (1, 1, 5), (2, 4, 0)]:
        keys = (
            f"optimization={{update_freq: {update_freq}, max_update: {last_update}, max_epoch: 1}}"
        )
        run_training(points(tmp_path, keys, "task.count=41"), ranks, env=notes).succeeded()
    by_update = defaultdict(set)  # A set, since a filler repeats a batch of its own update.
    for update, *samples in map(json.loads, (tmp_path / "notes").read_text().splitlines()):
        by_update[update].update(samples)
    assert sorted(sample for samples in by_update.values() for sample in samples) == list(range(41))
    assert [line["samples"] for line in read_metrics(tmp_path)] == [
        len(by_update[update]) for update in range(1, 8)
    ]


@pytest.mark.parametrize("backend", [DDP, pytest.param(SHARDED, marks=slow)])
def test_loss_and_gradient_are_means_over_the_updates_global_count(tmp_path, backend):
    keys = "optimization={max_update: 1, update_freq: 8, clip_norm: 0}"
    run_training(points(tmp_path, keys, backend), ranks=2).succeeded()
    # All 12 batches, of unequal counts, and 4 fillers.
    values = np.repeat(np.arange(23) + 1, 1 + np.arange(23) % 5)
    (line,) = read_metrics(tmp_path)
    assert (line["samples"], line["tokens"]) == (23, len(values))
    assert line["loss"] == pytest.approx(np.mean(values**2))
    assert line["grad_norm"] == pytest.approx(2 * values.mean())
    first_moment = saved_tensors(tmp_path)["optimizer.centre.exp_avg"][0]
    assert first_moment.item() == pytest.approx(0.1 * -2 * values.mean())


def test_gradients_are_clipped(tmp_path):
    run_training(points(tmp_path, "optimization={max_update: 1, clip_norm: 0.5}")).succeeded()
    assert saved_tensors(tmp_path)["optimizer.centre.exp_avg"][0].item() == pytest.approx(-0.05)


@slow
@pytest.mark.parametrize("backend", [DDP, SHARDED])
def test_an_idle_encoder_gets_no_step_decay_or_ema_move(corpus, tmp_path, backend):
    keys = "checkpoint={save_interval_updates: 1, keep_interval_updates: -1}"
    arguments = [*small_run(corpus, tmp_path), keys, "optimization.max_update=7", backend]
    run_training([*arguments, "optimizer.weight_decay=0.5"], ranks=2).succeeded()
    for line in read_metrics(tmp_path)[1:]:
        before, after = (tmp_path / f"checkpoint_{line['update'] - back:08d}" for back in (1, 0))
        changed = differing_tensors(before, after)
        modes = {mode for mode in ("audio", "image", "text") if f".{mode}." in str(changed)}
        assert modes == {line["subtask"]}
        assert any(name.startswith("model.teacher.blocks") for name in changed)


@slow
def test_a_run_folder_can_be_moved(corpus, tmp_path, one_rank):
    moved = shutil.copytree(one_rank, tmp_path / "moved", symlinks=True)
    shutil.rmtree(moved / "checkpoint_00000030")
    run_training(thirty_updates(corpus, moved, 1)).succeeded()
    assert differing_tensors(moved, one_rank) == []


@slow
@pytest.mark.parametrize("backend", [DDP, SHARDED])
def test_a_model_with_running_statistics_resumes_on_the_same_bits(tmp_path, backend):
    for name, last_update in (("whole", 6), ("stopped", 3), ("stopped", 6)):
        keys = "model._name=running_sums", "lr_scheduler.max_update=6", backend
        arguments = points(tmp_path / name, *keys, f"optimization.max_update={last_update}")
        # Ranks with hash seeds of their own would walk a set of buffers in different orders.
        run_training(arguments, 2, fresh=last_update == 3).succeeded()
    assert differing_tensors(tmp_path / "whole", tmp_path / "stopped") == []


@slow
def test_a_validation_set_with_fewer_samples_than_ranks_gives_the_same_figures(corpus, tmp_path):
    for ranks in (1, 3):
        keys = (
            f"task.image={{data: {corpus}/image/valid, valid_fraction: 0.01}}",
            "task.audio_ratio=0",
            "task.text_ratio=0",
        )
        steps = f"optimization={{max_update: 1, update_freq: {3 // ranks}}}"
        run_training([*small_run(corpus, tmp_path / str(ranks)), *keys, steps], ranks).succeeded()
    (alone,), (shared,) = (read_metrics(tmp_path / name, "valid") for name in "13")
    assert alone["samples"] == shared["samples"] == 1
    assert shared["loss"] == pytest.approx(alone["loss"], rel=1e-5)
