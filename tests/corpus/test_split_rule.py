"""One rule finds the splits of every modality and format."""

import csv
import json
import re
import unicodedata

import pyarrow.parquet
import pytest

from taskdata import DataError
from tests.corpus.reading import lines_of, read, task_on
from tests.support import files
from tests.support.packing import write_tar, write_zip

EXTENSIONS = {"audio": ".wav", "image": ".png", "text": ".txt"}


def write(kind, path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "text":
        path.write_text(f"line {number}\n")
    elif kind == "audio":
        files.write_audio(path, 400, seed=number)
    else:
        files.write_image(path, seed=number)


def lay_out(kind, root, folders):
    """`folders` has how many samples each has."""
    paths = [
        root / folder / f"{n}{EXTENSIONS[kind]}"
        for folder in folders
        for n in range(folders[folder])
    ]
    for number, path in enumerate(paths):
        write(kind, path, number)
    return root


def png(tmp_path, number):
    write("image", path := tmp_path / ".made.png", number)
    return path.read_bytes()


LAYOUTS = [
    ({"train2017": 3, "val2017": 2, "test2017": 1}, (3, 2, 1)),
    ({"TRAINING": 3, "Validation": 2, "Eval": 1}, (3, 2, 1)),
    ({"train-a": 1, "train-b": 3, "dev-a": 1, "dev-b": 1}, (4, 2, None)),
    ({"v1/data/train/x": 3, "v1/data/dev/x": 2}, (3, 2, None)),
    ({"en/train": 2, "en/test": 1, "de/train": 2, "de/test": 2}, (4, None, 3)),
    ({"seg_train/seg_train/x": 3, "seg_test/seg_test/x": 1}, (3, None, 1)),
    ({"part-1": 2, "part-2": 2, "test": 1}, (4, None, 1)),
    ({"tr/mix": 3, "cv/mix": 2, "tt/mix": 1}, (3, 2, 1)),
    ({"tr": 1, "cv": 1, "tt": 1, "en": 1}, (4, None, None)),
    ({"si_tr_s": 3, "si_dt_05": 2, "si_et_05": 1}, (3, 2, 1)),
    ({"imagesTr": 3, "imagesTs": 1}, (3, None, 1)),
    ({"trainingset": 3, "minival": 2, "testimages": 1}, (3, 2, 1)),
    ({"train/bullet_train": 2, "train/test_tube": 1, "val/test_tube": 1}, (3, 1, None)),
    ({"train": 3, "newsdev2016": 2, "newstest2014": 1}, (3, 2, 1)),
    ({"bullet_train": 1, "disc": 1, "ring": 1, "test_tube": 1}, (4, None, None)),
    ({"constraint": 1, "contest": 1, "device": 1, "evaluate": 1}, (4, None, None)),
]


@pytest.mark.parametrize("kind", EXTENSIONS)
@pytest.mark.parametrize(
    "pack", [None, *(pytest.param(own, marks=pytest.mark.slow) for own in (write_tar, write_zip))]
)
@pytest.mark.parametrize(("folders", "counts"), LAYOUTS, ids=lambda own: str(next(iter(own))))
def test_words_in_names_give_the_splits(tmp_path, kind, pack, folders, counts):
    data = lay_out(kind, tmp_path / "corpus", folders)
    if pack:
        members = {str(p.relative_to(tmp_path)): p.read_bytes() for p in data.rglob("*.*")}
        pack(data := tmp_path / f"corpus.{pack.__name__[-3:]}", members)
    found = read(kind, data)
    assert found.counts == counts
    assert not {"train", "dev", "test", "data", "v1"} & {*found.classes}


@pytest.mark.parametrize("kind", EXTENSIONS)
@pytest.mark.parametrize(
    ("data", "keys", "counts"),
    [
        ("[train-a,train-b]", [], (3, None, None)),
        ("[train-a,dev-a,test-a]", [], (1, 4, 16)),
        ("'train-*'", [], (3, None, None)),
        ("'*-a'", [], (1, 4, 16)),
        ("'{train,dev}-b'", [], (2, 8, None)),
        (".", ["train_subset=train-b"], (2, 12, 16)),
        (".", ["train_subset=train-a,dev-b"], (9, 4, 16)),
        (".", ["valid_subset=dev-b"], (3, 8, 16)),
        (".", ["train_subset=."], (31, None, None)),
        ("test-a", [], (16, None, None)),
    ],
)
def test_lists_globs_and_subsets_pick_parts(tmp_path, monkeypatch, kind, data, keys, counts):
    lay_out(kind, tmp_path, {"train-a": 1, "train-b": 2, "dev-a": 4, "dev-b": 8, "test-a": 16})
    monkeypatch.chdir(tmp_path)
    assert read(kind, data, *keys).counts == counts


@pytest.mark.parametrize("kind", EXTENSIONS)
def test_data_with_only_held_out_splits_is_not_trained_on_unasked(tmp_path, kind):
    lay_out(kind, tmp_path, {"dev": 2, "test": 1})
    with pytest.raises(DataError, match=r"no train split.*train_subset=dev"):
        task_on(kind, tmp_path)
    assert read(kind, tmp_path, "train_subset=dev").counts == (2, None, 1)


@pytest.mark.parametrize(
    ("folders", "key", "counts"),
    [
        ({"bullet_train": 2, "test_tube": 1}, "train_subset=.", (3, None, None)),
        ({"Val_Kilmer": 2, "Dev_Patel": 1, "Tom_Hanks": 1}, "train_subset=.", (4, None, None)),
        ({"lj_speech_train": 2, "vctk_test": 1}, "train_subset=train", (2, None, 1)),
        ({"a.dev_audio": 2, "a.eval_audio": 1}, "train_subset=dev", (2, None, 1)),
        (
            {"fold1/train": 2, "fold1/test": 1, "fold2/train": 2, "fold2/test": 1},
            "train_subset=train",
            (4, None, 2),
        ),
    ],
)
def test_a_layout_with_two_readings_names_the_key_that_settles_it(tmp_path, folders, key, counts):
    lay_out("image", tmp_path, folders)
    with pytest.raises(DataError, match=re.escape(key)):
        task_on("image", tmp_path)
    assert read("image", tmp_path, key).counts == counts


def test_a_word_for_packaging_among_classes_is_a_class(tmp_path):
    lay_out("image", tmp_path, {"train/cut": 1, "train/fold": 1, "train/pour": 1, "val/fold": 1})
    assert read("image", tmp_path).labels == ([0, 1, 2], [1], None)


def test_held_out_files_beside_class_folders_are_not_trained_on(tmp_path):
    lay_out("image", tmp_path, {"cat": 2, "dog": 1})
    for number in (1, 2):
        write("image", tmp_path / f"ILSVRC2012_val_0000{number}.png", 10 + number)
    assert read("image", tmp_path) == ((3, 2, None), ([0, 0, 1], None, None), ["cat", "dog"])


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ("train.en train.de dev.en dev.de test.en notes.txt train.py", (2, 2, 1)),
        ("train_10M/childes.train train_10M/wiki.train dev/wiki.dev", (2, 1, None)),
        ("eng.train eng.testa eng.testb", (1, None, 2)),
        ("train.en valid.en train.txt", (1, None, None)),
    ],
)
def test_text_that_is_named_for_its_split_needs_no_usual_extension(tmp_path, names, counts):
    for number, name in enumerate(names.split()):
        write("text", tmp_path / name, number)
    assert read("text", tmp_path).counts == counts


SPLITS = ["train", "test", "train", "val", "train", "test"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_column_of_splits_parts_a_table_of_texts(tmp_path, suffix):
    rows = [{"text": f"row {n}", "kind": n, "split": split} for n, split in enumerate(SPLITS)]
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "all.parquet")
    else:
        table = ["text,kind,split", *(",".join(map(str, row.values())) for row in rows)]
        lines = table if suffix == ".csv" else map(json.dumps, rows)
        (tmp_path / f"all{suffix}").write_text("\n".join(lines))
    assert lines_of(task_on("text", tmp_path)) == ["row 0", "row 2", "row 4"]
    assert read("text", tmp_path, "label_column=kind").labels == ([0, 2, 4], [3], [1, 5])
    assert read("text", tmp_path, "train_subset=.").counts == (6, None, None)


@pytest.mark.parametrize("form", ["parquet", "manifest", "beside"])
def test_a_column_of_splits_parts_images(tmp_path, form):
    keys = ["manifest=metadata.csv"] * (form == "manifest")
    if form == "parquet":
        images = [png(tmp_path, n) for n in range(6)]
        table = pyarrow.table({"image": images, "label": range(6), "split": SPLITS})
        pyarrow.parquet.write_table(table, tmp_path / "all.parquet")
    else:
        lay_out("image", tmp_path, {".": 6})
        rows = (f"{n}.png,{n},{split}\n" for n, split in enumerate(SPLITS))
        (tmp_path / "metadata.csv").write_text("file_name,label,split\n" + "".join(rows))
    assert read("image", tmp_path, *keys).labels == ([0, 2, 4], [3], [1, 5])


SIDE_TABLE = (
    "file_name,label,split\né.png,test,train\nb.png,x,val2017\nü.png,x,Test.\nd.png,x,train\n"
)


@pytest.mark.parametrize(
    "table",
    [
        SIDE_TABLE,
        f"Our pictures\nmade,2020\n\n{SIDE_TABLE}",
        f"sep=;\n{SIDE_TABLE.replace(',', ';')}",
        SIDE_TABLE.replace("file_name,label,split", "File Name,Label,SPLIT"),
        unicodedata.normalize("NFD", SIDE_TABLE),
        "\n".join(map(json.dumps, csv.DictReader(SIDE_TABLE.split()))),
    ],
    ids=["plain", "title", "semicolons", "capitals", "decomposed", "json"],
)
def test_a_table_beside_the_files_holds_them_out_however_it_was_saved(tmp_path, table):
    is_json = table.startswith("{")
    for number, name in enumerate("béüd"):
        write("image", tmp_path / f"{name}.png", number)
    (tmp_path / ("metadata.jsonl" if is_json else "metadata.csv")).write_text(table)
    assert read("image", tmp_path) == ((2, 1, 1), ([1, 0], [1], [1]), ["test", "x"])


@pytest.mark.parametrize("other", ["Écru.", "E\u0301cru"])
def test_a_second_spelling_of_a_class_changes_no_number(tmp_path, other):
    lay_out("image", tmp_path, {".": 4})
    (tmp_path / "list.txt").write_text(f"0.png Écru\n1.png {other}\n2.png Écru\n3.png Blue\n")
    assert read("image", tmp_path, "manifest=list.txt").labels[0] == [1, 1, 1, 0]


def test_shards_of_several_formats_and_loose_files_are_joined(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.png": png(tmp_path, 0)})
    write_zip(tmp_path / "b.zip", {"1.png": png(tmp_path, 1), "2.png": png(tmp_path, 2)})
    table = pyarrow.table({"image": [png(tmp_path, 3)]})
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    write("image", tmp_path / "4.png", 4)
    dataset = task_on("image", tmp_path).dataset("train")
    contents = dataset.files.read(range(len(dataset)))
    assert sorted(contents) == sorted(png(tmp_path, n) for n in range(5))
