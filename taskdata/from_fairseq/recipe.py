"""From fairseq's YAML and Hydra's overrides to a config of ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from taskdata.config.sources import Tree, merge, read_file, read_override
from taskdata.errors import ConfigError
from taskdata.from_fairseq import run_keys
from taskdata.from_fairseq.model_keys import (
    ENCODER_DEFAULTS,
    MODEL_DEFAULTS,
    open_model,
    translate_model,
)
from taskdata.from_fairseq.optimizer_keys import translate_optimizer
from taskdata.from_fairseq.section import Section, Source
from taskdata.from_fairseq.task_keys import translate_task

_DEFAULTS = {**run_keys.RUN_DEFAULTS, "model": {**MODEL_DEFAULTS, "modalities": ENCODER_DEFAULTS}}
_POSITIONS = 512


def read_recipe(paths: Sequence[str], overrides: Iterable[str]) -> Tree:
    """The files, then the overrides, which may be Hydra's `+key=value`, `++key=value` or `~key`."""
    tree = merge(*map(read_file, paths))
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        option = Path(paths[0]).expanduser().parent / key / f"{value}.yaml"
        if override.startswith("~"):
            _delete(tree, key)
        elif key.startswith("hydra/"):
            tree = merge(tree, {"hydra": {key: value}})
        elif key.isidentifier() and option.is_file():  # As in +run_config=local.
            tree = merge(tree, read_file(option))
        else:
            tree = merge(tree, read_override(override.lstrip("+")))
    return tree


def translate_recipe(tree: Tree) -> tuple[Tree, list[str]]:
    """Our config, and a line for each kind of change that was made on the way."""
    source = Source(tree, _DEFAULTS)
    root = run_keys.open_group(source.root(), "")
    if root.has("defaults"):
        cause = "Hydra's lists of defaults are not read. Pass each file with --fairseq-config."
        raise root.refusal("defaults", cause)
    model = open_model(root)
    task, parts = translate_task(root.group("task"))
    checkpoint = run_keys.translate_checkpoint(run_keys.open_group(root, "checkpoint"))
    common = run_keys.translate_common(run_keys.open_group(root, "common"), checkpoint["save_dir"])
    dataset = run_keys.translate_dataset(run_keys.open_group(root, "dataset"))
    _check_criterion(root)
    if "image" in parts and "batch_size" not in {**dataset, **task, **parts["image"]}:
        root.remark("dataset.batch_size", "not set, and max_tokens does not limit images here.")

    optimization = run_keys.open_group(root, "optimization")
    limits = optimization.carry(run_keys.RUN_DEFAULTS["optimization"])
    if not limits["max_update"] and not limits["max_epoch"]:
        optimization.remark("max_update", "not set, so the run stops after 1000 updates.")
    stepping = translate_optimizer(root, optimization, model, limits["max_update"])
    distributed = run_keys.open_group(root, "distributed_training")
    precomputed = {mode: p.get("precompute_mask_config") is not None for mode, p in parts.items()}
    ours = {
        "common": common,
        "task": task,
        "dataset": dataset,
        "optimization": {**limits, **optimization.rest()},
        "checkpoint": checkpoint,
        "distributed_training": run_keys.translate_distributed(distributed, limits["update_freq"]),
        "model": translate_model(model, precomputed, limits["max_update"]),
    }
    if "text" in parts:
        _size_positions(parts["text"], ours["model"]["modalities"]["text"])
    return merge(ours, stepping, root.rest()), source.report()


def _check_criterion(root: Section) -> None:
    criterion, ema = run_keys.open_group(root, "criterion"), run_keys.open_group(root, "ema")
    if not criterion.values.get("loss_weights"):
        criterion.values.pop("loss_weights", None)
    for group in (criterion, ema):
        for name in group.values:
            raise group.refusal(name, "it is not supported. Remove it.")


def _size_positions(task: Tree, encoder: Tree) -> None:
    """fairseq's default, where every block fits it. Otherwise the model takes it from the data."""
    if task["sample_break_mode"] == "none" and task["tokens_per_sample"] <= _POSITIONS:
        encoder.setdefault("max_source_positions", _POSITIONS)


def _delete(tree: Tree, key: str) -> None:
    *groups, name = key.split(".")
    group: Any = tree
    for part in groups:
        group = group.get(part) if isinstance(group, dict) else None
    if not isinstance(group, dict) or name not in group:
        raise ConfigError(f"~{key} deletes a key that is not set. Check its spelling.")
    del group[name]
