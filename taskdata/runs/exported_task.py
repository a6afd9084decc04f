"""The config under which an export is evaluated: its own sub-tasks, on the user's data."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from taskdata.config.load import complete_run
from taskdata.config.sources import Tree, has_interpolation, leaves, merge, text_of
from taskdata.errors import ConfigError, StateError, blame, suggest
from taskdata.registry import TASKS, short_name
from taskdata.runs.preprocessing import SavedSubtask, read_input_files, subtasks_in
from taskdata.runs.restore import read_record, saved_components
from taskdata.tasks.multimodal import BUILT_IN_TASKS

logger = logging.getLogger(__name__)


def exported_config(export: Path, given: Tree, wanted: Sequence[str]) -> tuple[Tree, Tree]:
    """What a run would have saved, and the user's keys, each moved to where it belongs in that.

    It has those of the `wanted` sub-tasks that `given` has keys for. Where only one is wanted,
    its keys may be right under `task`.
    """
    record = read_record(export, with_weights=False)
    with blame(str(export)):
        inputs = subtasks_in(read_input_files(export))
    heads = record["criteria"]
    names = [name for name in inputs if name.partition(".")[0] not in heads.keys() - {name}]
    for name in (name for name in wanted if name not in names):
        raise ConfigError(f'--subtask: the export has no "{name}". {suggest(name, names)}')
    keys = _keys_by_subtask(given.get("task"), list(dict.fromkeys(wanted or names)))
    tasks = {name: _task(name, inputs, heads.get(name)) for name in keys}
    for name, task in tasks.items():
        _require_withheld(task.get("fields", {}), keys[name])
        if "dataset" in task and "data" in keys[name]:
            keys[name] = merge({"dataset": {"data": keys[name].pop("data")}}, keys[name])
    if len(names) == 1 and short_name(tasks[names[0]].get("_name", names[0])) == names[0]:
        (task,), (own,) = tasks.values(), keys.values()
    else:
        task, own = {"_name": "multimodal_pretraining", **_placed(tasks)}, _placed(keys)
    saved = {"task": task, "model": record["model"]}
    if has_interpolation(saved):
        raise StateError(f"{export} holds an interpolation, which is never resolved.")
    named = merge(saved, {"task": _names_in(own)})
    with blame(str(export)), saved_components(record):
        complete_run(named)  # Here none of its names can import anything.
    return saved, {**given, "task": own}


def _require_withheld(fields: Tree, given: Tree) -> None:
    """A default in place of the run's value would give other figures without a word."""
    paths = [f"{path}." for path, _ in leaves(given)]
    for name, own in fields.items():
        for key in [key for key, value in own.items() if value == MISSING]:
            if not any(path.startswith(f"fields.{name}.{key}.") for path in paths):
                raise ConfigError(
                    f"The export does not keep its task's fields.{name}.{key}, which may be a path "
                    "or a secret. Give that key again, with the value that the run had."
                )
            del own[key]


def _names_in(given: Tree) -> Tree:
    """The user may name a task that the export does not, and that may import."""
    groups = {key: own for key, own in given.items() if isinstance(own, dict)}
    names = {key: _names_in(groups[key]) for key in groups.keys() & {*BUILT_IN_TASKS}}
    if "extra" in groups:
        names["extra"] = {key: _names_in(own) for key, own in groups["extra"].items()}
    if given.get("_name") is None:
        return names
    TASKS.get(text_of(given["_name"]))
    return {**names, "_name": given["_name"]}


def _keys_by_subtask(task: Any, names: Sequence[str]) -> dict[str, Tree]:
    task = task if isinstance(task, dict) else {}
    extra = task.get("extra") if isinstance(task.get("extra"), dict) else {}
    nested = {**{name: task[name] for name in BUILT_IN_TASKS if name in task}, **(extra or {})}
    if task and not nested and len(names) == 1:
        return {names[0]: dict(task)}
    if not nested and len(names) == 1:
        raise ConfigError("An export has no data. Give some, as task.data=DIR.")
    fitting = {name: dict(nested[name]) for name in names if isinstance(nested.get(name), dict)}
    if fitting and len(fitting) == len(nested) and task.keys() <= {*BUILT_IN_TASKS, "extra"}:
        return fitting
    places = ", ".join(f"task.{'' if n in BUILT_IN_TASKS else 'extra.'}{n}.data" for n in names)
    raise ConfigError(
        f"Say which of the export's sub-tasks each key is for, as in {places}. Or pick one with "
        "--subtask, and give task.data."
    )


def _placed(by_subtask: Mapping[str, Tree]) -> Tree:
    extra = {name: each for name, each in by_subtask.items() if name not in BUILT_IN_TASKS}
    return {
        **{name: by_subtask[name] for name in BUILT_IN_TASKS if name in by_subtask},
        "extra": extra,
    }


def _task(name: str, inputs: Mapping[str, SavedSubtask], head: Tree | None) -> Tree:
    saved = inputs[name]
    task = merge(saved.task or _usual_task(name, saved))
    if not saved.has_field:
        logger.warning('The export has no preprocessing for "%s". Give its task\'s keys', name)
    if fields := task.get("fields"):
        for place, field in enumerate(fields):
            own = inputs.get(f"{name}.{field}") if place else saved
            fields[field] |= own.settings if own else {}
    else:
        task.get("dataset", task).update(saved.settings)
    if task.get("labels") in ("ltr", "wrd"):  # The column "text" is these, in any other format too.
        del task["labels"]
    return {**task, "criterion": head["config"]} if head else task


def _usual_task(name: str, saved: SavedSubtask) -> Tree:
    """Release 0.1.0 kept no task. A sub-task that stood alone has the name of its own."""
    if saved.dataset in BUILT_IN_TASKS:
        blocks = {"sample_break_mode": "none"} if saved.dataset == "text" else {}
        return {"_name": BUILT_IN_TASKS[saved.dataset], **blocks}
    return {"_name": name} if TASKS.has(name) else {}
