"""Which weights of a model to start from were learned for another dictionary's ids."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from taskdata.config.saved import as_saved
from taskdata.config.sources import leaves
from taskdata.errors import StateError, TaskdataError
from taskdata.from_fairseq.checkpoint import FairseqCheckpoint
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.base import Model
from taskdata.runs.preprocessing_files import parse_kept_dictionary, read_input_files, subtasks_in

_FINGERPRINT, _SIZE = "dictionary_fingerprint", "vocab_size"


def for_other_tokens(
    model: Model,
    dictionary: Dictionary | None,
    source: Path | FairseqCheckpoint,
    source_cfg: Mapping[str, Any],
) -> set[str]:
    """Their names in the model's state dict. `dictionary` is that of this run's built-in text."""
    was, now = dict(leaves(source_cfg)), dict(leaves(as_saved(model.cfg)))
    changed = [
        key
        for key, own in now.items()
        if key.endswith(_FINGERPRINT) and own and was.get(key) not in (own, None)
    ]
    sizes = {now.get(key.removesuffix(_FINGERPRINT) + _SIZE) for key in changed}
    if dictionary is not None and _is_another(dictionary, source):
        sizes.add(len(dictionary))
    return {name for size in sizes if size for name in _with_a_row_for_each(model, size)}


def _is_another(dictionary: Dictionary, source: Path | FairseqCheckpoint) -> bool:
    """By the source's own file, since a plugin's config need not say which it was."""
    if isinstance(source, FairseqCheckpoint):
        return _is_not_fairseqs(dictionary, source)
    with suppress(TaskdataError):
        files = read_input_files(source)
        for name in filter(None, (own.dictionary for own in subtasks_in(files).values())):
            return parse_kept_dictionary(files, name).symbols != dictionary.symbols
    return False


def _is_not_fairseqs(dictionary: Dictionary, source: FairseqCheckpoint) -> bool:
    if source.vocab_size != len(dictionary):
        return False  # Its embeddings do not fit anyway.
    if found := source.find_dictionary():
        is_comparable = not (dictionary.splits_words and found.is_of_numbers)
        return is_comparable and found.symbols != dictionary.symbols
    if dictionary._is_counted:
        raise StateError(
            f"checkpoint.finetune_from_model: {source.path} does not hold its dictionary, and one "
            "that is counted from the text may give its embeddings to other words. Put its "
            "dict.txt beside it, or set the text's dictionary or tokenizer."
        )
    return False


def _with_a_row_for_each(model: Model, size: int) -> set[str]:
    """Those that grow with the vocabulary, since a width may happen to equal `size`."""
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    suspects = {name for name, shape in shapes.items() if size in shape}
    cfg = copy.deepcopy(model.cfg)
    for group in _groups(cfg):
        if getattr(group, _SIZE, None) == size:
            object.__setattr__(group, _SIZE, size + 1)
    # A plugin's model may not build without memory, or may call its size something else.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
        larger = type(model)(cfg).state_dict()
        return {name for name in suspects if larger[name].shape != shapes[name]} or suspects
    return suspects


def _groups(cfg: Any) -> Iterator[Any]:
    yield cfg
    for value in cfg.values() if isinstance(cfg, dict) else getattr(cfg, "__dict__", {}).values():
        if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
            yield from _groups(value)
