"""The share of loading that holds the GIL. Threads stop scaling at one over it.

python -m benchmarks.gil MODULE FUNCTION JSON_ARGUMENTS runs a contestant for py-spy to sample.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contestant import drain
from benchmarks.loaders import MASKS, ours
from benchmarks.race import HOME, LOG

SAMPLES_PER_SECOND, SECONDS_PER_ROUND = 250, 2


def share_held(entry, seconds):
    """The contestant must load in its own thread, which is then always at work."""
    call = [entry.module, entry.function, json.dumps(entry.arguments), str(seconds)]
    with tempfile.NamedTemporaryFile() as stacks, open(LOG, "a") as log:
        spy = [
            HOME / "peers/bin/py-spy",
            "record",
            "--gil",
            "--format=raw",
            "--output",
            stacks.name,
        ]
        command = [
            *spy,
            f"--rate={SAMPLES_PER_SECOND}",
            "--",
            sys.executable,
            "-m",
            __name__,
            *call,
        ]
        subprocess.run(command, cwd=HOME.parent, stdout=log, stderr=log)
        lines = Path(stacks.name).read_text().splitlines()
    held = sum(int(line.split()[-1]) for line in lines if f"{sampled.__name__} (" in line)
    if not held:
        sys.exit(f"py-spy took no sample of {entry.name}: see {LOG}.")
    return held / (SAMPLES_PER_SECOND * seconds)


def sampled(amounts, seconds):
    drain(amounts, seconds)


def gil(folders, rounds):
    alone = {"workers": 0, "kind": "auto"}
    for entry, most in (
        (ours(folders["photos"], "image", "Photos with masks", **alone, **MASKS), 0.1),
        (ours(folders["speech"], "audio", "Speech with masks", **alone, **MASKS), 0.1),
        (ours(folders["text"], "text", "BERT's masks", **alone, keys=["skip_masking=false"]), 0.67),
    ):
        share = share_held(entry, SECONDS_PER_ROUND * rounds)
        yield f"{entry.name}: threads that the GIL has room for", 1 / share, 1 / most


if __name__ == "__main__":
    module, function, arguments, seconds = sys.argv[1:]
    contestants = importlib.import_module(f"benchmarks.contestants.{module}")
    amounts = getattr(contestants, function)(**json.loads(arguments))
    drain(amounts, 0.5)
    sampled(amounts, float(seconds))
