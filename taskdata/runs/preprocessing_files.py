"""The files that say how a run's data becomes the model's input. Each checkpoint keeps them."""

from __future__ import annotations

import copy
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from taskdata.config.typed import checked_object, typed_node
from taskdata.errors import ConfigError, StateError, TaskdataError, summarise
from taskdata.modalities.audio.dataset import AudioConfig, AudioDataset
from taskdata.modalities.image.dataset import ImageConfig, ImageDataset
from taskdata.modalities.text.corpus import TextCorpus, TextCorpusConfig
from taskdata.modalities.text.dataset import TextConfig, TextDataset
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_choice import given_dictionary
from taskdata.modalities.text.dictionary_file import (
    DICTIONARY_FILE,
    format_dictionary,
    parse_dictionary,
)
from taskdata.modalities.text.tokenizer import TOKENIZER_FILE, TokenizerDictionary, parse_tokenizer
from taskdata.system.text import read_lines
from taskdata.tasks.base import Task
from taskdata.tasks.config import TaskContext

PREPROCESSING_FILE = "preprocessing.json"
INPUT_FILES = (PREPROCESSING_FILE, DICTIONARY_FILE, TOKENIZER_FILE)
# The keys that bear on a preprocessor's result. None of them is a path or a secret.
_KEPT_KEYS: dict[type, tuple[str, tuple[str, ...]]] = {
    AudioDataset: ("audio", ("sample_rate", "normalize", "transform")),
    ImageDataset: ("image", ("input_size", "mean", "std", "transform")),
    TextDataset: ("text", ("tokens_per_sample", "shorten_method")),
}
_CONFIGS = {"audio": AudioConfig, "image": ImageConfig, "text": TextConfig}


@dataclass
class Subtask:
    """An entry of `preprocessing.json`."""

    mode: str
    #: The built-in dataset that it used, if any.
    dataset: str | None
    settings: dict[str, Any]
    #: The name of the file that gives its ids.
    dictionary: str | None = None

    def config(self, name: str) -> Any:
        if self.dataset not in _CONFIGS:
            raise ConfigError(
                f'"{name}" was loaded by a dataset of its own, whose preprocessing is not saved. '
                "Make its batches with that dataset, and pass them to the model."
            )
        return checked_object(typed_node(_CONFIGS[self.dataset], self.settings, name), name)


def input_files(task: Task, split: str) -> dict[str, str]:
    """Their texts by name, for a task that has loaded `split`."""
    files: dict[str, str] = {}
    subtasks = {}
    for part in task.subtask_splits(task.dataset(split)):
        dataset, keys = _KEPT_KEYS.get(type(part.dataset), (None, ()))
        settings = {key: getattr(part.dataset.cfg, key) for key in keys}
        subtasks[part.name] = Subtask(part.mode, dataset, settings)
        if dataset == "text":
            # Text sub-tasks have the same ids, but one may split at spaces and another tokenize.
            name, text = _dictionary_file(part.dataset.dictionary)
            files.setdefault(name, text)
            subtasks[part.name].dictionary = name
    return {**files, PREPROCESSING_FILE: _format(subtasks)}


def read_input_files(folder: Path) -> dict[str, bytes]:
    """Those of a checkpoint or an export."""
    present = (
        name for name in INPUT_FILES if name == PREPROCESSING_FILE or (folder / name).exists()
    )
    try:
        return {name: (folder / name).read_bytes() for name in present}
    except OSError as error:
        raise StateError(f"{error.filename}: {summarise(error)}. Use another checkpoint.") from None


def subtasks_in(files: Mapping[str, bytes]) -> dict[str, Subtask]:
    try:
        saved = json.loads(files[PREPROCESSING_FILE])
        subtasks = {name: Subtask(**entry) for name, entry in saved.items()}
        # Saved settings are data: an interpolation in them could read the environment.
        if "${" not in repr([each.settings for each in subtasks.values()]) and all(
            each.dictionary in files for each in subtasks.values() if each.dataset == "text"
        ):
            return subtasks
    except (AttributeError, TypeError, ValueError):
        pass
    raise StateError(f"its {PREPROCESSING_FILE} is damaged. Use another copy.")


def files_of_mode(files: Mapping[str, bytes], mode: str) -> dict[str, bytes]:
    kept = {name: each for name, each in subtasks_in(files).items() if each.mode == mode}
    needed = {each.dictionary: files[each.dictionary] for each in kept.values() if each.dictionary}
    return {**needed, PREPROCESSING_FILE: _format(kept).encode()}


def parse_kept_dictionary(files: Mapping[str, bytes], name: str) -> Dictionary:
    if name == TOKENIZER_FILE:
        return parse_tokenizer(files[name].decode(errors="replace"), name)
    return parse_dictionary(read_lines(io.BytesIO(files[name]), name), name)


def with_kept_inputs(files: Mapping[str, str], checkpoint: Path) -> dict[str, str]:
    """A mode that no sub-task has any more keeps its encoder, and so its part of these files."""
    earlier = read_input_files(checkpoint)
    subtasks, kept = subtasks_in({name: text.encode() for name, text in files.items()}), {}
    modes = {each.mode for each in subtasks.values()}
    for name, each in subtasks_in(earlier).items():
        if each.mode not in modes and name not in subtasks:
            subtasks[name] = each
            if each.dictionary:
                kept[each.dictionary] = earlier[each.dictionary].decode()
    return {**kept, **files, PREPROCESSING_FILE: _format(subtasks)}


def with_kept_dictionary(cfg: DictConfig, checkpoint: Path) -> DictConfig:
    """A run's config whose text, wherever that is now, gets the ids that the model learned."""
    cfg = copy.deepcopy(cfg)
    _point_at(checkpoint, _text_configs(cfg.task))
    return cfg


def without_counting(cfg: DictConfig, checkpoint: Path) -> DictConfig:
    """`with_kept_dictionary`, but only for text whose dictionary would be counted."""
    cfg = copy.deepcopy(cfg)
    dataset, storage = checked_object(cfg.dataset), checked_object(cfg.storage)
    context = TaskContext(dataset=dataset, storage=storage)

    def is_counted(text: DictConfig) -> bool:
        if text.dictionary or text.tokenizer:
            return False
        with suppress(TaskdataError):  # Loading reports it, unless the sub-task is off.
            return given_dictionary(TextCorpus(context.own_split(text, "train")[0])) is None
        return True

    # Text that comes after a dictionary shares it.
    _point_at(checkpoint, itertools.takewhile(is_counted, _text_configs(cfg.task)))
    return cfg


def _point_at(checkpoint: Path, texts: Iterable[DictConfig]) -> None:
    has_dictionary, has_tokenizer = (
        (checkpoint / name).is_file() for name in (DICTIONARY_FILE, TOKENIZER_FILE)
    )
    folder = str(checkpoint.absolute()).replace("${", "\\${")
    for text in texts if has_dictionary or has_tokenizer else ():
        tokenizes = has_tokenizer and (text.tokenizer or not has_dictionary)
        text.tokenizer, text.dictionary = (folder, None) if tokenizes else (None, folder)
        text.max_words = None


def _format(subtasks: Mapping[str, Subtask]) -> str:
    return json.dumps({name: asdict(each) for name, each in subtasks.items()}, indent=1)


def _text_configs(node: Any) -> Iterator[DictConfig]:
    if not isinstance(node, DictConfig):
        return
    if issubclass(OmegaConf.get_type(node) or dict, TextCorpusConfig):
        yield node
    for key in node:
        yield from _text_configs(node.get(key))


def _dictionary_file(dictionary: Dictionary) -> tuple[str, str]:
    if isinstance(dictionary, TokenizerDictionary):
        return TOKENIZER_FILE, dictionary.to_json()
    return DICTIONARY_FILE, format_dictionary(dictionary)
