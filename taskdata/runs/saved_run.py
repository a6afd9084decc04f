"""A run's config and dictionary, for scoring its model on the same data or on other data."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from taskdata.config.groups import RunConfig
from taskdata.config.load import config_from, read_sources, with_changes
from taskdata.config.saved import read_saved_config
from taskdata.config.sources import Tree, leaves, merge, merge_component, text_of
from taskdata.errors import ConfigError, StateError
from taskdata.loading.field import DictionaryConfig
from taskdata.models.base import Model
from taskdata.runs.checkpoints import MANIFEST
from taskdata.runs.run_folder import CONFIG_FILE
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskContext
from taskdata.urls import HIDDEN

logger = logging.getLogger(__name__)

KeyPath = tuple[str, ...]
_FOR_TRAINING = ("model", "optimization", "optimizer", "lr_scheduler", "checkpoint")
#: Keys that say how the run's data is laid out, or which of it to take, with their defaults.
_OF_THE_DATA = {
    **dict.fromkeys(("manifest", "root", "column", "label_column", "text_column", "exclude")),
    **dict.fromkeys(("train_subset", "valid_subset")),
    "valid_fraction": "0.0",
    "min_sample_size": "1",
    "exact_labels": "false",
}
_ADVICE = {
    **dict.fromkeys(
        ("vocab_size", "dictionary_fingerprint", "pad_index"),
        "Give raw text, or text that is binarised with the run's dictionary.",
    ),
    "max_source_positions": "Keep tokens_per_sample within it, with shorten_method=truncate.",
}


def read_run(run_dir: Path) -> Tree:
    """The config of a run, or of the run that a checkpoint is in."""
    if not run_dir.is_dir():
        found = "is a file" if run_dir.exists() else "does not exist"
        raise StateError(f"{run_dir} {found}. Give a run's folder, or a checkpoint in one.")
    folder = run_dir.resolve().parent if (run_dir / MANIFEST).exists() else run_dir
    if not (folder / CONFIG_FILE).exists():
        raise StateError(f"{folder} has no {CONFIG_FILE}. Give the checkpoint.save_dir of a run.")
    return read_saved_config(folder / CONFIG_FILE)


def evaluation_config(saved: Tree, overrides: Sequence[str], split: str) -> RunConfig:
    given = read_sources([], overrides)
    for group in filter(given.__contains__, _FOR_TRAINING):
        raise ConfigError(
            f"{group} cannot be set here: it is the run's. Set keys of task, dataset, evaluator, "
            "common or storage."
        )
    saved = merge(saved)
    saved["evaluator"] = merge_component(saved.get("evaluator"), given.pop("evaluator", None))
    is_held_out = split == text_of(saved.get("dataset", {}).get("valid_subset"))
    for path, old, new in _groups("task", saved.get("task"), given.get("task")):
        _fit_to_other_data(path, old, new, is_held_out)
    again = dict(leaves(given))
    for key, value in leaves(saved):
        if key.endswith(".transform") and value is not None and key not in again:
            raise ConfigError(
                f"The run has {key}={text_of(value)}, and no code is run on a saved file's word. "
                f"Give that again to use it, or {key}=null to evaluate without."
            )
    tree = merge(saved, given)
    for key in (key for key, value in leaves(tree) if HIDDEN in text_of(value)):
        logger.warning("%s holds a secret, which the run did not save. Give it again", key)
    return config_from(tree)


def with_runs_dictionary(cfg: RunConfig, checkpoint: Path, given: Collection[str]) -> RunConfig:
    """Text, wherever it is now, gets the ids that the model learned. The user set `given`."""
    changes = dictionary_changes(_text_configs(cfg.task), checkpoint)
    for key in (key for key in given if tuple(key.split(".")) in changes):
        raise ConfigError(f"{key} cannot be set here: text gets the run's own dictionary.")
    return with_changes(cfg, changes)


def with_whole_samples(cfg: RunConfig, given: Collection[str]) -> RunConfig:
    """Cropping to a batch's shortest would make a sample's features depend on its neighbours."""
    keys = (key for key, _ in leaves(cfg.written["task"], "task.") if key not in given)
    padded = (tuple(key.split(".")) for key in keys if key.endswith(".enable_padding"))
    return with_changes(cfg, dict.fromkeys(padded, True))


def dictionary_changes(
    texts: Iterable[tuple[KeyPath, DictionaryConfig]], checkpoint: Path
) -> dict[KeyPath, Any]:
    """The keys to change so that `texts` use the checkpoint's dictionary or tokenizer."""
    return {
        (*path, key): value
        for path, text in texts
        for key, value in text.keys_for_dictionary(checkpoint).items()
        if value != getattr(text, key)
    }


def counted_texts(cfg: RunConfig) -> Iterator[tuple[KeyPath, DictionaryConfig]]:
    """The text whose dictionary would be counted. Text that comes after a dictionary shares it."""
    context = TaskContext(dataset=cfg.dataset, storage=cfg.storage)
    for path, text in _text_configs(cfg.task):
        if not context.own_split(text, "train")[0].counts_dictionary():
            return
        yield path, text


def _text_configs(cfg: Any, path: KeyPath = ("task",)) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(cfg, DictionaryConfig):
        yield path, cfg
    entries = vars(cfg) if dataclasses.is_dataclass(cfg) else cfg
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        yield from _text_configs(entry, (*path, name))


def refuse_other_inputs(model: Model, task: Task) -> None:
    encoders = getattr(model.cfg, "modalities", None)
    modes = getattr(model.cfg, "supported_modalities", None)
    for mode, settings in task.encoder_settings().items():
        if modes and mode not in modes:
            raise ConfigError(f'The model has no mode "{mode}". It takes {", ".join(modes)}.')
        cfg = encoders[mode] if encoders else model.cfg
        for key, needed in settings.items():
            if (known := getattr(cfg, key, None)) is None:
                continue
            if known < needed if key.startswith("max_") else known != needed:
                advice = _ADVICE.get(key, "Leave the key that decides it as the run has it.")
                raise ConfigError(
                    f"The {mode} data needs {key} {needed}, but the model has {known}. {advice}"
                )


def _groups(path: str, old: Any, new: Any) -> Iterator[tuple[str, Tree, Tree]]:
    """Each group that both the run's config and the overrides have."""
    if isinstance(old, dict) and isinstance(new, dict):
        yield path, old, new
        for name in new:
            yield from _groups(f"{path}.{name}", old.get(name), new[name])


def _fit_to_other_data(path: str, old: Tree, new: Tree, is_held_out: bool) -> None:
    if "data" in new and text_of(new["data"]) != text_of(old.get("data")):
        for key in sorted(_OF_THE_DATA.keys() & old.keys() - new.keys()):
            is_set = old[key] is not None and text_of(old[key]) != _OF_THE_DATA[key]
            if is_set and not (key == "valid_fraction" and is_held_out):
                value = text_of(old.pop(key))
                logger.warning("%s.%s=%s was for the run's data, and is left out", path, key, value)
    if new.get("label_column") is not None and "sample_break_mode" in old:
        # Each row is now a sample, and the model has no position for one that is longer.
        old["sample_break_mode"] = "eos"
        if text_of(old.get("shorten_method")) == "none":
            old["shorten_method"] = "truncate"
