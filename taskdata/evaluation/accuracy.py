"""Top-1, top-5 and per-class accuracy, from a score for each class."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from taskdata.corpus.labels.classes import NO_CLASS
from taskdata.errors import DataError
from taskdata.evaluation.evaluators import Evaluator
from taskdata.evaluation.results import Results
from taskdata.registry import register_evaluator


@register_evaluator("accuracy")
class AccuracyEvaluator(Evaluator):
    """For a model or task that gives `logits`."""

    needs = ("label", "logits")

    def evaluate(self, results: Results) -> dict[str, Any]:
        lines = itertools.compress(results, scored := in_a_class(results))
        figures = accuracies((class_of(line, results), _rank_of_label(line)) for line in lines)
        return {**figures, **unscored(scored)}


def in_a_class(results: Results) -> np.ndarray:
    """For each line. The others have no label, or one that training lacks, and get no score."""
    has_class = np.fromiter((line["label"] != NO_CLASS for line in results), bool)
    if not has_class.any():
        raise DataError(f'no sample of "{results.subtask}" is in a class. Check its labels.')
    return has_class


def unscored(has_class: np.ndarray) -> dict[str, int]:
    return {} if has_class.all() else {"in_no_class": int((~has_class).sum())}


def class_of(line: Mapping[str, Any], results: Results) -> str:
    """Splits are compared by their classes' names, which need not be numbered alike."""
    label = line["label"]
    if not isinstance(label, int | str):
        raise DataError(
            f"{line['address']} has the label {label!r:.40}. Give each sample one class, as a "
            "whole number or a name."
        )
    is_named = isinstance(label, int) and 0 <= label < len(results.classes)
    return results.classes[int(label)] if is_named else str(label)


def rank_among(scores: np.ndarray, column: int) -> int | None:
    """How many classes come before this one, or None if it has no score. Ties go to the first."""
    score = scores[column]
    if not np.isfinite(score):
        return None
    return int((scores[:column] >= score).sum() + (scores[column:] > score).sum())


def accuracies(ranks: Iterable[tuple[str, int | None]]) -> dict[str, Any]:
    """From each sample's class, and that class's rank among the predictions."""
    counts: Counter[str] = Counter()
    firsts: Counter[str] = Counter()
    in_top5 = 0
    for name, rank in ranks:
        counts[name] += 1
        firsts[name] += rank == 0
        in_top5 += rank is not None and rank < 5
    per_class = {name: firsts[name] / counts[name] for name in sorted(counts)}
    return {
        "top1": firsts.total() / counts.total(),
        "top5": in_top5 / counts.total(),
        "mean_per_class": statistics.fmean(per_class.values()),
        "per_class": per_class,
    }


def _rank_of_label(line: Mapping[str, Any]) -> int | None:
    label, logits = line["label"], line["logits"]
    if not isinstance(logits, list) or not all(isinstance(x, int | float | None) for x in logits):
        raise DataError(f"the logits of {line['address']} are not one number for each class.")
    if not isinstance(label, int) or not 0 <= label < len(logits):
        raise DataError(
            f"{line['address']} has the label {label!r}, but there are logits for 0 to "
            f"{len(logits) - 1}. Use data with the classes that the model was trained on."
        )
    return rank_among(np.array(logits, float), label)
