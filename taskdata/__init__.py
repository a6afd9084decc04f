"""Exact, resumable batches for pretraining one model on speech, images and text."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from taskdata import errors as _errors
from taskdata.config.load import load_config
from taskdata.config.schema import setting
from taskdata.corpus.config import FileConfig
from taskdata.corpus.file_cells import Reference
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.formats.rows import Format
from taskdata.errors import ConfigError, DataError, MissingSplitError, TaskdataError
from taskdata.loading.collators import Collator
from taskdata.loading.dataset import Dataset, Draw, Lengths
from taskdata.loading.draw import current_pass
from taskdata.loading.field import Field, FieldConfig, Inspection
from taskdata.loading.file_dataset import FileDataset
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.loading.preloading import preload
from taskdata.modalities import Modality
from taskdata.modalities.masking import MaskSettings, draw_masks
from taskdata.optim.lr_schedulers import LRScheduler
from taskdata.optim.optimizers import Optimizer, OptimizerConfig
from taskdata.planning.samplers.base import Sampler
from taskdata.planning.samplers.batching import Limits
from taskdata.registry import (
    register_collator,
    register_criterion,
    register_dataset,
    register_encoder,
    register_evaluator,
    register_field,
    register_format,
    register_lr_scheduler,
    register_model,
    register_optimizer,
    register_sampler,
    register_storage,
    register_task,
)
from taskdata.storage.base import Entry, Storage
from taskdata.storage.store import open_storage
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskConfig
from taskdata.tasks.loader import build_loader
from taskdata.tasks.setup import build_field, setup_task

if TYPE_CHECKING:
    from taskdata.criteria.base import Criterion
    from taskdata.criteria.objective import Objective
    from taskdata.evaluation.dump import ResultDump
    from taskdata.evaluation.evaluators import Evaluator
    from taskdata.evaluation.merge import merge_results
    from taskdata.evaluation.scoring import evaluate_results
    from taskdata.models.base import Loss, Model
    from taskdata.models.encoders.base import Encoder, EncoderConfig
    from taskdata.runs.restore import load_model, load_preprocessor

__version__ = "0.2.0"

_errors.spell_out_control_characters()

__all__ = [
    "Collator",
    "ConfigError",
    "CorpusFile",
    "Criterion",
    "DataError",
    "Dataset",
    "Draw",
    "Encoder",
    "EncoderConfig",
    "Entry",
    "Evaluator",
    "Field",
    "FieldConfig",
    "FileConfig",
    "FileDataset",
    "Format",
    "GroupedEpochBatchIterator",
    "Inspection",
    "LRScheduler",
    "Lengths",
    "Limits",
    "Loss",
    "MaskSettings",
    "MissingSplitError",
    "Modality",
    "Model",
    "Objective",
    "Optimizer",
    "OptimizerConfig",
    "Reference",
    "ResultDump",
    "Sampler",
    "Storage",
    "Task",
    "TaskConfig",
    "TaskdataError",
    "build_field",
    "build_loader",
    "current_pass",
    "draw_masks",
    "evaluate_results",
    "load_config",
    "load_model",
    "load_preprocessor",
    "merge_results",
    "open_storage",
    "preload",
    "register_collator",
    "register_criterion",
    "register_dataset",
    "register_encoder",
    "register_evaluator",
    "register_field",
    "register_format",
    "register_lr_scheduler",
    "register_model",
    "register_optimizer",
    "register_sampler",
    "register_storage",
    "register_task",
    "setting",
    "setup_task",
]

# Imported on first use, so that `import taskdata` does not import torch.
_LAZY = {
    "Criterion": "taskdata.criteria.base",
    "Encoder": "taskdata.models.encoders.base",
    "EncoderConfig": "taskdata.models.encoders.base",
    "Evaluator": "taskdata.evaluation.evaluators",
    "Loss": "taskdata.models.base",
    "Model": "taskdata.models.base",
    "Objective": "taskdata.criteria.objective",
    "ResultDump": "taskdata.evaluation.dump",
    "evaluate_results": "taskdata.evaluation.scoring",
    "load_model": "taskdata.runs.restore",
    "load_preprocessor": "taskdata.runs.restore",
    "merge_results": "taskdata.evaluation.merge",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'taskdata' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
