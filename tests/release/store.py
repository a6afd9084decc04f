"""Stores one of everything that users keep, and what it gives, for later versions to open.

python -m tests.release.store
"""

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

STORED = Path(__file__).with_name("stored")
INPUTS = {"audio": "data/audio/0.wav", "image": "data/image/a/0.png", "text": "w1 w7 w3"}
SAVED_AT, LAST_UPDATE = 4, 8
_CONFIG = f"""\
task:
  _name: multimodal_pretraining
  audio: {{data: data/audio, batch_size: 2, echo: 2}}
  image: {{data: data/image, input_size: 8, batch_size: 2}}
  text: {{data: data/text.txt, tokens_per_sample: 12, batch_size: 2}}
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
      decoder: &decoder {{decoder_dim: 4, decoder_groups: 1, decoder_layers: 1}}
    image: {{patch_size: 2, mask_length: 1, decoder: *decoder}}
    text: {{decoder: *decoder}}
common: {{log_interval: 1, cpu: true}}
optimization: {{max_update: {SAVED_AT}, lr: [0.01]}}
lr_scheduler: {{max_update: {LAST_UPDATE}}}
checkpoint: {{save_dir: run}}
"""


def open_batches():
    task = taskdata.setup_task(taskdata.load_config("run/config.yaml"))
    task.load_dataset("train")
    return task.get_batch_iterator(task.dataset("train"))


def batches_after_state():
    """The sub-task and ids of each, and a sum that its crops would change."""
    with open_batches() as batches:
        batches.load_state_dict(json.loads(Path("state.json").read_text()))
        taken = list(itertools.islice(batches.endless(), 20))
    ids = [[batch["subtask"], *batch["id"].tolist()] for batch in taken]
    return ids, [float(batch["net_input"]["source"].double().abs().sum()) for batch in taken]


def features(path):
    model, preprocess = taskdata.load_model(path), taskdata.load_preprocessor(path)
    with torch.no_grad():
        rows = (model.extract_features(**preprocess(INPUTS[mode], mode))["x"] for mode in INPUTS)
        return [value for row in rows for value in row[0, -1].tolist()]


def losses_after_resuming():
    assert train.main(["--config=run/config.yaml", f"optimization.max_update={LAST_UPDATE}"]) == 0
    return [line["loss"] for line in read_metrics(Path("run"))]


def _write_what_users_keep():
    for n in range(5):
        files.write_audio(Path(f"data/audio/{n}.wav"), 1200 + 100 * n, seed=n)
        files.write_image(Path(f"data/image/{'ab'[n % 2]}/{n}.png"), (12, 10), seed=n)
    files.write_text(Path("data/text.txt"), 8)
    Path("run.yaml").write_text(_CONFIG)
    assert train.main(["--config=run.yaml"]) == 0
    assert main.main(["export", "--run-dir=run", "--out=export"]) == 0
    with open_batches() as batches:
        batches.seek(3)
        Path("state.json").write_text(json.dumps(batches.state_dict(), indent=1) + "\n")
    start = Path("run/starts/0001.json")
    start.write_text(start.read_text().replace(os.getcwd(), "/elsewhere"))


if __name__ == "__main__":
    folder = STORED / taskdata.__version__
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_what_users_keep()
        shutil.copytree(scratch, folder, symlinks=True)
        expected = {
            "batches": batches_after_state(),
            "features": features("run"),
            "losses": losses_after_resuming(),
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
