"""Freezing and layer-wise rates in whole runs, where a sub-task may have nothing to learn."""

import shutil

import pytest

from tests.support.commands import (
    SHARDED,
    differing_tensors,
    read_metrics,
    run_training,
    saved_tensors,
)
from tests.support.objectives import mixed_run

DDP = "distributed_training.ddp_backend=pytorch_ddp"


def frozen_run(table, run_dir, ranks, *keys):
    """Before the thaw come updates of pretraining, which has no head, and of two criteria."""
    return [
        *mixed_run(table, run_dir, ranks),
        "optimization={max_update: 6, freeze_finetune_updates: 4}",
        "optimizer={layer_decay: 0.5, groups: {front: {weights: '*.frontend.*', freeze: true}}}",
        "checkpoint={save_interval_updates: 2, keep_interval_updates: -1}",
        "dataset.disable_validation=true",
        *keys,
    ]


@pytest.fixture(scope="module")
def one_rank(table, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one_rank")
    run_training(frozen_run(table, run_dir, 1)).succeeded()
    return run_dir


def assert_thaws_after_four(run_dir):
    def changed(first, last):
        names = differing_tensors(*(run_dir / f"checkpoint_{n:08d}" for n in (first, last)))
        return [name.split(".")[1:] for name in names if ".teacher." not in name]

    assert {line["subtask"] for line in read_metrics(run_dir)[:4]} == {
        "audio",
        "captions",
        "speech",
    }
    assert {parts[0] for parts in changed(2, 4)} == {"criteria"}
    assert {parts[0] for parts in changed(4, 6)} >= {"blocks", "encoders"}
    assert [parts for parts in changed(2, 6) if "frontend" in parts] == []


def test_only_heads_learn_until_the_thaw_and_a_frozen_group_never(one_rank):
    assert_thaws_after_four(one_rank)
    early = saved_tensors(one_rank / "checkpoint_00000004")
    assert {name.split(".")[1] for name in early if name.startswith("optimizer.")} == {"criteria"}


def test_a_sub_task_whose_weights_are_all_frozen_for_good_is_refused(table, tmp_path, train):
    group = "optimizer.groups.front.weights=[blocks.*, encoders.*]"
    result = train(*frozen_run(table, tmp_path, 1, group))
    assert result.code
    assert 'The loss of "audio" depends on no weight that is trained' in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tolerance"), [([DDP], 1e-3), ([SHARDED, "common.bf16=true"], 0.2)]
)
def test_two_ranks_freeze_as_one_does_and_resume_into_the_thaw(
    table, tmp_path, one_rank, keys, tolerance
):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    run_training(frozen_run(table, whole, 2, *keys), 2).succeeded()
    assert_thaws_after_four(whole)
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in read_metrics(run)] for run in (whole, one_rank))
        assert found == pytest.approx(expected, rel=tolerance)
    later = shutil.ignore_patterns("checkpoint_0000000[46]")
    shutil.copytree(whole, stopped, ignore=later)
    run_training(frozen_run(table, stopped, 2, *keys), 2).succeeded()
    assert differing_tensors(whole, stopped) == []
