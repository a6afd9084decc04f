"""Other data under the same name is never served, and no resume goes on with it."""

import json
import os
import shutil
import time

import numpy as np
import pytest

from taskdata import TaskdataError
from taskdata.cli.main import main
from taskdata.corpus import file_column, unopened
from taskdata.errors import StateError
from taskdata.modalities.text import binarised
from taskdata.planning.state import unpacked
from tests.support.commands import train_here
from tests.support.files import write_audio, write_image, write_text
from tests.support.loading import iterator, make_task
from tests.support.packing import files_below, write_parquet, write_tar, write_zip

COUNT, FRAMES = 12, 12_000  # Each file is longer than what its index reads.
PACKERS = {
    "zip": write_zip,
    "tar": write_tar,
    "parquet": lambda path, files: write_parquet(path, "audio", files),
}
LOOSE = ["folder", "manifest", "tsv", "two tsvs"]
LAYOUTS = [*LOOSE, *PACKERS, "tsv of slices"]


class Speech:
    """Recordings of one length, so that only their sound tells them from others."""

    def __init__(self, root, layout):
        self.root, self.layout = root, layout
        self.names = [f"{n:02d}.wav" for n in range(COUNT)]
        self.sounds = root / ("data" if layout in LOOSE else "unpacked")
        for number, name in enumerate(self.names):
            write_audio(self.sounds / name, FRAMES, seed=number)
        (root / "list.txt").write_text("\n".join(self.names))
        rows = [f"{name}\t{FRAMES}\n" for name in self.names]
        for name, own in {"all": rows, "first": rows[:5], "second": rows[5:]}.items():
            (root / f"{name}.tsv").write_text("".join(["data\n", *own]))
        self.pack()
        if layout == "tsv of slices":
            packed, files = (root / "data.zip").read_bytes(), files_below(self.sounds).values()
            rows = [f"data.zip:{packed.index(own)}:{len(own)}\t{FRAMES}\n" for own in files]
            (root / "slices.tsv").write_text("".join([".\n", *rows]))

    def pack(self):
        if self.layout not in LOOSE:
            kind = self.layout if self.layout in PACKERS else "zip"
            PACKERS[kind](self.root / f"data.{kind}", files_below(self.sounds))

    def change(self, numbers, at=100):
        """In place, so that no folder shows it."""
        time.sleep(0.02)  # Past the file system's clock tick.
        for number in numbers:
            flip(self.sounds / self.names[number], at)
        self.pack()

    def batches(self, *keys, root=None):
        root = root or self.root
        data = {
            "folder": f"{root}/data",
            "manifest": f"{root}/data, manifest: {root}/list.txt",
            "tsv": f"{root}/all.tsv",
            "two tsvs": f"[{root}/first.tsv, {root}/second.tsv]",
            "tsv of slices": f"{root}/slices.tsv",
        }.get(self.layout, f"{root}/data.{self.layout}")
        task = make_task("audio_pretraining", f"task={{data: {data}, batch_size: 2}}", *keys)
        return iterator(task, num_workers=0)

    def state(self, **where):
        return json.loads(json.dumps(self.batches(**where).state_dict()))


def flip(path, at):
    """Early in the file, the bytes show it, so its time is put back."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    with open(path, "r+b") as file:
        file.write(data)
    if at >= 0:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def ids_of(batches):
    return sorted(index for batch in batches for index in batch["id"].tolist())


def go_on_without(index, batches, state=None):
    if state:
        batches.load_state_dict(state)
    for batch in batches:
        assert index not in batch["id"]


def assert_refused(batches, state):
    with pytest.raises(TaskdataError, match=r"the data of .* has changed"):
        batches.load_state_dict(state)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Of a large corpus, a start compares only the files 0, 5 and 11."""
    if request.param == "large":
        monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 3)
        monkeypatch.setattr(file_column, "MAX_REMOTE_FILES_COMPARED", 3)
        monkeypatch.setattr(unopened, "MOST_OPENED", 3)
        monkeypatch.setattr(file_column, "FILES_SAMPLED", 3)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_resumes_and_files_that_were_all_replaced_do_not(tmp_path, layout, size):
    speech = Speech(tmp_path / "here", layout)
    state = speech.state()
    copy = shutil.copytree(speech.root, tmp_path / "there", copy_function=shutil.copy)
    speech.batches(root=copy).load_state_dict(state)
    shutil.copytree(copy, speech.root, copy_function=shutil.copy, dirs_exist_ok=True)
    (again := speech.batches()).load_state_dict(state)
    assert ids_of(again) == list(range(COUNT))
    speech.change(range(COUNT))
    assert_refused(speech.batches(), state)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["folder", "manifest", "tsv", "zip", "tsv of slices"])
def test_a_state_resumes_from_a_server_until_the_files_there_are_replaced(web, layout, size):
    speech = Speech(web.folder, layout)
    state = speech.state()
    speech.batches(root=web.url).load_state_dict(state)
    speech.change(range(COUNT))
    for path in speech.sounds.iterdir():
        path.touch()  # The server's ETag is the time.
    assert_refused(speech.batches(root=web.url), state)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_replaced_file_stops_a_resume(tmp_path, layout):
    speech = Speech(tmp_path, layout)
    state = speech.state()
    speech.change([7])
    assert_refused(speech.batches(), state)


@pytest.mark.parametrize("layout", ["zip", "parquet"])
def test_a_resume_compares_whole_files_where_their_checksums_are_at_hand(tmp_path, layout):
    speech, loose = Speech(tmp_path / "packed", layout), Speech(tmp_path / "loose", "folder")
    state = speech.state()
    loose.batches().load_state_dict(state)
    speech.batches().load_state_dict(loose.state())
    speech.change([7], at=-1)
    assert_refused(speech.batches(), state)


@pytest.mark.parametrize("at", [100, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_that_is_replaced_under_a_running_job_is_not_served(tmp_path, layout, size, at):
    speech = Speech(tmp_path, layout)
    batches = speech.batches()
    speech.change([7], at)
    with pytest.raises(TaskdataError, match=r"has changed since|fails the zip's checksum"):
        go_on_without(7, batches)
    assert ids_of(speech.batches()) == list(range(COUNT))


@pytest.mark.parametrize(
    "key", ["task.preload=true", "storage.disk_cache.dir=cache", "task.echo=2"]
)
def test_no_other_way_of_reading_serves_it(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    task = make_task("audio_pretraining", f"task.data={Speech(tmp_path, 'folder').sounds}", key)
    time.sleep(0.02)
    flip(tmp_path / "data/07.wav", -1)
    with pytest.raises(TaskdataError, match=r"07\.wav has changed since"):
        list(iterator(task, num_workers=0))


@pytest.mark.parametrize("at", [100, -1])
@pytest.mark.parametrize("layout", ["folder", "tsv"])
def test_a_remote_file_that_is_replaced_under_a_running_job_is_not_served(web, layout, at):
    speech = Speech(web.folder, layout)
    batches = speech.batches(root=web.url)
    speech.change([7], at)
    with pytest.raises(TaskdataError, match=r"07\.wav has changed since"):
        list(batches)


@pytest.mark.parametrize("layout", ["folder", "manifest", "tsv"])
def test_one_file_of_very_many_that_is_replaced_between_runs_is_not_served(tmp_path, layout, size):
    speech = Speech(tmp_path, layout)
    state = speech.state()
    speech.change([7])
    with pytest.raises(TaskdataError, match="has changed"):
        go_on_without(7, speech.batches(), state)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.bmp"])
def test_an_image_is_served_after_a_touch_but_not_after_a_change(tmp_path, name):
    path = write_image(tmp_path / name)
    task = make_task("mae_image_pretraining", f"task.data={tmp_path}", "task.input_size=16")
    time.sleep(0.02)
    path.touch()
    assert ids_of(iterator(task, num_workers=0)) == [0]
    flip(path, -20)
    with pytest.raises(TaskdataError, match="has changed since"):
        list(iterator(task, num_workers=0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chmod_and_a_backups_links_end_no_job(tmp_path, layout):
    batches = Speech(tmp_path / "data", layout).batches()
    time.sleep(0.02)
    shutil.copytree(tmp_path / "data", tmp_path / "backup", copy_function=os.link)
    for path in (tmp_path / "data").rglob("*.*"):
        path.chmod(0o400)
    assert ids_of(batches) == list(range(COUNT))


@pytest.mark.parametrize("layout", ["folder", "tsv"])
def test_a_folder_that_is_swapped_for_an_older_one_is_not_served(tmp_path, layout, size):
    older, speech = Speech(tmp_path / "older", layout), Speech(tmp_path, layout)
    older.change(range(COUNT))
    batches = speech.batches()
    speech.sounds.rename(tmp_path / "gone")
    older.sounds.rename(speech.sounds)
    with pytest.raises(TaskdataError, match="has changed since"):
        list(batches)


@pytest.mark.parametrize("layout", ["zip", "parquet"])
def test_a_shard_whose_checksums_hold_is_served_after_a_touch(tmp_path, layout):
    batches = Speech(tmp_path, layout).batches()
    time.sleep(0.02)
    (tmp_path / f"data.{layout}").touch()
    assert ids_of(batches) == list(range(COUNT))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_text("broken")])
def test_mending_a_tsvs_file_resumes_and_hides_no_other_change(tmp_path, damage):
    speech = Speech(tmp_path, "tsv")
    damage(speech.sounds / "05.wav")
    state = speech.batches("dataset.on_error=skip").state_dict()
    write_audio(speech.sounds / "05.wav", FRAMES)
    (batches := speech.batches()).load_state_dict(state)
    assert ids_of(batches) == list(range(COUNT))
    speech.change([7])
    assert_refused(speech.batches(), state)


def test_a_state_without_digests_resumes_as_it_did(tmp_path):
    speech = Speech(tmp_path, "tsv")
    state = {**unpacked(speech.state()), "version": 1}
    (place,) = state["subtasks"].values()
    assert len(place.pop("digests")) < 200
    assert place["fingerprint"] == "d9d60613100b51ef"  # As release 0.1.0 gave it.
    speech.batches().load_state_dict(state)
    for damaged in (7, "a", "a=b=c"):
        place["digests"] = damaged
        with pytest.raises(StateError):
            speech.batches().load_state_dict(state)


@pytest.mark.slow
def test_a_real_long_tsv_whose_files_were_all_replaced_stops_a_resume(tmp_path):
    rows = range(unopened.MOST_OPENED + 1)
    (tmp_path / "train.tsv").write_text("".join(["data\n", *(f"{n}.wav\t400\n" for n in rows)]))

    def batches_with(seed):
        sound = write_audio(tmp_path / "data/0.wav", 400, seed=seed).read_bytes()
        for row in rows:
            (tmp_path / f"data/{row}.wav").write_bytes(sound)
        task = make_task("audio_pretraining", f"task.data={tmp_path}/train.tsv")
        return iterator(task, num_workers=0)

    state = batches_with(0).state_dict()
    batches_with(0).load_state_dict(state)
    assert_refused(batches_with(1), state)


@pytest.mark.slow
def test_replaced_validation_files_start_the_search_for_the_best_again(tmp_path, capsys):
    speech = Speech(tmp_path, "tsv")
    shutil.copy(tmp_path / "first.tsv", tmp_path / "train.tsv")
    shutil.copy(tmp_path / "second.tsv", tmp_path / "valid.tsv")
    task = f"task={{data: {tmp_path}, train_subset: train.tsv, valid_subset: valid.tsv}}"
    keys = ["--task=audio_pretraining", task, "model={embed_dim: 16, depth: 1, num_heads: 1}"]
    for update in (1, 2, 3):
        speech.change([7] if update == 3 else [])
        own = f"checkpoint.save_dir={tmp_path}/run", f"optimization.max_update={update}"
        output = train_here([*keys, *own], capsys).succeeded()
        assert ("The validation data has changed" in output) == (update == 3)


@pytest.fixture
def text(tmp_path, monkeypatch):
    """Binarised, with a fingerprint that is of a few of its tokens, as a large file's is."""
    monkeypatch.setattr(binarised, "_FINGERPRINT_PIECES", 2)
    monkeypatch.setattr(binarised, "_PIECE_TOKENS", 8)
    raw = write_text(tmp_path / "raw.txt", 200)
    assert main(["prepare", "text", str(raw), "--out", str(tmp_path / "bin")]) == 0
    time.sleep(0.02)
    return tmp_path / "bin"


def text_batches(data, *keys, **arguments):
    own = f"task={{data: {data}, tokens_per_sample: 16, batch_size: 4, skip_masking: true}}"
    return iterator(make_task("masked_lm", own, *keys), **{"num_workers": 0, **arguments})


def change_a_token(folder):
    tokens = np.memmap(folder / "train.bin", "<u2", "r+")
    place = 100 + int(np.argmax(tokens[100:] > 4))
    with open(folder / "train.bin", "r+b") as file:
        file.seek(2 * place)
        file.write(b"\4\0")


@pytest.mark.parametrize("keys", [(), ("task.valid_fraction=0.01",)])
def test_one_other_token_stops_a_resume_and_is_in_the_next_runs_batches(text, tmp_path, keys):
    state, before = text_batches(text, *keys).state_dict(), list(text_batches(text, *keys))
    text_batches(shutil.copytree(text, tmp_path / "copy"), *keys).load_state_dict(state)
    change_a_token(text)
    assert_refused(text_batches(text, *keys), state)
    pairs = zip(before, text_batches(text, *keys), strict=True)
    assert sum((a["net_input"]["source"] != b["net_input"]["source"]).sum() for a, b in pairs) == 1


def test_other_lines_stop_a_resume_at_any_size(text, monkeypatch):
    monkeypatch.setattr(binarised, "MAX_BYTES_DIGESTED", 0)
    state = text_batches(text).state_dict()
    lengths = np.array(binarised.TokenFile(str(text / "train")).line_lengths)
    binarised.write_idx(text / "train.idx", lengths[::-1], np.dtype("<u2"))
    assert_refused(text_batches(text), state)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_tokens_that_are_replaced_under_a_running_job_are_not_served(text, workers):
    keys = "dataset={worker_type: process, on_error: skip}"
    with text_batches(text, keys, num_workers=workers) as batches:
        change_a_token(text)
        with pytest.raises(TaskdataError, match=r"train\.bin has changed since"):
            next(iter(batches))


def test_tokens_are_served_after_a_chmod_but_not_after_a_write_that_hides_its_time(text):
    batches = text_batches(text)
    (text / "train.bin").chmod(0o600)
    assert list(batches)
    time.sleep(0.02)
    flip(text / "train.bin", 0)
    with pytest.raises(TaskdataError, match=r"train\.bin has changed since"):
        list(batches)


def test_raw_text_stays_as_it_was_for_a_running_job_and_stops_a_resume(tmp_path):
    path = write_text(tmp_path / "a.txt", 50)
    batches, before = text_batches(path), list(text_batches(path))
    state = batches.state_dict()
    time.sleep(0.02)
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    for was, now in zip(before, batches, strict=True):
        assert was["net_input"]["source"].equal(now["net_input"]["source"])
    assert_refused(text_batches(path), state)
