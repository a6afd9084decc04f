"""The training loop."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from taskdata.config.groups import RunConfig
from taskdata.criteria.attached import criterion_for
from taskdata.errors import TrainingError
from taskdata.optim.lr_schedulers import LRScheduler
from taskdata.runs.run_folder import METRICS_FILE
from taskdata.training import reporting
from taskdata.training.resume import Checkpointer, Progress
from taskdata.training.step import ONLY_FILLERS, LoaderHalted, Stepper, UpdateResult
from taskdata.training.validator import Validator

logger = logging.getLogger(__name__)

_ADDRESSES_SHOWN = 4


@dataclass
class Trainer:
    cfg: RunConfig
    stepper: Stepper
    schedules: list[LRScheduler]
    last_update: int
    checkpointer: Checkpointer
    progress: Progress
    #: None without validation data.
    validator: Validator | None
    reporter: reporting.Reporter | None

    def run(self) -> bool:
        """Train to the last update, or until asked to stop. Returns whether the run is finished."""
        cfg, progress = self.cfg, self.progress
        bottleneck = reporting.BottleneckWatch(cfg.dataset, self.stepper.ranks.world_size)
        skipped_ranges = cfg.optimization.skipped_ranges
        for to_skip in skipped_ranges:
            progress.warn_if_trained_on(to_skip)
        if progress.validation_due:
            self._validate(is_saved=True)
        while progress.update < self.last_update and not progress.validation_due:
            self.checkpointer.writer.raise_if_failed()
            update = progress.update + 1
            if skipped := [each for each in skipped_ranges if update in each]:
                self._step_over(min(skipped[0][-1], self.last_update))
                continue
            result = self._step(update)
            self._record(result)
            bottleneck.add(result)
            self._check_health(result)
            halt = result.halt if update < self.last_update else None
            ended_epochs = range(result.epoch, result.epoch + result.ends_epoch)
            self._save_and_validate(update, ended_epochs, bool(halt) or result.stop_wanted)
            if result.stop_wanted:
                break
            if halt:
                raise TrainingError(f"{halt} The run is saved after update {update}.")
        return progress.update >= self.last_update and not progress.validation_due

    def _step(self, update: int) -> UpdateResult:
        try:
            return self.stepper.run(update, self.schedules)
        except LoaderHalted as halt:
            # The lost update's forward passes have already moved any running statistics.
            if update == 1 or self.stepper.parallel.has_running_statistics:
                raise
            if not self.checkpointer.is_saved(update - 1):
                self._save(is_stopping=True)
            raise TrainingError(f"{halt} The run is saved after update {update - 1}.") from None

    def _step_over(self, last: int) -> None:
        """What would have been due in these updates is done after them."""
        progress, batches = self.progress, self.checkpointer.batches
        first = progress.update + 1
        logger.warning("optimization.skip_updates: stepping over updates %d to %d", first, last)
        self._log(reporting.take_lines(progress.unlogged))
        self.stepper.prefetcher.rewind()
        before = batches.position
        batches.skip_updates(last - progress.update)
        progress.iterator, after = batches.state_dict(), batches.position
        progress.update, progress.epoch = last, after.epoch if after.updates else after.epoch - 1
        progress.stepped_over.append([first, last])
        self.checkpointer.model.num_updates = last
        if self.reporter:
            self.reporter.advance(progress.epoch, last - first + 1)
        self._save_and_validate(first, range(before.epoch, after.epoch), is_stopping=False)

    def _save_and_validate(self, first: int, ended_epochs: range, is_stopping: bool) -> None:
        """Does whichever has come due in the updates from `first` to the latest."""
        progress, dataset, checkpoint = self.progress, self.cfg.dataset, self.cfg.checkpoint

        def is_due(every_epochs: int, every_updates: int) -> bool:
            by_update = _has_multiple(range(first, progress.update + 1), every_updates)
            is_last = progress.update == self.last_update
            return _has_multiple(ended_epochs, every_epochs) or by_update or is_last

        every = dataset.validate_interval, dataset.validate_interval_updates
        progress.validation_due = bool(self.validator) and is_due(*every)
        # Saved before validating, so that a failure there loses no training.
        every = checkpoint.save_interval, checkpoint.save_interval_updates
        if is_saved := is_stopping or is_due(*every):
            self._save(is_stopping)
        if progress.validation_due and not is_stopping:
            self._validate(is_saved)

    def _record(self, result: UpdateResult) -> None:
        progress = self.progress
        progress.update, progress.epoch = result.update, result.epoch
        progress.iterator = result.iterator_state
        if self.reporter:
            self.reporter.advance(result.epoch)
        if result.skipped:
            self._log([*reporting.take_lines(progress.unlogged), reporting.skipped_line(result)])
            return
        reporting.add_update(progress.unlogged, result)
        if result.update % self.cfg.common.log_interval == 0 or result.update == self.last_update:
            self._log(reporting.take_lines(progress.unlogged))

    def _check_health(self, result: UpdateResult) -> None:
        in_a_row, subtask = self.progress.skipped_in_a_row, result.subtask
        if not result.skipped:
            in_a_row.pop(subtask, None)
            count = result.sums["count"]
            stats = {name: total / count for name, total in result.stat_sums.items()}
            model = self.checkpointer.model
            criterion_for(model, subtask).check_stats(model, result.mode, stats)
            return
        if result.skipped == ONLY_FILLERS:  # dataset.max_errors limits those.
            logger.warning("Update %d (%s) has %s", result.update, subtask, result.skipped)
            return
        in_a_row[subtask] = in_a_row.get(subtask, 0) + 1
        samples = ", ".join(result.suspects[:_ADDRESSES_SHOWN])
        logger.warning(
            "Update %d (%s) has %s, and is skipped. %s lists its samples, among them %s",
            *(result.update, subtask, result.skipped, METRICS_FILE, samples),
        )
        if in_a_row[subtask] >= self.cfg.optimization.max_nonfinite_updates:
            advice = (
                ", or lower optimization.lr" if result.sums["count"] else ": one may be too short"
            )
            raise TrainingError(
                f'{in_a_row[subtask]} updates of "{subtask}" in a row had {result.skipped}, the '
                f"last with {samples}. Check those samples{advice}."
            )

    def _validate(self, is_saved: bool) -> None:
        """If a stop cuts it short, the update is saved with its validation still due."""
        progress = self.progress
        if self.validator is None:
            progress.validation_due = False
        elif (by_set := self.validator.validate()) is not None:
            progress.validation_due = False
            self._log(reporting.validation_lines(by_set, progress.update, progress.epoch))
            progress.keep_if_best(self.validator.deciding(by_set), self.validator.metric)
        if is_saved:
            self.checkpointer.amend(self._with_metrics())
        elif progress.validation_due or progress.best_update == progress.update:
            self._save(is_stopping=progress.validation_due)

    def _save(self, is_stopping: bool) -> None:
        is_last = is_stopping or self.progress.update == self.last_update
        self.checkpointer.save(self._with_metrics(), is_last)

    def _with_metrics(self) -> Progress:
        """The progress, counting the lines that are logged so far."""
        self.progress.metrics_bytes = self.reporter.metrics.size() if self.reporter else 0
        return self.progress

    def _log(self, lines: Iterable[reporting.Line]) -> None:
        for line in lines:
            if self.reporter:
                self.reporter.log(line)


def _has_multiple(numbers: range, of: int) -> bool:
    return bool(of) and (numbers.stop - 1) // of > (numbers.start - 1) // of
