"""How a run's data becomes the model's input: the files that say so, and what applies them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import MISSING

from taskdata.config.parsing import parse_config
from taskdata.config.saved import as_saved, is_secret_name
from taskdata.config.schema import config_class_for, keys_of
from taskdata.config.sources import has_interpolation
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.errors import ConfigError, DataError, PluginError, StateError, suggest, summarise
from taskdata.loading.arrays import has_rate
from taskdata.loading.dataset import Dataset, overrides
from taskdata.loading.field import Field, FieldConfig, Transform, Vocabulary
from taskdata.loading.paired.dataset import PairedDataset
from taskdata.planning.samplers.packing import PackSamplerConfig
from taskdata.registry import DATASETS, FIELDS, stored_names
from taskdata.tasks.base import Task

PREPROCESSING_FILE = "preprocessing.json"
INPUT_FILES = (PREPROCESSING_FILE, DICTIONARY_FILE, "tokenizer.json", "token_ids.json")
#: The keys of a task that say what its samples are made of. None names a file or a function.
_MAKE_UP = frozenset(
    {"_name", "column", "label_column", "text_column", "labels", "separator", "exact_labels"}
    | {"sample_break_mode", "max_sample_size", "label_rate", "of"}
)
#: Text that can be no path, URL or function.
_WORD = re.compile(r"[\w ,+-]{0,24}")


class _Classes(NamedTuple):
    """What an entry's `kind` or `dataset` stands for."""

    field: type[Field]
    config: type
    extensions: Collection[str]


@dataclass
class SavedSubtask:
    """An entry of `preprocessing.json`."""

    mode: str
    #: The registered dataset whose field does its preprocessing, if one does.
    dataset: str | None
    settings: dict[str, Any]
    #: The name of the file that gives its ids.
    dictionary: str | None = None
    #: Its task's name, fields and columns, for evaluating an export.
    task: dict[str, Any] = field(default_factory=dict, compare=False)
    #: The registered field that does its preprocessing, where no dataset does.
    kind: str | None = None

    @property
    def has_field(self) -> bool:
        return bool(self.dataset or self.kind)

    @cached_property
    def classes(self) -> _Classes | None:
        """It imports an installed plugin if need be, and nothing that the file names."""
        with stored_names():
            if self.kind:
                cls = FIELDS.buildable(self.kind)
                return _Classes(cls, config_class_for(FIELDS, self.kind), cls.extensions)
            if not (found := self.dataset and _registered(self.dataset)):
                return None
        extensions = getattr(found.cls, "extensions", ())
        return _Classes(found.cls.field_class, found.config_class, extensions)

    @property
    def extensions(self) -> Collection[str]:
        """Those of the files that it read."""
        return self.classes.extensions if self.classes else ()

    def restore(self, name: str, files: Mapping[str, bytes]) -> Field:
        if self.classes is None or (saved_keys := self.classes.field.saved_keys) is None:
            raise ConfigError(
                f'"{name}" was loaded by the field "{self.kind}", which has no saved_keys. Set '
                "that to the names of the keys that its load and transform need in validation."
                if self.kind
                else f'"{name}" was loaded by a dataset of its own, whose preprocessing is not '
                "saved. Make its batches with that dataset, and pass them to the model."
            )
        # Release 0.1.0 also saved keys that are no longer applied.
        unsaved = {key.name for key in fields(self.classes.config)} - set(saved_keys)
        settings = {key: value for key, value in self.settings.items() if key not in unsaved}
        settings |= {"_name": self.kind} if self.kind else {}
        with stored_names():
            cfg: Any = parse_config(self.classes.config, settings, name)
        dictionary = (self.dictionary, files[self.dictionary]) if self.dictionary else None
        return self.classes.field.from_export(cfg, dictionary)

    def plugin_keys(self) -> Collection[str] | None:
        """The `saved_keys` of its `kind`. Empty without one, or where that is not installed."""
        with suppress(PluginError):
            if self.kind and self.classes:
                return self.classes.field.saved_keys
        return ()


def input_files(task: Task, split: str) -> dict[str, str]:
    """Their texts by name, for a task that has loaded `split`.

    A further field that the model takes has an entry as `SUBTASK.FIELD`.
    """
    files: dict[str, str] = {}
    subtasks = {}
    for subtask in task.subtask_splits(task.dataset(split)):
        first = subtask.parts()[0]  # All corpora are preprocessed alike.
        inputs = {subtask.name: (subtask.mode, first.dataset)}
        if is_paired := isinstance(first.dataset, PairedDataset):
            others = first.dataset.other_inputs().items()
            inputs |= {f"{subtask.name}.{name}": (str(view.mode), view) for name, view in others}
        for name, (mode, dataset) in inputs.items():
            exported = _name_of_kind(dataset) if is_paired else _exported_name(dataset)
            subtasks[name] = saved = SavedSubtask(mode, exported, {})
            if saved.dataset:
                used = dataset.input_field()
                saved.settings = {key: getattr(used.cfg, key) for key in used.saved_keys}
                if dictionary := used.dictionary_file():
                    # Texts have the same ids, but one may split at spaces and one tokenize.
                    files.setdefault(*dictionary)
                    saved.dictionary = dictionary[0]
            elif is_paired:
                cfg = dataset.input_field().cfg
                saved.kind, saved.settings = cfg._name, _field_settings(cfg)
        subtasks[subtask.name].task = _make_up(first.cfg)
    return {**files, PREPROCESSING_FILE: _format(subtasks)}


def _make_up(cfg: Any) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, key in keys_of(type(cfg)).items():
        value = getattr(cfg, name)
        if name in _MAKE_UP and isinstance(value, str | int | float):
            kept[name] = value
        elif isinstance(value, PackSamplerConfig):  # It decides what a sample of text is.
            kept[name] = {"_name": "pack", "row_size": value.row_size}
        elif name == "fields" and key.registry is FIELDS:
            kept[name] = {n: _field_settings(each) | _make_up(each) for n, each in value.items()}
        elif name == "dataset" and key.registry is DATASETS and value:
            kept[name] = _make_up(value)
    return kept


def _field_settings(cfg: Any) -> dict[str, Any]:
    """A registered field's `saved_keys`, or else all of its keys.

    Text that it has not vouched for may be a path or a secret. That is saved as missing, so that it
    has to be given again, unless it is the default.
    """
    field_class, values = FIELDS.buildable(cfg._name), as_saved(cfg)
    if (names := field_class.saved_keys) is not None:
        if isinstance(names, str) or not values.keys() >= set(names):
            raise PluginError(
                f"{field_class.__name__}.saved_keys is {names!r}. Make it a tuple of its config's "
                f"keys: {', '.join(sorted(values.keys() - {'_name'}))}."
            )
        return {name: values[name] for name in names}
    make_up, defaults = _make_up(cfg), {key.name: key.default for key in fields(cfg)}
    return {
        name: value if _is_harmless(name, value) else MISSING
        for name, value in values.items()
        if name not in make_up
        and (_is_harmless(name, value) or getattr(cfg, name) != defaults[name])
    }


def _is_harmless(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_harmless(f"{name}.{key}", [key, entry]) for key, entry in value.items())
    if isinstance(value, list):
        return all(_is_harmless(name, entry) for entry in value)
    return not isinstance(value, str) or bool(_WORD.fullmatch(value) and not is_secret_name(name))


def _name_of_kind(dataset: Dataset) -> str | None:
    """A built-in field preprocesses as the dataset of its name does."""
    found = _registered(str(dataset.mode)) if DATASETS.has(f"taskdata/{dataset.mode}") else None
    return (
        found.name if found and isinstance(dataset.input_field(), found.cls.field_class) else None
    )


def _exported_name(dataset: Any) -> str | None:
    """That of the class which set its field, so that a mere subclass need not be installed."""
    if not isinstance(dataset, Dataset) or dataset.field_class.saved_keys is None:
        return None
    owner = next(cls for cls in type(dataset).__mro__ if "field_class" in vars(cls))
    if overrides(dataset, owner) or (name := DATASETS.name_of(owner)) is None:
        return None
    with suppress(PluginError):  # Several plugins may have that name.
        if (found := _registered(name)) and found.cls.field_class is dataset.field_class:
            return name
    return None


def _registered(name: str) -> Any:
    """The component, if it is a `Dataset` with a config. No plugin takes a built-in's place."""
    built_in = f"taskdata/{name}"
    found = DATASETS.get(built_in if DATASETS.has(built_in) else name)
    return found if issubclass(found.cls, Dataset) and found.config_class else None


def read_input_files(folder: Path) -> dict[str, bytes]:
    """Those of a checkpoint or an export."""
    present = (
        name for name in INPUT_FILES if name == PREPROCESSING_FILE or (folder / name).exists()
    )
    try:
        return {name: (folder / name).read_bytes() for name in present}
    except OSError as error:
        raise StateError(f"{error.filename}: {summarise(error)}. Use another checkpoint.") from None


def subtasks_in(files: Mapping[str, bytes]) -> dict[str, SavedSubtask]:
    try:
        saved = json.loads(files[PREPROCESSING_FILE])
        subtasks = {name: SavedSubtask(**entry) for name, entry in saved.items()}
        # Saved settings are data: an interpolation in them could read the environment.
        if not has_interpolation([each.settings for each in subtasks.values()]) and all(
            each.dictionary in files for each in subtasks.values() if each.dictionary
        ):
            return subtasks
    except (AttributeError, TypeError, ValueError):
        pass
    raise StateError(f"its {PREPROCESSING_FILE} is damaged. Use another copy.")


def settings_by_class(files: Mapping[str, bytes], names: Collection[str]) -> dict[type, Any]:
    """The settings that all inputs agree on, by the config class that they are for.

    Those are `names` of a built-in dataset, and all the `saved_keys` of a plugin's field.
    """
    found: dict[type, dict[str, Any]] = {}
    disputed = set()
    for each in subtasks_in(files).values():
        for owner, key in _owned_keys(each, names):
            value = each.settings[key]
            if found.setdefault(owner, {}).setdefault(key, value) != value:
                disputed.add((owner, key))
    for owner, key in disputed:
        del found[owner][key]
    return found


def _owned_keys(saved: SavedSubtask, names: Collection[str]) -> Iterator[tuple[type, str]]:
    if DATASETS.has(f"taskdata/{saved.dataset}") and saved.classes:
        bases = saved.classes.config.__mro__[::-1]
        for key in saved.settings.keys() & names:
            yield next(c for c in bases if key in getattr(c, "__dataclass_fields__", ())), key
    elif (keys := saved.plugin_keys()) and saved.classes:
        own = (saved.settings.keys() & keys) - keys_of(FieldConfig).keys()
        yield from ((saved.classes.config, key) for key in own)


def files_of_mode(files: Mapping[str, bytes], mode: str) -> dict[str, bytes]:
    kept = {name: each for name, each in subtasks_in(files).items() if each.mode == mode}
    needed = {each.dictionary: files[each.dictionary] for each in kept.values() if each.dictionary}
    return {**needed, PREPROCESSING_FILE: _format(kept).encode()}


def kept_dictionary(files: Mapping[str, bytes]) -> Vocabulary | None:
    """Text sub-tasks share one."""
    texts = ((name, each) for name, each in subtasks_in(files).items() if each.dictionary)
    return next((each.restore(name, files).dictionary for name, each in texts), None)


def with_kept_inputs(
    files: Mapping[str, str], checkpoint: Path, heads: Collection[str]
) -> dict[str, str]:
    """A dropped sub-task keeps its encoder and head, and so its part of these files."""
    earlier = read_input_files(checkpoint)
    subtasks, kept = subtasks_in({name: text.encode() for name, text in files.items()}), {}
    modes = {each.mode for each in subtasks.values()}
    for name, each in subtasks_in(earlier).items():
        if (each.mode not in modes or name.partition(".")[0] in heads) and name not in subtasks:
            subtasks[name] = each
            if each.dictionary:
                kept[each.dictionary] = earlier[each.dictionary].decode()
    return {**kept, **files, PREPROCESSING_FILE: _format(subtasks)}


def _format(subtasks: Mapping[str, SavedSubtask]) -> str:
    return json.dumps({name: asdict(each) for name, each in subtasks.items()}, indent=1)


class Preprocessor:
    """Files and sentences to a model's input, by the fields that its run's datasets had."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files, self.subtasks = files, subtasks_in(files)
        self._fields: dict[str, Field] = {}

    def __call__(self, inputs: Any, mode: str, transform: Transform = None) -> dict[str, Any]:
        """The arguments of `extract_features` for one input, or for a list of them.

        An input is a sentence, a file's path or bytes, an array, `(array, rate)` or a PIL image.
        `mode` may be a sub-task's name. `transform` is the function that the run's key of that
        name stood for.
        """
        import torch

        field = self.field(name := str(mode), transform)
        is_several = isinstance(inputs, (list, tuple)) and not has_rate(inputs)
        if not (inputs := list(inputs) if is_several else [inputs]):
            raise DataError("The list of inputs is empty. Give at least one.")
        arrays = field.preprocess(inputs, transform)
        tensors = {key: torch.as_tensor(rows) for key, rows in arrays.items()}
        return tensors | {"mode": self._find(name).mode}

    def field(self, name: str, transform: Transform) -> Field:
        subtask = self._find(name)
        if name not in self._fields:  # On use, since it may need a plugin or an extra.
            self._fields[name] = subtask.restore(name, self._files)
        takes_one = type(self._fields[name]).preprocess is not Field.preprocess
        if takes_one and (named := subtask.settings.get("transform")) and transform is None:
            raise ConfigError(
                f'The run had the transform "{named}", and a saved file never imports anything. '
                "Pass that function as transform=, or to taskdata predict as --transform."
            )
        return self._fields[name]

    def _find(self, name: str) -> SavedSubtask:
        if name in self.subtasks:
            return self.subtasks[name]
        found = {key: each for key, each in self.subtasks.items() if each.mode == name}
        if not found:
            choices = {*self.subtasks, *(each.mode for each in self.subtasks.values())}
            raise ConfigError(f'The model has no mode "{name}". {suggest(name, choices)}')
        first, *others = found.values()
        if any(other != first for other in others):
            raise ConfigError(
                f"The sub-tasks {', '.join(found)} each prepare {name} in their own way. "
                "Give one of those names as the mode."
            )
        return first
