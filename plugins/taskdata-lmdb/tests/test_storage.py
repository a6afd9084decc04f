import os
import shutil

import lmdb
import numpy as np
import pytest
import soundfile
from PIL import Image

import taskdata
from taskdata.testing import check_storage
from taskdata_lmdb import layout, pack
from taskdata_lmdb.storage import LmdbStorage

TASKS = {
    "audio": ["task._name=audio_pretraining", "task.max_tokens=9000"],
    "audio/listed.tsv": ["task._name=audio_pretraining", "task.max_tokens=9000"],
    "image": ["task._name=mae_image_pretraining", "task.input_size=32", "task.batch_size=3"],
    "text": ["task._name=masked_lm", "task.tokens_per_sample=16", "task.batch_size=3"],
    "binarised": ["task._name=masked_lm", "task.tokens_per_sample=16", "task.batch_size=3"],
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("lmdb") / "corpus", np.random.RandomState(0)
    for name in ("audio/train", "image/train/cats", "image/train/dogs", "text", "binarised"):
        (root / name).mkdir(parents=True)
    rows = ["train"]
    for n in range(8):
        name, frames = f"{n}.{['wav', 'flac'][n % 2]}", 3000 + 170 * n
        soundfile.write(root / "audio/train" / name, random.uniform(-0.5, 0.5, frames), 16_000)
        rows.append(f"{name}\t{frames}")
        picture = Image.fromarray(random.randint(0, 256, (40 + n, 50, 3), np.uint8))
        picture.save(root / f"image/train/{['cats', 'dogs'][n // 4]}/{n}.{['jpg', 'png'][n % 2]}")
    (root / "audio/listed.tsv").write_text("\n".join(rows[:-1]))
    lines = random.randint(4, 30, (20, 7)).astype("<u2")
    (root / "text/train.txt").write_text("".join(f"{' '.join(map(str, row))}\n" for row in lines))
    (root / "binarised/dict.txt").write_text("".join(f"w{n} 1\n" for n in range(30)))
    (root / "binarised/train.bin").write_bytes(lines.tobytes())
    header = b"MMIDIDX\0\0" + np.uint64(1).tobytes() + b"\x08" + np.uint64(20).tobytes()
    index = np.full(20, 7, "<i4").tobytes() + (14 * np.arange(20, dtype="<i8")).tobytes()
    (root / "binarised/train.idx").write_bytes(header + index)
    pack(root, f"{root}.lmdb")
    return root


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "small/a.txt").write_text("one two " * 5000)
    pack(tmp_path / "small", tmp_path / "small.lmdb")
    return tmp_path / "small.lmdb"


@pytest.mark.parametrize("data", TASKS)
def test_batches_are_bit_identical_to_the_folders(corpus, load, bits, data):
    plain = load(*TASKS[data], f"task.data={corpus}/{data}")
    packed = load(*TASKS[data], f"task.data=lmdb://{corpus}.lmdb/{data}")
    assert len(plain) > 1
    assert bits(packed) == bits(plain)


@pytest.mark.parametrize("data", TASKS)
def test_a_run_can_move_from_the_folder_to_its_pack(corpus, bits, data):
    def open_batches(address):
        task = taskdata.setup_task(
            taskdata.load_config(None, [*TASKS[data], f"task.data={address}/{data}"])
        )
        task.load_dataset("train")
        return task.get_batch_iterator(task.dataset("train"))

    with open_batches(corpus) as plain, open_batches(f"lmdb://{corpus}.lmdb") as packed:
        next(iter(plain))
        packed.load_state_dict(plain.state_dict())
        assert bits(list(packed)) == bits(list(plain))


def test_the_backend_conforms_with_long_paths_odd_names_and_any_size(tmp_path):
    deep = "/".join(letter * 200 for letter in "abc")  # Longer than an LMDB key may be.
    files = {
        f"{deep}/1": b"one",
        f"{deep}/2": b"two",
        "empty": b"",
        "inner.lmdb/né #1?.txt": b"three",
        "whole chunk": np.random.RandomState(0).bytes(layout.CHUNK_BYTES),
        "three chunks": np.random.RandomState(1).bytes(2 * layout.CHUNK_BYTES + 5),
    }
    for name, content in files.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    pack(tmp_path / "data", tmp_path / "data.lmdb")
    check_storage(f"lmdb://{tmp_path}/data.lmdb", tmp_path / "data")


def test_one_pack_opens_under_several_names_in_one_process(small, monkeypatch):
    monkeypatch.chdir(small.parent)
    os.symlink(small, "soft")
    os.link(small, "hard")
    for name in (small, "small.lmdb", "./small.lmdb/x/..", "soft", "hard"):
        assert LmdbStorage(None).read(f"lmdb://{name}/a.txt", 4, 3) == b"two"
    storage = LmdbStorage(None)
    assert storage.identity("lmdb://soft/x/") == storage.identity(f"lmdb://{small}/x")
    assert sorted(os.listdir()) == ["hard", "small", "small.lmdb", "soft"]  # No lock file.


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_a_pack_that_its_parent_has_open(small):
    address = f"lmdb://{small}/a.txt"
    content = LmdbStorage(None).read(address)
    if not (child := os.fork()):
        try:
            os._exit(0 if LmdbStorage(None).read(address) == content else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_a_changed_pack_is_never_served_stale(small, load, put):
    keys = "task._name=masked_lm", f"task.data=lmdb://{small}/a.txt", "task.skip_masking=true"
    before = sum(batch["ntokens"] for batch in load(*keys))
    (small.parent / "small/a.txt").write_text("one two " * 10_000)
    pack(small.parent / "small", small.parent / "new.lmdb")
    put(small.parent / "new.lmdb", small)
    assert sum(batch["ntokens"] for batch in load(*keys)) > 1.9 * before


def foreign_database(path, **items):
    path.unlink()
    with lmdb.open(str(path), subdir=False, lock=False) as env, env.begin(write=True) as txn:
        txn.put(items["key"], items["value"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 10_000), "is truncated|cannot be opened"),
        (lambda path: os.truncate(path, 0), "cannot be opened"),
        (lambda path: path.write_text("text " * 5000), "cannot be opened"),
        (lambda path: foreign_database(path, key=b"a", value=b"b"), "not a whole pack"),
        (
            lambda path: foreign_database(path, key=layout.ABOUT_KEY, value=b'{"version": 2}'),
            "version 2.*Upgrade",
        ),
        (lambda path: (path.unlink(), path.mkdir()), "is not a pack"),
        (os.unlink, "does not exist"),
    ],
)
def test_what_is_not_a_whole_pack_is_refused_by_name(small, load, damage, message):
    damage(small)
    with pytest.raises(taskdata.DataError, match=rf"small\.lmdb.*({message})"):
        load("task._name=masked_lm", f"task.data=lmdb://{small}")
