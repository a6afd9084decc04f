"""The groups of a run's config. Components declare their own keys beside their classes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from taskdata.config.schema import ComponentConfig, component, setting
from taskdata.errors import ConfigError
from taskdata.optim.optimizers import OptimizerConfig
from taskdata.optim.parameter_groups import ParameterGroup, parameter_groups
from taskdata.registry import EVALUATORS, LR_SCHEDULERS, MODELS, OPTIMIZERS, TASKS

MAX_UPDATE_FREQ = 1 << 16
WorkerType = Literal["auto", "thread", "process"]


@dataclass
class CommonConfig:
    seed: int = setting(1, "Decides every shuffle, crop, mask and weight.", at_least=0)
    log_interval: int = setting(10, "Log each sub-task every this many updates.", at_least=1)
    cpu: bool = setting(False, "Train on the CPU even where there is a GPU.")
    bf16: bool = setting(False, "Compute in bfloat16. Weights and the teacher stay float32.")
    torch_compile: bool = setting(False, "Compile the transformer's blocks, but for attention.")
    no_progress_bar: bool = setting(False, "Print plain lines on a terminal too.")
    tensorboard_logdir: str | None = setting(
        None, "Also log to TensorBoard in this folder. Needs the tensorboard extra."
    )
    wandb_project: str | None = setting(
        None, "Also log to this project of Weights & Biases. Needs the wandb extra."
    )


@dataclass
class DatasetConfig:
    max_tokens: int | None = setting(
        None, "Most tokens or audio samples in a batch, padding counted.", at_least=1
    )
    batch_size: int | None = setting(None, "Most samples in a batch.", at_least=1)
    required_batch_size_multiple: int = setting(
        1, "Batches with at least this many samples have a multiple of it.", at_least=1
    )
    ignore_invalid_inputs: bool = setting(
        False, "Leave out samples over max_tokens, and log how many, instead of stopping."
    )
    num_workers: int | None = setting(
        None,
        "Loading workers per rank. By default its share of the job's cores, up to 16. 0 loads in "
        "the caller.",
        at_least=0,
    )
    worker_type: WorkerType = setting(
        "auto", "auto goes by what each dataset declares. The batches are the same with any."
    )
    data_buffer_size: int = setting(
        0, "Most batches loaded ahead. 0 means two per worker.", at_least=0
    )
    on_error: Literal["raise", "skip"] = setting(
        "raise", "A broken sample stops the run and is named, or is left out of its batch."
    )
    max_errors: int = setting(
        100, "With skip, stop when a rank has met more broken samples since its launch.", at_least=0
    )
    updates_per_epoch: int | None = setting(
        None, "Make an epoch this many updates. The data goes on across epochs.", at_least=1
    )
    train_subset: str = setting("train", "The split to train on.")
    valid_subset: str = setting(
        "valid", 'The split to validate on. "a,b" reports each, and a picks the best.'
    )
    disable_validation: bool = setting(False, "Never validate.")
    validate_interval: int = setting(
        1, "Validate every this many epochs, and at the end. 0 turns the first off.", at_least=0
    )
    validate_interval_updates: int = setting(
        0, "Also validate every this many updates. 0 is off.", at_least=0
    )


@dataclass
class DiskCacheConfig:
    dir: str = setting("", "A folder on this node's own disk. Its ranks share it.")
    max_size: str = setting("100GB", "The most that it holds, such as 500MB, 200GB or 1TiB.")

    @property
    def max_bytes(self) -> int:
        size = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGTP])(I?))?B?", self.max_size.strip().upper())
        if size is None or not float(size[1]):
            raise ConfigError(f'max_size "{self.max_size}" is not a size. Write, say, 200GB.')
        power = " KMGTP".index(size[2] or " ")
        return int(float(size[1]) * (1024 if size[3] else 1000) ** power)

    def check(self) -> None:
        if not self.dir or "://" in self.dir:
            raise ConfigError("dir must name a folder on this node's own disk.")
        self.max_bytes  # noqa: B018


@dataclass
class MemcachedConfig:
    servers: list[str] = setting([], "Each as HOST:PORT. Needs the memcached extra.")

    def check(self) -> None:
        if not self.servers:
            raise ConfigError('servers is empty. Name one or more, as ["127.0.0.1:11211"].')
        for server in self.servers:
            if not re.fullmatch(r"(\[[\w:.]+\]|[\w.-]+)(:\d{1,5})?|(unix:)?/.+", server):
                raise ConfigError(f'servers: "{server}" is not HOST:PORT or the path of a socket.')


@dataclass
class StorageConfig:
    options: dict[str, dict[str, Any]] = setting(
        {}, "Handed to each scheme's backend, as {s3: {endpoint_url: ...}}."
    )
    timeout: float = setting(30.0, "Seconds to wait for an answer, or for more of one.", above=0)
    retries: int = setting(
        8, "Further tries of a request, after pauses that double from 0.1 s.", at_least=0
    )
    concurrency: int = setting(
        64, "Most requests that a process has open to one server.", at_least=1
    )
    disk_cache: DiskCacheConfig | None = setting(None, "Keep samples on this node's disk.")
    memcached: MemcachedConfig | None = setting(None, "Keep samples in memcached.")


@dataclass
class OptimizationConfig:
    max_update: int = setting(
        0, "Stop after this many updates. With this and max_epoch both 0, after 1000.", at_least=0
    )
    max_epoch: int = setting(0, "Stop after this many epochs. 0 is off.", at_least=0)
    update_freq: list[int] = setting(
        [1],
        "Batches per rank in an update: one entry per epoch, the last repeating.",
        at_least=1,
        at_most=MAX_UPDATE_FREQ,
    )
    lr: list[float] = setting([0.0005], "The peak learning rate.", at_least=0)
    clip_norm: float = setting(1.0, "Clip the gradient to this norm. 0 is off.", at_least=0)
    freeze_finetune_updates: int = setting(
        0, "In the first this many updates, only the criteria's heads learn.", at_least=0
    )
    skip_remainder_batch: bool = setting(
        False, "Drop a sub-task's last, incomplete update instead of completing it with fillers."
    )
    stop_time_hours: float = setting(
        0.0, "Save and exit this long after each launch. 0 is off.", at_least=0
    )
    skip_updates: list[str] = setting(
        [], "Step over these updates and their data, as [1200-1250, 3000]. Later ones keep theirs."
    )
    max_nonfinite_updates: int = setting(
        5, "Stop when this many updates of a sub-task in a row are skipped, as for NaN.", at_least=1
    )

    @property
    def skipped_ranges(self) -> list[range]:
        """In order, with those that touch joined."""
        ranges: list[range] = []
        for new in sorted(map(_range_of_updates, self.skip_updates), key=lambda r: r.start):
            if ranges and new.start <= ranges[-1].stop:
                ranges[-1] = range(ranges[-1].start, max(ranges[-1].stop, new.stop))
            else:
                ranges.append(new)
        return ranges

    def check(self) -> None:
        self.skipped_ranges  # noqa: B018
        if not self.update_freq:
            raise ConfigError("update_freq is empty. Give at least one entry, such as [1].")
        if len(self.lr) != 1:
            raise ConfigError("lr takes one value, the peak of the schedule, such as [0.0005].")


def _range_of_updates(text: str) -> range:
    found = re.fullmatch(r"(\d{1,18})(?: *- *(\d{1,18}))?", str(text).strip())
    if found is None or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise ConfigError(
            f'skip_updates has "{text}". Give updates from 1 on, or ranges as FIRST-LAST, such as '
            "[1200-1250, 3000]."
        )
    return range(int(found[1]), int(found[2] or found[1]) + 1)


@dataclass
class CheckpointConfig:
    save_dir: str = setting("checkpoints", "The run's folder. A run goes on from what it holds.")
    save_interval: int = setting(
        1, "Save every this many epochs, and at the end. 0 turns the first off.", at_least=0
    )
    save_interval_updates: int = setting(
        1000, "Also save every this many updates. 0 is off.", at_least=0
    )
    keep_interval_updates: int = setting(
        3, "Keep this many of the latest checkpoints, and the best. -1 keeps all.", at_least=-1
    )
    write_checkpoints_asynchronously: bool = setting(
        True, "Train on while a copy in host memory is written, wherever that copy fits."
    )
    best_checkpoint_metric: str = setting(
        "auto", "The figure that picks the best, or SUBTASK/FIGURE. auto is the evaluator's main."
    )
    maximize_best_checkpoint_metric: bool | None = setting(
        None, "Higher is better. By default as the figure's evaluator says."
    )
    reset_dataloader: bool = setting(False, "On resuming, start the data from epoch 1, once.")
    reset_optimizer: bool = setting(False, "On resuming, forget the optimizer's state, once.")
    finetune_from_model: str | None = setting(
        None, "Start a new run from the weights of this run, checkpoint or fairseq .pt file."
    )

    def check(self) -> None:
        if not self.save_dir:
            raise ConfigError("save_dir is empty. Name a folder.")
        if "://" in self.save_dir:
            raise ConfigError("save_dir must be a path, not a URL. Use a mounted file system.")
        if self.keep_interval_updates == 0:
            raise ConfigError("keep_interval_updates=0 would keep none. Give 1 or more, or -1.")


@dataclass
class DistributedTrainingConfig:
    ddp_backend: Literal["pytorch_ddp", "fully_sharded"] = setting(
        "pytorch_ddp", "A whole model on each rank (DDP), or a shard of it (FSDP2)."
    )
    heartbeat_timeout: float = setting(
        60.0, "Seconds without a sign of life after which a rank counts as lost.", at_least=2
    )
    distributed_timeout: float = setting(
        1800.0, "Seconds to wait for another rank before giving up.", above=0
    )


@dataclass
class ModelConfig(ComponentConfig):
    #: The model masks its input itself, so text tasks do not apply BERT's masks.
    draws_masks: ClassVar[bool] = False
    #: Its keys that a key of the same name in `modalities.MODE` overrides.
    shared_keys: ClassVar[tuple[str, ...]] = ()


@dataclass
class RunConfig:
    common: CommonConfig = setting(CommonConfig, "Seed, device and logging.")
    task: ComponentConfig = component(TASKS, ComponentConfig, "What to load.")
    dataset: DatasetConfig = setting(DatasetConfig, "Batch limits, workers and splits.")
    storage: StorageConfig = setting(StorageConfig, "Remote stores and caches.")
    optimization: OptimizationConfig = setting(OptimizationConfig, "Updates and their size.")
    optimizer: OptimizerConfig = component(OPTIMIZERS, OptimizerConfig, "The optimizer.", "adam")
    lr_scheduler: ComponentConfig = component(
        LR_SCHEDULERS, ComponentConfig, "The learning rate over time.", "cosine"
    )
    checkpoint: CheckpointConfig = setting(CheckpointConfig, "Where and when to save.")
    distributed_training: DistributedTrainingConfig = setting(
        DistributedTrainingConfig, "How ranks share the model. torchrun says how many there are."
    )
    evaluator: ComponentConfig = component(
        EVALUATORS, ComponentConfig, "What turns a split's results into figures.", "loss"
    )
    model: ComponentConfig = component(MODELS, ComponentConfig, "What to train.")
    #: The `TypedTree` that it was made of, whose interpolations are still as they were written.
    written: Any = field(default=None, repr=False, compare=False, metadata={"is_key": False})

    def parameter_groups(self) -> list[ParameterGroup]:
        return parameter_groups(self.optimizer, self.lr_scheduler, self.optimization.lr[0])

    def check(self) -> None:
        self.parameter_groups()
