"""`checkpoint.finetune_from_model`: a new run starts with the weights of a saved model that fit."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from taskdata.config.saved import as_saved
from taskdata.config.sources import leaves
from taskdata.criteria.attached import criteria_of
from taskdata.criteria.objective import fitting_head
from taskdata.errors import StateError, TaskdataError
from taskdata.from_fairseq.checkpoint import FairseqCheckpoint, is_fairseq_file, read_checkpoint
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.base import CRITERIA_NAME, Model
from taskdata.models.encoders.text import with_positions
from taskdata.runs.checkpoints import read_state
from taskdata.runs.preprocessing import kept_dictionary, read_input_files
from taskdata.runs.restore import (
    find_checkpoint,
    find_export,
    prefixed,
    read_record,
    read_weights,
    shapes_of,
)
from taskdata.runs.tensor_files import load_tensors, saved_shapes
from taskdata.system.ranks import Ranks

logger = logging.getLogger(__name__)

_TRANSFORMER_KEYS = (".embed_dim", ".depth", ".prenet_depth", ".num_heads", ".mlp_ratio")
_FINGERPRINT, _SIZE = "dictionary_fingerprint", "vocab_size"


def start_from(path: str, model: Model, dictionary: Dictionary | None, ranks: Ranks) -> None:
    """`dictionary` is that of this run's text."""
    tensors, cfg = prefixed("model", model.state_dict()), as_saved(model.cfg)
    # A checkpoint is not read whole, since each rank needs only its shards of it.
    whole = fairseqs = None
    if source := find_export(path):
        state, whole = read_record(source), prefixed("model", read_weights(source))
    elif is_fairseq_file(path):
        fairseqs = read_checkpoint(path)
        source, state = fairseqs.path, {"model": fairseqs.config}
        _refuse_another_transformer(source, config_changes(fairseqs.config, cfg))
        whole = prefixed("model", fairseqs.tensors())
    else:
        source = find_checkpoint(path, ranks)
        state = read_state(source)
    saved_cfg, saved = state["model"], saved_shapes(source) if whole is None else shapes_of(whole)
    saved_names = _saved_names(tensors, model, state.get("criteria", {}))

    def fill(wanted: Mapping[str, torch.Tensor]) -> None:
        wanted = {saved_names[name]: tensor for name, tensor in wanted.items()}
        return load_tensors(wanted, source) if whole is None else _copy_tensors(wanted, whole)

    sizes = _sizes_of_changed_dictionaries(saved_cfg, cfg)
    if dictionary is not None and _learned_other_tokens(fairseqs or source, dictionary):
        sizes.add(len(dictionary))
    by_token = {
        f"model.{name}" for size in sizes if size for name in model.token_weight_names(size)
    }
    if untrained := sorted(by_token & saved.keys()):
        logger.warning(
            "%s was trained with another dictionary, so these start untrained: %s",
            *(source, ", ".join(untrained)),
        )
    usable = {n: saved[was] for n, was in saved_names.items() if was in saved and n not in by_token}
    fitting = {
        name: tensors[name] for name, shape in usable.items() if shape == tensors[name].shape
    }
    changes = config_changes(saved_cfg, cfg)
    differences = "; ".join(changes.values()) or "no key differs"
    if not fitting:
        raise StateError(
            f"checkpoint.finetune_from_model: no weight of {source} fits this model "
            f"({differences}). Undo that, or remove the key."
        )
    fill(fitting)
    students = {f"model.{own}": f"model.{its}" for own, its in model.teacher_names().items()}
    for name in usable.keys() - fitting.keys():
        is_positions = students.get(name, name).endswith("frontend.positions")
        if is_positions and usable[name][1:] == tensors[name].shape[1:]:
            fill({name: (table := torch.empty(usable[name]))})
            fitting[name] = tensor = tensors[name]
            _copy_tensors({name: tensor}, {name: with_positions(table, len(tensor))})
    taken = {saved_names[name] for name in fitting}
    is_other_model = usable.keys() - fitting.keys() or _transformer_changes(changes)
    for name, student in students.items():
        # Where the source has no teacher, a random one would undo what its student has learned.
        if name not in fitting and student in fitting:
            value, fitting[name] = tensors[student], tensors[name]
            value = value.full_tensor() if isinstance(value, DTensor) else value
            _copy_tensors({name: tensors[name]}, {name: value})
    logger.log(
        logging.WARNING if is_other_model else logging.INFO,
        "Starting from %s, which fits %d of this model's %d tensors (%s)",
        *(source, len(fitting), len(tensors), differences),
    )
    had = [name for name in saved if name.startswith("model.")]
    for title, some, every in [
        ("Taken", fitting.keys(), tensors),
        ("New", tensors.keys() - fitting.keys(), tensors),
        ("Dropped", set(had) - taken, had),
    ]:
        logger.info("%s: %s", title, ", ".join(_modules_of(some, every)) or "none")


def _saved_names(
    tensors: Mapping[str, Any], model: Model, saved_criteria: Mapping[str, Any]
) -> dict[str, str]:
    """What each would be called there. A head for other classes is no use, whatever its size."""
    names = {name: name for name in tensors}
    for subtask, criterion in criteria_of(model).items():
        own, found = (
            f"model.{CRITERIA_NAME}.{subtask}.",
            fitting_head(saved_criteria, subtask, criterion),
        )
        for name in [name for name in names if name.startswith(own)]:
            if found is None:
                del names[name]
            else:
                names[name] = f"model.{CRITERIA_NAME}.{found}.{name.removeprefix(own)}"
    return names


def _modules_of(some: Collection[str], every: Iterable[str]) -> list[str]:
    """The largest modules that hold just `some` of these weights, down to a sub-task or a mode."""

    def above(name: str) -> list[str]:
        parts = name.split(".")[1:]
        least = 2 if parts[0] in (CRITERIA_NAME, "encoders") else 1
        return [".".join(parts[:n]) for n in range(min(least, len(parts)), len(parts) + 1)]

    mixed = {module for name in every if name not in some for module in above(name)}
    return sorted({next(m for m in above(name) if m not in mixed) for name in some})


def config_changes(saved: Mapping[str, Any], cfg: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key that both model configs have, with different values."""
    was = dict(leaves(saved, "model."))
    return {
        key: f"{key} was {was[key]} and is now {value}"
        for key, value in leaves(cfg, "model.")
        if key in was and was[key] != value
    }


@torch.no_grad()
def _copy_tensors(tensors: Mapping[str, torch.Tensor], whole: Mapping[str, torch.Tensor]) -> None:
    """Fills `tensors` in place, like `load_tensors`, from ones that every rank has in full."""
    for name, tensor in tensors.items():
        value = whole[name].to(tensor.device, tensor.dtype)
        if isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, tensor.placements
            value = distribute_tensor(value, mesh, placements, src_data_rank=None)
        tensor.copy_(value)


def _transformer_changes(changes: Mapping[str, str]) -> list[str]:
    return [change for key, change in changes.items() if key.endswith(_TRANSFORMER_KEYS)]


def _refuse_another_transformer(source: Path, changes: Mapping[str, str]) -> None:
    """Released models split their blocks between prenet and trunk otherwise than their recipes."""
    if fatal := _transformer_changes(changes):
        raise StateError(
            f"checkpoint.finetune_from_model: {source} holds another transformer: "
            f"{'; '.join(fatal)}. Set those keys to the file's values."
        )


def _sizes_of_changed_dictionaries(saved: Mapping[str, Any], cfg: Mapping[str, Any]) -> set[Any]:
    """By the keys that a model takes from its dataset's `encoder_settings`."""
    was, now = dict(leaves(saved)), dict(leaves(cfg))
    return {
        now.get(key.removesuffix(_FINGERPRINT) + _SIZE)
        for key, value in now.items()
        if key.endswith(_FINGERPRINT) and value and was.get(key) not in (value, None)
    }


def _learned_other_tokens(source: Path | FairseqCheckpoint, dictionary: Dictionary) -> bool:
    """By the source's own file, since a plugin's config need not say which it was."""
    if isinstance(source, Path):
        with suppress(TaskdataError):
            kept = kept_dictionary(read_input_files(source))
            return isinstance(kept, Dictionary) and kept.symbols != dictionary.symbols
        return False
    if source.vocab_size != len(dictionary):
        return False  # Its embeddings do not fit anyway.
    if found := source.find_dictionary():
        is_comparable = not (dictionary.splits_words and found.is_of_numbers)
        return is_comparable and found.symbols != dictionary.symbols
    if dictionary.is_counted:
        raise StateError(
            f"checkpoint.finetune_from_model: {source.path} does not hold its dictionary, and one "
            "that is counted from the text may give its embeddings to other words. Put its "
            "dict.txt beside it, or set the text's dictionary or tokenizer."
        )
    return False
