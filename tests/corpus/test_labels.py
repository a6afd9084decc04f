"""The labels of audio and text."""

import json

import pyarrow
import pyarrow.parquet
import pytest

import taskdata
from tests.support import files

ROWS = {
    "train": [("a b,\nc", "yes"), ("", "maybe"), ("a", "no"), ("b", "maybe")],
    "test": [("c c c c", "yes"), ("a", "new")],
}


def labelled(name, split, *keys):
    task = taskdata.setup_task(taskdata.load_config(None, [f"task._name={name}", *keys]))
    task.load_dataset(split)
    dataset = task.dataset(split)
    with task.get_batch_iterator(dataset, evaluation=True, num_workers=0) as batches:
        pairs = [zip(b["id"].tolist(), b["target"].tolist(), strict=True) for b in batches]
    return dataset.classes, [label for _, label in sorted(pair for own in pairs for pair in own)]


def text(data, split, *keys):
    keys = f"task.data={data}", "task={label_column: kind, skip_masking: true}", *keys
    return labelled("masked_lm", split, *keys)


def write_table(path, rows):
    records = [{"text": words, "kind": kind} for words, kind in rows]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text("text,kind\n\n" + "".join(f'"{words}",{kind}\n' for words, kind in rows))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_each_row_is_a_sample_whose_class_is_numbered_as_in_train(tmp_path, suffix):
    for split, rows in ROWS.items():
        write_table(tmp_path / f"{split}{suffix}", rows)
    assert text(tmp_path, "train") == (["maybe", "no", "yes"], [2, 1, 0])
    assert text(tmp_path, "test") == (["maybe", "no", "yes"], [2, -100])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_numbers_are_labels_as_they_stand_across_several_files(tmp_path, suffix):
    write_table(tmp_path / f"a{suffix}", [("a", 10), ("b", 0)])
    write_table(tmp_path / f"b{suffix}", [("c", 2), ("d", 10)])
    assert text(f"{tmp_path}/a{suffix}:{tmp_path}/b{suffix}", "train")[1] == [10, 0, 2, 10]


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", "text,kind\na,x\nb,\n", [], r"a.csv\[row 2\] has no label"),
        ("a.csv", "text,kinds\na,x\n", [], 'Set label_column. Did you mean "kinds"'),
        ("a.csv", "text,kind\na,x\n", ["task.text_column=1"], "2 texts, but 1 labels"),
        ("a.csv", "text,kind\na,x\n", ["task.sample_break_mode=complete"], "joins rows"),
        ("a.txt", "a\n", [], "a.txt has no columns"),
    ],
)
def test_text_that_cannot_be_labelled_is_refused(tmp_path, name, content, keys, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(taskdata.TaskdataError, match=message):
        text(tmp_path / name, "train", *keys)


def test_audio_labels_are_class_folders_or_a_manifests_column(tmp_path):
    for name in ("dog/1.wav", "cat/2.wav", "dog/3.wav"):
        files.write_audio(tmp_path / "sounds" / name, 800)
    data = f"task.data={tmp_path}/sounds"
    assert labelled("audio_pretraining", "train", data) == (["cat", "dog"], [0, 1, 1])
    (tmp_path / "list.csv").write_text("path,mood\ndog/3.wav,sad\ncat/2.wav,glad\n")
    listed = f"task={{manifest: {tmp_path}/list.csv, label_column: mood}}"
    assert labelled("audio_pretraining", "train", data, listed) == (["glad", "sad"], [1, 0])
