"""Runs a model over a split and scores it, with the same results for any number of ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from taskdata import keys
from taskdata.criteria.attached import criterion_for
from taskdata.errors import DataError, PluginError
from taskdata.evaluation import scoring
from taskdata.evaluation.dump import BatchResults, ResultDump
from taskdata.evaluation.evaluators import Evaluator
from taskdata.evaluation.merge import merge_results, require_room
from taskdata.evaluation.results import FIT, METRICS, Results, clear_ranks, require_ours, writing_in
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.models.base import Loss
from taskdata.models.next_tokens import next_token_subtasks
from taskdata.system.progress import progress_bar
from taskdata.system.ranks import Ranks
from taskdata.tasks.base import Task
from taskdata.tasks.setup import load_split
from taskdata.training.parallel import ParallelModel
from taskdata.training.prefetcher import DevicePrefetcher, StagedBatch
from taskdata.training.stopping import StopRequest

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_BATCHES_BETWEEN_STOP_CHECKS = 16


def open_split(task: Task, split: str, ranks: Ranks, evaluation: bool) -> GroupedEpochBatchIterator:
    if split not in task.datasets and evaluation:
        task.load_dataset(split)
    elif split not in task.datasets:
        load_split(task, split)
    batches = task.get_batch_iterator(
        task.dataset(split), num_shards=ranks.world_size, shard_id=ranks.rank, evaluation=evaluation
    )
    batches.try_loading()
    return batches


def open_fit_split(
    task: Task, evaluator: Evaluator, ranks: Ranks, stack: ExitStack
) -> GroupedEpochBatchIterator | None:
    if not evaluator.fit_split:
        return None
    try:
        return stack.enter_context(open_split(task, evaluator.fit_split, ranks, evaluation=True))
    except FileNotFoundError as error:
        raise DataError(f"evaluator.fit_split: {error}") from error


def is_probe(evaluator: Evaluator) -> bool:
    """Whether it is fitted on features and labels alone, which cost a fraction of the loss."""
    return bool(evaluator.fit_split) and set(evaluator.needs) <= {"label", "features"}


class Stopped(Exception):
    """Raised on all ranks at once."""


@dataclass
class Scorer:
    task: Task
    parallel: ParallelModel
    evaluator: Evaluator
    ranks: Ranks
    seed: int
    #: Those of the evaluator's `fit_split`, if it has one.
    fit_batches: GroupedEpochBatchIterator | None = None
    stop: StopRequest | None = None
    #: Dump features even if the evaluator needs none.
    wants_features: bool = False
    shows_progress: bool = False
    #: Sub-tasks whose loss is not to be computed.
    without_loss: Collection[str] = ()

    def __post_init__(self) -> None:
        model, subtasks = self.parallel.model, self.task.subtask_names()
        self._names = {name: criterion_for(model, name).evaluator for name in subtasks}
        for name in next_token_subtasks(self.task).intersection(subtasks):
            self._names[name] = "perplexity"
        self._of_criteria = scoring.criteria_evaluators(self._names)
        used = self.evaluator, *filter(None, self._of_criteria.values())
        self._dumps_features = self.wants_features or any("features" in e.needs for e in used)

    def try_out(self, batches: GroupedEpochBatchIterator) -> dict[str, Results]:
        """The results of each sub-task's first batch. All ranks call it."""
        self.parallel.model.eval()
        with self.keeping_buffers():
            trial = {name: self._first(batches, name, True) for name in batches.datasets}
            if (fit := self.fit_batches) is not None:
                for name in (name for name in trial if name in fit.datasets):
                    trial[name].fit = self._first(fit, name, not is_probe(self.evaluator))
        return trial

    def assign(self, *trials: Mapping[str, Results]) -> dict[str, list[Evaluator]]:
        """Each sub-task's evaluators. Raises if what they need is not in these results."""
        given: dict[str, set[str]] = {}
        for name, results in (each for trial in trials for each in trial.items()):
            given[name] = (found := scoring.keys_in(results)) & given.get(name, found)
        assigned = scoring.assign_evaluators(self.evaluator, self._of_criteria, given)
        for results in (each for trial in trials for each in trial.values()):
            scoring.require_fit_needs(self.evaluator, results)
        for name in (name for name in assigned if self.evaluator not in assigned[name]):
            lacking = min(set(self.evaluator.needs) - given[name])
            logger.warning('The evaluator passes over "%s", which gives no %s', name, lacking)
        return assigned

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """For work that no run of this config would do at this update, whatever its restarts."""
        model = self.parallel.model
        buffers = model.buffers() if self.parallel.has_running_statistics else ()
        values = {buffer: buffer.to("cpu", copy=True) for buffer in buffers}
        yield
        for buffer, value in values.items():
            buffer.copy_(value)

    def require_room(self, batches: GroupedEpochBatchIterator, folder: Path) -> None:
        """Found out before the long work, and before an earlier evaluation is touched."""
        with writing_in(folder):
            require_ours(folder / METRICS)
            for each in [folder] if self.fit_batches is None else [folder, folder / FIT]:
                require_room(each, batches.datasets if self._dumps_features else ())

    def score(
        self,
        batches: GroupedEpochBatchIterator,
        folder: Path,
        about: Mapping[str, Any],
        fitted_in: Path | None = None,
    ) -> scoring.Figures:
        """All ranks dump. The first then merges and evaluates, and all get the figures.

        `fitted_in` is a folder that this model has just been scored in, whose fit split is taken.
        """
        self.parallel.model.eval()
        about, fit = {**about, scoring.OF_CRITERIA: self._names}, self.fit_batches
        self._dump(folder, batches, about, wants_loss=True)
        if fit is not None and fitted_in is None:
            fit_about = {**about, "split": self.evaluator.fit_split}
            self._dump(folder / FIT, fit, fit_about, not is_probe(self.evaluator))

        def merge_and_evaluate() -> scoring.Figures:
            merge_results(folder)
            if fit is not None and fitted_in is not None:
                with writing_in(folder):
                    (fitted_in / FIT).rename(folder / FIT)
            elif fit is not None:
                merge_results(folder / FIT)
            return scoring.evaluate_results(folder, self.evaluator)

        return self.on_first(merge_and_evaluate)

    def on_first(self, work: Callable[[], _Value]) -> _Value:
        """As `Ranks.on_first`, for work that may take any time."""
        self.ranks.wait_for_all()
        value = work() if self.ranks.is_first else None
        self.ranks.wait_for_all()
        return cast(_Value, self.ranks.gather(value)[0])

    @torch.no_grad()
    def _first(self, batches: GroupedEpochBatchIterator, subtask: str, wants_loss: bool) -> Results:
        with batches.only(subtask) as own:
            staged = next(DevicePrefetcher(own, iter(own), self.ranks.device, self.parallel.model))
            return BatchResults(own, staged.batch, self._results(staged, wants_loss))

    @torch.no_grad()
    def _dump(
        self, folder: Path, batches: GroupedEpochBatchIterator, about: Any, wants_loss: bool
    ) -> None:
        ranks, model = self.ranks, self.parallel.model
        ranks.wait_for_all()
        ranks.on_first(lambda: clear_ranks(folder))
        prefetcher = DevicePrefetcher(batches, iter(batches), ranks.device, model)
        hidden = not (self.shows_progress and ranks.is_first)
        title = f"evaluating {about.get('split')}"
        bar = progress_bar(title, len(batches), "batch", prefetcher, hidden=hidden)
        with ResultDump(folder, batches, about) as dump, bar:
            for number, staged in enumerate(bar, 1):
                # Fillers run too: under FSDP, each rank holds a part of every weight.
                results = self._results(staged, wants_loss)
                prefetcher.stage_next()
                dump.add(staged.batch, results)
                is_due = number % _BATCHES_BETWEEN_STOP_CHECKS == 0
                if is_due and self.stop and any(ranks.gather(self.stop.reason)):
                    raise Stopped

    def _results(self, staged: StagedBatch, wants_loss: bool) -> Mapping[str, Any]:
        batch, model = staged.on_device, self.parallel.model
        # Which samples share a batch does not depend on the ranks, so neither do these masks.
        key = keys.derive(self.seed, "valid", batch["subtask"], int(staged.batch["id"][0]))
        results: dict[str, Any] = {}
        if wants_loss and batch["subtask"] not in self.without_loss:
            results = _by_sample(self.parallel.loss(batch, key), len(batch["id"]))

        def completed() -> Any:
            features = model.sample_features(batch["net_input"]) if self._dumps_features else None
            if features is not None:
                results["features"] = features
            return self.task.sample_results(model, batch, results)

        chosen = self.parallel.compute(completed, key)
        if not isinstance(chosen, Mapping):
            raise PluginError(f"sample_results returned a {type(chosen).__name__}. Return a dict.")
        if self.wants_features and "features" not in chosen:
            raise PluginError("The model gives no features. It needs a method extract_features.")
        return chosen


def _by_sample(loss: Loss, samples: int) -> dict[str, Any]:
    """Where a model does not tell its samples apart, each has the figures of its batch."""
    given = dict(loss.by_sample)
    if "total" in given and len(given["total"]) != samples:
        given = {}  # As where the collator "passthrough" makes many rows of one sample.
    results: dict[str, Any]
    if given.keys() >= {"total", "count"}:
        totals, counts = given.pop("total"), given.pop("count")
        results = {"loss": totals.double() / counts, "count": counts}
    else:
        mean, share = loss.total.double() / loss.count, float(loss.count) / samples
        results = {"loss": [float(mean)] * samples, "count": [share] * samples}
        results["loss_is_of_batch"] = [True] * samples
    if loss.stats:
        results["stats"] = {name: [float(stat)] * samples for name, stat in loss.stats.items()}
    return {**results, **given}
