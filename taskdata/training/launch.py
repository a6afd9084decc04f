"""From a config to a finished run: builds each part, in the order that finds mistakes first."""

from __future__ import annotations

import itertools
import logging
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from taskdata import keys
from taskdata.config.groups import RunConfig
from taskdata.config.saved import public_yaml
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError
from taskdata.models.base import seed_with_device
from taskdata.registry import EVALUATORS, MODELS
from taskdata.runs import checkpoints, run_folder
from taskdata.runs.checkpoint_writer import CheckpointWriter
from taskdata.runs.preprocessing import input_files
from taskdata.runs.run_folder import STARTS, record_launch, start_at, start_records
from taskdata.runs.saved_run import with_learned_dictionary
from taskdata.system.files import head_of, in_the_way, is_replaceable
from taskdata.system.ranks import Ranks
from taskdata.tasks.base import Task
from taskdata.tasks.setup import load_validation, setup_task, validation_sets
from taskdata.training import reporting
from taskdata.training.optimizer import ModelOptimizer, freeze_groups, schedules_for
from taskdata.training.parallel import ParallelModel
from taskdata.training.prefetcher import DevicePrefetcher
from taskdata.training.resume import Checkpointer, add_criteria, with_kept_encoders
from taskdata.training.step import Stepper
from taskdata.training.stopping import StopRequest, joined_ranks
from taskdata.training.trainer import Trainer
from taskdata.training.validation import Scorer, open_fit_split, open_split
from taskdata.training.validator import Validator

logger = logging.getLogger(__name__)

_NO_CONTENT = rb"\Z"
#: How the files of a run start. A kill can cut a first line short, and a power cut leave zeros.
_FILE_STARTS = {
    run_folder.METRICS_FILE: rb"\0|[^\n]*\Z|" + reporting.LINE_START,
    run_folder.SKIPPED_FILE: rb'\0|[^\n]*\Z|\{"subtask": ',
    run_folder.FINISHED_FILE: _NO_CONTENT,
}


def train(cfg: RunConfig, debug: bool = False) -> bool:
    """Run training on this rank. Returns whether the run is finished, and not just stopped."""
    _check_run(cfg)
    stop = StopRequest(cfg.optimization.stop_time_hours)
    with joined_ranks(cfg.distributed_training, cfg.common.cpu, _is_sharded(cfg), debug) as ranks:
        return _run(cfg, ranks, stop)


def _run(cfg: RunConfig, ranks: Ranks, stop: StopRequest) -> bool:
    run_dir = Path(cfg.checkpoint.save_dir).expanduser()
    config_yaml = public_yaml(cfg)  # Before a plugin can change any of it.
    with ExitStack() as stack:
        ranks.on_first(lambda: _refuse_users_files(run_dir))
        task = setup_task(with_learned_dictionary(cfg, run_dir))
        trainer = _build_trainer(cfg, config_yaml, task, run_dir, ranks, stop, stack)
        update, last_update = trainer.progress.update, trainer.last_update
        batches = trainer.checkpointer.batches
        start = start_at(batches, update, last_update) if update < last_update else None
        ranks.on_first(lambda: record_launch(run_dir, start, config_yaml))
        with trainer.checkpointer.writer:
            finished, update = trainer.run(), trainer.progress.update
        if trainer.reporter:
            trainer.reporter.close()
        reason = next(filter(None, ranks.gather(stop.reason)), None)
        if not finished:
            logger.info(
                "Stopped by %s after update %d. Run the same command to go on.", reason, update
            )
        elif ranks.is_first:
            run_folder.record_finish(run_dir)
            logger.info("Finished after update %d. The run is in %s", update, run_dir)
            print(f"\n{reporting.summary_table(reporting.read_metrics(run_dir))}", flush=True)
            if trainer.validator and (best := trainer.progress.best_update):
                metric = trainer.validator.metric
                value = metric.value(trainer.progress.best)
                print(f"\ncheckpoint_best is update {best}, with {metric}: {value:.4g}", flush=True)
    return finished


def _build_trainer(
    cfg: RunConfig,
    config_yaml: str,
    task: Task,
    run_dir: Path,
    ranks: Ranks,
    stop: StopRequest,
    stack: ExitStack,
) -> Trainer:
    seed, wanted = cfg.common.seed, validation_sets(task)
    if any("train" in names for names in wanted.values()):
        raise ConfigError(
            'dataset.valid_subset is "train", or a valid_subset lists it, and its lines in '
            "metrics.jsonl are the training loss. Name another split, or hold one out with "
            "valid_fraction."
        )
    evaluator = build_component(EVALUATORS, cfg.evaluator)
    batches = stack.enter_context(open_split(task, cfg.dataset.train_subset, ranks, False))
    if reason := load_validation(task):
        logger.warning("Training without validation. %s", reason)
    sets = {
        name: stack.enter_context(open_split(task, name, ranks, True))
        for name in dict.fromkeys(itertools.chain(*wanted.values()))
        if name in task.datasets
    }
    first_sets = {
        subtask: first
        for subtask, (first, *_) in wanted.items()
        if first in sets and subtask in sets[first].datasets
    }
    fit_batches = open_fit_split(task, evaluator, ranks, stack) if sets else None
    ranks.wait_for_all()
    cls = MODELS.buildable(str(cfg.model._name))
    seed_with_device(keys.derive(seed, "weights"), ranks.device)
    model = cls(with_kept_encoders(cls, cls.config_for(cfg.model, task), cfg.model, run_dir, ranks))
    add_criteria(model, task, cfg.checkpoint, run_dir, ranks)
    groups = freeze_groups(model, cfg)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if cfg.common.torch_compile:
        for unit in model.compile_units():
            unit.compile(dynamic=True)  # Token budgets give each batch a shape of its own.
    parallel = ParallelModel(model, ranks, _is_sharded(cfg), cfg.common.bf16)
    optimizer = ModelOptimizer(model, cfg, groups)

    ranks.on_first(lambda: stack.enter_context(run_folder.claimed(run_dir)))
    inputs = input_files(task, cfg.dataset.train_subset)
    timeout = cfg.distributed_training.distributed_timeout
    writer = CheckpointWriter(ranks, cfg.checkpoint.keep_interval_updates, timeout)
    checkpointer = Checkpointer(
        cfg.checkpoint, run_dir, model, optimizer, batches, ranks, writer, inputs
    )
    progress = checkpointer.restore()
    iterators = [each for each in (*sets.values(), fit_batches) if each is not None]
    batches.watch_skipping(partial(run_folder.record_skipped, run_dir, ranks.rank), *iterators)
    last_update = batches.last_update(cfg.optimization, progress.update)
    validator = None
    if sets:
        scorer = Scorer(task, parallel, evaluator, ranks, seed, fit_batches, stop)
        validator = Validator(scorer, run_dir, sets, first_sets)
        validator.prepare(cfg.checkpoint, progress)
    stop.catch_signals()
    for line in batches.describe_epoch():
        logger.info("%s", line)
    if progress.update < last_update:
        logger.info(
            "Training %s (%s weights) on %d x %s, to update %d",
            *(cfg.model._name, f"{trained:,}", ranks.world_size, ranks.device.type, last_update),
        )
    else:
        logger.info("No update is left. Raise optimization.max_update or max_epoch to train on")

    reporter = None
    if ranks.is_first:
        reporter = stack.enter_context(
            reporting.Reporter(cfg.common, run_dir, progress, last_update, config_yaml)
        )
    prefetcher = DevicePrefetcher(batches, batches.endless(), ranks.device, model)
    stepper = Stepper(
        parallel, optimizer, prefetcher, ranks, stop, seed, cfg.optimization.clip_norm
    )
    schedules = schedules_for(cfg, last_update)
    return Trainer(
        cfg, stepper, schedules, last_update, checkpointer, progress, validator, reporter
    )


def _check_run(cfg: RunConfig) -> None:
    update_freq = getattr(cfg.task, "update_freq", None)
    if update_freq is not None and update_freq != cfg.optimization.update_freq:
        raise ConfigError(
            f"task.update_freq is {update_freq}, but optimization.update_freq is "
            f"{cfg.optimization.update_freq}. They must agree: leave task.update_freq out."
        )
    reporting.require_extras(cfg.common)


def _is_sharded(cfg: RunConfig) -> bool:
    return cfg.distributed_training.ddp_backend == "fully_sharded"


def _refuse_users_files(run_dir: Path) -> None:
    """Before anything is written. A folder may hold any files but those with a run's names."""
    if not run_dir.is_dir() or not os.access(run_dir, os.R_OK | os.X_OK):
        return  # Claiming it says what is wrong.
    saved, starts = checkpoints.list_checkpoints(run_dir), _FILE_STARTS
    taken: list[Path] = []
    if not start_records(run_dir) and not any(map(checkpoints.written_files, saved)):
        starts = dict.fromkeys([run_folder.CONFIG_FILE, *starts], _NO_CONTENT)
        taken += filter(os.path.lexists, [run_dir / checkpoints.BEST_LINK])
        taken += filter(head_of, [run_dir / run_folder.LOCK_FILE])
        taken += run_dir.glob(f"{STARTS}/[0-9]*.json")
    others = [run_dir / n for n, start in starts.items() if not is_replaceable(run_dir / n, start)]
    for path in others + taken:
        raise in_the_way(path, "checkpoint.save_dir")
