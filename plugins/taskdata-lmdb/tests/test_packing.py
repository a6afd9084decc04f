import os

import pytest

import taskdata
from taskdata_lmdb import pack, packing
from taskdata_lmdb.command import main
from taskdata_lmdb.storage import LmdbStorage

STORAGE = LmdbStorage(None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("data/sub")
    (tmp_path / "data/a.txt").write_text("first")
    return tmp_path / "data"


def test_the_command_prints_an_address_that_reads(folder, capsys):
    assert main(["data", "packs/data.lmdb"]) == 0
    address = capsys.readouterr().out.split()[-1]
    assert STORAGE.read(f"{address}/a.txt") == b"first"
    assert os.listdir("packs") == ["data.lmdb"]


def test_a_pack_is_replaced_only_when_asked(folder, capsys):
    pack(folder, "data.lmdb")
    (folder / "a.txt").write_text("second")
    assert main(["data", "data.lmdb"]) == 2
    assert "--force" in capsys.readouterr().err
    assert STORAGE.read("lmdb://data.lmdb/a.txt") == b"first"
    assert main(["data", "data.lmdb", "--force"]) == 0
    assert STORAGE.read("lmdb://data.lmdb/a.txt") == b"second"


def test_force_replaces_nothing_but_a_pack(folder, capsys):
    (mine := folder.parent / "data.lmdb").write_text("mine")
    assert main(["data", "data.lmdb", "--force"]) == 2
    assert "is no whole pack" in capsys.readouterr().err
    assert mine.read_text() == "mine"


def test_a_file_that_takes_the_name_during_packing_is_kept(folder, monkeypatch):
    write = packing._write

    def write_and_lose_the_race(draft, items):
        write(draft, items)
        (folder.parent / "data.lmdb").write_text("theirs")

    monkeypatch.setattr(packing, "_write", write_and_lose_the_race)
    with pytest.raises(taskdata.DataError, match="exists"):
        pack(folder, "data.lmdb")
    assert (folder.parent / "data.lmdb").read_text() == "theirs"
    assert sorted(os.listdir()) == ["data", "data.lmdb"]


@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt, 130), (OSError(28, "Full"), 2)])
def test_a_failure_halfway_leaves_the_old_pack_and_no_draft(folder, monkeypatch, fault, code):
    pack(folder, "data.lmdb")
    (folder / "a.txt").write_text("second")

    def one_group_then_fail(items):
        yield [next(items)]
        raise fault

    monkeypatch.setattr(packing, "_groups", one_group_then_fail)
    assert main(["data", "data.lmdb", "--force"]) == code
    assert STORAGE.read("lmdb://data.lmdb/a.txt") == b"first"
    assert sorted(os.listdir()) == ["data", "data.lmdb"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "x.lmdb"], "absent is not a folder"),
        (["data/sub", "x.lmdb"], "holds no files"),
        (["data", "data/sub/x.lmdb"], "would be inside"),
        (["data", ".", "--force"], "is a folder"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(folder, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert (os.listdir(), os.listdir("data/sub")) == (["data"], [])


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink("absent", path)])
def test_what_cannot_be_read_is_refused_by_name(folder, make):
    make(folder / "odd")
    with pytest.raises(taskdata.DataError, match="odd is a dead link or a special file"):
        pack(folder, "data.lmdb")


def test_links_are_followed_unless_they_loop(folder):
    os.symlink("../a.txt", "data/sub/b.txt")
    os.symlink("..", "data/sub/up")
    assert pack(folder, "data.lmdb") == 2
    assert STORAGE.read("lmdb://data.lmdb/sub/b.txt") == b"first"


def test_a_pack_grows_past_lmdbs_first_map_over_several_transactions(folder, monkeypatch):
    monkeypatch.setattr(packing, "_TRANSACTION_BYTES", 3 << 20)
    content = bytes(range(251)) * 100_000
    (folder / "large").write_bytes(content)
    pack(folder, "data.lmdb")
    assert STORAGE.read("lmdb://data.lmdb/large") == content
    assert os.path.getsize("data.lmdb") < 1.05 * len(content)
