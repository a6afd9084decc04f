"""Stores one of everything that users keep, and what it gives, for later versions to open.

python -m tests.release.store
"""

import importlib.metadata
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

import taskdata
from taskdata.cli import main, train
from tests.support import files
from tests.support.commands import read_metrics
from tests.support.objectives import WORDS, write_rows

STORED = Path(__file__).with_name("stored")
INPUTS = {"audio": "data/audio/0.wav", "image": "data/image/a/0.png", "text": "w1 w7 w3"}
SAVED_AT, LAST_UPDATE = 4, 8
_MODEL = """\
model:
  embed_dim: 16
  depth: 1
  num_heads: 1
  mlp_ratio: 2
  min_target_var: 0
  modalities:
    audio:
      feature_encoder_spec: "[(4, 64, 64, 'mel'), (4, 2, 2)]"
      conv_pos_depth: 1
      conv_pos_width: 3
      conv_pos_groups: 1
      mask_length: 2
      decoder: &decoder {decoder_dim: 4, decoder_groups: 1, decoder_layers: 1}
    image: {patch_size: 2, mask_length: 1, decoder: *decoder}
    text: {decoder: *decoder}
"""
_CONFIG = f"""\
task:
  _name: multimodal_pretraining
  audio: {{data: data/audio, batch_size: 2, echo: 2}}
  image: {{data: data/image, input_size: 8, batch_size: 2}}
  text: {{data: data/text.txt, tokens_per_sample: 12, batch_size: 2}}
{_MODEL}common: {{log_interval: 1, cpu: true}}
optimization: {{max_update: {SAVED_AT}, lr: [0.01]}}
lr_scheduler: {{max_update: {LAST_UPDATE}}}
checkpoint: {{save_dir: run}}
"""
_PAIRS = "data: data, manifest: pairs.jsonl, batch_size: 2"
#: The tasks whose iterator states are stored too, as NAME.yaml and NAME.json, since 0.2.0.
STATES = {
    "paired": f"{{_name: paired, {_PAIRS}, fields: [audio, text, label]}}",
    "packed": "{_name: language_modeling, data: data/text.txt, sampler: pack, "
    "sample_break_mode: eos, tokens_per_sample: 16, batch_size: 2}",
    "blended": "{_name: masked_lm, tokens_per_sample: 12, batch_size: 3, corpora: "
    "{first: {data: data/text.txt, weight: 3}, second: {data: data/more.txt, weight: 1}}}",
}
#: The sub-tasks of the export `heads`, each with the mode of its input.
HEADS = {"letters": "audio", "classes": "image", "captions": "image"}
_HEADS_CONFIG = f"""\
task:
  _name: multimodal_pretraining
  extra:
    letters: {{_name: audio_finetuning, {_PAIRS}}}
    classes: {{_name: mae_image_pretraining, data: data/image, input_size: 8, batch_size: 2,
      criterion: cross_entropy}}
    captions: {{_name: paired, {_PAIRS}, fields: {{image: {{input_size: 8}}, text: {{}}}},
      criterion: {{_name: contrastive, embed_dim: 4}}}}
{_MODEL}common: {{cpu: true}}
optimization: {{max_update: 9, lr: [0.001]}}
"""


def open_batches(config):
    task = taskdata.setup_task(taskdata.load_config(config))
    task.load_dataset("train")
    return task.get_batch_iterator(task.dataset("train"))


def batches_after_state(config="run/config.yaml", state="state.json"):
    """The sub-task, ids and corpora of each, and sums that other crops, rows or cells change."""
    with open_batches(config) as batches:
        batches.load_state_dict(json.loads(Path(state).read_text()))
        taken = list(itertools.islice(batches.endless(), 20))
    ids = [[batch["subtask"], *batch["id"].tolist(), *batch.get("corpus", ())] for batch in taken]
    return ids, [float(own.double().abs().sum()) for batch in taken for own in _tensors_of(batch)]


def _tensors_of(batch):
    inputs = batch["net_input"]
    yield from (inputs[key] for key in ("source", "cu_seqlens") if key in inputs)
    yield from (field["source"] for field in batch.get("fields", {}).values())


@torch.no_grad()
def predictions():
    """Each head's classes and what it predicts in words, and then all the numbers predicted."""
    model, preprocess = taskdata.load_model("heads"), taskdata.load_preprocessor("heads")
    words, numbers = {}, []
    for name, mode in HEADS.items():
        head = model.criteria[name]
        words[name] = {"classes": head.classes}
        for key, (value,) in head.predict(model, preprocess(INPUTS[mode], name)).items():
            if isinstance(value, str):
                words[name][key] = value
            else:
                numbers += torch.as_tensor(value).flatten().tolist()
    return words, numbers


def features(path):
    model, preprocess = taskdata.load_model(path), taskdata.load_preprocessor(path)
    with torch.no_grad():
        rows = (model.extract_features(**preprocess(INPUTS[mode], mode))["x"] for mode in INPUTS)
        return [value for row in rows for value in row[0, -1].tolist()]


def losses_after_resuming():
    assert train.main(["--config=run/config.yaml", f"optimization.max_update={LAST_UPDATE}"]) == 0
    return [line["loss"] for line in read_metrics(Path("run"))]


def _write_state(config, state, update):
    with open_batches(config) as batches:
        batches.seek(update)
        Path(state).write_text(json.dumps(batches.state_dict(), indent=1) + "\n")


def _write_states_and_heads():
    files.write_text(Path("data/more.txt"), 5, seed=1)
    media = ({"audio": f"audio/{n}.wav", "image": f"image/{'ab'[n % 2]}/{n}.png"} for n in range(5))
    rows = [own | {"text": WORDS[n], "label": "xy"[n % 2]} for n, own in enumerate(media)]
    write_rows(Path("data/pairs.jsonl"), rows)
    for name, task in STATES.items():
        Path(f"{name}.yaml").write_text(f"task: {task}\n")
        _write_state(f"{name}.yaml", f"{name}.json", 5)  # Each is then within its second pass.
    Path("heads.yaml").write_text(_HEADS_CONFIG)
    assert train.main(["--config=heads.yaml", "checkpoint.save_dir=heads-run"]) == 0
    assert main.main(["export", "--run-dir=heads-run", "--out=heads"]) == 0
    shutil.rmtree("heads-run")


def _write_what_users_keep():
    for n in range(5):
        files.write_audio(Path(f"data/audio/{n}.wav"), 1200 + 100 * n, seed=n)
        files.write_image(Path(f"data/image/{'ab'[n % 2]}/{n}.png"), (12, 10), seed=n)
    files.write_text(Path("data/text.txt"), 8)
    Path("run.yaml").write_text(_CONFIG)
    assert train.main(["--config=run.yaml"]) == 0
    assert main.main(["export", "--run-dir=run", "--out=export"]) == 0
    _write_state("run/config.yaml", "state.json", 3)
    start = Path("run/starts/0001.json")
    start.write_text(start.read_text().replace(os.getcwd(), "/elsewhere"))


if __name__ == "__main__":
    # Checkpoints and exports record the version that is installed.
    if importlib.metadata.version("taskdata") != taskdata.__version__:
        raise SystemExit("Another version is installed. Run `touch setup.cfg && make install`.")
    folder = STORED / taskdata.__version__
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_what_users_keep()
        _write_states_and_heads()
        shutil.copytree(scratch, folder, symlinks=True)
        expected = {
            "batches": batches_after_state(),
            "features": features("run"),
            "losses": losses_after_resuming(),
            "predictions": predictions(),
            **{name: batches_after_state(f"{name}.yaml", f"{name}.json") for name in STATES},
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
