"""Runs with criteria: on other ranks, killed, resumed, fine-tuned, evaluated and exported."""

import hashlib
import json
import re
import shutil

import pytest
import torch

import taskdata
from tests.support.commands import (
    SHARDED,
    differing_tensors,
    figures,
    newest_update,
    read_metrics,
    run_training,
    saved_tensors,
    start_training,
)
from tests.support.objectives import TINY, mixed_run, source, subtasks, write_rows

DDP = "distributed_training.ddp_backend=pytorch_ddp"


def assert_same_losses(run_dir, expected_dir):
    found, expected = figures(run_dir), figures(expected_dir)
    assert [line["subtask"] for line in found] == [line["subtask"] for line in expected]
    for key in ("loss", "grad_norm"):
        assert [line.get(key, 0) for line in found] == pytest.approx(
            [line.get(key, 0) for line in expected], rel=1e-3
        )


def test_each_sub_task_trains_and_is_validated_with_its_own_loss(one_rank):
    lines = {line["subtask"]: line for line in read_metrics(one_rank)}
    own = {"audio": "explained", "speech": "too_short", "captions": "temperature"}
    assert all(key in lines[name] for name, key in {**own, "kinds": "accuracy"}.items())
    assert "explained" not in lines["speech"]
    assert {line["subtask"] for line in read_metrics(one_rank, "valid")} == lines.keys()
    heads = taskdata.load_model(one_rank).criteria
    assert list(heads) == ["captions", "kinds", "speech"]
    assert saved_tensors(one_rank)["optimizer.criteria.speech.head.weight.exp_avg"].any()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "backend"), [(2, DDP), (4, SHARDED)])
def test_killed_and_resumed_on_other_ranks_a_run_has_the_same_losses(
    table, tmp_path, one_rank, ranks, backend
):
    keys = "checkpoint.save_interval_updates=2", backend
    job = start_training([*mixed_run(table, tmp_path, ranks), *keys], ranks)
    job.wait_until(lambda: newest_update(tmp_path) >= 4)
    job.kill()
    assert newest_update(tmp_path) < 12
    others = ranks // 2
    run_training([*mixed_run(table, tmp_path, others), *keys], others).succeeded()
    assert_same_losses(tmp_path, one_rank)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_each_criterion_trains_in_bf16_under_fsdp(table, tmp_path, one_rank, cpu):
    keys = f"common={{bf16: true, cpu: {cpu}}}", SHARDED, "lr_scheduler.max_update=12"
    run_training([*mixed_run(table, tmp_path, 1), *keys, "optimization.max_update=6"]).succeeded()
    found, expected = read_metrics(tmp_path), read_metrics(one_rank)[:6]
    assert len({line["subtask"] for line in found}) == 4
    # A GPU's dropout is another.
    tolerance = 0.05 if cpu else 0.5
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], rel=tolerance)


def test_a_preview_shows_pretrainings_masks_only_where_they_are_drawn(table, tmp_path, command):
    keys = *mixed_run(table, tmp_path, 1), "--batches=1", f"--out={tmp_path}/page.html", "--json"
    subtasks = json.loads(command("preview", *keys))["subtasks"].items()
    assert [name for name, each in subtasks if each["shown"][0]["masks_drawn_by"]] == ["audio"]


@pytest.mark.slow
def test_a_stop_changes_no_weight(table, tmp_path, one_rank, train):
    keys = [*mixed_run(table, tmp_path, 1), "lr_scheduler.max_update=12"]
    train(*keys, "optimization.max_update=5").succeeded()
    train(*keys).succeeded()
    assert differing_tensors(tmp_path, one_rank) == []


def alone(keys, run_dir, *more):
    name = keys.split("_name: ")[1].split(",")[0]
    limits = "optimization={max_update: 1, lr: 0}", f"checkpoint.save_dir={run_dir}"
    return [f"--task={name}", f"task={keys}", TINY[1], *limits, *more]


def report(output):
    return dict(re.findall("(Taken|New|Dropped): (.*)", output))


def relabelled(table, folder, names):
    for split in ("train", "valid"):
        rows = [json.loads(line) for line in (table / f"{split}.jsonl").read_text().splitlines()]
        rows = [{**row, "image": f"{table}/{row['image']}"} for row in rows]
        kept = [{**row, "label": names[row["label"]]} for row in rows if row["label"] in names]
        write_rows(folder / f"{split}.jsonl", kept)
    return folder


def test_fine_tuning_takes_a_head_of_the_same_classes_and_says_what_it_took(
    table, tmp_path, one_rank, train
):
    start = f"checkpoint.finetune_from_model={one_rank}"
    said = report(train(*alone(subtasks(table)["kinds"], tmp_path, start)).succeeded())
    assert said["Taken"].startswith("blocks, criteria.paired, encoders.image")
    assert said["New"] == "none"
    assert said["Dropped"].startswith("criteria.captions, criteria.speech, encoders.audio")
    was, now = saved_tensors(one_rank), saved_tensors(tmp_path)
    assert now["model.criteria.paired.head.weight"].equal(was["model.criteria.kinds.head.weight"])


@pytest.mark.parametrize("fields", ["[text,image]", "{text: , image: }"])
def test_fine_tuning_and_its_resume_prepare_pictures_as_pretraining_did(
    table, tmp_path, one_rank, train, fields
):
    keys = f"{{_name: paired, {source(table)}, fields: {fields}, criterion: contrastive}}"
    arguments = alone(keys, tmp_path, f"checkpoint.finetune_from_model={one_rank}")
    for last in (1, 2):
        train(*arguments, f"optimization.max_update={last}").succeeded()
        saved = taskdata.load_config(tmp_path / "config.yaml").task.fields
        assert (list(saved), saved.image.input_size) == (["text", "image"], 32)


def test_fine_tuning_on_text_alone_keeps_the_saved_kind_of_model(table, tmp_path, one_rank, train):
    keys = f"{{_name: masked_lm, data: {table}/train.jsonl, label_column: label}}"
    start = "task.criterion=cross_entropy", f"checkpoint.finetune_from_model={one_rank}"
    assert report(train(*alone(keys, tmp_path, *start)).succeeded())["New"] == "criteria.masked_lm"
    train(*alone(keys, tmp_path, *start, "optimization.max_update=2")).succeeded()


def test_a_best_checkpoint_under_another_criterion_no_longer_counts(table, tmp_path, train):
    keys = alone(subtasks(table)["kinds"], tmp_path, TINY[0])
    train(*keys, "task.criterion=model").succeeded()
    assert "the highest top1" in train(*keys, "optimization.max_update=2").succeeded()
    assert "paired" in taskdata.load_model(tmp_path / "checkpoint_best").criteria


def test_a_head_for_as_many_other_classes_starts_anew(table, tmp_path, one_rank, train):
    other = relabelled(table, tmp_path, dict(zip("xyz", "abc", strict=True)))
    start = f"checkpoint.finetune_from_model={one_rank}"
    said = report(train(*alone(subtasks(other)["kinds"], tmp_path / "run", start)).succeeded())
    assert said["New"] == "criteria.paired"


def test_fine_tuning_keeps_the_letters_and_words_that_cover_its_data(
    table, tmp_path, one_rank, train
):
    row = {"audio": f"{table}/media/train-00.wav", "image": f"{table}/media/train-00.png"}
    write_rows(tmp_path / "train.jsonl", [{**row, "text": "ba"}])
    for name in ("speech", "captions"):
        keys = alone(subtasks(tmp_path)[name], tmp_path / name)
        output = train(*keys, f"checkpoint.finetune_from_model={one_rank}").succeeded()
        assert report(output)["New"] == "none"


def test_a_resume_keeps_a_dropped_sub_tasks_head_and_refuses_other_classes(
    table, tmp_path, one_rank, train
):
    run = shutil.copytree(one_rank, tmp_path / "run", symlinks=True)
    keys = [*mixed_run(table, run, 1), "optimization.max_update=13"]
    other = relabelled(table, tmp_path, dict(zip("xyz", "abc", strict=True)))
    for change in (f"task.extra.kinds={{{source(other)}}}", "task.extra.kinds.criterion=model"):
        error = train(*keys, change, "checkpoint.reset_dataloader=true").refused()
        assert 'has trained "kinds" with the criterion cross_entropy' in error
    train(*keys, "task.extra.speech.ratio=0", "task.audio.criterion=cross_entropy").succeeded()
    was, now = (taskdata.load_model(each).criteria for each in (one_rank, run))
    assert list(now) == ["audio", "captions", "kinds", "speech"]
    assert now["speech"].head.weight.equal(was["speech"].head.weight)
    inputs = taskdata.load_preprocessor(run)(f"{table}/media/train-00.wav", "speech")
    assert inputs["source"].shape == (1, 6000)


def test_other_data_is_scored_by_its_classes_names(table, tmp_path, one_rank, command):
    def results(name, *keys):
        arguments = f"--run-dir={one_rank}", "--split=valid", f"--out={tmp_path / name}"
        command("evaluate", *arguments, "--subtask=kinds", *keys)
        lines = (tmp_path / name / "results.jsonl").read_text().splitlines()
        return {line["address"][-12:]: line for line in map(json.loads, lines)}

    other = relabelled(table, tmp_path, {"x": "new", "z": "z"})
    own, found = results("own"), results("other", f"task.extra.kinds={{{source(other)}}}")
    assert [line["label"] for line in found.values()] == [-100, 1, -100]
    assert found["valid-02.png"]["loss"] == pytest.approx(own["valid-02.png"]["loss"], rel=1e-5)
    assert found["valid-02.png"]["logits"][1] == pytest.approx(
        own["valid-02.png"]["logits"][2], abs=1e-5
    )


def test_an_export_holds_heads_classes_and_letters(table, tmp_path, one_rank, command):
    command("export", f"--run-dir={one_rank}", f"--out={tmp_path}/all")
    model, saved = taskdata.load_model(tmp_path / "all"), taskdata.load_model(one_rank)
    assert model.criteria["kinds"].classes == ["x", "y", "z"]
    assert model.criteria["speech"].classes == ["", " ", "a", "b", "c"]
    assert model.criteria.state_dict().keys() == saved.criteria.state_dict().keys()
    inputs = taskdata.load_preprocessor(tmp_path / "all")(["abba c", "cab"], "text")
    embeddings = (each.criteria["captions"].predict(each, inputs) for each in (model, saved))
    assert torch.equal(*(each["embedding"] for each in embeddings))
    evaluate = "evaluate", f"--run-dir={tmp_path}/all", "--split=valid", f"--out={tmp_path}/scores"
    changed = "--subtask=captions", f"task={{{source(table)}, criterion: {{embed_dim: 4}}}}"
    assert "another shape" in command(*evaluate, *changed, code=2)
    command("export", f"--run-dir={one_rank}", f"--out={tmp_path}/audio", "--modality=audio")
    assert list(taskdata.load_model(tmp_path / "audio").criteria) == ["speech"]
    command("export", f"--run-dir={one_rank}", f"--out={tmp_path}/teacher", "--teacher")
    assert not hasattr(taskdata.load_model(tmp_path / "teacher"), "criteria")
    (tmp_path / "all/criteria.json").write_text("{}")
    with pytest.raises(taskdata.TaskdataError, match=r"criteria\.json fails its checksum"):
        taskdata.load_model(tmp_path / "all")


def test_an_export_whose_tasks_have_no_names_imports_nothing(table, tmp_path, one_rank, command):
    command("export", f"--run-dir={one_rank}", f"--out={(out := tmp_path / 'model')}")
    inputs, record = (
        json.loads((out / f"{n}.json").read_text()) for n in ("preprocessing", "export")
    )
    inputs["audio"]["task"] = {"sampler": "this:Zen"}
    (out / "preprocessing.json").write_text(text := json.dumps(inputs))
    record["sha256"]["preprocessing.json"] = hashlib.sha256(text.encode()).hexdigest()
    (out / "export.json").write_text(json.dumps(record))
    keys = "--split=valid", f"--out={tmp_path}/scores", f"task.audio={{{source(table)}}}"
    assert "never imports anything" in command("evaluate", f"--run-dir={out}", *keys, code=2)


PLUGIN = """
import torch
import taskdata

@taskdata.register_criterion("both")
class Both(taskdata.Criterion):
    def __init__(self, cfg):
        super().__init__()

    def build_heads(self):
        self.head = torch.nn.Linear(self.feature_size, len(self.classes))

    def forward(self, model, batch):
        assert batch["net_input"]["padding_mask"].device == self.head.weight.device
        own = model(**batch["net_input"])
        logits = self.head(self.pooled_features(model, batch["net_input"]))
        words = self.pooled_features(model, batch["fields"]["text"])
        extra = torch.nn.functional.cross_entropy(logits, batch["target"]) + words.square().mean()
        return taskdata.Loss(own.total + extra * own.count, own.count, {"extra": extra})
"""


@pytest.mark.slow
def test_a_plugins_criterion_may_use_the_models_loss_and_any_field_under_fsdp(table, tmp_path):
    (tmp_path / "both.py").write_text(PLUGIN)
    keys = f"{{_name: paired, {source(table)}, fields: [audio, text, label], criterion: both}}"
    for name, ranks, backend in (("one", 1, DDP), ("two", 2, SHARDED)):
        limits = f"optimization={{max_update: 3, lr: 0.01, update_freq: {2 // ranks}}}"
        own = f"--user-dir={tmp_path}/both.py", TINY[0], "task.batch_size=3", limits, backend
        run_training(alone(keys, tmp_path / name, *own), ranks).succeeded()
    assert_same_losses(tmp_path / "two", tmp_path / "one")
    assert read_metrics(tmp_path / "two")[0]["extra"] > 0
    with pytest.raises(taskdata.TaskdataError, match='needs the criterion "both" from the module'):
        taskdata.load_model(tmp_path / "two")
