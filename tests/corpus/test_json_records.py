"""JSON as people have it: in an array, indented, or both, and of any size."""

import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskdata import CorpusFile, DataError
from taskdata.corpus import delimited, json_records
from taskdata.corpus.delimited import TableReader, loose_cells, numbered_lines, without_heading
from taskdata.system import text as text_files
from taskdata.system.compression import zstd
from tests.corpus import reading
from tests.corpus.reading import read, task_on
from tests.support.files import write_image
from tests.support.packing import write_zip

RECORDS = [{"id": 1, "text": "one, two"}, {"text": 'say "é" ]', "more": [{"text": 0}]}]
TEXTS = [record["text"] for record in RECORDS]
FORMS = {
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "commas first": lambda records: "[" + "\n,\n".join(map(json.dumps, records)) + "\n]\n",
    "joined arrays": lambda records: "\n".join(json.dumps([record]) for record in records),
    "indented": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "lines": lambda records: "\n".join(map(json.dumps, records)),
}


def records_in(text, longest=1000):
    lines = without_heading(numbered_lines(io.BytesIO(text.encode()), "a", longest))
    return list(TableReader(lines, "a", longest).json_records())


def texts_in(data, split="train"):
    return reading.lines_of(task_on("text", data), split)


def test_the_case_has_its_lines(test_data):
    case = test_data / "cases/json_array"
    assert read("text", case).counts == (5, 2, None)
    assert texts_in(case) == [row["text"] for row in json.loads((case / "train.json").read_text())]


@pytest.mark.parametrize("form", FORMS)
def test_any_form_is_text_loose_packed_or_archived(tmp_path, form):
    text = FORMS[form](RECORDS)
    (tmp_path / "a.json").write_text(text.replace("\n", "\r\n"), "utf-16")
    (tmp_path / "b.json.zst").write_bytes(zstd.compress(text.encode()))
    (tmp_path / "notes.txt").write_text("three")
    write_zip(tmp_path / "z.zip", {"c.json": text.encode()})
    assert texts_in(tmp_path) == [*TEXTS, *TEXTS, "three", *TEXTS]


@given(
    texts=st.lists(st.text('a ,"\\\n]}é𝄞', max_size=9), min_size=1, max_size=6),
    form=st.sampled_from(list(FORMS)),
    chunk=st.integers(8, 40),
)
def test_records_are_whole_wherever_the_text_is_cut(texts, form, chunk):
    records = [{"text": text, "n": float("-inf"), "is": None} for text in texts]
    data = FORMS[form](records).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_CHUNK_SIZE", chunk)
        patch.setattr(delimited, "_LONGEST_HEADER", 0)
        patch.setattr(json_records, "_CHARACTERS_AT_ONCE", 1)
        found = CorpusFile("a", len(data), lambda: io.BytesIO(data)).records("text")
        assert [record for _, record in found] == records


def test_an_array_is_as_lenient_as_lines():
    (_, first), (_, second) = records_in('[{"text": "a\tb\x01"}, {"text": NaN},]')
    assert first == {"text": "a\tb\x01"}
    assert second["text"] != second["text"]


def test_one_long_line_is_streamed(monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_SIZE", 1 << 16)
    file = io.BytesIO(json.dumps([{"text": "a, " * 300}] * 20_000).encode())
    tracemalloc.start()
    try:
        count = sum(1 for _ in TableReader(numbered_lines(file, "a", 1 << 20), "a").json_records())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 20_000
    assert peak < len(file.getvalue()) / 4


def test_a_long_line_is_not_cut_within_a_name():
    names = [f"{n:020}.png" for n in range(100_000)]
    parts = list(numbered_lines(io.BytesIO(json.dumps(names).encode()), "a", 1 << 25))
    assert len(parts) > 1
    assert [cell for _, text in parts for cell in loose_cells(text)] == ["[", *names, "]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2}, {"a" 3}]', r"a:1 \(record 3\): broken JSON \(Expecting ':'"),
        ('[\n  {"a": 1},\n\n  {\n"a": }\n]', r"a:4: broken JSON \(Expecting value\)"),
        ('[{"a": 1}, 2]', r"a:1 \(record 2\): broken JSON \(not an object\)"),
        ('[\n{"a": 1},\n{"a": 2},', "a:3: this JSON array is cut off"),
        ('{\n  "a": 1\n}\n{\n  "a": "b', r"a:4: broken JSON \(Unterminated string\)"),
        (json.dumps(["a", "b" * 1000]), r"a:1 \(record 2\): a record may have 1,000 characters"),
        ('[\n"' + "b\n" * 100_000, "a:2: a record may have 1,000 characters"),
    ],
    ids=range(7),
)
def test_a_fault_is_named_by_its_line_and_record(text, message):
    with pytest.raises(DataError, match=message):
        records_in(text)


def test_an_array_has_labels_and_splits(tmp_path):
    rows = zip("abc", "xyy", ["train", "train", "test"], strict=True)
    records = [dict(zip(["text", "kind", "split"], row, strict=True)) for row in rows]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert read("text", tmp_path, "label_column=kind").labels == ([0, 1], None, [1])


def test_an_array_of_strings_is_text(tmp_path):
    (tmp_path / "train.json").write_text('["a b", null, "c"]')
    (tmp_path / "valid.json").write_text('[\n  "c"\n]')
    (tmp_path / "classes.json").write_text('["cat", "dog"]')
    (tmp_path / "dataset_info.json").write_text('{\n  "description": "d"\n}')
    assert (texts_in(tmp_path), texts_in(tmp_path, "valid")) == (["a b", "c"], ["c"])


def test_a_file_may_have_only_one_of_the_indented_records(tmp_path):
    (tmp_path / "dataset_info.json").write_text('{\n  "description": "d"\n}')
    (tmp_path / "a.json").write_text(FORMS["indented"](RECORDS[:1]))
    assert texts_in(tmp_path) == TEXTS[:1]
    (tmp_path / "b.json").write_text(FORMS["indented"](RECORDS))
    assert texts_in(tmp_path) == [TEXTS[0], *TEXTS]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_describes_a_corpus_is_no_text(tmp_path, indent):
    described = {
        "captions_train.json": {"info": {}, "annotations": [{"id": 1, "caption": "a"}]},
        "dataset_info.json": {"features": {"text": {"dtype": "string"}}},
        "00000_stats.json": {"count": 7, "status_dict": {"success": 5}},
        "results.json": [{"image_id": 1, "caption": "a"}],
    }
    for name, value in described.items():
        (tmp_path / name).write_text(json.dumps(value, indent=indent))
        with pytest.raises(DataError, match='there is no column "text"'):
            texts_in(tmp_path / name)
    (tmp_path / "classes.json").write_text(json.dumps(["tabby cat"], indent=indent))
    (tmp_path / "a.json").write_text(json.dumps({"text": "one", "language": "en"}, indent=1))
    (tmp_path / "a.txt").write_text("one")
    assert texts_in(tmp_path) == ["one"]


@pytest.mark.parametrize("form", FORMS)
def test_a_manifest_may_have_any_form_and_be_longer_than_a_line(tmp_path, form):
    rows = [{"path": f"{n}.png", "label": 2 - n, "note": "a, b" * 200_000} for n in range(3)]
    for row in rows:
        write_image(tmp_path / row["path"])
    (tmp_path / "list.json.gz").write_bytes(gzip.compress(FORMS[form](rows).encode()))
    assert read("image", tmp_path, "manifest=list.json.gz").labels[0] == [2, 1, 0]


def test_a_manifest_may_be_an_array_of_paths(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"{name}.png")
    (tmp_path / "list.json").write_text('["c.png", "a.png"]')
    images = task_on("image", tmp_path, "manifest=list.json").dataset("train")
    assert list(map(images.sample_name, range(len(images)))) == ["c.png", "a.png"]
