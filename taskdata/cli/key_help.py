"""The config keys, laid out for a terminal."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable, Iterator

from taskdata.config.describe import KeyHelp, describe, describe_general_groups
from taskdata.config.load import default_model, task_name
from taskdata.config.sources import Tree
from taskdata.config.typed import complete_component
from taskdata.registry import MODELS, TASKS

_KEY_COLUMN = 44


def task_help(given: Tree) -> str:
    """The chosen task's keys and the general ones. It imports no model, and so no torch."""
    if task_name(given) is None:
        parts = [f"tasks: {', '.join(TASKS.names())}\nAdd --task NAME to see that task's keys."]
    else:
        tree = complete_component(TASKS, given["task"], "task", None)
        parts = [section(f"keys of the task {tree['_name']}", describe(tree, "task"))]
    parts += [section(f"{name} keys", keys) for name, keys in describe_general_groups()]
    return "\n\n".join([*parts, "--help-model shows the model's keys."])


def model_help(given: Tree) -> str:
    task = task_name(given)
    name = default_model(task) if task else "data2vec_multi"
    tree = complete_component(MODELS, given.get("model") or {}, "model", name)
    keys = section(f"keys of the model {tree['_name']}", describe(tree, "model"))
    return f"{keys}\n\nmodel._name picks one of: {', '.join(MODELS.names())}"


def section(title: str, keys: Iterable[KeyHelp]) -> str:
    return "\n".join([f"{title}:", *(line for key in keys for line in _lines(key))])


def _lines(key: KeyHelp) -> Iterator[str]:
    head = f"  {key.key}={key.default}"
    width = max(shutil.get_terminal_size((140, 24)).columns - _KEY_COLUMN, 30)
    lines = textwrap.wrap(key.help, width)
    if lines and len(head) < _KEY_COLUMN - 1:
        head = head.ljust(_KEY_COLUMN) + lines.pop(0)
    yield head
    yield from (" " * _KEY_COLUMN + line for line in lines)
