"""Trains in bf16, kills the run after an asynchronous save, resumes it, and times all that."""

import json
import math
import resource
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks.gpu.processes import run
from benchmarks.gpu.workload import MODES
from benchmarks.race import Failed
from benchmarks.training import pauses_in
from taskdata.cli.train import main as train
from taskdata.runs.checkpoints import list_checkpoints

_WAIT_TARGET, _PAUSE_TARGET = 0.01, 0.2
_LOSS_TOLERANCE = 0.01  # A GPU's backward pass sums in no fixed order.


def training(workload, seconds):
    deadline = time.monotonic() + seconds
    # The first updates of a launch wait for workers, kernels and the allocator.
    interval, settling, timed = (30, 15, 90) if workload.on_gpu else (8, 3, 9)
    log, peak_file = workload.folder / "training.log", workload.folder / "peak"

    def launch(run_dir, last, *keys, kill_when=None):
        keys = [*workload.keys_for(MODES), f"checkpoint.save_dir={run_dir}", *keys]
        keys += [f"optimization.max_update={last}", "checkpoint.save_interval=0"]
        keys += ["lr_scheduler={max_update: 10000, warmup_updates: 1000}"]
        try:
            with log.open("w") as output:
                run([__name__, peak_file, *keys], deadline - time.monotonic(), kill_when, output)
        except Failed:
            print(*log.read_text().splitlines()[-40:], sep="\n")
            raise
        return _updates(run_dir), None if kill_when else int(peak_file.read_text())

    run_dir = workload.folder / "run"
    killed, _ = launch(
        *(run_dir, 10_000, f"checkpoint.save_interval_updates={interval}"),
        kill_when=lambda: "Saved" in log.read_text() and len(_updates(run_dir)) >= interval + 3,
    )
    overtaken, *_ = pauses_in(log.read_text())
    saved = int(list_checkpoints(run_dir)[0].name.rpartition("_")[2])
    last = max(saved + settling + timed, len(killed))
    resumed, peak = launch(run_dir, last, "checkpoint.save_interval_updates=0")
    check_resume(killed, resumed, saved, last)
    print(
        f"Killed after update {len(killed)}, and resumed after {saved}. The updates between came "
        f"again with the same batches, and losses within {_LOSS_TOLERANCE:.0%}.\n"
    )
    (waited_for,) = pauses_in(log.read_text())  # A run's last.
    print(
        f"Training waited {overtaken:.2f} s for its first asynchronous checkpoint, and "
        f"{waited_for:.2f} s for a synchronous one: {overtaken / waited_for:.0%} "
        f"of it (target: at most {_PAUSE_TARGET:.0%}).\n"
    )
    steps = " | ".join(f"Update of {mode}, ms" for mode in MODES)
    memory = "allocated on the GPU" if workload.on_gpu else "resident"
    print(f"| Run | {steps} | Wait for data | Under {_WAIT_TARGET:.0%} | Peak GB {memory} |")
    print(f"| --- |{' ---: |' * (len(MODES) + 1)} --- | ---: |")
    print(_row("Default", resumed[saved + settling :], peak))
    key = "model.checkpoint_activations=true"
    updates, peak = launch(workload.folder / "checkpointed", settling + timed, key)
    print(_row(f"`{key}`", updates[settling:], peak))


def check_resume(killed, resumed, saved, last):
    if [line["update"] for line in resumed] != list(range(1, last + 1)):
        raise Failed(f"metrics.jsonl does not hold each of updates 1 to {last} once.")
    if skipped := [line for line in resumed if "skipped" in line]:
        raise Failed(f"update {skipped[0]['update']} had {skipped[0]['skipped']}.")
    if resumed[:saved] != killed[:saved]:  # Their times would differ.
        raise Failed(f"the run did not go on from update {saved}.")
    for first, again in zip(killed[saved:], resumed[saved:], strict=False):
        same_batch = all(first[key] == again[key] for key in ("subtask", "samples", "tokens"))
        if not same_batch or not math.isclose(
            first["loss"], again["loss"], rel_tol=_LOSS_TOLERANCE
        ):
            raise Failed(f"an update differs after the resume:\n{first}\n{again}")


def _updates(run_dir):
    path = run_dir / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, whole_lines))


def _row(name, updates, peak):
    steps = (
        statistics.median(line["seconds"] for line in updates if line["subtask"] == mode)
        for mode in MODES
    )
    waiting = sum(line["data_wait"] for line in updates) / sum(line["seconds"] for line in updates)
    cells = [name, *(f"{1000 * step:.0f}" for step in steps), f"{waiting:.2%}"]
    cells += ["yes" if waiting < _WAIT_TARGET else "**no**", f"{peak / 1e9:.1f}"]
    return f"| {' | '.join(cells)} |"


def _peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":  # `taskdata-train`, which then writes down its peak memory.
    code = train(sys.argv[2:])
    Path(sys.argv[1]).write_text(str(_peak_bytes()))
    sys.exit(code)
