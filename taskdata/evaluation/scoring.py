"""From merged results to `metrics.json`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from taskdata.config.parsing import component_config
from taskdata.config.saved import as_saved
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, DataError, PluginError, StateError, blame
from taskdata.evaluation.dump import plain_value
from taskdata.evaluation.evaluators import Evaluator
from taskdata.evaluation.results import (
    FIT,
    METRICS,
    Results,
    read_contents,
    require_ours,
    write_summary,
)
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
        evaluator = build_evaluator(evaluator)
    contents = read_contents(folder)
    require_ours(folder / METRICS)
    fitted = _fit_contents(folder, contents["about"], evaluator) if evaluator.fit_split else None
    figures = {}
    for subtask, described in contents["subtasks"].items():
        results = _with_needs_checked(Results(folder, subtask, described), evaluator)
        if fitted is not None:
            if subtask not in fitted:
                raise DataError(f'{folder / FIT} has no results of "{subtask}". Dump them.')
            with blame(f'In the split "{evaluator.fit_split}"'):
                fit = Results(folder / FIT, subtask, fitted[subtask])
                results.fit = _with_needs_checked(fit, evaluator)
        with blame(subtask):
            scored = evaluator.evaluate(results)
            if not isinstance(scored, Mapping) or not scored:
                raise PluginError(f"{_name(evaluator)} gave no figures. Return a dict of them.")
            figures[subtask] = {**plain_value(scored, keep_nan=True), "samples": len(results)}
        if described["skipped"]:
            figures[subtask]["skipped_samples"] = len(described["skipped"])
    about = {key: value for key, value in contents["about"].items() if key != "evaluator"}
    metrics = {"about": about, "evaluator": settings_of(evaluator), "subtasks": figures}
    write_summary(folder / METRICS, plain_value(metrics))
    return figures


def build_evaluator(given: Any) -> Evaluator:
    return build_component(EVALUATORS, component_config(EVALUATORS, given, "evaluator", "loss"))


def settings_of(evaluator: Evaluator) -> Any:
    return {"_name": type(evaluator).__name__} if evaluator.cfg is None else as_saved(evaluator.cfg)


def require_needs(evaluator: Evaluator, subtask: str, given: Collection[str]) -> None:
    for key in (key for key in evaluator.needs if key not in given):
        advice = _HOW_TO_GET.get(key, "A task's sample_results can add it.")
        raise ConfigError(
            f'{_name(evaluator)} needs each sample\'s {key}, and "{subtask}" gives none. {advice}'
        )


def _with_needs_checked(results: Results, evaluator: Evaluator) -> Results:
    arrays = ["features"] if results.features.shape[1] else []
    for line in results:
        require_needs(evaluator, results.subtask, [*line, *arrays])
    return results


def _fit_contents(folder: Path, about: Mapping[str, Any], evaluator: Evaluator) -> dict[str, Any]:
    wanted = f'{_name(evaluator)} is fitted on the split "{evaluator.fit_split}"'
    if not (folder / FIT).is_dir():
        raise ConfigError(
            f"{wanted}, whose results are not in {folder / FIT}. Evaluate again with this "
            "evaluator, or dump and merge them there."
        )
    contents = read_contents(folder / FIT)
    found = contents["about"]
    expected = {**about, "split": evaluator.fit_split}
    for key in (key for key in found if key != "evaluator" and found[key] != expected.get(key)):
        raise StateError(
            f'{wanted}, but {folder / FIT} is from another evaluation: its "{key}" is '
            f"{found[key]}, not {expected.get(key)}. Evaluate again with this evaluator."
        )
    return contents["subtasks"]


def _name(evaluator: Evaluator) -> str:
    return f'The evaluator "{getattr(evaluator.cfg, "_name", None) or type(evaluator).__name__}"'
