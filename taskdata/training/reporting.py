"""Shows a run to whoever watches it: `metrics.jsonl`, a bar or plain lines, TensorBoard and W&B."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from taskdata.config.groups import CommonConfig, DatasetConfig
from taskdata.errors import ConfigError, import_extra, printable, summarise
from taskdata.evaluation.dump import plain_value
from taskdata.evaluation.results import json_line
from taskdata.evaluation.scoring import Figures, corpora_in
from taskdata.loading.workers.pool import worker_count
from taskdata.runs.run_folder import METRICS_FILE, writing_to
from taskdata.system.files import atomic_write, keep_aside
from taskdata.system.wording import aligned
from taskdata.training.resume import Progress
from taskdata.training.step import UpdateResult
from taskdata.training.wandb_run import WandbRun, import_wandb

logger = logging.getLogger(__name__)

#: How each line of `METRICS_FILE` starts.
LINE_START = rb'\{"split": "(?:[^"\\]|\\.)*", "update": \d+, "epoch": \d+, "subtask": '
Line = dict[str, Any]
#: What a training line has besides the model's stats.
_LOOP_FIGURES = frozenset(
    {"loss", "updates", "lr", "grad_norm", "samples", "tokens", "samples_per_second"}
    | {"tokens_per_second", "padding_share", "data_wait", "seconds"}
)
_NOT_FIGURES = frozenset({"split", "update", "epoch", "subtask", "corpus"})
_FORMATS = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.3f}",
    "top1": "top1 {:.3f}",
    "explained": "explained {:.2f}",
    "target_var": "target_var {:.2f}",
    "lr": "lr {:.2e}",
    "samples_per_second": "{:,.1f} samples/s",
    "data_wait": "data_wait {:.2f} s",
}


def add_update(unlogged: dict[str, dict[str, Any]], result: UpdateResult) -> None:
    window = unlogged.setdefault(result.subtask, {"sums": {}, "stat_sums": {}})
    window.update(update=result.update, epoch=result.epoch, lr=result.lr)
    added = {"sums": {**result.sums, "updates": 1}, "stat_sums": result.stat_sums}
    for kind, values in added.items():
        for name, value in values.items():
            window[kind][name] = window[kind].get(name, 0) + value


def take_lines(unlogged: dict[str, dict[str, Any]]) -> list[Line]:
    """A line for each sub-task, under the number of its latest update, so that none is missed."""
    lines = [_train_line(subtask, window) for subtask, window in unlogged.items()]
    unlogged.clear()
    return sorted(lines, key=lambda line: line["update"])


def skipped_line(result: UpdateResult) -> Line:
    return {
        **_line_start("train", result.update, result.epoch, result.subtask),
        "loss": None,
        "data_wait": result.sums["data_wait"],
        "skipped": result.skipped,
        "addresses": result.suspects,
    }


def validation_lines(by_set: Mapping[str, Figures], update: int, epoch: int) -> Iterator[Line]:
    for split, by_subtask in by_set.items():
        for subtask, figures in by_subtask.items():
            start = _line_start(split, update, epoch, subtask)
            corpora = corpora_in(figures)
            for corpus, own in corpora.items():
                yield (named := start | {"corpus": corpus}) | own | named
            whole = {name: value for name, value in figures.items() if value is not corpora}
            yield start | whole | start  # No figure's name can displace those.


def _line_start(split: str, update: int, epoch: int, subtask: str) -> Line:
    return {"split": split, "update": update, "epoch": epoch, "subtask": subtask}


def _train_line(subtask: str, window: Mapping[str, Any]) -> Line:
    sums = window["sums"]
    count = sums["count"] or math.nan
    return {
        **_line_start("train", window["update"], window["epoch"], subtask),
        "loss": sums["loss"] / count,
        **{name: total / count for name, total in window["stat_sums"].items()},
        "updates": sums["updates"],
        "lr": window["lr"],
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

    def size(self) -> int:
        """For a checkpoint to record."""
        with writing_to(self.path), open(self.path, "ab") as file:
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


class Reporter(ExitStack):
    """Only rank 0 has one."""

    def __init__(
        self,
        cfg: CommonConfig,
        run_dir: Path,
        progress: Progress,
        last_update: int,
        config: str,
    ) -> None:
        """`config` is the YAML that the run saves, which has no secrets."""
        super().__init__()
        self.metrics, update = MetricsFile(run_dir, progress.metrics_bytes), progress.update
        self._board = None
        if cfg.tensorboard_logdir:
            # As in metrics.jsonl, what came after the checkpoint is dropped. TensorBoard then hides
            # all later events in the folder, so that is asked for only if this run has logged some.
            purge_step = update + 1 if self.metrics.has_dropped_lines else None
            try:
                writer = _summary_writer_class()(cfg.tensorboard_logdir, purge_step=purge_step)
            except OSError as error:
                raise ConfigError(
                    f"{cfg.tensorboard_logdir}: {summarise(error)}. "
                    "Set common.tensorboard_logdir to a writable folder."
                ) from error
            self._board = self.enter_context(writer)
        self._wandb = None
        if cfg.wandb_project:
            run = WandbRun(cfg.wandb_project, run_dir, yaml.safe_load(config), update > 0)
            self._wandb = self.enter_context(run)
            for line in read_metrics(run_dir):  # It lacks them if it was turned on later.
                run.log(_series(line), line["update"], _numbers(line))
        self._bar = None
        self._losses: dict[str, str] = {}
        if sys.stderr.isatty() and not cfg.no_progress_bar and update < last_update:
            bar = tqdm(initial=update, total=last_update, unit="update", dynamic_ncols=True)
            self._bar = self.enter_context(bar)
            # On a line of their own, or they would push the losses off the screen.
            self._stats = self.enter_context(tqdm(bar_format="{desc}", leave=False))
            self.enter_context(logging_redirect_tqdm([logging.getLogger("taskdata")]))

    def advance(self, epoch: int, updates: int = 1) -> None:
        if self._bar is not None:
            self._bar.set_description(f"epoch {epoch}", refresh=False)
            self._bar.update(updates)

    def log(self, line: Line) -> None:
        self.metrics.append(line)
        if self._board is not None:
            for name, value in _numbers(line).items():
                self._board.add_scalar(f"{_series(line)}/{name}", value, line["update"])
        if self._wandb is not None:
            self._wandb.log(_series(line), line["update"], _numbers(line))
        if "skipped" in line:
            return  # The trainer warns of these itself.
        if self._bar is not None and line["split"] == "train":
            self._losses[line["subtask"]] = f"{line['loss']:.3f}"
            self._bar.set_postfix(dict(sorted(self._losses.items())), refresh=False)
            if stats := [_figure(line, name) for name in _extra_figures(line)]:
                self._stats.set_description_str(" | ".join([line["subtask"], *stats]))
        else:
            logger.info("%s", _as_text(line))


def _series(line: Line) -> str:
    return f"{line['split']}/{_subject(line)}"


def _subject(line: Line) -> str:
    return f"{line['subtask']}.{line['corpus']}" if "corpus" in line else line["subtask"]


def _numbers(line: Line) -> dict[str, float]:
    figures = ((name, value) for name, value in line.items() if name not in _NOT_FIGURES)
    return {name: value for name, value in figures if isinstance(value, (int, float))}


def require_extras(cfg: CommonConfig) -> None:
    """Before any data is indexed."""
    if cfg.tensorboard_logdir:
        _summary_writer_class()
    if cfg.wandb_project:
        import_wandb()


def _summary_writer_class() -> Any:
    key = "common.tensorboard_logdir"
    return import_extra("torch.utils.tensorboard", "tensorboard", key, "tensorboard").SummaryWriter


def _as_text(line: Line) -> str:
    names = dict.fromkeys(["loss", *_extra_figures(line), "lr", "samples_per_second", "data_wait"])
    figures = [_figure(line, name) for name in names if isinstance(line.get(name), Real)]
    where = [line["split"], f"update {line['update']}", f"epoch {line['epoch']}", _subject(line)]
    return " | ".join([*where, *figures])


def _extra_figures(line: Line) -> list[str]:
    """The names of the model's stats, or of the evaluator's figures."""
    usual = _NOT_FIGURES | (_LOOP_FIGURES if line["split"] == "train" else {"loss"})
    return [name for name, value in line.items() if name not in usual and isinstance(value, Real)]


def _figure(line: Line, name: str) -> str:
    value = line[name]
    if name in _FORMATS:
        return _FORMATS[name].format(value)
    return f"{name} {value:,}" if isinstance(value, int) else f"{name} {float(value):.4g}"


class BottleneckWatch:
    """Says once when training mostly waits for the loader, and what to change."""

    _SETTLING_UPDATES = 3  # Workers are still starting.
    _WINDOW_UPDATES = 20
    _TOO_MUCH = 0.2

    def __init__(self, cfg: DatasetConfig, world_size: int) -> None:
        self._cfg, self._world_size = cfg, world_size
        self._seen = 0
        self._seconds = 0.0
        self._waits: Counter[str] = Counter()
        self._warned = False

    def add(self, result: UpdateResult) -> None:
        self._seen += 1
        if self._warned or self._seen <= self._SETTLING_UPDATES:
            return
        self._seconds += result.sums["seconds"]
        self._waits.update({result.subtask: result.sums["data_wait"]})
        if (self._seen - self._SETTLING_UPDATES) % self._WINDOW_UPDATES:
            return
        if (share := sum(self._waits.values()) / self._seconds) > self._TOO_MUCH:
            self._warned = True
            processes = ", try dataset.worker_type=process"
            logger.warning(
                "The loader is the bottleneck: %.0f%% of the time goes to waiting for data, mostly "
                'for "%s". Raise dataset.num_workers (now %d)%s, or put the data on a faster disk.',
                100 * min(share, 1),
                self._waits.most_common(1)[0][0],
                worker_count(self._cfg, self._world_size),
                processes if self._cfg.worker_type != "process" else "",
            )
        self._seconds, self._waits = 0.0, Counter()


def summary_table(lines: Iterable[Line]) -> str:
    """Each sub-task's updates and first and last logged loss, and its last validation by set."""
    trained: dict[str, dict[str, Any]] = {}
    validated: dict[str, dict[str, Line]] = {}
    last_validation = None
    for line in lines:
        row = trained.setdefault(line["subtask"], {"updates": 0})
        if line["split"] != "train":
            if line["update"] != last_validation:  # An earlier one may have had other sets.
                validated, last_validation = {}, line["update"]
            validated.setdefault(line["split"], {})[_subject(line)] = line
        elif line["loss"] is not None:
            if "last" in row:  # A lone line is the mean of all updates, and shows no change.
                row.setdefault("first", row["last"])
            row.update(updates=row["updates"] + line["updates"], last=line["loss"])
    losses = [f"{split} loss" for split in validated or ["valid"]]
    table = [["sub-task", "updates", "first loss", "last loss", *losses]]
    for name, row in sorted(trained.items()):
        valid = [of_set.get(name, {}).get("loss") for of_set in validated.values()] or [None]
        shown = (
            "-" if n is None else f"{n:.3f}" for n in (*map(row.get, ("first", "last")), *valid)
        )
        table.append([name, str(row["updates"]), *shown])
    others = [
        " | ".join([split, name, *(_figure(line, figure) for figure in figures)])
        for split, of_set in validated.items()
        for name, line in of_set.items()
        if (figures := [figure for figure in _shown_at_the_end(line) if figure != "samples"])
    ]
    if any(row["updates"] > 1 and "first" not in row for row in trained.values()):
        others.append(
            "With no first loss, the last is the mean of all updates. "
            "Lower common.log_interval to see it change."
        )
    return "\n".join([*aligned(table), *[""] * bool(others), *map(printable, others)])


def _shown_at_the_end(line: Line) -> list[str]:
    """The table has a sub-task's loss, but not a corpus's."""
    has_own_loss = "corpus" in line and isinstance(line.get("loss"), Real)
    return ["loss"] * has_own_loss + _extra_figures(line)
