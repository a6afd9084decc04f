import hashlib
import json
import os
import pickle
import re
import resource
import shutil
from unittest.mock import Mock

import pytest
import torch
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

import taskdata
from taskdata.runs.tensor_files import save_tensors, saved_shapes, share_of
from taskdata.system.ranks import Ranks
from tests.support import commands, files
from tests.support.commands import differing_tensors, figures, read_metrics, saved_tensors

EVERY_FOUR = "checkpoint={save_interval_updates: 4, keep_interval_updates: 3}"


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """Has checkpoints 4, 8 and 12."""
    run_dir = tmp_path_factory.mktemp("finished")
    commands.run_training([*commands.small_run(corpus, run_dir), EVERY_FOUR]).succeeded()
    return run_dir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run", symlinks=True)


def kept(run_dir):
    return sorted(
        path.name.removeprefix("checkpoint_").lstrip("0") for path in run_dir.glob("ch*_0*")
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def replace_with_valid_checksum(checkpoint, name, data):
    (checkpoint / name).write_bytes(data)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["sha256"][name] = hashlib.sha256(data).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def test_a_finished_run_stays_as_it_is(train, small_run, run):
    before = contents(run)
    assert "No update is left" in train(*small_run, EVERY_FOUR).succeeded()
    train(*small_run, "task.image.valid_subset=train", "optimization.max_update=5").succeeded()
    assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        pytest.param(".metadata", os.unlink, marks=pytest.mark.slow),
        pytest.param("state.json", flip_a_bit, marks=pytest.mark.slow),
        pytest.param("manifest.json", lambda path: os.truncate(path, 30), marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    train, small_run, run, finished, name, damage
):
    damage(run / "checkpoint_00000012" / name)
    assert taskdata.load_model(run).num_updates == 8
    output = train(*small_run, EVERY_FOUR).succeeded()
    assert re.search(f"checkpoint_00000012 is damaged: {name}.*Using checkpoint_00000008", output)
    assert kept(run) == ["12", "12.damaged", "4", "8"]
    assert differing_tensors(run, finished) == []
    assert figures(run) == figures(finished)


def test_when_all_are_damaged_the_run_does_not_start_afresh(train, small_run, run):
    for path in run.glob("checkpoint_0*/__0_0.distcp"):
        flip_a_bit(path)
    before = contents(run)
    assert "Every checkpoint" in train(*small_run).refused()
    assert contents(run) == before


def test_what_a_kill_leaves_behind_is_cleared_away(train, small_run, run, finished):
    (run / "checkpoint_00000012").rename(run / ".saving-0")
    with open(run / "metrics.jsonl", "a") as metrics:
        metrics.write('{"split": "train", "upda')
    train(*small_run, EVERY_FOUR).succeeded()
    assert figures(run) == figures(finished)
    assert not (run / ".saving-0").exists()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_save_that_finds_no_room_leaves_the_earlier_ones_whole(small_run, run, ranks):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = contents(run / "checkpoint_00000012")
    keys = "optimization.max_update=14", "checkpoint.keep_interval_updates=1"
    result = commands.run_training([*small_run, *keys], ranks, preexec_fn=limit_file_size)
    assert result.code == (2 if ranks == 1 else 1)  # torchrun has an exit code of its own.
    assert re.search(
        "Could not save .*14: File too large .*00012 is whole. Make room", result.output
    )
    assert contents(run / "checkpoint_00000012") == before
    assert (kept(run), list(run.glob(".saving*"))) == (["12", "4", "8"], [])


def test_a_full_disk_at_the_start_says_what_happened(train, small_run, run, monkeypatch):
    before = contents(run)
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(28, "No space left on device")))
    message = train(*small_run, "optimization.max_update=13").refused()
    assert "No space left on device. Checkpoints are unharmed" in message
    assert contents(run) == before


@pytest.mark.parametrize("saving", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_the_last_n_and_the_best_are_kept(train, small_run, tmp_path, saving):
    @taskdata.register_evaluator("lowest_at_the_third")
    class Scripted(taskdata.Evaluator):
        calls = 0  # Three for each validation: one for each sub-task.

        def evaluate(self, results):
            self.calls += 1
            return {"loss": abs((self.calls + 2) // 3 - 3)}

    keys = "evaluator=lowest_at_the_third", "dataset.validate_interval_updates=1"
    keeping = f"checkpoint={{save_interval_updates: {saving}, keep_interval_updates: 2}}"
    train(*small_run, *keys, keeping, "optimization.max_update=7").succeeded()
    assert kept(tmp_path / "run") == ["3", "6" if saving == 1 else "5", "7"]
    assert taskdata.load_model(tmp_path / "run/checkpoint_best").num_updates == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.embed_dim=32", "model.embed_dim was 16 and is now 32.*finetune_from_model"),
        ("model.num_heads=4", "model.num_heads was 2 and is now 4"),
        ("task.image.input_size=64", "image.input_size was 32 and is now 64"),
        ("task.image.batch_size=5", '"image" had batch_size=4 and now has 5.*reset_dataloader'),
        ("task.audio.data={corpus}/audio/valid", 'data of "audio" has changed.*reset_dataloader'),
    ],
)
def test_a_resume_with_another_model_or_data_is_refused_with_the_keys(
    train, small_run, run, corpus, change, message
):
    before = contents(run)
    assert re.search(message, train(*small_run, change.format(corpus=corpus)).refused())
    assert contents(run) == before


def test_a_setting_that_changes_no_weight_may_change_and_is_logged(train, small_run, run):
    output = train(*small_run, "model.layerdrop=0", "optimization.max_update=13").succeeded()
    assert "model.layerdrop was 0.2 and is now 0.0" in output


@pytest.mark.slow
def test_reset_dataloader_takes_new_data_and_only_once(train, small_run, run, corpus):
    keys = f"task.audio.data={corpus}/audio/valid", "checkpoint.reset_dataloader=true"
    assert "from epoch 1" in train(*small_run, *keys, "optimization.max_update=20").succeeded()
    assert "from epoch 1" not in train(*small_run, *keys, "optimization.max_update=29").succeeded()
    assert [line["epoch"] for line in read_metrics(run)[12:]] == [1] * 16 + [2]


@pytest.mark.slow
def test_reset_optimizer_forgets_the_moments_and_only_once(train, small_run, run):
    for update in (13, 14):
        keys = f"optimization.max_update={update}", "model.layerdrop=0"
        train(*small_run, *keys, "checkpoint.reset_optimizer=true").succeeded()
        assert saved_tensors(run)["optimizer.blocks.0.qkv.weight.step"] == update - 12


def test_finetuning_takes_the_weights_that_fit_and_starts_a_new_run(
    train, small_run, finished, tmp_path
):
    files.write_text(tmp_path / "other.txt", 3, seed=5)
    keys = [f"checkpoint.finetune_from_model={finished}", f"task.text.data={tmp_path}/other.txt"]
    keys += ["model.depth=3", "optimization={lr: 0, max_update: 1}"]
    assert "model.depth was 2 and is now 3" in train(*small_run, *keys).succeeded()
    theirs, ours = saved_tensors(finished), saved_tensors(tmp_path / "run")
    for name in ("model.blocks.1.fc1.weight", "model.encoders.image.frontend.proj.weight"):
        assert torch.equal(ours[name], theirs[name])
    assert "Resuming" in train(*small_run, *keys, "optimization.max_update=2").succeeded()
    assert [line["update"] for line in read_metrics(tmp_path / "run")] == [1, 2]


def test_a_newer_format_is_refused_and_not_taken_for_damage(train, small_run, run):
    manifest = run / "checkpoint_00000012/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    assert "Upgrade taskdata" in train(*small_run).refused()


def test_a_resume_parses_the_metadata_once(train, small_run, run, monkeypatch):
    saved_tensors(run)  # Whatever was read before is forgotten after a load.
    parsed = []

    def unpickled(metadata, state):
        parsed.append(vars(metadata).update(state))

    monkeypatch.setattr(Metadata, "__setstate__", unpickled, raising=False)
    assert "Resuming" in train(*small_run).succeeded()
    assert len(parsed) == 1


def test_a_checkpoint_cannot_run_code(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    replace_with_valid_checksum(run / "checkpoint_00000012", ".metadata", pickle.dumps(Payload()))
    with pytest.raises(taskdata.TaskdataError, match=r"it would run \w+\.mkdir"):
        taskdata.load_model(run)
    assert not (tmp_path / "ran").exists()


def test_enums_pickled_by_name_are_read_and_no_other_attribute_is(tmp_path, monkeypatch):
    """Python 3.11.2 pickles each so."""

    def saved_with(*arguments):
        monkeypatch.setattr(_MEM_FORMAT_ENCODING, "__reduce_ex__", lambda *_: (getattr, arguments))
        ranks = Ranks(0, 1, torch.device("cpu"))
        shutil.rmtree(tmp_path)
        save_tensors(share_of({"weight": torch.ones(3)}, ranks), tmp_path, ranks)
        assert b"getattr" in (tmp_path / ".metadata").read_bytes()
        return saved_shapes(tmp_path)

    assert saved_with(_MEM_FORMAT_ENCODING, "TORCH_CONTIGUOUS_FORMAT") == {"weight": (3,)}
    with pytest.raises(taskdata.TaskdataError, match="KeyError: '__init__'"):
        saved_with(_MEM_FORMAT_ENCODING, "__init__")
    with pytest.raises(taskdata.TaskdataError, match=r"it would run builtins\.getattr"):
        saved_with(Metadata, "__init__")


def test_a_checkpoint_cannot_read_the_environment(run):
    checkpoint = run / "checkpoint_00000012"
    state = json.loads((checkpoint / "state.json").read_text())
    state["model"]["modalities"]["text"]["dictionary_fingerprint"] = "${oc.env:HOME}"
    replace_with_valid_checksum(checkpoint, "state.json", json.dumps(state).encode())
    with pytest.raises(taskdata.TaskdataError, match="interpolation"):
        taskdata.load_model(run)


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "does not exist"), (".", "holds no checkpoint")]
)
def test_load_model_says_what_it_needs(tmp_path, name, message):
    with pytest.raises(taskdata.TaskdataError, match=message):
        taskdata.load_model(tmp_path / name)


def test_a_failure_in_validation_loses_no_training(train, corpus, tmp_path, finished):
    data = shutil.copytree(corpus, tmp_path / "data")
    arguments, victim = commands.small_run(data, tmp_path / "run"), data / "image/valid/b/03.png"
    os.truncate(victim, 200)
    assert "03.png" in train(*arguments).refused()
    shutil.copy(corpus / "image/valid/b/03.png", victim)
    assert "No update is left" in train(*arguments).succeeded()
    assert figures(tmp_path / "run") == figures(finished)


def test_a_damaged_note_of_validation_only_has_it_done_again(train, small_run, run, finished):
    flip_a_bit(run / "checkpoint_00000012/validated")
    assert "valid | update 12" in train(*small_run).succeeded()
    assert "valid | update 12" not in train(*small_run).succeeded()
    assert figures(run) == figures(finished)


def test_other_validation_data_starts_the_search_for_the_best_again(train, small_run, run, corpus):
    keys = "task.image.valid_subset=train", "optimization.max_update=13"
    assert "no longer counts as the best" in train(*small_run, *keys).succeeded()
    assert taskdata.load_model(run / "checkpoint_best").num_updates == 13


def test_a_run_left_with_no_best_has_no_link_to_one_and_logs_valid_json(train, small_run, run):
    @taskdata.register_evaluator("not_finite")
    class NotFinite(taskdata.Evaluator):
        def evaluate(self, results):
            return {"loss": float("nan"), "by_class": {"rare": float("nan")}}

    assert (run / "checkpoint_best").is_symlink()
    keys = "task.image.valid_subset=train", "optimization.max_update=13", "evaluator=not_finite"
    train(*small_run, *keys, "checkpoint.keep_interval_updates=1").succeeded()
    assert (kept(run), (run / "checkpoint_best").is_symlink()) == (["13"], False)
    assert read_metrics(run, "valid")[-1]["by_class"] == {"rare": None}


def test_a_frozen_weight_can_be_set_free_on_a_resume(train, small_run, tmp_path):
    for update, learned in ((1, False), (3, True)):
        keys = (
            f"model.modalities.audio.learned_alibi_scale={learned}",
            f"optimization.max_update={update}",
        )
        train(*small_run, *keys).succeeded()
    assert saved_tensors(tmp_path / "run")["optimizer.encoders.audio.context.alibi_scale.step"] == 1
