"""Prints the memory that building an index takes, for docs/reference/limits.md. Needs Linux.

python -m benchmarks.indexing [WORD ...] [--rows 1000000 10000000]

Each case runs in a process of its own with an empty cache. Samples are a few bytes and their probe
reads nothing, so that only the index is measured. Ten million rows take up to 9 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import taskdata
from benchmarks.memory import Peak
from taskdata.corpus.file_corpus import FileCorpus
from taskdata.corpus.formats.fairseq_manifests import FairseqManifests

FILES, SHARD_ROWS, CLASSES = 4000, 10_000, 100
WARM_UP_ROWS = 100


class Tiny(taskdata.FileDataset):
    extensions = (".wav",)
    class_folders = _reads_segments = _takes_durations = True

    @staticmethod
    def probe(source):
        return 16_000, 16_000

    def decode(self, index, source):
        return index

    def transform(self, loaded, draw):
        return {"source": loaded}

    def _own_formats(self):
        return [FairseqManifests(default_rate=16_000)]


def path_of(number):
    return f"speaker-{number % CLASSES:04d}/recording-{number:09d}.wav"


def listing(name, heading, cell):
    """Its rows name the same few thousand files again and again."""

    def write(folder, count):
        for number in range(min(count, FILES)):
            (path := folder / "files" / path_of(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"%d" % number)
        with open(folder / name, "w") as file:
            file.write(f"{heading}\n")
            for number in range(count):
                file.write(f"{path_of(number % FILES)}{cell.format(number % CLASSES)}\n")
        if name.endswith(".tsv"):
            return {"data": str(folder / name)}
        return {"data": str(folder / "files"), "manifest": str(folder / name)}

    return write


def write_tars(folder, count, shard_rows=SHARD_ROWS):
    """No name comes twice, since the rule for splits looks at distinct ones. Members are empty."""
    for first in range(0, count, shard_rows):
        with open(folder / f"shard-{first // shard_rows:05d}.tar", "wb") as file:
            for number in range(first, min(first + shard_rows, count)):
                file.write(tarfile.TarInfo(path_of(number)).tobuf(tarfile.USTAR_FORMAT))
            file.write(bytes(1024))
    return {"data": str(folder)}


def write_parquet(folder, count):
    """Hard links to one shard."""
    import pyarrow.parquet

    rows = range(min(count, SHARD_ROWS))
    files = [{"bytes": b"%d" % n, "path": path_of(n)} for n in rows]
    table = pyarrow.table({"data": files, "label": [n % CLASSES for n in rows]})
    pyarrow.parquet.write_table(table, first := folder / "shard-00000.parquet", 1000)
    for number in range(1, count // SHARD_ROWS):
        os.link(first, folder / f"shard-{number:05d}.parquet")
    return {"data": str(folder)}


CASES = {
    "A `manifest` in CSV": listing("train.csv", "path,label", ",{}"),
    "A table of segments": listing("train.csv", "path,offset,duration", ",0.{},0.1"),
    "fairseq's `.tsv`": listing("train.tsv", "files", "\t16{:03d}"),
    "Tar shards": write_tars,
    "Parquet shards": write_parquet,
    "One tar": lambda folder, count: write_tars(folder, count, count),
}


def measure(small, keys):
    """Peaks above what the imports and a small corpus leave: of the index, then of the dataset."""
    Tiny(taskdata.FileConfig(**small), "train")
    peak, start, figures = Peak(), time.process_time(), {}
    open_corpus = FileCorpus.open

    def open_and_note(*arguments):
        split = open_corpus(*arguments)
        figures.update(index=peak.mb(), seconds=time.process_time() - start)
        return split

    FileCorpus.open = open_and_note
    dataset = Tiny(taskdata.FileConfig(**keys), "train")
    dataset.describe()
    dataset.fingerprint()
    print(json.dumps({**figures, "rows": len(dataset), "dataset": peak.mb()}))


def measured(write, count):
    with tempfile.TemporaryDirectory() as root:
        folders = Path(root, "small"), Path(root, "large")
        for folder in folders:
            folder.mkdir()
        small, keys = map(write, folders, (WARM_UP_ROWS, count))
        code = f"from benchmarks.indexing import measure; measure({small}, {keys})"
        env = {**os.environ, "TASKDATA_CACHE": f"{root}/cache"}
        figures = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert figures["rows"] == count, figures
    return figures


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", default=[""], help="parts of the rows' names")
    parser.add_argument("--rows", nargs="+", type=int, default=[1_000_000, 10_000_000])
    arguments = parser.parse_args()
    counts = ", and ".join(f"{count:,}" for count in arguments.rows)
    print(f"| {counts} rows | Index: peak MB | CPU s | With the dataset: peak MB |")
    print("| --- | ---: | ---: | ---: |")
    for name, write in CASES.items():
        if any(word.lower() in name.lower() for word in arguments.words):
            results = [measured(write, count) for count in arguments.rows]
            cells = (
                ", ".join(f"{result[key]:,.0f}" for result in results)
                for key in ("index", "seconds", "dataset")
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
