"""The trainer's own figures, with and without torch.compile: base on a GPU, or else tiny."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ON_CPU = ("optimization.max_update=90",)
ON_GPU = ("optimization.max_update=300", "model.preset=base", "common.bf16=true")


def _train(folders, compiled):
    data = {"audio": folders["speech"], "image": folders["photos"], "text": folders["text"]}
    with tempfile.TemporaryDirectory() as run:
        keys = [
            *(f"task.{mode}.data={folder}" for mode, folder in data.items()),
            "task.mix.weights={audio: 1, image: 1, text: 1}",
            *(ON_GPU if torch.cuda.is_available() else ON_CPU),
            "common.log_interval=1",
            *(f"common.torch_compile={compiled}", f"checkpoint.save_dir={run}"),
        ]
        command = [sys.executable, "-m", "taskdata.train", "--task", "multimodal_pretraining"]
        started = time.perf_counter()
        subprocess.run([*command, *keys], check=True, capture_output=True)
        lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
        updates = [
            {**line, "seconds": line["samples"] / line["samples_per_second"]}
            for line in lines
            if line["split"] == "train"
        ]
        return updates, time.perf_counter() - started


def step(folders, rounds):
    modes = ("audio", "image", "text")
    print(f"\n| Seconds | {' | '.join(f'An update of {mode}' for mode in modes)} | Whole run |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, compiled in {"Eager": False, "Compiled": True}.items():
        lines, seconds = _train(folders, compiled)
        medians = (
            statistics.median(line["seconds"] for line in lines if line["subtask"] == mode)
            for mode in modes
        )
        print(f"| {name} | {' | '.join(f'{median:.3g}' for median in medians)} | {seconds:.0f} |")
        if not compiled:
            waiting = sum(line["data_wait"] for line in lines) / sum(x["seconds"] for x in lines)
            yield "Training: share of time not waiting for data", 1 - waiting, 0.98
