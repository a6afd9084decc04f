import functools
import http.server
import json
import os
import shlex
import shutil
import tarfile
import threading
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import taskdata
from tests.support.files import write_audio, write_image, write_text
from tests.support.loading import one_epoch


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(command):
    """Gives the one sub-task's part of the report."""

    def run(task, *arguments, code=1):
        report = json.loads(command("check", "--task", task, *arguments, "--json", code=code))
        (subtask,) = report["subtasks"].values()
        return subtask

    return run


def faults(subtask, split="train", by="id"):
    found = subtask["splits"][split]["faults"]
    return {os.path.basename(f[by]) if by == "address" else f[by]: f["kind"] for f in found}


def ids_of(task, *overrides):
    return sorted(i for batch in one_epoch(task, *overrides) for i in batch["id"].tolist())


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_sound_data_has_no_faults_and_gets_no_list(command, corpus, tmp_path):
    data = [f"task.{name}.data={corpus / name}" for name in ("audio", "image", "text")]
    output = command("check", "--task", "multimodal_pretraining", *data)
    assert "audio train: 18 samples, 16000 Hz" in output
    assert "image valid: 5 samples" in output
    assert output.endswith("No faults.\n")
    assert not [*tmp_path.iterdir()]


@pytest.fixture
def speech(tmp_path):
    train = tmp_path / "speech" / "train"
    for number, name in enumerate("abcdef"):
        write_audio(train / f"{name}.wav", 3000, rate=8000 if name == "f" else 16000, seed=number)
    soundfile.write(train / "copy.flac", *soundfile.read(train / "a.wav", dtype="int16"))
    soundfile.write(train / "quiet.wav", np.full(3000, 0.1), 16000)
    cut_in_half(write_audio(train / "cut.flac", 30000))
    (train / "0\x1b[2J.wav").write_bytes(b"RIFF")
    write_audio(train.parent / "valid/v.wav", 3000, seed=1)
    return train.parent


def test_each_fault_of_audio_is_found(check, speech):
    found = check("audio_pretraining", "task.data=speech")
    assert faults(found, by="address") == {
        "0\x1b[2J.wav": "broken",
        "b.wav": "overlap",
        "copy.flac": "duplicate",
        "cut.flac": "broken",
        "quiet.wav": "silent",
    }
    assert faults(found, "valid") == {}
    assert f"1 at 8000 Hz, such as {speech}/train/f.wav" in str(
        found["splits"]["train"]["warnings"]
    )


def test_the_printed_setting_lets_a_run_start_after_the_data_has_moved(command, speech, tmp_path):
    output = command("check", "--task", "audio_pretraining", "task.data=speech", code=1)
    assert "0\\x1b[2J.wav" in output
    (exclude,) = shlex.split(output.splitlines()[-1])
    speech.rename(tmp_path / "moved")
    assert ids_of("audio_pretraining", "task.data=moved", exclude) == [1, 3, 6, 7, 8]


def test_check_writes_a_stale_list_anew(check, tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "test/c"]):
        write_audio(tmp_path / f"data/{name}.wav", 2000, seed=seed)
    entries = [{"name": f"{name}.wav"} for name in ("a", "gone", "c")] + [
        {"split": "trian", "id": 1}
    ]
    lines = [{"format": "taskdata-exclude", "version": 1}, *entries]
    (tmp_path / "old.jsonl").write_text("\n".join(map(json.dumps, lines)))
    new = check("audio_pretraining", "task={data: data, exclude: old.jsonl}", code=0)["exclude"]
    written = (tmp_path / new).read_text().splitlines()[1:]
    assert [json.loads(line)["name"] for line in written] == ["a.wav", "c.wav"]
    assert ids_of("audio_pretraining", "task.data=data", f"task.exclude={new}") == [1]


def test_a_second_check_keeps_what_the_first_excluded(check, speech):
    exclude = f"task.exclude={check('audio_pretraining', 'task.data=speech')['exclude']}"
    assert (
        check("audio_pretraining", "task.data=speech", exclude, code=0)["splits"]["train"][
            "excluded"
        ]
        == 5
    )
    (speech / "train/e.wav").write_bytes(b"")
    assert faults(check("audio_pretraining", "task.data=speech", exclude)) == {7: "broken"}
    assert ids_of("audio_pretraining", "task.data=speech", exclude) == [1, 3, 6, 8]


def test_an_allowed_fault_is_only_counted(check, tmp_path):
    for name in "ab":
        write_audio(tmp_path / f"data/{name}.wav", 2000)
    found = check("audio_pretraining", "task.data=data", "--allow", "duplicate", code=0)
    assert (found["exclude"], found["splits"]["train"]["allowed"]) == (None, {"duplicate": 1})


def test_a_manifests_wrong_missing_and_repeated_rows_are_found(check, speech):
    rows = ["gone.wav\t3000", "a.wav\t3000", "b.wav\t2999", "a.wav\t3000", "c.wav\t3000"]
    (speech / "rows.tsv").write_text("\n".join(["train", *rows]))
    found = check("audio_pretraining", "task.data=speech/rows.tsv")
    assert faults(found) == {0: "broken", 2: "wrong_length", 3: "duplicate"}
    own = "task.data=speech/rows.tsv", f"task.exclude={found['exclude']}"
    assert ids_of("audio_pretraining", *own) == [1, 4]


def test_training_on_another_subtasks_validation_data_is_found(command, corpus):
    data = f"task.audio.data={corpus}/audio", f"task.extra.more.data={corpus}/audio/valid"
    own = "--task", "multimodal_pretraining", "task.extra.more._name=audio_pretraining"
    output = command("check", *own, *data, code=1)
    assert "more train: 5 samples, 16000 Hz\n  overlap: 5" in output
    assert output.splitlines()[-1].startswith("  task.extra.more.exclude=")


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    for number in range(3):
        write_image(folder / f"{number}.png", seed=number)
    Image.open(folder / "1.png").save(folder / "3.bmp")
    cut_in_half(write_image(folder / "4.jpg", size=(300, 300)))  # Its header is whole.
    (folder / "5.png").write_bytes(b"no")
    return folder


def pack(photos, container):
    paths, packed = sorted(photos.iterdir()), photos.with_suffix(f".{container}")
    if container == "zip":
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in paths:
                archive.write(path, path.name)
    elif container == "tar":
        with tarfile.open(packed, "w") as archive:
            archive.add(photos, "photos")
    elif container == "parquet":
        import pyarrow.parquet

        rows = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
        pyarrow.parquet.write_table(pyarrow.table({"image": rows}), packed, row_group_size=2)
    elif container == "txt":
        packed.write_text("".join(f"{path.name}\n" for path in paths))
        return "photos", f"task.manifest={packed}"
    return (packed.name if container != "folder" else "photos",)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, without ranges. A path in `server.down` gets a 503 when it is read."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.partition("?")[0] in own.down:
                self.send_error(503)
            else:
                super().do_GET()

        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as own:
        own.down = set()
        own.url = lambda path: f"http://me:hunter2@127.0.0.1:{own.server_port}/{path}?sig=hunter2"
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.shutdown()


@pytest.mark.parametrize("store", ["local", pytest.param("http", marks=pytest.mark.slow)])
@pytest.mark.parametrize("container", ["folder", "zip", "tar", "parquet", "txt"])
def test_a_list_from_any_container_holds_for_the_plain_folder(
    check, command, photos, server, tmp_path, container, store
):
    data, *more = pack(photos, container)
    own = [f"task.data={server.url(data) if store == 'http' else data}", *more]
    found = check("mae_image_pretraining", *own)
    assert faults(found) == {3: "duplicate", 4: "broken", 5: "broken"}
    written = (tmp_path / "exclude/mae_image_pretraining.jsonl").read_text()
    assert "hunter2" not in f"{found} {written} {command.logged}"
    for place in (own, ["task.data=photos"]):
        exclude = f"task.exclude={server.url('exclude/mae_image_pretraining.jsonl')}"
        assert ids_of("mae_image_pretraining", *place, exclude, "task.input_size=8") == [0, 1, 2]


def test_an_outage_is_not_a_broken_file(check, command, photos, server, tmp_path):
    own = f"task.data={server.url('photos')}", "storage.retries=0"
    check("mae_image_pretraining", *own)  # It is indexed while the server is well.
    shutil.rmtree(tmp_path / "exclude")
    server.down.add("/photos/2.png")
    error = command("check", "--task", "mae_image_pretraining", *own, code=2)
    assert "the store is down" in error
    assert "hunter2" not in error
    assert not (tmp_path / "exclude").exists()


def test_each_fault_of_text_is_found(check, tmp_path):
    lines = [" ".join(f"w{(n * step) % 31}" for n in range(12)) for step in range(1, 6)]
    (folder := tmp_path / "text").mkdir()
    (folder / "train.txt").write_text("\n".join([*lines[:4], "", "", lines[0]]))
    (folder / "valid.txt").write_text("\n".join([lines[2], "w1 " + "never " * 11, ""]))
    own = "task.data=text", "task.sample_break_mode=eos"
    found = check("masked_lm", *own)
    assert faults(found) == {2: "overlap", 6: "duplicate"}
    assert faults(found, "valid") == {1: "unknown_tokens"}
    assert found["splits"]["valid"]["warnings"]["unknown_tokens"].startswith("42% of all tokens")
    assert ids_of("masked_lm", *own, f"task.exclude={found['exclude']}") == [0, 1, 3]
    in_blocks = check("masked_lm", "task.data=text", code=0)
    assert in_blocks["splits"]["valid"]["warnings"]["shared_lines"].startswith("1 of 2 lines")


def test_an_id_beyond_the_dictionary_is_a_broken_block(check, command, tmp_path):
    command("prepare", "text", write_text(tmp_path / "a.txt", 50), "--out", "bin")
    with open("bin/train.bin", "r+b") as file:
        file.seek(2 * 40)
        file.write(b"\xff\xff")
    assert faults(check("masked_lm", "task.data=bin", "task.tokens_per_sample=17")) == {2: "broken"}


class Series:
    sizes = np.array([5, 6, 7, 8, 9, 5, 6, 7, 8, 9, 5, 6])

    def __init__(self, split, error):
        self.start, self.error = 100 * (split == "valid"), error

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        values = torch.arange(float(self.sizes[index])) + self.start + index
        if not self.start and index == 1:
            raise {"key": KeyError, "connection": ConnectionError}[self.error]("row 1")
        odd = {2: values / 0, 3: values[:2], 5: values - 5, 6: values + 100}
        return {"source": values if self.start else odd.get(index, values), "target": index}


@dataclass
class SeriesConfig(taskdata.TaskConfig):
    error: str = "key"


@taskdata.register_task("checked_series", dataclass=SeriesConfig)
class SeriesTask(taskdata.Task):
    def load_dataset(self, split):
        self.datasets[split] = Series(split, self.cfg.error)


def test_a_plain_dataset_is_checked_by_what_it_gives(check, command):
    found = check("checked_series")
    expected = {1: "broken", 2: "broken", 3: "wrong_length", 5: "duplicate", 6: "overlap"}
    assert faults(found) == expected
    own = f"task.exclude={found['exclude']}", "task.collator=pad"
    assert ids_of("checked_series", *own) == sorted(set(range(12)) - set(expected))
    assert "row 1" in command("check", "--task", "checked_series", "task.error=connection", code=2)


def test_samples_that_are_drawn_at_random_are_not_duplicates(check):
    assert faults(check("numbers", "task.count=20", code=0)) == {}


@taskdata.register_dataset("checked_arrays", dataclass=taskdata.FileConfig)
class Arrays(taskdata.FileDataset):
    extensions = (".npy",)
    probe = staticmethod(lambda source: (1,))

    def decode(self, index, source):
        return source

    def transform(self, loaded, draw):
        return {"source": np.stack([np.load(source) for source in loaded])}


def test_a_plugins_files_are_decoded_even_if_it_leaves_that_to_transform(check, tmp_path):
    for name, value in zip("abcd", (1, 2, 1, 3), strict=True):
        np.save(tmp_path / name, np.full(100, value))
    cut_in_half(tmp_path / "d.npy")
    found = check("generic", "task.dataset._name=checked_arrays", "task.dataset.data=.")
    assert faults(found, by="address") == {"c.npy": "duplicate", "d.npy": "broken"}


def test_worker_processes_find_the_same(check, speech):
    own = "audio_pretraining", "task.data=speech/train", "--workers", 1
    assert check(*own, "dataset.worker_type=process") == check(*own)


def test_only_a_list_is_overwritten(command, speech, tmp_path):
    (other := tmp_path / "audio_pretraining.jsonl").write_text("mine")
    own = "check", "--task", "audio_pretraining", "task.data=speech", "--out"
    assert "would be replaced" in command(*own, ".", code=2)
    assert "no folder that you can write to" in command(*own, other, code=2)
    assert other.read_text() == "mine"
