"""A run keeps the values and the dictionary that it began with."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import taskdata
from taskdata.cli.main import main
from taskdata.config.sources import leaves
from tests.release import store
from tests.support.commands import SHARDED, read_metrics, run_training, saved_tensors
from tests.support.files import write_text

ALL_FIT = r"fits (\d+) of this model's \1 tensors"
TEXT = (
    *("--task=multimodal_pretraining", "task.text={data: a.txt, tokens_per_sample: 12}"),
    *("model={embed_dim: 8, depth: 1, num_heads: 1}", "optimization.max_update=2"),
    *("task.text.batch_size=2", "checkpoint={save_dir: run, keep_interval_updates: 1}"),
)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Moves into what 0.1.0 stored, where `bare.yaml` is its run's config less the model."""
    monkeypatch.chdir(shutil.copytree(store.STORED / "0.1.0", tmp_path / "stored"))
    given = yaml.safe_load(Path("run.yaml").read_text())
    del given["model"]
    Path("bare.yaml").write_text(yaml.safe_dump(given))
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def text_run(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(Path("a.txt"), 20)
    Path("b.txt").write_text("w3 w3 w3 novel w1 w2\n" * 20)
    train(*TEXT).succeeded()
    return dictionary_of("run")


def dictionary_of(run):
    return max(Path(run).glob("checkpoint_0*/dict.txt")).read_text()


def saved_keys(run="run"):
    return dict(leaves(yaml.safe_load(Path(run, "config.yaml").read_text())))


def printed_keys(train, *arguments):
    return dict(leaves(yaml.safe_load(train(*arguments, "--print-config").succeeded())))


@pytest.mark.parametrize("config", ["run.yaml", "bare.yaml"])
def test_a_released_run_goes_on_as_it_would_have(released, train, config):
    before = saved_keys()
    for last in (6, store.LAST_UPDATE):
        output = train(f"--config={config}", f"optimization.max_update={last}").succeeded()
        assert "Changed since" not in output
    losses = [line["loss"] for line in read_metrics(Path("run"))]
    assert losses == pytest.approx(released["losses"], rel=5e-3)
    # The workers follow the machine of each launch, and change no batch.
    changed = {"optimization.max_update": last, "dataset.num_workers": None}
    assert saved_keys().items() >= {**before, **changed}.items()


@pytest.mark.parametrize("source", ["run", "run/checkpoint_00000004", "export"])
def test_finetuning_takes_over_a_released_model_whole(released, train, source):
    keys = f"checkpoint={{finetune_from_model: {source}, save_dir: new}}", "optimization.lr=0"
    output = train("--config=bare.yaml", *keys).succeeded()
    assert re.search(ALL_FIT + r" \(no key differs", output)
    assert store.features("new") == pytest.approx(released["features"], abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("length", [8, 20])
def test_finetuning_on_other_lengths_keeps_the_learned_positions(released, train, length):
    keys = "checkpoint={finetune_from_model: run, save_dir: new}", "optimization.lr=0"
    train("--config=bare.yaml", *keys, f"task.text.tokens_per_sample={length}").succeeded()
    name = "model.encoders.text.frontend.positions"
    old, new = (saved_tensors(Path(run))[name] for run in ("run", "new"))
    assert len(new) == length
    assert torch.equal(new[:12], old[:length])


@pytest.mark.parametrize("length", [8, 20])
def test_the_teacher_keeps_its_own_positions_too(text_run, train, length):
    keys = "checkpoint={finetune_from_model: run, save_dir: new}", "optimization.lr=0"
    keys += f"task.text.tokens_per_sample={length}", "model={ema_decay: 1, ema_end_decay: 1}"
    output = train(*TEXT, *keys).succeeded()
    assert re.search(r"\d Starting from .*\n.*\n.* New: none\n.* Dropped: none", output)
    old, new = saved_tensors(Path("run")), saved_tensors(Path("new"))
    names = "model.encoders.text.frontend.positions", "model.teacher.frontends.text.positions"
    for name in names:
        assert len(new[name]) == length
        assert torch.equal(new[name][:12], old[name][:length])
    assert torch.equal(*(new[name][12:] for name in names))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_teacher_that_the_source_lacks_starts_as_its_student(train, tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(tmp_path)
    write_text(Path("a.txt"), 20)
    train(*TEXT, "model.modalities.text.ema_local_encoder=false").succeeded()
    keys = [*TEXT, "model.modalities.text.ema_local_encoder=true", "optimization.lr=0"]
    keys += ["checkpoint={finetune_from_model: run, save_dir: new}"]
    keys += ["model={ema_decay: 1, ema_end_decay: 1}", "task.text.tokens_per_sample=16"]
    (train(*keys) if ranks == 1 else run_training([*keys, SHARDED], ranks)).succeeded()
    new = saved_tensors(Path("new"))
    for name in ("tokens.weight", "positions"):
        teacher = new[f"model.teacher.frontends.text.{name}"]
        assert torch.equal(teacher, new[f"model.encoders.text.frontend.{name}"])


@pytest.mark.parametrize(("key", "warns"), [("layerdrop=0.3", False), ("num_heads=2", True)])
def test_finetuning_warns_only_of_another_architecture(text_run, train, key, warns):
    keys = *TEXT, "checkpoint={finetune_from_model: run, save_dir: new}", f"model.{key}"
    (line,) = re.findall(".*Starting from.* is now .*", train(*keys).succeeded())
    assert ("warning" in line) == warns


def test_what_a_launch_gives_wins_over_the_run(released, train):
    given = "model.clone_batch=3", "model.modalities.text.mask_prob=0.2", "model.preset=tiny"
    train("--config=bare.yaml", *given, "optimization.max_update=5").succeeded()
    text = taskdata.load_model("run").cfg.modalities["text"]
    assert (text.clone_batch, text.mask_prob, text.instance_norm_target_layer) == (3, 0.2, True)


@pytest.mark.parametrize("group", ["model", "model.modalities", "model.modalities.text"])
def test_a_group_left_empty_keeps_the_runs_values(released, train, group):
    keys = printed_keys(train, "--config=bare.yaml", f"{group}=null")
    assert keys["model.modalities.text.instance_norm_target_layer"] is True


@pytest.mark.parametrize("padding", ["true", "false"])
def test_each_audio_task_keeps_its_padding(train, small_run, corpus, padding):
    extra = f"task.extra.more={{_name: audio_pretraining, data: {corpus}/audio, max_tokens: 20000}}"
    keys = [key.replace(", enable_padding: true", "") for key in small_run] + [extra]
    own = "task.audio.enable_padding=true", f"task.extra.more.enable_padding={padding}"
    train(*keys, *own, "optimization.max_update=1", "dataset.disable_validation=true").succeeded()
    kept = printed_keys(train, *keys)
    assert kept["task.audio.enable_padding"] is True
    assert kept["task.extra.more.enable_padding"] is (padding == "true")
    given = printed_keys(train, *keys, "task.audio.enable_padding=false")
    assert given["task.audio.enable_padding"] is False


def test_other_keys_and_sub_tasks_do_not_stick(released, train):
    resets = "checkpoint={reset_dataloader: true, reset_optimizer: true}"
    train("--config=run.yaml", resets, "optimization.max_update=5").succeeded()
    bare = "--task=multimodal_pretraining", "task.text.data=other.txt"
    kept = printed_keys(train, *bare, "checkpoint.save_dir=run")
    new = printed_keys(train, *bare, "checkpoint.save_dir=new")
    differing = {key for key in kept if kept[key] != new.get(key)}
    assert {key for key in differing if not key.startswith("model.")} == {"checkpoint.save_dir"}


def test_a_run_that_saved_no_checkpoint_keeps_nothing(released, train):
    shutil.rmtree("run/checkpoint_00000004")
    assert printed_keys(train, "--config=bare.yaml")["model.embed_dim"] == 96


def test_finetuning_with_another_preset_gets_that_presets_model(released, train):
    keys = "checkpoint={finetune_from_model: run, save_dir: new}", "model.preset=base"
    assert printed_keys(train, "--config=bare.yaml", *keys)["model.embed_dim"] == 768


def test_new_text_gets_the_runs_dictionary_and_is_replayed_with_it(text_run, train, capsys):
    keys = *TEXT, "task.text.data=b.txt"
    assert 'data of "text" has changed' in train(*keys, "optimization.max_update=3").refused()
    train(*keys, "optimization.max_update=3", "checkpoint.reset_dataloader=true").succeeded()
    assert not Path("run/checkpoint_00000002").exists()
    train("--config=run/config.yaml", "optimization.max_update=4").succeeded()
    assert dictionary_of("run") == text_run
    assert saved_keys()["task.text.dictionary"] is None
    for update in (1, 3, 4):
        assert main(["plan", "--run-dir=run", f"--update={update}", "--json"]) == 0
        address = json.loads(capsys.readouterr().out)["batches"][0]["addresses"][0]
        assert ("a.txt" if update == 1 else "b.txt") in address


def test_a_damaged_dictionary_is_passed_over(text_run, train):
    train(*TEXT, "optimization.max_update=3", "checkpoint.keep_interval_updates=2").succeeded()
    Path("run/checkpoint_00000003/dict.txt").write_text("w1 1\n")
    assert "after update 2" in train(*TEXT, "optimization.max_update=4").succeeded()
    assert dictionary_of("run") == text_run


@pytest.mark.parametrize("source", ["run", "export"])
def test_finetuning_keeps_the_dictionary_of_its_source(text_run, train, source):
    assert main(["export", "--run-dir=run", "--out=export"]) == 0
    keys = *TEXT, "task.text.data=b.txt", "checkpoint.save_dir=new"
    keys += (f"checkpoint.finetune_from_model={source}",)
    assert re.search(ALL_FIT, train(*keys).succeeded())
    shutil.rmtree(source)
    train(*keys, "optimization.max_update=3").succeeded()
    assert dictionary_of("new") == text_run


@pytest.mark.parametrize("own", ["{data: b.txt, dictionary: bin}", "{data: bin}"])
def test_finetuning_on_text_with_a_dictionary_of_its_own_uses_that(text_run, train, own):
    assert main(["prepare", "text", "b.txt", "--out=bin"]) == 0
    keys = f"task.text={own}", "checkpoint={finetune_from_model: run, save_dir: new}"
    train(*TEXT, *keys).succeeded()
    assert "novel" in dictionary_of("new")
