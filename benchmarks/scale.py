"""Prints the tables of docs/reference/limits.md on many sources and on large ones. Needs Linux.

python -m benchmarks.scale [PART_OF_A_ROWS_NAME ...]

Each case runs in a process of its own, which with each of its workers may have 1,024 descriptors
and 1.5 GB of data. Only counts are taken, so a busy machine gives the same figures.
"""

import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import psutil
import soundfile
from PIL import Image

import taskdata
from benchmarks.memory import Peak
from benchmarks.server import serving
from taskdata.modalities.text.binarised import write_idx

DESCRIPTORS, DATA_BYTES = 1024, 1500 << 20
FEW, MANY = 10, 1000
BATCHES = 2000
PROCESSES = {"dataset": {"worker_type": "process"}}
TASKS = {"text": "masked_lm", "image": "mae_image_pretraining", "audio": "audio_pretraining"}
SMALL = {"text": {"tokens_per_sample": 4096}, "image": {"input_size": 32}, "audio": {}}


def write_places(root, count):
    """A small corpus of each kind in each of `count` places. Tokens are enough to be mapped."""
    import pyarrow.parquet

    for folder in ("text", "bin", "tar", "parquet"):
        (root / folder).mkdir(parents=True)
    (root / "bin/dict.txt").write_text("a 1\n")
    for n in range(count):
        (root / f"text/{n}.txt").write_text((f"a w{n % 9} c " * 300 + "\n") * 10)
        stem = root / f"bin/train{n or ''}"
        np.full(10_000, 4, "<u2").tofile(f"{stem}.bin")
        write_idx(Path(f"{stem}.idx"), np.full(2000, 5), np.dtype("<u2"))
        for kind in ("image", "audio"):
            (root / f"{kind}/{n}").mkdir(parents=True)
        Image.new("RGB", (40, 40), (n % 256, n // 256, 0)).save(image := root / f"image/{n}/a.png")
        soundfile.write(root / f"audio/{n}/a.wav", np.sin(np.arange(9000) / (n + 2)), 16_000)
        with tarfile.open(root / f"tar/{n}.tar", "w") as archive:
            archive.add(image, "a.png")
        table = pyarrow.table({"image": [image.read_bytes()]})
        pyarrow.parquet.write_table(table, root / f"parquet/{n}.parquet")


def subtasks(kind, place, run=None, **keys):
    def config(root, count):
        own = {"_name": TASKS[kind], **SMALL[kind], **keys}
        extra = {f"s{n}": {**own, "data": f"{root}/{place.format(n)}"} for n in range(count)}
        return {"task": {"_name": "multimodal_pretraining", "extra": extra}, **(run or {})}

    return config


def listed(kind, place, run=None):
    def config(root, count):
        data = list(dict.fromkeys(f"{root}/{place.format(n)}" for n in range(count)))
        return {"task": {"_name": TASKS[kind], **SMALL[kind], "data": data}, **(run or {})}

    return config


MANY_CASES = {
    "Text sub-tasks": subtasks("text", "text/{}.txt"),
    "Text sub-tasks, in processes": subtasks("text", "text/{}.txt", PROCESSES),
    "Image sub-tasks": subtasks("image", "image/{}"),
    "Image sub-tasks, in processes": subtasks("image", "image/{}", PROCESSES),
    "Audio sub-tasks, preloaded, in processes": subtasks(
        "audio", "audio/{}", PROCESSES, preload=True
    ),
    "Image sub-tasks over HTTP": subtasks("image", "image/{}"),
    "Image sub-tasks over HTTP, in processes": subtasks("image", "image/{}", PROCESSES),
    "`trainN.bin` shards": listed("text", "bin"),
    "`trainN.bin` shards, in processes": listed("text", "bin", PROCESSES),
    "Tar shards": listed("image", "tar"),
    "Parquet shards": listed("image", "parquet"),
    "A list of text files": listed("text", "text/{}.txt"),
    "A list of audio folders, in processes": listed("audio", "audio/{}", PROCESSES),
    "A list of tar files over HTTP": listed("image", "tar/{}.tar"),
}


def write_large(root, seconds=3600, side=5000):
    """One file of each kind, under as many names as a batch has samples."""
    (root / "audio").mkdir(parents=True)
    (root / "image").mkdir()
    with soundfile.SoundFile(root / "audio/0.wav", "w", 16_000, 1) as file:
        for second in range(seconds):
            file.write(np.sin(np.arange(16_000) / (2 + second % 50)) / 2)
    Image.radial_gradient("L").resize((side, side)).convert("RGB").save(root / "image/0.png")
    for first, count in ((root / "audio/0.wav", 8), (root / "image/0.png", 32)):
        for n in range(1, count):
            os.link(first, first.with_stem(str(n)))


def large(kind, **keys):
    own = {"max_sample_size": 32_000} if kind == "audio" else {}

    def config(root, batch_size):
        task = {"_name": TASKS[kind], "data": f"{root}/{kind}", "batch_size": batch_size}
        return {"task": {**task, **own, **keys}, "dataset": {"num_workers": 1}}

    return config


#: Each one's config, and the size of its batch.
LARGE_CASES = {
    "2 s crops of hour-long recordings": (large("audio"), 8),
    "The same, with `echo: 3`": (large("audio", echo=3), 8),
    "The same, over HTTP": (large("audio"), 8),
    "224 px crops of 25-megapixel PNGs": (large("image"), 32),
    "The same PNGs, with `echo: 3`": (large("image", echo=3), 32),
}


def measure(config_path, most_batches):
    """In the capped process: the most that it or any worker has held, in one epoch."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_DATA, (DATA_BYTES, DATA_BYTES))
    import torch  # noqa: F401  # Before the first figure.

    own = psutil.Process()
    peak, most = Peak(), {"descriptors": 0, "threads": 0}
    task = taskdata.setup_task(taskdata.load_config(config_path))
    task.load_dataset("train")
    with task.get_batch_iterator(task.dataset("train")) as batches:
        last = min(len(batches), most_batches)
        for number, _ in zip(range(1, last + 1), batches, strict=False):
            for process in [own, *own.children()] if number % 20 == 1 or number == last else ():
                most["descriptors"] = max(most["descriptors"], process.num_fds())
                most["threads"] = max(most["threads"], process.num_threads())
    print(json.dumps({**most, "MB": peak.mb(), "batches": number}))


def capped(config, most_batches=BATCHES):
    """The figures, or the last line of the error."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.yaml").write_text(json.dumps(config))
        env = {**os.environ, "TASKDATA_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        code = f"from benchmarks.scale import measure; measure('{folder}/run.yaml', {most_batches})"
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
    return json.loads(done.stdout.splitlines()[-1])


def row(name, results, *figures):
    if failures := [result for result in results if isinstance(result, str)]:
        cells = [f"**fails**: {failures[0][:150]}"]
    else:
        cells = [", ".join(f"{result[key]:,.0f}" for result in results) for key in figures]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return not failures


def main(words):
    def chosen(cases):
        return [name for name in cases if any(word in name for word in words or [""])]

    passed = []
    with tempfile.TemporaryDirectory() as folder, serving(folder, 0) as url:
        root = Path(folder)

        def place(name, below):
            return f"{url if 'HTTP' in name else root}/{below}"

        if names := chosen(MANY_CASES):
            for count in (FEW, MANY):
                write_places(root / str(count), count)
            print(f"| {FEW}, and {MANY:,} | Descriptors | Threads | Peak MB |")
            print("| --- | ---: | ---: | ---: |")
        for name in names:
            results = [capped(MANY_CASES[name](place(name, n), n)) for n in (FEW, MANY)]
            passed.append(row(name, results, "descriptors", "threads", "MB"))
        if names := chosen(LARGE_CASES):
            write_large(root / "large")
            print("\n| A batch of one, and a whole batch | Peak MB |\n| --- | ---: |")
        for name in names:
            config, size = LARGE_CASES[name]
            results = [capped(config(place(name, "large"), n), 3) for n in (1, size)]
            passed.append(row(f"{name}, {size} in a batch", results, "MB"))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
