"""From a config to a finished run: builds each part, in the order that finds mistakes first."""

from __future__ import annotations

import json
import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from taskdata import keys
from taskdata.config.groups import DatasetConfig, RunConfig
from taskdata.config.schema import build_component
from taskdata.config.secrets import public_yaml
from taskdata.config.typed import checked_object
from taskdata.errors import ConfigError, DataError
from taskdata.evaluation.evaluators import Evaluator
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.planning.state import unpacked
from taskdata.registry import EVALUATORS, MODELS
from taskdata.runs import run_folder
from taskdata.runs.kept_encoders import with_kept_encoders
from taskdata.runs.kept_settings import with_learned_dictionary
from taskdata.runs.preprocessing_files import input_files
from taskdata.runs.ranks import Ranks
from taskdata.runs.starts import start_at
from taskdata.tasks.base import Task
from taskdata.tasks.setup import load_split, load_validation, setup_task
from taskdata.training.failures import joined_ranks
from taskdata.training.metrics import read_metrics
from taskdata.training.optimizer import Optimizer, schedules_for
from taskdata.training.parallel import ParallelModel, seed_with_device
from taskdata.training.prefetcher import DevicePrefetcher
from taskdata.training.reporting import Reporter, summary_table, summary_writer_class
from taskdata.training.resume import RunState
from taskdata.training.run_files import record_launch, refuse_users_files
from taskdata.training.step import Stepper
from taskdata.training.stopping import StopRequest
from taskdata.training.trainer import Trainer
from taskdata.training.validation import Scorer

logger = logging.getLogger(__name__)


def train(node: DictConfig, debug: bool = False) -> bool:
    """Run training on this rank. Returns whether the run is finished, and not just stopped."""
    cfg: RunConfig = checked_object(node)
    _check_run(cfg)
    stop = StopRequest(cfg.optimization.stop_time_hours)
    with joined_ranks(cfg.distributed_training, cfg.common.cpu, _is_sharded(cfg), debug) as ranks:
        return _run(node, cfg, ranks, stop)


def _run(node: DictConfig, cfg: RunConfig, ranks: Ranks, stop: StopRequest) -> bool:
    run_dir = Path(cfg.checkpoint.save_dir).expanduser()
    with ExitStack() as stack:
        ranks.on_first(lambda: refuse_users_files(run_dir))
        task = setup_task(with_learned_dictionary(node, run_dir))
        trainer = _build_trainer(cfg, task, run_dir, ranks, stop, stack)
        start = None
        if trainer.progress.update < trainer.last_update:
            start = start_at(trainer.state.batches, trainer.progress.update, trainer.last_update)
        ranks.on_first(lambda: record_launch(run_dir, start, public_yaml(node)))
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
            print(f"\n{summary_table(read_metrics(run_dir))}", flush=True)
    return finished


def _build_trainer(
    cfg: RunConfig, task: Task, run_dir: Path, ranks: Ranks, stop: StopRequest, stack: ExitStack
) -> Trainer:
    seed = cfg.common.seed
    batches = stack.enter_context(open_split(task, cfg.dataset.train_subset, ranks, False))
    valid_batches = _open_validation(task, cfg.dataset, ranks)
    evaluator, fit_batches = build_component(EVALUATORS, cfg.evaluator), None
    if valid_batches is not None:
        stack.enter_context(valid_batches)
        fit_batches = open_fit_split(task, evaluator, ranks, stack)
    iterators = [own for own in (batches, valid_batches, fit_batches) if own is not None]
    batches.watch_skipping(partial(run_folder.record_skipped, run_dir, ranks.rank), *iterators)
    ranks.wait_for_all()
    cls = MODELS.buildable(str(cfg.model._name))
    seed_with_device(keys.derive(seed, "weights"), ranks.device)
    model = cls(with_kept_encoders(cls.config_for(cfg.model, task), cfg.model, run_dir, ranks))
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if cfg.common.torch_compile:
        for unit in model.compile_units():
            unit.compile(dynamic=True)  # Token budgets give each batch a shape of its own.
    parallel = ParallelModel(model, ranks, _is_sharded(cfg), cfg.common.bf16)
    optimizer = Optimizer(model, cfg.optimizer, ranks.device)

    ranks.on_first(lambda: stack.enter_context(run_folder.claimed(run_dir)))
    inputs = input_files(task, cfg.dataset.train_subset)
    state = RunState(cfg.checkpoint, run_dir, model, optimizer, batches, ranks, inputs)
    progress = state.restore()
    last_update = batches.last_update(cfg.optimization, progress.update)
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
        reporter = Reporter(
            cfg.common, run_dir, progress.metrics_bytes, progress.update, last_update
        )
        stack.enter_context(reporter)
    prefetcher = DevicePrefetcher(batches, batches.endless(), ranks.device, model.host_inputs)
    clip_norm = cfg.optimization.clip_norm
    stepper = Stepper(
        parallel, optimizer, prefetcher, ranks, stop, batches.addresses, seed, clip_norm
    )
    validator = None
    if valid_batches is not None:
        # Unpacked, since runs have the digest of that form on record.
        valid_state = unpacked(valid_batches.state_dict())
        progress.validate_on(keys.digest(json.dumps(valid_state, sort_keys=True)))
        progress.compare_digests(valid_batches.digests)
        scorer = Scorer(task, parallel, evaluator, ranks, seed, valid_batches, fit_batches, stop)
        validator = partial(scorer.validate, run_dir)
    schedules = schedules_for(cfg, last_update)
    return Trainer(cfg, stepper, schedules, last_update, state, progress, validator, reporter)


def _check_run(cfg: RunConfig) -> None:
    own = getattr(cfg.task, "update_freq", None)
    if own is not None and own != cfg.optimization.update_freq:
        raise ConfigError(
            f"task.update_freq is {own}, but optimization.update_freq is "
            f"{cfg.optimization.update_freq}. They must agree: leave task.update_freq out."
        )
    if cfg.dataset.valid_subset == "train" and not cfg.dataset.disable_validation:
        raise ConfigError(
            'dataset.valid_subset is "train", whose lines in metrics.jsonl are the training '
            "loss. Name another split, or hold one out with valid_fraction."
        )
    if cfg.common.tensorboard_logdir:
        summary_writer_class()


def _is_sharded(cfg: RunConfig) -> bool:
    return cfg.distributed_training.ddp_backend == "fully_sharded"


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


def _open_validation(
    task: Task, cfg: DatasetConfig, ranks: Ranks
) -> GroupedEpochBatchIterator | None:
    if cfg.disable_validation:
        return None
    if reason := load_validation(task):
        logger.warning("Training without validation. %s", reason)
        return None
    return open_split(task, cfg.valid_subset, ranks, evaluation=True)
