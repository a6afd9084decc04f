"""The dataset of several corpora, whose samples share batches."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus.file_column import FileColumn
from taskdata.errors import ConfigError, DataError
from taskdata.loading.dataset import (
    Dataset,
    Lengths,
    LoadTraits,
    SuspectIds,
    class_names,
    id_count,
    ids_of,
    pickled_state,
)
from taskdata.loading.draw import Draw
from taskdata.loading.field import Field
from taskdata.loading.joining import BlendDraw, Parts, join
from taskdata.planning.samplers.blend import ID_BITS, ID_MASK

_MOST_DESCRIBED = 8


class BlendedDataset(Dataset):
    """Its own ids count through its `corpora`. Those of a batch count within each one's."""

    def __init__(self, corpora: Mapping[str, Dataset], trained_on: BlendedDataset | None) -> None:
        self.corpora, self._names = dict(corpora), list(corpora)
        self._numbers = {name: number for number, name in enumerate(corpora)}
        self._keys = np.array([keys.derive("corpus", name) for name in corpora], np.uint64)
        parts = self._parts = list(corpora.values())
        #: Where each corpus's ids begin, and then where all end.
        self.bounds = np.cumsum([0, *map(id_count, parts)])
        if self.bounds[-1] > ID_MASK:
            raise DataError(f"The corpora have over {ID_MASK:,} samples. Make some a sub-task.")
        first, self._count = parts[0], sum(map(len, parts))
        self.mode, self.default_limits = first.mode, first.default_limits
        sizes = [part.sizes for part in parts if part.sizes is not None]
        if 0 < len(sizes) < len(parts):
            raise DataError("Only some of the corpora have sizes. Give all of them sizes, or none.")
        self.sizes = np.concatenate(sizes) if sizes else None
        if any(part.ids is not None for part in parts):
            self.ids = self.all_of(list(map(ids_of, parts))).astype(np.uint32)
        self.skipped_at_indexing = [line for part in parts for line in part.skipped_at_indexing]
        self._joined: Dataset = join(Parts(parts, self.bounds, trained_on and trained_on._joined))
        #: The names of all corpora's classes, in the order of their labels.
        self.classes = class_names(self._joined)
        self.note_traits()

    def __len__(self) -> int:
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "sizes", "skipped_at_indexing")

    def all_of(self, ids: Sequence[np.ndarray]) -> np.ndarray:
        """From some ids of each corpus."""
        return np.concatenate([own + first for own, first in zip(ids, self.bounds, strict=False)])

    def note_traits(self) -> None:
        """Call it again once the corpora know how they will be read."""
        traits = [part.load_traits for part in self._parts]
        self.load_traits = replace(
            LoadTraits.of_all(traits),
            is_instant=all(own.is_instant for own in traits),
            lasting_settings=traits[0].lasting_settings,
        )

    def identify(self, ids: np.ndarray) -> dict[str, Any]:
        numbers, own_ids = self._located(ids)
        return {"id": own_ids, "corpus": [self._names[number] for number in numbers.tolist()]}

    def ids_in(self, batch: Mapping[str, Any]) -> list[int]:
        firsts = self.bounds[[self._numbers[name] for name in batch["corpus"]]].tolist()
        ids = zip(batch["id"].tolist(), firsts, strict=True)
        return [index if index < 0 else first + index for index, first in ids]

    def address(self, index: int) -> str:
        number, own_id = self._located(np.int64(index))
        return self._parts[number].address(int(own_id))

    def sample_name(self, index: int) -> str | None:
        number, own_id = self._located(np.int64(index))
        return self._parts[number].sample_name(int(own_id))

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        return self._joined.labels(ids)  # type: ignore[attr-defined]

    def describe(self) -> str:
        shown = self._names if len(self._names) <= _MOST_DESCRIBED else []
        count = f"{len(self._names):,} corp{'us' if len(self._names) == 1 else 'ora'}"
        lines = (f" {name}: {self.corpora[name].describe()}" for name in shown)
        return f"{len(self):,} samples in {count}.{''.join(lines)}"

    def encoder_settings(self) -> dict[str, Any]:
        first, *others = (part.encoder_settings() for part in self._parts)
        maxima = (key for key in first if key.startswith("max_"))
        return first | {key: max(own[key] for own in (first, *others)) for key in maxima}

    def other_inputs(self) -> Mapping[str, Dataset]:
        return self._parts[0].other_inputs()

    def input_field(self) -> Field:
        return self._joined.input_field()

    def named_fields(self) -> Mapping[str, Field]:
        return self._joined.named_fields()

    def pad_values(self) -> Mapping[str, float]:
        return self._parts[0].pad_values()

    def describe_lengths(self) -> Lengths | None:
        each: list[Any] = [found for part in self._parts if (found := part.describe_lengths())]
        if not each:
            return None

        def lengths(ids: np.ndarray) -> np.ndarray:
            numbers, own_ids = self._located(np.sort(ids))
            groups = np.split(own_ids, numbers.searchsorted(np.arange(1, len(each))))
            return np.concatenate([own.of(some) for own, some in zip(each, groups, strict=True)])

        def crop(ids: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            (numbers, own_ids), whole = self._located(ids), np.empty(len(ids), np.int64)
            for number in np.unique(numbers).tolist():
                some = own_ids[is_own := numbers == number]
                whole[is_own] = each[number].crop(some, np.array([0, len(some)]))[0]
            return whole, each[0].crop_sizes(whole, bounds)

        return replace(
            each[0],
            of=lengths,
            crop=crop if each[0].crop_sizes else None,
            total_sound=sum(own.total_sound or 0 for own in each) or None,
            filtered=sum(own.filtered for own in each),
        )

    def suspect_ids(self) -> SuspectIds:
        """Any corpus may have been moved, so the first sample of each is among them."""
        unreadable, missing = zip(*(part.suspect_ids() for part in self._parts), strict=True)
        firsts = [0 if part.ids is None else int(part.ids[0]) for part in self._parts]
        missing = tuple(map(np.append, missing, firsts))
        return SuspectIds(self.all_of(unreadable), self.all_of(missing))

    def with_settings(self, saved: Mapping[str, Any]) -> BlendedDataset:
        parts = [part.with_settings(saved) for part in self._parts]
        if parts[0].load_traits.lasting_settings == self.load_traits.lasting_settings:
            return self
        other = copy.copy(self)
        other._parts, other._joined = parts, join(Parts(parts, self.bounds))
        other.note_traits()
        return other

    def file_columns(self) -> list[tuple[int, FileColumn]]:
        parts = zip(self.bounds.tolist(), self._parts, strict=False)
        return [(start + first, own) for start, part in parts for first, own in part.file_columns()]

    def load(self, ids: np.ndarray) -> Any:
        return self._joined.load(ids.astype(np.int64, copy=False) & ID_MASK)

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> Any:
        if type(self._joined).load_for is Dataset.load_for:  # It has no use for the keys.
            return self.load(draw.ids)
        return self._joined.load_for(self._with_keys(draw), echo_keys)

    def transform(self, loaded: Any, draw: Draw) -> dict[str, Any]:
        batch = self._joined.transform(loaded, draw := self._with_keys(draw))
        if "corpus" in batch:
            raise ConfigError("The key \"corpus\" is a blend's own. Rename the dataset's.")
        if "ntokens" not in batch and self._parts[0].sizes is not None:
            owners = zip(*self._located(draw.ids), strict=True)
            batch["ntokens"] = sum(int(self._parts[n].sizes[own]) for n, own in owners)
        return batch

    def _located(self, ids: Any) -> tuple[Any, Any]:
        """Each one's corpus, and its id there."""
        ids = ids.astype(np.int64, copy=False) & ID_MASK
        numbers = self.bounds.searchsorted(ids, "right") - 1
        return numbers, ids - self.bounds[numbers]

    def _with_keys(self, draw: Draw) -> BlendDraw:
        ids = draw.ids.astype(np.int64, copy=False)
        (numbers, own_ids), passes = self._located(ids), ids >> ID_BITS
        return BlendDraw(
            *(ids & ID_MASK, draw.pass_key, draw.training, draw.shape, draw.row_size),
            own_ids=own_ids,
            passes=passes,
            salts=keys.derive_each(self._keys[numbers], passes),
        )
