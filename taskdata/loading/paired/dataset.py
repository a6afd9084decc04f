"""The dataset of samples with several fields. Each field is a view of the same rows."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus import digests
from taskdata.corpus.classes import Classes
from taskdata.corpus.config import FileConfig
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.split_columns import SplitColumns
from taskdata.corpus.splits.subsets import held_out
from taskdata.corpus.summary import SplitReport
from taskdata.errors import ConfigError, DataError
from taskdata.loading.collators import padding_mask
from taskdata.loading.dataset import (
    Dataset,
    Draw,
    ExtraFingerprints,
    Lengths,
    LoadTraits,
    PreloadRequest,
    SuspectIds,
    ids_of,
    pickled_state,
)
from taskdata.loading.field import Field, Inspection, content_digest
from taskdata.loading.joining import Parts, join
from taskdata.loading.paired.views import SharesLoading, ValueView


class PairedDataset(Dataset):
    """The first field is the model's input, and the first that has sizes is counted."""

    def __init__(
        self,
        cfg: FileConfig,
        split: str,
        columns: SplitColumns,
        views: Mapping[str, Dataset],
        anchor: str,
        inputs: Sequence[str],
    ) -> None:
        """The column of the field `anchor` says what the rows are. The model takes `inputs`."""
        self._other_inputs = {name: views[name] for name in inputs[1:]}
        self._views, self._anchor, self._count = dict(views), views[anchor], len(columns)
        self._first = first = next(iter(views.values()))
        self._place_of = columns.place_of if isinstance(self._anchor, ValueView) else None
        for view in views.values():
            if isinstance(view, ValueView):
                view.address = self._place_of or self._anchor.address
        self._counted = next((name for name, v in views.items() if v.sizes is not None), None)
        counted = views[self._counted] if self._counted else first
        self.mode, self.sizes = first.mode, counted.sizes
        self.default_limits = first.default_limits
        self.too_long_advice = counted.too_long_advice.replace(
            "{key}", f"{{key}}.fields.{self._counted}"
        )
        self._note_traits()
        self.skipped_at_indexing = columns.skipped
        self._groups = _loading_together(views)
        #: The field whose chances each has.
        self._drawn_as = {name: getattr(view, "cropped_with", name) for name, view in views.items()}
        self._labelled = next((v for v in views.values() if v.mode == "label"), None)
        classes = getattr(self._labelled, "class_numbers", None) or Classes()
        #: The names of the classes of the first `label` field, in the order of their numbers.
        self.classes = classes.names
        self._report = SplitReport(
            columns.summary, classes, cfg.valid_fraction, split == cfg.train_split
        )
        self._keep_rows(cfg, split, columns)

    def __len__(self) -> int:
        return self._count if self.ids is None else len(self.ids)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "sizes")

    def address(self, index: int) -> str:
        return self._anchor.address(index)

    def sample_name(self, index: int) -> str | None:
        return self._anchor.sample_name(index)

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """Those of the first `label` field, if there is one."""
        return None if self._labelled is None else self._labelled.load(ids)

    def image_sizes(self, ids: np.ndarray) -> np.ndarray:
        if not hasattr(self._first, "image_sizes"):
            raise ConfigError("This sampler sizes the first field, which is no image. Remove it.")
        return self._first.image_sizes(ids)

    @property
    def input_size(self) -> int | None:
        return getattr(self._first, "input_size", None)

    def describe(self) -> str:
        labels = self.labels(ids_of(self))
        dropped = [f"{self._filtered:,} under min_sample_size"] if self._filtered else []
        return f"{self._report.line(len(self), labels, dropped)} Fields: {', '.join(self._views)}."

    def fingerprint(self) -> str:
        """Their names and order count too: each field's crops follow from those."""
        return keys.digest(*(f"{n} {view.fingerprint()}" for n, view in self._views.items()))

    def extra_fingerprints(self) -> ExtraFingerprints:
        known = [view.extra_fingerprints().digests for view in self._views.values()]
        return ExtraFingerprints(digests.joined(known))

    def encoder_settings(self) -> dict[str, Any]:
        return self._first.encoder_settings()

    def other_inputs(self) -> Mapping[str, Dataset]:
        return self._other_inputs

    def input_field(self) -> Field:
        return self._first.input_field()

    def named_fields(self) -> dict[str, Field]:
        return {name: view.input_field() for name, view in self._views.items()}

    def describe_lengths(self) -> Lengths | None:
        return self._views.get(self._counted or "", self._first).describe_lengths()

    def suspect_ids(self) -> SuspectIds:
        kinds = zip(*(view.suspect_ids() for view in self._views.values()), strict=True)
        found = (np.unique(np.concatenate(kind)).astype(np.int64) for kind in kinds)
        return SuspectIds(*map(self._in_split, found))

    def expect_training(self) -> None:
        for view in self._views.values():
            view.expect_training()

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        for view in self._views.values():
            if view.ids is None or self.ids is not None:
                view.ids = self.ids  # So that only this side of `valid_fraction` is preloaded.
            view.expect_reads(run_length, preload)
        self._note_traits()

    def file_columns(self) -> list[tuple[int, FileColumn]]:
        return [found for name, *_ in self._groups for found in self._views[name].file_columns()]

    def load(self, ids: np.ndarray) -> dict[str, Any]:
        return {name: view.load(ids) for name, view in self._views.items()}

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for name, *others in self._groups:
            view: Any = self._views[name]
            if others:
                together = view.load_shared([self._views[n] for n in (name, *others)], draw)
                loaded |= dict.fromkeys((name, *others), together)
            else:
                own_keys = [self._key_of(name, key) for key in echo_keys]
                loaded[name] = view.load_for(self._draw_of(name, draw), own_keys)
        return loaded

    def transform(self, loaded: dict[str, Any], draw: Draw) -> dict[str, Any]:
        batch: dict[str, Any] = {"fields": {}}
        for name, view in self._views.items():
            made = view.transform(loaded[name], self._draw_of(name, draw))
            inputs = _checked(made["net_input"], name, len(draw.ids))
            batch["fields"][name] = entry = {
                **inputs,
                **made.get("beside", {}),
                "mode": str(view.mode),
            }
            if name == self._counted and "padding_mask" not in entry:
                entry["padding_mask"] = padding_mask(
                    np.full(len(draw.ids), inputs["source"].shape[1])
                )
            if "padding_mask" in entry:
                entry.setdefault(
                    "lengths", np.count_nonzero(~np.asarray(entry["padding_mask"]), axis=1)
                )
            if name == self._counted:
                batch["ntokens"] = int(entry["lengths"].sum())
            if view is self._first:
                batch["net_input"] = {k: v for k, v in inputs.items() if k != "lengths"}
                batch |= {"target": made["target"]} if "target" in made else {}
            if view is self._labelled:
                batch["target"] = entry["target"] = entry["source"]
        return batch

    def pad_values(self) -> Mapping[str, float]:
        return self._first.pad_values()

    def joined(self, parts: Parts) -> PairedDataset:
        """Field by field."""
        other = copy.copy(self)
        other._views = {
            name: join(parts.each(lambda part, name=name: part._views[name]))  # type: ignore[misc]
            for name in self._views
        }
        other._first = next(iter(other._views.values()))
        if self._labelled is not None:
            other._labelled = next(v for v in other._views.values() if v.mode == "label")
            other.classes = list(other._labelled.input_field().classes)  # type: ignore[attr-defined]
        if any(part._groups != self._groups for part in parts.datasets):
            other._groups = [[name] for name in self._views]
        return other

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        """Rows are copies if all their fields are, but leak if just their files do."""
        by_field = {
            n: view.inspect_samples(self._draw_of(n, draw)) for n, view in self._views.items()
        }
        anchor = next(name for name, view in self._views.items() if view is self._anchor)

        def joined(row: int) -> Inspection:
            parts = {name: found[row] for name, found in by_field.items()}
            faults = ((p.fault[0], f'"{n}": {p.fault[1]}') for n, p in parts.items() if p.fault)
            return Inspection(
                parts[anchor].digest and content_digest([part.digest for part in parts.values()]),
                next(faults, None),
                rate=max(part.rate for part in parts.values()),
                tokens=sum(part.tokens for part in parts.values()),
                unknown=sum(part.unknown for part in parts.values()),
                leak_digest=parts[anchor].digest,
                speaker=max(part.speaker for part in parts.values()),
            )

        return list(map(joined, range(len(draw.ids))))

    def _keep_rows(self, cfg: FileConfig, split: str, columns: SplitColumns) -> None:
        is_kept = np.ones(self._count, bool)
        if cfg.valid_fraction and cfg.subsets_for(split).is_train:
            is_held = held_out(columns.side_keys(), cfg.valid_fraction, columns.address)
            is_kept = is_held if split != cfg.train_split else ~is_held
        own = [view.ids for view in self._views.values() if view.ids is not None]
        ids = functools.reduce(np.intersect1d, own, np.flatnonzero(is_kept))
        self._filtered = np.count_nonzero(is_kept) - len(ids)
        if not len(ids):
            raise DataError(f"{columns.address}: all rows are under min_sample_size. Lower it.")
        self.ids = None if len(ids) == self._count else ids.astype(np.uint32)

    def _note_traits(self) -> None:
        self.load_traits = LoadTraits.of_all([view.load_traits for view in self._views.values()])

    def _key_of(self, name: str, pass_key: int) -> int:
        """The first field has the crops of a task with just that one. Others have their own."""
        name = self._drawn_as[name]
        return (
            pass_key if self._views[name] is self._first else keys.derive(pass_key, "field", name)
        )

    def _draw_of(self, name: str, draw: Draw) -> Draw:
        return replace(draw, pass_key=self._key_of(name, draw.pass_key))


def _loading_together(views: Mapping[str, Dataset]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name, view in views.items():
        key = view.sharing_key() if isinstance(view, SharesLoading) else name
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def _checked(inputs: Mapping[str, Any], name: str, count: int) -> Mapping[str, Any]:
    if len(getattr(inputs.get("source"), "shape", ())) < 1 or len(inputs["source"]) != count:
        raise ConfigError(
            f'The field "{name}" must give an array "source" with a row for each sample. '
            "Mend its transform."
        )
    return inputs
