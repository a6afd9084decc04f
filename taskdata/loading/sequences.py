"""Collators that bring sequences to one length: by padding them, or by cropping them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.errors import ConfigError, DataError, suggest
from taskdata.loading.arrays import axis_count, filled_for, nested
from taskdata.loading.collators import (
    Collator,
    DefaultCollator,
    DefaultCollatorConfig,
    is_number_list,
    mask_key,
    require_same_keys,
)
from taskdata.registry import register_collator

#: The keys that lead to a value, through nested dicts.
KeyPath = tuple[str, ...]
#: The values of a batch's samples, by the path of their key.
Values = dict[KeyPath, list[Any]]


@dataclass
class SequencesConfig(ComponentConfig):
    sequences: list[str] | None = setting(
        None, "The keys to work on. By default source or the first array, and all as long as it."
    )


@dataclass
class PadCollatorConfig(SequencesConfig):
    axes: list[int] = setting([0], "The axes of a sample to pad: [-2, -1] for images.")
    length: int | None = setting(None, "Pad to this length, not to the longest.", at_least=1)
    multiple: int = setting(1, "Round the length up to a multiple of this.", at_least=1)
    left: bool = setting(False, "Pad at the start instead of the end.")
    pad_value: float = setting(0, "What sequences are padded with.")
    pad_values: dict[str, float] = setting({}, "Overrides pad_value by key, as {target: -100}.")

    def check(self) -> None:
        if not self.axes:
            raise ConfigError("axes is empty. Give at least one, such as [0].")
        if self.length and self.length % self.multiple:
            raise ConfigError(
                f"length ({self.length}) is no multiple of {self.multiple}. Keep one."
            )


@register_collator("pad", dataclass=PadCollatorConfig)
class PadCollator(Collator):
    """Pads sequences along any axes, and always gives their padding masks."""

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = _columns(samples)
        chosen = _sequences(columns, self.cfg.sequences, self.cfg.axes)
        for name in self.cfg.pad_values:
            _path(name, columns)
        uneven = [path for path in columns if path not in chosen and _is_uneven(columns[path])]
        done: dict[KeyPath, Any] = {}
        for path in [*chosen, *uneven]:
            mask_path = (*path[:-1], mask_key(path[-1]))
            if mask_path in columns or mask_path in done:
                raise ConfigError(
                    f'The collator "pad" makes "{mask_path[-1]}". Rename the samples\'.'
                )
            done[path], mask = self._pad(".".join(path), columns.pop(path), path in chosen)
            done[mask_path] = mask
            if path == chosen[0]:
                done["ntokens",] = int((~mask).sum())
        return _joined(done, columns)

    def _pad(self, name: str, arrays: list[Any], is_chosen: bool) -> tuple[Any, np.ndarray]:
        cfg = self.cfg
        axes = sorted(_axes(name, arrays, cfg.axes))
        shape = np.max([array.shape for array in arrays], axis=0)
        if is_chosen:
            if cfg.length and shape[axes].max() > cfg.length:
                raise DataError(
                    f'"{name}" is {shape[axes].max()} long, over the collator\'s length '
                    f'({cfg.length}). Raise that, or use the collator "crop".'
                )
            shape[axes] = cfg.length or -(-shape[axes] // cfg.multiple) * cfg.multiple
        value = cfg.pad_values.get(name, cfg.pad_value)
        padded = filled_for(arrays, (len(arrays), *shape.tolist()), value)
        mask = np.ones((len(arrays), *shape[axes]), bool)
        for row, array in enumerate(arrays):
            starts = shape - array.shape if cfg.left else 0 * shape
            box = [slice(at, at + size) for at, size in zip(starts, array.shape, strict=True)]
            padded[row][tuple(box)] = array
            mask[row][tuple(box[axis] for axis in axes)] = False
        return padded, mask


@dataclass
class CropCollatorConfig(SequencesConfig):
    axis: int = setting(0, "The axis of a sample to crop: -1 for (channels, time).")
    max_length: int | None = setting(None, "Crop to this, if all are longer.", at_least=1)
    random: bool = setting(True, "Start each crop at a random place, not at the start.")


@register_collator("crop", dataclass=CropCollatorConfig)
class CropCollator(Collator):
    """Crops sequences to the batch's shortest. Those of one sample are cut at the same place."""

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        cfg, columns = self.cfg, _columns(samples)
        chosen = _sequences(columns, cfg.sequences, [cfg.axis])
        lengths = np.array(_extents(columns[chosen[0]], [cfg.axis]))[:, 0]
        length = int(min(lengths.min(), cfg.max_length or lengths.max()))
        starts = np.random.randint(lengths - length + 1) if cfg.random else 0 * lengths
        for path in chosen:
            name, arrays = ".".join(path), columns[path]
            (axis,) = _axes(name, arrays, [cfg.axis])
            if [array.shape[axis] for array in arrays] != lengths.tolist():
                raise DataError(
                    f'"{name}" is not as long as "{".".join(chosen[0])}", so they cannot be '
                    "cropped together. Take one out of the collator's sequences."
                )
            columns[path] = [
                array[(slice(None),) * axis + (slice(start, start + length),)]
                for array, start in zip(arrays, starts.tolist(), strict=True)
            ]
        columns.pop(("ntokens",), None)  # The samples' own would count what was cut off.
        return _joined({("ntokens",): length * len(samples)}, columns)


def _columns(samples: Sequence[Mapping[str, Any]], above: KeyPath = ()) -> Values:
    require_same_keys(samples)
    columns: Values = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        if isinstance(first, Mapping):
            columns.update(_columns(values, (*above, key)))
        else:
            are_rows = all(map(is_number_list, values))  # As tokenizers give.
            columns[(*above, key)] = list(map(np.array, values)) if are_rows else values
    return columns


def _sequences(columns: Values, named: list[str] | None, axes: list[int]) -> list[KeyPath]:
    """The paths to work on. The first decides the number of tokens."""
    arrays = {path: values for path, values in columns.items() if axis_count(values[0])}
    if named:
        return list(dict.fromkeys(_path(name, arrays) for name in named))
    if not arrays:
        raise ConfigError('The samples have no array to work on. Use the collator "default".')
    lead = next((path for path in arrays if path[-1] == "source"), next(iter(arrays)))
    _axes(".".join(lead), arrays[lead], axes)
    extents = _extents(arrays.pop(lead), axes)
    return [lead, *(path for path in arrays if _extents(arrays[path], axes) == extents)]


def _path(name: str, columns: Values) -> KeyPath:
    paths = {".".join(path): path for path in columns}
    if name not in paths:
        raise ConfigError(f'The collator names "{name}", which is no array. {suggest(name, paths)}')
    return paths[name]


def _axes(name: str, arrays: list[Any], axes: list[int]) -> set[int]:
    """`axes` counted from the front, if the arrays differ along no other."""
    first = tuple(arrays[0].shape)
    if not all(-len(first) <= axis < len(first) for axis in axes):
        raise DataError(f'"{name}" has shape {first}, which lacks the collator\'s axes {axes}.')
    counted = {axis % len(first) for axis in axes}
    for shape in (tuple(array.shape) for array in arrays):
        others = (axis for axis in range(len(first)) if axis not in counted)
        if len(shape) != len(first) or any(shape[axis] != first[axis] for axis in others):
            raise DataError(
                f'"{name}" has shapes {first} and {shape}, which differ along more than the '
                f"collator's axes {axes}. Set those to where the lengths are."
            )
    return counted


def _extents(arrays: list[Any], axes: list[int]) -> list[list[int]]:
    return [[a.shape[axis] for axis in axes if -a.ndim <= axis < a.ndim] for a in arrays]


def _joined(done: dict[KeyPath, Any], rest: Values) -> dict[str, Any]:
    """The batch, with the other keys joined as the default collator does."""
    join = DefaultCollator(DefaultCollatorConfig())
    for path, values in rest.items():
        for key, value in join([{path[-1]: value} for value in values]).items():
            done[(*path[:-1], key)] = value
    return nested(done)


def _is_uneven(values: list[Any]) -> bool:
    return axis_count(values[0]) > 0 and len({tuple(value.shape) for value in values}) > 1
