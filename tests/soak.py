"""Kills a run at random moments, and checks that it ends as an undisturbed run does.

python -m tests.soak --kills 50 --ranks 2
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import commands, files

UPDATES_PER_KILL = 5


def kill_once(job, run_dir, chance, start_seconds):
    """Returns what the run was doing, or None if it finished first."""

    def is_saving():
        return set(run_dir.glob(".saving-*")) - left_over

    left_over, moment = (
        set(run_dir.glob(".saving-*")),
        chance.choice(["start", "any", "any", "save"]),
    )
    if moment == "start":
        deadline = time.monotonic() + chance.uniform(0, start_seconds)
        job.wait_until(lambda: time.monotonic() > deadline or "train | update" in job.output)
    else:
        # Counted in updates, so that the run moves on however busy the machine is.
        updates = chance.randint(1, 7)
        job.wait_until(lambda: job.output.count("train | update") >= updates)
        time.sleep(chance.uniform(0, 0.05))
    if moment == "save":
        job.wait_until(lambda: is_saving() or job.process.poll() is not None)
        time.sleep(chance.uniform(0, 0.05))
    code, output = job.kill()
    if code >= 0:
        assert code == 0, output
        return None
    assert "damaged" not in output, output
    if "train | update" not in output:
        return "while starting"
    return "during a save" if is_saving() else "between saves"


def soak(root, kills, ranks, backend, seed, fresh):
    corpus, chance = files.write_corpus(root / "corpus"), random.Random(seed)
    updates = 40 + UPDATES_PER_KILL * kills

    def start(name):
        keys = f"optimization={{max_update: {updates}, update_freq: [2, 1]}}"
        saving = "checkpoint={save_interval_updates: 3, keep_interval_updates: 2}"
        arguments = [*commands.small_run(corpus, root / name), keys, saving, backend]
        return commands.start_training(arguments, ranks, fresh=fresh)

    whole, started = start("whole"), time.monotonic()
    whole.wait_for("train | update")
    start_seconds = time.monotonic() - started
    whole.finish().succeeded()
    moments = Counter()
    for number in range(1, kills + 1):
        moment = kill_once(start("killed"), root / "killed", chance, start_seconds)
        assert moment, "the run finished before all kills were made"
        moments[moment] += 1
        print(f"kill {number} {moment}, at checkpoint {commands.newest_update(root / 'killed')}")
    assert commands.newest_update(root / "killed") > 0, "no kill came after a checkpoint"
    start("killed").finish().succeeded()

    logged = [line["update"] for line in commands.read_metrics(root / "killed")]
    assert logged == list(range(1, updates + 1)), logged
    assert commands.figures(root / "killed") == commands.figures(root / "whole")
    assert commands.differing_tensors(root / "killed", root / "whole") == []
    print(f"{kills} kills {dict(moments)}: weights, optimizer and metrics are identical")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", default="pytorch_ddp")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fork", action="store_true", help="start faster, without torchrun")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            TASKDATA_CACHE=f"{folder}/cache",
            GLOO_SOCKET_IFNAME=commands.LOOPBACK_INTERFACE,
            OMP_NUM_THREADS="1",
        )
        backend = f"distributed_training.ddp_backend={options.backend}"
        try:
            soak(
                Path(folder), options.kills, options.ranks, backend, options.seed, not options.fork
            )
        finally:
            commands.end_leftovers()
