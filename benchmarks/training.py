"""The trainer's own figures: the time of an update, and its pause for a checkpoint."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.race import Failed
from benchmarks.table import Figure, Row

ON_CPU = ("optimization.max_update=90",)
ON_GPU = ("optimization.max_update=300", "model.preset=base", "common.bf16=true")
#: Updates that together outlast a write, as they do in a real run.
UPDATES_BETWEEN_SAVES = 10


def pauses_in(log):
    """The seconds for which training waited at each save."""
    found = re.findall(r"Saved .* in ([\d.]+) s(?:, of which training waited ([\d.]+) s)?", log)
    return [float(pause or whole) for whole, pause in found]


def _train(*keys):
    """The lines of its updates, and its log."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "taskdata.train", "--task", "multimodal_pretraining"]
        command += [*keys, "common.log_interval=1", f"checkpoint.save_dir={run}"]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode:
            raise Failed(ended.stderr)
        lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == "train"], ended.stderr


def step(folders, rounds):
    """base on a GPU, with and without torch.compile. On a CPU, tiny: compiling it takes minutes."""
    data = {"audio": folders["speech"], "image": folders["photos"], "text": folders["text"]}
    keys = [f"task.{mode}.data={folder}" for mode, folder in data.items()]
    keys += ["task.mix.weights={audio: 1, image: 1, text: 1}"]
    keys += ON_GPU if (on_gpu := torch.cuda.is_available()) else ON_CPU
    for compiled in (False, True) if on_gpu else (False,):
        lines, _ = _train(*keys, f"common.torch_compile={compiled}")
        work = f"Training{', compiled' * compiled}"
        yield Row(f"{work}, s an update", Figure.of([line["seconds"] for line in lines]))
        waiting = sum(line["data_wait"] for line in lines) / sum(line["seconds"] for line in lines)
        yield Row("The same, % spent waiting for data", Figure(100 * waiting), at_most=2)


def checkpoints(folders, rounds):
    """A model of 8 blocks of width 512, with its teacher and Adam's moments."""

    def pauses(is_asynchronous, interval, updates):
        _, log = _train(
            f"task.text={{data: {folders['text']}, tokens_per_sample: 32, batch_size: 1}}",
            "model={embed_dim: 512, depth: 8, num_heads: 8}",
            "dataset.disable_validation=true",
            f"optimization.max_update={updates}",
            f"checkpoint={{save_interval_updates: {interval}, keep_interval_updates: 1}}",
            f"checkpoint.write_checkpoints_asynchronously={is_asynchronous}",
        )
        return pauses_in(log)

    waited_for = pauses(False, 1, rounds)
    # A run waits for its last save, so it ends one update after the last that is timed.
    first, *later, _ = pauses(True, UPDATES_BETWEEN_SAVES, UPDATES_BETWEEN_SAVES * (rounds + 1) + 1)
    whole = Figure.of(waited_for)
    for work, own in (("Pause for a first checkpoint, s", [first]), ("For a later one, s", later)):
        yield Row(work, Figure.of(own), "the write", whole, at_most=0.2)
