"""An index that is built in pieces is the one that is built whole, and its memory does not grow."""

import errno
import io
import itertools
import tarfile
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import taskdata
from benchmarks import indexing
from taskdata import keys
from taskdata.corpus import arrays, columns, index, line_pieces, quoting, sorting
from taskdata.corpus.arrays import NumbersWriter
from taskdata.corpus.formats import archive_members, listed_rows
from taskdata.corpus.formats.stand_ins import stand_ins
from taskdata.corpus.splits.subsets import SplitContext, Subsets, select
from taskdata.corpus.summary import Summary
from taskdata.system import memory, text
from tests.support.packing import write_parquet, write_tar, write_zip

_caches = itertools.count()


class Sized(indexing.Tiny):
    @staticmethod
    def probe(source):
        data = Path(source).read_bytes() if isinstance(source, str) else source.read()
        return len(data), int(data)


def shrink(patch, rows=3, held_bytes=0):
    patch.setattr(memory, "ROWS_AT_ONCE", rows)
    patch.setattr(memory, "_MOST_COPIED_BYTES", 0)
    patch.setattr(arrays, "MOST_HELD_BYTES", held_bytes)
    patch.setattr(sorting, "MOST_SORTED_AT_ONCE", rows)
    patch.setattr(archive_members, "MEMBERS_AT_ONCE", rows // 3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKDATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def seen(tmp_path, split="train", **own):
    """All that a dataset with an empty cache makes of some data, or its error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKDATA_CACHE", str(tmp_path / f"cache{next(_caches)}"))
        try:
            dataset = Sized(taskdata.FileConfig(**own), split)
        except taskdata.TaskdataError as error:
            return str(error)
        ids, extra = np.arange(len(dataset.files)), dataset.extra_fingerprints()
        labels = dataset.labels(ids)
        return {
            "line": dataset.describe(),
            "addresses": list(map(dataset.address, ids.tolist())),
            "bytes": dataset.files.read(ids.tolist()),
            "headers": dataset.headers.tolist(),
            "broken": dataset.suspect_ids().unreadable.tolist(),
            "labels": None if labels is None else [dataset.classes[n] for n in labels if n >= 0],
            "fingerprints": [dataset.fingerprint(), extra.digests, *extra.former],
        }


def files_of(count, folder=""):
    """The first few and every seventh are broken."""
    return {
        f"{folder}{'ab'[n % 2]}/{n * 7 % count}é.wav": b"%d" % n if n > 4 and n % 7 else b"broken"
        for n in range(count)
    }


def loose(folder):
    for name, data in (files := files_of(20)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return files


def as_manifest(folder):
    rows = (
        f"{name},{name[0]},{['train', 'val'][n % 3 == 0]}" for n, name in enumerate(loose(folder))
    )
    (folder / "all.csv").write_text("\n".join(["path,label,split", *rows]))
    return {"data": str(folder), "manifest": "all.csv"}


def as_tsv(folder):
    rows = (f"{name}\t{n + 1}" for n, name in enumerate(loose(folder)))
    (folder / "train.tsv").write_text("\n".join([".", *rows]))
    return {"data": str(folder)}


def as_archives(folder):
    write_tar(folder / "0.tar", {"set/train/a/0.wav": b"broken"})
    write_tar(folder / "1.tar", {"set/notes.md": b""})
    write_tar(folder / "2.tar", files_of(20, "set/train/") | files_of(9, "set/val/"))
    write_zip(folder / "3.zip", files_of(10, "set/train/"))
    return {"data": str(folder)}


def as_picked_from_a_zip(folder):
    write_zip(folder / "0.zip", files := files_of(20))
    (folder / "all.txt").write_text("\n".join(list(files)[::-2]))
    return {"data": str(folder), "manifest": "all.txt"}


def as_parquet_and_loose_files(folder):
    write_parquet(folder / "x/0.parquet", "data", files_of(20), ["a", "b"])
    write_parquet(folder / "x/1.parquet", "data", files_of(10), ["b", "a"])
    loose(folder / "y")
    return {"data": [str(folder / "x"), str(folder / "y")]}


LAYOUTS = [as_manifest, as_tsv, as_archives, as_picked_from_a_zip, as_parquet_and_loose_files]


@pytest.mark.parametrize("write", LAYOUTS)
def test_small_pieces_on_disk_give_the_same_dataset(tmp_path, monkeypatch, write):
    own = write(tmp_path / "data")
    whole = seen(tmp_path, **own)
    assert len(whole["addresses"]) >= 10
    assert whole["broken"]
    shrink(monkeypatch)
    assert seen(tmp_path, **own) == whole


@pytest.mark.parametrize("write", LAYOUTS)
def test_a_small_corpus_spills_nothing(tmp_path, monkeypatch, write):
    monkeypatch.delattr(NumbersWriter, "_spill")
    assert seen(tmp_path, **write(tmp_path / "data"))["addresses"]


@pytest.mark.parametrize("write", LAYOUTS)
def test_a_full_disk_is_blamed_on_the_cache_and_leaves_nothing(tmp_path, monkeypatch, write):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    own = write(tmp_path / "data")
    shrink(monkeypatch, held_bytes=64)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    message = seen(tmp_path, **own)
    assert message.startswith("Cannot build an index in")
    assert "No space left on device. Set TASKDATA_CACHE" in message
    assert not list(tmp_path.glob("cache*/*/draft-*"))


def test_what_is_spilled_has_no_name_that_a_kill_could_leave(cache, monkeypatch):
    shrink(monkeypatch)
    (writer := NumbersWriter("q", 2)).extend(range(10))
    assert list(cache.iterdir()) == []
    assert memory.is_mapped((packed := writer.pack()).base)
    assert packed.tolist() == np.arange(10).reshape(5, 2).tolist()


@given(st.lists(st.integers(0, 19), max_size=30), st.sampled_from(["?", "B", "I", "q", "d"]))
def test_arrays_in_pieces_are_numpys(rows, kind):
    values, rows = (np.arange(60).reshape(20, 3) % 7).astype(kind)[:, ::2], np.array(rows, int)
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        joined = arrays.concatenated([values[:0], values[:11], values[11:]])
        np.testing.assert_array_equal(arrays.taken(joined, rows), values[rows], strict=True)
        assert keys.digest(memory.in_pieces(joined[rows, 1])) == keys.digest(values[rows, 1])


@given(st.lists(st.tuples(st.integers(0, 3), st.text(max_size=1))))
def test_sorting_in_runs_is_stable(items):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        patch.setattr(sorting, "_READ_AT_ONCE", 2)
        in_order = list(sorting.in_sorted_order(items, lambda item: item[0]))
    assert in_order == sorted(items, key=lambda item: item[0])


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_a_map_that_was_read_in_pieces_is_not_in_memory():
    def resident_kb(values):
        maps = Path("/proc/self/smaps").read_text()
        return int(maps.partition(f"{values.ctypes.data:x}-")[2].partition("Rss:")[2].split()[0])

    values = arrays.concatenated([np.arange(2_000_000)])
    assert max(piece.sum() and resident_kb(values) for piece in memory.pieces(values)) <= 4096
    assert arrays.taken(values, np.arange(0, len(values), 500)[::-1]).sum()
    assert resident_kb(values) == 0
    assert values.sum()
    assert resident_kb(values) > 15_000


def write_sentences(folder, count):
    own = indexing.CASES["A `manifest` in CSV"](folder, 1)
    rows = (f"{indexing.path_of(0)},this is sentence {n}\n" for n in range(count))
    Path(own["manifest"]).write_text("".join(["path,label\n", *rows]))
    return own


@pytest.mark.slow
@pytest.mark.parametrize("write", [indexing.CASES["One tar"], write_sentences])
def test_no_python_object_is_kept_for_each_row(tmp_path, monkeypatch, write):
    def peak(count):
        (folder := tmp_path / str(count)).mkdir()
        cfg = taskdata.FileConfig(**write(folder, count))
        tracemalloc.start()
        try:
            assert len(indexing.Tiny(cfg, "train")) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    shrink(monkeypatch, rows=128, held_bytes=1024)
    monkeypatch.setattr(sorting, "_READ_AT_ONCE", 2)
    monkeypatch.setattr(columns, "_MOST_VALUES_SHARED", 100)
    monkeypatch.setattr(text, "_CHUNK_SIZE", 1024)
    monkeypatch.setattr(line_pieces, "PIECE_BYTES", 1024)
    monkeypatch.setattr(listed_rows, "_ROWS_IN_BLOCK", 32)
    monkeypatch.setattr(quoting, "_JUDGED_CHARACTERS", 1024)
    monkeypatch.setattr(index, "_PAGES_AT_ONCE", 1)
    monkeypatch.setattr("taskdata.corpus.probing._LOCAL_THREADS", 2)
    monkeypatch.setattr("taskdata.system.parallel._LONGEST_RUN", 2)
    monkeypatch.setattr(indexing, "CLASSES", 2)
    _, fewer, more = map(peak, (100, 1000, 4000))
    assert (more - fewer) / 3000 < 48  # The smallest text takes more.


_KEYS = st.sampled_from(["a", "a.1", "a-b", "a.d/x", "b", "b.left", "b.out"])


@pytest.mark.slow
@settings(max_examples=30)
@example([("a", "wav"), ("a.d/x", "cls")])
@given(st.lists(st.tuples(_KEYS, st.sampled_from(["wav", "cls"])), min_size=1, max_size=12))
def test_labels_find_their_samples_across_batches(tmp_path, names):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for number, name in enumerate(names):
            (info := tarfile.TarInfo(".".join(name))).size = 2
            archive.addfile(info, io.BytesIO(b"%02d" % number))
    whole = seen(tmp_path, data=str(tmp_path / "0.tar"))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        assert seen(tmp_path, data=str(tmp_path / "0.tar")) == whole


_FOLDERS = st.sampled_from(["", "", "train/", "val/", "cat/", "train/cat/", "train/val/"])
_SERIES = st.tuples(_FOLDERS, st.sampled_from(["", "train_", "test_"]), st.sampled_from([1, 9, 25]))
_TRAIN_SUBSETS = st.sampled_from([None, "train", ".", "cat/24", "train/"])


@settings(max_examples=300)
@given(st.lists(_SERIES, min_size=1, max_size=4), _TRAIN_SUBSETS, st.booleans())
def test_a_few_members_stand_in_for_their_like_in_the_rule_for_splits(series, train, is_valid):
    def outcome(keeps_all):
        members = stand_ins(paths, subsets, keeps_all)
        try:
            selection = select(members.paths, subsets, SplitContext("a.zip"), lambda path: True)
        except taskdata.DataError as error:
            return str(error)
        assume(members.suffice_for(selection))
        parts = {path: part._replace(files=()) for path, part in selection.files().items()}
        return Summary.of(selection), [parts.get(members.paths[code]) for code in members.codes]

    paths = [f"{folder}{word}{n}.wav" for folder, word, count in series for n in range(count)]
    subsets = Subsets("valid" if is_valid else train or "train", train)
    assert outcome(keeps_all=False) == outcome(keeps_all=True)


def test_each_of_many_stray_members_is_counted(tmp_path):
    names = [*(f"{n}.wav" for n in range(30)), "train/0.wav", "val/0.wav"]
    data = str(write_zip(tmp_path / "0.zip", dict.fromkeys(names, b"1")))
    assert "and 27 more (in no split)" in seen(tmp_path, data=data, train_subset="train")["line"]
