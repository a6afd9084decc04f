"""From merged results to `metrics.json`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from taskdata.config.saved import as_saved
from taskdata.config.schema import build_component
from taskdata.config.typed import component_config
from taskdata.errors import ConfigError, DataError, PluginError, StateError, blame
from taskdata.evaluation import files
from taskdata.evaluation.evaluators import Evaluator
from taskdata.evaluation.results import Results, read_contents
from taskdata.evaluation.values import plain_value
from taskdata.registry import EVALUATORS

Figures = dict[str, dict[str, Any]]

_HOW_TO_GET = {
    "label": "Labels come from class folders, a manifest, or label_column. --subtask evaluates "
    "some sub-tasks alone.",
    "logits": "They come from a classifier. Score a pretrained model with linear_probe or knn.",
    "features": "Evaluate again with this evaluator, and a model that has extract_features.",
}


def evaluate_results(
    folder: str | os.PathLike[str], evaluator: str | Mapping[str, Any] | Evaluator = "loss"
) -> Figures:
    """Score merged results, write `metrics.json`, and return each sub-task's figures.

    `evaluator` is a name, or a dict of `_name` and its keys. One that is fitted on another split
    finds that split's merged results in the sub-folder `fit`.
    """
    folder = Path(folder).expanduser()
    if not isinstance(evaluator, Evaluator):
        cfg = component_config(EVALUATORS, evaluator, "evaluator", "loss")
        evaluator = build_component(EVALUATORS, cfg)
    contents = read_contents(folder)
    files.require_ours(folder / files.METRICS)
    fitted = _fit_contents(folder, contents["about"], evaluator) if evaluator.fit_split else None
    figures = {}
    for subtask, described in contents["subtasks"].items():
        results = _served(Results(folder, subtask, described), evaluator)
        if fitted is not None:
            if subtask not in fitted:
                raise DataError(f'{folder / files.FIT} has no results of "{subtask}". Dump them.')
            with blame(f'In the split "{evaluator.fit_split}"'):
                fit = Results(folder / files.FIT, subtask, fitted[subtask])
                results.fit = _served(fit, evaluator)
        with blame(subtask):
            own = evaluator.evaluate(results)
            if not isinstance(own, Mapping) or not own:
                raise PluginError(f"{_name(evaluator)} gave no figures. Return a dict of them.")
            figures[subtask] = {**plain_value(own, keep_nan=True), "samples": len(results)}
        if described["skipped"]:
            figures[subtask]["skipped_samples"] = len(described["skipped"])
    about = {key: value for key, value in contents["about"].items() if key != "evaluator"}
    metrics = {"about": about, "evaluator": settings_of(evaluator), "subtasks": figures}
    files.write_json(
        folder / files.METRICS, {"version": files.FORMAT_VERSION, **plain_value(metrics)}
    )
    return figures


def settings_of(evaluator: Evaluator) -> Any:
    return {"_name": type(evaluator).__name__} if evaluator.cfg is None else as_saved(evaluator.cfg)


def require_needs(evaluator: Evaluator, subtask: str, given: Collection[str]) -> None:
    for key in (key for key in evaluator.needs if key not in given):
        advice = _HOW_TO_GET.get(key, "A task's sample_results can add it.")
        raise ConfigError(
            f'{_name(evaluator)} needs each sample\'s {key}, and "{subtask}" gives none. {advice}'
        )


def _served(results: Results, evaluator: Evaluator) -> Results:
    arrays = ["features"] if results.features.shape[1] else []
    for line in results:
        require_needs(evaluator, results.subtask, [*line, *arrays])
    return results


def _fit_contents(folder: Path, about: Mapping[str, Any], evaluator: Evaluator) -> dict[str, Any]:
    wanted = f'{_name(evaluator)} is fitted on the split "{evaluator.fit_split}"'
    if not (folder / files.FIT).is_dir():
        raise ConfigError(
            f"{wanted}, whose results are not in {folder / files.FIT}. Evaluate again with this "
            "evaluator, or dump and merge them there."
        )
    contents = read_contents(folder / files.FIT)
    own = contents["about"]
    expected = {**about, "split": evaluator.fit_split}
    for key in (key for key in own if key != "evaluator" and own[key] != expected.get(key)):
        raise StateError(
            f'{wanted}, but {folder / files.FIT} is from another evaluation: its "{key}" is '
            f"{own[key]}, not {expected.get(key)}. Evaluate again with this evaluator."
        )
    return contents["subtasks"]


def _name(evaluator: Evaluator) -> str:
    return f'The evaluator "{getattr(evaluator.cfg, "_name", None) or type(evaluator).__name__}"'
