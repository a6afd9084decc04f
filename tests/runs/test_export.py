"""`taskdata export`, and what `load_model` and `load_preprocessor` make of its folder."""

import json
import re
import runpy
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch

import taskdata
from taskdata import TaskdataError
from taskdata.runs.preprocessing import Preprocessor
from taskdata.system.files import sha256_of
from tests.support import commands, files
from tests.support.components import temporary_components
from tests.support.files import contents
from tests.support.loading import iterator, make_task, sources_by_id
from tests.support.text import write_tokenizer

SMALL = "model={embed_dim: 8, depth: 1, num_heads: 1}", "optimization.max_update=1"
SENTENCE = " w3 w17  unheard w4 "


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose data and cache are gone, and its validation's batches, with the sound whole."""
    root = tmp_path_factory.mktemp("trained")
    data = files.write_corpus(root / "data")
    for mode in ("audio", "image"):
        shutil.rmtree(data / mode / "valid")
    inputs = {
        "audio": files.write_audio(data / "audio/valid/a.wav", 30_000, 44_100, channels=2),
        "image": files.write_image(data / "image/valid/a/a.jpg", (200, 150)),
    }
    inputs = {mode: shutil.copy(path, root) for mode, path in inputs.items()} | {"text": SENTENCE}
    (data / "text/valid.txt").write_text(SENTENCE)
    keys = [
        "task.audio.max_sample_size=9000",
        "task.image={mean: [0.1, 0.2, 0.3], std: [0.5, 0.6, 0.7]}",
        "storage.options.s3.secret=hunter2",
        "optimization={max_update: 6, lr: [0.01]}",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKDATA_CACHE", str(data / "cache"))
        commands.run_training([*commands.small_run(data, root / "run"), *keys]).succeeded()
        uncropped = ["storage.options.s3.secret=x", "task.audio.max_sample_size=null"]
        task = taskdata.setup_task(taskdata.load_config(root / "run/config.yaml", uncropped))
        task.load_dataset("valid")
        batches = {batch["subtask"]: batch["net_input"] for batch in iterator(task, "valid")}
    shutil.rmtree(data)
    run = root / "run"
    return SimpleNamespace(run=run, inputs=inputs, batches=batches, model=taskdata.load_model(run))


@pytest.fixture
def export(command, trained, tmp_path):
    def export(*flags, run=trained.run, out=tmp_path / "out", code=0):
        export.said = command("export", "--run-dir", run, "--out", out, *flags, code=code)
        export.logged = command.logged
        return export.said if code else out

    return export


def features(model, inputs):
    return model.extract_features(**inputs)["x"]


@pytest.mark.slow
def test_the_example_gives_the_runs_own_features(trained, export, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(export()), *trained.inputs.values()])
    found = runpy.run_path(commands.ROOT / "examples/features.py")["features"]
    assert found.keys() == trained.batches.keys()
    for mode, batch in trained.batches.items():
        with torch.no_grad():
            assert torch.equal(found[mode], features(trained.model, batch)[0])


def test_a_recording_is_whole_even_if_the_export_names_a_longest_size(trained, export):
    kept = contents(export())
    saved = json.loads(kept["preprocessing.json"])
    saved["audio"]["settings"]["max_sample_size"] = 9000  # As 0.1.0 wrote it.
    preprocess = Preprocessor({**kept, "preprocessing.json": json.dumps(saved).encode()})
    path = trained.inputs["audio"]
    whole = round(30_000 / 44_100 * 16_000)
    assert preprocess(path, "audio")["source"].shape == (1, whole)
    assert preprocess(path, "audio", lambda sound: sound.repeat(2))["source"].shape == (
        1,
        2 * whole,
    )


def test_the_page_runs(trained, command, tmp_path, monkeypatch):
    page = (commands.ROOT / "docs/guides/export.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(trained.run)
    shutil.copy(trained.inputs["audio"], "speech.wav")
    for line in re.findall(r"^taskdata (.*)", page, re.MULTILINE):
        command(*line.split())
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names)
    assert names["text"]["padding_mask"].any(dim=1).tolist() == [True, False]


def test_an_export_is_the_same_each_time_and_tells_nothing_of_the_training(trained, export):
    out = export("--json")
    written = contents(out)
    assert json.loads(export.said)["files"] == {name: len(data) for name, data in written.items()}
    assert written.keys() == {
        *("export.json", "config.json", "model.safetensors", "preprocessing.json", "dict.txt")
    }
    for private in (b"hunter2", trained.run.parent.name.encode()):
        assert not any(private in data for data in written.values())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert contents(export("--force")) == written
    assert not any(
        "teacher" in name for name in safetensors.torch.load(written["model.safetensors"])
    )
    model = taskdata.load_model(out / "model.safetensors")
    assert model.num_updates == 6
    assert model(**trained.batches["image"]).total.isfinite()
    assert model.teacher.blocks[0].qkv.weight.data_ptr() != model.blocks[0].qkv.weight.data_ptr()


@pytest.mark.parametrize("mode", ["audio", "image", "text"])
def test_the_teacher_of_one_modality_computes_what_the_runs_teacher_does(trained, export, mode):
    out, theirs = export("--teacher", f"--modality={mode}"), trained.model
    model, inputs = taskdata.load_model(out), taskdata.load_preprocessor(out)
    inputs = inputs(trained.inputs[mode], mode)
    assert (
        list(model.encoders) == list(json.loads((out / "preprocessing.json").read_text())) == [mode]
    )
    assert (out / "dict.txt").exists() == (mode == "text")
    teacher, encoder = theirs.teacher, theirs.encoders[mode]
    frontend = dict(teacher.frontends).get(mode, encoder.frontend)
    expected, _ = teacher.blocks(*teacher.contexts[mode](frontend(inputs["source"]), None))
    torch.testing.assert_close(features(model, inputs), expected[:, encoder.cfg.num_extra_tokens :])
    assert not torch.allclose(features(model, inputs), features(theirs, inputs), atol=1e-4)


def test_a_list_is_padded_and_each_row_is_as_it_is_alone(trained, tmp_path):
    preprocess = taskdata.load_preprocessor(trained.run)
    short = {"audio": files.write_audio(tmp_path / "a.wav", 3000).read_bytes(), "text": ""}
    for mode, other in short.items():
        both = trained.model.extract_features(**preprocess([trained.inputs[mode], other], mode))
        alone = features(trained.model, preprocess(other, mode))[0]
        torch.testing.assert_close(both["x"][1][~both["padding_mask"][1]], alone)


@pytest.mark.parametrize(
    ("given", "mode", "message"),
    [
        ("gone.wav", "audio", "gone.wav: No such file"),
        (b"not a picture", "image", "cannot decode it as an image"),
        (3.5, "audio", "an array, or .array, rate., not a float"),
        (b"w1", "text", "as a str"),
        ([], "text", "is empty"),
        ("w1", "txt", 'Did you mean "text"'),
    ],
)
def test_bad_input_is_named(trained, given, mode, message):
    with pytest.raises(TaskdataError, match=message):
        taskdata.load_preprocessor(trained.run)(given, mode)


def test_only_force_replaces_an_export_and_only_with_a_whole_one(export, monkeypatch):
    out = export()
    (out / "notes.md").write_text("mine")
    before = contents(out)
    assert "Pass --force" in export(code=2)
    assert 'Did you mean "audio"' in export("--force", "--modality=audoi", code=2)
    with monkeypatch.context() as patch:
        full = safetensors.SafetensorError("No space left on device")
        patch.setattr(safetensors.torch, "save_file", Mock(side_effect=full))
        assert "No space left" in export("--force", code=2)
        assert "No space left" in export(out=out.with_name("new"), code=2)
    assert contents(out) == before
    assert not out.with_name("new").exists()
    export("--force", "--modality=audio")
    assert before.keys() - contents(out).keys() == {"dict.txt"}


def test_wrong_folders_are_refused(trained, export, tmp_path):
    for out in (trained.run, trained.run / "checkpoint_00000006"):
        assert "Choose another --out" in export("--force", out=out, code=2)
    assert "does not exist" in export(run=tmp_path / "nowhere", code=2)
    assert "is an export" in export(run=export(), out=tmp_path / "again", code=2)
    with pytest.raises(TaskdataError, match=r"is a file\. Give a run's folder"):
        taskdata.load_model(trained.run / "config.yaml")


def test_damage_and_later_versions_are_named(export):
    out = export()
    for path in sorted(out.iterdir()):
        whole = path.read_bytes()
        path.write_bytes(whole[:-2])
        with pytest.raises(TaskdataError, match=re.escape(path.name)):
            taskdata.load_model(out)
        path.unlink()
        with pytest.raises(TaskdataError, match=re.escape(path.name)):
            taskdata.load_model(out)
        path.write_bytes(whole)
    (out / "export.json").write_text('{"version": 3}')
    with pytest.raises(TaskdataError, match=r"version 3.*Upgrade"):
        taskdata.load_preprocessor(out)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.json", '"depth": 2', '"depth": 3', "do not fit"),
        ("config.json", '"tiny"', '"${oc.env:HOME}"', "interpolation"),
        ("config.json", '"data2vec_multi"', '"this:Model"', "never imports"),
        ("preprocessing.json", '"none"', '"${oc.env:HOME}"', "is damaged"),
    ],
)
def test_an_edited_export_runs_nothing(export, name, old, new, message):
    out = export()
    (out / name).write_text((out / name).read_text().replace(old, new))
    record = json.loads((out / "export.json").read_text())
    record["sha256"][name] = sha256_of(out / name)
    (out / "export.json").write_text(json.dumps(record))
    with pytest.raises(TaskdataError, match=message):
        (taskdata.load_model if name == "config.json" else taskdata.load_preprocessor)(out)


def test_a_run_can_start_from_an_export(export, train, small_run):
    keys = f"checkpoint.finetune_from_model={export()}", "dataset.disable_validation=true"
    output = train(*small_run, *keys, "optimization.max_update=1").succeeded()
    assert re.search(r"fits (\d+) of this model's \1 tensors", output)


def test_a_modality_that_the_run_has_dropped_is_still_exported(export, train, small_run, tmp_path):
    run, keys = tmp_path / "run", [*small_run, "dataset.disable_validation=true"]
    train(*keys, "optimization.max_update=1").succeeded()
    before = taskdata.load_preprocessor(run)(SENTENCE, "text")
    train(*keys, "optimization.max_update=2", "task.text_ratio=0").succeeded()
    out = export("--modality=text", run=run)
    assert torch.equal(
        taskdata.load_preprocessor(out)(SENTENCE, "text")["source"], before["source"]
    )
    assert list(taskdata.load_model(out).encoders) == ["text"]


def test_masked_lm_keeps_its_tokenizer_and_its_way_of_shortening(export, train, tmp_path):
    text, run = files.write_text(tmp_path / "text.txt", 12), tmp_path / "run"
    keys = (
        f"task={{data: {text}, tokenizer: {write_tokenizer(tmp_path / 'pieces.json')}}}",
        "task={sample_break_mode: eos, tokens_per_sample: 16, shorten_method: truncate}",
    )
    train("--task=masked_lm", *keys, *SMALL, f"checkpoint.save_dir={run}").succeeded()
    task = make_task("masked_lm", *keys, "task.skip_masking=true")
    batch = taskdata.load_preprocessor(export("--modality=text", run=run))(
        text.read_text().splitlines(), "text"
    )
    rows = [
        row[~pad].tolist() for row, pad in zip(batch["source"], batch["padding_mask"], strict=True)
    ]
    assert rows == [row.tolist() for row in sources_by_id(iterator(task)).values()]
    assert set(batch["source"][batch["padding_mask"]].tolist()) == {1}
    ours, theirs = (features(taskdata.load_model(path), batch) for path in (tmp_path / "out", run))
    assert torch.equal(ours, theirs)
    assert "--teacher is for data2vec_multi" in export("--teacher", "--force", run=run, code=2)


PLUGIN = """
import dataclasses, taskdata, torch

def negative(image):
    return image.resize((16, 16)).point(lambda value: 255 - value)

class Rows(list):
    mode = "rows"
    def __init__(self):
        super().__init__([torch.ones(4)] * 2)

@dataclasses.dataclass
class Config:
    origin: str = "https://user:hunter2@127.0.0.1/notes"

@taskdata.register_model("tied", dataclass=Config)
class Tied(taskdata.Model):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.first = self.second = torch.nn.Linear(1, 1)
    def forward(self, source, mode):
        return taskdata.Loss(self.first(source.mean()[None]).sum(), 1)
"""


def test_a_plugins_model_is_exported_whole(export, train, corpus, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tied_code.py").write_text(PLUGIN)
    run, own = tmp_path / "run", f"--user-dir={tmp_path}/tied_code.py"
    images = f"_name: mae_image_pretraining, data: {corpus}/image, input_size: 16"
    keys = (
        f"task.extra.plain={{{images}}}",
        f"task.extra.dark={{{images}, transform: 'tied_code:negative'}}",
        "task.extra.rows={_name: generic, dataset: 'tied_code:Rows'}",
    )
    with temporary_components():
        more = "model._name=tied", "optimization.max_update=1", f"checkpoint.save_dir={run}"
        train(own, "--task=multimodal_pretraining", *keys, *more).succeeded()
        assert "Leave --modality out" in export(own, "--modality=image", run=run, code=2)
        out = export(own, run=run)
        assert '"rows" has a dataset of its own' in export.logged
        model = taskdata.load_model(out)
        assert torch.equal(model.second.weight, taskdata.load_model(run).first.weight)
        assert "hunter2" not in model.cfg.origin
        task = make_task("multimodal_pretraining", *keys, splits=["valid"])
        expected = sources_by_id(b for b in iterator(task, "valid") if b["subtask"] == "dark")[0]
    negative = sys.modules.pop("tied_code").negative
    with pytest.raises(TaskdataError, match='needs the model "tied" from the module tied_code'):
        taskdata.load_model(out)
    preprocess, photo = taskdata.load_preprocessor(out), corpus / "image/valid/a/00.png"
    assert torch.equal(preprocess(photo, "dark", negative)["source"][0], expected)
    refusals = {"dark": "as transform=", "image": "plain, dark each", "rows": "is not saved"}
    for mode, message in refusals.items():
        with pytest.raises(TaskdataError, match=message):
            preprocess(photo, mode)
