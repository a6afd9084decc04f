"""Every column of a split stays with its row, however the corpus is laid out."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from taskdata import DataError
from taskdata.corpus import file_column
from taskdata.corpus.formats.base import ColumnRequest
from tests.corpus.fields import KINDS, cells, columns_of, files, labels, texts


def png(width):
    Image.new("L", (width, 4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(frames):
    soundfile.write(file := io.BytesIO(), np.zeros(frames), 16_000, format="WAV")
    return file.getvalue()


def write(root, contents, form="loose"):
    contents = contents.items() if isinstance(contents, dict) else contents
    contents = [(name, own.encode() if isinstance(own, str) else own) for name, own in contents]
    root.mkdir(exist_ok=True)
    if form == "tar":
        with tarfile.open(root / "0.tar", "w") as tar:
            for name, data in contents:
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    elif form == "zip":
        with zipfile.ZipFile(root / "0.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, data in contents:
                zipped.writestr(name, data)
    for name, data in contents if form == "loose" else ():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.mark.parametrize("form", ["loose", "tar", "zip"])
def test_files_of_one_name_are_a_rows_columns(root, form):
    contents = {
        "val/a.png": png(9),
        "val/a.txt": "held out",
        "train/b.png": png(2),
        "train/a.png": png(1),
        "train/a.txt": "one\n",
        "train/a.wav": wav(100),
        "train/a.json": json.dumps({"size": {"cm": [1, 2.5]}, "tags": ["x", "y"]}),
        "train/c.png": png(3),
        "train/c.txt": "three",
        "train/c.wav": wav(300),
    }
    columns = columns_of("image", write(root, contents, form))
    assert texts(columns) == texts(columns, "txt") == ["one", None, "three"]
    assert columns.values(ColumnRequest("text")).missing_ids().tolist() == [1]
    assert cells(columns, "json.size.cm") == [("[1, 2.5]",), (), ()]
    assert cells(columns, "tags")[0] == ("x", "y")
    sounds = files(columns, "audio")
    assert sounds.is_broken.tolist() == [False, True, False]
    assert sounds.read([2, 0]) == [wav(300), wav(100)]
    assert not columns.has_files(ColumnRequest("audio", "txt"), KINDS["audio"])
    assert texts(columns_of("image", root, "valid")) == ["held out"]
    with pytest.raises(DataError, match=r'no column "words".*txt.*json\.size'):
        texts(columns, "words")


@pytest.mark.parametrize("form", ["loose", "tar"])
def test_an_extension_picks_the_samples_among_images(root, form):
    contents = {"a.in.png": png(1), "a.out.png": png(2), "b.in.png": png(3), "b.out.png": png(4)}
    columns = columns_of("image", write(root, contents, form), anchor="in.png")
    assert files(columns, "image", "in.png").read([0, 1]) == [png(1), png(3)]
    assert files(columns, "image", "out").read([0, 1]) == [png(2), png(4)]


def test_a_key_that_a_tar_has_twice_has_its_own_caption_each_time(root):
    contents = [("a.png", png(1)), ("a.txt", "1"), ("a.png", png(2)), ("a.txt", "2")]
    columns = columns_of("image", write(root, contents, "tar"))
    pairs = zip(files(columns, "image").read([0, 1]), texts(columns), strict=True)
    assert dict(pairs) == {png(1): "1", png(2): "2"}


@pytest.mark.parametrize("is_large", [False, True])
def test_a_fingerprint_follows_the_values_and_not_their_place(root, monkeypatch, is_large):
    def fingerprint(data):
        return columns_of("image", data).values(ColumnRequest("text")).fingerprint

    if is_large:
        monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 1)
    before = fingerprint(write(root, {"a.png": png(1), "a.txt": "one"}))
    assert fingerprint(shutil.copytree(root, root.with_name("moved"))) == before
    assert fingerprint(write(root, {"a.txt": "other"})) != before


@pytest.mark.parametrize("form", ["loose", "tar"])
def test_a_manifests_columns_follow_its_column_of_splits(root, tmp_path, form):
    write(root, {"a.png": png(1), "b.png": png(2), "c.png": png(3), "c.note": "beside"}, form)
    rows = [
        {"image": "c.png", "other": "a.png", "caption": ["x", "y"], "by": "zoe", "split": "train"},
        {"image": "b.png", "other": "c.png", "caption": "held", "by": "zoe", "split": "val"},
        {"image": "a.png", "other": "b.png", "caption": None, "by": "ann", "split": "train"},
    ]
    (manifest := tmp_path / "list.json").write_text(json.dumps(rows))
    train, valid = (
        columns_of("image", root, s, manifest=str(manifest)) for s in ("train", "valid")
    )
    assert (cells(train), texts(valid)) == ([("x", "y"), ()], ["held"])
    assert texts(train, "note") == ["beside", None]
    assert pickle.loads(pickle.dumps(files(train, "image", "other"))).read([1]) == [png(2)]
    assert (labels(train, "by"), labels(valid, "by")[0]) == (([1, 0], ["ann", "zoe"]), [1])
    assert pickle.loads(pickle.dumps(train.values(ColumnRequest("text"))))[0] == ("x", "y")


def test_a_row_without_its_second_file_is_broken_and_says_so(root):
    table = "path,sound\na.png,\nb.png,b.wav\n"
    write(root, {"a.png": png(1), "b.png": png(2), "b.wav": wav(9), "list.csv": table})
    sounds = files(columns_of("image", root, manifest="list.csv"), "audio", "sound")
    assert sounds.is_broken.tolist() == [True, False]
    assert 'list.csv[row 1]: it has no file in "sound"' in str(
        sounds.columns[0].explain(0, OSError())
    )


@pytest.mark.parametrize("has_bytes", [True, False])
def test_parquet_gives_its_columns_in_each_split(root, has_bytes):
    write(root, {} if has_bytes else {f"{n}.png": png(n) for n in (1, 2, 3)})
    images = [{"bytes": png(n) if has_bytes else None, "path": f"{n}.png"} for n in (1, 2, 3)]
    columns = {"image": images, "sentence": ["a", "b", None], "split": ["train", "test", "train"]}
    columns |= {"vector": [[n, n] for n in (1, 2, 3)], "again": images[::-1]}
    pq.write_table(pa.table(columns), root / "all.parquet")
    train, test = (columns_of("image", root, split) for split in ("train", "test"))
    assert (texts(train), texts(test)) == (["a", None], ["b"])
    assert texts(train, "vector") == ["[1, 1]", "[3, 3]"]
    assert files(train, "image", "again").read([0, 1]) == [png(3), png(1)]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_table_of_text_needs_no_files(root, name):
    rows = [
        dict(zip(("sentence", "reply", "label", "split"), row.split(), strict=True))
        for row in ("hi ho b train", "no na b dev", "so sa a train", "hi hu a train")
    ]
    table = "".join(f"{','.join(row)}\n" for row in [rows[0], *map(dict.values, rows)])
    write(root, {name: table if name == "a.csv" else lines(*rows)})
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), root / name)
    train, valid = (columns_of("text", root, split) for split in ("train", "valid"))
    assert (texts(train), texts(train, "reply")) == (["hi", "so", "hi"], ["ho", "sa", "hu"])
    assert (labels(train), labels(valid)[0]) == (([1, 0, 0], ["a", "b"]), [1])
    first, second, copy = train.side_keys()
    assert first == copy != second


def test_ljspeechs_quotes_stay(root):
    table = 'LJ1|"In 1813|"In eighteen thirteen\nLJ2|he said."|he said."\n'
    write(root, {"wavs/LJ1.wav": wav(9), "wavs/LJ2.wav": wav(8), "metadata.csv": table})
    assert texts(columns_of("audio", root)) == ['"In eighteen thirteen', 'he said."']
    assert texts(columns_of("audio", root), "transcription")[0] == '"In 1813'


def test_a_name_in_another_splits_table_gives_no_caption(root):
    contents = {"train/a.png": png(1), "train/b.png": png(2), "val/a.png": png(3)}
    tables = {"val.csv": "file,caption\na.png,held\n", "train.csv": "file,caption\nb.png,own\n"}
    write(root, contents | tables)
    assert texts(columns_of("image", root)) == [None, "own"]
    assert texts(columns_of("image", root, "valid")) == ["held"]


@pytest.mark.parametrize("form", ["loose", "tar", "zip"])
def test_hugging_faces_metadata_may_be_parquet(root, form):
    table = pa.table({"file_name": ["b.png", "a.png"], "text": ["2", "1"]})
    pq.write_table(table, file := io.BytesIO())
    write(root, {"a.png": png(1), "b.png": png(2), "metadata.parquet": file.getvalue()}, form)
    assert texts(columns_of("image", root)) == ["1", "2"]


@pytest.mark.parametrize("form", ["loose", "tar", "zip"])
@pytest.mark.parametrize(
    "names",
    [("news-1.0/a.txt", "news-1.0/b"), ("a.2019", "b.en-00001-of-00100"), ("train.de", "train.en")],
)
def test_text_is_told_by_the_same_names_in_an_archive(root, form, names):
    write(root, {**dict(zip(names, ("one", "two"), strict=True)), "train.py": "pass"}, form)
    assert texts(columns_of("text", root)) == ["one", "two"]


def test_fairseqs_labels_are_the_files_beside_its_manifest(root):
    write(root, {"a.wav": wav(9), "b.wav": wav(8), "train.tsv": ".\nb.wav\t8\na.wav\t9\n"})
    write(root, {"train.wrd": "BE\nA\n", "train.ltr": "B E |\nA |\n", "train.km": "4 4\n"})
    columns = columns_of("audio", root)
    assert (texts(columns), texts(columns, "ltr")) == (["BE", "A"], ["B E |", "A |"])
    with pytest.raises(DataError, match=r"train\.km has 1 lines.*train\.tsv lists 2 files"):
        texts(columns, "km")
    assert texts(columns_of("audio", write(root, {"train.km": "4 4\n7\n"})), "km") == ["4 4", "7"]


class TestPublishersLayouts:
    @pytest.fixture(autouse=True)
    def in_the_cases(self, test_data, monkeypatch):
        monkeypatch.chdir(test_data / "cases")

    def test_librispeech(self, test_data):
        columns = columns_of("audio", "librispeech")
        written = {
            line.split()[0]: line.split(None, 1)[1]
            for path in (test_data / "cases/librispeech").rglob("*.trans.txt")
            for line in path.read_text().splitlines()
        }
        names = (columns.place_of(row).rpartition("/")[2][:-5] for row in range(7))
        assert texts(columns) == [written[name] for name in names]
        assert texts(columns, "speaker") == ["11"] * 2 + ["12"] * 2 + ["13"] * 3
        assert labels(columns) == ([0, 0, 1, 1, 2, 2, 2], ["11", "12", "13"])

    def test_common_voice(self):
        train, valid = (columns_of("audio", "common_voice", split) for split in ("train", "valid"))
        assert texts(train)[1:3] == [
            '"Bring the ladder, said the badger.',
            "Nobody counts the buttons.",
        ]
        assert list(map(len, cells(train) + cells(valid))) == [1] * 11
        assert texts(train, "speaker")[0] == "x0"

    def test_hugging_faces_metadata(self):
        train, valid = (columns_of("image", "hf_metadata/images", s) for s in ("train", "valid"))
        assert ["heron" in text for text in texts(train) + texts(valid)] == [False] * 6 + [True] * 3
        assert len({*texts(columns_of("audio", "hf_metadata/audio"))} - {None}) == 4

    def test_webdataset(self):
        columns = columns_of("image", "wds_fields")
        assert labels(columns)[0] == [0, 1, 2] * 2
        assert labels(columns, "json.shape") == ([0, 1, 2] * 2, ["disc", "ring", "wedge"])
        assert texts(columns, "json.score") == [f"0.{n}" for n in range(6)]
        assert len({*texts(columns)} - {None}) == 6

    def test_coco(self, test_data):
        root = test_data / "corpora/captions"
        whole = json.loads((root / "annotations/captions_val2017.json").read_text())
        columns = columns_of("image", root, "valid")
        for row, own in enumerate(cells(columns)):
            number = int(columns.place_of(row).rpartition("/")[2][:-4])
            written = (
                a["caption"].strip() for a in whole["annotations"] if a["image_id"] == number
            )
            assert own == tuple(written) != ()
