"""The files that say how a run's data becomes the model's input. Each checkpoint keeps them."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.text.corpus import TextCorpusConfig
from taskdata.modalities.text.dataset import TextDataset
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE, format_dictionary
from taskdata.modalities.text.tokenizer import TOKENIZER_FILE, TokenizerDictionary
from taskdata.tasks.base import Task

PREPROCESSING_FILE = "preprocessing.json"
# The keys that bear on a sample in validation. None of them is a path or a secret.
_KEPT_KEYS: dict[type, tuple[str, tuple[str, ...]]] = {
    AudioDataset: ("audio", ("sample_rate", "normalize", "max_sample_size", "transform")),
    ImageDataset: ("image", ("input_size", "mean", "std", "transform")),
    TextDataset: ("text", ("tokens_per_sample", "shorten_method")),
}


def input_files(task: Task, split: str) -> dict[str, str]:
    """Their texts by name, for a task that has loaded `split`."""
    files: dict[str, str] = {}
    subtasks = {}
    for part in task._parts(task.dataset(split)):
        dataset, keys = _KEPT_KEYS.get(type(part.dataset), (None, ()))
        settings = {key: getattr(part.dataset.cfg, key) for key in keys}
        subtasks[part.name] = {"mode": part.mode, "dataset": dataset, "settings": settings}
        if dataset == "text":
            # Text sub-tasks have the same ids, but one may split at spaces and another tokenize.
            name, text = _dictionary_file(part.dataset.dictionary)
            files.setdefault(name, text)
            subtasks[part.name]["dictionary"] = name
    return {**files, PREPROCESSING_FILE: json.dumps(subtasks, indent=1)}


def with_kept_dictionary(cfg: DictConfig, checkpoint: Path) -> DictConfig:
    """A run's config whose text, wherever that is now, gets the ids that the model learned."""
    cfg = copy.deepcopy(cfg)
    has_dictionary, has_tokenizer = (
        (checkpoint / name).is_file() for name in (DICTIONARY_FILE, TOKENIZER_FILE)
    )
    folder = str(checkpoint.absolute()).replace("${", "\\${")
    for text in _text_configs(cfg.task) if has_dictionary or has_tokenizer else ():
        tokenizes = has_tokenizer and (text.tokenizer or not has_dictionary)
        text.tokenizer, text.dictionary = (folder, None) if tokenizes else (None, folder)
        text.max_words = None
    return cfg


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
