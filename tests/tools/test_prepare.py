import json
import os
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from filelock import FileLock

from taskdata import DataError
from taskdata.modalities.text import raw
from tests.support.files import contents, write_audio, write_image, write_text
from tests.support.loading import frozen, make_task, one_epoch
from tests.support.packing import write_zip

TASKS = {"audio": "audio_pretraining", "image": "mae_image_pretraining", "text": "masked_lm"}


def addresses(dataset):
    return [
        dataset.address(i) for i in (range(len(dataset)) if dataset.ids is None else dataset.ids)
    ]


def suggested(output, kind):
    """The overrides that the command says to train with, for the task on its own."""
    words = shlex.split(output.rpartition("To train on it:")[2])
    return [word.replace(f"task.{kind}.", "task.", 1) for word in words]


@pytest.mark.parametrize(("workers", "lines"), [(1, raw._BATCH_LINES), (2, 16)])
def test_text_is_binarised_as_fairseq_does(
    command, test_data, tmp_path, monkeypatch, workers, lines
):
    reference = test_data / "reference" / "text"
    monkeypatch.setattr(raw, "_BATCH_LINES", lines)
    command("prepare", "text", reference, "--out", tmp_path, "--workers", workers)
    assert contents(tmp_path) == contents(reference / "bin")


@pytest.mark.parametrize("kind", TASKS)
def test_prepared_data_gives_the_batches_of_the_raw_data(command, corpus, tmp_path, kind):
    output = command("prepare", kind, corpus / kind, "--out", tmp_path / "a b: '${c}' #d")
    for split in ("train", "valid"):
        prepared = one_epoch(TASKS[kind], *suggested(output, kind), split=split)
        raw_data = one_epoch(TASKS[kind], f"task.data={corpus / kind}", split=split)
        assert frozen(prepared) == frozen(raw_data)


@pytest.mark.parametrize("kind", ["audio", "image"])
def test_files_stay_on_the_side_that_valid_fraction_gives_them(command, corpus, tmp_path, kind):
    data = shutil.copytree(corpus / kind / "train", tmp_path / "data")

    def held_out():
        flags = "--out", tmp_path / "out", "--valid-fraction", 0.3, "--force"
        keys = suggested(command("prepare", kind, data, *flags), kind)
        task = make_task(TASKS[kind], *keys, splits=["train", "valid"])
        assert len(task.dataset("train")) + len(task.dataset("valid")) == len([*data.rglob("*.*")])
        return addresses(task.dataset("valid"))

    direct = make_task(
        TASKS[kind], f"task.data={data}", "task.valid_fraction=0.3", splits=["valid"]
    )
    assert (before := held_out()) == addresses(direct.dataset("valid"))
    for path in [*data.rglob("*.*")]:
        shutil.copy(path, path.with_stem(f"new-{path.stem}"))
    assert [address for address in held_out() if "/new-" not in address] == before


@pytest.mark.parametrize(("kind", "write"), [("audio", write_audio), ("image", write_image)])
def test_odd_names_are_read_back_or_reported(command, tmp_path, kind, write):
    extension = {"audio": ".wav", "image": ".png"}[kind]
    plain = write(tmp_path / f"a{extension}", *[2000][: kind == "audio"])
    names = ["=1+1", "-a", "@a", " a", '"a"', "'a", "a, b; 3", "é\u2028", "a\tb", "a\nb", "a\\b"]
    (data := tmp_path / "data").mkdir()
    paths = {str(shutil.copy(plain, data / f"{name}{extension}")) for name in names}
    (data / f"broken{extension}").write_bytes(b"no")
    flags = "--out", tmp_path / "out", "--valid-fraction", 0, "--json"
    result = json.loads(command("prepare", kind, data, *flags))
    left_out = {Path(file["address"]).stem for file in result["left_out"]}
    assert left_out == {"broken", "a\\b", *(["a\tb", "a\nb"] if kind == "audio" else [])}
    task = make_task(TASKS[kind], *(f"task.{k}={v}" for k, v in result["keys"].items()))
    assert set(addresses(task.dataset("train"))) == {
        p for p in paths if Path(p).stem not in left_out
    }
    (manifest,) = (tmp_path / "out").iterdir()
    assert not any(line[:1] in b"=+-@" for line in manifest.read_bytes().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("kind", TASKS)
def test_a_runs_config_is_prepared_and_goes_on_with_the_printed_keys(
    command, corpus, tmp_path, kind
):
    data = shutil.copytree(corpus / "text", tmp_path / "text")
    (data / "valid.txt").rename(data / "dev.txt")
    run = [
        f"task.audio.data={corpus / 'audio/train'}",
        "task.audio.valid_fraction=0.3",
        f"task.image.data={corpus / 'image'}",
        "task.image.train_subset=valid",
        "task.image.valid_subset=train",
        f"task.text.data={data}",
        "task.text.valid_subset=dev",
        "task.text.max_words=9",
    ]
    task = "multimodal_pretraining"
    output = command("prepare", kind, "--task", task, *run, "--out", tmp_path / "out")
    keys = shlex.split(output.rpartition("To train on it:")[2])
    assert any(str(tmp_path / "out") in key for key in keys)
    for split in ("train", "valid"):
        prepared, raw_data = (
            [b["net_input"]["source"].shape for b in one_epoch(task, *run, *own, split=split)]
            for own in (keys, [])
        )
        assert prepared == raw_data
    assert len(make_task(task, *run, *keys).source_dictionary) == 17


def test_only_force_overwrites_and_it_leaves_nothing_stale(command, corpus, tmp_path):
    command("prepare", "text", corpus / "text", "--out", tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    before, again = contents(tmp_path), ("prepare", "text", corpus / "text/valid.txt", "--out")
    assert "--force" in command(*again, tmp_path, code=2)
    assert contents(tmp_path) == before
    command(*again, tmp_path, "--force")
    assert contents(tmp_path).keys() == {"dict.txt", "train.bin", "train.idx", "notes.md"}


def test_a_failure_leaves_the_folder_as_it_was(command, corpus, tmp_path):
    (bad := tmp_path / "bad.txt").write_bytes(b"fine\ncaf\xe9 au lait\n")
    command("prepare", "text", corpus / "text", "--out", tmp_path / "old")
    before = contents(tmp_path / "old")
    for out in ("old", "new"):
        flags = "--valid", bad, "--out", tmp_path / out, "--force"
        assert "bad.txt:2" in command("prepare", "text", corpus / "text/valid.txt", *flags, code=2)
    assert contents(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("moves", range(5))
def test_a_set_that_is_cut_off_while_it_moves_in_is_refused(
    command, corpus, tmp_path, monkeypatch, moves
):
    arguments = "prepare", "text", corpus / "text", "--out", tmp_path, "--force"
    command(*arguments)
    allowed = iter(range(moves))

    def rename(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        os.rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        command(*arguments, code=130)
    with pytest.raises(DataError):
        make_task("masked_lm", f"task.data={tmp_path}")


def test_two_commands_cannot_write_to_one_folder(command, corpus, tmp_path):
    with FileLock(tmp_path / ".taskdata-draft.lock"):
        output = command("prepare", "audio", corpus / "audio", "--out", tmp_path, code=2)
    assert "Another command is writing" in output


def test_records_are_binarised_with_a_given_dictionary(command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "x y\\nz"}\n')
    (tmp_path / "words.txt").write_text("y 5\nx 1\n")
    flags = "--dictionary", tmp_path / "words.txt", "--text-column", "body", "--documents", "--json"
    result = command("prepare", "text", tmp_path / "a.jsonl", "--out", tmp_path / "out", *flags)
    assert json.loads(result)["splits"] == {"train": {"lines": 3, "tokens": 6, "unknown": 1}}
    assert (tmp_path / "out/train.bin").read_bytes()[::2] == bytes([5, 4, 2, 3, 2, 2])
    assert (tmp_path / "out/dict.txt").read_text() == "y 5\nx 1\n"


@pytest.mark.parametrize("is_named", [True, False])
def test_a_folders_dictionary_is_kept_as_training_would(command, tmp_path, is_named):
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text("x x y\n")
    (folder := tmp_path if is_named else data).joinpath("dict.txt").write_text("y 5\nx 1\n")
    command(
        "prepare", "text", data, "--out", tmp_path / "out", *["--dictionary", folder] * is_named
    )
    assert (tmp_path / "out/train.bin").read_bytes()[::2] == bytes([5, 5, 4, 2])
    assert (tmp_path / "out/dict.txt").read_text() == "y 5\nx 1\n"


def test_text_that_is_prepared_in_place_is_counted_afresh(command, tmp_path):
    for word in ("old", "new"):
        (tmp_path / "train.txt").write_text(f"{word}\n")
        command("prepare", "text", tmp_path, "--out", tmp_path, "--force")
        assert (tmp_path / "dict.txt").read_text().startswith(f"{word} 1\n")


@pytest.mark.parametrize("data", ["train/a.zip", "train/*.zip", "train", "."])
def test_archives_are_said_to_need_no_manifest(command, corpus, tmp_path, data):
    (tmp_path / "train").mkdir()
    write_zip(tmp_path / "train/a.zip", contents(corpus / "audio/train"))
    output = command("prepare", "audio", tmp_path / data, "--out", tmp_path / "out", code=2)
    assert "need no manifest. Train on them as they are" in output


@pytest.mark.parametrize("container", ["zip", "parquet"])
def test_text_in_a_container_is_binarised_as_the_plain_files_are(
    command, corpus, tmp_path, container
):
    (data := tmp_path / "data").mkdir()
    if container == "zip":
        data = write_zip(data / "all.zip", contents(corpus / "text"))
    for path in (corpus / "text").iterdir() if container == "parquet" else ():
        table = pyarrow.table({"text": path.read_text().splitlines()})
        pyarrow.parquet.write_table(table, data / f"{path.stem}-0.parquet")
    command("prepare", "text", data, "--out", tmp_path / "packed")
    command("prepare", "text", corpus / "text", "--out", tmp_path / "plain")
    assert contents(tmp_path / "packed") == contents(tmp_path / "plain")


def test_a_tokenizers_ids_are_binarised(command, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    text = write_text(tmp_path / "a.txt", 30)
    output = command("prepare", "text", text, "--out", tmp_path / "out", "--tokenizer", path)
    direct = one_epoch("masked_lm", f"task.data={text}", f"task.tokenizer={path}")
    assert frozen(one_epoch("masked_lm", *suggested(output, "text"))) == frozen(direct)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audio nowhere", "does not exist"),
        ("audio image", "holds no audio files"),
        ("audio audio/train/00.wav", "is one file"),
        ("audio audio --valid-fraction 0.1", "Remove --valid-fraction"),
        ("image image/train --valid-fraction 1", "from 0 to below 1"),
        ("image image --forse", 'Did you mean "--force"'),
        ("text text --valid text/valid.txt", "Remove --valid"),
        ("text text --text-column a", "has no columns"),
        ("text --task masked_lm task.data=text task.label_column=a", "holds no labels"),
        ("text text --workers 0", "--workers"),
        ("text text task.data=a", "not a key of storage"),
        ("text", "Give the path of the data"),
        ("text task.text.data=text", "without --task or --config"),
        ("text --task audio_pretraining task.data=audio", "no text sub-task"),
        ("text text storage.retrys=1", "storage.retries"),
    ],
)
def test_a_mistake_is_named(command, corpus, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(corpus)
    assert message in command("prepare", *arguments.split(), "--out", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()
