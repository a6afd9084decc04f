"""valid_fraction keeps each record on its side, whatever else changes."""

import random

import pyarrow.parquet
import pytest

from tests.corpus.reading import ids_of, task_on
from tests.support import files
from tests.support.loading import iterator, make_task, sources_by_id

LINES = [" ".join(f"w{n}_{k}" for k in range(1 + n % 7)) for n in range(200)]
WORDS = {word for line in LINES for word in line.split()}


def sides(data, *keys):
    """The words of the train split and of the validation split."""
    keys = f"task.data={data}", "task={valid_fraction: 0.25, skip_masking: true}", *keys
    task = make_task("masked_lm", *keys, splits=["train", "valid"])
    blocks = (sources_by_id(iterator(task, s, num_workers=0)).values() for s in ("train", "valid"))
    words = ({w for b in own for w in task.source_dictionary.string(b).split()} for own in blocks)
    return [own & WORDS for own in words]


@pytest.mark.parametrize("mode", ["none", "complete", "eos"])
def test_a_line_keeps_its_side_under_any_blocks_order_or_file(tmp_path, mode):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    train, valid = expected = sides(tmp_path / "a.txt", "task.sample_break_mode=eos")
    assert (train | valid, train & valid) == (WORDS, set())
    assert 0.15 < len(valid) / len(WORDS) < 0.35
    shuffled = ["a new first line", "", *random.Random(0).sample(LINES * 2, 400)]
    (more := tmp_path / "more").mkdir()
    (more / "a.txt").write_text("\n".join(shuffled[:90]))
    (more / "b.csv").write_text("\n".join(["text", *shuffled[90:]]))
    for data, size in ((tmp_path / "a.txt", 9), (more, 31)):
        keys = f"task.sample_break_mode={mode}", f"task.tokens_per_sample={size}"
        assert sides(data, *keys) == expected


def test_a_document_stays_whole_on_one_side(tmp_path):
    documents = [LINES[start : start + 4] for start in range(0, len(LINES), 4)]
    (tmp_path / "a.txt").write_text("\n\n".join(map("\n".join, documents)))
    train, valid = sides(tmp_path / "a.txt", "task.sample_break_mode=complete_doc")
    assert len(train) > len(valid) > 0
    for document in documents:
        words = {word for line in document for word in line.split()}
        assert words <= train or words <= valid


def test_parquet_rows_with_one_path_are_parted_by_their_content(tmp_path):
    for n in range(40):
        files.write_image(tmp_path / f"{n}.png", (8, 8), n)
    images = [path.read_bytes() for path in sorted(tmp_path.glob("*.png"))]

    def held_out(name, rows):
        table = pyarrow.table({"image": [{"bytes": own, "path": "image.png"} for own in rows]})
        pyarrow.parquet.write_table(table, tmp_path / name)
        task = task_on("image", tmp_path / name, "valid_fraction=0.3")
        task.load_dataset("valid")
        return {rows[n] for n in ids_of(task.dataset("valid"))}

    assert 4 < len(held := held_out("a.parquet", images)) < 20
    assert held_out("b.parquet", images[::-1]) == held


def test_a_wrapper_folder_moves_no_file_to_the_other_side(tmp_path):
    for n in range(40):
        files.write_image(tmp_path / f"train/{n % 2}/{n}.png", (8, 8), n)

    def trained_on(data):
        return ids_of(task_on("image", data, "valid_fraction=0.3").dataset("train")).tolist()

    assert trained_on(tmp_path) == trained_on(tmp_path / "train") != list(range(40))
