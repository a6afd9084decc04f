"""`metrics.jsonl`: what its lines say, and how the file stays in step with the checkpoints."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from taskdata.evaluation.files import json_line
from taskdata.evaluation.values import plain_value
from taskdata.runs.run_folder import writing_to
from taskdata.system.files import atomic_write, keep_aside
from taskdata.training.step import Outcome

METRICS_FILE = "metrics.jsonl"
#: How each of its lines starts.
LINE_START = rb'\{"split": "(?:[^"\\]|\\.)*", "update": \d+, "epoch": \d+, "subtask": '
Line = dict[str, Any]
#: What a training line has besides the model's stats.
LOOP_FIGURES = frozenset(
    {"loss", "updates", "lr", "grad_norm", "samples", "tokens", "samples_per_second"}
    | {"tokens_per_second", "padding_share", "data_wait", "seconds"}
)


def add_update(unlogged: dict[str, dict[str, Any]], outcome: Outcome) -> None:
    window = unlogged.setdefault(outcome.subtask, {"sums": {}, "stat_sums": {}})
    window.update(update=outcome.update, epoch=outcome.epoch, lr=outcome.lr)
    added = {"sums": {**outcome.sums, "updates": 1}, "stat_sums": outcome.stat_sums}
    for kind, values in added.items():
        for name, value in values.items():
            window[kind][name] = window[kind].get(name, 0) + value


def take_lines(unlogged: dict[str, dict[str, Any]]) -> list[Line]:
    """A line for each sub-task, under the number of its latest update, so that none is missed."""
    lines = [_train_line(subtask, **window) for subtask, window in unlogged.items()]
    unlogged.clear()
    return sorted(lines, key=lambda line: line["update"])


def skipped_line(outcome: Outcome) -> Line:
    return {
        "split": "train",
        "update": outcome.update,
        "epoch": outcome.epoch,
        "subtask": outcome.subtask,
        "loss": None,
        "data_wait": outcome.sums["data_wait"],
        "skipped": outcome.skipped,
        "addresses": outcome.suspects,
    }


def _train_line(
    subtask: str,
    update: int,
    epoch: int,
    lr: float,
    sums: Mapping[str, float],
    stat_sums: Mapping[str, float],
) -> Line:
    count = sums["count"] or math.nan
    return {
        "split": "train",
        "update": update,
        "epoch": epoch,
        "subtask": subtask,
        "loss": sums["loss"] / count,
        **{name: total / count for name, total in stat_sums.items()},
        "updates": sums["updates"],
        "lr": lr,
        "grad_norm": sums["grad_norm"] / sums["updates"],
        "samples": int(sums["samples"]),
        "tokens": int(sums["tokens"]),
        "samples_per_second": sums["samples"] / sums["seconds"],
        "tokens_per_second": sums["tokens"] / sums["seconds"],
        "padding_share": sums["padded_tokens"] / max(sums["tokens"] + sums["padded_tokens"], 1),
        "data_wait": sums["data_wait"],
        "seconds": sums["seconds"],
    }


class MetricsFile:
    def __init__(self, run_dir: Path, bytes_to_keep: int) -> None:
        """Cuts off what was logged after the checkpoint, since those updates will run again."""
        self.path = run_dir / METRICS_FILE
        with writing_to(self.path), open(self.path, "a+b") as file:
            file.seek(0)
            kept = file.read(bytes_to_keep)
            end = file.seek(kept.rfind(b"\n") + 1)
            self.has_dropped_lines = os.fstat(file.fileno()).st_size > end
            if not all(map(_is_logged, file)):
                keep_aside(self.path)
                with atomic_write(self.path) as copy:
                    copy.write(kept[:end])
            elif self.has_dropped_lines:
                file.truncate(end)

    def append(self, line: Line) -> None:
        with writing_to(self.path), open(self.path, "ab") as file:
            file.write(json_line(plain_value(line)))

    def commit(self) -> int:
        """Put all lines on disk, and return the size for a checkpoint to record."""
        with writing_to(self.path), open(self.path, "ab") as file:
            os.fsync(file.fileno())
            return file.tell()


def _is_logged(line: bytes) -> bool:
    """A kill can cut a line short, and a power cut can leave zeros."""
    line, opening = line.strip(b"\0"), b'{"split": '
    if line.endswith(b"\n"):
        return bool(re.match(LINE_START, line))
    return line.startswith(opening) or opening.startswith(line)


def read_metrics(run_dir: Path) -> Iterator[Line]:
    with open(run_dir / METRICS_FILE, "rb") as file:
        yield from map(json.loads, filter(re.compile(LINE_START).match, file))
