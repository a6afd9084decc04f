"""The trainer under a mix that changes, and with updates to step over."""

import pytest
import torch

import taskdata
from tests.support.commands import (
    SHARDED,
    differing_tensors,
    newest_update,
    points,
    read_metrics,
    run_training,
    saved_tensors,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def order(run):
    return [line["subtask"] for line in read_metrics(run)]


def of_mode(tensors, mode):
    return {name: tensor for name, tensor in tensors.items() if f".{mode}." in name}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_added_encoder_starts_afresh_and_a_dropped_one_is_kept(train, small_run, run, ranks):
    keys = [*small_run, "dataset.disable_validation=true"]
    train(*keys, "task.image_ratio=0", "optimization.max_update=4").succeeded()
    before = saved_tensors(run)
    keys += ["task.mix.weights={audio: 0, image: 1, text: 1}", "optimization.max_update=10"]
    later = train(*keys) if ranks == 1 else run_training([*keys, SHARDED], ranks)
    assert '"audio" is dropped; "image" is added with 50% of the updates' in later.succeeded()
    assert order(run)[4:] == ["image", "text"] * 3

    after = saved_tensors(run)
    assert of_mode(before, "audio")
    assert all(torch.equal(own, after[name]) for name, own in of_mode(before, "audio").items())
    for mode in ("image", "text"):
        steps = [own for name, own in of_mode(after, mode).items() if name.endswith(".step")]
        assert max(steps) == order(run).count(mode)
    assert list(taskdata.load_model(run).encoders) == ["audio", "image", "text"]


def test_dropping_the_text_with_the_longest_blocks_keeps_its_positions(
    train, run, corpus, small_run
):
    long = f"task.extra.long={{_name: masked_lm, data: {corpus}/text, tokens_per_sample: 40}}"
    keys = [*small_run, "task.audio_ratio=0", "task.image_ratio=0"]
    train(*keys, long, "optimization.max_update=1").succeeded()
    assert '"long" is dropped' in train(*keys, "optimization.max_update=2").succeeded()
    assert taskdata.load_model(run).cfg.modalities["text"].max_source_positions == 40


def test_a_dropped_text_keeps_its_dictionary_in_later_checkpoints(train, run, small_run):
    keys = [*small_run, "task.audio_ratio=0", "dataset.disable_validation=true"]
    train(*keys, "optimization.max_update=1").succeeded()
    expected = taskdata.load_preprocessor(run)(["w1 w2 w3"], "text")["source"]
    train(*keys, "task.text_ratio=0", "optimization.max_update=2").succeeded()
    assert torch.equal(taskdata.load_preprocessor(run)(["w1 w2 w3"], "text")["source"], expected)


def pair(run, *keys):
    subtasks = (
        "task={_name: multimodal_pretraining, extra: {a: {_name: points}, b: {_name: points}}}"
    )
    own = [key for key in points(run) if key != "--task=points"]
    return [*own, subtasks, "model._name=centre", "dataset.disable_validation=true", *keys]


@pytest.mark.parametrize("reset", [False, True])
def test_a_schedule_added_on_a_resume_goes_by_the_runs_updates(train, run, reset):
    train(*pair(run, "task.extra.a.ratio=0.25", "optimization.max_update=20")).succeeded()
    anneal = "task.mix={weights: {a: 1, b: 0}, schedule: [{update: 23, weights: {a: 0, b: 1}}]}"
    keys = anneal, f"checkpoint.reset_dataloader={reset}", "optimization.max_update=24"
    assert "From update 23: a 0%, b 100%" in train(*pair(run, *keys)).succeeded()
    assert order(run)[20:] == list("aabb")


def test_skipped_updates_take_no_step_and_later_ones_keep_their_data(train, tmp_path):
    def losses(name, *keys):
        frozen = "optimization={max_update: 30, lr: 0, update_freq: 2}", "task.extra.a.echo=2"
        train(*pair(tmp_path / name, *frozen, *keys)).succeeded()
        lines = read_metrics(tmp_path / name)
        return {line["update"]: (line["epoch"], line["subtask"], line["loss"]) for line in lines}

    whole = losses("whole")
    stepped = losses("stepped", "optimization.skip_updates=[1, 5-19, 12-20, 29-40]")
    assert stepped == {update: whole[update] for update in [2, 3, 4, *range(21, 29)]}
    assert newest_update(tmp_path / "stepped") == 30
    assert (tmp_path / "stepped/finished").exists()


def test_a_run_with_skipped_updates_resumes_exactly_from_a_save_that_fell_among_them(
    train, tmp_path
):
    keys = "optimization.skip_updates=4-6", "lr_scheduler.max_update=9", "task.mix.temperature=1"
    saving = "checkpoint={save_interval_updates: 5, keep_interval_updates: -1}"
    train(*pair(tmp_path / "whole", *keys, saving, "optimization.max_update=9")).succeeded()
    assert (tmp_path / "whole/checkpoint_00000006").exists()
    for last in (3, 5, 9):
        result = train(*pair(tmp_path / "stopped", *keys, f"optimization.max_update={last}"))
        assert "already been trained" not in result.succeeded()
    assert differing_tensors(tmp_path / "whole", tmp_path / "stopped") == []


def test_it_warns_when_updates_to_skip_have_been_made(train, run):
    train(*pair(run, "optimization={max_update: 4, skip_updates: [2]}")).succeeded()
    later = train(*pair(run, "optimization={max_update: 6, skip_updates: [2-5]}")).succeeded()
    assert "update 3 has already been trained on" in later
    assert [line["update"] for line in read_metrics(run)] == [1, 3, 4, 6]


@pytest.mark.parametrize("given", ["0", "9-3", "soon", "[[1, 2]]", "-4"])
def test_a_wrong_range_of_updates_is_refused(train, run, given):
    assert "skip_updates" in train(*pair(run, f"optimization.skip_updates={given}")).refused()
