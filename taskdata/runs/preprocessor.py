"""Files and sentences to a model's input, as its run's validation made it, but sound is whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from taskdata.errors import ConfigError, DataError, suggest
from taskdata.loading.field import Field, Transform
from taskdata.runs.preprocessing_files import SavedSubtask, subtasks_in


class Preprocessor:
    """Files and sentences to a model's input, by the fields that its run's datasets had."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files, self._subtasks = files, subtasks_in(files)
        self._fields: dict[str, Field] = {}

    def __call__(self, inputs: Any, mode: str, transform: Transform = None) -> dict[str, Any]:
        """The arguments of `extract_features` for one input, or for a list of them.

        An input is a sentence, or a file's path or bytes. `mode` may be a sub-task's name.
        `transform` is the function that the run's key of that name stood for.
        """
        import torch

        subtask = self._find(name := str(mode))
        if name not in self._fields:  # On use, since it may need a plugin or an extra.
            self._fields[name] = subtask.restore(name, self._files)
        if (named := subtask.settings.get("transform")) and transform is None:
            raise ConfigError(
                f'The run had the transform "{named}", and a saved file never imports anything. '
                "Pass that function as transform=."
            )
        inputs = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
        if not inputs:
            raise DataError("The list of inputs is empty. Give at least one.")
        arrays = self._fields[name].preprocess(inputs, transform)
        return {key: torch.as_tensor(rows) for key, rows in arrays.items()} | {"mode": subtask.mode}

    def _find(self, name: str) -> SavedSubtask:
        if name in self._subtasks:
            return self._subtasks[name]
        found = {key: each for key, each in self._subtasks.items() if each.mode == name}
        if not found:
            choices = {*self._subtasks, *(each.mode for each in self._subtasks.values())}
            raise ConfigError(f'The model has no mode "{name}". {suggest(name, choices)}')
        first, *others = found.values()
        if any(other != first for other in others):
            raise ConfigError(
                f"The sub-tasks {', '.join(found)} each prepare {name} in their own way. "
                "Give one of those names as the mode."
            )
        return first
