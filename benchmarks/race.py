"""Runs contestants in turns, so that whatever else the machine does hits them all alike."""

import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import Figure

HOME = Path(__file__).parents[1] / ".bench"
LOG, FIGURES = HOME / "contestants.log", HOME / "figures.tsv"
PYTHONS = {
    "peers": HOME / "peers/bin/python",
    "packing_peers": HOME / "peers/bin/python",
    "fairseq_012": HOME / "fairseq/bin/python",
}
WINDOW = {"warm_up": 0.5, "window": 1.0}
TURNS_PER_ROUND = 3


class Entry(NamedTuple):
    """Entries with one name are settings of one contestant, and the best of them counts."""

    name: str
    module: str
    function: str
    arguments: dict


class Failed(Exception):
    """A section or a step has no figures."""


class Running:
    def __init__(self, entry):
        self.entry = entry
        call = ["benchmarks.contestant", entry.module, entry.function, json.dumps(entry.arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with open(LOG, "a") as log:
            command = [PYTHONS.get(entry.module, sys.executable), "-m", *call]
            self._process = subprocess.Popen(command, cwd=HOME.parent, stderr=log, **pipes)

    def ask(self, request=None):
        if request:
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise Failed(f"{self.entry.name} failed: see {LOG}.")
        return json.loads(answer)

    def end(self):
        self._process.communicate()


def throughput(entries, rounds):
    """{name: {"rate": Figure, "cpu": Figure}}. The first round picks each one's best setting."""
    contestants, samples = list(map(Running, entries)), defaultdict(list)
    for contestant in contestants:
        contestant.ask()
    for _ in range(rounds):
        for _ in range(TURNS_PER_ROUND):
            for contestant in random.sample(contestants, len(contestants)):
                samples[contestant].append(contestant.ask(WINDOW))
        contestants.sort(key=lambda contestant: _figures(samples[contestant])["rate"].median)
        best = {contestant.entry.name: contestant for contestant in contestants}
        for contestant in set(contestants) - set(best.values()):
            contestant.end()
        contestants = list(best.values())
    for contestant in contestants:
        contestant.end()
    return _logged({entry.name: samples[best[entry.name]] for entry in entries})


def rates(entries, rounds):
    return {name: figures["rate"] for name, figures in throughput(entries, rounds).items()}


def fastest(rates, entries):
    """The name and the rate of the fastest of `entries`."""
    name = max((entry.name for entry in entries), key=lambda name: rates[name].median)
    return name, rates[name]


def run_once(entry):
    contestant = Running(entry)
    figures = contestant.ask()
    contestant.end()
    return figures


def one_shot(entries, rounds):
    """{name: {figure's name: Figure}}, with a fresh process for each run."""
    samples = defaultdict(list)
    for entry in entries * rounds:
        samples[entry.name].append(run_once(entry))
    return _logged(samples)


def _logged(samples):
    """The table leaves out the slower peers, and CPU time."""
    results = {name: _figures(runs) for name, runs in samples.items()}
    with open(FIGURES, "a") as log:
        for name, figures in results.items():
            print(name, *(f"{key}={figure}" for key, figure in figures.items()), sep="\t", file=log)
    return results


def _figures(runs):
    return {name: Figure.of([run[name] for run in runs]) for name in runs[0]}
