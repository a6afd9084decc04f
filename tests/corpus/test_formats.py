"""A format that only gives rows serves every modality, and the table holds what fields need."""

import io
import json
import random
import wave
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest

import taskdata
from taskdata import Format, Reference
from taskdata.corpus.columns import Strings, pack_values
from taskdata.corpus.file_cells import pack_files
from taskdata.corpus.probing import FileKind
from taskdata.corpus.table import index_files, probe_files
from taskdata.testing import check_format
from tests.corpus.reading import lines_of, read, task_on
from tests.support import files
from tests.support.loading import frozen, make_task, one_epoch
from tests.support.packing import files_below, write_tar


class Catalogue(Format):
    """A JSON object on each line. A list in it is a `Reference`."""

    extensions = (".catalogue",)

    def rows(self, file):
        for _, row in file.records("id"):
            yield {
                key: Reference(*cell) if isinstance(cell, list) else cell
                for key, cell in row.items()
            }


@pytest.fixture(autouse=True)
def catalogue(register_format):
    register_format("catalogue", Catalogue)


def write(path, *rows):
    path.write_text("".join(json.dumps({"id": 0, **row}) + "\n" for row in rows))


def packed_clips(folder, *lengths):
    """Where each is in one file that has them all, beside the same as loose files."""
    clips, ranges = b"", []
    for number, length in enumerate(lengths):
        files.write_audio(path := folder / f"loose/{number}.wav", length)
        ranges.append(["clips.raw", len(clips), path.stat().st_size])
        clips += path.read_bytes()
    (folder / "packed").mkdir()
    (folder / "packed/clips.raw").write_bytes(clips)
    return ranges


def audio(data, split="train"):
    return make_task("audio_pretraining", f"task.data={data}", splits=[split]).dataset(split)


def test_byte_ranges_give_the_batches_of_the_same_files_loose(tmp_path, web):
    ranges = packed_clips(web.folder, 900, 1000, 1100)
    write(web.folder / "packed/all.catalogue", *({"audio": cell} for cell in ranges))
    expected = frozen(one_epoch("audio_pretraining", f"task.data={web.folder}/loose"))
    for data in (web.folder / "packed", f"{web.url}/packed"):
        assert frozen(one_epoch("audio_pretraining", f"task.data={data}")) == expected
    loose, packed = audio(web.folder / "loose"), audio(web.folder / "packed")
    assert packed.fingerprint() == loose.fingerprint()
    assert packed.address(1) == "{}/packed/{}:{}:{}".format(web.folder, *ranges[1])


def test_rows_get_splits_from_names_and_from_a_column_and_one_number_for_each_class(tmp_path):
    one, two, three, four = packed_clips(tmp_path, 900, 1000, 1100, 1200)
    rows = [(one, "dog", "train"), (two, "cat", "train"), (three, "dog", "dev")]
    rows = [dict(zip(("audio", "label", "split"), row, strict=True)) for row in rows]
    write(tmp_path / "packed/train.catalogue", *rows)
    write(tmp_path / "packed/test.catalogue", {"audio": four, "label": "cat"})
    found = {split: audio(tmp_path / "packed", split=split) for split in ("train", "valid", "test")}
    assert {
        split: (dataset.sizes.tolist(), dataset.labels(np.arange(len(dataset))).tolist())
        for split, dataset in found.items()
    } == {"train": ([900, 1000], [1, 0]), "valid": ([1100], [1]), "test": ([1200], [0])}


@pytest.mark.parametrize(
    ("lists", "folders"),
    [
        ({"all": "0:train 1:train 2:dev"}, "wavs wavs wavs"),
        ({"train": "0 1", "valid": "2"}, "train train train"),
        ({"train/list": "0 1", "valid/list": "2"}, "train/wavs train/wavs valid/wavs"),
        ({"lists/train": "0 1", "lists/dev": "2"}, "wavs wavs wavs"),
        ({"train": "0 1", "dev": "2"}, "wavs test_tube test_tube"),
        ({"train": "0 1"}, "wavs wavs valid"),
    ],
)
def test_listed_files_are_not_taken_a_second_time_as_loose_ones(tmp_path, lists, folders):
    paths = [tmp_path / folder / f"{n}.wav" for n, folder in enumerate(folders.split())]
    for number, path in enumerate(paths):
        files.write_audio(path, 900 + number)
    for name, rows in lists.items():
        cells = (row.partition(":") for row in rows.split())
        rows = [{"audio": str(paths[int(n)]), "split": split or None} for n, _, split in cells]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / f"{name}.catalogue", *rows)
    train, valid = audio(tmp_path), audio(tmp_path, "valid")
    assert (train.sizes.tolist(), valid.sizes.tolist()) == ([900, 901], [902])
    assert train.describe().endswith("Left out: nothing.")


def test_files_that_only_a_validation_list_names_are_not_trained_on(tmp_path):
    files.write_audio(tmp_path / "wavs/a.wav", 900)
    write(tmp_path / "valid.catalogue", {"audio": "wavs/a.wav"})
    with pytest.raises(taskdata.DataError, match="no train split"):
        audio(tmp_path)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"audio": None}, 'no path in "audio"'),
        ({"audio": 7}, '"audio" is int, not text'),
        ({"audio": ["a.wav", "0", 9]}, "byte range"),
        ({"audio": ["a.wav", 0, -1]}, "byte range"),
        ({"audio": "a.wav", "label": {"a": 1}}, '"label" is dict, not text'),
        ({"audio": "http://127.0.0.1/a.wav"}, "Point data at that URL's server"),
        ({"audio": "http://127.0.0.1/a.wav?key=hush"}, r"a\.wav\?<hidden>, but data is"),
    ],
)
def test_a_bad_cell_is_named_with_its_row(tmp_path, row, cause):
    write(tmp_path / "all.catalogue", {"audio": "a.wav"}, row)
    with pytest.raises(taskdata.DataError, match=rf"all\.catalogue\[row 2\].*{cause}"):
        audio(tmp_path)


def test_a_new_version_of_a_format_reads_its_files_again(tmp_path, monkeypatch):
    one, two = packed_clips(tmp_path, 900, 1000)
    write(tmp_path / "packed/all.catalogue", {"audio": one, "text": "one"})
    keys = "masked_lm", f"task.data={tmp_path}/packed"
    before = audio(tmp_path / "packed").sizes[0], make_task(*keys).dataset("train").sizes[0]
    row = {"audio": Reference(*two), "text": "one two"}
    monkeypatch.setattr(Catalogue, "rows", lambda self, file: [row])
    monkeypatch.setattr(Catalogue, "version", 2)
    after = audio(tmp_path / "packed").sizes[0], make_task(*keys).dataset("train").sizes[0]
    assert (before, after) == ((900, 3), (1000, 4))


def test_a_changed_file_behind_a_row_is_indexed_again(tmp_path):
    files.write_audio(tmp_path / "clips/a.wav", 900)
    write(tmp_path / "all.catalogue", {"audio": "clips/a.wav"})
    assert audio(tmp_path / "all.catalogue").sizes.tolist() == [900]
    files.write_audio(tmp_path / "clips/a.wav", 1000)
    assert audio(tmp_path / "all.catalogue").sizes.tolist() == [1000]


def test_the_same_rows_serve_text(tmp_path):
    lines = ["one two three", "four five", "six"]
    write(tmp_path / "a.catalogue", *({"said": line} for line in lines))
    (tmp_path / "a.txt").write_text("\n".join(lines))
    expected = frozen(one_epoch("masked_lm", f"task.data={tmp_path}/a.txt"))
    keys = f"task.data={tmp_path}/a.catalogue", "task.text_column=said"
    assert frozen(one_epoch("masked_lm", *keys)) == expected
    with pytest.raises(taskdata.DataError, match=r'no column "text"\. Set text_column'):
        one_epoch("masked_lm", keys[0])


def test_a_stretch_of_time_is_not_taken_for_its_whole_recording(tmp_path):
    files.write_audio(tmp_path / "clips/a.wav", 32_000)
    write(tmp_path / "all.catalogue", {"audio": ["clips/a.wav", 0, None, 0.5, 1.0]})
    assert audio(tmp_path / "all.catalogue").sizes.tolist() == [16_000]


class Rival(Catalogue):
    def rows(self, file):
        return list(super().rows(file))[::-1]


def test_the_key_format_settles_a_file_that_two_formats_claim(tmp_path, register_format):
    register_format("rival", Rival)
    one, two = packed_clips(tmp_path, 900, 1000)
    write(tmp_path / "packed/all.catalogue", {"audio": one}, {"audio": two})
    with pytest.raises(taskdata.DataError, match=r"catalogue fits two.*=rival or format=catalogue"):
        audio(tmp_path / "packed")
    for name, sizes in (("catalogue", [900, 1000]), ("rival", [1000, 900])):
        assert (
            task_on("audio", tmp_path / "packed", f"format={name}").dataset("train").sizes.tolist()
            == sizes
        )


@dataclass
class ShoutConfig:
    mark: str = "!"


class Shouts(Format):
    extensions = (".txt",)

    def recognises(self, file, role):
        return role == "text" and next(file.lines()).isupper()

    def rows(self, file):
        return ({"text": f"{line.lower()} {self.cfg.mark}"} for line in file.lines())


def test_a_plugin_never_takes_a_built_in_formats_file_unasked(tmp_path, register_format):
    register_format("shouts", Shouts, dataclass=ShoutConfig)
    (tmp_path / "a.txt").write_text("STOP")
    with pytest.raises(taskdata.DataError, match="format=shouts or format=text"):
        task_on("text", tmp_path)
    for key, line in {
        "format=text": "STOP",
        "format=shouts": "stop !",
        "format={_name: shouts, mark: now}": "stop now",
    }.items():
        assert lines_of(task_on("text", tmp_path, key)) == [line]
    (tmp_path / "a.txt").write_text("go")
    assert lines_of(task_on("text", tmp_path)) == ["go"]


def test_a_format_that_needs_a_key_is_tried_only_when_it_is_named(tmp_path, register_format):
    register_format("shouts", Shouts, dataclass=make_dataclass("Config", [("mark", str)]))
    (tmp_path / "a.txt").write_text("STOP")
    assert lines_of(task_on("text", tmp_path)) == ["STOP"]
    assert lines_of(task_on("text", tmp_path, "format={_name: shouts, mark: it}")) == ["stop it"]


def test_a_built_in_format_can_be_named(tmp_path):
    files.write_image(tmp_path / "a.png")
    write_tar(
        tmp_path / "b.tar",
        dict.fromkeys(
            ["b.png", "c.png"], files.write_image(tmp_path / ".b.png", seed=1).read_bytes()
        ),
    )
    counts = [
        read("image", tmp_path, *key).counts[0]
        for key in ([], ["format=files"], ["format=archive"])
    ]
    assert counts == [3, 1, 2]
    with pytest.raises(taskdata.ConfigError, match='"text" holds no image'):
        read("image", tmp_path, "format=text")
    with pytest.raises(taskdata.TaskdataError, match="parquet"):
        read("image", tmp_path, "format=parket")


def test_rows_may_lead_into_archives_which_are_then_not_read_twice(tmp_path, web):
    packed_clips(tmp_path, 900, 1000, 1100)
    write_tar(web.folder / "shards/a.tar", files_below(tmp_path / "loose"))
    write(web.folder / "all.catalogue", *({"audio": f"shards/a.tar/{n}.wav"} for n in (2, 0)))
    for data in (web.folder, web.url):
        assert audio(data).sizes.tolist() == [1100, 900]
    assert audio(web.folder).address(0) == f"{web.folder}/shards/a.tar/2.wav"


def test_a_formats_own_error_names_the_row(tmp_path, monkeypatch):
    monkeypatch.setattr(Catalogue, "rows", lambda self, file: (row["track"] for row in [{}]))
    write(tmp_path / "all.catalogue", {})
    with pytest.raises(taskdata.DataError, match=r'\[row 1\]: the format "catalogue".*KeyError'):
        audio(tmp_path)


class Homebound(Catalogue):
    extensions = (".home",)

    def rows(self, file):
        return map(json.loads, Path(file.address).read_text().splitlines())


class Unsteady(Catalogue):
    extensions = (".home",)

    def rows(self, file):
        return random.sample(rows := list(super().rows(file)), len(rows))


@pytest.mark.parametrize(
    ("cls", "fault"),
    [(Homebound, "fails in another store"), (Unsteady, "other samples after the corpus has moved")],
)
def test_the_conformance_check_names_a_formats_fault(tmp_path, register_format, cls, fault):
    register_format("faulty", cls)
    write(tmp_path / "all.home", *({"text": f"line {'x ' * n}"} for n in range(9)))
    with pytest.raises(AssertionError, match=fault):
        check_format("faulty", tmp_path, "masked_lm")


def frames(source):
    with wave.open(source) as file:
        return [file.getnframes()]


def test_a_column_has_ranges_of_bytes_beside_whole_files(tmp_path):
    ranges = packed_clips(tmp_path, 900, 1000)
    root, kind = str(tmp_path / "packed"), FileKind("audio", [".wav"], frames)
    store, cells = taskdata.open_storage(root), [Reference(*ranges[1]), Reference("../loose/0.wav")]
    column = index_files(
        store, root, [], kind, lambda: pack_files("audio", probe_files(store, root, cells, kind, 2))
    )
    assert [frames(io.BytesIO(data)) for data in column.read([1, 0])] == [[900], [1000]]
    assert column.contents["headers"].tolist() == [[1000], [900]]
    assert [column.cell(row)[1:] for row in (0, 1)] == [cell[1:] for cell in cells]


def test_a_value_may_be_half_of_a_character():
    assert list(Strings(pack_values(["", "ça va \ud800"]))) == ["", "ça va \ud800"]
