"""From merged results to `metrics.json`."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from taskdata.config.parsing import component_config
from taskdata.config.saved import as_saved
from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, DataError, PluginError, StateError, blame
from taskdata.evaluation.dump import plain_value
from taskdata.evaluation.evaluators import Evaluator, LossEvaluator
from taskdata.evaluation.results import (
    FIT,
    METRICS,
    Results,
    read_contents,
    require_ours,
    write_summary,
)
from taskdata.registry import EVALUATORS, stored_names

logger = logging.getLogger(__name__)

Figures = dict[str, dict[str, Any]]
#: Among the figures of a blend, those of each corpus.
_CORPORA = "corpora"
#: In the `about` of a run's results: for each sub-task, the evaluator that its criterion names.
OF_CRITERIA = "evaluators_of_criteria"

_HOW_TO_GET = {
    "label": "Labels come from class folders, a manifest, or label_column. --subtask evaluates "
    "some sub-tasks alone.",
    "logits": "They come from the criterion cross_entropy. Score a pretrained model with "
    "linear_probe or knn.",
    "hypothesis": "It comes from the criterion ctc.",
    "embeddings": "They come from the criterion contrastive.",
    "features": "Evaluate again with this evaluator, and a model that has extract_features.",
}


def evaluate_results(
    folder: str | os.PathLike[str], evaluator: str | Mapping[str, Any] | Evaluator = "loss"
) -> Figures:
    """Scores merged results, and writes the figures to `metrics.json` beside them.

    Args:
        folder: A folder that `merge_results` has been called on.
        evaluator: An evaluator's name, a dict of `_name` and its keys, or an `Evaluator`. If it is
            fitted on another split, that split's merged results must be in the sub-folder `fit`.

    Returns:
        A dict from each sub-task's name to its figures.

    Raises:
        ConfigError: There is no such evaluator, or the results lack a key or split that it needs.
        TaskdataError: The folder has no merged results, or they are damaged.
    """
    folder = Path(folder).expanduser()
    if not isinstance(evaluator, Evaluator):
        evaluator = build_evaluator(evaluator)
    contents = read_contents(folder)
    require_ours(folder / METRICS)
    fitted = _fit_contents(folder, contents["about"], evaluator) if evaluator.fit_split else None
    all_results, given = {}, {}
    for subtask, described in contents["subtasks"].items():
        results = all_results[subtask] = Results(folder, subtask, described)
        given[subtask] = keys_in(results)
        if fitted is not None:
            if subtask not in fitted:
                raise DataError(f'{folder / FIT} has no results of "{subtask}". Dump them.')
            results.fit = Results(folder / FIT, subtask, fitted[subtask])
    with stored_names():
        of_criteria = criteria_evaluators(contents["about"].get(OF_CRITERIA, {}))
    figures = {}
    for subtask, evaluators in assign_evaluators(evaluator, of_criteria, given).items():
        require_fit_needs(evaluator, all_results[subtask])
        figures[subtask] = figures_of(all_results[subtask], evaluators)
        if corpora := _by_corpus(all_results[subtask], evaluators):
            figures[subtask][_CORPORA] = corpora
        if skipped := contents["subtasks"][subtask]["skipped"]:
            figures[subtask]["skipped_samples"] = len(skipped)
    about = {key: value for key, value in contents["about"].items() if key != "evaluator"}
    metrics = {"about": about, "evaluator": settings_of(evaluator), "subtasks": figures}
    write_summary(folder / METRICS, plain_value(metrics))
    return figures


def build_evaluator(given: Any) -> Evaluator:
    return build_component(EVALUATORS, component_config(EVALUATORS, given, "evaluator", "loss"))


def settings_of(evaluator: Evaluator) -> Any:
    return {"_name": type(evaluator).__name__} if evaluator.cfg is None else as_saved(evaluator.cfg)


def criteria_evaluators(names: Mapping[str, str | None]) -> dict[str, Evaluator | None]:
    """By sub-task, each with its default keys."""
    return {subtask: build_evaluator(name) if name else None for subtask, name in names.items()}


def assign_evaluators(
    chosen: Evaluator,
    of_criteria: Mapping[str, Evaluator | None],
    given: Mapping[str, Collection[str]],
) -> dict[str, list[Evaluator]]:
    """For each sub-task, from the keys that its results have: `chosen`, its criterion's, `loss`.

    `chosen` passes over a sub-task that cannot serve it, if another can. Results that are not a
    run's, and so not in `of_criteria`, get `chosen` alone.
    """
    served = {name for name, keys in given.items() if set(chosen.needs) <= set(keys)}
    assigned = {}
    for name, keys in given.items():
        # A probe would read all of a sub-task's fit split for nothing.
        if not served or chosen.fit_split or name not in of_criteria:
            _require_needs(chosen, name, keys)
        evaluators = [chosen] * (name in served)
        if (own := of_criteria.get(name)) and type(own) is not type(chosen):
            if own.fit_split:
                raise ConfigError(f'{_name(own)} is fitted on a split. Set it as "evaluator".')
            _require_needs(own, name, keys)
            evaluators.append(own)
        if name in of_criteria and "loss" in keys and type(chosen) is not LossEvaluator:
            evaluators.append(LossEvaluator(None))
        if not evaluators:
            _require_needs(chosen, name, keys)
        assigned[name] = evaluators
    return assigned


def figures_of(results: Results, evaluators: Sequence[Evaluator]) -> dict[str, Any]:
    """Where two give a figure of one name, the earlier one's holds."""
    figures: dict[str, Any] = {}
    for evaluator in evaluators:
        with blame(results.subtask):
            scored = evaluator.evaluate(results)
            if not isinstance(scored, Mapping) or not scored:
                raise PluginError(f"{_name(evaluator)} gave no figures. Return a dict of them.")
            for name, value in plain_value(scored, keep_nan=True).items():
                figures.setdefault(name, value)
    return {**figures, "samples": len(results)}


def corpora_in(figures: Mapping[str, Any]) -> Figures:
    """Of one sub-task's figures."""
    return found if isinstance(found := figures.get(_CORPORA), dict) else {}


def _by_corpus(results: Results, evaluators: Sequence[Evaluator]) -> Figures:
    """An evaluator may have nothing to score in one corpus, such as one without labels."""
    found: Figures = {}
    for name, own in results.by_corpus().items():
        figures: dict[str, Any] = {}
        for evaluator in evaluators:
            try:
                figures = figures | figures_of(own, [evaluator]) | figures
            except DataError as error:
                logger.warning('The corpus "%s" is not scored: %s', name, error)
        found[name] = figures
    return found


def keys_in(results: Results) -> set[str]:
    """Those that every sample has."""
    keys = set(next(lines := iter(results)))
    for line in lines:
        keys &= line.keys()
    return keys | {"features"} if results.features.shape[1] else keys


def require_fit_needs(evaluator: Evaluator, results: Results) -> None:
    if results.fit is not None:
        with blame(f'In the split "{evaluator.fit_split}"'):
            _require_needs(evaluator, results.subtask, keys_in(results.fit))


def _require_needs(evaluator: Evaluator, subtask: str, given: Collection[str]) -> None:
    for key in (key for key in evaluator.needs if key not in given):
        advice = _HOW_TO_GET.get(key, "A task's sample_results can add it.")
        raise ConfigError(
            f'{_name(evaluator)} needs each sample\'s {key}, and "{subtask}" gives none. {advice}'
        )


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
