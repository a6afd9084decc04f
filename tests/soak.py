"""Kills a run at random moments, and checks that it ends as an undisturbed run does.

The run reads from a store that keeps failing, and its caches are damaged before each launch.
It writes checkpoints while it trains, and the undisturbed run waits for each.

python -m tests.soak --kills 50 --ranks 2
"""

import argparse
import itertools
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import commands, files
from tests.support.damage import FILE_DAMAGES, damage_file
from tests.support.web import WebServer

UPDATES_PER_KILL = 5
ASYNCHRONOUS = "checkpoint.write_checkpoints_asynchronously"
KILL_MOMENTS = ("any", "any", "save", "start")
STORE_FAULTS = (429, 500, 503, "reset", "truncate", "truncate quietly")


def failing_store(chance, faults):
    """For one launch: a share of the requests fail, and all do for a while. Counts in `faults`."""
    share, outage_at = chance.choice([0.01, 0.02, 0.05]), chance.randint(1, 150)
    outage_seconds, outage_end = chance.uniform(0, 0.5), 0.0
    own, numbers = random.Random(chance.random()), itertools.count(1)

    def fault(request):
        nonlocal outage_end
        if next(numbers) == outage_at:
            outage_end = time.monotonic() + outage_seconds
        if time.monotonic() > outage_end and own.random() > share:
            return None
        faults[drawn := own.choice(STORE_FAULTS)] += 1
        return drawn

    return fault


def damage_cache(folder, chance):
    """Returns the number of files that it damaged."""
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    victims = chance.sample(found, math.ceil(len(found) * chance.choice([0.1, 0.3, 1])))
    for victim in victims:
        damage_file(victim, chance.choice(FILE_DAMAGES))
    return len(victims)


def kill_once(job, run_dir, moment, chance, start_seconds):
    """Returns what the run was doing, or None if it finished first."""

    def is_saving():
        return set(run_dir.glob(".saving-*")) - left_over

    left_over = set(run_dir.glob(".saving-*"))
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
    assert not [line for line in output.splitlines() if "damaged" in line and "cache" not in line]
    if "train | update" not in output:
        return "while starting"
    return "during a save" if is_saving() else "between saves"


def soak(root, store, kills, ranks, backend, seed, fresh):
    # The number of draws that damage takes depends on what a killed run had cached.
    corpus, chance = files.write_corpus(store.folder), random.Random(seed)
    kill_chance = random.Random(f"kills {seed}")
    updates = UPDATES_PER_KILL * (kills + min(kills, 8))  # With some to spare.

    def start(name, data, *own):
        keys = f"optimization={{max_update: {updates}, update_freq: [2, 1]}}"
        saving = "checkpoint={save_interval_updates: 3, keep_interval_updates: 2}"
        own = f"distributed_training.ddp_backend={backend}", *own
        arguments = [*commands.small_run(data, root / name), keys, saving, *own]
        # The small run's hasty teacher collapses within the updates that 50 kills need.
        return commands.start_training([*arguments, "model.ema_decay=0.995"], ranks, fresh=fresh)

    def start_disturbed():
        for cache in ("cache", "disk_cache"):
            damaged[cache] += damage_cache(root / cache, chance)
        store.fault = failing_store(chance, faults)
        # Too small for the corpus, so that the store is read to the end.
        disk_cache = f"storage.disk_cache={{dir: {root}/disk_cache, max_size: 150KB}}"
        return start("killed", store.url, disk_cache, f"{ASYNCHRONOUS}=true")

    whole, started = start("whole", corpus, f"{ASYNCHRONOUS}=false"), time.monotonic()
    whole.wait_for("train | update")
    start_seconds = time.monotonic() - started
    whole.finish().succeeded()
    moments, faults, damaged = Counter(), Counter(), Counter()
    for number in range(1, kills + 1):
        job = start_disturbed()
        if number == (kills + 1) // 2:  # On a busy machine, a few kills may all come too early.
            job.wait_until(lambda: commands.newest_update(root / "killed") > 0)
        # In turn, so that even a few kills aim at each.
        aim = KILL_MOMENTS[number % len(KILL_MOMENTS)]
        moment = kill_once(job, root / "killed", aim, kill_chance, start_seconds)
        assert moment, "the run finished before all kills were made"
        moments[moment] += 1
        print(f"kill {number} {moment}, at checkpoint {commands.newest_update(root / 'killed')}")
    assert commands.newest_update(root / "killed") > 0, "no kill came after a checkpoint"
    output = start_disturbed().finish().succeeded()
    assert "of which training waited" in output, "no checkpoint was written while training"
    assert faults, "the store never failed"
    assert all(damaged.values()), f"a cache was never damaged: {damaged}"

    logged = [line["update"] for line in commands.read_metrics(root / "killed")]
    assert logged == list(range(1, updates + 1)), logged
    assert commands.figures(root / "killed") == commands.figures(root / "whole")
    assert commands.differing_tensors(root / "killed", root / "whole") == []
    print(f"{faults.total()} failed requests {dict(faults)}, damaged files {dict(damaged)}")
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
    with tempfile.TemporaryDirectory() as folder, WebServer(Path(folder, "corpus")) as store:
        os.environ.update(
            TASKDATA_CACHE=f"{folder}/cache",
            GLOO_SOCKET_IFNAME=commands.LOOPBACK_INTERFACE,
            OMP_NUM_THREADS="1",
        )
        try:
            arguments = options.kills, options.ranks, options.backend, options.seed
            soak(Path(folder), store, *arguments, fresh=not options.fork)
        finally:
            commands.end_leftovers()
