"""The share of loading that holds the GIL. Threads stop scaling at one over it.

python -m benchmarks.gil JSON_ARGUMENTS SECONDS loads batches for py-spy to sample.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contestant import drain, start
from benchmarks.loaders import MASKS
from benchmarks.race import HOME, LOG, Failed
from benchmarks.table import Figure, Row

SAMPLES_PER_SECOND, SECONDS_PER_ROUND = 300, 3
SPY = HOME / "peers/bin/py-spy", "record", "--gil", "--format=raw"


def percent_held(seconds, **arguments):
    """It loads in one thread, which is always at work, so time stands for work."""
    arguments = json.dumps({**arguments, "workers": 0, "kind": "auto"})
    contestant = sys.executable, "-m", __name__, arguments, str(seconds)
    with tempfile.NamedTemporaryFile() as stacks, open(LOG, "a") as log:
        command = [*SPY, f"--rate={SAMPLES_PER_SECOND}", "--output", stacks.name, "--", *contestant]
        subprocess.run(command, cwd=HOME.parent, stdout=log, stderr=log)
        lines = Path(stacks.name).read_text().splitlines()
    held = sum(int(line.split()[-1]) for line in lines if f"{sampled.__name__} (" in line)
    if not held:
        raise Failed(f"py-spy took no sample: see {LOG}.")
    return Figure(100 * held / (SAMPLES_PER_SECOND * seconds))


def sampled(amounts, seconds):
    """Its name marks the samples that count."""
    drain(amounts, seconds)


def gil(folders, rounds):
    for work, name, mode, keys in (
        ("Photos with masks", "photos", "image", MASKS),
        ("Speech with masks", "speech", "audio", MASKS),
        ("BERT's masks", "text", "text", {"keys": ["skip_masking=false"]}),
    ):
        now, before = (
            percent_held(SECONDS_PER_ROUND * rounds, folder=folders[name], mode=mode, **keys, **own)
            for own in ({}, {"release": folders["taskdata-0.1.0"]})
        )
        yield Row(f"{work}, % of the time under the GIL", now, "0.1.0", before, at_most=1)


if __name__ == "__main__":
    amounts = start("ours", "batches", sys.argv[1])
    drain(amounts, 0.5)
    sampled(amounts, float(sys.argv[2]))
