"""A plugin's field is saved, exported, evaluated and predicted with, as a built-in one is."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import soundfile
import torch
import yaml

import taskdata
from taskdata.cli.main import main
from taskdata.cli.train import main as train_main
from taskdata.runs.preprocessing import input_files
from tests.support.commands import read_metrics
from tests.support.files import write_audio, write_image
from tests.support.loading import make_task, one_epoch
from tests.support.objectives import TINY, write_rows
from tests.support.packing import files_below, write_tar

FRAMES = [800 + 80 * n for n in range(4)]


@dataclass
class HopsConfig(taskdata.FieldConfig):
    hop: int = 16


@taskdata.register_field("hops", dataclass=HopsConfig)
class Hops(taskdata.Field):
    extensions, saved_keys = (".wav",), ("hop",)

    @staticmethod
    def probe(source):
        return [-soundfile.info(source).frames]  # Not what the field `audio` finds.

    def size(self, cell):
        return len(range(0, -cell[0], self.cfg.hop))

    def load(self, cell):
        return soundfile.read(cell, dtype="float32", always_2d=True)[0][:: self.cfg.hop]

    def transform(self, loaded, draw):
        return super().transform([-x if draw.training else x for x in loaded], draw)


@dataclass
class FiguresConfig(taskdata.FieldConfig):
    scale: float = 1.0
    order: str = "forward"
    table: str = "tables/usual.txt"
    api_key: str = ""


@taskdata.register_field("loose_figures", dataclass=FiguresConfig)
class LooseFigures(taskdata.Field):
    def load(self, cell):
        figures = cell if self.cfg.order == "forward" else cell[::-1]
        return np.array([[int(each) * self.cfg.scale] for each in figures], np.float32)


@taskdata.register_field("figures", dataclass=FiguresConfig)
class Figures(LooseFigures):
    saved_keys = ("scale", "order")


@taskdata.register_field("ones")
class Ones(taskdata.Field):
    extensions = (".jpg",)

    def load(self, cell):
        return np.array(1)


@taskdata.register_encoder("hops")
@taskdata.register_encoder("figures")
@taskdata.register_encoder("loose_figures")
class Steps(taskdata.Encoder):
    def build_frontend(self, width):
        return torch.nn.Linear(1, width)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for n, frames in enumerate(FRAMES):
        write_audio(folder / f"wavs/{n}.wav", frames, seed=n)
        write_audio(folder / f"others/{n}.wav", frames, seed=n + 4)
    for split, own in {"train": "wavs", "valid": "others"}.items():
        cells = [(f"{own}/{n}.wav", "1234567"[n:], "ab"[n % 2]) for n in range(4)]
        rows = [{"audio": path, "code": code, "label": label} for path, code, label in cells]
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def exported(folder, data, criterion, fields):
    keys = f"task.data={data}", f"task.criterion={criterion}", f"task.fields={fields}", *TINY
    run = "optimization.max_update=1", "dataset.batch_size=4", f"checkpoint.save_dir={folder}/run"
    assert train_main(["--task=paired", *keys, *run]) == 0
    assert main(["export", f"--run-dir={folder}/run", f"--out={folder}/model"]) == 0
    return folder


@pytest.fixture(scope="module")
def both(data, tmp_path_factory):
    fields = "{hops: {column: audio, hop: 40}, code: {_name: figures, scale: 0.25}}"
    return exported(tmp_path_factory.mktemp("both"), data, "contrastive", fields)


def evaluation(folder, saved, data):
    out = f"--out={folder}/scores-{saved}"
    keys = f"task.data={data}", "dataset.batch_size=4", "dataset.num_workers=0"
    return "evaluate", f"--run-dir={folder / saved}", "--split=valid", out, "--json", *keys


def is_the_runs(printed, folder):
    (validated,) = read_metrics(folder / "run", "valid")
    return json.loads(printed)["subtasks"]["paired"]["loss"] == validated["loss"]


@pytest.mark.parametrize(("given", "hop"), [("", 40), (", hop: 20", 20)])
def test_fine_tuning_takes_over_the_saved_keys_that_it_leaves_out(both, data, train, given, hop):
    keys = f"task.data={data}", f"task.fields={{hops: {{column: audio{given}}}, label: {{}}}}"
    run = f"checkpoint={{finetune_from_model: {both}/model, save_dir: {both}/tuned}}"
    printed = train("--task=paired", *keys, run, "--print-config").succeeded()
    assert yaml.safe_load(printed)["task"]["fields"]["hops"]["hop"] == hop


@pytest.mark.parametrize("saved", ["run", "model"])
def test_fields_of_files_and_of_values_keep_their_keys(both, data, command, saved):
    assert is_the_runs(command(*evaluation(both, saved, data)), both)
    preprocess, file = taskdata.load_preprocessor(both / saved), data / "wavs/0.wav"
    expected = soundfile.read(file, dtype="float32")[0][::40]
    for given in (file, file.read_bytes()):
        assert np.array_equal(preprocess(given, "hops")["source"][0, :, 0], expected)
    inputs = preprocess(["48", "4"], "figures")
    assert inputs["source"][..., 0].tolist() == [[1, 2], [1, 0]]
    assert inputs["padding_mask"].tolist() == [[False, False], [False, True]]
    with pytest.raises(taskdata.DataError, match=r"'4x': .*invalid literal"):
        preprocess("4x", "figures")


def test_predict_takes_a_fields_files_and_lines_and_goes_on_after_broken_ones(
    both, data, tmp_path, capsys
):
    (tmp_path / "bad.wav").write_text("no sound")
    (tmp_path / "codes.txt").write_bytes(b"48\r\n4x\n\n123\n")
    files = data / "wavs", tmp_path / "bad.wav", tmp_path / "codes.txt"
    assert main(["predict", str(both / "model"), *map(str, files)]) != 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert ["error" in line for line in lines] == [False] * 4 + [True, False, True, False]
    assert [line["line"] for line in lines[5:]] == [1, 2, 4]
    model, preprocess = taskdata.load_model(both / "run"), taskdata.load_preprocessor(both / "run")
    for line, given, mode in (lines[1], data / "wavs/1.wav", "hops"), (lines[5], "48", "figures"):
        expected = model.criteria["paired"].predict(model, preprocess(given, mode))["embedding"]
        assert line["embedding"] == pytest.approx(expected[0].tolist(), abs=1e-5)


def test_predict_is_told_which_field_takes_a_file_that_two_could(data, tmp_path, command):
    model = exported(tmp_path, data, "contrastive", "{hops: {column: audio}, audio: {}}") / "model"
    arguments = "predict", model, data / "wavs/0.wav"
    assert "--subtask: paired.hops, paired.audio" in command(*arguments, code=2)
    first, second = (command(*arguments, f"--subtask=paired.{n}") for n in ("hops", "audio"))
    assert json.loads(first.splitlines()[-1])["embedding"] != json.loads(second)["embedding"]


def test_a_field_with_no_saved_keys_is_evaluated_with_the_runs_keys(
    data, tmp_path, command, monkeypatch
):
    keys = "scale: 0.25, order: backward, table: /home/me/mine.txt, api_key: hunter2"
    fields = f"{{code: {{_name: loose_figures, {keys}}}, label: {{}}}}"
    exported(tmp_path, data, "cross_entropy", fields)
    saved = (tmp_path / "model/preprocessing.json").read_text()
    assert "/home/me" not in saved
    assert "hunter2" not in saved
    arguments = *evaluation(tmp_path, "model", data), "task.fields.code.api_key=hunter2"
    assert "fields.code.table, which may be a path" in command(*arguments, code=2)
    assert is_the_runs(command(*arguments, "task.fields.code.table=mine.txt"), tmp_path)
    (tmp_path / "codes.txt").write_text("48\n")
    refusal = command("predict", tmp_path / "model", tmp_path / "codes.txt", code=2)
    assert '"loose_figures", which has no saved_keys' in refusal
    monkeypatch.setattr(LooseFigures, "saved_keys", ("scale", "order"))
    inputs = taskdata.load_preprocessor(tmp_path / "model")("48", "paired")
    assert inputs["source"].flatten().tolist() == [2, 1]


def files_for(data, fields):
    task = make_task("paired", f"task.data={data}", f"task.fields={fields}")
    task.load_dataset("train")
    return input_files(task, "train")


def test_fields_that_only_the_criterion_reads_keep_their_keys(data):
    later = "hops: {column: audio, hop: 5}, code: {_name: array, dtype: int64}"
    saved = json.loads(files_for(data, f"{{audio: , {later}}}")["preprocessing.json"])
    fields = saved["paired"]["task"]["fields"]
    assert (fields["hops"]["hop"], fields["code"]["dtype"]) == (5, "int64")


@pytest.mark.parametrize("names", ["hop", ("hopp",)])
def test_saved_keys_must_be_keys(data, monkeypatch, names):
    monkeypatch.setattr(Hops, "saved_keys", names)
    with pytest.raises(taskdata.ConfigError, match=r"Hops\.saved_keys .* column, hop"):
        files_for(data, "{hops: {column: audio}}")


@pytest.mark.parametrize("layout", ["loose", "tar", "table", "kaldi"])
@pytest.mark.parametrize(
    "fields",
    [
        "{hops: {column: audio}}",
        "{audio: , hops: {column: audio}}",
        "{hops: {column: audio}, audio: }",
    ],
)
def test_the_column_audio_is_the_sound_files_for_any_field(data, tmp_path, layout, fields):
    if layout == "tar":
        write_tar(tmp_path / "train.tar", files_below(data / "wavs"))
    if layout == "kaldi":
        (tmp_path / "wav.scp").write_text("".join(f"u{n} {data}/wavs/{n}.wav\n" for n in range(4)))
    folder = {"loose": data / "wavs", "table": data}.get(layout, tmp_path)
    keys = f"task.data={folder}", f"task.fields={fields}"
    (batch,) = one_epoch("paired", *keys, "task.batch_size=4", num_workers=0)
    lengths = batch["fields"]["hops"]["lengths"][batch["id"].argsort()]
    assert lengths.tolist() == [frames // 16 for frames in FRAMES]
    if "audio: " in fields.replace("column: audio", ""):
        assert sorted(batch["fields"]["audio"]["lengths"].tolist()) == FRAMES


def test_the_column_image_is_the_pictures_for_any_field(tmp_path):
    for n in range(2):
        write_image(tmp_path / f"{n}.jpg", seed=n)
    keys = f"task.data={tmp_path}", "task.fields={ones: {column: image}}"
    (batch,) = one_epoch("paired", *keys, "task.batch_size=2", num_workers=0)
    assert len(batch["id"]) == 2
