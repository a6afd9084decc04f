"""Shows a run to whoever watches it: a bar or plain lines, TensorBoard, and advice."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from taskdata.config.groups import CommonConfig, DatasetConfig
from taskdata.errors import ConfigError, import_extra, summarise
from taskdata.training.metrics import LOOP_FIGURES, Line, MetricsFile
from taskdata.training.step import Outcome

logger = logging.getLogger(__name__)

_NOT_FIGURES = frozenset({"split", "update", "epoch", "subtask"})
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


class Reporter(ExitStack):
    """Only rank 0 has one."""

    def __init__(
        self, cfg: CommonConfig, run_dir: Path, metrics_bytes: int, update: int, last_update: int
    ) -> None:
        super().__init__()
        self.metrics = MetricsFile(run_dir, metrics_bytes)
        self._board = None
        if cfg.tensorboard_logdir:
            # As in metrics.jsonl, what came after the checkpoint is dropped. TensorBoard then hides
            # all later events in the folder, so that is asked for only if this run has logged some.
            purge_step = update + 1 if self.metrics.has_dropped_lines else None
            try:
                writer = summary_writer_class()(cfg.tensorboard_logdir, purge_step=purge_step)
            except OSError as error:
                raise ConfigError(
                    f"{cfg.tensorboard_logdir}: {summarise(error)}. "
                    "Set common.tensorboard_logdir to a writable folder."
                ) from error
            self._board = self.enter_context(writer)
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
            for name, value in line.items():
                if name not in _NOT_FIGURES and isinstance(value, (int, float)):
                    tag = f"{line['split']}/{line['subtask']}/{name}"
                    self._board.add_scalar(tag, value, line["update"])
        if "skipped" in line:
            return  # The trainer warns of these itself.
        if self._bar is not None and line["split"] == "train":
            self._losses[line["subtask"]] = f"{line['loss']:.3f}"
            self._bar.set_postfix(dict(sorted(self._losses.items())), refresh=False)
            if stats := [_figure(line, name) for name in _own_figures(line)]:
                self._stats.set_description_str(" | ".join([line["subtask"], *stats]))
        else:
            logger.info("%s", _as_text(line))


def summary_writer_class() -> Any:
    key = "common.tensorboard_logdir"
    return import_extra("torch.utils.tensorboard", "tensorboard", key, "tensorboard").SummaryWriter


def _as_text(line: Line) -> str:
    own = _own_figures(line)
    names = ["loss", *own, "lr", "samples_per_second", "data_wait"]
    figures = [_figure(line, name) for name in names if isinstance(line.get(name), Real)]
    where = [line["split"], f"update {line['update']}", f"epoch {line['epoch']}", line["subtask"]]
    return " | ".join([*where, *figures])


def _own_figures(line: Line) -> list[str]:
    """The names of the model's stats, or of the evaluator's figures."""
    usual = _NOT_FIGURES | (LOOP_FIGURES if line["split"] == "train" else {"loss"})
    return [name for name, value in line.items() if name not in usual and isinstance(value, Real)]


def _figure(line: Line, name: str) -> str:
    value = line[name]
    return _FORMATS[name].format(value) if name in _FORMATS else f"{name} {float(value):.4g}"


class BottleneckWatch:
    """Says once when training mostly waits for the loader, and what to change."""

    _SETTLING_UPDATES = 3  # Workers are still starting.
    _WINDOW_UPDATES = 20
    _TOO_MUCH = 0.2

    def __init__(self, cfg: DatasetConfig) -> None:
        self._cfg = cfg
        self._seen = 0
        self._seconds = 0.0
        self._waits: Counter[str] = Counter()
        self._warned = False

    def add(self, outcome: Outcome) -> None:
        self._seen += 1
        if self._warned or self._seen <= self._SETTLING_UPDATES:
            return
        self._seconds += outcome.sums["seconds"]
        self._waits.update({outcome.subtask: outcome.sums["data_wait"]})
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
                self._cfg.num_workers,
                processes if self._cfg.worker_type != "process" else "",
            )
        self._seconds, self._waits = 0.0, Counter()


def summary_table(lines: Iterable[Line]) -> str:
    """Each sub-task's updates, its first and last logged loss, and its last validation loss."""
    rows: dict[str, dict[str, Any]] = {}
    for line in lines:
        row = rows.setdefault(line["subtask"], {"updates": 0})
        if line["split"] != "train":
            row["valid"] = line.get("loss")
        elif line["loss"] is not None:
            row.update(updates=row["updates"] + line["updates"], last=line["loss"])
            row.setdefault("first", line["loss"])
    width = max(map(len, ["sub-task", *rows]))
    table = [f"{'sub-task':<{width}}  updates  first loss  last loss  valid loss"]
    for name, row in sorted(rows.items()):
        first, last, valid = (
            "-" if row.get(key) is None else f"{row[key]:.3f}" for key in ("first", "last", "valid")
        )
        table.append(f"{name:<{width}}  {row['updates']:>7}  {first:>10}  {last:>9}  {valid:>10}")
    return "\n".join(table)
