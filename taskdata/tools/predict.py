"""Runs a saved model on files: the work of `taskdata predict`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from taskdata.addresses import public
from taskdata.corpus.formats.text import PLAIN_EXTENSIONS
from taskdata.corpus.locations import locate
from taskdata.criteria.attached import criteria_of, criterion_for
from taskdata.errors import ConfigError, DataError, blame, suggest, summarise
from taskdata.evaluation.dump import rows_of
from taskdata.loading.collators import padding_mask
from taskdata.loading.field import Transform
from taskdata.models.base import Model, device_of
from taskdata.runs.preprocessing import Preprocessor
from taskdata.storage.store import Store
from taskdata.system.compression import unpacked, without_suffix
from taskdata.system.parallel import thread_map
from taskdata.system.text import read_lines

Line = dict[str, Any]
#: The most positions in a batch, padding counted: a minute of sound.
_BATCH_POSITIONS = 1_000_000


class Input(NamedTuple):
    #: As the user would spell it.
    name: str
    store: Store
    address: str
    #: The entry of `preprocessing.json` that it goes through.
    route: str


class _Sample(NamedTuple):
    #: The start of its line.
    line: Line
    route: str
    inputs: dict[str, Any] | None


@dataclass
class Predictor:
    model: Model
    preprocess: Preprocessor
    subtask: str | None
    transform: Transform
    batch_size: int
    workers: int

    def find(self, paths: Sequence[str]) -> list[Input]:
        """Of a folder or a pattern, the files that the model takes, in order of their paths."""
        saved, routes, found = self.preprocess.subtasks, self._routes(), []
        with_files = [route for route in routes if saved[route].extensions]
        for path in paths:
            (place,) = locate([path], None)
            if place.is_one_file:
                # The user has chosen it, so a model with one kind of input takes any name.
                route = self._chosen(self._taking(path, routes) or routes, path)
                found.append(Input(public(path), place.store, place.store.root, route))
                continue
            before, is_folder = len(found), place.matched is None
            for file in place.tree(()).files:
                address = place.address(file.name)
                # Text in a folder of sound or pictures is about those.
                if taking := self._taking(file.name, (is_folder and with_files) or routes):
                    name = os.path.join(public(path), file.name) if is_folder else public(address)
                    found.append(Input(name, place.store, address, self._chosen(taking, name)))
            if len(found) == before:
                if not any(saved[route].has_field for route in routes):
                    self.preprocess.field(routes[0], self.transform)  # It says why none is taken.
                modes = " or ".join(sorted({saved[route].mode for route in routes}))
                raise DataError(f"{public(path)} holds no {modes} files. Unpack any archives.")
        return found

    def lines(self, inputs: Iterable[Input]) -> Iterator[Line]:
        """One for each file, or each line of a text. A sample that fails has an `error`."""
        # A user's transform may use the global generators.
        workers = 1 if self.transform else self.workers
        batch: list[_Sample] = []
        for sample in thread_map(self._prepared, self._samples(inputs), workers):
            if batch and not self._fits(batch, sample):
                yield from self._predicted(batch)
                batch = []
            batch.append(sample)
        yield from self._predicted(batch) if batch else ()

    def _routes(self) -> list[str]:
        saved = self.preprocess.subtasks
        names = {_subtask_of(route) for route in saved}
        by_field = {self._full_name(route): route for route in saved}
        if self.subtask in by_field.keys() - names:
            return [by_field[self.subtask]]
        if self.subtask is not None and self.subtask not in names:
            raise ConfigError(
                f'--subtask: there is no "{self.subtask}". {suggest(self.subtask, names)}'
            )
        return [route for route in saved if self.subtask in (None, _subtask_of(route))]

    def _full_name(self, route: str) -> str:
        """As `SUBTASK.FIELD`. The entry of a first field has only its sub-task's name."""
        return ".".join([route, *self.preprocess.subtasks[route].task.get("fields", ())][:2])

    def _taking(self, name: str, routes: list[str]) -> list[str]:
        def takes(route: str) -> bool:
            if extensions := self.preprocess.subtasks[route].extensions:
                return os.path.splitext(name)[1].lower() in extensions
            is_text = without_suffix(name).lower().endswith(PLAIN_EXTENSIONS)
            return is_text and self._is_text(route)

        return list(filter(takes, routes))

    def _chosen(self, routes: list[str], name: str) -> str:
        """A sub-task with a head goes before those that only give features."""
        saved, heads = self.preprocess.subtasks, criteria_of(self.model)
        if len(modes := sorted({saved[route].mode for route in routes})) > 1:
            advice = "Give it a usual extension"
            if self._taking(name, routes):
                advice = f"Pick one with --subtask: {', '.join(map(self._full_name, routes))}"
            raise DataError(f"{name}: is it {' or '.join(modes)}? {advice}.")
        first, *others = [route for route in routes if _subtask_of(route) in heads] or routes
        for other in others:
            is_alike = saved[other] == saved[first] and _subtask_of(other) not in heads
            if _subtask_of(other) != _subtask_of(first) and not is_alike:
                choices = ", ".join(dict.fromkeys(map(_subtask_of, (first, *others))))
                raise ConfigError(
                    f"Several sub-tasks take {name}. Pick one with --subtask: {choices}."
                )
        return first

    def _is_text(self, route: str) -> bool:
        """Whether each line of a file is a sample, as it is for any field of values."""
        saved = self.preprocess.subtasks[route]
        return bool(saved.dictionary or (saved.kind and not saved.extensions))

    def _samples(self, inputs: Iterable[Input]) -> Iterator[tuple[Line, Input, str | None]]:
        for each in inputs:
            self.preprocess.field(each.route, self.transform)  # Its faults are no file's.
            if not self._is_text(each.route):
                yield {"file": each.name}, each, None
                continue
            try:
                with each.store.open(each.address) as file:
                    for number, text in enumerate(
                        read_lines(unpacked(file, each.name), each.name), 1
                    ):
                        if text.strip():
                            yield {"file": each.name, "line": number}, each, text
            except (OSError, DataError) as error:
                yield {"file": each.name, "error": summarise(error)}, each, None

    def _prepared(self, waiting: tuple[Line, Input, str | None]) -> _Sample:
        line, each, text = waiting
        try:
            if "error" not in line:
                given = each.store.read(each.address) if text is None else text
                return _Sample(line, each.route, self.preprocess(given, each.route, self.transform))
        except (OSError, DataError) as error:
            line = {**line, "error": summarise(error.__cause__ or error)}
        return _Sample(line, each.route, None)

    def _fits(self, batch: list[_Sample], sample: _Sample) -> bool:
        """Only a plain `source` is joined with others, and only rows of numbers are padded."""
        both = batch[0].inputs, sample.inputs
        if sample.route != batch[0].route or len(batch) == self.batch_size:
            return False
        if not all(inputs and inputs.keys() == {"source", "mode"} for inputs in both):
            return False
        shapes = {each.inputs["source"].shape for each in (*batch, sample) if each.inputs}
        if max(map(len, shapes)) > 2:
            return len(shapes) == 1
        extract = getattr(self.model, "extract_features", lambda: None)
        may_pad = len(shapes) == 1 or "padding_mask" in inspect.signature(extract).parameters
        return may_pad and (len(batch) + 1) * max(shapes)[-1] <= _BATCH_POSITIONS

    def _predicted(self, batch: list[_Sample]) -> Iterator[Line]:
        if batch[0].inputs is None:
            yield batch[0].line
            return
        criterion = criterion_for(self.model, _subtask_of(batch[0].route))
        device = device_of(self.model)
        inputs = tree_map_only(
            torch.Tensor, partial(torch.Tensor.to, device=device), _joined(batch)
        )
        try:
            with torch.inference_mode():
                results = criterion.predict(self.model, inputs)
        except DataError as error:  # As for a text that is too long.
            if len(batch) == 1:
                yield {**batch[0].line, "error": summarise(error)}
            else:
                yield from (line for sample in batch for line in self._predicted([sample]))
            return
        with blame(f"{type(criterion).__name__}.predict"):
            rows = rows_of(results, len(batch))
        yield from ({**sample.line, **row} for sample, row in zip(batch, rows, strict=True))


def _subtask_of(route: str) -> str:
    return route.partition(".")[0]


def _joined(batch: list[_Sample]) -> dict[str, Any]:
    first, *others = (sample.inputs or {} for sample in batch)
    if not others:
        return first
    rows = [inputs["source"][0] for inputs in (first, *others)]
    if len({row.shape for row in rows}) == 1:
        return {**first, "source": torch.stack(rows)}
    padding = torch.from_numpy(padding_mask(np.array(list(map(len, rows)))))
    return {**first, "source": pad_sequence(rows, batch_first=True), "padding_mask": padding}
