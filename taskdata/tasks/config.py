"""The keys that every task has, and what a task inherits from the rest of the run's config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal

from taskdata.config.groups import CommonConfig, DatasetConfig, StorageConfig
from taskdata.config.parsing import as_dataclasses
from taskdata.config.schema import ComponentConfig, component, setting
from taskdata.corpus.config import Data, DefaultName
from taskdata.corpus.splits.names import VALID
from taskdata.corpus.splits.subsets import names_in
from taskdata.planning.schedule import MAX_RATIO
from taskdata.registry import COLLATORS, CRITERIA, SAMPLERS


@dataclass
class BatchingConfig(ComponentConfig):
    max_tokens: int | None = setting(None, "Overrides dataset.max_tokens.", at_least=1)
    batch_size: int | None = setting(None, "Overrides dataset.batch_size.", at_least=1)
    required_batch_size_multiple: int | None = setting(
        None, "Overrides dataset.required_batch_size_multiple.", at_least=1
    )
    rebuild_batches: bool | None = setting(
        None, "Unless false, other samples share a batch in each pass."
    )


@dataclass
class TaskConfig(BatchingConfig):
    """The keys that every task has. Derive your task's config from it."""

    data: Data = setting(None, "Where the data is.")
    ratio: float | None = setting(
        None, "Passes per epoch, 1 by default. 0 turns it off.", at_least=0, at_most=MAX_RATIO
    )
    echo: int = setting(
        1,
        "Deliver each batch this many times from one read, in training.",
        at_least=1,
        at_most=1000,
    )
    preload: bool | Literal["decoded"] = setting(
        False,
        "Hold each split in memory, once for each node: true as its files, or decoded as pixels "
        "and waveforms.",
    )
    exclude: str | None = setting(None, 'A list of samples to leave out, from "taskdata check".')
    sampler: ComponentConfig | None = component(
        SAMPLERS, None, "What shares a batch: length for samples with sizes, otherwise random."
    )
    collator: ComponentConfig | None = component(
        COLLATORS, None, "What joins the samples of a __getitem__ dataset."
    )
    criterion: ComponentConfig | None = component(
        CRITERIA, None, "Its loss: cross_entropy, ctc, contrastive, or by default the model's own."
    )


def criterion_in(cfg: Any) -> Any:
    """The config of a task's criterion, or None where the loss is the model's own."""
    found = getattr(cfg, "criterion", None)
    is_given = isinstance(found, ComponentConfig) and found._name not in ("model", "taskdata/model")
    return found if is_given else None


@dataclass(frozen=True)
class TaskContext:
    """What a task knows of the rest of its run. It is set after the task's `__init__`."""

    key: str = "task"
    seed: int = CommonConfig.seed
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    #: The run's `storage` group, to pass to `open_storage`.
    storage: StorageConfig = field(default_factory=StorageConfig)
    update_freq: tuple[int, ...] = (1,)
    skip_remainder_batch: bool = False
    #: Its iterators are only asked for their plan, so no sample is preloaded or tried.
    plans_only: bool = False
    #: The model's config, for a task that draws masks with the model's settings. It is None for a
    #: task that was built by hand.
    model: Any = None
    #: For a sub-task, all that are on, by name. None for a task that stands alone.
    subtasks: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def model_draws_masks(self) -> bool:
        """Whether the model masks its input itself."""
        return getattr(self.model, "draws_masks", False)

    @property
    def max_broken_lines(self) -> int | None:
        """How many a dataset may leave out of its files. None unless errors are skipped."""
        return self.dataset.max_errors if self.dataset.on_error == "skip" else None

    def own_split(self, cfg: Any, split: str) -> tuple[Any, str]:
        """Completes a dataset's config with the run's storage settings and split names.

        Call it in `load_dataset`, as `MyDataset(*self.context.own_split(self.cfg, split))`.

        Args:
            cfg: The dataset's config, usually a `FileConfig`. It is not changed.
            split: The split that the run asks for.

        Returns:
            The completed config, and the name that the split has in this dataset's data.
        """
        cfg = cfg if is_dataclass(cfg) else as_dataclasses(cfg, self.key)
        if getattr(cfg, "storage", "") is None:
            cfg = replace(cfg, storage=self.storage)
        if not hasattr(cfg, "train_subset") or not hasattr(cfg, "valid_subset"):
            return cfg, split
        run = self.dataset
        train, valid = cfg.train_subset or run.train_subset, cfg.valid_subset or run.valid_subset
        names, has_share = names_in(valid), getattr(cfg, "valid_fraction", 0)
        # Beside several sets, "valid" is all of them together.
        has_several = max(len(names), len(names_in(run.valid_subset))) > 1
        is_all = split == run.valid_subset or (split == VALID and has_several)
        name = valid if is_all and (has_share or split not in names) else split
        name = train if split == run.train_subset else name
        if not cfg.train_subset and train == DatasetConfig.train_subset:
            train = DefaultName(train)
        return replace(cfg, train_subset=train, valid_subset=valid), name
