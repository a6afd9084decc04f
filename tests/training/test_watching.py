import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from taskdata.training.reporting import summary_table
from tests.support.commands import FAULTS, points, read_metrics, run_training
from tests.support.loading import iterator, make_task


def test_a_line_has_the_updates_rates_padding_and_wait(train, corpus, tmp_path):
    data = f"task.data={corpus}/audio", "task.enable_padding=true"
    keys = "optimization.max_update=1", "model.depth=1", f"checkpoint.save_dir={tmp_path}"
    train("--task=audio_pretraining", *data, *keys).succeeded()
    (batch,), (line,) = iterator(make_task("audio_pretraining", *data)), read_metrics(tmp_path)
    assert (line["samples"], line["tokens"]) == (18, batch["ntokens"])
    assert line["padding_share"] == pytest.approx(batch["net_input"]["padding_mask"].numpy().mean())
    assert line["samples_per_second"] * line["seconds"] == pytest.approx(18)
    assert line["tokens_per_second"] * line["seconds"] == pytest.approx(batch["ntokens"])
    assert 0 < line["data_wait"] < line["seconds"]


def test_tensorboard_gets_what_the_file_does(train, small_run, tmp_path):
    train(*small_run, f"common.tensorboard_logdir={tmp_path}/board").succeeded()
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    for split, figure in (("train", "loss"), ("train", "data_wait"), ("valid", "loss")):
        lines = [
            line for line in read_metrics(tmp_path / "run", split) if line["subtask"] == "text"
        ]
        logged = {event.step: event.value for event in events.Scalars(f"{split}/text/{figure}")}
        assert logged == pytest.approx({line["update"]: line[figure] for line in lines})


def test_tensorboard_without_its_extra_says_what_to_install(train, small_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in train(*small_run, "common.tensorboard_logdir=x").refused()


@pytest.mark.slow
def test_a_slow_loader_is_pointed_out_once(tmp_path):
    keys = "task={delay: 0.05, batch_size: 1}", "optimization.max_update=45"
    output = run_training(points(tmp_path, *keys, "dataset.num_workers=0"))
    assert output.succeeded().count("The loader is the bottleneck") == 1
    assert "dataset.worker_type=process" in output.output


def test_the_wait_for_a_batch_is_charged_to_its_own_subtask(tmp_path):
    keys = [
        f"task.extra.{name}={{_name: points, batch_size: 1, delay: {delay}}}"
        for name, delay in (("fast", 0), ("slow", 0.2))
    ]
    keys += ["model._name=centre", "optimization.max_update=10", f"checkpoint.save_dir={tmp_path}"]
    keys += ["dataset.num_workers=0"]  # Workers would load ahead, and shorten the wait.
    run_training([FAULTS, "--task=multimodal_pretraining", *keys]).succeeded()
    fast, slow = read_metrics(tmp_path)
    assert slow["seconds"] >= slow["data_wait"] >= 1
    assert fast["seconds"] < slow["seconds"]


def test_the_summary_has_a_first_loss_only_if_a_later_one_was_logged():
    lines = [
        {"split": "train", "subtask": name, "updates": 3, "loss": loss}
        for name, loss in [("thrice", 4), ("once", 5), ("thrice", 3), ("thrice", 2)]
    ]
    _, once, thrice, _, note = summary_table(lines).split("\n")
    assert once.split() == ["once", "3", "-", "5.000", "-"]
    assert thrice.split() == ["thrice", "9", "4.000", "2.000", "-"]
    assert "common.log_interval" in note
    assert "common.log_interval" not in summary_table(lines[2:])
