"""No command replaces or deletes a file that taskdata did not write."""

import json
import shutil

import pytest

import taskdata
from taskdata.cli.train import main as train_main
from tests.support import commands
from tests.support.loading import make_task

MINE = '{"mine": 1}\n'
RELEASED = commands.ROOT / "tests/release/stored/0.1.0"


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".evaluating")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MINE)
    return dict.fromkeys(names, MINE.encode())


def text_run(corpus, folder, updates):
    return [
        *("--task=masked_lm", f"task={{data: {corpus}/text, tokens_per_sample: 24}}"),
        *("model={embed_dim: 8, depth: 1, num_heads: 1}", f"optimization.max_update={updates}"),
        f"checkpoint={{save_dir: {folder}, keep_interval_updates: 1}}",
    ]


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert train_main(text_run(corpus, folder, 1)) == 0
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "metrics.jsonl", "skipped.jsonl", "finished", "checkpoint_best"),
        *(".lock", "starts/0001.json"),
    ],
)
def test_a_new_run_refuses_a_folder_with_a_users_file_in_its_way(train, corpus, tmp_path, name):
    mine = plant(tmp_path, name)
    assert f"{tmp_path / name} is in the way" in train(*text_run(corpus, tmp_path, 1)).refused()
    assert contents(tmp_path) == mine


def test_a_run_goes_on_around_a_users_files_and_keeps_their_edits(
    train, corpus, finished, tmp_path
):
    run = shutil.copytree(finished, tmp_path / "run", symlinks=True)
    (run / "checkpoint_best").unlink()
    names = "checkpoint_00000001/notes", "checkpoint_1/a", "checkpoint_best", "starts/0002.yaml"
    mine = plant(run, *names, ".saving-notes/a", ".discarded/a", ".draft-notes")
    for name, addition in (("config.yaml", "# Mine.\n"), ("metrics.jsonl", MINE)):
        with open(run / name, "a") as file:
            file.write(addition)
        mine[f"{name}.replaced"] = (run / name).read_bytes()
    for updates in (2, 3):
        train(*text_run(corpus, run, updates), "dataset.disable_validation=true").succeeded()
    train(*text_run(corpus, run, 4), "task.valid_subset=train").succeeded()
    assert mine.items() <= contents(run).items()
    assert len([*run.glob("*.replaced*")]) == 2
    assert [path.name for path in (run / "checkpoint_00000001").iterdir()] == ["notes"]
    assert [path.parent.name for path in run.glob("*/state.json")] == ["checkpoint_00000004"]
    assert [line["update"] for line in commands.read_metrics(run)] == [1, 2, 3, 4]
    assert taskdata.load_model(run).num_updates == 4


def test_a_run_whose_checkpoints_were_deleted_starts_afresh(train, corpus, finished, tmp_path):
    leave = shutil.ignore_patterns("checkpoint_*")
    run = shutil.copytree(finished, tmp_path / "run", ignore=leave)
    train(*text_run(corpus, run, 1)).succeeded()
    assert commands.figures(run) == commands.figures(finished)
    assert not [*run.glob("*.replaced")]


def test_launching_a_finished_run_again_changes_no_evaluation(
    command, train, corpus, finished, tmp_path
):
    run = shutil.copytree(finished, tmp_path / "run", symlinks=True)
    evaluation = "evaluate", "--split=valid", "--run-dir", run, "--out", tmp_path / "out", "--json"
    before = command(*evaluation)
    train(*text_run(corpus, run, 1), "task.valid_subset=train").succeeded()
    assert command(*evaluation) == before


@pytest.mark.parametrize(
    "name", ["results.jsonl", "metrics.json", "contents.json", "ranks/0.dump", "features"]
)
def test_an_evaluation_refuses_a_users_file_in_its_way(command, finished, tmp_path, name):
    arguments = "evaluate", "--split=valid", "--run-dir", finished, "--features", "--out"
    if name in ("features", "ranks/0.dump"):
        command(*arguments, tmp_path / "other")
        (path,) = (tmp_path / "other").rglob("*.npy" if name == "features" else "*.dump")
        name = str(path.relative_to(tmp_path / "other"))
    mine = plant(tmp_path / "out", name)
    assert f"{name} is in the way" in command(*arguments, tmp_path / "out", code=2)
    assert contents(tmp_path / "out") == mine


def test_an_evaluation_replaces_only_its_own_files(command, finished, tmp_path):
    mine = plant(tmp_path, "a.npy", "ranks/7.dump", "ranks/notes", ".draft-notes", "fit/a")
    arguments = "evaluate", "--split=valid", "--run-dir", finished, "--out", tmp_path
    command(*arguments, "--features")
    (features,) = set(tmp_path.rglob("*.npy")) - {tmp_path / "a.npy"}
    command(*arguments)
    assert not features.exists()
    mine |= plant(tmp_path, features.name)
    command(*arguments)
    command("evaluate", "--rescore", "--out", tmp_path)
    assert mine.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["config.json", "dict.txt", "tokenizer.json", "export.json"])
@pytest.mark.parametrize("has_export", [False, True])
def test_force_replaces_only_an_export(command, finished, tmp_path, name, has_export):
    arguments = "export", "--run-dir", finished, "--out", tmp_path, "--force"
    if has_export:
        command(*arguments)
    plant(tmp_path, name)
    before = contents(tmp_path)
    assert f"{name} is in the way" in command(*arguments, code=2)
    assert contents(tmp_path) == before


def test_force_replaces_an_export_of_the_first_release(command, finished, tmp_path):
    out = shutil.copytree(RELEASED / "export", tmp_path / "out")
    mine = plant(out, "README.md")
    for folder in (out, tmp_path / "new"):
        command("export", "--run-dir", finished, "--out", folder, "--force")
    assert contents(out) == contents(tmp_path / "new") | mine


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("audio", "train.tsv"), ("audio", "valid.tsv"), ("image", "train.jsonl")),
        *(("text", name) for name in ("train.bin", "train1.idx", "test.bin", "dict.txt")),
    ],
)
@pytest.mark.parametrize("has_result", [False, True])
def test_force_replaces_only_prepared_data(command, corpus, tmp_path, kind, name, has_result):
    arguments = "prepare", kind, corpus / kind, "--out", tmp_path, "--force"
    if has_result:
        command(*arguments)
    plant(tmp_path, name)
    before = contents(tmp_path)
    assert "is in the way" in command(*arguments, code=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("kind", "name"), [("audio", "test.tsv"), ("image", "test.jsonl")])
def test_a_users_own_test_split_stays_beside_prepared_ones(command, corpus, tmp_path, kind, name):
    arguments = "prepare", kind, corpus / kind, "--out", tmp_path, "--force"
    command(*arguments)
    (valid,) = tmp_path.glob("valid.*")
    shutil.copy(valid, tmp_path / name)
    before = contents(tmp_path)
    command(*arguments)
    assert contents(tmp_path) == before


def test_a_users_dictionary_in_the_folder_is_used_and_stays_theirs(command, corpus, tmp_path):
    data = shutil.copytree(corpus / "text", tmp_path / "text")
    (data / "dict.txt").write_text("w1 1\nw2 1\n")
    arguments = "prepare", "text", data, "--out", data, "--force"
    command(*arguments)
    command(*arguments)
    assert "dict.txt is in the way" in command(*arguments, "--max-words", 9, code=2)
    assert (data / "dict.txt").read_text() == "w1 1\nw2 1\n"


@pytest.mark.parametrize(("kind", "task"), [("audio", "audio_pretraining"), ("text", "masked_lm")])
def test_prepared_data_that_no_record_vouches_for_is_kept_aside(
    command, corpus, tmp_path, kind, task
):
    command("prepare", kind, corpus / kind, "--out", tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    before, other = contents(moved), next((corpus / kind).glob("valid*"))
    if kind == "audio":
        other = shutil.copytree(other, tmp_path / "other")
    for folder in (moved, tmp_path / "new"):
        command("prepare", kind, other, "--out", folder, "--force")
    aside = {f"{name}.replaced": data for name, data in before.items()}
    assert contents(moved) == contents(tmp_path / "new") | aside
    first, second = (make_task(task, f"task.data={own}") for own in (moved, tmp_path / "new"))
    assert first.dataset("train").fingerprint() == second.dataset("train").fingerprint()


def test_a_preview_replaces_only_a_preview(command, corpus, tmp_path):
    arguments = "preview", "--task=masked_lm", f"task.data={corpus}/text", "--out"
    mine = plant(tmp_path, "index.html")
    assert "is in the way" in command(*arguments, tmp_path / "index.html", code=2)
    assert contents(tmp_path) == mine
    for _ in range(2):
        command(*arguments, tmp_path / "preview.html")


def test_check_loses_no_line_that_a_user_added_to_its_list(command, corpus, tmp_path):
    data = shutil.copytree(corpus / "audio", tmp_path / "audio")
    (data / "train/00.wav").write_text("broken")
    arguments = "check", "--task=audio_pretraining", f"task.data={data}", "--out", tmp_path / "out"
    for _ in range(2):
        command(*arguments, code=1)
    (path,) = (tmp_path / "out").iterdir()
    with open(path, "a") as file:
        file.write(json.dumps({"name": "03.wav", "split": "train", "why": "a cough"}) + "\n")
    assert "was written by hand" in command(*arguments, code=2)
    command(*arguments, f"task.exclude={path}")
    assert "a cough" in path.read_text()
