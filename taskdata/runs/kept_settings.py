"""A launch takes its defaults from the run that it goes on with, or the model it starts from."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from taskdata.config.groups import ModelConfig, RunConfig
from taskdata.config.load import complete_run, with_changes
from taskdata.config.schema import TypedTree
from taskdata.config.sources import Tree, has_interpolation, merge, read_file, text_of
from taskdata.config.typed import instantiate
from taskdata.errors import ConfigError
from taskdata.from_fairseq.checkpoint import is_fairseqs, read_checkpoint
from taskdata.runs.checkpoints import is_readable, peek_newest, read_state
from taskdata.runs.export_folder import find_export, read_record
from taskdata.runs.run_folder import CONFIG_FILE
from taskdata.runs.saved_run import counted_texts, dictionary_changes
from taskdata.urls import HIDDEN

logger = logging.getLogger(__name__)

#: The keys of a task that a run keeps, wherever they are in it.
_TASK_KEYS = frozenset({"enable_padding"})
#: A model's key that is null or empty by default is filled in from the data, unless here or shared.
_NOT_FROM_DATA = frozenset({"decoder_dim", "embed_dim", "loss_scale"})


def with_kept_settings(given: Tree, goes_on: bool) -> Tree:
    """`given`, with saved values for the kept keys that it leaves out.

    So a default that changes reaches new runs only, and nothing has to know what it used to be.
    """
    known = _as_far_as_known(given)
    cfg = instantiate(known, group="checkpoint")
    run_dir, source = Path(cfg.save_dir).expanduser(), cfg.finetune_from_model
    if source and is_fairseqs(source):  # Whichever model the task has by default.
        with_model = {**given, "model": given.get("model") or {}}
        given = merge({"model": {"_name": "data2vec_multi"}}, with_model)
    if goes_on and (checkpoint := peek_newest(run_dir)):
        if (run_dir / CONFIG_FILE).exists():
            saved = read_file(run_dir / CONFIG_FILE).get("task")
            given = merge({"task": _kept_of_task(saved, known["task"])}, given)
        return _with_model(given, read_state(checkpoint)["model"])
    model = source and _model_in(source)
    return _with_model(given, model) if model else given


def with_learned_dictionary(cfg: RunConfig, run_dir: Path) -> RunConfig:
    """Not to be saved: it may name a checkpoint, which will be pruned."""
    source = cfg.checkpoint.finetune_from_model
    folder = peek_newest(run_dir) or (source and _folder_with_dictionary(source))
    if not folder or not (changes := dictionary_changes(counted_texts(cfg), folder)):
        return cfg
    logger.info("Text keeps the dictionary of %s, so none is counted", folder)
    return with_changes(cfg, changes)


def _as_far_as_known(given: Tree) -> TypedTree:
    """`save_dir` may refer to the model's keys, but these may be of a model yet to be named."""
    try:
        return complete_run(given)
    except ConfigError:
        return complete_run({**given, "model": None})


def _folder_with_dictionary(path: str) -> Path | None:
    if is_fairseqs(path) and not find_export(path):
        found = read_checkpoint(path).find_dictionary()
        return found.folder if found and not found.is_of_numbers else None
    return find_export(path) or _checkpoint_in(path)


def _checkpoint_in(path: str) -> Path | None:
    folder = Path(path).expanduser()
    return folder if is_readable(folder) else peek_newest(folder)


def _model_in(path: str) -> Tree | None:
    if export := find_export(path):
        return read_record(export, with_weights=False)["model"]
    if is_fairseqs(path):
        return read_checkpoint(path).config
    checkpoint = _checkpoint_in(path)
    return read_state(checkpoint)["model"] if checkpoint else None


def _kept_of_task(saved: Any, now: Any) -> Tree:
    if not isinstance(saved, dict) or not isinstance(now, dict):
        return {}
    kept = {name: _kept_of_task(saved.get(name), now[name]) for name in now}
    kept |= {name: saved[name] for name in _TASK_KEYS & saved.keys() & now.keys()}
    return {name: value for name, value in kept.items() if value and _is_data(value)}


def _with_model(given: Tree, saved: Tree) -> Tree:
    model = merge({"model": {}}, {"model": given.get("model") or {}})["model"]
    if not isinstance(model, dict):  # An interpolation.
        return given
    # Naming the saved model's preset changes nothing, and naming another picks another model.
    if "preset" in model and text_of(model.pop("preset")) != saved.get("preset"):
        return given
    model = _without_empty_groups(model, {"modalities": saved.get("modalities")})
    now = complete_run({**given, "model": model})["model"]
    shared = now.schema.shared_keys if issubclass(now.schema, ModelConfig) else ()
    kept = _kept_of_model(saved, now, _NOT_FROM_DATA.union(shared))
    for encoder in kept.get("modalities", {}).values():
        for key in encoder.keys() & shared:
            # A saved model has the shared value in each encoder, where it would hide a new one.
            if key in model or encoder[key] == kept.get(key):
                del encoder[key]
    return {**given, "model": merge(kept, model)} if kept else given


def _without_empty_groups(model: Tree, saved: Any) -> Tree:
    """A group that is left empty in YAML is null, which would displace the saved one."""
    groups = {name: group for name, group in saved.items() if isinstance(group, dict)}
    return {
        name: _without_empty_groups(value, groups.get(name, {})) if type(value) is dict else value
        for name, value in model.items()
        if value is not None or name not in groups
    }


def _kept_of_model(saved: Any, now: Tree, not_from_data: frozenset[str]) -> Tree:
    if not isinstance(saved, dict) or saved.get("_name", now.get("_name")) != now.get("_name"):
        return {}
    kept = {}
    for name, value in now.items():
        if isinstance(value, dict):
            kept[name] = _kept_of_model(saved.get(name), value, not_from_data)
        elif name in saved and (value not in (None, []) or name in not_from_data):
            kept[name] = saved[name]
    return {name: value for name, value in kept.items() if _is_data(value)}


def _is_data(value: Any) -> bool:
    """A saved interpolation could read the environment, and a hidden secret is of no use."""
    return not has_interpolation(value) and HIDDEN not in repr(value)
