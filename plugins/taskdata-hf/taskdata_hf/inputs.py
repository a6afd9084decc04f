"""From one of taskdata's batches to the arguments of one of transformers' models."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

import taskdata

IGNORED_LABEL = -100
LABEL_KEYS = ("labels", "shift_labels")
_OUR_KEYS = {"id", "subtask", "filler", "ends_update", "nsentences", "ntokens", "mode"}
_OUR_KEYS |= {"corpus", "cu_seqlens", "max_seqlen"}


def inputs_for(
    model: torch.nn.Module,
    batch: Mapping[str, Any],
    label_names: Collection[str],
    removes_unused: bool,
) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters
    given = {**{key: batch[key] for key in batch if key != "net_input"}, **batch["net_input"]}
    if "pixel_mean" in given and "pixel_std" in given and "pixel_mean" not in parameters:
        mean, std = given.pop("pixel_mean"), given.pop("pixel_std")
        given["source"] = normalised(given["source"], mean, std)
    main = getattr(model, "main_input_name", "source")
    if "source" in given and "source" not in parameters and main not in given:
        given[main] = given.pop("source")
    if "shift_labels" in given and "target" in given:
        given.setdefault("labels", given.pop("target"))  # Without these, a model gives no loss.
    # Other rows of targets, such as BERT's, mark what is not to be predicted in their own way.
    are_labels = getattr(given.get("target"), "ndim", 0) == 1 or "target_padding_mask" in given
    if are_labels and "target" not in parameters and "labels" not in given:
        given["labels"] = given.pop("target")
        given["labels_padding_mask"] = given.pop("target_padding_mask", None)
    for key in LABEL_KEYS:
        if (padding := given.pop(f"{key}_padding_mask", None)) is not None:
            rows = padding.reshape(*padding.shape, *[1] * (given[key].ndim - padding.ndim))
            given[key] = given[key].masked_fill(rows, IGNORED_LABEL)
    padding = given.get(f"{main}_padding_mask", given.get("padding_mask"))
    if "cu_seqlens" in given:
        given |= _to_keep_samples_apart(model, given)
    elif padding is not None and "attention_mask" in parameters:
        given.setdefault("attention_mask", (~padding).long())
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())

    def is_wanted(key: str) -> bool:
        if key in parameters or key in LABEL_KEYS or key in label_names:
            return True
        is_ours = key in _OUR_KEYS or key.endswith("padding_mask")
        return not is_ours and (takes_any or not removes_unused)

    return {key: value for key, value in given.items() if is_wanted(key)}


def normalised(pixels: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Images of `dtype: uint8`, rounded just as the loader's floats are."""
    return pixels * (1 / (255 * std)) - mean / std


def _to_keep_samples_apart(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """A causal model finds a packed row's samples by their positions, with no mask or cache."""
    parameters = inspect.signature(model.forward).parameters
    if "cu_seqlens" in parameters:
        return {}
    is_causal = hasattr(model, "can_generate") and model.can_generate()
    if not is_causal or "position_ids" not in parameters:
        raise taskdata.TaskdataError(
            f"{type(model).__name__} cannot keep the samples of a packed row apart. Use a causal "
            'language model, or another sampler than "pack".'
        )
    if "labels" not in given or "shift_labels" in given:
        return {"use_cache": False}
    labels = given["labels"].masked_fill(given["position_ids"] == 0, IGNORED_LABEL)
    return {"use_cache": False, "labels": labels}
