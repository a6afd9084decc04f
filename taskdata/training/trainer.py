"""The training loop."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from taskdata.config.groups import RunConfig
from taskdata.errors import TrainingError
from taskdata.training import metrics
from taskdata.training.optimizer import CosineSchedule
from taskdata.training.reporting import BottleneckWatch, Reporter
from taskdata.training.resume import Progress, RunState
from taskdata.training.step import ONLY_FILLERS, Halted, Outcome, Stepper

logger = logging.getLogger(__name__)

_ADDRESSES_SHOWN = 4


class _Span(NamedTuple):
    """The updates `first` to `last`, the epoch of the first, and that of the one after them."""

    first: int
    last: int
    epoch: int
    next_epoch: int


@dataclass
class Trainer:
    cfg: RunConfig
    stepper: Stepper
    schedules: list[CosineSchedule]
    last_update: int
    state: RunState
    progress: Progress
    #: Gives each sub-task's figures, or None if it was cut short. None without validation data.
    validator: Callable[[], dict[str, dict[str, float]] | None] | None
    reporter: Reporter | None

    def run(self) -> bool:
        """Train to the last update, or until asked to stop. Returns whether the run is finished."""
        cfg, progress = self.cfg, self.progress
        bottleneck = BottleneckWatch(cfg.dataset)
        skipped_ranges = cfg.optimization.skipped_ranges
        for to_skip in skipped_ranges:
            progress.warn_if_made(to_skip)
        if progress.validation_due:
            self._validate(is_saved=True)
        while progress.update < self.last_update and not progress.validation_due:
            update = progress.update + 1
            if skipped := [own for own in skipped_ranges if update in own]:
                self._step_over(min(skipped[0][-1], self.last_update))
                continue
            outcome = self._step(update)
            self._record(outcome)
            bottleneck.add(outcome)
            self._check_health(outcome)

            span = _Span(update, update, outcome.epoch, outcome.epoch + outcome.ends_epoch)
            progress.validation_due = self._is_validation_due(span)
            # Saved before validating, so that a failure there loses no training.
            halt = outcome.halt if update < self.last_update else None
            if is_saved := bool(halt) or outcome.stop_wanted or self._is_save_due(span):
                self.state.save(self._committed())
            if outcome.stop_wanted:
                break
            if halt:
                raise TrainingError(f"{halt} The run is saved after update {update}.")
            if progress.validation_due:
                self._validate(is_saved)
        return progress.update >= self.last_update and not progress.validation_due

    def _step(self, update: int) -> Outcome:
        try:
            return self.stepper.run(update, [schedule(update) for schedule in self.schedules])
        except Halted as halt:
            # The lost update's forward passes have already moved any running statistics.
            if update == 1 or self.stepper.parallel.has_running_statistics:
                raise
            if not self.state.is_saved(self.progress):
                self.state.save(self._committed())
            raise TrainingError(f"{halt} The run is saved after update {update - 1}.") from None

    def _step_over(self, last: int) -> None:
        """What would have been due in these updates is done after them."""
        progress = self.progress
        first, epoch = progress.update + 1, self.stepper.prefetcher.next_epoch
        logger.warning("optimization.skip_updates: stepping over updates %d to %d", first, last)
        self._log(metrics.take_lines(progress.unlogged))
        progress.iterator = self.stepper.prefetcher.step_over(last - progress.update)
        span = _Span(first, last, epoch, self.stepper.prefetcher.next_epoch)
        at_its_start = progress.iterator["updates_in_epoch"] == 0
        progress.update, progress.epoch = last, span.next_epoch - at_its_start
        progress.stepped_over.append([first, last])
        self.state.model.num_updates = last
        if self.reporter:
            self.reporter.advance(progress.epoch, last - first + 1)
        progress.validation_due = self._is_validation_due(span)
        if is_saved := self._is_save_due(span):
            self.state.save(self._committed())
        if progress.validation_due:
            self._validate(is_saved)

    def _is_validation_due(self, span: _Span) -> bool:
        cfg = self.cfg.dataset
        every = cfg.validate_interval, cfg.validate_interval_updates
        return bool(self.validator) and self._is_due(span, *every)

    def _is_save_due(self, span: _Span) -> bool:
        cfg = self.cfg.checkpoint
        return self._is_due(span, cfg.save_interval, cfg.save_interval_updates)

    def _is_due(self, span: _Span, every_epochs: int, every_updates: int) -> bool:
        by_epoch = _has_multiple(span.epoch, span.next_epoch - 1, every_epochs)
        by_update = _has_multiple(span.first, span.last, every_updates)
        return by_epoch or by_update or span.last == self.last_update

    def _record(self, outcome: Outcome) -> None:
        progress = self.progress
        progress.update, progress.epoch = outcome.update, outcome.epoch
        progress.iterator = outcome.iterator_state
        if self.reporter:
            self.reporter.advance(outcome.epoch)
        if outcome.skipped:
            self._log([*metrics.take_lines(progress.unlogged), metrics.skipped_line(outcome)])
            return
        metrics.add_update(progress.unlogged, outcome)
        if outcome.update % self.cfg.common.log_interval == 0 or outcome.update == self.last_update:
            self._log(metrics.take_lines(progress.unlogged))

    def _check_health(self, outcome: Outcome) -> None:
        in_a_row, subtask = self.progress.skipped_in_a_row, outcome.subtask
        if not outcome.skipped:
            in_a_row.pop(subtask, None)
            stats = {
                name: total / outcome.sums["count"] for name, total in outcome.stat_sums.items()
            }
            self.state.model.check_stats(outcome.mode, stats)
            return
        if outcome.skipped == ONLY_FILLERS:  # dataset.max_errors limits those.
            logger.warning("Update %d (%s) has %s", outcome.update, subtask, outcome.skipped)
            return
        in_a_row[subtask] = in_a_row.get(subtask, 0) + 1
        samples = ", ".join(outcome.suspects[:_ADDRESSES_SHOWN])
        logger.warning(
            "Update %d (%s) has %s, and is skipped. %s lists its samples, among them %s",
            *(outcome.update, subtask, outcome.skipped, metrics.METRICS_FILE, samples),
        )
        if in_a_row[subtask] >= self.cfg.optimization.max_nonfinite_updates:
            advice = (
                ", or lower optimization.lr" if outcome.sums["count"] else ": one may be too short"
            )
            raise TrainingError(
                f'{in_a_row[subtask]} updates of "{subtask}" in a row had {outcome.skipped}, the '
                f"last with {samples}. Check those samples{advice}."
            )

    def _validate(self, is_saved: bool) -> None:
        """If a stop cuts it short, the update is saved with its validation still due."""
        progress = self.progress
        figures = self.validator() if self.validator else {}
        if figures is not None:
            progress.validation_due = False
            where = {
                "split": self.cfg.dataset.valid_subset,
                "update": progress.update,
                "epoch": progress.epoch,
            }
            self._log({**where, "subtask": subtask, **own} for subtask, own in figures.items())
            loss = statistics.fmean(
                [own.get("loss", math.nan) for own in figures.values()] or [math.nan]
            )
            if loss < (math.inf if progress.best_loss is None else progress.best_loss):
                progress.best_update, progress.best_loss = progress.update, loss
        if is_saved:
            self.state.amend(self._committed())
        elif progress.validation_due or progress.best_update == progress.update:
            self.state.save(self._committed())

    def _committed(self) -> Progress:
        """The progress, once the lines that it counts are on disk."""
        self.progress.metrics_bytes = self.reporter.metrics.commit() if self.reporter else 0
        return self.progress

    def _log(self, lines: Iterable[metrics.Line]) -> None:
        for line in lines:
            if self.reporter:
                self.reporter.log(line)


def _has_multiple(first: int, last: int, of: int) -> bool:
    return bool(of) and last // of > (first - 1) // of
