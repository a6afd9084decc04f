"""Prints how fast each modality loads with no model, by number and kind of workers."""

import itertools
import sys
import time
from pathlib import Path

import taskdata
from benchmarks.gpu.workload import MODES, Workload


def samples_per_second(keys, kind, workers, seconds):
    keys = [*keys, f"dataset={{worker_type: {kind}, num_workers: {workers}}}"]
    task = taskdata.setup_task(taskdata.load_config(None, keys))
    task.load_dataset("train")
    with task.get_batch_iterator(task.dataset("train")) as batches:
        stream = batches.endless()
        for _ in itertools.islice(stream, 2 * workers + 1):  # Until all have started.
            pass
        started, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            samples += next(stream)["nsentences"]
    return samples / elapsed


def main(workload):
    counts = [count for count in (2, 4, 8, 16) if count <= workload.cores and workload.on_gpu]
    seconds = 1 if workload.on_gpu else 0.1
    print(f"| Samples a second | {' | '.join(MODES)} |\n| --- |{' ---: |' * len(MODES)}")
    for kind, workers in [("thread", 0), *itertools.product(("thread", "process"), counts or [2])]:
        rates = [samples_per_second(workload.keys_for([m]), kind, workers, seconds) for m in MODES]
        name = f"{workers} {kind} workers" if workers else "No workers"
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(Workload(Path(sys.argv[1])))
