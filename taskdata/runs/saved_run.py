"""What a launch or an evaluation takes from a saved run: its config, defaults and dictionary."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from taskdata.addresses import HIDDEN
from taskdata.config.groups import ModelConfig, RunConfig
from taskdata.config.load import complete_run, config_from, default_model, task_name, with_changes
from taskdata.config.parsing import instantiate
from taskdata.config.saved import read_saved_config
from taskdata.config.schema import ComponentConfig, TypedTree, keys_of
from taskdata.config.sources import (
    Tree,
    as_group,
    has_interpolation,
    leaves,
    merge,
    merge_component,
    read_file,
    text_of,
)
from taskdata.corpus.splits.names import VALID
from taskdata.corpus.splits.subsets import names_in
from taskdata.errors import ConfigError, StateError, blame
from taskdata.from_fairseq.checkpoint import is_fairseq_file, read_checkpoint
from taskdata.loading.field import ConfigWithFields, DictionaryConfig, FieldConfig
from taskdata.models.base import Model, serves_data
from taskdata.models.next_tokens import refuse_other_targets
from taskdata.registry import MODELS
from taskdata.runs.checkpoints import MANIFEST, is_readable, peek_newest, read_state
from taskdata.runs.preprocessing import read_input_files, settings_by_class
from taskdata.runs.restore import find_export, read_record, require_folder
from taskdata.runs.run_folder import CONFIG_FILE
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskContext

logger = logging.getLogger(__name__)


KeyPath = tuple[str, ...]
_FOR_TRAINING = ("model", "optimization", "optimizer", "lr_scheduler", "checkpoint")
#: Keys that say how the run's data is laid out, or which of it to take, with their defaults.
_OF_THE_DATA = {
    **dict.fromkeys(("manifest", "root", "column", "label_column", "text_column", "exclude")),
    **dict.fromkeys(("train_subset", "valid_subset", "token_dtype")),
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
#: The keys of a task that its model has learned to expect. Fine-tuning takes them over.
_INPUT_KEYS = frozenset({"sample_rate", "normalize", "input_size", "mean", "std"})
#: Those that a run keeps, wherever they are in its task.
_TASK_KEYS = _INPUT_KEYS | {"enable_padding"}
#: A model's key that is null or empty by default is filled in from the data, unless here or shared.
_NOT_FROM_DATA = frozenset({"decoder_dim", "embed_dim", "loss_scale"})


def read_run(run_dir: Path) -> Tree:
    """The config of a run, or of the run that a checkpoint is in."""
    require_folder(run_dir)
    folder = run_dir.resolve().parent if (run_dir / MANIFEST).exists() else run_dir
    if not (folder / CONFIG_FILE).exists():
        raise StateError(f"{folder} has no {CONFIG_FILE}. Give the checkpoint.save_dir of a run.")
    return read_saved_config(folder / CONFIG_FILE)


def evaluation_config(saved: Tree, given: Tree, split: str, has_data: bool) -> RunConfig:
    """Without `has_data`, `saved` is an export's, whose columns are meant for any data."""
    given = merge(given)
    for group in filter(given.__contains__, _FOR_TRAINING):
        raise ConfigError(
            f"{group} cannot be set here: it is the run's. Set keys of task, dataset, evaluator, "
            "common or storage."
        )
    saved = merge(saved)
    saved["evaluator"] = merge_component(saved.get("evaluator"), given.pop("evaluator", None))
    of_run = text_of(saved.get("dataset", {}).get("valid_subset"))
    means_all = split == VALID and len(names_in(of_run)) > 1
    for path, old, new in _groups("task", saved.get("task"), given.get("task")):
        if new.get("data") and old.get("corpora"):  # Other data takes the place of them all.
            old.update(corpora={}, blend_temperature=None)
        if new.get("corpora") and old.get("data"):
            old["data"] = None
            _fit_to_other_data(path, old, new, split == of_run or means_all)
        if has_data and "data" in new and text_of(new["data"]) != text_of(old.get("data")):
            if means_all and "valid_subset" in old:  # The run's sets are not this data's.
                new.setdefault("valid_subset", VALID)
            _fit_to_other_data(path, old, new, split == of_run or means_all)
        _fit_to_labels(old, new)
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
    paths = (
        (*path, name) for path, group in _dataclasses_in(cfg.task) for name in keys_of(type(group))
    )
    padded = (
        path for path in paths if path[-1] == "enable_padding" and ".".join(path) not in given
    )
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


def _text_configs(task: Any) -> Iterator[tuple[KeyPath, DictionaryConfig]]:
    """Of the texts that the model takes, which transcripts are not."""
    for path, group in _dataclasses_in(task):
        if isinstance(group, ConfigWithFields):
            inputs = (((*path, "fields", n), cfg) for n, cfg in group.input_fields().items())
            yield from (each for each in inputs if isinstance(each[1], DictionaryConfig))
        elif isinstance(group, DictionaryConfig) and not isinstance(group, FieldConfig):
            yield path, group


def _dataclasses_in(cfg: Any, path: KeyPath = ("task",)) -> Iterator[tuple[KeyPath, Any]]:
    if dataclasses.is_dataclass(cfg):
        yield path, cfg
        cfg = {name: getattr(cfg, name) for name in keys_of(type(cfg))}
    for name, entry in cfg.items() if isinstance(cfg, dict) else ():
        yield from _dataclasses_in(entry, (*path, name))


def refuse_other_inputs(model: Model, task: Task) -> None:
    refuse_other_targets(type(model), task)
    encoders = getattr(model.cfg, "modalities", None)
    modes = getattr(model.cfg, "supported_modalities", None)
    for mode, settings in task.encoder_settings().items():
        if modes and mode not in modes:
            raise ConfigError(f'The model has no mode "{mode}". It takes {", ".join(modes)}.')
        cfg = encoders[mode] if encoders else model.cfg
        for key, needed in settings.items():
            if (known := getattr(cfg, key, None)) is None:
                continue
            if not serves_data(key, known, needed):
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
    for key in sorted(_OF_THE_DATA.keys() & old.keys() - new.keys()):
        is_set = old[key] is not None and text_of(old[key]) != _OF_THE_DATA[key]
        if is_set and not (key == "valid_fraction" and is_held_out):
            value = text_of(old.pop(key))
            logger.warning("%s.%s=%s was for the run's data, and is left out", path, key, value)


def _fit_to_labels(old: Tree, new: Tree) -> None:
    if new.get("label_column") is not None and "sample_break_mode" in old:
        # Each row is now a sample, and the model has no position for one that is longer.
        old["sample_break_mode"] = "eos"
        if text_of(old.get("shorten_method")) == "none":
            old["shorten_method"] = "truncate"


def with_kept_settings(given: Tree, goes_on: bool) -> Tree:
    """`given`, with saved values for the kept keys that it leaves out.

    So a default that changes reaches new runs only, and nothing has to know what it used to be.
    """
    known = _as_far_as_known(given)
    cfg = instantiate(known, group="checkpoint")
    run_dir, source = Path(cfg.save_dir).expanduser(), cfg.finetune_from_model
    if source and is_fairseq_file(source):  # Whichever model the task has by default.
        with_model = {**given, "model": given.get("model") or {}}
        given = merge({"model": {"_name": "data2vec_multi"}}, with_model)
    if goes_on and (checkpoint := peek_newest(run_dir)):
        if (run_dir / CONFIG_FILE).exists():
            saved = read_file(run_dir / CONFIG_FILE).get("task")
            given = _filled(given, known, {"task": _kept_of_task(saved, known["task"])})
        return _with_model(given, read_state(checkpoint)["model"])
    if folder := source and (find_export(source) or _checkpoint_in(source)):
        with blame(str(folder)):
            learned = settings_by_class(read_input_files(folder), _INPUT_KEYS)
        given = _filled(given, known, {"task": _taken_over(learned, known["task"])})
    model = source and _state_at(source).get("model")
    return _with_model(given, model) if model else given


def with_learned_dictionary(cfg: RunConfig, run_dir: Path | None) -> RunConfig:
    """Not to be saved: it may name a checkpoint, which will be pruned."""
    source = cfg.checkpoint.finetune_from_model
    folder = (run_dir and peek_newest(run_dir)) or (source and _folder_with_dictionary(source))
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
    if is_fairseq_file(path):
        found = read_checkpoint(path).find_dictionary()
        return found.folder if found and not found.is_of_numbers else None
    return find_export(path) or _checkpoint_in(path)


def _checkpoint_in(path: str) -> Path | None:
    folder = Path(path).expanduser()
    return folder if is_readable(folder) else peek_newest(folder)


def criteria_at(path: str | None) -> Tree:
    """Those of a saved model, as `saved_criteria` gave them."""
    return _state_at(path).get("criteria", {}) if path else {}


def _state_at(path: str) -> Tree:
    """Empty where there is no model, which loading it then reports."""
    if export := find_export(path):
        return read_record(export, with_weights=False)
    if is_fairseq_file(path):
        return {"model": read_checkpoint(path).config}
    checkpoint = _checkpoint_in(path)
    return read_state(checkpoint) if checkpoint else {}


def _kept_of_task(saved: Any, now: Any) -> Tree:
    if not isinstance(saved, dict) or not isinstance(now, dict):
        return {}
    kept = {name: _kept_of_task(saved.get(name), now[name]) for name in now}
    kept |= {name: saved[name] for name in _TASK_KEYS & saved.keys() & now.keys()}
    return {name: value for name, value in kept.items() if value and _is_data(value)}


def _taken_over(learned: Mapping[type, Tree], now: Any) -> Tree:
    if not isinstance(now, dict):
        return {}
    below = {name: _taken_over(learned, group) for name, group in now.items()}
    schema = getattr(now, "schema", object)
    own = (settings for cls, settings in learned.items() if issubclass(schema, cls))
    return merge({name: group for name, group in below.items() if group}, *own)


def _filled(given: Any, known: Any, defaults: Tree) -> Any:
    """`given` with the defaults that it leaves out. A merge would change the order of fields."""
    if not defaults or not isinstance(group := as_group(given or {}), dict):
        return given
    schema: Any = getattr(known, "schema", object)
    filled = dict(schema.with_implied_keys(group) if issubclass(schema, ComponentConfig) else group)
    for name, value in defaults.items():
        is_group = isinstance(value, dict)
        filled[name] = (
            _filled(filled.get(name), known[name], value) if is_group else filled.get(name, value)
        )
    return filled


def _with_model(given: Tree, saved: Tree) -> Tree:
    model = merge({"model": {}}, {"model": given.get("model") or {}})["model"]
    if not isinstance(model, dict):  # An interpolation.
        return given
    # Naming the saved model's preset changes nothing, and naming another picks another model.
    if "preset" in model and text_of(model.pop("preset")) != saved.get("preset"):
        return given
    # A plugin's task may have a model of its own that starts from the saved one's weights.
    is_usual = MODELS.has(f"taskdata/{default_model(str(task_name(given)))}")
    if is_usual and ":" not in (name := str(saved.get("_name"))) and MODELS.has(name):
        model = {"_name": name, **model}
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
